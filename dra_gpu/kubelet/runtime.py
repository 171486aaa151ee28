"""Read-only questions to the container runtime, which still knows a pod after kubelet has forgotten it."""

import json
from pathlib import Path
from typing import Any

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.runtimes import RuntimeSupport, runtime_support
from dra_gpu.kubelet.api import cri_pb2 as cri
from dra_gpu.kubelet.rpc import call
from dra_gpu.node.files import Signature, signature

_SERVICE = cri.DESCRIPTOR.services_by_name["RuntimeService"]
SECONDS = 3.0
POD_UID_LABEL = "io.kubernetes.pod.uid"
# The distributions' own sockets come first: a node that has one may also run a stock containerd for Docker.
USUAL_SOCKETS = (
    "run/k3s/containerd/containerd.sock",
    "run/k0s/containerd.sock",
    "var/snap/microk8s/common/run/containerd.sock",
    "run/crio/crio.sock",
    "run/containerd/containerd.sock",
    "run/cri-dockerd.sock",
)


class Runtime:
    def __init__(self, host_root: Path, socket: Path | None) -> None:
        """`socket` is a path on the host."""
        names = [str(socket).lstrip("/")] if socket else USUAL_SOCKETS
        self.candidates = [host_root / name for name in names]
        self._socket: Path | None = None
        self._support: tuple[Signature | None, RuntimeSupport] | None = None

    def has_pod(self, pod_uid: str) -> bool:
        """Whether a container of the pod runs or could still start. TemporaryError: the runtime cannot be asked."""
        labels = {POD_UID_LABEL: pod_uid}
        sandboxes = cri.ListPodSandboxRequest(filter=cri.PodSandboxFilter(label_selector=labels))
        if any(item.state == cri.SANDBOX_READY for item in self._call("ListPodSandbox", sandboxes).items):
            return True
        containers = cri.ListContainersRequest(filter=cri.ContainerFilter(label_selector=labels))
        alive = (cri.CONTAINER_RUNNING, cri.CONTAINER_UNKNOWN)
        return any(item.state in alive for item in self._call("ListContainers", containers).containers)

    def support(self) -> RuntimeSupport:
        """Asked again only after the runtime restarts, which replaces its socket."""
        seen = signature(self.socket())
        if self._support is None or self._support[0] != seen:
            version = self._call("Version", cri.VersionRequest())
            support = runtime_support(version.runtime_name, version.runtime_version, self.settings().get("enableCDI"))
            self._support = (seen, support)
        return self._support[1]

    def settings(self) -> dict[str, Any]:
        """The runtime's configuration, as much of it as the runtime tells."""
        try:
            settings = json.loads(self._call("Status", cri.StatusRequest(verbose=True)).info.get("config", "{}"))
        except ValueError:
            return {}
        return settings if isinstance(settings, dict) else {}

    def socket(self) -> Path:
        if self._socket is None:
            self._socket = self._find()
        return self._socket

    def _call(self, name: str, request: Any) -> Any:
        return call(self.socket(), _SERVICE, name, request, SECONDS)

    def _find(self) -> Path:
        """Kubelet's runtime is the one with pods. Another would report every pod as gone."""
        answering = []
        for socket in filter(Path.is_socket, self.candidates):
            try:
                pods = call(socket, _SERVICE, "ListPodSandbox", cri.ListPodSandboxRequest(), SECONDS).items
            except TemporaryError:
                continue
            if any(pod.state == cri.SANDBOX_READY for pod in pods):
                return socket
            answering.append(socket)
        if len(answering) == 1 and sum(map(Path.is_socket, self.candidates)) == 1:
            return answering[0]
        raise TemporaryError(
            f"kubelet's container runtime answers at none of {', '.join(map(str, self.candidates))}. "
            "Name its socket with --runtime-socket."
        )
