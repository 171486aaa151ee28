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


def replace_file(path: Path | str, content: bytes, *, durable: bool, mode: int = 0o644) -> None:
    """The temporary file shares the folder, because the runtime's CDI watcher misses files moved in from outside."""
    folder, name = os.path.split(path)
    temporary = os.path.join(folder, f".{name}.{os.getpid()}-{threading.get_native_id()}{TEMPORARY_SUFFIX}")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        try:
            while content:
                content = content[os.write(descriptor, content) :]
            if durable:
                os.fsync(descriptor)
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise
    if durable:
        sync_folder(folder or os.curdir)


def read_file(path: Path | str) -> bytes:
    """In half the system calls of `open`, each of which hands the interpreter to another thread."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 65536), b""))
    finally:
        os.close(descriptor)


def read_text(path: Path | str) -> str:
    """A small file's content, or nothing if it cannot be read."""
    try:
        return read_file(path).decode(errors="replace")
    except OSError:
        return ""


def names_in(folder: Path | str, prefix: str = "", suffix: str = "") -> list[str]:
    """A folder that is not there is empty."""
    try:
        return [name for name in os.listdir(folder) if name.startswith(prefix) and name.endswith(suffix)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def sync_folder(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


Signature = tuple[int, int, int]
NEVER_SEEN: Signature = (0, 0, -1)
# Before Linux 6.13 a file's clock ticks every 10 ms at worst, and some filesystems keep whole seconds.
TICK_NS, SECOND_NS = 20_000_000, 1_000_000_000


def signature(path: Path | str) -> Signature | None:
    """Changes when the file does, but see `to_remember`. None: there is no such file."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def to_remember(seen: Signature) -> Signature:
    """The key for a cache of the file's content. Ask before reading the file.

    Inodes are reused, so within one tick of the clock other content can come under the same signature.
    """
    changed = seen[1]
    tick = TICK_NS if changed % SECOND_NS else SECOND_NS + TICK_NS
    return seen if abs(time.time_ns() - changed) > tick else NEVER_SEEN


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
