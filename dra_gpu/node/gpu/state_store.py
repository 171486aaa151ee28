"""Shares the GpuState between threads, saves it to disk and notifies a listener of changes."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from dra_gpu.core.gpu.inventory import Inventory
from dra_gpu.node.gpu.saved import StateFiles, StoredHealth
from dra_gpu.node.gpu.state import GpuState, HardwareState

log = structlog.get_logger()


class GpuStateStore:
    def __init__(self, state_dir: Path, on_change: Callable[[], None]) -> None:
        self.state: HardwareState | None = None
        self.discovered = threading.Event()
        self._on_change = on_change
        self._lock = threading.RLock()
        self._known = GpuState()
        self._files = StateFiles(state_dir)
        self._saved_inventory: Inventory | None = None
        self._saved_change_times: dict[str, float] = {}

    def load(self, boot_id: str) -> None:
        with self._lock, self._files.changing_health():
            self._known.boot_id = boot_id
            self._saved_inventory = self._files.inventory.load()
            if self._saved_inventory:
                self._known.restore(self._saved_inventory)
            self._sync_health()

    @contextlib.contextmanager
    def reading(self) -> Iterator[GpuState]:
        with self._lock:
            yield self._known

    @contextlib.contextmanager
    def changing(self) -> Iterator[GpuState]:
        """A change of health is saved before anyone sees it, so that a restart cannot lose it."""
        with self._lock:
            with self._files.changing_health():
                self._merge_health()  # first, or our change would be the newer one and replace it
                yield self._known
                self._sync_health()
            old, new = self.state, self._known.state()
            if old is None:
                self._save_inventory()
            self.state = new
            if new is None or new == old:
                return
            _log_changes(old, new)
        self.discovered.set()
        try:
            self._on_change()
        except Exception:
            log.exception("a listener failed on a change of the hardware")

    def sync(self) -> None:
        """Read the health that another instance saved, and save what is not yet on disk."""
        with self._lock:
            self._save_inventory()
            due = self._files.gpu_health.changed() or self._change_times() != self._saved_change_times
        if due:
            with self.changing():
                pass

    def _save_inventory(self) -> None:
        inventory = self._known.inventory()
        if inventory and inventory != self._saved_inventory and self._files.inventory.save(inventory):
            self._saved_inventory = inventory

    def _change_times(self) -> dict[str, float]:
        return {uuid: health.changed for uuid, health in self._known.gpu_health.items() if health.changed}

    def _sync_health(self) -> None:
        """For each GPU the newer health wins, and each instance rewrites what the file lacks."""
        self._merge_health()  # release 0.1.0 writes without the lock
        known, times = self._known, self._change_times()
        if known.boot_id is None or times == self._saved_change_times:
            return
        if self._files.gpu_health.save(StoredHealth(known.boot_id, known.gpu_health)):
            self._saved_change_times = times

    def _merge_health(self) -> None:
        """Take what another instance, or `confirm-reset`, has saved."""
        known = self._known
        if known.boot_id is None or not self._files.gpu_health.changed():
            return
        stored = self._files.gpu_health.load()
        theirs = stored.gpus if stored and stored.boot_id == known.boot_id else {}
        now = time.monotonic()
        known.merge_health({uuid: health for uuid, health in theirs.items() if health.changed <= now}, now)
        self._saved_change_times = {uuid: health.changed for uuid, health in theirs.items() if health.changed}


def _log_changes(old: HardwareState | None, new: HardwareState) -> None:
    before = old or HardwareState(None, (), None, False, 0)
    if new.problem and new.problem != before.problem:
        (log.error if new.nvidia_present else log.info)("no GPU is usable", reason=new.problem)
    elif not new.problem and new.inventory and (old is None or old.problem or old.epoch != new.epoch):
        log.info("found GPUs", count=len(new.inventory.gpus), driver=new.inventory.driver_version)
    for fault in new.faults:
        if fault not in before.faults and fault.message != new.problem:
            log.error("GPU is out of service", gpu=fault.gpu_uuid, kind=fault.kind, reason=fault.message)
    for uuid in sorted({fault.gpu_uuid for fault in before.faults} - {fault.gpu_uuid for fault in new.faults}):
        log.info("GPU has no fault any more", gpu=uuid)
    for warning in new.warnings:
        if warning not in before.warnings:
            log.warning("GPU needs attention", reason=warning)
