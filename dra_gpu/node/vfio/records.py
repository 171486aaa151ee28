"""What a GPU was like before we rebound it. Only this tells our binding from one that the administrator made."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dra_gpu.core.codec import decode, encode
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.reset import SavedSettings
from dra_gpu.node.files import disk_errors, names_in, read_bytes, remove_leftovers, replace_file

SUFFIX = ".binding"


@dataclass(frozen=True)
class Function:
    address: str
    driver: str | None
    override: str


@dataclass(frozen=True)
class Binding:
    boot_id: str
    functions: tuple[Function, ...]  # the GPU, and then its companions
    gpu: Gpu
    indexes: Mapping[str, int] = field(default_factory=dict)  # of every GPU, by UUID
    settings: SavedSettings = field(default_factory=SavedSettings)

    @property
    def address(self) -> str:
        return self.functions[0].address


@dataclass(frozen=True)
class Bindings:
    """A record is in each of the folders, so that it outlasts the loss of one, as a ledger entry does.

    It is not synced, because no binding outlasts a crash of the machine.
    """

    folders: Sequence[Path]

    def read(self, boot_id: str) -> dict[str, Binding]:
        """Those of this boot, by the GPU's address."""
        found: dict[str, Binding] = {}
        for path in (folder / name for folder in self.folders for name in names_in(folder, suffix=SUFFIX)):
            with contextlib.suppress(ValueError, RecursionError):
                binding = decode(Binding, json.loads(read_bytes(path) or b""))
                if binding.boot_id == boot_id and binding.functions:
                    found.setdefault(binding.address, binding)
        return found

    def write(self, binding: Binding) -> None:
        content = json.dumps(encode(binding)).encode()
        for folder in self.folders:
            if read_bytes(path := folder / f"{binding.address}{SUFFIX}") != content:
                with disk_errors("record a binding in", folder):
                    folder.mkdir(mode=0o750, parents=True, exist_ok=True)
                    replace_file(path, content, durable=False, mode=0o600)

    def remove(self, binding: Binding) -> None:
        for folder in self.folders:
            with disk_errors("remove a record from", folder):
                (folder / f"{binding.address}{SUFFIX}").unlink(missing_ok=True)
            remove_leftovers(folder)
