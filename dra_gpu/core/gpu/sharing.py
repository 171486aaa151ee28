"""How processes share one GPU or partition: by time slices or under MPS."""

import hashlib
from dataclasses import dataclass
from typing import Literal

TimeSlice = Literal["Default", "Short", "Medium", "Long"]
# NVML's numbers, as a `Change` stores them.
DEFAULT_COMPUTE_MODE, EXCLUSIVE_THREAD, PROHIBITED, EXCLUSIVE_PROCESS = "0", "1", "2", "3"
VOLTA = (7, 0)  # the compute capability from which MPS has a multi-user mode and serves 48 clients


@dataclass(frozen=True)
class Mps:
    """One device's limits under an MPS control daemon. Grants that name the same daemon share it."""

    daemon: str  # a DNS label
    thread_percentage: int | None = None
    memory_limit_mib: int | None = None
    multi_user: bool = False
    per_client: bool = False  # the limits differ between the daemon's clients, so they go in the environment


@dataclass(frozen=True)
class Iommu:
    """Which device nodes a virtual machine gets."""

    prefer_iommufd: bool = False
    api_device: bool = False


@dataclass(frozen=True)
class Sharing:
    """The empty value asks for no setting."""

    time_slice: TimeSlice | None = None
    mps: Mps | None = None
    cgroup: bool = False  # the NVIDIA driver holds each container to the memory of its shares
    iommu: Iommu | None = None  # of a VFIO device


def daemon_name(prefix: str, *identity: str) -> str:
    return f"{prefix}-{hashlib.sha256(','.join(identity).encode()).hexdigest()[:10]}"
