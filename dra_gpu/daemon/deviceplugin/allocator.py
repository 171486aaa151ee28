"""Answers kubelet's GetPreferredAllocation and Allocate."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import structlog

from dra_gpu.core.cdi.edits import ContainerEdits, why_not_plain
from dra_gpu.core.cdi.spec import cdi_device_id
from dra_gpu.core.claims.allocation import describe_holders
from dra_gpu.core.deviceplugin.preferred_allocation import prefer
from dra_gpu.core.deviceplugin.resources import LegacyResource, check_request
from dra_gpu.core.deviceplugin.withdrawn import refuse_inheritance
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu.memory_limits import require_limits
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.ledger.limited import LIMITED_GRANT_PREFIX
from dra_gpu.core.ledger.race import awaiting_admission, may_wait_for
from dra_gpu.daemon.metrics.counters import Metrics
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kube.objects import PodInformer
from dra_gpu.kubelet.checkpoint import GRANT_PREFIX, GRANT_VARIABLE
from dra_gpu.node.deadline import finishes_within, in_background
from dra_gpu.node.gpu.configurator import DeviceConfigurator
from dra_gpu.node.ledger.broker import Broker, Conflict
from dra_gpu.reconcile import Clock

log = structlog.get_logger()

# Kubelet admits no pod during these calls. A third of this may go to the snapshot, and the rest to the ledger.
ANSWER_SECONDS = 0.8
MOST_LOGGED = 64  # device IDs, of which a pod can have thousands


@dataclass
class Allocator:
    _state: NodeState
    _broker: Broker
    _configurator: DeviceConfigurator
    _pods: PodInformer
    _metrics: Metrics
    _clock: Clock
    _may_delete: Callable[[], bool]
    seconds: float = ANSWER_SECONDS

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        snapshot = self._state.require_within(self.seconds / 3)
        view, offered = snapshot.lists_view, _resource(snapshot, resource)
        return prefer(view, offered, available, required, size, snapshot.config, snapshot.scheduler_order)

    def allocate(self, resource: str, ids: Sequence[str]) -> str | ContainerEdits:
        """Only records the grant. Its CDI spec is written once its pod is known and the previous holder has gone."""
        logged = {"resource": resource, "devices": ids[:MOST_LOGGED], "count": len(ids)}
        with structlog.contextvars.bound_contextvars(**logged), self._metrics.request("allocate"):
            answer_at = self._clock.monotonic() + self.seconds
            snapshot = self._state.require_within(self.seconds / 3)
            faults = (self._state.hardware or snapshot.hardware).faults
            devices = check_request(_resource(snapshot, resource), ids)
            for device in devices if faults else ():
                if fault := next(filter(device.ref.is_hit_by, faults), None):
                    raise TemporaryError(f"{device.id} is out of service: {fault.message}")
            refuse_inheritance(devices, (*snapshot.view.entries, *snapshot.released), self._pods.by_uid or {})
            plain = snapshot.runtime.injects_plainly(snapshot.config.injection)
            for device in devices if plain else ():  # without CDI, nothing would hold its container back
                if device.sharing.mps and (obstacle := snapshot.view.lacks_mps(device.ref.gpu_uuid)):
                    raise TemporaryError(obstacle.message)
            grants = tuple(GrantedDevice(device.id, device.ref, resource, sharing=device.sharing) for device in devices)
            require_limits(grants, snapshot.view)
            prefix = LIMITED_GRANT_PREFIX if any(grant.sharing.cgroup for grant in grants) else GRANT_PREFIX
            entry = LedgerEntry(
                prefix + secrets.token_hex(10),
                "legacy",
                "active" if plain else "reserved",
                grants,
                created=self._clock.time(),
                injection="plain" if plain else "cdi",
            )
            answer = self._plain_edits(entry) if plain else cdi_device_id(entry, entry.grants[0])
            pods = self._pods.by_uid or {}
            newcomers = awaiting_admission(snapshot.view.entries, pods)
            recorded = in_background(
                lambda: self._broker.reserve(
                    entry,
                    may_wait_for=lambda claim: may_wait_for(claim, newcomers, pods, self._may_delete()),
                    yielded=snapshot.queue.yielded,
                )
            )
            try:
                # A CDI name gives nothing until there is an entry. If this one fails, kubelet's checkpoint restores it.
                if plain or finishes_within(recorded, self.seconds * 2 / 3):
                    recorded.result()
                else:
                    log.warning("the ledger is slow to write, so the pod waits for its CDI spec", holder=entry.id)
            except Conflict as conflict:
                raise TemporaryError(
                    f"the GPU went to {describe_holders(conflict.holders, None)} while this pod was being scheduled. "
                    "The pod's controller will replace it; create a bare pod again."
                ) from conflict
            if plain:
                # No CDI spec holds its container back, so the GPU is set up now. The ledger reconciler retries.
                finishes_within(in_background(lambda: self._broker.repair(entry)), answer_at - self._clock.monotonic())
            log.info("allocated", holder=entry.id)
            return answer

    def _plain_edits(self, entry: LedgerEntry) -> ContainerEdits:
        common, devices = self._configurator.edits(entry)
        edits = sum(devices.values(), common) + ContainerEdits(env=(f"{GRANT_VARIABLE}={entry.id}",))
        if problem := why_not_plain(edits):
            raise TemporaryError(problem)
        return edits


def _resource(snapshot: NodeSnapshot, resource: str) -> LegacyResource:
    if resource not in snapshot.legacy:
        raise InputError(f"this node no longer offers {resource}. Create the pod again.")
    return snapshot.legacy[resource]
