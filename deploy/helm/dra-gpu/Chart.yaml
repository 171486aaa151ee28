apiVersion: v2
name: dra-gpu
description: A Dynamic Resource Allocation driver for NVIDIA GPUs that also serves nvidia.com/gpu
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
keywords: [gpu, nvidia, dra, mig]
