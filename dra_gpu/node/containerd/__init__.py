"""Turning CDI on in the node's containerd, and the way back."""
