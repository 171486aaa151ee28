"""Setting and reading a cgroup's limit on GPU memory. The error codes are those of nvml.h."""

import os
from dataclasses import replace
from pathlib import Path

import pynvml

from dra_gpu.sim import cgroups
from dra_gpu.sim.calls.table import DEVICE, POINTER, call
from dra_gpu.sim.memory_limits import FIRST_DRIVER, MIB, limits_over, live_limits, used
from dra_gpu.sim.session import Session, Target
from dra_gpu.sim.state import Code, MemoryLimit, found, require

MAX = pynvml.NVML_DEVICE_MEMORY_LIMIT_MAX


def _opened(device: Target, name: bytes | None) -> tuple[Path, Path]:
    """The cgroup, and the root of its hierarchy."""
    require(device.node.driver_branch >= FIRST_DRIVER, Code.FUNCTION_NOT_FOUND)
    require(not device.is_mig and not device.state.mig_enabled, Code.NOT_SUPPORTED)
    cgroup = Path(os.fsdecode(found(name, Code.INVALID_ARGUMENT)))
    require(cgroup.is_absolute() and cgroup.is_dir(), Code.OPERATING_SYSTEM)
    root = cgroups.root_above(cgroup)
    require(cgroups.controller(root), Code.NOT_SUPPORTED)
    return cgroup, root


@call("nvmlDeviceSetMemoryLimits_v1", DEVICE, POINTER)
def set_limits(session: Session, device: Target, address: int) -> None:
    given = pynvml.c_nvmlSetMemoryLimits_v1_t.from_address(address)
    cgroup, root = _opened(device, given.nameSpace and os.fsencode(given.nameSpace))
    total = found(device.model.memory_mib, Code.NOT_SUPPORTED) * MIB
    fits = all(each <= total or each == MAX for each in (given.softLimit, given.hardLimit))
    require(fits and given.softLimit <= given.hardLimit, Code.INVALID_ARGUMENT)
    require(cgroup != root, Code.NOT_SUPPORTED)
    # Under misc, a group without the controller takes a limit, which then never applies.
    require(cgroups.controller(root) == "misc" or cgroups.has_controller(cgroup, root), Code.NOT_FOUND)
    limit = MemoryLimit(f"/{cgroup.relative_to(root)}", cgroup.stat().st_ino, given.softLimit, given.hardLimit)
    with session.changing(device) as device:
        require(used(device.state, limit) <= limit.hard, Code.INVALID_ARGUMENT)
        others = tuple(each for each in live_limits(device.state, root) if each.cgroup != limit.cgroup)
        limits = others if (limit.soft, limit.hard) == (0, MAX) else (*others, limit)
        if set(limits) != set(device.state.limits):
            session.store.write_gpu(device.board.uuid, replace(device.state, limits=limits))


@call("nvmlDeviceGetMemoryLimits_v1", DEVICE, POINTER)
def get_limits(session: Session, device: Target, address: int) -> None:
    out = pynvml.c_nvmlGetMemoryLimits_v1_t.from_address(address)
    cgroup, root = _opened(device, out.nameSpace and os.fsencode(out.nameSpace))
    limit = found(next(iter(limits_over(device.state, cgroup, root)), None), Code.NOT_FOUND)
    out.softLimit, out.hardLimit, out.currentUsed = limit.soft, limit.hard, used(device.state, limit)
