"""Limits on a cgroup's GPU memory, as driver 615's memacct.c keeps them under misc, and the kernel under dmem."""

from dataclasses import replace
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.files import read_text, status_of
from dra_gpu.sim import cgroups
from dra_gpu.sim.state import GpuState, MemoryLimit, Process

FIRST_DRIVER = 615
MIB = 2**20


def local_root(folder: Path) -> Path:
    return cgroups.hierarchy(folder)[0] or Path("/sys/fs/cgroup")


def live_limits(state: GpuState, root: Path) -> tuple[MemoryLimit, ...]:
    """A limit ends with its cgroup. Only a caller in the cgroup namespace of the one that set it can find it."""
    return tuple(
        limit
        for limit in state.limits
        if (found := status_of(root / limit.cgroup.lstrip("/"))) and found.st_ino == limit.cgroup_id
    )


def limits_over(state: GpuState, cgroup: Path, root: Path) -> list[MemoryLimit]:
    """Those of the cgroup and its ancestors, nearest first."""
    by_path = {root / limit.cgroup.lstrip("/"): limit for limit in live_limits(state, root)}
    return [by_path[path] for path in (cgroup, *cgroup.parents) if path in by_path]


def used(state: GpuState, limit: MemoryLimit) -> int:
    return MIB * sum(process.memory_mib for process in state.processes if limit.cgroup_id in process.charged)


def charged(folder: Path, state: GpuState, process: Process) -> Process:
    """The process, with the cgroups that pay for its memory. Raises what CUDA would at a hard limit."""
    if not state.limits:
        return process
    stand_in = read_text(folder / f"proc/{process.pid}/cgroup")
    lines = (stand_in or read_text(f"/proc/{process.pid}/cgroup")).splitlines()
    root = local_root(folder)
    cgroup = root / next((line[4:] for line in lines if line.startswith("0::/")), "")
    while cgroup != root and not cgroups.has_controller(cgroup, root):
        cgroup = cgroup.parent  # the kernel names the nearest group that has the controller
    # Under misc the nearest limit alone applies. Memory that was allocated before it was set is never charged.
    limits = limits_over(state, cgroup, root)[: None if cgroups.controller(root) == "dmem" else 1]
    others = replace(state, processes=tuple(other for other in state.processes if other.pid != process.pid))
    for limit in limits:
        if used(others, limit) + process.memory_mib * MIB > limit.hard:
            raise TemporaryError(
                f"CUDA_ERROR_OUT_OF_MEMORY: {limit.cgroup} has a limit of {limit.hard // MIB} MiB, of which "
                f"{used(others, limit) // MIB} are in use. Allocate less."
            )
    return replace(process, charged=tuple(limit.cgroup_id for limit in limits))
