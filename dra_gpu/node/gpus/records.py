"""What is known of the GPUs, shared between threads, kept on disk and told to whoever listens."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import structlog

from dra_gpu.core.gpu import Inventory
from dra_gpu.node.gpus.knowledge import HardwareState, Knowledge
from dra_gpu.node.gpus.store import Store, Verdicts

log = structlog.get_logger()


class Records:
    def __init__(self, state_dir: Path, on_change: Callable[[], None]) -> None:
        self.state: HardwareState | None = None
        self.surveyed = threading.Event()
        self._on_change = on_change
        self._lock = threading.RLock()
        self._known = Knowledge()
        self._store = Store(state_dir)
        self._saved_inventory: Inventory | None = None
        self._saved_stamps: dict[str, float] = {}

    def load(self, boot_id: str) -> None:
        with self._lock:
            self._known.boot_id = boot_id
            self._saved_inventory = self._store.inventory.load()
            if self._saved_inventory:
                self._known.remember(self._saved_inventory)
            self._share_verdicts()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Knowledge]:
        with self._lock:
            yield self._known

    @contextlib.contextmanager
    def changing(self) -> Iterator[Knowledge]:
        """A verdict is on disk before anyone sees it, so that a restart cannot take it back."""
        with self._lock:
            yield self._known
            self._share_verdicts()
            old, new = self.state, self._known.state()
            if old is None:
                self._save_inventory()
            self.state = new
            if new is None or new == old:
                return
            _log_changes(old, new)
        self.surveyed.set()
        try:
            self._on_change()
        except Exception:
            log.exception("a listener failed on a change of the hardware")

    def sync(self) -> None:
        """Learn another instance's verdicts, and write what is not yet written."""
        with self._lock:
            self._save_inventory()
            due = self._store.verdicts.changed() or self._stamps() != self._saved_stamps
        if due:
            with self.changing():
                pass

    def _save_inventory(self) -> None:
        inventory = self._known.inventory() if self.state is None else self.state.inventory
        if inventory and inventory is not self._saved_inventory:
            same = inventory == self._saved_inventory
            if same or self._store.inventory.save(inventory):
                self._saved_inventory = inventory

    def _stamps(self) -> dict[str, float]:
        return {uuid: verdict.changed for uuid, verdict in self._known.verdicts.items() if verdict.changed}

    def _share_verdicts(self) -> None:
        """Each instance adopts the later verdict on each GPU and writes what is missing, so they need no lock."""
        known = self._known
        if known.boot_id is None:
            return
        if self._store.verdicts.changed():
            stored = self._store.verdicts.load()
            theirs = stored.gpus if stored and stored.boot_id == known.boot_id else {}
            now = time.monotonic()
            known.adopt({uuid: verdict for uuid, verdict in theirs.items() if verdict.changed <= now})
            self._saved_stamps = {uuid: verdict.changed for uuid, verdict in theirs.items() if verdict.changed}
        stamps = self._stamps()
        if stamps != self._saved_stamps and self._store.verdicts.save(Verdicts(known.boot_id, known.verdicts)):
            self._saved_stamps = stamps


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
