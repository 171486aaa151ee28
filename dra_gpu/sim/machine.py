"""The machine that a simulator folder stands for. The daemon imports this, so it must not import pynvml."""

import sys
from pathlib import Path

from dra_gpu.core.errors import InputError
from dra_gpu.node.machine import Machine
from dra_gpu.sim.cgroups import hierarchy

STATE_FOLDER = "simulator"
NODE_FILE = f"{STATE_FOLDER}/node.json"


def require_simulator(folder: Path) -> None:
    try:
        found = (folder / NODE_FILE).is_file()
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}. Run this as the user who created it.") from error
    if not found:
        raise InputError(
            f"{folder} holds no simulated GPUs. Make some with `dra-gpu sim create {folder} --gpus h100:8`."
        )


def simulated_machine(folder: Path, host_root: Path = Path("/")) -> Machine:
    folder = folder.absolute()
    require_simulator(folder)
    command = (sys.executable, "-P", "-m", "dra_gpu.sim.worker", str(folder))
    cuda = (sys.executable, "-P", "-m", "dra_gpu.sim.cuda", str(folder))
    cgroups, controllers = hierarchy(folder, host_root)
    return Machine(
        folder,
        folder,
        host_root,
        folder / "sys",
        folder / "proc",
        command,
        cuda,
        cgroups=cgroups,
        cgroup_controllers=controllers,
        sysfs_command=(sys.executable, "-P", "-m", "dra_gpu.sim.pci", str(folder)),
    )
