"""A process on a GPU, as NVML lists it. `None` means that NVML does not say."""

from dataclasses import dataclass
from typing import NamedTuple

MPS_SERVER = "nvidia-cuda-mps-server"


class GpuProcess(NamedTuple):
    """A tuple, because it passes from the NVML child for each process of each sample (`benchmarks.watchdog`)."""

    pid: int
    gpu_instance: int | None = None
    memory_bytes: int | None = None
    percent: int | None = None  # of the last seconds in which it ran a kernel
    mps_client: bool = False


@dataclass(frozen=True)
class Origin:
    """What /proc says of it."""

    pod_uid: str | None = None
    program: str = ""
    ended: bool = False  # NVML lists a PID for as long as the process's children keep its files open
