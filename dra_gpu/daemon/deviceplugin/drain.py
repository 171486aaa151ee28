"""Ends the flow of legacy pods before the shim stops, because kubelet fails a pod that finds no plugin."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from dra_gpu.core.deviceplugin.allocatable import allocatable_count
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.race import BINDING_SECONDS, awaiting_admission
from dra_gpu.daemon.deviceplugin.allocatable import AllocatableUpdater
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.kubelet.device_plugin import DevicePlugin
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.reconcile import Clock

log = structlog.get_logger()

# The longest that pods on their way, or a slow API server, may delay the shim's exit.
DRAIN_SECONDS = 15.0
# The IDs must be Healthy again before a pod gets from the scheduler to kubelet.
POLL_SECONDS = 0.01
# The scheduler hears of our patch, binds a pod, and we hear of that. Each takes about as long as our own patch did.
TRIPS = 3


@dataclass
class ShimDrain:
    """Takes two quiet spells, in which allocatable is 0 and no pod awaits admission.

    In the first the IDs are Healthy, for the pods that were placed already. But kubelet reports that count every 10 s,
    and a report on its way brings new pods. So in the second they are Unhealthy, and such a report starts all over.
    """

    _allocatable: AllocatableUpdater
    _node: NodeInformer
    _pods: PodInformer
    _ledger: Ledger
    _clock: Clock

    def run(self, plugins: Mapping[str, DevicePlugin]) -> None:
        self._allocatable.set_desired({})
        thread = threading.Thread(target=self._drain, args=[plugins], name="drain", daemon=True)
        thread.start()
        thread.join(DRAIN_SECONDS)

    def _drain(self, plugins: Mapping[str, DevicePlugin]) -> None:
        quiet_since = zero_seen_at = self._clock.monotonic()
        deadline, spell, unhealthy = quiet_since + DRAIN_SECONDS, BINDING_SECONDS, False
        try:
            while (now := self._clock.monotonic()) < deadline and (node := self._node.get()):
                if not (offered := [name for name in plugins if allocatable_count(node, name)]):
                    zero_seen_at = now
                spell = max(spell, TRIPS * (now - zero_seen_at))
                is_over = now - quiet_since >= spell
                if offered or self._awaited(self._pods.list_uncached() if is_over else self._pods.by_uid or {}):
                    _mark_unhealthy(plugins, unhealthy := False)
                    if offered:
                        self._allocatable.set_to_zero(offered)
                        spell = max(spell, TRIPS * (self._clock.monotonic() - zero_seen_at))
                    quiet_since = self._clock.monotonic()
                elif is_over and unhealthy:
                    return
                elif is_over:
                    _mark_unhealthy(plugins, unhealthy := True)
                    quiet_since = now
                self._clock.sleep(POLL_SECONDS)
            log.warning("the shim stops although legacy pods may be on their way", waited=DRAIN_SECONDS)
        except DraGpuError as error:
            log.warning("cannot warn the scheduler that the shim stops", error=str(error))

    def _awaited(self, pods: Mapping[str, Pod]) -> bool:
        return bool(awaiting_admission(self._ledger.read_cached(), pods))


def _mark_unhealthy(plugins: Mapping[str, DevicePlugin], unhealthy: bool) -> None:
    for plugin in plugins.values():
        plugin.mark_unhealthy(unhealthy)
