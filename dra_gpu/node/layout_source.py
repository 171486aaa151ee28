"""Follows the mig-parted file, and keeps the last good one."""

import contextlib
from pathlib import Path

from dra_gpu.core.config.document import MAX_BYTES
from dra_gpu.core.errors import InputError
from dra_gpu.core.layouts.mig_parted import Layouts, parse_layouts
from dra_gpu.node.files import PASSING, read_bytes, replace_file

LAST_GOOD = "mig-parted.yaml"


class LayoutSource:
    """The last good file is copied to the state folder, because a reboot needs it to make the instances again."""

    def __init__(self, path: Path | None, state_folder: Path) -> None:
        self._path, self._copy = path, state_folder / LAST_GOOD
        self._parsed: bytes | None = None
        self._unsaved: bytes | None = None
        self._error: str | None = None
        self.layouts: Layouts | None = None if path else {}  # None: there has been no good file

    def reload(self) -> str | None:
        """Returns what is wrong with the file."""
        if self._path is None:
            return None
        try:
            self._load(self._path)
        except OSError as error:
            if error.errno not in PASSING or self.layouts is None:
                self._parsed, self._error = None, f"cannot read the mig-parted file {self._path}: {error.strerror}."
        # The copy only matters after a restart, so a full disk must not keep the file from taking effect.
        with contextlib.suppress(OSError, InputError):
            if self._unsaved is not None:
                if read_bytes(self._copy) != self._unsaved:
                    replace_file(self._copy, self._unsaved, durable=True)
                self._unsaved = None
            elif self.layouts is None and (saved := read_bytes(self._copy)):
                self.layouts = parse_layouts(saved, str(self._copy))
        if self._error and self.layouts is not None:
            return f"{self._error} The last good mig-parted file stays in force."
        return self._error

    def _load(self, path: Path) -> None:
        if not path.is_file():
            remedy = "A ConfigMap must be in dra-gpu's namespace, and have the key config.yaml."
            self._parsed, self._error = None, f"{path}: there is no such mig-parted file. {remedy}"
            return
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if content != self._parsed:
            self._parsed = content
            try:
                self.layouts, self._unsaved, self._error = parse_layouts(content, str(path)), content, None
            except InputError as error:
                self._error = str(error)
