"""A cgroup of its own for each cluster. The node sees it as the root, so pods get the usual /kubepods paths."""

import contextlib
import errno
import os
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.sim.cluster.host import ClusterError, call

ROOT = Path("/sys/fs/cgroup")
# With cgroup v2, a group that hands controllers down may hold no process itself.
NODE_LEAF = "node"


@dataclass(frozen=True)
class Hierarchy:
    mount_point: Path
    controllers: str  # as /proc/self/cgroup spells them; empty for cgroup v2
    own_group: Path


def is_unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def parse_hierarchies(mountinfo: str, membership: str) -> list[Hierarchy]:
    """Match the text of /proc/self/mountinfo with that of /proc/self/cgroup."""
    groups = dict(line.split(":", 2)[1:] for line in membership.splitlines())
    found = {}
    for line in mountinfo.splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        mounted_group, mount_point = (Path(field) for field in mount.split()[3:5])
        if kind not in ("cgroup", "cgroup2") or not mount_point.is_relative_to(ROOT):
            continue
        for controllers, group in groups.items():
            if controllers.split(",")[0] in options if kind == "cgroup" else not controllers:
                below = os.path.relpath(group, mounted_group) if Path(group).is_relative_to(mounted_group) else "."
                found[mount_point] = Hierarchy(mount_point, controllers, mount_point / below)
    return list(found.values())


def hierarchies() -> list[Hierarchy]:
    return parse_hierarchies(Path("/proc/self/mountinfo").read_text(), Path("/proc/self/cgroup").read_text())


def plan(name: str) -> list[Path]:
    """Where the cluster's groups go: under our own, so that its limits hold, unless cgroup v2 forbids that."""
    return [ROOT / name] if is_unified() else [hierarchy.own_group / name for hierarchy in hierarchies()]


def create(groups: list[Path]) -> None:
    try:
        if is_unified():
            _hand_down_controllers(ROOT)
        for group in groups:
            group.mkdir()
            for setting in "cpuset.cpus", "cpuset.mems":  # cgroup v1 starts them empty, which admits no process
                if not is_unified() and (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
    except OSError as error:
        raise ClusterError(
            f"could not create the cluster's cgroups: {error}. In a container, that takes --privileged."
        ) from error


def process_lists(groups: list[Path]) -> list[Path]:
    """The files by which a process joins a node that is running."""
    return [(group / NODE_LEAF if is_unified() else group) / "cgroup.procs" for group in groups]


def mount_as_root() -> None:
    """In a new cgroup and mount namespace, make the namespace's groups the ones under /sys/fs/cgroup."""
    unified, mounted = is_unified(), hierarchies()
    aliases = {path: path.readlink() for path in ROOT.iterdir() if path.is_symlink()}
    call("umount", "--recursive", ROOT)
    # Kubelet would find a copy elsewhere, such as in a chroot, and through it change the machine's own groups.
    call("umount", "--all", "--lazy", "--types=cgroup,cgroup2")
    if unified:
        call("mount", "-t", "cgroup2", "cgroup2", ROOT)
        _hand_down_controllers(ROOT)
        return
    call("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", ROOT)
    for hierarchy in mounted:
        kind = ("cgroup", "-o", hierarchy.controllers) if hierarchy.controllers else ("cgroup2",)
        hierarchy.mount_point.mkdir()
        call("mount", "-t", *kind, "cgroup", hierarchy.mount_point)
    for alias, target in aliases.items():
        alias.symlink_to(target)


def remove(groups: list[Path]) -> bool:
    """Remove the groups and all below them. False means that some still hold a process."""
    for group in groups:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
    return not any(group.exists() for group in groups)


def _hand_down_controllers(group: Path) -> None:
    if (group / "cgroup.type").exists():  # not the kernel's root but a namespace's, which must be emptied first
        (group / NODE_LEAF).mkdir(exist_ok=True)
        for process in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (group / NODE_LEAF / "cgroup.procs").write_text(process)
    for controller in (group / "cgroup.controllers").read_text().split():
        try:
            (group / "cgroup.subtree_control").write_text(f"+{controller}")
        except OSError as error:
            if error.errno != errno.EINVAL:  # `cpu` is refused beside real-time tasks; kubelet says if it matters
                raise
