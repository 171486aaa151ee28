"""The options that `explain` and `status` share with kubectl."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import click

from dra_gpu.cli.terminal import printable
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.explain.documents import MAX_BYTES
from dra_gpu.explain.manifests import read_objects
from dra_gpu.explain.snapshot import Snapshot
from dra_gpu.kube.client import Client, Json
from dra_gpu.kube.reader import ClusterReader


@dataclass(frozen=True)
class Target:
    """The cluster to read, or the dumps to read instead."""

    kubeconfig: Path | None
    context: str | None
    namespace: str | None
    all_namespaces: bool
    devices: tuple[BinaryIO, ...]

    def connect(self) -> Client:
        return Client.connect(self.kubeconfig, self.context)

    def offline(self) -> Snapshot:
        snapshot = Snapshot.of(read_files(self.devices, positions=False))
        if not snapshot.all("ResourceSlice") and not snapshot.nodes:
            raise InputError("--devices holds no ResourceSlice. Pass the output of `dra-gpu inspect -o json`.")
        return snapshot


def read_files(files: Iterable[BinaryIO], *, positions: bool = True) -> list[Json]:
    return [found for file in files for found in read_objects(file.read(MAX_BYTES + 1), file.name, positions=positions)]


def complete_names(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
        try:
            client = Client.connect(ctx.params.get("kubeconfig"), ctx.params.get("context"))
            namespace = ctx.params.get("namespace") or client.namespace
            names = ClusterReader(client).names(kind, namespace if kind == "Pod" else None)
        except DraGpuError:
            return []
        return [name for name in names if name.startswith(incomplete)]

    return complete


@contextlib.contextmanager
def rare_collections() -> Iterator[None]:
    """A large cluster is millions of objects and hardly any garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def kubectl_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, and pass it `target`."""

    @click.option("-n", "--namespace", shell_complete=complete_names("Namespace"), help="Look at this namespace.")
    @click.option("-A", "--all-namespaces", is_flag=True, help="Look at every namespace.")
    @click.option("--context", help="The kubeconfig context to use.")
    @click.option("--kubeconfig", type=click.Path(dir_okay=False, path_type=Path), help="Defaults to kubectl's.")
    @click.option(
        "--devices",
        type=click.File("rb"),
        multiple=True,
        help="Work offline, from the output of `dra-gpu inspect -o json` or `kubectl get -o json`.",
    )
    @functools.wraps(command)
    def with_target(**options: Any) -> None:
        target = Target(**{name: options.pop(name) for name in Target.__annotations__})
        try:
            with rare_collections():
                command(target=target, **options)
        except DraGpuError as error:
            raise (InputError if isinstance(error, InputError) else TemporaryError)(printable(str(error))) from None

    return with_target
