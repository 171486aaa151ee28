"""The `dra-gpu` command. Each subcommand is a module, imported only when it is called."""

import importlib
import os
import signal
import sys

import click

from dra_gpu.core.errors import DraGpuError, InputError

COMMANDS = {
    "run": "Serve this node's GPUs to Kubernetes.",
    "inspect": "Print the devices that `run` would publish.",
    "explain": "Say why a pod waits for its GPUs, or whether a manifest would fit.",
    "status": "List every GPU with its health and its holders.",
    "top": "Show what each GPU and pod uses now, and who holds one idle.",
    "usage": "Add up GPU-hours held and busy by namespace, from Prometheus.",
    "cordon": "Keep new pods off single GPUs.",
    "uncordon": "Let new pods have cordoned GPUs again.",
    "drain": "Cordon single GPUs and evict their pods.",
    "reset": "Reset one GPU that no pod holds.",
    "make-room": "Move or preempt pods so that a pending one gets its GPUs.",
    "convert": "Turn GPU resources into claims, or the GPU Operator's values into ours.",
    "doctor": "Check this node layer by layer, and say how to fix what fails.",
    "confirm-reset": "Put a GPU that you have reset back into service.",
    "containerd": "Turn CDI on in this node's containerd, or undo that.",
    "capture": "Record this node's GPUs and NVIDIA driver in a file, for a bug report.",
    "demo": "Run GPU pods on a throw-away cluster with simulated GPUs.",
    "mps": "Keep this node's MPS control daemons running.",
    "sim": "Create simulated GPUs and inject faults.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        try:
            command: click.Command = importlib.import_module(f"dra_gpu.cli.{cmd_name.replace('-', '_')}").command
        except ModuleNotFoundError as error:
            if error.name != "dra_gpu.sim.cluster":
                raise
            raise InputError(
                "the demo is not part of the container image. Install dra-gpu with its [demo] extra, and run it there."
            ) from error
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dra-gpu")
def group() -> None:
    """A Kubernetes Dynamic Resource Allocation driver for NVIDIA GPUs."""


def main() -> None:
    if os.getpid() == 1:  # a container's first process would ignore SIGTERM while its command is still being imported
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    try:
        group()
    except DraGpuError as error:
        click.echo(f"dra-gpu: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
