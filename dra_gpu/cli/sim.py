"""`dra-gpu sim`: create simulated GPUs, act as their administrator, and inject faults."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.sim import control
from dra_gpu.sim.control.admin import PATIENCE
from dra_gpu.sim.create import DRIVER_VERSION, NVLINK_CHOICES
from dra_gpu.sim.create import create as create_machine
from dra_gpu.sim.models import MODELS

folder_argument = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
gpu_argument = click.argument("gpu")
start_option = click.option("--start", type=int, help="The MIG instance that starts at this memory slice.")
wait_option = click.option(
    "--wait",
    "patience",
    type=click.IntRange(0, 3600),
    default=int(PATIENCE),
    show_default=True,
    help="Seconds to wait for the GPU's clients to let go.",
)


def fault_options(function: Callable[..., None]) -> Callable[..., None]:
    function = click.option("--times", type=int, help="Only this many calls.")(function)
    function = click.option("--gpu", help="Only calls about this GPU.")(function)
    return click.option("--call", help="Only this NVML function, such as nvmlGpuInstanceDestroy.")(function)


class SimulatorGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TemporaryError(
                f"cannot use the simulator's files: {error}. Run this as the user who created them, "
                "on a disk with free space."
            ) from error


@click.group(cls=SimulatorGroup)
def command() -> None:
    """Create simulated GPUs and inject faults. GPU is a minor number or a UUID."""


@command.command()
@folder_argument
@click.option("--gpus", required=True, help=f"Such as h100:4,l4:2. Models: {', '.join(MODELS)}.")
@click.option("--if-missing", is_flag=True, help="Keep the GPUs that DIR already holds.")
@click.option("--driver-version", default=DRIVER_VERSION, show_default=True)
@click.option("--nvlink", type=click.Choice(NVLINK_CHOICES), default="auto", help="auto puts SXM boards on a switch.")
@click.option("--clique", metavar="UUID.ID", help="Join a multi-node NVLink fabric.")
@click.option("--reverse-minors", is_flag=True, help="Number the device nodes against PCI order.")
@click.option("--seed", help="The same seed gives the same UUIDs.")
def create(folder: Path, gpus: str, **options: Any) -> None:
    """Make DIR a driver root with simulated GPUs."""
    create_machine(folder, gpus, **options)


@command.command()
@folder_argument
def show(folder: Path) -> None:
    """Print the state of each GPU as JSON."""
    click.echo(json.dumps(control.show(folder), indent=2))


@command.command()
@folder_argument
@gpu_argument
@click.argument("profiles", metavar="PROFILE...", nargs=-1)
@click.option("--off", is_flag=True, help="Destroy all instances and turn MIG mode off.")
@wait_option
def mig(folder: Path, gpu: str, profiles: tuple[str, ...], off: bool, patience: int) -> None:
    """Turn MIG mode on and set a GPU's instances.

    PROFILE is like 3g.40gb, 1c.3g.40gb (a smaller compute instance) or 3g.40gb@4 (starting at memory slice 4).
    """
    if off and profiles:
        raise InputError("--off leaves no instances. Leave out either it or the profiles.")
    if off:
        control.mig_off(folder, gpu, patience=patience)
    else:
        control.mig(folder, gpu, profiles, patience=patience)


@command.command()
@folder_argument
@gpu_argument
@click.argument("number", metavar="XID", type=int)
@start_option
def xid(folder: Path, gpu: str, number: int, start: int | None) -> None:
    """Raise an XID error, with its side effects."""
    control.xid(folder, gpu, number, start=start)


@command.command()
@folder_argument
@gpu_argument
def lose(folder: Path, gpu: str) -> None:
    """Make a GPU fall off the bus."""
    control.lose(folder, gpu)


@command.command()
@folder_argument
@gpu_argument
@wait_option
def reset(folder: Path, gpu: str, patience: int) -> None:
    """Reset a GPU, which cures its faults."""
    control.reset(folder, gpu, patience=patience)


@command.command()
@folder_argument
def reboot(folder: Path) -> None:
    """Lose what a machine loses when it reboots."""
    control.reboot(folder)


@command.command()
@folder_argument
@gpu_argument
def remove(folder: Path, gpu: str) -> None:
    """Take a GPU out of the machine."""
    control.remove(folder, gpu)


@command.command()
@folder_argument
@gpu_argument
def restore(folder: Path, gpu: str) -> None:
    """Put a removed GPU back."""
    control.restore(folder, gpu)


@command.command("unload-driver")
@folder_argument
def unload_driver(folder: Path) -> None:
    """Unload the kernel module."""
    control.unload_driver(folder)


@command.command("load-driver")
@folder_argument
def load_driver(folder: Path) -> None:
    """Load the kernel module."""
    control.load_driver(folder)


@command.command("upgrade-driver")
@folder_argument
@click.argument("version")
def upgrade_driver(folder: Path, version: str) -> None:
    """Replace the kernel module and the libraries."""
    control.upgrade_driver(folder, version)


@command.command()
@folder_argument
@click.argument("seconds", type=float)
@fault_options
def slow(folder: Path, seconds: float, **scope: Any) -> None:
    """Delay NVML calls."""
    control.slow(folder, seconds, **scope)


@command.command()
@folder_argument
@fault_options
def hang(folder: Path, **scope: Any) -> None:
    """Block NVML calls until `clear`."""
    control.hang(folder, **scope)


@command.command()
@folder_argument
@click.argument("error")
@fault_options
def fail(folder: Path, error: str, **scope: Any) -> None:
    """Fail NVML calls with an ERROR such as IN_USE."""
    control.fail(folder, error, **scope)


@command.command()
@folder_argument
def clear(folder: Path) -> None:
    """Undo `slow`, `hang` and `fail`."""
    control.clear_faults(folder)


@command.command()
@folder_argument
@gpu_argument
@click.argument("pid", type=int)
@click.option("--memory", "memory_mib", type=int, default=512, show_default=True, help="In MiB.")
@click.option("--end", is_flag=True, help="Take the process off the list.")
@start_option
def process(folder: Path, gpu: str, pid: int, end: bool, **options: Any) -> None:
    """List a process as running on a GPU."""
    if end:
        control.remove_processes(folder, gpu, pid)
    else:
        control.add_process(folder, gpu, pid, **options)


@command.command()
@folder_argument
@gpu_argument
@click.option("--utilization", type=int, help="In percent.")
@click.option("--memory-utilization", type=int, help="In percent.")
@click.option("--temperature", type=int, help="In degrees Celsius.")
@click.option("--watts", type=int)
def readings(folder: Path, gpu: str, **values: Any) -> None:
    """Set what a GPU's sensors report."""
    control.set_readings(folder, gpu, **values)
