"""Persistence mode keeps a GPU open, and so must be off for a reset or an unbind."""

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.programs import run_nvidia_smi, summary
from dra_gpu.node.machine import Machine


def set_persistence(machine: Machine, uuid: str, enabled: bool) -> None:
    status, output = run_nvidia_smi(machine.driver_root, "-pm", str(int(enabled)), "-i", uuid)
    if status:
        state = "on" if enabled else "off"
        raise TemporaryError(f"cannot turn persistence mode {state} for {uuid}: {summary(output)}.")
