"""Simulated GPUs on which `enforce: cgroup` can work."""

from dra_gpu.sim import control
from dra_gpu.sim.create import create

NEW_DRIVER = "615.71.09"


def create_limitable(folder, gpus):
    create(folder, gpus, driver_version=NEW_DRIVER)
    control.set_persistence(folder, True)
    return folder


def limits_on(folder, minor=0):
    """MiB by cgroup, for a caller in the cgroup namespace of the dra-gpu that set them."""
    return control.show(folder)["gpus"][minor]["memoryLimitsMiB"]


class CgroupTree:
    """Plain folders in the simulator's, which stand in for cgroup v2."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "sys/fs/cgroup"
        self.root.mkdir(parents=True)
        self.offer("cpu misc")

    def offer(self, controllers):
        for name in "cgroup.controllers", "cgroup.subtree_control":
            (self.root / name).write_text(controllers)

    def use_dmem(self):
        self.offer("cpu misc dmem")
        (self.root / "dmem.capacity").write_text("nvidia/0000:1a:00.0/vidmem 24152899584\n")

    def make(self, cgroup, enabled=None):
        """`enabled` are the controllers of the cgroup itself, by default all."""
        path, everything = self.root / cgroup.lstrip("/"), (self.root / "cgroup.controllers").read_text()
        path.mkdir(parents=True, exist_ok=True)
        for parent in path.parents[: len(path.relative_to(self.root).parts) - 1]:
            (parent / "cgroup.subtree_control").write_text(everything)
        if enabled is not None:
            (path.parent / "cgroup.subtree_control").write_text(enabled)
        return cgroup

    def allocate(self, cgroup, pid, mib):
        """As a process in that cgroup would, on the first GPU."""
        (self.folder / f"proc/{pid}").mkdir(exist_ok=True)
        (self.folder / f"proc/{pid}/cgroup").write_text(f"0::{cgroup}\n")
        control.add_process(self.folder, 0, pid, memory_mib=mib)
