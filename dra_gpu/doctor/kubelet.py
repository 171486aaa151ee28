"""Kubelet, its container runtime, and the plugins that serve it."""

import contextlib
import http.client
import posixpath
import tomllib
from pathlib import Path
from typing import Any

from dra_gpu.agent.instance import Instance
from dra_gpu.core.errors import TemporaryError
from dra_gpu.doctor.findings import Outcome, Outcomes, failed, ok, skipped, warning
from dra_gpu.doctor.subject import Subject, require_access
from dra_gpu.kubelet.checkpoint import CheckpointReader
from dra_gpu.kubelet.pod_resources import healthy_ids
from dra_gpu.kubelet.rpc import is_listening
from dra_gpu.node.injection.root import read_text
from dra_gpu.node.locks import Locks

OBEYS_ANY_POD = "accept-nvidia-visible-devices-envvar-when-unprivileged"
READINESS_SECONDS = 10


def runtime(subject: Subject) -> Outcomes:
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


def default_runtime(subject: Subject) -> Outcomes:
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


def _no_kubelet(subject: Subject) -> Outcome | None:
    settings = subject.settings
    places = (settings.registry_folder, settings.device_plugin_folder, settings.pod_resources_socket)
    require_access(*places)
    if any(map(Path.exists, places)):
        return None
    return skipped(f"this machine has no kubelet at {settings.registry_folder.parent}. If it is elsewhere, see --help.")


def sockets(subject: Subject) -> Outcomes:
    if absent := _no_kubelet(subject):
        yield absent
        return
    settings, problems = subject.settings, []
    legacy_socket = settings.device_plugin_folder / "kubelet.sock"
    require_access(legacy_socket)
    for path, flag in (
        (settings.registry_folder, "--kubelet-registrar-directory-path"),
        (settings.plugins_folder, "--kubelet-plugins-directory-path"),
    ):
        if not path.is_dir():
            problems.append(f"{path} is missing. Point {flag} (kubeletRootDir in the chart) into kubelet's --root-dir.")
    if subject.config.legacy_mode == "shim" and not is_listening(legacy_socket):
        problems.append(f"nothing listens on {legacy_socket}. Start kubelet, or correct --device-plugin-directory.")
    try:
        healthy_ids(settings.pod_resources_socket)
    except TemporaryError:
        problems.append(
            f"nothing answers on {settings.pod_resources_socket}. Start kubelet, or correct --pod-resources-socket."
        )
    yield from map(failed, problems)
    CheckpointReader(settings.device_plugin_folder).read()
    if not problems:
        yield ok("its folders are in place and its sockets answer.")


def _instance(subject: Subject) -> Instance:
    """One that takes no name, and so only looks at the others."""
    settings = subject.settings
    locks = settings.state_folder / "locks"
    require_access(locks, *settings.registry_folder.glob("*nvidia*"), *settings.device_plugin_folder.glob("nvidia*"))
    return Instance(settings, Locks(locks))


def other_plugins(subject: Subject) -> Outcomes:
    if absent := _no_kubelet(subject):
        yield absent
        return
    instance = _instance(subject)
    instance.look_for_device_plugin()
    others = {
        "another DRA driver for gpu.nvidia.com": instance.other_dra_driver(),
        "NVIDIA's device plugin": instance.other_device_plugin(),
    }
    for name, socket in others.items():
        if socket:
            yield failed(f"{name} listens on {socket}. Take its DaemonSet off this node; until then no GPU is offered.")
    if not any(others.values()):
        yield ok("no other plugin serves NVIDIA GPUs here.")


def daemon(subject: Subject) -> Outcomes:
    if subject.settings.http_endpoint:
        yield from _readiness(*subject.settings.http_endpoint)
    elif absent := _no_kubelet(subject):
        yield absent
    elif _instance(subject).siblings():
        yield ok("dra-gpu runs on this node. With --http-endpoint its readiness is checked too.")
    else:
        yield warning("dra-gpu does not run on this node. Install it, or look at its pod here with `kubectl describe`.")


def _readiness(host: str, port: int) -> Outcomes:
    host = {"": "localhost", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=READINESS_SECONDS)) as connection:
            connection.request("GET", "/readyz")
            reply = connection.getresponse()
            problems = reply.read(2**16).decode(errors="replace").splitlines()
    except (OSError, ValueError, http.client.HTTPException) as error:
        yield failed(f"dra-gpu does not answer on {host}:{port} ({error}). Read its log, or correct --http-endpoint.")
        return
    if reply.status == http.client.OK:
        yield ok("dra-gpu is ready.")
    elif reply.status == http.client.SERVICE_UNAVAILABLE and problems:
        yield from (failed(f"dra-gpu is not ready: {problem}") for problem in problems)
    else:
        yield failed(f"something else answers on {host}:{port}, with status {reply.status}. Correct --http-endpoint.")
