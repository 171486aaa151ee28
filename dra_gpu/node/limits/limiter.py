"""Sets the limits of containers' cgroups, and remembers them, because a reset or a driver reload drops them."""

import contextlib
import hashlib
import json
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.core.codec import decode, encode
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.memory_limits import old_driver
from dra_gpu.core.gpu.share_sizes import LEAST_LIMIT
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.files import disk_errors, names_in, read_bytes, replace_file
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.limits.cgroups import Cgroups
from dra_gpu.node.limits.hook import missing_tool
from dra_gpu.node.machine import Machine

LOCK_SECONDS = 20.0


@dataclass(frozen=True)
class ContainerLimit:
    """On one GPU. The container's hooks come one by one, each with a share to add."""

    cgroup: str
    shares: Mapping[str, int]  # bytes, by CDI device

    @property
    def bytes(self) -> int:
        return sum(self.shares.values()) // MIB * MIB


class Limiter:
    """Thread-safe, and shared with the other instance through the folder. Failures are TemporaryErrors."""

    def __init__(self, machine: Machine, hardware: Hardware, locks: Locks, folder: Path) -> None:
        self._machine, self._hardware, self._locks, self._folder = machine, hardware, locks, folder
        self._cgroups = Cgroups(machine)

    def probe(self, gpu_uuid: str, driver_version: str) -> str | None:
        """All that the node lacks. None means that a limit was set on an empty cgroup, and read back."""
        host = Root(self._machine.host_root)
        try:
            lacking = (old_driver(driver_version), self._cgroups.why_not_counted("/"), missing_tool(host))
            if any(lacking):
                return " ".join(filter(None, lacking))
            with self._cgroups.scratch() as cgroup:
                try:
                    self._set(gpu_uuid, cgroup, LEAST_LIMIT)
                finally:
                    with contextlib.suppress(TemporaryError):
                        self._set(gpu_uuid, cgroup, None)
        except TemporaryError as error:
            return str(error)
        return None

    def add_share(self, gpu_uuid: str, cgroup: str, device: str, size: int) -> int:
        """Idempotent. Returns the container's limit, once the NVIDIA driver has confirmed it."""
        if problem := self._cgroups.why_not_counted(posixpath.dirname(cgroup)):
            raise TemporaryError(problem)
        path = self._folder / f"{gpu_uuid}.{hashlib.sha256(cgroup.encode()).hexdigest()[:32]}.json"
        with self._lock(gpu_uuid):
            earlier = _read(path)
            limit = ContainerLimit(cgroup, {**(earlier.shares if earlier else {}), device: size})
            with disk_errors("write in", self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                replace_file(path, json.dumps(encode(limit)).encode(), durable=False)  # no container outlives a crash
            self._set(gpu_uuid, cgroup, limit.bytes)
        return limit.bytes

    def gpus_with_containers(self) -> set[str]:
        """It first forgets the containers that have gone. The NVIDIA driver drops a limit with its cgroup."""
        found = set()
        for path, limit in self._recorded(""):
            if limit and self._cgroups.exists(limit.cgroup):
                found.add(path.name.partition(".")[0])
            else:
                path.unlink(missing_ok=True)
        return found

    def restore(self, gpu_uuid: str) -> Mapping[str, str]:
        """Sets every limit on the GPU again. Returns, by cgroup, why one could not be."""
        with self._lock(gpu_uuid):
            limits = {self._cgroups.path(each.cgroup): each for _, each in self._recorded(f"{gpu_uuid}.") if each}
            wanted = {str(path): limit.bytes for path, limit in limits.items()}
            problems = self._hardware.set_memory_limits(gpu_uuid, wanted)
        failed = {limits[Path(path)].cgroup: problem for path, problem in problems.items()}
        return {cgroup: problem for cgroup, problem in failed.items() if self._cgroups.exists(cgroup)}

    def _set(self, gpu_uuid: str, cgroup: str, size: int | None) -> None:
        for problem in self._hardware.set_memory_limits(gpu_uuid, {str(self._cgroups.path(cgroup)): size}).values():
            raise TemporaryError(problem)

    def _recorded(self, prefix: str) -> Iterator[tuple[Path, ContainerLimit | None]]:
        paths = (self._folder / name for name in names_in(self._folder, prefix, ".json"))
        return ((path, _read(path)) for path in paths)

    def _lock(self, gpu_uuid: str) -> contextlib.AbstractContextManager[None]:
        return self._locks.hold([f"limits-{gpu_uuid}"], LOCK_SECONDS)


def _read(path: Path) -> ContainerLimit | None:
    try:
        return decode(ContainerLimit, json.loads(read_bytes(path) or b""))
    except ValueError:
        return None
