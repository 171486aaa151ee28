"""Resets of GPUs, on order and after faults, and the Node conditions for what a reset cannot cure."""
