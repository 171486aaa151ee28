"""What keeps NVIDIA's kernel module from being unloaded. It opens no device, so it does not become one of them."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.core.kube.cgroups import pod_uid_of
from dra_gpu.node.files import names_in
from dra_gpu.node.machine import Machine

# A driver container has its own /dev below the driver root.
DEVICE_NODE = re.compile(r"/dev/nvidia(\d+|ctl|-uvm|-uvm-tools|-modeset|-nvswitch\w+|-nvlink|-caps/.+)( \(deleted\))?$")
UNLOADED_BY_THE_OPERATOR = {"nvidia_modeset", "nvidia_uvm", "nvidia_peermem", "nvidia_fs", "nvidia_vgpu_vfio", "gdrdrv"}


@dataclass(frozen=True)
class ModuleUser:
    pid: int
    command: str
    pod_uid: str | None


def module_users(machine: Machine, nodes: re.Pattern[str] = DEVICE_NODE) -> Iterator[ModuleUser]:
    """The processes that have one of these device nodes open. Without hostPID, only those of our own pod are seen."""
    for name in filter(str.isdigit, names_in(machine.proc)):
        process = machine.proc / name
        with contextlib.suppress(OSError):  # it has ended, or is not ours to see
            if any(_is_device_node(each, nodes) for each in (process / "fd").iterdir()):
                pod_uid = pod_uid_of((process / "cgroup").read_text(errors="replace"))
                command = (process / "comm").read_text(errors="replace").strip()
                yield ModuleUser(int(name), command, pod_uid)


def dependent_modules(machine: Machine) -> list[str]:
    """The kernel modules that need NVIDIA's, and that the GPU Operator does not unload."""
    modules = ("nvidia", *UNLOADED_BY_THE_OPERATOR)
    found = {holder for module in modules for holder in names_in(machine.sys / "module" / module / "holders")}
    return sorted(found - UNLOADED_BY_THE_OPERATOR)


def _is_device_node(descriptor: Path, nodes: re.Pattern[str]) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return bool(nodes.search(str(descriptor.readlink())))
    return False
