"""The Node labels of the GPU Operator, and what its driver manager does to them."""

STATE = "nvidia.com/gpu-driver-upgrade-state"
PAUSED = "paused-for-driver-upgrade"
OLDEST = ("container-toolkit", "dcgm", "dcgm-exporter", "device-plugin", "gpu-feature-discovery", "operator-validator")
# By release: the components that it labels a node for. `driver` is never paused.
COMPONENTS = {
    "22.9 to 26.3": OLDEST,
    "26.7 with ClusterPolicy": (*OLDEST, "client"),
    "26.7 with GPUCluster": ("dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra"),
}


def deploy_labels(components, value):
    """As on a node that dra-gpu has taken over, where NVIDIA's plugin and feature discovery are turned off."""
    off = ("device-plugin", "gpu-feature-discovery")
    labels = {f"nvidia.com/gpu.deploy.{name}": "false" if name in off else value for name in components}
    return labels | {"nvidia.com/gpu.deploy.driver": "true"}
