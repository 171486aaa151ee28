"""Named locks that work across threads and processes. The kernel releases them when their process dies."""

import contextlib
import fcntl
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.deadline import deadline_at, within_deadline
from dra_gpu.node.files import disk_errors, status_of

# flock has no timeout. Threads queue on a mutex first, so this only paces a wait for another process.
POLL_SECONDS = 0.005


class Locks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._mutexes: dict[str, threading.Lock] = {}

    @contextlib.contextmanager
    def hold(self, names: Iterable[str], seconds: float) -> Iterator[None]:
        """Names are taken in sorted order, so two callers cannot deadlock.

        The caller's deadline shortens this wait. It does not apply under the locks, so that begun work is finished.
        """
        seconds = within_deadline(seconds)
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            for name in sorted(set(names)):
                mutex = self._mutexes.setdefault(name, threading.Lock())
                if not mutex.acquire(timeout=max(0, deadline - time.monotonic())):
                    raise _busy(name, seconds)
                stack.callback(mutex.release)
                with disk_errors("take a lock in", self._folder):
                    descriptor = self.take_within(name, deadline - time.monotonic())
                if descriptor is None:
                    raise _busy(name, seconds)
                stack.callback(_release, descriptor)
            with deadline_at(math.inf):
                yield

    def create(self, names: Iterable[str]) -> None:
        """Create the lock files now, so that taking the locks later works on a full disk."""
        with disk_errors("make a lock in", self._folder):
            for name in names:
                os.close(self._open(name))

    def try_take(self, name: str) -> int | None:
        """A descriptor that holds the lock until it is closed, or None if the lock is taken."""
        descriptor = self._open(name)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            return None
        return descriptor

    def take_within(self, name: str, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (descriptor := self.try_take(name)) is None and time.monotonic() <= deadline:
            time.sleep(POLL_SECONDS)
        return descriptor

    def take(self, name: str) -> int:
        descriptor = self._open(name)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_taken(self, name: str) -> bool:
        if status_of(self._path(name)) is None:
            return False
        if (descriptor := self.try_take(name)) is not None:
            _release(descriptor)
        return descriptor is None

    def delete(self, name: str) -> None:
        """Delete a lock file. Nobody may take it again, since a waiter would lock the deleted file."""
        Path(self._path(name)).unlink(missing_ok=True)

    def _path(self, name: str) -> str:
        return f"{self._folder}/{quote(name, safe='')}"

    def _open(self, name: str) -> int:
        try:
            return os.open(self._path(name), os.O_RDONLY | os.O_CREAT, 0o600)
        except FileNotFoundError:
            self._folder.mkdir(mode=0o750, parents=True, exist_ok=True)
            return os.open(self._path(name), os.O_RDONLY | os.O_CREAT, 0o600)


def _release(descriptor: int) -> None:
    """A close is not enough: a process that another thread is starting has a copy of the descriptor until its exec."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _busy(name: str, seconds: float) -> TemporaryError:
    return TemporaryError(
        f"waited {round(seconds, 1):g} s for another operation ({name}) to finish. If this repeats, "
        "look in dra-gpu's log for a stuck call."
    )
