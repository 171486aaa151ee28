"""MIG layouts that the Node label nvidia.com/mig.config picks, in the terms of NVIDIA's MIG manager."""
