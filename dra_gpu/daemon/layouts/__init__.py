"""Gives GPUs the MIG layout that the Node label nvidia.com/mig.config names."""
