"""The flags of `dra-gpu run`."""

from dataclasses import dataclass
from pathlib import Path

from dra_gpu import DRIVER_NAME


@dataclass(frozen=True)
class Settings:
    node_name: str
    kubeconfig: Path | None = None
    config: Path | None = None
    cdi_root: Path = Path("/var/run/cdi")
    plugins_folder: Path = Path("/var/lib/kubelet/plugins")
    registry_folder: Path = Path("/var/lib/kubelet/plugins_registry")
    device_plugin_folder: Path = Path("/var/lib/kubelet/device-plugins")
    pod_resources_socket: Path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    runtime_socket: Path | None = None
    pod_uid: str | None = None
    http_endpoint: tuple[str, int] | None = None
    metrics_path: str = "/metrics"
    gpu_metrics: bool = True
    retry_pods: bool = True
    delete_waiting_pods: bool = True
    evict: bool = False
    mig_parted_file: Path | None = None
    default_layout: str | None = None

    @property
    def state_folder(self) -> Path:
        return self.plugins_folder / DRIVER_NAME
