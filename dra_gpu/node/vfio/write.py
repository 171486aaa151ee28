"""The child process that writes to sysfs, where an unbind can block for ever. It imports nothing of ours.

Its arguments are `load HOST_ROOT MODULE`, or `write` and pairs of a path and a value.
"""

import os
import sys
from collections.abc import Callable, Sequence


def write_all(pairs: Sequence[str], write: Callable[[str, str], None]) -> str | None:
    """Stops at the first error, and returns it."""
    for path, value in zip(pairs[::2], pairs[1::2], strict=True):
        try:
            write(path, value)
        except OSError as error:
            return f"cannot write {value!r} to {path}: {error.strerror}"
    return None


def write_to_kernel(path: str, value: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, f"{value}\n".encode())
    finally:
        os.close(descriptor)


def _load(host_root: str, module: str) -> str:
    """With the host's modprobe, which knows its modules, their compression and their options."""
    try:
        if host_root != "/":
            os.chroot(host_root)
            os.chdir("/")
        # Not execvp, which imports a module, and Python's own files are now out of reach.
        for folder in os.environ["PATH"].split(":"):
            if os.access(program := f"{folder}/modprobe", os.X_OK):
                os.execv(program, [program, module])
    except OSError as error:
        return f"cannot run the node's modprobe: {error.strerror}"
    return "the node has no modprobe"


if __name__ == "__main__":
    sys.exit(_load(*sys.argv[2:]) if sys.argv[1] == "load" else write_all(sys.argv[2:], write_to_kernel))
