"""The simulated hardware's stored state, and NVML's error codes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, TypeVar

from dra_gpu.sim.models import MODELS, Model

T = TypeVar("T")
NO_INSTANCE = 0xFFFFFFFF
COMPUTE_MODES = {0: "DEFAULT", 2: "PROHIBITED", 3: "EXCLUSIVE_PROCESS"}
FabricState = Literal["completed", "not-started", "in-progress", "failed", "slow"]
ResetOutcome = Literal["works", "cures-nothing", "fails", "hangs"]
Confidential = Literal["off", "not-ready", "ready"]


class Code(IntEnum):
    """NVML's return codes. A test compares them with pynvml's."""

    SUCCESS = 0
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    ALREADY_INITIALIZED = 5
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    IRQ_ISSUE = 11
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    CORRUPTED_INFOROM = 14
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    IN_USE = 19
    MEMORY = 20
    NO_DATA = 21
    VGPU_ECC_NOT_SUPPORTED = 22
    INSUFFICIENT_RESOURCES = 23
    FREQ_NOT_SUPPORTED = 24
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    NOT_READY = 27
    GPU_NOT_FOUND = 28
    INVALID_STATE = 29
    RESET_TYPE_NOT_SUPPORTED = 30
    UNKNOWN = 999


class Refusal(Exception):
    """Ends a simulated call with an NVML error code."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


def require(condition: object, otherwise: int) -> None:
    if not condition:
        raise Refusal(otherwise)


def found(value: T | None, otherwise: Code) -> T:
    if value is None:
        raise Refusal(otherwise)
    return value


@dataclass(frozen=True)
class Captured:
    """What a board from a capture has that no model says."""

    model: Model
    device: int  # of its PCI address, as is the next
    function: int
    pci_class: int
    sysfs_root: str | None  # its folder under /sys/devices. None: sysfs did not list it


@dataclass(frozen=True)
class Board:
    uuid: str
    model_name: str
    minor: int
    slot: int  # its position in PCI order, which never changes
    pci_domain: int
    pci_root_bus: int
    pci_bus: int
    numa_node: int
    nvlink_peers: tuple[int, ...] = ()  # the slot at the far end of each direct link
    on_switch: bool = False
    present: bool = True
    virtualization: Literal["none", "passthrough", "vgpu"] = "none"
    brand: int | None = None  # None: the model's
    architecture: int | None = None
    persistence: bool = False  # as nvidia-persistenced keeps it, so it outlasts a reset and a reboot
    registration: FabricState = "completed"  # with the fabric, if the board has one
    captured: Captured | None = None
    reset: ResetOutcome = "works"  # of `nvidia-smi --gpu-reset`
    unbound: bool = False  # not `present` to the NVIDIA driver, but still on the PCI bus

    @property
    def model(self) -> Model:
        return self.captured.model if self.captured else MODELS[self.model_name]

    @property
    def address(self) -> tuple[int, int, int, int]:
        """Its PCI domain, bus, device and function."""
        place = (self.captured.device, self.captured.function) if self.captured else (0, 0)
        return self.pci_domain, self.pci_bus, *place

    @property
    def bus_id(self) -> str:
        """As sysfs spells it."""
        return "{:04x}:{:02x}:{:02x}.{:x}".format(*self.address)


@dataclass(frozen=True)
class CallFault:
    id: str
    effect: Literal["slow", "hang", "fail"]
    call: str | None  # None: every call
    gpu_uuid: str | None  # None: every GPU, and the calls that name none
    seconds: float = 0
    code: int = 0
    times: int | None = None  # None: until it is cleared
    one_lock: bool = False  # slow calls wait for each other, in every process


@dataclass(frozen=True)
class Node:
    boards: tuple[Board, ...]
    driver_version: str
    cuda_version: int
    processor: str  # x86_64 or aarch64
    clique: str | None = None  # <cluster UUID>.<clique ID>
    driver_loaded: bool = True
    lists_unattached: bool = True  # False: after an init with NO_ATTACH, the count of GPUs is 0
    fabric_ready: bool = True  # False: no registration completes
    remap_fields_under_mig: bool = False
    confidential: Confidential = "off"
    driver_loads: int = 1  # a session dies when this changes
    faults: tuple[CallFault, ...] = ()

    @property
    def present(self) -> list[Board]:
        """In the order of NVML's indexes."""
        return [board for board in self.boards if board.present]

    @property
    def driver_branch(self) -> int:
        return int(self.driver_version.partition(".")[0])


@dataclass(frozen=True)
class ComputeInstance:
    id: int
    serial: int  # IDs are reused; this tells a handle that its instance has gone
    profile_id: int
    start: int
    slices: int
    uuid: str
    mig_index: int


@dataclass(frozen=True)
class GpuInstance:
    id: int
    serial: int
    profile_id: int
    start: int
    compute_instances: tuple[ComputeInstance, ...] = ()


@dataclass(frozen=True)
class Process:
    pid: int
    kind: Literal["compute", "graphics", "mps"]
    memory_mib: int
    gpu_instance: int = NO_INSTANCE
    compute_instance: int = NO_INSTANCE
    pid_namespace: int | None = None  # the inode of the one in which it has that PID. None: every one
    utilization: int = 0
    also_graphics: bool = False  # both lists have it, each with all its memory
    memory_unavailable: bool = False
    charged: tuple[int, ...] = ()  # the IDs of the cgroups whose limits its memory counts against


@dataclass(frozen=True)
class MemoryLimit:
    cgroup: str  # from the root of the hierarchy
    cgroup_id: int  # its inode
    soft: int  # in bytes, as is the next
    hard: int


@dataclass(frozen=True)
class Event:
    serial: int
    type: int
    data: int
    gpu_instance: int = NO_INSTANCE
    compute_instance: int = NO_INSTANCE


@dataclass(frozen=True)
class Readings:
    utilization: int = 0
    memory_utilization: int = 0
    temperature: int = 32
    power_milliwatts: int = 0
    energy_millijoules: int = 0  # the total at `energy_time`, from when it grows with the power
    energy_time: float = 0

    def energy_at(self, now: float) -> int:
        return self.energy_millijoules + int(self.power_milliwatts * max(0, now - self.energy_time))


@dataclass(frozen=True)
class Memory:
    corrected_errors: int = 0  # since the NVIDIA driver last started the GPU
    uncorrected_errors: int = 0
    lifetime_corrected_errors: int = 0
    lifetime_uncorrected_errors: int = 0
    remapped_rows: int = 0
    remap_pending: bool = False
    remap_failed: bool = False


@dataclass(frozen=True)
class GpuState:
    epoch: int = 0  # handles from another epoch are stale
    serial: int = 0  # the last one given to an instance or event
    lost: bool = False
    lost_code: int = Code.UNKNOWN  # what NVML answers then
    started: bool = False  # a client has attached since the last reset
    start_time: float = 0  # when it last got a client after having been stopped
    recovery_action: int = 0
    mig_enabled: bool = False
    mig_pending: bool = False  # the mode after the next reset
    instances: tuple[GpuInstance, ...] = ()
    processes: tuple[Process, ...] = ()
    events: tuple[Event, ...] = ()
    memory: Memory = Memory()
    readings: Readings = Readings()
    limits: tuple[MemoryLimit, ...] = ()  # they end when the NVIDIA driver stops the GPU

    @property
    def mig_devices(self) -> list[tuple[GpuInstance, ComputeInstance]]:
        return [(instance, compute) for instance in self.instances for compute in instance.compute_instances]
