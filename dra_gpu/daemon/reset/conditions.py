"""Keeps the Node's conditions for a GPU that needs a reboot, and for one that needs replacing."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from dra_gpu.core.gpu.repair import History, Need
from dra_gpu.core.kube.conditions import REBOOT, REPLACEMENT, condition_patch
from dra_gpu.daemon.reset.needs import GpuNeeds
from dra_gpu.daemon.state import NodeSnapshot, NodeState
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.reconcile import Clock


@dataclass
class NodeConditions:
    _state: NodeState
    _node: NodeInformer
    _needs: GpuNeeds
    _history: ResetHistory
    _clock: Clock

    def reconcile(self) -> None:
        """Faults and failed resets are stored for the whole boot, so a restart finds the same causes at once."""
        node, snapshot = self._node.get(), self._state.snapshot()
        if node is None or snapshot is None or self._state.other_driver:
            return
        needs = self._needs.by_uuid(snapshot)
        self._history.change(lambda history: self._with_reboots(history, snapshot, needs))
        causes = {
            kind: {uuid: need.cause for uuid, need in needs.items() if need.remedy == remedy}
            for kind, remedy in ((REBOOT, "reboot"), (REPLACEMENT, "replacement"))
        }
        if snapshot.hardware.problem and not causes[REPLACEMENT]:
            del causes[REPLACEMENT]  # after a reboot, nothing is known of the boards until NVML works
        patches = []
        for kind, by_uuid in causes.items():
            by_name = {snapshot.view.name_of(uuid): cause for uuid, cause in by_uuid.items()}
            if patch := condition_patch(kind, by_name, node.conditions.get(kind), self._clock.time()):
                patches.append(patch)
        if patches:
            self._node.patch_conditions(patches)

    def _with_reboots(self, history: History, snapshot: NodeSnapshot, needs: Mapping[str, Need]) -> History:
        """So that a GPU which is still gone after its reboot does not ask for one reboot after another."""
        troubled = {fault.gpu_uuid for fault in snapshot.hardware.faults} | needs.keys()
        earlier = history.reboots_asked.items()
        kept = {uuid: boot for uuid, boot in earlier if uuid in troubled or snapshot.hardware.problem}
        asked = {uuid: snapshot.hardware.boot_id for uuid, need in needs.items() if need.remedy == "reboot"}
        return replace(history, reboots_asked=kept | asked)
