"""The Node conditions by which dra-gpu tells reboot and repair controllers what it cannot cure itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

# The chart's admission policy lists the same two.
REBOOT, REPLACEMENT = "GPURebootRequired", "GPUReplacementRequired"
REASONS = {REBOOT: ("GPUNeedsReboot", "NoGPUNeedsReboot"), REPLACEMENT: ("GPUNeedsReplacing", "NoGPUNeedsReplacing")}


@dataclass(frozen=True)
class Condition:
    is_true: bool
    message: str


def own_conditions(status: Mapping[str, Any]) -> dict[str, Condition]:
    ours = (each for each in status.get("conditions") or () if each["type"] in REASONS)
    return {each["type"]: Condition(each["status"] == "True", each.get("message", "")) for each in ours}


def condition_patch(
    kind: str, causes: Mapping[str, str], current: Condition | None, now: float
) -> dict[str, str] | None:
    """`causes` are by the GPUs' names. A node that has never had any does not get the condition."""
    wanted = Condition(
        bool(causes), " ".join(f"{name}: {cause}" for name, cause in causes.items()) or "No GPU needs that."
    )
    if wanted == current or not (causes or current):
        return None
    time = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    reason = REASONS[kind][not causes]
    patch = {"type": kind, "status": str(wanted.is_true), "reason": reason, "message": wanted.message}
    changes = current is None or current.is_true != wanted.is_true
    return patch | {"lastHeartbeatTime": time} | ({"lastTransitionTime": time} if changes else {})
