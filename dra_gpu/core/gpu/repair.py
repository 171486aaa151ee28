"""What a faulty GPU needs: a reset, a reboot of its node, or replacing. It follows from the faults and past resets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from dra_gpu.core.gpu.inventory import Fault

DAY = 86400.0
# Automatic resets in a day. A GPU that needs more is broken, or a workload keeps breaking it.
MOST_PER_GPU, MOST_PER_NODE = 3, 8
# After a reset that found the GPU in use, so that a passing cause does not use up the day's tries.
IN_USE_PAUSE_SECONDS = 300.0
MOST_KEPT = 256

RESET_KINDS = frozenset(("xid", "reset-required", "ecc"))
REBOOT_KINDS, REBOOT_XIDS = frozenset(("reboot-required", "gpu-lost")), frozenset((79, 151))
REPLACE_KIND, REPLACE_XID = "row-remap-failed", 64

# declined: an order that was never begun. interrupted: dra-gpu ended before it had the result.
Outcome = Literal["running", "done", "refused", "in-use", "failed", "interrupted", "declined"]


@dataclass(frozen=True)
class Attempt:
    gpu_uuid: str
    at: float  # Unix time
    boot_id: str
    order: str = ""  # what tells its order from any other. Empty for an automatic reset
    outcome: Outcome = "running"
    message: str = ""


@dataclass(frozen=True)
class History:
    attempts: tuple[Attempt, ...] = ()  # oldest first
    # By UUID, the boot in which the GPU came to need a reboot. It is forgotten once the GPU is seen without a fault.
    reboots_asked: Mapping[str, str] = field(default_factory=dict)

    def with_attempt(self, new: Attempt) -> "History":
        """It replaces its own earlier state. Attempts of earlier boots count only towards the day's limits."""
        others = (old for old in self.attempts if replace(old, outcome=new.outcome, message=new.message) != new)
        kept = [old for old in others if old.boot_id == new.boot_id or abs(new.at - old.at) < DAY]
        declined = [old for old in kept if old.outcome == "declined"]
        if len(kept) >= MOST_KEPT:
            kept.remove((declined or kept)[0])
        return replace(self, attempts=(*kept, new))

    def of_order(self, order: str) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.order == order), None)

    def last(self, uuid: str, boot_id: str, *outcomes: Outcome) -> Attempt | None:
        ours = (each for each in reversed(self.attempts) if (each.gpu_uuid, each.boot_id) == (uuid, boot_id))
        return next((each for each in ours if each.outcome in outcomes), None)

    def failure(self, uuid: str, boot_id: str) -> Attempt | None:
        """A failed reset leaves the GPU in an unknown state, until a reboot or a reset that succeeds."""
        last = self.last(uuid, boot_id, "done", "failed")
        return last if last and last.outcome == "failed" else None

    def limit_reached(self, uuid: str, now: float) -> str | None:
        today = [each.gpu_uuid for each in self.attempts if not each.order and abs(now - each.at) < DAY]
        if today.count(uuid) >= MOST_PER_GPU:
            return f"it has had {MOST_PER_GPU} automatic resets within a day"
        if len(today) >= MOST_PER_NODE:
            return f"the node has had {MOST_PER_NODE} automatic resets within a day"
        return None

    def is_pausing(self, uuid: str, boot_id: str, now: float) -> bool:
        last = self.last(uuid, boot_id, "done", "in-use")
        return bool(last and last.outcome == "in-use" and abs(now - last.at) < IN_USE_PAUSE_SECONDS)


@dataclass(frozen=True)
class Need:
    remedy: Literal["reset", "reboot", "replacement"]
    cause: str


def need_of(
    uuid: str, faults: Sequence[Fault], why_no_reset: str | None, history: History, boot_id: str, now: float
) -> Need | None:
    """`faults` are that GPU's. One that merely does not answer needs nothing yet, because that often passes."""
    if worn := next((f for f in faults if f.kind == REPLACE_KIND or f.xid == REPLACE_XID), None):
        return Need("replacement", cause_of(worn))
    fault = next((fault for fault in faults if fault.kind in RESET_KINDS), None)
    gone = next((f for f in faults if f.kind in REBOOT_KINDS or f.xid in REBOOT_XIDS), None)
    if gone and not history.last(uuid, boot_id, "running"):  # a GPU may vanish for a moment during its reset
        cause = cause_of(gone)
    elif failure := history.failure(uuid, boot_id):
        cause = f"Its reset failed. {failure.message}"
    elif fault is None:
        return None
    elif obstacle := why_no_reset or _lasting_setback(uuid, history, boot_id, now):
        cause = f"{cause_of(fault)} It cannot be reset. {obstacle}"
    else:
        return Need("reset", cause_of(fault))
    if history.reboots_asked.get(uuid, boot_id) != boot_id:
        return Need("replacement", f"A reboot has not helped. {cause}")
    return Need("reboot", cause)


def _lasting_setback(uuid: str, history: History, boot_id: str, now: float) -> str | None:
    last = history.last(uuid, boot_id, "running", "done", "refused", "in-use")
    if last and (last.outcome == "refused" or (last.outcome == "in-use" and history.limit_reached(uuid, now))):
        return last.message
    return None


def cause_of(fault: Fault) -> str:
    """The first sentence of its message. The others are the remedy."""
    return fault.message.partition(". ")[0].rstrip(".") + "."
