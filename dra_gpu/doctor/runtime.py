"""The container runtime: whether it reads our CDI specs, and whether it hands out GPUs by itself."""

import contextlib
import posixpath
import tomllib
from pathlib import Path
from typing import Any

from dra_gpu.core.errors import TemporaryError
from dra_gpu.doctor.findings import Outcome, Outcomes, failed, ok, skipped, warning
from dra_gpu.doctor.subject import Subject, require_access
from dra_gpu.node.files import read_text

OBEYS_ANY_POD = "accept-nvidia-visible-devices-envvar-when-unprivileged"


def cdi(subject: Subject) -> Outcomes:
    if absent := _no_runtime(subject):
        yield absent
        return
    support = subject.runtime.support()
    if support.no_cdi:
        yield failed(support.no_cdi)
        return
    folders, ours = subject.runtime.settings().get("cdiSpecDirs"), str(subject.settings.cdi_root)
    if not folders:
        yield skipped(f"{support.description} does not tell its CDI settings. Check that it reads {ours}.")
    elif _same_folder(subject, ours) in [_same_folder(subject, folder) for folder in folders]:
        yield ok(f"{support.description} has CDI on and reads {ours}.")
    else:
        yield failed(
            f"{support.description} reads CDI specs from {', '.join(folders)}, but the driver writes them to {ours}. "
            "Set --cdi-root (cdiRoot in the chart) to one of those, or add it to the runtime's cdi_spec_dirs."
        )


def _same_folder(subject: Subject, folder: str) -> str:
    """One spelling for each place on the host, even one that does not exist yet."""
    parent, name = posixpath.split(posixpath.normpath(folder))
    return subject.host.resolve(folder) or posixpath.join(subject.host.resolve(parent) or parent, name)


def _no_runtime(subject: Subject) -> Outcome | None:
    candidates = subject.runtime.candidates
    require_access(*candidates)
    if any(map(Path.is_socket, candidates)):
        return None
    where = candidates[0] if len(candidates) == 1 else f"the usual places under {subject.machine.host_root}"
    return skipped(f"no container runtime has a socket at {where}. If one runs here, name it with --runtime-socket.")


def default(subject: Subject) -> Outcomes:
    section: dict[str, Any] = {}
    if not _no_runtime(subject):
        with contextlib.suppress(TemporaryError):  # the check before this one reports it
            section = subject.runtime.settings().get("containerd") or {}
    if not (name := section.get("defaultRuntimeName")):
        yield skipped("only a running containerd tells its default runtime.")
        return
    options = (section.get("runtimes") or {}).get(name, {}).get("options") or {}
    program = options.get("BinaryName") or ""
    if not posixpath.basename(program).startswith("nvidia-container-runtime"):
        yield ok(f"{name} gives a container only the GPUs that it was granted.")
        return
    # The GPU Operator keeps the toolkit's settings beside its programs.
    beside = f"{posixpath.dirname(program)}/.config/nvidia-container-runtime/config.toml"
    file = subject.host.file(beside) or "/etc/nvidia-container-runtime/config.toml"
    try:
        obeys = tomllib.loads(read_text(subject.host.here(file))).get(OBEYS_ANY_POD, True)
    except tomllib.TOMLDecodeError:
        obeys = True
    if obeys:
        yield warning(
            f"NVIDIA's runtime ({name}) is the default, so a pod that asks for no GPU gets all of them if its image "
            f"sets NVIDIA_VISIBLE_DEVICES, as CUDA images do. Make runc the default, or set {OBEYS_ANY_POD} = false "
            f"in {file}."
        )
    else:
        yield ok(f"NVIDIA's runtime ({name}) is the default, but ignores NVIDIA_VISIBLE_DEVICES in unprivileged pods.")
