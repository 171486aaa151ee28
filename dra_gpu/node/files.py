"""Files that are never seen half written."""

import os
import threading
from pathlib import Path

TEMPORARY_SUFFIX = ".tmp"


def replace_file(path: Path, content: bytes, *, durable: bool, mode: int = 0o644) -> None:
    """The temporary file shares the folder, because the runtime's CDI watcher misses files moved in from outside."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}{TEMPORARY_SUFFIX}")
    try:
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
