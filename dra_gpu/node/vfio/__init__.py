"""Passes GPUs through to virtual machines: sysfs, the records of what we rebound, and the rebinding itself."""
