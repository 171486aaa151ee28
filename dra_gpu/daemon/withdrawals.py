"""Finds out when a withdrawal has taken effect, so that a drain can trust that no new pod will get the GPU."""

from dataclasses import dataclass, field
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.ledger.race import LONGEST_GRACE_SECONDS
from dra_gpu.daemon.dra.publisher import SlicePublisher
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kubelet.pod_resources import healthy_ids
from dra_gpu.reconcile import Clock, Notifier

# Neither a slice write that changes nothing nor kubelet's new list sends a notification.
POLL_SECONDS = 0.25
# Where kubelet cannot be asked, it has had the list for several seconds by then.
UNASKED_SECONDS = 2 * LONGEST_GRACE_SECONDS


@dataclass
class WithdrawalCheck:
    _state: NodeState
    _publisher: SlicePublisher
    _pod_resources_socket: Path
    _notifier: Notifier
    _clock: Clock
    _unconfirmed_since: dict[str, float] = field(default_factory=dict)  # by device ID
    _confirmed: set[str] = field(default_factory=set)

    def reconcile(self) -> float | None:
        snapshot = self._state.complete_snapshot()
        withdrawals = snapshot.view.withdrawals if snapshot else ()
        unused = _unused_ids(snapshot) if snapshot and withdrawals else {}
        still_listed = {unused[device_id] for device_id in self._still_healthy(set(unused))}
        published = self._publisher.published_withdrawals
        settled = frozenset(each for each in withdrawals if each in published and each.gpu not in still_listed)
        if settled != self._state.settled:
            self._state.settled = settled
            self._notifier.notify()
        return None if settled.issuperset(withdrawals) else POLL_SECONDS

    def _still_healthy(self, ids: set[str]) -> set[str]:
        """Kubelet is asked only until it has confirmed each ID."""
        now = self._clock.monotonic()
        self._confirmed &= ids
        self._unconfirmed_since = {each: self._unconfirmed_since.get(each, now) for each in ids - self._confirmed}
        if self._unconfirmed_since:
            try:
                healthy = set[str]().union(*healthy_ids(self._pod_resources_socket).values())
            except TemporaryError:
                healthy = {each for each, since in self._unconfirmed_since.items() if now < since + UNASKED_SECONDS}
            self._confirmed = ids - healthy
        return ids - self._confirmed


def _unused_ids(snapshot: NodeSnapshot) -> dict[str, str]:
    """The UUID of the withdrawn GPU behind each ID that no legacy pod holds."""
    view = snapshot.view
    withdrawn = view.withdrawn_from_legacy
    held = set[str]().union(*(group.ids for entry in view.entries if entry.api == "legacy" for group in entry.groups))
    devices = (device for resource in snapshot.legacy.values() for device in resource.devices)
    return {each.id: each.ref.gpu_uuid for each in devices if each.ref.gpu_uuid in withdrawn and each.id not in held}
