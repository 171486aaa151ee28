"""The hardware, as NVML and sysfs describe it. `None` means that the GPU or the NVIDIA driver does not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# Which driver has a GPU. host: we have not touched it. boot: others have bound it to vfio-pci. The rest are our doing.
# moving: it is being rebound. stuck: the kernel has not finished that. unbound: it was cut short. passed: on vfio-pci.
# returning: on the NVIDIA driver again, but not yet in NVML. owed: in NVML, with its settings yet to be put back.
BindingState = Literal["host", "boot", "moving", "stuck", "unbound", "passed", "returning", "owed"]


@dataclass(frozen=True, order=True)
class Placement:
    """A range of a GPU's memory slices."""

    start: int
    size: int

    @property
    def slices(self) -> range:
        return range(self.start, self.start + self.size)

    def overlaps(self, other: "Placement") -> bool:
        return self.start < other.start + other.size and other.start < self.start + self.size


@dataclass(frozen=True)
class MigProfile:
    name: str  # such as 1g.10gb+me
    id: int  # what creation takes; not the index that the profile query takes
    compute_slices: int
    max_instances: int
    memory_bytes: int
    multiprocessors: int
    copy_engines: int
    decoders: int
    encoders: int
    jpeg_engines: int
    ofa_engines: int
    placements: tuple[Placement, ...]


@dataclass(frozen=True)
class ComputeInstance:
    id: int
    uuid: str  # MIG-...
    mig_index: int  # the j of NVIDIA's i:j notation
    compute_slices: int
    multiprocessors: int


@dataclass(frozen=True)
class GpuInstance:
    """A live partition. It occupies its slices even while it has no compute instance."""

    id: int
    profile_id: int
    placement: Placement
    compute_instances: tuple[ComputeInstance, ...]


@dataclass(frozen=True)
class Mig:
    enabled: bool
    pending: bool  # the mode after the next reset
    switchable: bool  # the mode changes without a reset
    profiles: tuple[MigProfile, ...]
    instances: tuple[GpuInstance, ...] = ()

    def profile(self, profile_id: int) -> MigProfile | None:
        return next((profile for profile in self.profiles if profile.id == profile_id), None)

    def instance_at(self, profile_id: int, placement: Placement) -> GpuInstance | None:
        return next((i for i in self.instances if (i.profile_id, i.placement) == (profile_id, placement)), None)


@dataclass(frozen=True)
class PciDevice:
    """A GPU as sysfs shows it, whichever driver has it."""

    address: str
    vendor_id: int
    device_id: int
    name: str | None = None  # in the node's PCI database
    addressable_bytes: int = 0
    has_iommufd: bool = False
    pcie_root: str | None = None
    numa_node: int | None = None
    binding: BindingState = "host"
    obstacle: str | None = None  # why a virtual machine cannot have it

    @property
    def is_away(self) -> bool:
        """NVML cannot see it, or must keep off it."""
        return self.binding not in ("host", "owed")


@dataclass(frozen=True)
class Gpu:
    uuid: str
    index: int
    minor: int | None
    product_name: str
    brand: str = "Unknown"  # spelt as NVIDIA publishes it: Nvidia, GeForce
    architecture: str = "Unknown"  # likewise: Hopper, Ada Lovelace
    compute_capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    addressing_mode: str | None = None
    pci_bus_id: str | None = None  # as sysfs spells it: 0000:3b:00.0
    pci_class: int | None = None
    pcie_root: str | None = None
    numa_node: int | None = None
    module_id: int | None = None
    pci_distances: Mapping[str, int] = field(default_factory=dict)  # peer's bus ID to NVML's topology level
    nvlinks: Mapping[str, int] = field(default_factory=dict)  # peer's bus ID to the number of direct links
    nvswitch_links: int = 0
    clique: str | None = None  # <cluster UUID>.<clique ID>
    vgpu_guest: bool = False
    mig: Mig | None = None
    reserved_bytes: int | None = None  # the part of its memory that the NVIDIA driver and the firmware keep
    pci_id: int | None = None  # the device's ID and then the vendor's, as in 0x233010DE
    pci_subsystem_id: int | None = None
    pci: PciDevice | None = None  # read only for VFIO passthrough, and never stored

    def __hash__(self) -> int:
        return hash(self.uuid)  # the mappings above have no hash


@dataclass(frozen=True)
class Inventory:
    driver_version: str  # as reported, leading zeros kept
    cuda_version: int | None  # 12080 is 12.8
    gpus: tuple[Gpu, ...]  # in PCI order


@dataclass(frozen=True)
class Fault:
    """Why a GPU, or one partition of it, is out of service."""

    gpu_uuid: str
    kind: str  # a label value: xid, gpu-lost, ...; the taint's key is gpu.nvidia.com/<kind>
    message: str  # what happened and what to do
    xid: int | None = None
    placement: Placement | None = None  # None: the whole GPU
    failed: bool = True  # False: it takes no new pods, but running ones are fine and are never evicted
