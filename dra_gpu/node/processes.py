"""The node's processes, as /proc shows them. A process that has ended gives None, and any other error HostError."""

import errno
import os
from pathlib import Path

from dra_gpu.core.kube.cgroups import pod_uid_of
from dra_gpu.node.files import raise_unless_absent

PROC = Path("/proc")
MOST_BYTES = 65536  # a dozen cgroup paths of the greatest length


def shares_pids_with(host_proc: Path) -> bool:
    """Whether this process is in the PID namespace of that /proc, which lists one PID for each level below its own."""
    lines = (_read(host_proc, "self", "status") or "").split("\n")
    # A container's first process finds one PID too, if it is given its own /proc in place of the host's.
    return os.getpid() != 1 and any(line.startswith("NSpid:") and len(line.split()) == 2 for line in lines)


def pod_of(pid: int, proc: Path = PROC) -> str | None:
    """The UID of the process's pod."""
    return pod_uid_of(_read(proc, pid, "cgroup") or "")


def start_of(pid: int, proc: Path = PROC) -> str | None:
    """When the process began, which tells it from a later one with its PID."""
    fields = (_read(proc, pid, "stat") or "").rpartition(")")[2].split()
    return fields[19] if len(fields) > 19 else None


def program_of(pid: int, proc: Path = PROC) -> str | None:
    """Without its folder and arguments. The process can set it to anything."""
    return (_read(proc, pid, "cmdline") or "").partition("\0")[0].rpartition("/")[2] or None


def _read(proc: Path, process: int | str, name: str) -> str | None:
    """Not through pathlib, which costs twice as much for each process of each sample (`benchmarks.watchdog`)."""
    path = f"{proc}/{process}/{name}"
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, MOST_BYTES).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno != errno.ESRCH:
            raise_unless_absent(path, error)
        return None
