"""A sound GPU that is off offer on purpose. Unlike a fault, this harms no pod, not even one that has yet to start."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dra_gpu.core.gpu.inventory import Inventory
from dra_gpu.core.ledger.device_ref import DeviceRef

GPU_CORDONED = "gpu-cordoned"
MIG_LAYOUT = "mig-layout"
RESET_FAILED = "reset-failed"
GPU_KEPT = "gpu-kept"
KEPT_FOR_LEGACY = "kept-for-legacy"  # the one kind that leaves the GPU on offer to legacy pods


@dataclass(frozen=True)
class Withdrawal:
    gpu: str | None  # a UUID, a name such as gpu-3, or None for every GPU. In a NodeView it is always a UUID
    kind: str  # a label value, which `status` shows; the taint's key is gpu.nvidia.com/<kind>
    message: str  # why, and what ends it
    order: str = ""  # the ID of the order behind it, by which a command sees that the daemon has acted
    closes: bool = True  # whether the GPU is closed in NVML once it is idle


@dataclass(frozen=True)
class RuleTaint:
    """A GPU or partition that a DeviceTaintRule keeps from legacy pods. The scheduler keeps it from claims."""

    ref: DeviceRef
    rule: str


def by_uuid(
    withdrawals: Iterable[Withdrawal], inventory: Inventory, numbers: Mapping[str, int]
) -> tuple[Withdrawal, ...]:
    """One for each GPU that is meant. Those that name no GPU of this node are left out."""
    return tuple(
        replace(withdrawal, gpu=gpu.uuid)
        for withdrawal in withdrawals
        for gpu in inventory.gpus
        if withdrawal.gpu is None or is_named(withdrawal.gpu, f"gpu-{numbers[gpu.uuid]}", gpu.uuid)
    )


def is_named(word: str, name: str, uuid: str) -> bool:
    return word.lower() in (name, uuid.lower())
