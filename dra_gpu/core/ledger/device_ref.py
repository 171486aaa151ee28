"""The parts of a GPU that can be held, and which of them can be held together."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from dra_gpu.core.gpu.inventory import ComputeInstance, Fault, Gpu, GpuInstance, Placement


@dataclass(frozen=True)
class Partition:
    """A MIG device, identified by its placement, because instance IDs are reused and do not survive a reboot."""

    profile_id: int
    placement: Placement
    compute_instance: int | None = None  # set only when the compute instance is smaller than its GPU instance

    def find_on(self, gpu: Gpu) -> tuple[GpuInstance, ComputeInstance] | None:
        if gpu.mig is None or not (instance := gpu.mig.instance_at(self.profile_id, self.placement)):
            return None
        profile = gpu.mig.profile(self.profile_id)
        for compute in instance.compute_instances:
            fills = profile is None or compute.compute_slices >= profile.compute_slices
            if self.compute_instance == (None if fills else compute.id):
                return instance, compute
        return None


@dataclass(frozen=True)
class Share:
    """One of `total` numbered slots or, in the `memory` scheme, `amount` bytes of `total`."""

    scheme: Literal["slots", "replicas", "memory"]  # replicas are the device plugin's slots
    total: int
    slot: int | None = None
    amount: int = 1


def memory_fraction(shares: Iterable[Share]) -> Fraction:
    """How much of a device's memory these shares were promised together. A replica is promised none."""
    amounts: Counter[int] = Counter()
    slots = set()
    for share in shares:
        if share.scheme == "memory":
            amounts[share.total] += share.amount
        elif share.scheme == "slots":
            slots.add((share.total, share.slot))
    amounts.update(total for total, _ in slots)
    return sum((Fraction(amount, total) for total, amount in amounts.items()), Fraction())


@dataclass(frozen=True)
class DeviceRef:
    """A whole GPU, a partition of it, or a share of either."""

    gpu_uuid: str
    partition: Partition | None = None
    share: Share | None = None
    vfio: bool = False  # the whole GPU, for a virtual machine

    @property
    def type(self) -> Literal["gpu", "mig", "share", "vfio"]:
        return "share" if self.share else "mig" if self.partition else "vfio" if self.vfio else "gpu"

    def overlaps(self, other: "DeviceRef") -> bool:
        """Whether the two use some of the same part of a GPU."""
        if self.gpu_uuid != other.gpu_uuid:
            return False
        ours, theirs = self.partition, other.partition
        if ours is None or theirs is None:
            return True
        if (ours.profile_id, ours.placement) == (theirs.profile_id, theirs.placement):
            ids = (ours.compute_instance, theirs.compute_instance)
            return None in ids or ids[0] == ids[1]
        return ours.placement.overlaps(theirs.placement)

    def excludes(self, other: "DeviceRef") -> bool:
        """Whether these two can never be held at once. `fits` also adds up shares."""
        if not self.overlaps(other):
            return False
        ours, theirs = self.share, other.share
        if ours is None or theirs is None or self.partition != other.partition:
            return True
        if "replicas" in (ours.scheme, theirs.scheme):
            # A replica's device ID has its slot but not the total, so it stays the same when their number changes.
            return ours.scheme != theirs.scheme or ours.slot == theirs.slot
        return ours.slot is not None and ours == theirs

    def fits(self, held: Iterable["DeviceRef"]) -> bool:
        """Whether this can be held at the same time as all of `held`."""
        neighbours = [other for other in held if self.overlaps(other)]
        if any(self.excludes(other) for other in neighbours):
            return False
        return self.share is None or memory_fraction(ref.share for ref in (self, *neighbours) if ref.share) <= 1

    def is_hit_by(self, fault: Fault) -> bool:
        if fault.gpu_uuid != self.gpu_uuid:
            return False
        return fault.placement is None or self.partition is None or self.partition.placement.overlaps(fault.placement)
