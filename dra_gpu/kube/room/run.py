"""One run of `make-room --apply` for one pod: keep the GPUs, plan again, evict, hand over, and wait."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from dra_gpu.core.errors import DraGpuError, TemporaryError
from dra_gpu.core.kube.keep import LEASE_SECONDS
from dra_gpu.core.kube.objects import pod_from
from dra_gpu.core.ledger.race import COOLING_SECONDS
from dra_gpu.explain import pod_causes
from dra_gpu.explain.findings import counted, sentence, some
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import NoPlan, Planner
from dra_gpu.explain.room.progress import awaited, intruder, replacements, winners
from dra_gpu.explain.room.tenants import Tenant, title, to_evict
from dra_gpu.explain.room.verdict import plan_for, refusal, why_not_waiting
from dra_gpu.explain.room.what_if import WhatIf
from dra_gpu.explain.snapshot import Json, Snapshot, key_of
from dra_gpu.kube.client import ApiError, Client
from dra_gpu.kube.drain import POLL_PAUSE_FACTOR, QUIET_SECONDS, RETRY_SECONDS, try_eviction
from dra_gpu.kube.room.handover import Handover
from dra_gpu.kube.room.hold import RENEW_AFTER_SECONDS, Hold, require_no_other_run
from dra_gpu.kube.snapshot_reader import SnapshotReader
from dra_gpu.reconcile import Clock

POLL_SECONDS = 0.25
# The scheduler's back-off is 10 s at most, so a pod that is not bound by then has something else in its way.
BINDING_SECONDS = 30.0


class TimeIsUp(TemporaryError):
    pass


@dataclass
class Run:
    _client: Client
    _reader: SnapshotReader
    _plan: Plan
    _most_evictions: float
    _say: Callable[[str], None]
    _clock: Clock
    evicted: list[Json] = field(default_factory=list)
    _deadline: float = math.inf
    _said: set[str] = field(default_factory=set)
    _earlier: set[str] = field(default_factory=set)  # the UIDs of all pods before the first eviction
    _handover: Handover | None = None

    def __post_init__(self) -> None:
        self._pod, spot = self._plan.demand.workload.pod, self._plan.spot
        self.hold = Hold(self._client, spot.node, spot.gpus, self._pod["metadata"]["uid"], self._clock)

    def apply(self, seconds: float) -> None:
        """Returns once the pod and all moved pods run."""
        self._deadline = self._clock.monotonic() + seconds
        try:
            self._require_evictable()
            self.hold.take()
            self._say(f"keeping {', '.join(gpu.name for gpu in self.hold.gpus)} of {self.hold.node.name}")
            self._clock.sleep(QUIET_SECONDS)
            snapshot = self._plan_again()
            self._handover = Handover(self._client, self._reader, snapshot, self._plan.spot, self.hold)
            self._handover.rehearse(self._pod)
            self._require_evictable()
            self._make_room(self._handover)
        except DraGpuError as error:
            done = f"{counted(len(self.evicted), 'pod')} had been evicted." if self.evicted else "Nobody was evicted."
            raise TemporaryError(f"{error}\n{done}") from error
        finally:
            self._clean_up()

    def _plan_again(self) -> Snapshot:
        """Only now can the GPUs' holders no longer grow in number."""
        snapshot = self._reader.for_room([self._pod])
        require_no_other_run(snapshot.all("Node"), self._pod["metadata"]["uid"], self._clock.time(), self.hold.id)
        planner = Planner(WhatIf(snapshot, self.hold.id))
        found = plan_for(planner, snapshot, self._unchanged_pod(), self._most_evictions, self._plan)
        if isinstance(found, NoPlan):
            raise TemporaryError(f"things have changed since the plan was made, and {refusal(self._pod, found)}")
        self._plan = found
        self._earlier = set(snapshot.pods_by_uid)
        return snapshot

    def _make_room(self, handover: Handover) -> None:
        plan = self._plan
        self._evict(move.tenant for move in plan.moves)
        if plan.moves and plan.preempted:  # or a preempted pod's replacement could take a moved one's place
            self._wait(lambda: self._while_pending(lambda: self._unmoved("to be placed", _is_bound)))
        self._evict(plan.preempted)
        self._wait(lambda: self._while_pending(self._holders))
        if plan.spot.parts:  # a legacy pod's GPUs must all come on offer at once, and a claim's do so only after this
            self._clock.sleep(COOLING_SECONDS)
        try:
            self._wait(lambda: self._bind(handover), BINDING_SECONDS)
        except TimeIsUp as error:
            raise TemporaryError(f"room was made, but the pod was not placed. {self._why_unbound()}") from error
        self._wait(self._start)
        self._say(f"pod {title(self._pod)} runs on {self._pod['spec']['nodeName']}")
        self.hold.release()
        self._wait(lambda: self._unmoved("to run", _has_started))
        for move in plan.moves:
            self._say(f"pod {move.tenant} has a replacement that runs")

    def _require_evictable(self) -> None:
        """The API server checks the right, its policies and each budget, and evicts nobody."""
        for pod in to_evict(self._plan.victims).values():
            if why := try_eviction(self._client, pod_from(pod), dry_run=True):
                raise TemporaryError(f"pod {title(pod)} cannot be evicted: {why}")

    def _evict(self, tenants: Iterable[Tenant]) -> None:
        for pod in to_evict(tenants).values():
            self._wait(functools.partial(self._try_eviction, pod), pause=RETRY_SECONDS)

    def _try_eviction(self, pod: Json) -> Sequence[str]:
        self.hold.renew()
        self._unchanged_pod()
        if late := self.hold.unconfirmed:
            return [f"dra-gpu to confirm that it still keeps {late[0].name}"]
        if why := try_eviction(self._client, pod_from(pod)):
            if not self.evicted:
                raise TemporaryError(f"pod {title(pod)} cannot be evicted: {why}")
            return [f"pod {title(pod)}: {why}"]
        self.evicted.append(pod)
        self._say(f"evicted pod {title(pod)}")
        return []

    def _while_pending(self, step: Callable[[], Sequence[str]]) -> Sequence[str]:
        """A pod that has found a place by itself needs no more waiting."""
        self.hold.renew()
        return [] if _is_bound(self._current_pod()) else step()

    def _holders(self) -> Sequence[str]:
        pods, claims = self._reader.pods_and_claims(self._plan.spot.node)
        if who := intruder(self._plan, claims):
            raise TemporaryError(f"{who} has taken one of the GPUs that were kept for the pod.")
        late = (f"dra-gpu to confirm that it still keeps {gpu.name}" for gpu in self.hold.unconfirmed)
        return [*awaited(self._plan, pods, claims, self.hold.holders), *late]

    def _bind(self, handover: Handover) -> Sequence[str]:
        if _is_bound(pod := self._current_pod()):
            return []
        if not self.hold.is_released:
            self.hold.renew()
        handover.advance(pod)
        return [f"the scheduler to place pod {title(pod)}"]

    def _why_unbound(self) -> str:
        pods, claims = self._reader.pods_and_claims(self._plan.spot.node)
        if others := winners(self._plan, pods, claims, self.hold.holders):
            return f"The scheduler gave the freed GPUs to {some(others)} instead."
        return f"The scheduler last said: {sentence(pod_causes.scheduler_message(self._pod))}"

    def _start(self) -> Sequence[str]:
        """The GPUs stay kept until the ledger has the pod, or the other API would offer them for a moment."""
        pod = self._current_pod()
        if pod["status"]["phase"] == "Failed" and not _has_started(pod):
            raise TemporaryError(f"the pod was placed, but failed: {pod['status'].get('message', 'see its Events')}")
        if not self.hold.is_released:
            self.hold.look()  # without a renewal, because the rest is up to kubelet
            if pod["metadata"]["uid"] in self.hold.holders or pod["spec"]["nodeName"] != self.hold.node.name:
                self.hold.release()
        return [] if _has_started(pod) else [f"pod {title(pod)} to start"]

    def _unmoved(self, goal: str, is_done: Callable[[Json], bool]) -> Sequence[str]:
        moved = [move.tenant.pods[0] for move in self._plan.moves]
        pods = [pod for space in {key_of(pod)[1] for pod in moved} for pod in self._reader.pods(space)]
        done = Counter(replacements(filter(is_done, pods), self._earlier))
        late = []
        for pod, controller in zip(moved, replacements(moved, ()), strict=True):
            done[controller] -= 1
            late += [f"the replacement of pod {title(pod)} {goal}"] * (done[controller] < 0)
        return late

    def _current_pod(self) -> Json:
        pod = self._reader.current(key_of(self._pod))
        if pod is None or pod["metadata"]["uid"] != self._pod["metadata"]["uid"] or pod_from(pod).deleting:
            raise TemporaryError(f"pod {title(self._pod)} has been deleted meanwhile.")
        self._pod = pod
        return pod

    def _unchanged_pod(self) -> Json:
        pod = self._current_pod()
        is_edited = pod["spec"] != self._plan.demand.workload.spec
        if why := why_not_waiting(pod) or ("Its spec was edited." if is_edited else None):
            raise TemporaryError(f"pod {title(pod)} has changed meanwhile. {why}")
        return pod

    def _wait(self, step: Callable[[], Sequence[str]], seconds: float = math.inf, pause: float = POLL_SECONDS) -> None:
        """`step` returns what is still awaited."""
        deadline = min(self._deadline, self._clock.monotonic() + seconds)
        while True:
            started = self._clock.monotonic()
            try:
                pending = step()
            except ApiError as error:
                if not error.is_transient:
                    raise
                pending = [f"the API server: {error}"]
            if not pending:
                return
            if (now := self._clock.monotonic()) >= deadline:
                raise TimeIsUp("\n  ".join(["the time is up, while still waiting for:", *pending]))
            for each in pending:
                if each not in self._said:
                    self._said.add(each)
                    self._say(f"waiting for {each}")
            self._clock.sleep(max(pause, min(RENEW_AFTER_SECONDS, POLL_PAUSE_FACTOR * (now - started))))

    def _clean_up(self) -> None:
        try:
            if self._handover and not _is_bound(self._pod):
                with contextlib.suppress(ApiError):  # the scheduler has changed it, or the next step fails too
                    self._handover.undo(self._reader.current(key_of(self._pod)))
            self.hold.release()
        except DraGpuError as error:
            self._say(f"the GPUs will be offered again within {LEASE_SECONDS} s, as they cannot be now: {error}")


def _is_bound(pod: Json) -> bool:
    return bool(pod["spec"].get("nodeName"))


def _has_started(pod: Json) -> bool:
    return pod["status"]["phase"] == "Running" or ((known := pod_from(pod)).finished and known.has_run)
