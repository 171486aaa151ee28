"""Starts the change of each GPU that is free, and answers in the label nvidia.com/mig.config.state and in Events."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from dra_gpu.core.claims.allocation import describe_holders
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.gpu.reset import ResetError
from dra_gpu.core.kube.objects import Node
from dra_gpu.core.layouts.mig_parted import Entry
from dra_gpu.core.layouts.plan import LayoutPlan, follows_label
from dra_gpu.core.layouts.progress import (
    ANSWERED_ANNOTATION,
    NVIDIA_SERVES,
    ORDER_LABEL,
    STATE_LABEL,
    State,
    state_of,
    unreadable,
    unserved,
    withdrawals,
)
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.layouts.changer import LayoutChanger, ModeStillPending
from dra_gpu.daemon.layouts.orders import LayoutOrders
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.node.ledger.broker import Rebuilding
from dra_gpu.node.ledger.maintenance import Held
from dra_gpu.reconcile import Clock, Notifier, WorkQueue

# Between tries of a change that fails.
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 120.0
# A reset that has not helped will hardly help the next time, and each one disturbs the NVIDIA driver.
RESET_PAUSE = 3600.0
# Nothing announces that a sandbox has gone, or that a pause is over.
RECHECK_SECONDS = 1.0
# A pod that the scheduler chose just before its GPU went off offer is bound and in the ledger within this.
BINDING_SECONDS = 1.0
# A DaemonSet replaces the pod of NVIDIA's MIG manager well within this.
HANDOVER_SECONDS = 10.0


@dataclass(frozen=True)
class _Failure:
    entry: Entry  # it says nothing about another layout
    message: str
    pause: float
    not_before: float


@dataclass
class LayoutManager:
    _state: NodeState
    _orders: LayoutOrders
    _changer: LayoutChanger
    _node: NodeInformer
    _pods: PodInformer
    _events: EventRecorder
    _jobs: WorkQueue
    _notifier: Notifier
    _clock: Clock
    _failures: dict[str, _Failure] = field(default_factory=dict)  # by UUID
    _off_offer_since: dict[str, float] = field(default_factory=dict)
    _changing: set[str] = field(default_factory=set)
    _nvidia_seen_at: float = -math.inf  # infinite until we have seen it gone

    def __post_init__(self) -> None:
        self._problems, self._waits = ProblemReporter(self._events), ProblemReporter(self._events, "Normal")

    def reconcile(self) -> float | None:
        was_changing = bool(self._changing)  # a change may end between the snapshot and a later look
        snapshot, node = self._state.snapshot(), self._node.get()
        if snapshot is None or node is None or self._pods.by_uid is None:
            return None
        file_problem = self._orders.file_problem if snapshot.view.inventory.gpus else None
        problems = {file_problem: "InvalidConfig"} if file_problem else {}
        if (plan := snapshot.layout) is None:
            self._failures, self._off_offer_since = {}, {}
            self._waits.update({})
            self._report(problems | dict.fromkeys(self._stand_aside(snapshot, node), "MIGLayoutIgnored"))
            return None
        if plan.name != self._orders.name():
            return 0.0
        can_act = self._can_act(snapshot)
        failures = self._failures_of(snapshot, plan)
        state = state_of(plan, failures, is_settled=can_act and not was_changing and not self._changing)
        causes = [plan.error] if plan.error else [f"{_names(snapshot, [u])}: {why}" for u, why in failures.items()]
        failed = (f"The MIG layout {plan.name} is not in place: {cause}" for cause in causes)
        self._report(problems | dict.fromkeys(failed, "MIGLayoutFailed"))
        # This comes first, so that no GPU changes while the label still says success.
        if self._answer(node, plan.name, state) and state == "success":
            skipped = f" It does not cover {_names(snapshot, plan.skipped)}." if plan.skipped else ""
            message = f"The MIG layout {plan.name} is in place on {_names(snapshot, plan.matching)}.{skipped}"
            self._events.report("MIGLayoutApplied", message, "Normal")
        if not can_act:
            self._off_offer_since = {}
        else:
            self._waits.update(dict.fromkeys(self._start_changes(snapshot, plan), "MIGLayoutWaiting"))
        return RECHECK_SECONDS if plan.changes or state == "pending" else None

    def _report(self, reasons_by_message: Mapping[str, str]) -> None:
        """An Event expires within an hour, so `dra-gpu status` shows them too."""
        self._problems.update(reasons_by_message)
        if self._state.layout_problems != (messages := tuple(reasons_by_message)):
            self._state.layout_problems = messages
            self._notifier.notify()

    def _can_act(self, snapshot: NodeSnapshot) -> bool:
        """Not while the GPUs are only remembered, or the ledger may lack a holder, as of NVIDIA's device plugin."""
        state = self._state
        if snapshot.hardware.problem or state.node_faults or state.other_driver or state.complete_snapshot() is None:
            return False
        self._nvidia_seen_at = min(self._nvidia_seen_at, now := self._clock.monotonic())
        return now >= self._nvidia_seen_at + HANDOVER_SECONDS

    def _stand_aside(self, snapshot: NodeSnapshot, node: Node) -> Iterable[str]:
        """Takes back our answer, and returns what the administrator should know."""
        view, nvidia_serves = snapshot.view, self._orders.nvidia_serves()
        if ANSWERED_ANNOTATION in node.annotations:
            self._node.patch_metadata({} if nvidia_serves else {STATE_LABEL: None}, {ANSWERED_ANNOTATION: None})
        opted_in = any(follows_label(gpu, view.policy(gpu.uuid)) for gpu in view.inventory.gpus)
        if nvidia_serves:
            self._nvidia_seen_at = math.inf
            return [NVIDIA_SERVES] if opted_in else []
        return [] if opted_in else unserved(node.labels.get(ORDER_LABEL), view.inventory.gpus)

    def _failures_of(self, snapshot: NodeSnapshot, plan: LayoutPlan) -> Mapping[str, str]:
        for uuid, failure in self._failures.copy().items():
            if plan.changes.get(uuid) != failure.entry:
                self._failures.pop(uuid, None)
        failed = {uuid: failure.message for uuid, failure in self._failures.copy().items()}
        return failed | ({} if snapshot.hardware.problem else _out_of_reach(snapshot, plan))

    def _answer(self, node: Node, name: str, state: State) -> bool:
        """Whether that was news."""
        if (node.labels.get(STATE_LABEL), node.annotations.get(ANSWERED_ANNOTATION)) == (state, name):
            return False
        asked = {ORDER_LABEL: node.labels.get(ORDER_LABEL)} if state == "success" else {}
        return self._node.patch_metadata_if(asked, {STATE_LABEL: state}, {ANSWERED_ANNOTATION: name})

    def _start_changes(self, snapshot: NodeSnapshot, plan: LayoutPlan) -> list[str]:
        """Returns what the others wait for."""
        waits, now, out_of_reach = [], self._clock.monotonic(), _out_of_reach(snapshot, plan)
        off_offer = {each.gpu for each in self._state.settled.intersection(withdrawals(plan))}
        self._off_offer_since = {uuid: self._off_offer_since.get(uuid, now) for uuid in plan.changes.keys() & off_offer}
        for uuid, entry in plan.changes.items():
            if uuid in self._changing or uuid in out_of_reach or self._changer.is_taken(uuid):
                continue
            if holders := self._changer.waits_for(snapshot, uuid):
                self._failures.pop(uuid, None)
                name, held_by = _names(snapshot, [uuid]), describe_holders(holders, None)
                waits.append(f"{name} gets the MIG layout {plan.name} once it is no longer held by {held_by}.")
            elif self._is_due(uuid, now):
                self._jobs.submit("layout", uuid, partial(self._change, uuid, entry), LONGEST_PAUSE, uuid)
        return waits

    def _is_due(self, uuid: str, now: float) -> bool:
        failure, since = self._failures.get(uuid), self._off_offer_since.get(uuid, math.inf)
        return now >= since + BINDING_SECONDS and (failure is None or now >= failure.not_before)

    def _change(self, uuid: str, entry: Entry) -> bool:
        self._changing.add(uuid)
        try:
            self._changer.change(uuid)
            self._failures.pop(uuid, None)
        except (Held, Rebuilding):
            pass
        except DraGpuError as error:
            if not ((hardware := self._state.hardware) and hardware.problem):
                pause = _pause_after(error, self._failures.get(uuid))
                self._failures[uuid] = _Failure(entry, str(error), pause, self._clock.monotonic() + pause)
        finally:
            self._changing.discard(uuid)
            self._notifier.notify()
        return True


def _out_of_reach(snapshot: NodeSnapshot, plan: LayoutPlan) -> dict[str, str]:
    return unreadable(plan, snapshot.hardware.faults, snapshot.view.withdrawals)


def _pause_after(error: DraGpuError, last: _Failure | None) -> float:
    if isinstance(error, ModeStillPending) or (isinstance(error, ResetError) and error.outcome == "refused"):
        return RESET_PAUSE
    return min(2 * last.pause, LONGEST_PAUSE) if last else FIRST_PAUSE


def _names(snapshot: NodeSnapshot, uuids: Iterable[str]) -> str:
    return ", ".join(f"gpu-{snapshot.view.numbers[uuid]}" for uuid in uuids)
