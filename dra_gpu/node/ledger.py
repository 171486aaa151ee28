"""The durable record of who holds what: one file for each holder, shared by every instance of the driver."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from dra_gpu.core.holdings import Holding
from dra_gpu.core.records import checked_id, from_record, to_record
from dra_gpu.node.files import Signature, disk_error, remove_leftovers, replace_file, signature, sync_folder

SUFFIX = ".holder"
# Present only while the folder is known to list every holder. Nothing is granted or destroyed without it.
COMPLETE = "complete"


class Ledger:
    """Callers hold the GPU's lock around a read and the write that depends on it."""

    def __init__(
        self,
        folder: Path,
        vouched_ids: Callable[[], Iterable[str]] = tuple,
        on_damage: Callable[[str], None] = lambda message: None,
    ) -> None:
        """`vouched_ids` names the holders that something else, their CDI spec, shows to exist."""
        self.folder = folder
        self._vouched_ids, self._on_damage = vouched_ids, on_damage
        self._mutex = threading.Lock()
        self._files: dict[str, tuple[Signature, Holding]] | None = None
        self._holdings: tuple[Holding, ...] = ()
        self._dropped: set[str] = set()
        self.damage_count = 0

    def read(self) -> tuple[Holding, ...]:
        """Oldest first. The same tuple comes back for as long as nothing changes."""
        with self._mutex:
            known, files = self._files or {}, {}
            for entry in self._entries():
                holder_id = entry.name.removesuffix(SUFFIX)
                if entry.name.endswith(SUFFIX) and (seen := signature(entry)):
                    if holder_id in known and known[holder_id][0] == seen:
                        files[holder_id] = known[holder_id]
                    elif holding := self._load(holder_id):
                        files[holder_id] = (seen, holding)
            if self._files is None or known.keys() - files.keys() - self._dropped:
                self._look_for_lost_records()
            self._dropped &= files.keys()
            if files != self._files:
                self._files = files
                self._holdings = tuple(sorted((h for _, h in files.values()), key=lambda h: (h.created, h.id)))
            return self._holdings

    def get(self, holder_id: str) -> Holding | None:
        return next((holding for holding in self.read() if holding.id == holder_id), None)

    def put(self, holding: Holding) -> None:
        self._write(self._path(holding.id), to_record(holding))

    def drop(self, holder_id: str) -> None:
        """Needs no free space."""
        with self._mutex:
            self._dropped.add(holder_id)
        try:
            self._path(holder_id).unlink(missing_ok=True)
            sync_folder(self.folder)
        except OSError as error:
            raise disk_error("remove a record from", self.folder, error) from error

    def is_complete(self) -> bool:
        self.read()
        return (self.folder / COMPLETE).exists()

    def mark_complete(self, damage_count: int) -> None:
        """`damage_count` is from before the rebuild; damage since then calls for another one."""
        remove_leftovers(self.folder)
        self.read()
        with self._mutex:
            if damage_count == self.damage_count:
                self._write(self.folder / COMPLETE, b"")

    def distrust(self) -> None:
        """There may be holders that the ledger does not list."""
        self.damage_count += 1
        with contextlib.suppress(FileNotFoundError):
            (self.folder / COMPLETE).unlink()
            sync_folder(self.folder)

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

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(self.folder) as entries:
                return list(entries)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise disk_error("read the ledger in", self.folder, error) from error

    def _load(self, holder_id: str) -> Holding | None:
        path = self.folder / (holder_id + SUFFIX)
        try:
            holding = from_record(path.read_bytes())
            if holding.id != holder_id:
                raise ValueError("it belongs to another holder")
        except FileNotFoundError:
            return None
        except (ValueError, IsADirectoryError) as error:
            aside = path.with_name(f"{holder_id}.damaged-{time.time_ns()}")
            self._report_damage(f"The ledger's record {path.name} is damaged ({error}) and is kept as {aside}.")
            try:
                path.rename(aside)
            except FileNotFoundError:
                pass  # the other instance has just done it
            except OSError as failure:
                raise disk_error("set aside", path, failure) from failure
            return None
        except OSError as error:
            raise disk_error("read", path, error) from error
        return holding

    def _look_for_lost_records(self) -> None:
        """A spec is removed before its record, so a spec without one means that the record was lost."""
        lost = {holder for holder in self._vouched_ids() if not (self.folder / (holder + SUFFIX)).exists()}
        # Ask again, in case an ordinary release came between the two looks.
        if lost and (lost := lost & set(self._vouched_ids())):
            self._report_damage(f"The ledger in {self.folder} has lost the records of {len(lost)} holders.")

    def _report_damage(self, message: str) -> None:
        self.distrust()
        self._on_damage(f"{message} The driver rebuilds it by itself, and grants no GPU until then.")
