"""Which cgroups the simulated NVIDIA driver counts memory in. The daemon imports this, so it must not import pynvml."""

from pathlib import Path

from dra_gpu.node.files import read_text

SUBTREE_CONTROL = "cgroup.subtree_control"


def hierarchy(folder: Path, host_root: Path = Path("/")) -> tuple[Path | None, tuple[str, ...]]:
    """Its root, unless that is the usual one, and the controllers that are only simulated there.

    It is the kernel's own, unless the folder has a stand-in. Where cgroup v2 is mounted beside v1, it has the groups of
    real containers but hardly a controller, so misc is simulated.
    """
    if (stand_in := folder / "sys/fs/cgroup").is_dir():
        return stand_in, ()
    if (beside_v1 := host_root / "sys/fs/cgroup/unified").is_dir():
        return beside_v1, ("misc",)
    return None, ()


def root_above(cgroup: Path) -> Path:
    return root_above(cgroup.parent) if (cgroup.parent / SUBTREE_CONTROL).exists() else cgroup


def controller(root: Path) -> str | None:
    """The NVIDIA driver's backend."""
    if "nvidia/" in read_text(root / "dmem.capacity"):
        return "dmem"
    return "misc" if root.name == "unified" or "misc" in read_text(root / "cgroup.controllers").split() else None


def has_controller(cgroup: Path, root: Path) -> bool:
    return root.name == "unified" or controller(root) in read_text(cgroup.parent / SUBTREE_CONTROL).split()
