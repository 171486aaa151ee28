"""A Kubernetes Dynamic Resource Allocation driver for NVIDIA GPUs."""

DRIVER_NAME = "gpu.nvidia.com"
