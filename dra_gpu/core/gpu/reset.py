"""Which GPUs can be reset alone, what a reset takes from them, and what nvidia-smi's answer means."""

import re
from dataclasses import dataclass
from typing import Literal

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.sharing import TimeSlice
from dra_gpu.core.ledger.device_ref import Partition

# refused: this board or node cannot do it. in-use: it may work later. failed: the GPU may be worse off than before.
Setback = Literal["refused", "in-use", "failed"]

AMPERE = (8, 0)
# nvidia-smi's exit statuses for a bad argument, no support, no permission, no such GPU, and no NVML or too old a one.
NEVER_BEGAN = frozenset((2, 3, 4, 6, 12, 13))
IN_USE = re.compile(r"in use by|being used by", re.IGNORECASE)
REFUSED = re.compile(r"not supported|reset together|primary GPU|vGPU mode|couldn't run|unavailable", re.IGNORECASE)
FAILED = re.compile(r"could not|did not complete|unable to reset|error (occurred|encountered)", re.IGNORECASE)


class ResetError(TemporaryError):
    def __init__(self, outcome: Setback, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


@dataclass(frozen=True)
class SavedInstance:
    partition: Partition
    compute_slices: tuple[int, ...]  # of each compute instance


@dataclass(frozen=True)
class SavedSettings:
    """What to put back after a reset. None: the default, or unknown."""

    persistent: bool = False
    power_milliwatts: int | None = None
    compute_mode: int | None = None
    time_slice: TimeSlice | None = None
    mig_mode: bool = False
    instances: tuple[SavedInstance, ...] = ()


def why_not_alone(gpu: Gpu) -> str | None:
    """After nvidia-smi's manual. An A100 on an NVSwitch also needs Fabric Manager, which only nvidia-smi can tell."""
    if gpu.vgpu_guest:
        return "It is a vGPU, which only its host can reset."
    if (gpu.nvlinks or gpu.nvswitch_links) and (gpu.compute_capability or (0, 0)) < AMPERE:
        return "Before Ampere, GPUs that are joined by NVLink can only be reset together."
    return None


def saved_layout(gpu: Gpu) -> SavedSettings:
    """A pending MIG mode is what the administrator wants after the reset."""
    if gpu.mig is None or not gpu.mig.pending:
        return SavedSettings()
    instances = (
        SavedInstance(Partition(i.profile_id, i.placement), tuple(c.compute_slices for c in i.compute_instances))
        for i in gpu.mig.instances
    )
    return SavedSettings(mig_mode=True, instances=tuple(instances))


def setback_of(status: int, output: str) -> Setback | None:
    """None: the GPU was reset. The text counts too, because nvidia-smi exits with 0 after some refusals."""
    if IN_USE.search(output):
        return "in-use"
    if status in NEVER_BEGAN or REFUSED.search(output):
        return "refused"
    return "failed" if status or FAILED.search(output) else None
