"""Reads a simulated machine's state without attaching to its GPUs."""

from pathlib import Path
from typing import Any

from dra_gpu.core.errors import InputError
from dra_gpu.sim.machine import require_simulator
from dra_gpu.sim.memory_limits import MIB, live_limits, local_root
from dra_gpu.sim.mps_records import live_daemons
from dra_gpu.sim.partitions import device_name, profile_of
from dra_gpu.sim.state import COMPUTE_MODES, Board
from dra_gpu.sim.store import Store, is_locked


def open_store(folder: Path) -> Store:
    require_simulator(folder)
    store = Store(folder)
    try:
        store.node()
    except ValueError as error:
        raise InputError(f"the simulator's state in {folder} is damaged. Remove it and create it again.") from error
    return store


def open_gpu(folder: Path, gpu: int | str) -> tuple[Store, Board]:
    store = open_store(folder)
    boards = store.node().boards
    for board in boards:
        if str(gpu) in (str(board.minor), board.uuid):
            return store, board
    choice = f"Give a minor number from 0 to {len(boards) - 1}, or a UUID." if boards else "It has none at all."
    raise InputError(f"{folder} has no GPU {str(gpu)[:50]!r}. {choice}")


def uuid_of(folder: Path, gpu: int | str) -> str:
    return open_gpu(folder, gpu)[1].uuid


def attached(folder: Path, gpu: int | str) -> bool:
    """Whether an NVML client would block a reset."""
    store, board = open_gpu(folder, gpu)
    with store.gpu_lock(board.uuid):
        return is_locked(store.clients_file(board.uuid))


def settings_history(folder: Path, gpu: int | str) -> list[tuple[str, int]]:
    """Each "compute-mode" and "time-slice" that was set since the last reset, oldest first."""
    store, board = open_gpu(folder, gpu)
    return store.settings_history(board.uuid)


def show(folder: Path) -> dict[str, Any]:
    store = open_store(folder)
    daemons = live_daemons(store)
    return {"gpus": [_show_gpu(store, board, daemons) for board in sorted(store.node().present, key=lambda b: b.minor)]}


def _show_gpu(store: Store, board: Board, daemons: list[dict[str, Any]]) -> dict[str, Any]:
    state = store.gpu(board.uuid)

    def daemon_of(uuid: str) -> dict[str, Any] | None:
        return next((daemon for daemon in daemons if uuid in daemon["devices"]), None)

    instances = sorted(state.instances, key=lambda instance: instance.start)
    devices = [
        {
            "profile": device_name(profile_of(board.model, instance), compute.slices),
            "start": instance.start,
            "uuid": compute.uuid,
            "gpuInstance": instance.id,
            "computeInstance": compute.id,
            "mps": daemon_of(compute.uuid),
        }
        for instance in instances
        for compute in instance.compute_instances
    ]
    return {
        "minor": board.minor,
        "uuid": board.uuid,
        "model": board.model_name,
        "migMode": state.mig_enabled,
        "migModePending": state.mig_pending,
        "migInstances": [{"profile": profile_of(board.model, i).name, "start": i.start} for i in instances],
        "migDevices": devices,
        "computeMode": COMPUTE_MODES[store.setting(board.uuid, "compute-mode")],
        "timeSlice": store.setting(board.uuid, "time-slice"),
        "mps": daemon_of(board.uuid),
        "memoryLimitsMiB": {each.cgroup: each.hard // MIB for each in live_limits(state, local_root(store.folder))},
        "lost": state.lost,
        "recoveryAction": state.recovery_action,
        "processes": [process.pid for process in state.processes],
    }
