"""Gives a GPU back to the NVIDIA driver when its holder has gone without doing so, as after a rollback to 0.1.0."""

from dataclasses import dataclass
from functools import partial

from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.withdrawal import Withdrawal
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.ledger.broker import WORK_LOCK_SECONDS, work_lock_name
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.node.vfio.passthrough import Passthrough, passed_through
from dra_gpu.reconcile import WorkQueue

RETRY_SECONDS = 2.0
RETURNING = "It is on its way back from vfio-pci to the NVIDIA driver. If this lasts, dra-gpu's log says why."


@dataclass
class AbandonedBindings:
    _hardware: Hardware
    _ledger: Ledger
    _locks: Locks
    _passthrough: Passthrough
    _jobs: WorkQueue

    def withdrawals(self) -> list[Withdrawal]:
        return [Withdrawal(gpu.uuid, "vfio", RETURNING, closes=False) for gpu in self._unheld()]

    def reconcile(self) -> float | None:
        gpus = self._unheld()
        for gpu in gpus:
            self._jobs.submit("rebind", gpu.uuid, partial(self._give_back, gpu.uuid), RETRY_SECONDS, gpu.uuid)
        return RETRY_SECONDS if gpus else None

    def _unheld(self) -> list[Gpu]:
        state = self._hardware.state()
        gpus = state.inventory.gpus if state and state.inventory else ()
        rebound = [gpu for gpu in gpus if gpu.pci and gpu.pci.binding not in ("host", "boot")]
        held = passed_through(self._ledger.read_cached()) if rebound else ()
        return [gpu for gpu in rebound if gpu.uuid not in held]

    def _give_back(self, uuid: str) -> bool:
        with self._locks.hold([work_lock_name(uuid)], WORK_LOCK_SECONDS):
            if (entries := self._ledger.read_if_complete()) is None:
                return False
            if uuid not in passed_through(entries):
                self._passthrough.give_back(uuid)
        return True
