"""Act on the GPUs' health: tell kubelet, the operator and the pods, let go of GPUs, and evict if asked."""

import time
from collections.abc import Callable, Mapping

import structlog

from dra_gpu.agent.parts import Parts
from dra_gpu.agent.picture import Picture
from dra_gpu.agent.reports import Notices, report
from dra_gpu.cluster.client import ApiError
from dra_gpu.core.claims import describe_holders
from dra_gpu.core.gpu import Fault
from dra_gpu.core.pods import Pod
from dra_gpu.core.portions import Portion
from dra_gpu.kubelet.dra import DraPlugin

log = structlog.get_logger()

EVICTION_RETRY_SECONDS = 10.0
# A MIG mode is also pending for a moment while we switch it, or take back a switch that was refused.
WARNING_SECONDS = 5.0


class Health:
    def __init__(self, parts: Parts, plugin: DraPlugin, is_standing_by: Callable[[], bool]) -> None:
        self._parts, self._plugin, self._is_standing_by = parts, plugin, is_standing_by
        self._notices, self._warnings = Notices(parts.events), Notices(parts.events)
        self._warned_since: dict[str, float] = {}
        self._reported_for: Picture | None = None
        self._faulty: set[str] = set()
        self._told: set[tuple[str, Fault]] = set()
        self._refused: set[str] | None = None

    def tell_kubelet(self) -> None:
        """Both instances do this during an upgrade: either may have kubelet's stream, and both have GPU handles."""
        parts = self._parts
        if (picture := parts.observer.look()) is None:
            return
        view, node = picture.view, parts.node.get()
        claimed = {g.device: g.portion for h in view.holdings if h.api == "dra" for g in h.grants}
        # Kubelet only shows the health of devices in use, so hundreds of idle partitions are left out.
        portions = {name: device.portion for name, device in picture.catalog.items() if not device.portion.partition}
        self._plugin.report_health({name: _failure(picture, p) for name, p in (portions | claimed).items()})
        # An operator cordons a node before resetting its GPUs or reloading the driver.
        held = {uuid for holding in view.holdings for uuid in holding.gpu_uuids}
        cordoned = node is not None and node.cordoned
        uuids = frozenset(gpu.uuid for gpu in view.inventory.gpus)
        unneeded = frozenset(uuid for uuid in uuids - held if cordoned or view.policy(uuid).exclude)
        # Our handles would keep NVIDIA's DRA driver from switching a GPU's MIG mode.
        parts.hardware.let_go(uuids if self._is_standing_by() else unneeded)

    def tell_people(self) -> float | None:
        if (picture := self._parts.observer.look()) is None:
            return None
        if picture is not self._reported_for:
            self._reported_for = picture
            self._notices.update(_conditions(picture))
            faulty = {fault.gpu_uuid for fault in picture.hardware.faults}
            for uuid in (self._faulty - faulty) & {gpu.uuid for gpu in picture.view.inventory.gpus}:
                report(self._parts.events, "GPURecovered", f"{_name(picture, uuid)} is back in service.", "Normal")
            self._faulty = faulty
        self._explain_refusals(picture)
        return min(filter(None, (self._warn(picture), self._tell_holders(picture))), default=None)

    def _warn(self, picture: Picture) -> float | None:
        now = time.monotonic()
        self._warned_since = {text: self._warned_since.get(text, now) for text in picture.hardware.warnings}
        lasting = [text for text, since in self._warned_since.items() if now - since >= WARNING_SECONDS]
        self._warnings.update(dict.fromkeys(lasting, "GPUWarning"))
        return 1.0 if len(lasting) < len(self._warned_since) else None

    def _tell_holders(self, picture: Picture) -> float | None:
        parts = self._parts
        # When NVML as a whole fails us, the pods are most likely fine.
        faults = [fault for fault in picture.hardware.faults if fault.failed and not picture.hardware.problem]
        hit = {
            (uid, fault): pod
            for fault in faults
            for holding in picture.view.holdings
            if any(portion.is_hit_by(fault) for portion in holding.portions)
            for uid in holding.pods
            if (pod := parts.pods.get(uid)) and not (pod.finished or pod.deleting)
        }
        self._told &= hit.keys()
        for (uid, fault), pod in hit.items():
            if (uid, fault) not in self._told:
                parts.events.on_pod(pod, "GPUFailed", f"{_name(picture, fault.gpu_uuid)} has failed: {fault.message}")
                if not parts.settings.evict or self._evict(pod):
                    self._told.add((uid, fault))
        return None if self._told == hit.keys() else EVICTION_RETRY_SECONDS

    def _evict(self, pod: Pod) -> bool:
        try:
            self._parts.pods.evict(pod)
        except ApiError as error:  # a disruption budget, for one
            log.warning("cannot evict yet", pod=f"{pod.namespace}/{pod.name}", error=str(error))
            return error.status == 404
        log.info("evicted from a failed GPU", pod=f"{pod.namespace}/{pod.name}")
        return True

    def _explain_refusals(self, picture: Picture) -> None:
        """Kubelet's own words for an older pod that lost the race are "no healthy devices"."""
        if (pods := self._parts.pods.by_uid) is None:
            return
        refused = {uid for uid, pod in pods.items() if pod.refused and pod.legacy_resources & picture.legacy.keys()}
        claims = [holding for holding in reversed(picture.view.holdings) if holding.api == "dra" and holding.portions]
        for uid in refused - self._refused if self._refused is not None else ():
            self._parts.metrics.failed_admissions.inc()
            if claims:
                self._parts.events.on_pod(
                    pods[uid],
                    "GPUInUse",
                    f"The node's GPUs went to {describe_holders(claims, pods[uid].namespace)} while this pod was being "
                    "scheduled. The pod's controller will replace it; create a bare pod again.",
                )
        self._refused = refused


def _failure(picture: Picture, portion: Portion) -> str | None:
    return next((fault.message for fault in picture.hardware.faults if fault.failed and portion.is_hit_by(fault)), None)


def _name(picture: Picture, uuid: str) -> str:
    return f"gpu-{picture.view.numbers.get(uuid, '?')} ({uuid})"


def _conditions(picture: Picture) -> Mapping[str, str]:
    conditions = dict.fromkeys(picture.warnings, "ConfigWarning")
    if not picture.hardware.problem:
        for fault in picture.hardware.faults:
            conditions[f"{_name(picture, fault.gpu_uuid)} is out of service: {fault.message}"] = "GPUUnhealthy"
    return conditions
