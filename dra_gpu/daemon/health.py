"""Acts on the GPUs' health: reports it to kubelet and in Events, lets go of GPUs, and evicts pods if asked to."""

from collections.abc import Mapping, Sequence

import structlog

from dra_gpu.core.gpu import prerequisites
from dra_gpu.core.gpu.inventory import Fault
from dra_gpu.core.gpu.memory_limits import UNTRIED
from dra_gpu.core.held_back import held_back
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.kube.labels import mixed_models
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.core.withdrawal import GPU_CORDONED
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kube.client import ApiError
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.kubelet.dra import DraPlugin
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.reconcile import Clock

log = structlog.get_logger()

OBSTACLE_REASONS = {"no-mps": "MPSUnavailable", "no-limit": "MemoryLimitsUnavailable"}

EVICTION_RETRY_SECONDS = 10.0
# A warning must last this long to be reported: a MIG mode is also pending for a moment while we switch it.
# So must an unmet prerequisite: the fabric takes a moment to register a GPU after its last partition.
WARNING_SECONDS = 5.0


def report_to_kubelet(state: NodeState, plugin: DraPlugin) -> None:
    """Both instances do this during an upgrade, because either may have kubelet's health stream."""
    if (snapshot := state.snapshot()) is None:
        return
    # Kubelet shows the health only of devices in use, so hundreds of idle partitions are left out.
    refs = {name: device.ref for name, device in snapshot.catalog.items() if not handler_for(device.ref).needs_mig_mode}
    refs |= {grant.device: grant.ref for entry in snapshot.view.entries if entry.api == "dra" for grant in entry.grants}
    plugin.report_health({name: _failure(snapshot, ref) for name, ref in refs.items()})


def close_unneeded_gpus(state: NodeState, node_informer: NodeInformer, hardware: Hardware) -> None:
    """An open NVML handle blocks a GPU reset, a reload of the NVIDIA driver, and another driver's MIG mode switch."""
    if (snapshot := state.snapshot()) is None:
        return
    view, node = snapshot.view, node_informer.get()
    uuids = frozenset(gpu.uuid for gpu in view.inventory.gpus)
    idle = uuids - {uuid for entry in view.entries for uuid in entry.gpu_uuids}
    cordoned = node is not None and node.cordoned  # as an administrator does before a reset or a reload
    withdrawn = view.closing
    unneeded = withdrawn | {uuid for uuid in idle if cordoned or view.policy(uuid).exclude}
    # A GPU's cordon can last for days, which is too long to miss the XIDs of its neighbours for it.
    at_work = any(each.closes and each.gpu in withdrawn and each.kind != GPU_CORDONED for each in view.withdrawals)
    hardware.set_holders(view.entries)
    hardware.keep_closed(uuids if state.other_driver else unneeded, cordoned=cordoned or at_work)


class HealthReporter:
    def __init__(self, state: NodeState, pods: PodInformer, events: EventRecorder, clock: Clock, evict: bool) -> None:
        self._state, self._pods, self._events, self._clock, self._evicts = state, pods, events, clock, evict
        self._problems, self._warnings = ProblemReporter(events), ProblemReporter(events)
        self._warned_since: dict[str, float] = {}
        self._unmet_since: dict[str, float] = {}  # by UUID
        self._faulty: set[str] = set()
        self._handled: set[tuple[str, Fault]] = set()  # by pod UID

    def record_events(self) -> float | None:
        if (snapshot := self._state.snapshot()) is None:
            return None
        faults = self._lasting(snapshot.hardware.faults)
        self._problems.update(_problems(snapshot, faults))
        faulty = {fault.gpu_uuid for fault in faults} | (self._faulty & self._unmet_since.keys())
        for uuid in (self._faulty - faulty) & {gpu.uuid for gpu in snapshot.view.inventory.gpus}:
            self._events.report("GPURecovered", f"{snapshot.view.name_of(uuid)} is back in service.", "Normal")
        self._faulty = faulty
        again = 1.0 if len(faults) < len(snapshot.hardware.faults) else None
        return min(filter(None, (again, self._warn(snapshot), self._handle_affected_pods(snapshot))), default=None)

    def _lasting(self, faults: Sequence[Fault]) -> list[Fault]:
        now = self._clock.monotonic()
        unmet = [fault for fault in faults if fault.kind in prerequisites.KINDS]
        self._unmet_since = {fault.gpu_uuid: self._unmet_since.get(fault.gpu_uuid, now) for fault in unmet}
        recent = [fault for fault in unmet if now - self._unmet_since[fault.gpu_uuid] < WARNING_SECONDS]
        return [fault for fault in faults if fault not in recent]

    def _warn(self, snapshot: NodeSnapshot) -> float | None:
        now = self._clock.monotonic()
        self._warned_since = {text: self._warned_since.get(text, now) for text in snapshot.hardware.warnings}
        lasting = [text for text, since in self._warned_since.items() if now - since >= WARNING_SECONDS]
        self._warnings.update(dict.fromkeys(lasting, "GPUWarning"))
        return 1.0 if len(lasting) < len(self._warned_since) else None

    def _handle_affected_pods(self, snapshot: NodeSnapshot) -> float | None:
        # When NVML as a whole fails us, the pods are most likely fine.
        faults = [fault for fault in snapshot.hardware.faults if fault.failed and not snapshot.hardware.problem]
        affected = {
            (uid, fault): pod
            for fault in faults
            for entry in snapshot.view.entries
            if any(ref.is_hit_by(fault) for ref in entry.refs)
            for uid in entry.pods
            if (pod := self._pods.get(uid)) and not (pod.finished or pod.deleting)
        }
        self._handled &= affected.keys()
        for (uid, fault), pod in affected.items():
            if (uid, fault) not in self._handled:
                self._events.on_pod(
                    pod, "GPUFailed", f"{snapshot.view.name_of(fault.gpu_uuid)} has failed: {fault.message}"
                )
                if not self._evicts or self._evict(pod):
                    self._handled.add((uid, fault))
        return None if self._handled == affected.keys() else EVICTION_RETRY_SECONDS

    def _evict(self, pod: Pod) -> bool:
        try:
            self._pods.evict(pod)
        except ApiError as error:  # for example, a disruption budget forbids it
            log.warning("cannot evict yet", pod=f"{pod.namespace}/{pod.name}", error=str(error))
            return error.status == 404
        log.info("evicted from a failed GPU", pod=f"{pod.namespace}/{pod.name}")
        return True


def _failure(snapshot: NodeSnapshot, ref: DeviceRef) -> str | None:
    return next((fault.message for fault in snapshot.hardware.faults if fault.failed and ref.is_hit_by(fault)), None)


def _problems(snapshot: NodeSnapshot, faults: Sequence[Fault]) -> Mapping[str, str]:
    """Event reasons by message."""
    problems = dict.fromkeys(snapshot.warnings, "ConfigWarning")
    problems |= dict.fromkeys(mixed_models(snapshot.view, snapshot.config), "MixedModels")
    if not snapshot.hardware.problem:
        problems |= dict.fromkeys(held_back(snapshot.view, snapshot.config, snapshot.features), "CapacityHeldBack")
        for report in snapshot.obstacles:
            if report.withheld and report.message != UNTRIED:
                problems[report.summary] = OBSTACLE_REASONS.get(report.kind, "NoGPUsOffered")
        for fault in faults:
            problems[f"{snapshot.view.name_of(fault.gpu_uuid)} is out of service: {fault.message}"] = "GPUUnhealthy"
    return problems
