"""Downloads and builds that are kept between runs and shared between processes."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "dra-gpu"


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:10]


def cached(name: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder of this name, which `fill` has filled exactly once.

    It is filled in place, because conda packages record their own path. A separate file marks it as complete.
    """
    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    folder, complete = root / name, root / f".{name}.complete"
    with (root / f".{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report(f"Waiting for another process that is preparing {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and folder.is_dir()):
            complete.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            complete.touch()
    return folder


def report(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
