"""Records a claim in the ledger as soon as its pod is bound, because prepare can come minutes later."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import structlog

from dra_gpu.core.claims.allocation import (
    Allocation,
    ClaimRef,
    describe_holders,
    entry_for,
    entry_in_use,
    with_vfio_config,
)
from dra_gpu.core.claims.mps_reach import out_of_reach
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.daemon.dra.allocations import UNALLOCATED_RETRY_SECONDS, AllocationReader, PodClaim
from dra_gpu.daemon.events import report_held_twice
from dra_gpu.daemon.ledger.pod_liveness import PodLiveness
from dra_gpu.daemon.ledger.queue import PodQueue
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import PodInformer
from dra_gpu.node.cdi.spec_store import CdiSpecStore
from dra_gpu.node.ledger.broker import Broker, Conflict
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.reconcile import Clock

log = structlog.get_logger()


@dataclass
class ClaimReservations:
    _state: NodeState
    _ledger: Ledger
    _specs: CdiSpecStore
    _broker: Broker
    _queue: PodQueue
    _allocations: AllocationReader
    _pods: PodInformer
    _liveness: PodLiveness
    _events: EventRecorder
    _clock: Clock
    _done: set[PodClaim] = field(default_factory=set)

    def reconcile(self) -> float | None:
        if self._pods.by_uid is None or self._state.complete_snapshot() is None:
            return None
        pods = [pod for pod in self._pods.by_uid.values() if not pod.finished]
        current = {(pod.uid, name) for pod in pods for name in pod.claims}
        self._allocations.forget_all_but(current)
        self._done &= current
        for pod in pods:
            for name in pod.claims:
                # Only once, because a pod still looks alive for a moment after its claim is unprepared.
                if not pod.deleting and (pod.uid, name) not in self._done and self._reserve_for(pod, name):
                    self._done.add((pod.uid, name))
        return None if current == self._done else UNALLOCATED_RETRY_SECONDS

    def are_done(self, pod: Pod) -> bool:
        return all((pod.uid, name) in self._done for name in pod.claims)

    def reserve(self, allocation: Allocation) -> LedgerEntry:
        """The claim's entry, with all its pods. Idempotent. Raises Conflict while a device is held by another."""
        if (entry := self._ledger.get(allocation.claim.uid)) is None:
            snapshot = self._state.require()
            if snapshot.hardware.problem:
                raise TemporaryError(snapshot.hardware.problem)
            entry = self._queue.reserve(entry_for(allocation, snapshot.view, snapshot.catalog, self._clock.time()))
        if not allocation.is_recorded_by(entry):
            raise Conflict((entry,))  # an earlier allocation of this claim, which is released once its pods are gone
        if with_vfio_config(entry, allocation) is not entry:
            entry = self._broker.amend(entry, lambda current: with_vfio_config(current, allocation))
        if not set(allocation.pods) <= set(entry.pods):
            gone = {uid for uid in entry.pods if uid not in allocation.pods and self._liveness.is_gone(uid)}
            self._broker.set_pods(entry, lambda pods: (set(pods) - gone) | set(allocation.pods))
        return entry

    def adopt_running(self, pods: Sequence[Pod]) -> None:
        """For a rebuild of the ledger: records the claims of every pod that kubelet has prepared."""
        recorded = {(uid, entry.name) for entry in self._ledger.read() if entry.api == "dra" for uid in entry.pods}
        for pod in pods:
            missing = [name for name in pod.claims if (pod.uid, name) not in recorded]
            for name in missing if missing and self._is_prepared(pod) else ():
                if allocation := self._allocations.read(pod.namespace, name):
                    self._adopt(allocation)
        self._done = set()

    def _reserve_for(self, pod: Pod, name: str) -> bool:
        """False if it should be tried again."""
        if (allocation := self._allocations.of_pod(pod, name)) is None:
            return False
        if not allocation.results:
            return True
        with logging_for(allocation.claim):
            try:
                if pod.started and self._ledger.get(allocation.claim.uid) is None:
                    if self._is_prepared(pod):
                        self._adopt(allocation)
                    return True
                entry = self.reserve(allocation)
                if entry.state == "releasing" and not (pod.started or pod.ending):
                    self._broker.activate(entry)  # kubelet may still take the claim for prepared, and never ask
                self._queue.forget_failure(entry.id)
                for warning in out_of_reach(pod, [*self._earlier_entries(pod), replace(entry, pods=(pod.uid,))]):
                    self._events.on_pod(pod, "GPUOutOfReach", warning)
            except Conflict as conflict:
                self._queue.forget_failure(allocation.claim.uid)
                if not pod.started:  # kubelet may have started it on the claim's old allocation
                    self._events.on_pod(pod, "GPUInUse", waiting_message(conflict, allocation.claim))
                return False
            except InputError as error:  # prepare will fail with the same error, where the user sees it
                self._queue.record_failure(allocation.claim.uid, allocation.pods, error)
            except DraGpuError as error:
                log.debug("cannot reserve yet", error=str(error))
                self._queue.record_failure(allocation.claim.uid, allocation.pods, error)
                return False
        return True

    def _earlier_entries(self, pod: Pod) -> Iterable[LedgerEntry]:
        """Looked up one by one, because going over the ledger for each pod would make a restart quadratic."""
        allocations = (self._allocations.of_pod(pod, name) for name in pod.claims if (pod.uid, name) in self._done)
        return filter(None, (self._ledger.get(each.claim.uid) for each in allocations if each and each.results))

    def _is_prepared(self, pod: Pod) -> bool:
        has_sandbox = not pod.finished and self._liveness.has_sandbox(pod.uid)
        return pod.started if has_sandbox is None else has_sandbox

    def _adopt(self, allocation: Allocation) -> None:
        snapshot = self._state.require()
        found = entry_in_use(allocation, snapshot.view, snapshot.features, self._clock.time())
        if found.grants and self._ledger.get(found.id) is None:
            found = replace(found, injection="foreign" if self._specs.is_foreign(found) else "cdi")
            report_held_twice(self._events, found, self._broker.adopt(found))


def logging_for(claim: ClaimRef) -> AbstractContextManager[None]:
    return structlog.contextvars.bound_contextvars(claim=f"{claim.namespace}/{claim.name}", claim_uid=claim.uid)


def waiting_message(conflict: Conflict, claim: ClaimRef) -> str:
    holders = describe_holders(conflict.holders, claim.namespace)
    return f"the GPU allocated to claim {claim.name} is still held by {holders}. The pod starts once it is free."
