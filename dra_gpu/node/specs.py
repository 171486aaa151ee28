"""The CDI spec files. Each repeats its holder's record in a comment, from which a lost ledger is rebuilt."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dra_gpu.core.cdi import KINDS, file_prefix
from dra_gpu.core.holdings import Holding
from dra_gpu.core.records import checked_id, from_record, to_record
from dra_gpu.node.files import disk_error, remove_leftovers, replace_file

# JSON is YAML, and YAML has comments. CDI's own annotations would need a newer runtime than containerd 1.7.2.
RECORD_MARK = b"# dra-gpu "


class Specs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, holding: Holding) -> Path:
        return self.folder / f"{file_prefix(holding.api)}{checked_id(holding.id)}.yaml"

    def write(self, holding: Holding, spec: Mapping[str, Any]) -> None:
        path = self.path(holding)
        content = RECORD_MARK + to_record(holding) + json.dumps(spec, ensure_ascii=False).encode() + b"\n"
        with contextlib.suppress(OSError):
            if path.read_bytes() == content:
                return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            replace_file(path, content, durable=False)
        except OSError as error:
            raise disk_error("write a CDI spec in", self.folder, error) from error

    def remove(self, holding: Holding) -> None:
        try:
            self.path(holding).unlink(missing_ok=True)
        except OSError as error:
            raise disk_error("remove", self.path(holding), error) from error

    def is_foreign(self, holding: Holding) -> bool:
        """Whether another driver wrote a spec under this holder's name."""
        try:
            return not self.path(holding).read_bytes().startswith(RECORD_MARK)
        except FileNotFoundError:
            return False

    def recorded(self) -> Iterator[Holding]:
        """The holders that our own specs name. Another driver's specs, and altered ones, prove nothing."""
        for api in KINDS:
            for path in self.folder.glob(f"{file_prefix(api)}*.yaml"):
                with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
                    line = file.readline()
                    if line.startswith(RECORD_MARK):
                        holding = from_record(line.removeprefix(RECORD_MARK))
                        if self.path(holding) == path:
                            yield holding

    def tidy(self) -> None:
        for api in KINDS:
            remove_leftovers(self.folder, file_prefix(api))
