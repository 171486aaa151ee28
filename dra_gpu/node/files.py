"""Files that are never seen half written."""

import contextlib
import errno
import os
import threading
import time
from pathlib import Path

from dra_gpu.core.errors import TemporaryError

TEMPORARY_SUFFIX = ".tmp"
# Room for the records and specs of a node's worth of pods.
NEEDED_BYTES, NEEDED_FILES = 256 * 1024, 32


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
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


Signature = tuple[int, int, int]


def signature(path: Path | str) -> Signature | None:
    """Changes whenever the file does. None: there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def remove_leftovers(folder: Path, prefix: str = "") -> None:
    """Remove the temporary files of writers that were killed. A live writer's file is younger than a minute."""
    for path in folder.glob(f".{prefix}*{TEMPORARY_SUFFIX}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > 60:
                path.unlink()


def is_full(folder: Path) -> bool:
    try:
        disk = os.statvfs(folder)
    except OSError:
        return False
    # Root may use the blocks that a filesystem reserves. One without limits reports no blocks or inodes at all.
    no_room = disk.f_blocks > 0 and disk.f_bfree * disk.f_frsize < NEEDED_BYTES
    return no_room or (disk.f_files > 0 and disk.f_ffree < NEEDED_FILES)


def disk_error(action: str, path: Path, error: OSError) -> TemporaryError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space on that disk" if full else "Check that the folder is mounted and writable"
    return TemporaryError(f"cannot {action} {path}: {error.strerror}. {remedy}; the driver tries again by itself.")
