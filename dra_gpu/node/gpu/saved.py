"""The last inventory and the GPUs' health, on disk. Both can be read again, so no failure here stops dra-gpu.

Each file is `{"version": 1, "value": ...}`. A damaged one is written again, and one that cannot be read is left alone.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

import structlog

from dra_gpu.core.codec import decode, encode
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.health import GpuHealth
from dra_gpu.core.gpu.inventory import Inventory
from dra_gpu.node.files import NEVER_SEEN, HostError, Signature, cache_key, read_bytes, replace_file, signature
from dra_gpu.node.ledger.locks import Locks

VERSION = 1
INVENTORY_FILE, HEALTH_FILE = "inventory.json", "health.json"
UPGRADE_FILE = "driver-upgrade.json"
LOCK_SECONDS = 0.5  # enough for any change, and a fault still leaves the slices in time
T = TypeVar("T")
log = structlog.get_logger()


@dataclass(frozen=True)
class StoredHealth:
    boot_id: str
    gpus: Mapping[str, GpuHealth] = field(default_factory=dict)


class StoredValue(Generic[T]):
    def __init__(self, path: Path, kind: type[T], *, durable: bool = False) -> None:
        self._durable = durable
        self._path = path
        self._kind = kind
        self._seen: Signature | None = None
        self._failing = False
        self._unread = False

    def changed(self) -> bool:
        """Since the last `load`. Our own writes count too, or one could hide another instance's."""
        return self._unread or self._seen == NEVER_SEEN or self._identity() != self._seen

    def load(self) -> T | None:
        seen = self._identity()
        self._seen = seen and cache_key(seen)
        try:
            content = read_bytes(self._path)
        except HostError as error:
            if not self._unread:
                log.warning("leaving a state file as it is", error=str(error))
            self._unread = True
            return None
        self._unread = False
        if content is None:
            return None
        try:
            stored = json.loads(content)
            if stored["version"] != VERSION:
                raise ValueError(f"its format is version {stored['version']!r}, and this release reads {VERSION}")
            return decode(self._kind, stored["value"])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            log.warning("ignoring a state file; it will be written anew", path=str(self._path), error=str(error))
            return None

    def save(self, value: T) -> bool:
        """Unless `durable`, a crash of the machine can lose it. A new boot discards the stored health anyway."""
        if self._unread:
            return False  # the file may hold faults that only it knows of
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            content = json.dumps({"version": VERSION, "value": encode(value)}).encode()
            replace_file(self._path, content, durable=self._durable)
        except OSError as error:
            if not self._failing:
                log.warning("cannot write a state file; will keep trying", path=str(self._path), error=str(error))
            self._failing = True
        else:
            self._failing = False
        return not self._failing

    def _identity(self) -> Signature | None:
        try:
            return signature(self._path)
        except HostError:
            return NEVER_SEEN


class StateFiles:
    def __init__(self, state_dir: Path) -> None:
        self.inventory = StoredValue(state_dir / INVENTORY_FILE, Inventory)
        self.gpu_health = StoredValue(state_dir / HEALTH_FILE, StoredHealth)
        self._locks = Locks(state_dir / "locks")

    @contextlib.contextmanager
    def changing_health(self) -> Iterator[None]:
        """Keeps other processes from changing health.json between our read and our write.

        A fault must take effect even if the disk fails or the lock's holder hangs, so then this goes on without it.
        """
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(TemporaryError):
                stack.enter_context(self._locks.hold(["health"], LOCK_SECONDS))
            yield
