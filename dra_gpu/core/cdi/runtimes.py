"""What a container runtime can do with CDI."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FIRST_WITH_CDI = (1, 7, 2)  # of containerd


@dataclass(frozen=True)
class RuntimeSupport:
    description: str = "unknown"
    no_cdi: str | None = None  # why this runtime cannot give a pod its GPU, and the fix
    knows_gids: bool = False  # it reads CDI 0.7.0

    def injects_plainly(self, injection: str) -> bool:
        """Whether the shim answers with mounts and device nodes, under this `legacy.injection`."""
        return injection == "plain" or (injection == "auto" and self.no_cdi is not None)


@dataclass(frozen=True)
class RuntimeSettings:
    """What a runtime's verbose status tells. It is empty for one that tells nothing, such as an older CRI-O."""

    enable_cdi: bool | None = None  # CRI-O has no such switch
    cdi_spec_dirs: tuple[str, ...] = ()
    default_runtime: str = ""
    default_program: str = ""


def runtime_settings(config: Any) -> RuntimeSettings:
    """`config` is the JSON of containerd or of CRI-O. A part of an unexpected shape counts as not told."""
    if _at(config, dict, "crio"):
        folders, name = _at(config, list, "crio", "CDISpecDirs"), _at(config, str, "crio", "DefaultRuntime")
        program = _at(config, str, "crio", "Runtimes", name, "RuntimePath")
    else:
        folders, name = _at(config, list, "cdiSpecDirs"), _at(config, str, "containerd", "defaultRuntimeName")
        program = _at(config, str, "containerd", "runtimes", name, "options", "BinaryName")
    return RuntimeSettings(_at(config, bool, "enableCDI"), tuple(map(str, folders or ())), name or "", program or "")


def _at(value: Any, kind: type, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, kind) else None


def unread_folder(description: str, settings: RuntimeSettings, ours: str) -> str:
    return (
        f"{description} reads CDI specs from {', '.join(settings.cdi_spec_dirs)}, but dra-gpu writes them to {ours}, "
        "so pods with claims could not start. Set --cdi-root (cdiRoot in the chart) to one of those, or add it to "
        "the runtime's cdi_spec_dirs and restart the runtime."
    )


def parse_version(text: str) -> tuple[int, int, int] | None:
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def runtime_support(name: str, version_text: str, cdi_setting: bool | None) -> RuntimeSupport:
    """`cdi_setting` is containerd's enable_cdi, where it reports one. An unknown runtime is trusted."""
    description, version = f"{name} {version_text}", parse_version(version_text)
    no_cdi = None
    if name == "containerd" and version and version < FIRST_WITH_CDI:
        no_cdi = f"{description} cannot inject CDI devices, so pods would start without their GPUs. Use 1.7.2 or later."
    elif name == "containerd" and cdi_setting is False:
        table = '[plugins."io.containerd.grpc.v1.cri"] in its config.toml'
        if version and version >= (2, 0, 0):  # it ignores the old table in a file of the new format
            table = (
                '[plugins."io.containerd.cri.v1.runtime"] in its config.toml (in a file with version = 2, under '
                '[plugins."io.containerd.grpc.v1.cri"])'
            )
        no_cdi = (
            f"{description} has CDI turned off, so pods would start without their GPUs. Set enable_cdi = true under "
            f"{table} and restart containerd. `dra-gpu containerd enable-cdi` on the node does both, as does the Helm "
            "value containerd.cdi=enable. If that is set, the log of the init container `containerd` says what failed."
        )
    elif name == "docker":
        no_cdi = (
            f"cri-dockerd ({description}) may drop CDI devices, so pods would start without their GPUs. "
            "Run kubelet on containerd or CRI-O."
        )
    first_with_gids = {"containerd": (1, 7, 16), "cri-o": (1, 30, 0)}.get(name)
    return RuntimeSupport(description, no_cdi, bool(version and first_with_gids and version >= first_with_gids))
