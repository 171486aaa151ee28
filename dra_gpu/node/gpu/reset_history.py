"""The resets that were tried, on disk, so that a restart neither repeats an order nor starts the day's count anew."""

import threading
from collections.abc import Callable
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.repair import History
from dra_gpu.node.gpu.saved import StoredValue

FILE = "resets.json"


class ResetHistory:
    """Thread-safe. Only the leader changes it."""

    def __init__(self, state_dir: Path, on_change: Callable[[], None]) -> None:
        self._path, self._on_change = state_dir / FILE, on_change
        self._file, self._lock = StoredValue(self._path, History, durable=True), threading.RLock()
        self._history, self._unsaved = History(), False

    def get(self) -> History:
        with self._lock:
            if self._file.changed() and (stored := self._file.load()) and not self._unsaved:
                self._history = stored
            return self._history

    def change(self, change: Callable[[History], History], *, must_last: bool = False) -> None:
        """With `must_last`, it raises and changes nothing if it cannot write. Otherwise `flush` tries again."""
        with self._lock:
            if (changed := change(self.get())) == self._history:
                return
            if not (saved := self._file.save(changed)) and must_last:
                raise TemporaryError(f"It cannot be recorded in {self._path}. Check that disk and its free space.")
            self._history, self._unsaved = changed, not saved
        self._on_change()

    def flush(self) -> None:
        with self._lock:
            self._unsaved = self._unsaved and not self._file.save(self._history)
