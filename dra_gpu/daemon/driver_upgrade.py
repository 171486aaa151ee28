"""Keeps NVML closed while the GPU Operator replaces the NVIDIA driver, and names what is in the Operator's way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.driver_upgrade import CLOSED, Upgrade, stalled_message
from dra_gpu.core.kube.objects import Node, Pod
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.node.driver_root import current_driver_root
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.gpu.module_users import dependent_modules, module_users
from dra_gpu.node.gpu.saved import UPGRADE_FILE, StoredValue
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Clock, Notifier

log = structlog.get_logger()

BLOCKED = "DriverUpgradeBlocked"
# The Operator's own pods and our NVML processes need a moment to react to the labels. A pod that is being deleted
# gets Kubernetes' default grace period.
SETTLE_SECONDS, ENDING_SECONDS = 3.0, 30.0
SCAN_SECONDS = 1.0
MPS_COMMAND = "nvidia-cuda-mps"  # the kernel cuts the names of the daemon and its server to this
CANNOT_UNLOAD = "so the GPU Operator cannot unload the NVIDIA driver to replace it."


class DriverUpgrade:
    """Both instances run `reconcile` during an upgrade of dra-gpu, because each has NVML processes of its own."""

    def __init__(self, node: NodeInformer, hardware: Hardware, state_folder: Path, clock: Clock) -> None:
        self._node, self._hardware, self._clock = node, hardware, clock
        self._file = StoredValue(state_folder / UPGRADE_FILE, Upgrade)
        self.current = self._file.load() or Upgrade()

    def before_first_discovery(self) -> None:
        """Starting NVML in the middle of an upgrade would hold the module, or load the old one again."""
        try:
            node = next(iter(self._node.informer.list_uncached().values()), None)
        except TemporaryError as error:
            log.warning("cannot read the Node's labels; going by those last seen", error=str(error))
            node = None
        self._apply(node)

    def reconcile(self) -> float | None:
        return self._apply(self._node.get())

    def _apply(self, node: Node | None) -> float | None:
        now, before = self._clock.time(), self.current
        if node:
            self.current = before.after(node, now)
        left = self.current.seconds_left(now)
        self._hardware.keep_nvml_closed(CLOSED if left else None)
        if self.current != before:
            self._file.save(self.current)
        return left or None


@dataclass
class DriverRootCheck:
    """Stops the daemon once the Operator names another driver root, so that it can start again there."""

    _machine: Machine
    _hardware: Hardware
    _notifier: Notifier
    moved: bool = False

    def reconcile(self) -> None:
        state = self._hardware.state()
        lacks_driver = state and state.problem and state.nvidia_present and not self._notifier.closed.is_set()
        if lacks_driver and (root := current_driver_root(self._machine)) != self._machine.driver_root:
            log.info("the GPU Operator has named the driver root; starting again", driver_root=str(root))
            self.moved = True
            self._notifier.close()


@dataclass(frozen=True)
class _Blocker:
    message: str
    pod: Pod | None = None  # gets the Event, if it is known. Otherwise the Node does

    @property
    def key(self) -> str:
        return self.pod.uid if self.pod else self.message


@dataclass
class UpgradeReporter:
    _upgrade: DriverUpgrade
    _state: NodeState
    _node: NodeInformer
    _pods: PodInformer
    _machine: Machine
    _events: EventRecorder
    _problems: ProblemReporter
    _notifier: Notifier
    _clock: Clock
    _seen_since: dict[str, float] = field(default_factory=dict)
    _reported: set[str] = field(default_factory=set)
    _scan_at: float = 0.0

    def record_events(self) -> float | None:
        upgrade, now = self._upgrade.current, self._clock.time()
        hardware = self._state.hardware
        if not (hardware and hardware.nvidia_present):
            return None
        stalled, under_way = upgrade.stalled(now), bool(upgrade.seconds_left(now))
        message = stalled_message(self._node.name, stalled)
        self._problems.update({message: "DriverUpgradeStalled"} if stalled else {})
        if self._state.upgrade_problems != (problems := (message,) if stalled else ()):
            self._state.upgrade_problems = problems
            self._notifier.notify()
        if not under_way:
            self._seen_since, self._reported = {}, set()
            return None
        if self._clock.monotonic() >= self._scan_at:
            self._scan_at = self._clock.monotonic() + SCAN_SECONDS
            self._report({blocker.key: blocker for blocker in self._blockers(upgrade.is_unloading(now))})
        return SCAN_SECONDS

    def _report(self, blockers: dict[str, _Blocker]) -> None:
        now = self._clock.monotonic()
        self._seen_since = {key: self._seen_since.get(key, now) for key in blockers}
        for key in sorted(blockers.keys() - self._reported):
            pod, message = blockers[key].pod, blockers[key].message
            if now - self._seen_since[key] < (ENDING_SECONDS if pod and pod.deleting else SETTLE_SECONDS):
                continue
            self._reported.add(key)
            if pod:
                log.warning(message, reason=BLOCKED, pod=f"{pod.namespace}/{pod.name}")
                self._events.on_pod(pod, BLOCKED, message)
            else:
                self._events.report(BLOCKED, message)

    def _blockers(self, unloading: bool) -> Iterator[_Blocker]:
        """Of those with one key, the last counts."""
        snapshot = self._state.snapshot()
        entries = [entry for entry in snapshot.view.entries if entry.state != "reserved"] if snapshot else []
        # Before and after the driver manager's turn, the driver pod and the Operator's monitors rightly have it open.
        if unloading:
            yield from self._users(has_mps=any(g.sharing.mps for entry in entries for g in entry.distinct_grants))
        for entry in entries:
            for pod in filter(None, map(self._pods.get, entry.pods)):
                if not pod.finished:
                    yield _Blocker(_holds_a_gpu(pod, through_claim=entry.api == "dra"), pod)

    def _users(self, *, has_mps: bool) -> Iterator[_Blocker]:
        for user in module_users(self._machine):
            if has_mps and user.command.startswith(MPS_COMMAND):
                continue  # it ends with its last client, which is named instead
            process = f"The process {user.pid} ({user.command!r})"
            if user.pod_uid and (pod := self._pods.get(user.pod_uid)):
                yield _Blocker(f"{process} of this pod has a GPU open, {CANNOT_UNLOAD} Stop it.", pod)
            else:
                where = f"of the pod with UID {user.pod_uid}" if user.pod_uid else "on the host"
                yield _Blocker(f"{process} {where} has a GPU open, {CANNOT_UNLOAD} Stop it.")
        for module in dependent_modules(self._machine):
            yield _Blocker(f"The kernel module {module} is loaded, {CANNOT_UNLOAD} Run `rmmod {module}` on the node.")


def _holds_a_gpu(pod: Pod, *, through_claim: bool) -> str:
    cause = "While this pod uses its GPU, the GPU Operator cannot unload the NVIDIA driver to replace it."
    if pod.deleting:
        return f"{cause} The pod has been deleted, but has not ended."
    if through_claim:
        return f"{cause} The Operator may not evict pods with claims: delete this one, or wait for it to end."
    return f"{cause} Delete the pod if the Operator cannot evict it."
