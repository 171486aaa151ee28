"""The processes on a GPU. The NVIDIA driver leaves out those that have no PID in the caller's namespace."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pynvml

from dra_gpu.core.gpu.processes import MPS_SERVER, GpuProcess
from dra_gpu.node.nvml.calls import UNSUPPORTED, CallError, call, optional, unless

NO_INSTANCE = 0xFFFFFFFF
UTILIZATION_SECONDS = 10
# pynvml raises SUCCESS if NVML asks for no buffer.
NO_SAMPLES = frozenset((pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS))


def has_processes(handle: Any, gpu_instance: int | None = None, compute_instance: int | None = None) -> bool:
    """An MPS server does not count, but its clients do.

    It asks the GPU and not a MIG device, which would subscribe this session to the instance.
    """
    return any(
        _may_be(process.gpuInstanceId, gpu_instance)
        and _may_be(process.computeInstanceId, compute_instance)
        and not (kind == "Compute" and _is_mps_server(process.pid))
        for kind in ("Compute", "MPSCompute", "Graphics")
        for process in unless(UNSUPPORTED, f"nvmlDeviceGet{kind}RunningProcesses_v3", handle) or ()
    )


def read_processes(handle: Any) -> list[GpuProcess]:
    """Each once, though it may be in several lists. Raises CallError rather than leave one out."""
    clients = unless(UNSUPPORTED, "nvmlDeviceGetMPSComputeRunningProcesses_v3", handle) or []
    graphics = unless(UNSUPPORTED, "nvmlDeviceGetGraphicsRunningProcesses_v3", handle) or []
    memory: dict[tuple[int, int], list[int | None]] = defaultdict(list)
    for process in (*call("nvmlDeviceGetComputeRunningProcesses_v3", handle), *graphics, *clients):
        memory[process.pid, process.gpuInstanceId].append(process.usedGpuMemory)
    percents, under_mps = _percents(handle) if memory else None, {client.pid for client in clients}
    return [
        GpuProcess(
            pid,
            gpu_instance=None if instance == NO_INSTANCE else instance,
            memory_bytes=max((figure for figure in figures if figure is not None), default=None),
            percent=None if percents is None or pid in under_mps else percents.get(pid, 0),
            mps_client=pid in under_mps,
        )
        for (pid, instance), figures in memory.items()
    ]


def _percents(handle: Any) -> Mapping[int, int | None] | None:
    """By PID, without those that did no work. None if NVML does not say."""
    since = int((time.time() - UTILIZATION_SECONDS) * 1e6)
    try:
        samples = unless(NO_SAMPLES, "nvmlDeviceGetProcessUtilization", handle, since)
    except CallError as error:
        if error.is_fatal:
            raise
        return None
    if not samples:  # a GPU that works and names no process keeps no samples
        rates = optional("nvmlDeviceGetUtilizationRates", handle)
        return {} if rates and not rates.gpu else None
    by_pid = defaultdict(list)
    for sample in samples:
        by_pid[sample.pid].append(sample.smUtil)
    # Some NVIDIA drivers fill the buffer with numbers far above 100.
    return {pid: sum(each) // len(each) if max(each) <= 100 else None for pid, each in by_pid.items()}


def _may_be(reported: int, wanted: int | None) -> bool:
    return wanted is None or reported in (wanted, NO_INSTANCE)


def _is_mps_server(pid: int) -> bool:
    """A process that has no name here counts as work."""
    try:
        name = optional("nvmlSystemGetProcessName", pid) or ""
    except (CallError, UnicodeDecodeError):
        return False
    return name.rpartition("/")[2] == MPS_SERVER
