"""Takes one GPU for a reset or a new MIG layout, so that neither API can grant it meanwhile.

The GPU's work lock is held throughout, which also keeps release 0.1.0 from writing a CDI spec for it. A record on disk
bridges a crash. It is no ledger entry, so after a rollback nothing waits for it.
"""

import contextlib
import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from dra_gpu.core.codec import decode, encode
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.reset import SavedSettings
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.core.withdrawal import MIG_LAYOUT, Withdrawal
from dra_gpu.node.files import disk_errors, names_in, read_bytes, remove_leftovers, replace_file, sync_folder
from dra_gpu.node.ledger.broker import RECORD_LOCK_SECONDS, WORK_LOCK_SECONDS, Rebuilding, work_lock_name
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.store import Ledger

SUFFIX = ".json"


@dataclass(frozen=True)
class MaintenanceRecord:
    gpu_uuid: str
    kind: str = "maintenance"  # this and the message are those of the GPU's Withdrawal
    message: str = "Work on it was cut short, and is being finished."
    boot_id: str = ""
    owed: SavedSettings | None = None  # what a reset has yet to put back


class Held(TemporaryError):
    def __init__(self, holders: tuple[LedgerEntry, ...]) -> None:
        super().__init__("a pod or claim still holds the GPU.")
        self.holders = holders


class Maintenance:
    """Only the leader takes GPUs. That keeps out the shim of release 0.1.0, whose Allocate needs no work lock."""

    def __init__(
        self, folder: Path, ledger: Ledger, locks: Locks, boot_id: Callable[[], str], on_change: Callable[[], None]
    ) -> None:
        self._folder, self._ledger, self._locks = folder, ledger, locks
        self._boot_id, self._on_change = boot_id, on_change

    def records(self) -> list[MaintenanceRecord]:
        names = sorted(names_in(self._folder, suffix=SUFFIX))
        return [record for name in names if (record := self._read(name.removesuffix(SUFFIX)))]

    def withdrawals(self) -> list[Withdrawal]:
        """A layout needs no closed GPU, on which each of its steps would start a process."""
        return [Withdrawal(r.gpu_uuid, r.kind, r.message, closes=r.kind != MIG_LAYOUT) for r in self.records()]

    def why_taken(self, gpu_uuids: Collection[str]) -> str | None:
        """The answer lasts for as long as the caller holds the GPUs' record locks or work locks."""
        taken = next((record for record in self.records() if record.gpu_uuid in gpu_uuids), None)
        return f"{taken.gpu_uuid} is out of service for a moment. {taken.message}" if taken else None

    @contextlib.contextmanager
    def take(
        self, gpu_uuid: str, kind: str, message: str, ignores: Callable[[LedgerEntry], bool] = lambda entry: False
    ) -> Iterator[None]:
        """Raises Held if the GPU has a holder, other than those that the caller `ignores`."""
        with self._locks.hold([work_lock_name(gpu_uuid)], WORK_LOCK_SECONDS):
            ignored = [entry for entry in self.holders(gpu_uuid) if ignores(entry)]  # which may ask the runtime
            with self._locks.hold([f"record-{gpu_uuid}"], RECORD_LOCK_SECONDS):
                if earlier := self.why_taken([gpu_uuid]):
                    raise TemporaryError(earlier)
                if holders := tuple(entry for entry in self.holders(gpu_uuid) if entry not in ignored):
                    raise Held(holders)
                self._write(MaintenanceRecord(gpu_uuid, kind, message, self._boot_id()))
            try:
                yield
            finally:
                self._end(gpu_uuid)

    @contextlib.contextmanager
    def resume(self, gpu_uuid: str) -> Iterator[SavedSettings | None]:
        """Takes over a record that nobody works on, and yields what it owes. Raises at once if somebody does."""
        with self._locks.hold([work_lock_name(gpu_uuid)], 0):
            record = self._read(gpu_uuid)
            if record and record.owed and record.boot_id != self._boot_id():
                self._remove(gpu_uuid)  # what exists after a reboot may be the administrator's
                record = None
            yield record.owed if record else None
            self._remove(gpu_uuid)

    def is_abandoned(self, gpu_uuid: str) -> bool:
        return not self._locks.is_taken(work_lock_name(gpu_uuid))

    def owe(self, gpu_uuid: str, settings: SavedSettings | None) -> None:
        """While settings are owed, the record outlasts `take`."""
        if (record := self._read(gpu_uuid)) is None:
            raise TemporaryError(f"the record of {gpu_uuid} in {self._folder} has been removed.")
        self._write(replace(record, owed=settings))

    def holders(self, gpu_uuid: str) -> list[LedgerEntry]:
        """A reserved entry has no container, and admin access excludes nobody."""
        if (entries := self._ledger.read_if_complete()) is None:
            raise Rebuilding
        return [e for e in entries if e.state != "reserved" and any(ref.gpu_uuid == gpu_uuid for ref in e.refs)]

    def _end(self, gpu_uuid: str) -> None:
        if (record := self._read(gpu_uuid)) and record.owed is None:
            self._remove(gpu_uuid)

    def _path(self, gpu_uuid: str) -> Path:
        return self._folder / f"{gpu_uuid}{SUFFIX}"

    def _read(self, gpu_uuid: str) -> MaintenanceRecord | None:
        if (content := read_bytes(self._path(gpu_uuid))) is None:
            return None
        try:
            return replace(decode(MaintenanceRecord, json.loads(content)), gpu_uuid=gpu_uuid)
        except (ValueError, RecursionError):
            return MaintenanceRecord(gpu_uuid)

    def _write(self, record: MaintenanceRecord) -> None:
        with disk_errors("record maintenance in", self._folder):
            self._folder.mkdir(mode=0o750, exist_ok=True)
            replace_file(self._path(record.gpu_uuid), json.dumps(encode(record)).encode(), durable=True)
        self._on_change()

    def _remove(self, gpu_uuid: str) -> None:
        with disk_errors("remove a record from", self._folder), contextlib.suppress(FileNotFoundError):
            self._path(gpu_uuid).unlink()
            sync_folder(self._folder)
        remove_leftovers(self._folder)
        self._on_change()
