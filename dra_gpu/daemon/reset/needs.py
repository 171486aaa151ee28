"""What each of the node's GPUs needs, and the withdrawal of those whose reset has failed."""

from dataclasses import dataclass

from dra_gpu.core.gpu.repair import Need, need_of
from dra_gpu.core.withdrawal import RESET_FAILED, Withdrawal
from dra_gpu.daemon.state import NodeSnapshot
from dra_gpu.node.gpu.reset import GpuResetter
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Clock


@dataclass
class GpuNeeds:
    _machine: Machine
    _history: ResetHistory
    _resetter: GpuResetter
    _clock: Clock

    def withdrawals(self) -> list[Withdrawal]:
        """They close nothing: with some NVIDIA drivers that would hide the other GPUs' faults until the reboot."""
        message = "Its reset failed. It stays out of service until the node reboots, or `kubectl gpu reset` succeeds."
        return [Withdrawal(uuid, RESET_FAILED, message, closes=False) for uuid in sorted(self._failed())]

    def by_uuid(self, snapshot: NodeSnapshot) -> dict[str, Need]:
        """Excluded GPUs are somebody else's."""
        view, faults = snapshot.view, snapshot.hardware.faults
        troubled, needs = self._failed() | {fault.gpu_uuid for fault in faults}, {}
        for gpu in view.inventory.gpus:
            if gpu.uuid in troubled and not view.policy(gpu.uuid).exclude:
                own, why_not = [fault for fault in faults if fault.gpu_uuid == gpu.uuid], self._resetter.why_not(gpu)
                history, boot_id = self._history.get(), snapshot.hardware.boot_id
                if need := need_of(gpu.uuid, own, why_not, history, boot_id, self._clock.time()):
                    needs[gpu.uuid] = need
        return needs

    def _failed(self) -> set[str]:
        history = self._history.get()
        suspects = {attempt.gpu_uuid for attempt in history.attempts if attempt.outcome == "failed"}
        return {uuid for uuid in suspects if history.failure(uuid, self._machine.boot_id())}
