"""Finds the driver root of a node whose NVIDIA driver the GPU Operator installs."""

import contextlib
import posixpath
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.cdi.search import NVML, library_files
from dra_gpu.node.files import read_text
from dra_gpu.node.machine import Machine

VALIDATIONS = "/run/nvidia/validations"
# The Operator's validator writes it once the NVIDIA driver works, and removes it at the start of each upgrade.
DRIVER_READY = f"{VALIDATIONS}/driver-ready"
ROOT_KEY = "NVIDIA_DRIVER_ROOT"
DRIVER_CONTAINER = "/run/nvidia/driver"  # before release 24.6 the file is empty, and stands for this root
PERSISTENCED = "run/nvidia-persistenced"


def has_operator(host_root: Path) -> bool:
    with contextlib.suppress(TemporaryError):
        return Root(host_root).folder(VALIDATIONS) is not None
    return True


def named_by_operator(host_root: Path) -> Path | None:
    """As a path on the host. None unless the Operator names a root that has NVML."""
    host = Root(host_root)
    with contextlib.suppress(TemporaryError):
        if file := host.file(DRIVER_READY):
            pairs = (line.partition("=") for line in read_text(host.here(file)).splitlines())
            named = {key.strip(): value.strip() for key, _, value in pairs}.get(ROOT_KEY) or DRIVER_CONTAINER
            if posixpath.isabs(named) and (folder := host.folder(named)) and _has_nvml(host.here(folder)):
                return Path(folder)
    return None


def instead_of_the_hosts(host_root: Path) -> Path | None:
    """The Operator's root, if the host has no NVIDIA driver of its own. The Operator prefers the host's too."""
    with contextlib.suppress(TemporaryError):
        if (named := named_by_operator(host_root)) and not _has_nvml(host_root):
            return named
    return None


def current_driver_root(machine: Machine) -> Path:
    """As this process sees it. It differs from the machine's if the Operator was not ready when that was chosen."""
    named = instead_of_the_hosts(machine.host_root) if machine.follows_operator else None
    return Root(machine.host_root).here(str(named)) if named else machine.driver_root


def relink_persistenced(machine: Machine, link: Path = Path("/var/run/nvidia-persistenced")) -> None:
    """The chart links NVML's path for that daemon to the host's folder, but a driver container has its own daemon."""
    if machine.follows_operator and machine.host_root != Path("/") and link.is_symlink():
        root = machine.driver_root if machine.host_driver_root.is_relative_to("/run") else machine.host_root
        with contextlib.suppress(OSError):  # persistence mode then reads as off, which errs on the safe side
            if link.readlink() != root / PERSISTENCED:
                link.unlink()
                link.symlink_to(root / PERSISTENCED)


def _has_nvml(root: Path) -> bool:
    return any(library_files(Root(root), NVML))
