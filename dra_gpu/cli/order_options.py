"""The options of the commands that give orders for GPUs."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dra_gpu.cli.terminal import printable
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.core.wording import quoted
from dra_gpu.kube.client import Client

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_TERM = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"


class Duration(click.ParamType[float]):
    """As kubectl writes it, and in days. The value is in seconds."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if value != "0" and not re.fullmatch(f"(?:{_TERM}){{1,5}}", value):
            self.fail(f"{quoted(value)} is not a duration. Write it like 90s, 5m or 1h30m.", param, ctx)
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, value))


DURATION = Duration()


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add kubectl's options to a command, and pass it `connect`, which returns a Client."""

    @click.option("--context", help="The kubeconfig context to use.")
    @click.option("--kubeconfig", type=click.Path(dir_okay=False, path_type=Path), help="Defaults to kubectl's.")
    @functools.wraps(command)
    def with_cluster(kubeconfig: Path | None, context: str | None, **options: Any) -> None:
        try:
            command(connect=lambda: Client.connect(kubeconfig, context), **options)
        except DraGpuError as error:
            text = "\n".join(map(printable, str(error).split("\n")))
            raise (InputError if isinstance(error, InputError) else TemporaryError)(text) from None

    return with_cluster


def say(text: str) -> None:
    click.echo(printable(text))
