"""The CDI spec files and, beside them, a copy of each holder's record, from which a lost ledger is rebuilt."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dra_gpu.core.cdi import KINDS, file_prefix
from dra_gpu.core.holdings import Holding
from dra_gpu.core.records import SUFFIX, checked_id, from_record, to_record
from dra_gpu.node.files import Signature, disk_error, remove_leftovers, replace_file, signature

# JSON is YAML, and YAML has comments. CDI's own annotations would need a newer runtime than containerd 1.7.2.
OUR_MARK = b"# dra-gpu "
HEADING = OUR_MARK + b"keeps this file in place and undoes any edit.\n"
# Runtimes read no subfolder. A copy outlasts the spec, which is withheld or withdrawn while a GPU changes hands.
COPIES = ".dra-gpu"


class Specs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._copies: Mapping[str, tuple[Signature | None, Holding]] = {}

    def path(self, holding: Holding) -> Path:
        return self.folder / f"{file_prefix(holding.api)}{checked_id(holding.id)}.yaml"

    def write(self, holding: Holding, spec: Mapping[str, Any]) -> None:
        _keep(self.path(holding), HEADING + json.dumps(spec, ensure_ascii=False).encode() + b"\n", 0o644)

    def remove(self, holding: Holding) -> None:
        _remove(self.path(holding))

    def is_foreign(self, holding: Holding) -> bool:
        """Whether another driver wrote a spec under this holder's name."""
        try:
            return not self.path(holding).read_bytes().startswith(OUR_MARK)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise disk_error("read", self.path(holding), error) from error

    def copy_path(self, holding: Holding) -> Path:
        return self.folder / COPIES / (checked_id(holding.id) + SUFFIX)

    def keep_copy(self, holding: Holding) -> None:
        _keep(self.copy_path(holding), to_record(holding), 0o600)

    def copy_of(self, holding: Holding) -> Holding | None:
        try:
            copy = from_record(self.copy_path(holding).read_bytes())
        except (OSError, ValueError):
            return None
        return copy if copy.id == holding.id else None

    def remove_copy(self, holding: Holding) -> None:
        _remove(self.copy_path(holding))

    def recorded(self) -> Iterator[Holding]:
        """The holders that the copies name. A damaged copy proves nothing."""
        known, copies, entries = self._copies, {}, []
        # Without pathlib, because this runs over every holder after each write to the ledger.
        with contextlib.suppress(OSError), os.scandir(self.folder / COPIES) as listing:
            entries = sorted((entry.name, entry.path) for entry in listing if entry.name.endswith(SUFFIX))
        for name, path in entries:
            try:
                seen = signature(path)
                unchanged = name in known and known[name][0] == seen
                holding = known[name][1] if unchanged else from_record(Path(path).read_bytes())
            except (OSError, ValueError):
                continue
            if seen and holding.id + SUFFIX == name:
                copies[name] = (seen, holding)
        self._copies = copies
        return (holding for _, holding in copies.values())

    def tidy(self) -> None:
        remove_leftovers(self.folder / COPIES)
        for api in KINDS:
            remove_leftovers(self.folder, file_prefix(api))


def _keep(path: Path, content: bytes, mode: int) -> None:
    with contextlib.suppress(OSError):
        if path.read_bytes() == content:
            return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, content, durable=False, mode=mode)
    except OSError as error:
        raise disk_error("write in the CDI folder", path.parent, error) from error


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise disk_error("remove", path, error) from error
