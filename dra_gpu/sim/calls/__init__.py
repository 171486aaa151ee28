"""The simulated NVML functions. Importing a module enters its functions in `CALLS`."""

from dra_gpu.sim.calls import confidential, discovery, events, memory_limits, mig, readings, topology
from dra_gpu.sim.calls.table import CALLS

__all__ = ["CALLS", "confidential", "discovery", "events", "memory_limits", "mig", "readings", "topology"]
