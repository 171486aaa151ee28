"""Patches the Node's allocatable devices at once. Kubelet does so only every 10 s, and pods fail in between."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from dra_gpu.core.deviceplugin.allocatable import (
    allocatable_edits,
    leftover_resources,
)
from dra_gpu.core.deviceplugin.plan import GPU_RESOURCE
from dra_gpu.core.deviceplugin.resources import LegacyResource
from dra_gpu.core.errors import DraGpuError, TemporaryError
from dra_gpu.core.kube.objects import Node
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.kubelet.checkpoint import CheckpointReader
from dra_gpu.kubelet.pod_resources import healthy_ids, ids_in_use
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.reconcile import Clock, Notifier

log = structlog.get_logger()

# Kubelet is asked at this interval whether it has the new device list. After so many tries the list is sent again.
CONFIRM_PAUSE, CONFIRM_TRIES = 0.05, 20
LEFTOVER_PAUSE = REPEAT_SECONDS = 5.0


@dataclass
class AllocatableUpdater:
    _state: NodeState
    _node: NodeInformer
    _ledger: Ledger
    _checkpoint: CheckpointReader
    _pod_resources_socket: Path
    _notifier: Notifier
    _clock: Clock
    _listed: Mapping[str, LegacyResource] = field(default_factory=dict)
    _unconfirmed: int = 0
    _last_edit: tuple[object, Node | None, float] = (None, None, 0.0)

    def set_desired(self, listed: Mapping[str, LegacyResource]) -> None:
        if listed != self._listed:
            self._listed = listed
            self._notifier.notify()

    def reconcile(self, resend_lists: Callable[[], object]) -> float | None:
        """A count is lowered at once, but raised only after kubelet has confirmed the device list behind it."""
        listed = self._listed
        node, snapshot = self._node.get(), self._state.snapshot()
        if node is None or snapshot is None:
            return None
        if snapshot.config.legacy_mode == "extendedResource":
            return self._remove_leftovers(node)
        lowered = allocatable_edits(listed, node, confirmed=())
        if any(lowered):
            self._patch(*lowered)  # without waiting for kubelet, which may be slow or out of reach
            return CONFIRM_PAUSE
        if not any(allocatable_edits(listed, node, confirmed=listed.keys())):
            self._unconfirmed = 0
            return None
        confirmed = self._confirmed(listed)
        if listed is self._listed and any(raised := allocatable_edits(listed, node, confirmed)):
            self._patch(*raised)
        if confirmed == listed.keys():
            return None
        self._unconfirmed += 1
        if self._unconfirmed % CONFIRM_TRIES == 0:
            resend_lists()
        return CONFIRM_PAUSE if self._unconfirmed < 2 * CONFIRM_TRIES else 1.0

    def set_to_zero(self, resources: Iterable[str]) -> None:
        self._patch({}, dict.fromkeys(resources, "0"))

    def _confirmed(self, listed: Mapping[str, LegacyResource]) -> set[str]:
        try:
            known = healthy_ids(self._pod_resources_socket)
        except TemporaryError as error:
            raise TemporaryError(
                f"{error}. Check --pod-resources-socket. Until it answers, a freed GPU takes up to 10 s longer to "
                "return to legacy pods."
            ) from error
        return {name for name, resource in listed.items() if known[name] >= resource.healthy_ids}

    def _patch(self, capacity: Mapping[str, str | None], allocatable: Mapping[str, str | None]) -> None:
        """The same patch of the same Node is not repeated at once, because it only means that the informer lags."""
        edit, node, now = (capacity, allocatable), self._node.get(), self._clock.monotonic()
        if edit == self._last_edit[0] and node is self._last_edit[1] and now < self._last_edit[2] + REPEAT_SECONDS:
            return
        try:
            self._node.patch_resources(capacity, allocatable)
            self._last_edit = (edit, node, now)
        except DraGpuError as error:
            raise TemporaryError(
                f"cannot patch the Node's status, so the scheduler hears of changes only from kubelet, up to 15 s "
                f"late, and legacy pods sent meanwhile may be refused: {error}"
            ) from error

    def _remove_leftovers(self, node: Node) -> float | None:
        """On 1.34 the scheduler serves an extended resource through DRA only if the Node does not list it at all."""
        leftovers, checkpoint = leftover_resources(node), self._checkpoint.read()
        if not leftovers and all(assignment.resource != GPU_RESOURCE for assignment in checkpoint.assignments):
            return None
        # Kubelet refuses pods that get the resource from DRA while it remembers any pod that got it from a plugin.
        # It reloads ended pods from its checkpoint at every start, and this List call makes it drop them.
        in_use = {resource for *_, resource in ids_in_use(self._pod_resources_socket)}
        in_use |= {grant.request for held in self._ledger.read() if held.api == "legacy" for grant in held.grants}
        # Kubelet would put the resource back on the Node while it remembers the plugin, which is five minutes.
        if forgotten := dict.fromkeys(leftovers - in_use - checkpoint.resources):
            self._patch(forgotten, forgotten)
            log.info("removed extended resources from the Node", resources=list(forgotten))
        return LEFTOVER_PAUSE
