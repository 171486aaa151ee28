"""What a Node's labels say about the GPU Operator replacing its NVIDIA driver."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_gpu.core.kube.objects import Node

# Which of these exist depends on the Operator's release and settings. Its driver manager pauses all that do.
DEPLOY_PREFIX = "nvidia.com/gpu.deploy."
PAUSED = "paused-for-driver-upgrade"  # the whole value, or its end
STATE_LABEL = "nvidia.com/gpu-driver-upgrade-state"
# It lasts from the deletion of the old driver pod until the new one is ready. The labels are paused for only a part
# of that, and the unload can follow their pause within seconds.
RESTARTING = "pod-restart-required"
# A driver manager that dies leaves the labels paused. A live one waits five minutes for each pod that does not end.
LONGEST_SECONDS = 1800.0

CLOSED = (
    "The GPU Operator is replacing the NVIDIA driver, so dra-gpu has closed the GPUs. They return when no label "
    f"{DEPLOY_PREFIX}* of the Node says {PAUSED} and {STATE_LABEL} has left {RESTARTING}. A label that stays as it "
    f"is for {LONGEST_SECONDS / 60:g} minutes no longer counts."
)


def upgrade_labels(node: Node) -> list[str]:
    """The keys of the labels that announce an upgrade."""
    paused = [key for key, value in node.labels.items() if key.startswith(DEPLOY_PREFIX) and PAUSED in value]
    # The Operator cordons the node before it gets to that state, so without a cordon the label is a leftover.
    restarting = node.cordoned and node.labels.get(STATE_LABEL) == RESTARTING
    return sorted([*paused, STATE_LABEL] if restarting else paused)


@dataclass(frozen=True)
class Upgrade:
    """Each label has its own clock, so that one which is stuck for ever does not hide the next upgrade."""

    since: Mapping[str, float] = field(default_factory=dict)  # by label: the Unix time at which we first saw it

    def after(self, node: Node, now: float) -> "Upgrade":
        return Upgrade({key: min(self.since.get(key, now), now) for key in upgrade_labels(node)})

    def seconds_left(self, now: float) -> float:
        """For how long NVML stays closed if no label changes."""
        return max([0.0, *(at + LONGEST_SECONDS - now for at in self.since.values())])

    def stalled(self, now: float) -> list[str]:
        return sorted(key for key, at in self.since.items() if now >= at + LONGEST_SECONDS)

    def is_unloading(self, now: float) -> bool:
        """Whether the driver manager is at work, so that whatever has the module open is in its way."""
        return bool(self.since.keys() - {STATE_LABEL, *self.stalled(now)})


def stalled_message(node_name: str, labels: list[str]) -> str:
    more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
    return (
        f"The GPU Operator's upgrade of the NVIDIA driver has not moved for {LONGEST_SECONDS / 60:g} minutes, so "
        f"dra-gpu no longer waits for the labels {', '.join(labels[:3])}{more}. Read the log of the container "
        f"k8s-driver-manager in the driver pod on {node_name}. If there is none, set the paused labels back to true."
    )
