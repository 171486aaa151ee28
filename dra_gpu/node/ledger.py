"""The durable record of who holds what: one file for each holder, shared by every instance of the driver."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dra_gpu.core.holdings import Holding
from dra_gpu.core.records import SUFFIX, checked_id, from_record, to_record
from dra_gpu.node.files import Signature, disk_error, remove_leftovers, replace_file, signature, sync_folder

# Present only while the folder is known to list every holder. Nothing is granted or destroyed without it.
COMPLETE = "complete"
DAMAGED, DAMAGED_KEPT = ".damaged-", 16
# A dozen loops look at every change. A folder's timestamp is coarse and misses edits in place, so it serves this long.
FRESH_SECONDS = 0.5


class Ledger:
    """Callers hold the GPU's lock around a read and the write that depends on it."""

    def __init__(
        self,
        folder: Path,
        vouched_ids: Callable[[], Iterable[str]] = tuple,
        on_damage: Callable[[str], None] = lambda message: None,
    ) -> None:
        """`vouched_ids` names the holders that something else, the copy of their record, shows to exist."""
        self.folder = folder
        self._vouched_ids, self._on_damage = vouched_ids, on_damage
        self._mutex = threading.Lock()
        self._files: dict[str, tuple[Signature, Holding]] | None = None
        self._holdings: tuple[Holding, ...] = ()
        self._listed: Signature | None = None
        self._last_write = object()  # replaced after each of this process's writes
        self._fresh: tuple[object, Signature | None, float] = (None, None, 0.0)
        self._reported: set[str] = set()
        self.damage_count = 0

    def glance(self) -> tuple[Holding, ...]:
        """Like `read`, for what is only derived: damage to a file, or another's write, may show a moment late."""
        writes, listed, until = self._fresh
        with contextlib.suppress(OSError):
            if writes is self._last_write and time.monotonic() < until and signature(self.folder) == listed:
                return self._holdings
        return self.read()

    def read(self) -> tuple[Holding, ...]:
        """Oldest first. The same tuple comes back for as long as nothing changes."""
        with self._mutex:
            known, files, last_write = self._files or {}, {}, self._last_write
            try:
                listed = signature(self.folder)
                # On some filesystems a listing can miss a file that is being replaced.
                for holder_id in self._listed_ids() | known.keys():
                    if (seen := signature(f"{self.folder}/{holder_id}{SUFFIX}")) is None:
                        continue
                    if holder_id in known and known[holder_id][0] == seen:
                        files[holder_id] = known[holder_id]
                    elif holding := self._load(holder_id):
                        files[holder_id] = (seen, holding)
                if self._files is None or listed != self._listed or known.keys() - files.keys():
                    self._look_for_lost_records(files.keys())
            except OSError as error:
                raise disk_error("read the ledger in", self.folder, error) from error
            self._listed = listed
            if files != self._files:
                self._files = files
                self._holdings = tuple(sorted((h for _, h in files.values()), key=lambda h: (h.created, h.id)))
            self._fresh = (last_write, listed, time.monotonic() + FRESH_SECONDS)
            return self._holdings

    def get(self, holder_id: str) -> Holding | None:
        """Exact, but reads the others only if the folder or this record has changed."""
        self.glance()
        with contextlib.suppress(OSError):
            seen, known = signature(f"{self.folder}/{holder_id}{SUFFIX}"), (self._files or {}).get(holder_id)
            if seen == (known[0] if known else None):
                return known[1] if known else None
        return next((holding for holding in self.read() if holding.id == holder_id), None)

    def put(self, holding: Holding) -> None:
        self._write(self._path(holding.id), to_record(holding))

    def drop(self, holder_id: str) -> None:
        """Needs no free space."""
        try:
            self._path(holder_id).unlink(missing_ok=True)
            self._last_write = object()
            sync_folder(self.folder)
        except OSError as error:
            raise disk_error("remove a record from", self.folder, error) from error

    def read_if_complete(self) -> tuple[Holding, ...] | None:
        """The mark must be the same on both sides: reading may find damage, or overlap a rebuild."""
        before = signature(self.folder / COMPLETE)
        holdings = self.read()
        return holdings if before and signature(self.folder / COMPLETE) == before else None

    def is_complete(self) -> bool:
        """At a glance."""
        self.glance()
        return signature(self.folder / COMPLETE) is not None

    def mark_complete(self, damage_count: int) -> None:
        """`damage_count` is from before the rebuild; damage since then calls for another one."""
        self.tidy()
        self.read()
        with self._mutex:
            self._look_for_lost_records(())
            if damage_count == self.damage_count and not self._reported and not (self.folder / COMPLETE).exists():
                self._write(self.folder / COMPLETE, b"")

    def tidy(self) -> None:
        remove_leftovers(self.folder)
        set_aside = sorted(self.folder.glob(f"*{DAMAGED}*"), key=lambda path: path.name.rpartition(DAMAGED)[2])
        for path in set_aside[:-DAMAGED_KEPT]:
            with contextlib.suppress(OSError):
                path.unlink()

    def distrust(self) -> None:
        """There may be holders that the ledger does not list."""
        self.damage_count += 1
        self._unmark()

    def _unmark(self) -> None:
        try:
            (self.folder / COMPLETE).unlink()
            sync_folder(self.folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise disk_error("write the ledger in", self.folder, error) from error

    def _path(self, holder_id: str) -> Path:
        return self.folder / (checked_id(holder_id) + SUFFIX)

    def _write(self, path: Path, content: bytes) -> None:
        try:
            if not self.folder.is_dir():
                self.folder.mkdir(mode=0o750, parents=True, exist_ok=True)
                sync_folder(self.folder.parent)
            replace_file(path, content, durable=True, mode=0o600)
        except OSError as error:
            raise disk_error("write the ledger in", self.folder, error) from error
        finally:
            self._last_write = object()

    def _listed_ids(self) -> set[str]:
        try:
            with os.scandir(self.folder) as entries:
                return {entry.name.removesuffix(SUFFIX) for entry in entries if entry.name.endswith(SUFFIX)}
        except FileNotFoundError:
            return set()

    def _load(self, holder_id: str) -> Holding | None:
        path = self.folder / (holder_id + SUFFIX)
        try:
            holding = from_record(path.read_bytes())
            if holding.id != holder_id:
                raise ValueError("it belongs to another holder")
        except FileNotFoundError:
            return None
        except (ValueError, IsADirectoryError) as error:
            aside = path.with_name(f"{holder_id}{DAMAGED}{time.time_ns()}")
            self._report_damage(f"The ledger's record {path.name} is damaged ({error}) and is kept as {aside}.")
            with contextlib.suppress(FileNotFoundError):  # the other instance has just done it
                path.rename(aside)
            self._reported.add(holder_id)
            return None
        return holding

    def _look_for_lost_records(self, present: Iterable[str]) -> None:
        """A copy comes after its record and goes before it, so a copy alone means that the record was lost."""
        lost = set(self._vouched_ids()).difference(present)
        # Look on both sides of the second question, in case of an ordinary grant or release meanwhile.
        lost = {holder for holder in lost if not self._path(holder).exists()}
        lost = {holder for holder in lost and lost & set(self._vouched_ids()) if not self._path(holder).exists()}
        if lost - self._reported:
            self._report_damage(f"The ledger in {self.folder} has lost the records of {len(lost)} holders.")
        elif lost:
            self._unmark()
        self._reported = lost

    def _report_damage(self, message: str) -> None:
        self.distrust()
        self._on_damage(f"{message} The driver rebuilds it by itself, and grants no GPU until then.")
