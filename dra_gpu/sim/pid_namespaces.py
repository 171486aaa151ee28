"""The NVIDIA driver gives a process's PID as the caller's namespace has it, and leaves out one that has none there."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from dra_gpu.sim.state import Process

PROC = Path("/proc")


def own_namespace() -> int | None:
    with contextlib.suppress(OSError):
        return (PROC / "self/ns/pid").stat().st_ino
    return None


def visible(processes: Iterable[Process]) -> list[tuple[Process, int]]:
    """Each with its PID here. A made-up process shows only in its own namespace, and a real one in those above too."""
    here = (None, own_namespace())
    pids = ((each, each.pid if each.pid_namespace in here else _pid_from_above(each)) for each in processes)
    return [(process, pid) for process, pid in pids if pid]


def _pid_from_above(process: Process) -> int | None:
    for folder in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            inside = (folder / "ns/pid").stat().st_ino == process.pid_namespace
            if inside and re.search(rf"^NSpid:.*\t{process.pid}$", (folder / "status").read_text(), re.MULTILINE):
                return int(folder.name)
    return None
