"""The stored numbers of this node's GPUs, which keep `gpu-3` meaning one board when minors change."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import structlog

from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.naming import assign_numbers
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.core.ledger.marks import GPU_NUMBER
from dra_gpu.node.files import Signature, disk_error, replace_file, signature
from dra_gpu.node.ledger.locks import Locks

log = structlog.get_logger()

FILE_NAME = "names.json"
FORMAT = 1


def read_numbers(path: Path) -> dict[str, int]:
    """Raises OSError or ValueError."""
    stored = json.loads(path.read_bytes())
    numbers = stored.get("numbers") if isinstance(stored, dict) else None
    if not isinstance(numbers, dict) or not all(type(number) is int and number >= 0 for number in numbers.values()):
        raise ValueError("it does not map UUIDs to numbers")
    if len(set(numbers.values())) != len(numbers):
        raise ValueError("it gives one number to two boards")
    if stored.get("format", FORMAT) != FORMAT:
        raise ValueError(f"it has another format than {FORMAT}")
    if stored.get("sha256") not in (None, _checksum(numbers)):
        raise ValueError("its checksum does not match")
    return numbers


def _checksum(numbers: Mapping[str, int]) -> str:
    """Of the numbers alone, so that a later release can add keys. One changed digit would rename a board."""
    lines = "".join(f"{uuid} {number}\n" for uuid, number in sorted(numbers.items()))
    return hashlib.sha256(lines.encode()).hexdigest()


class Names:
    def __init__(self, folder: Path, locks: Locks, entries: Callable[[], Iterable[LedgerEntry]]) -> None:
        self._path, self._locks, self._entries = folder / FILE_NAME, locks, entries
        self._numbers: dict[str, int] = {}
        self._seen: Signature | None = None

    def numbers(self, gpus: Sequence[Gpu]) -> Mapping[str, int]:
        """A number is on disk before it is returned, and so before it is published."""
        all_named = all(gpu.uuid in self._numbers for gpu in gpus)
        if all_named and (not gpus or signature(self._path) == self._seen):
            return self._numbers
        try:
            self._numbers = self._stored_for(gpus)
        except OSError as error:
            if not all_named:  # otherwise the file is only being restored, which can wait for free disk space
                raise disk_error("write", self._path, error) from error
        return self._numbers

    def _stored_for(self, gpus: Sequence[Gpu]) -> dict[str, int]:
        with self._locks.hold(["names"], seconds=5):
            stored = self._read()
            numbers = assign_numbers(stored or self._numbers or self._from_entries(), gpus)
            if numbers != stored:
                content = {"format": FORMAT, "numbers": numbers, "sha256": _checksum(numbers)}
                replace_file(self._path, json.dumps(content, indent=1).encode(), durable=True)
            self._seen = signature(self._path)
        return numbers

    def _read(self) -> dict[str, int]:
        try:
            return read_numbers(self._path)
        except FileNotFoundError:
            return {}
        except ValueError as error:
            aside = self._path.replace(self._path.with_suffix(".damaged"))
            log.error("the GPUs' names are damaged; naming them again", error=str(error), kept_as=str(aside))
            return {}

    def _from_entries(self) -> dict[str, int]:
        """Recover the numbers from the ledger, so that the devices of prepared claims still mean the same GPUs."""
        boards = {
            int(found[1]): grant.ref.gpu_uuid
            for entry in self._entries()
            for grant in entry.distinct_grants
            if entry.api == "dra" and (found := GPU_NUMBER.match(grant.device))
        }
        return {uuid: number for number, uuid in boards.items()}
