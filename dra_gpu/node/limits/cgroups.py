"""The host's cgroup v2 hierarchy, as far as the NVIDIA driver's accounting depends on it."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.memory_limits import NO_CGROUP_V2, no_controller
from dra_gpu.node.files import read_text, status_of
from dra_gpu.node.machine import Machine

MOUNT_POINT = "/sys/fs/cgroup"


class Cgroups:
    """A cgroup is named as /proc/PID/cgroup names it on the host."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def root(self) -> Path:
        """NVIDIA documents only the usual mount point, so that is used wherever it shows the host's hierarchy."""
        if self._machine.cgroups:
            return self._machine.cgroups
        ours, hosts = Path(MOUNT_POINT), self._machine.host_root / MOUNT_POINT.lstrip("/")
        one, other = status_of(ours), status_of(hosts)
        return ours if one and other and os.path.samestat(one, other) else hosts

    def path(self, cgroup: str) -> Path:
        return self.root() / cgroup.lstrip("/")

    def exists(self, cgroup: str) -> bool:
        return status_of(self.path(cgroup)) is not None

    def why_not_counted(self, parent: str) -> str | None:
        """Why the memory of a child of this cgroup would not be charged to that child.

        Without its controller the NVIDIA driver charges an ancestor. It still takes the limit, and reads it back.
        """
        if not status_of(self.root() / "cgroup.subtree_control"):
            return NO_CGROUP_V2
        controller = "dmem" if "nvidia/" in read_text(self.root() / "dmem.capacity") else "misc"
        enabled = (*read_text(self.path(parent) / "cgroup.subtree_control").split(), *self._machine.cgroup_controllers)
        on_host = PurePosixPath(MOUNT_POINT, parent.lstrip("/"))
        return None if controller in enabled else no_controller(controller, str(on_host))

    @contextlib.contextmanager
    def scratch(self) -> Iterator[str]:
        """An empty cgroup below the root."""
        name = f"/dra-gpu-probe-{secrets.token_hex(4)}"
        try:
            self.path(name).mkdir()
        except OSError as error:
            raise TemporaryError(
                f"`enforce: cgroup` cannot be tried, because no cgroup can be made in {self.root()}: "
                f"{error.strerror}. Run dra-gpu's container privileged."
            ) from error
        try:
            yield name
        finally:
            with contextlib.suppress(OSError):
                self.path(name).rmdir()
