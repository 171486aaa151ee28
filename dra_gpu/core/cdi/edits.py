"""What the runtime adds to a container."""

import re
from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")

READ_ONLY = ("ro", "nosuid", "nodev", "rbind", "rprivate")
WRITABLE = ("nosuid", "nodev", "rbind", "rprivate", "noexec")
UUID_VARIABLE_PREFIX = "DRA_GPU_UUID_"


@dataclass(frozen=True)
class DeviceNode:
    path: str
    host_path: str | None  # None: the host has no such file, and the runtime creates it from the numbers
    major: int
    minor: int
    file_mode: int = 0o666
    gid: int = 0


@dataclass(frozen=True)
class Mount:
    host_path: str
    container_path: str
    options: tuple[str, ...] = READ_ONLY


@dataclass(frozen=True)
class Hook:
    """`env` is never empty, or the hook would inherit the image's."""

    path: str
    args: tuple[str, ...]
    env: tuple[str, ...]
    # createRuntime runs outside the container's namespaces, and is what sets its memory limit.
    stage: Literal["createContainer", "createRuntime"] = "createContainer"
    timeout: int | None = None  # in seconds


@dataclass(frozen=True)
class ContainerEdits:
    env: tuple[str, ...] = ()  # NAME=value
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    additional_gids: tuple[int, ...] = ()

    def __add__(self, other: "ContainerEdits") -> "ContainerEdits":
        return ContainerEdits(
            _union(self.env, other.env),
            _union(self.device_nodes, other.device_nodes),
            _union(self.mounts, other.mounts),
            _union(self.hooks, other.hooks),
            _union(self.additional_gids, other.additional_gids),
        )


def uuid_variable(uuid: str) -> ContainerEdits:
    """Tells a container that this GPU or partition is its own.

    Each has a variable of its own. Runtimes and kubelet keep one value for a name, so a list would lose the devices of
    the container's other requests, claims and resources.
    """
    return ContainerEdits(env=(f"{UUID_VARIABLE_PREFIX}{re.sub('[^0-9A-Za-z]', '_', uuid)}={uuid}",))


def why_not_plain(edits: ContainerEdits) -> str | None:
    """Why a runtime could not make these edits without CDI."""
    if any(hook.stage == "createRuntime" for hook in edits.hooks):
        return "without CDI the runtime would start the container without its memory limit. Turn CDI on in the runtime."
    missing = [node.path for node in edits.device_nodes if node.host_path is None]
    cause = f"the host has no {', '.join(missing)}, and without CDI the runtime cannot create device nodes."
    return f"{cause} Turn CDI on in the runtime, or run nvidia-smi on the host to create them." if missing else None


def _union(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    # Mostly one side is empty, and then the NVIDIA driver's hundred mounts need no hashing.
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


@dataclass(frozen=True)
class Extras:
    """Device nodes that every GPU container gets on top of the usual ones, if the operator asks."""

    gdrcopy: bool = False
    gds: bool = False
    mofed: bool = False
    nvswitch: bool = False
    imex_channels: tuple[int, ...] = ()
    imex_required: bool = False  # a missing channel is an error instead of being left out
