"""Keep each holder's devices and spec in place for as long as it lives, and release it afterwards."""

import time
from functools import partial

import structlog

from dra_gpu.agent.claims import read_claim_of
from dra_gpu.agent.loops import Jobs
from dra_gpu.agent.parts import Parts
from dra_gpu.agent.picture import Picture
from dra_gpu.agent.reports import report
from dra_gpu.broker import Conflict
from dra_gpu.core.changes import as_seen_by
from dra_gpu.core.claims import Allocation, allocation_of, describe_holders
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.holdings import Holding
from dra_gpu.node.files import Signature

log = structlog.get_logger()

# A pause between tries never exceeds these: local questions are cheap, those to the API server are not.
LOCAL_PAUSE, REPAIR_PAUSE, API_PAUSE = 0.5, 3.0, 30.0
# Kubelet prepares and unprepares a claim itself; we step in only when it has had this long.
KUBELET_FIRST_SECONDS = 2.0
# A short wait for the last holder to exit is normal, and worth no Event.
QUIET_WAIT_SECONDS = 3.0
# How often the temporary files of killed writers are looked for.
TIDY_SECONDS = 60.0


class Upkeep:
    def __init__(self, parts: Parts) -> None:
        self._parts, self.jobs = parts, Jobs()
        self._in_place: dict[str, tuple[object, Signature | None]] = {}  # what each holder was last repaired for
        self._copied: dict[str, tuple[Holding, Signature | None]] = {}
        self._last: dict[str, Holding] = {}
        self._calm: tuple[object, set[str]] = (None, set())  # under which circumstances, and who
        self._tidy_at = 0.0
        self.has_run = False

    def step(self) -> float | None:
        parts = self._parts
        picture = parts.observer.look()
        if picture is None or not parts.ledger.is_complete():
            return None
        holdings = picture.view.holdings
        last, self._last = self._last, {holding.id: holding for holding in holdings}
        self.jobs.keep_only(set(self._last))
        for gone in {*self._in_place, *self._copied} - self._last.keys():
            self._in_place.pop(gone, None)
            self._copied.pop(gone, None)
        for gone in last.keys() - self._last.keys():
            self._make_sure_it_was_released(last[gone])
        # One holder's coming or going is no reason to look at the others' files again within the same second.
        around = (
            int(time.monotonic()),
            picture.hardware,
            picture.runtime,
            parts.fitter.common_edits,
            parts.pods.by_uid,
        )
        calm = self._calm[1] if around == self._calm[0] and last != self._last else set()
        due = (holding for holding in holdings if holding.id not in calm or last[holding.id] is not holding)
        in_transit = {holding.id for holding in due if self._tend(holding, picture)}
        self._calm = (around, {holding.id for holding in holdings if holding.state == "active"} - in_transit)
        self.has_run = True
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + TIDY_SECONDS
            parts.ledger.tidy()
            parts.specs.tidy()
        return 0.2 if in_transit else None

    def _make_sure_it_was_released(self, holding: Holding) -> None:
        """A record that is removed together with its copy leaves no trace but a pod that still runs."""
        parts = self._parts
        suspects = [uid for uid in holding.pods if holding.state == "active" and self._is_alive(uid)]
        if any(map(parts.witness.has_sandbox, suspects)) and parts.ledger.get(holding.id) is None:
            parts.broker.adopt(holding)
            report(parts.events, "LedgerDamaged", f"The record of {holding.id} was removed, and has been put back.")

    def _is_alive(self, pod_uid: str) -> bool:
        return (pod := self._parts.pods.get(pod_uid)) is not None and not pod.finished

    def _tend(self, holding: Holding, picture: Picture) -> bool:
        """True: something is about to happen to this holder."""
        submit, pods = partial(self.jobs.submit, lane=min(holding.gpu_uuids, default="")), self._parts.pods
        alive = any(map(self._is_alive, holding.pods))
        if self._copied.get(holding.id) != (copy := (holding, self._parts.specs.copy_signature(holding))):
            submit("copy", holding.id, partial(self._restore_copy, *copy), REPAIR_PAUSE)
        if holding.state == "releasing":
            # A static pod comes back to life when kubelet makes its mirror pod again.
            job = self._revive if holding.api == "legacy" and alive else self._release
            submit("release", holding.id, partial(job, holding), LOCAL_PAUSE)
            return True
        if holding.api == "legacy" and not holding.pods:
            return False
        settled_in = abs(time.time() - holding.created) > KUBELET_FIRST_SECONDS
        if not alive and pods.by_uid is not None and (holding.api == "legacy" or settled_in):
            pause = API_PAUSE if holding.api == "dra" and not holding.pods else REPAIR_PAUSE
            submit("sweep", holding.id, partial(self._sweep, holding), pause)
        if holding.state == "active":
            needs = self._needs(holding, picture)
            if self._in_place.get(holding.id) != (needs, self._parts.specs.signature(holding)):
                submit("repair", holding.id, partial(self._repair, holding, needs), REPAIR_PAUSE)
        elif holding.api == "legacy":
            submit("start", holding.id, partial(self._start_legacy, holding), LOCAL_PAUSE)
        elif settled_in and alive:
            submit("start", holding.id, partial(self._start_if_unasked, holding), API_PAUSE)
        return holding.api == "legacy" and (holding.state == "reserved" or not alive)

    def _needs(self, holding: Holding, picture: Picture) -> object:
        """All that a holder's devices and spec depend on. A reset shows as a fault that came and went."""
        hardware, uuids = picture.hardware, holding.gpu_uuids
        boards = hardware.inventory.gpus if hardware.inventory else ()
        gpus = [as_seen_by(holding, gpu) for gpu in boards if gpu.uuid in uuids]
        faults = [fault for fault in hardware.faults if fault.gpu_uuid in uuids]
        return holding, gpus, faults, hardware.epoch, picture.runtime, self._parts.fitter.common_edits

    def _repair(self, holding: Holding, needs: object) -> bool:
        """The file is noted as it was before, so that one altered right after the repair is not taken for ours."""
        before = self._parts.specs.signature(holding)
        self._parts.broker.repair(holding)
        has_no_spec = holding.injection == "plain" or (holding.api, holding.injection) == ("legacy", "foreign")
        if before or has_no_spec:  # otherwise a second deletion would look like the first, already mended
            self._in_place[holding.id] = (needs, before)
        return True

    def _restore_copy(self, holding: Holding, before: Signature | None) -> bool:
        self._parts.broker.restore_copy(holding)
        if before:
            self._copied[holding.id] = (holding, before)
        return True

    def _revive(self, holding: Holding) -> bool:
        self._parts.broker.activate(holding)
        return True

    def _start_legacy(self, holding: Holding) -> bool:
        parts, waited = self._parts, time.time() - holding.created
        pod = parts.pods.get(holding.pods[0])
        try:
            parts.broker.repair(holding)
        except Conflict as conflict:
            if pod and waited > QUIET_WAIT_SECONDS:
                holders = describe_holders(conflict.holders, pod.namespace)
                remedy = "The pod starts once it is free; deleting the pod reschedules it."
                parts.events.on_pod(pod, "GPUInUse", f"The GPU is still held by {holders}. {remedy}")
            return False
        except DraGpuError as error:
            if pod:
                parts.events.on_pod(pod, "GPUNotReady", str(error))
            raise
        if pod and parts.settings.retry_pods and waited > LOCAL_PAUSE:
            parts.pods.ask_for_retry(pod)
        return True

    def _start_if_unasked(self, holding: Holding) -> bool:
        """A pod with a sandbox is one that kubelet takes for prepared, and will not ask about again."""
        if not any(self._parts.witness.has_sandbox(uid) for uid in holding.pods):
            return False
        self._parts.broker.repair(holding)
        return True

    def _sweep(self, holding: Holding) -> bool:
        if not all(map(self._parts.witness.is_over, holding.pods)):
            return False
        if allocation := self._current_allocation(holding):
            if allocation.is_recorded_by(holding):
                return False
            holding = self._parts.broker.wind_down(holding, allocation.pods)
        self._release(holding)
        return True

    def _current_allocation(self, holding: Holding) -> Allocation | None:
        # A claim taken over from a force-deleted pod has no name.
        named = holding.api == "dra" and holding.name
        claim = read_claim_of(self._parts, holding.namespace, holding.name) if named else None
        allocation = allocation_of(claim, self._parts.settings.node_name) if claim else None
        return allocation if allocation and allocation.claim.uid == holding.id and allocation.results else None

    def _release(self, holding: Holding) -> bool:
        """Only the holder as we judged it: a prepare may have revived it, or given it a new pod, meanwhile."""
        freed = self._parts.broker.release(holding, self._parts.witness.may_be_running, only_if_unchanged=True)
        if freed:
            log.info("released", holder=holding.id, devices=[grant.device for grant in holding.grants])
        return freed
