"""Limits on GPU memory for each container's cgroup."""
