"""`nvidia-smi --gpu-reset` and `nvidia-smi -pm` for one GPU. The shell script that stands in for it calls this."""

import contextlib
import sys
import time
from dataclasses import replace
from pathlib import Path

from dra_gpu.sim import driver_root, xids
from dra_gpu.sim.models import AMPERE, HOPPER
from dra_gpu.sim.notify import Listener, notify
from dra_gpu.sim.persistence import start_if_stopped
from dra_gpu.sim.state import Board, Node
from dra_gpu.sim.store import Store, is_locked

NOT_AVAILABLE, OTHER_ERROR = 3, 255
Answer = tuple[int, str]  # the exit status, and what is printed


def set_persistence(store: Store, uuid: str, enabled: bool) -> Answer:
    with store.node_lock():
        node = store.node()
        if enabled:
            with store.gpu_lock(uuid):
                start_if_stopped(store, uuid)
        boards = tuple(replace(board, persistence=enabled) if board.uuid == uuid else board for board in node.boards)
        store.write_node(replace(node, boards=boards))
    return 0, f"{'Enabled' if enabled else 'Disabled'} persistence mode for GPU {_board(node, uuid).bus_id}."


def reset(store: Store, uuid: str) -> Answer:
    """It is harsher than `control.reset`: from Hopper on, the MIG mode goes too, as it does with the kernel module."""
    board = _board(store.node(), uuid)
    if board.virtualization != "none":
        return NOT_AVAILABLE, f"Resetting GPU {board.bus_id} is not supported."
    if _needs_its_peers(store.node(), board):
        return OTHER_ERROR, "GPU Reset couldn't progress: NVLink connected GPUs must be reset together."
    with contextlib.closing(Listener(store.listeners)) as listener:
        while (board := _board(store.node(), uuid)).reset == "hangs":
            listener.wait()
    with store.gpu_lock(uuid):
        before = store.gpu(uuid)
        if board.persistence or before.processes or is_locked(store.clients_file(uuid)):
            return (
                OTHER_ERROR,
                f"The following GPUs could not be reset:\n  GPU {board.bus_id}: In use by another client",
            )
        keeps_mode = before.mig_pending and board.model.architecture < HOPPER
        state = xids.after_reset(board.model, replace(before, mig_pending=keeps_mode), time.time())
        if board.reset != "works":
            state = replace(state, recovery_action=before.recovery_action, memory=before.memory)
        store.clear_settings(uuid)
        driver_root.save_gpu(store, board, state)
    notify(store.listeners)
    if board.reset == "fails":
        return OTHER_ERROR, "1 device did not complete reset successfully. Please reboot your system."
    if board.reset == "works":
        store.change_node(lambda node: replace(node, faults=tuple(f for f in node.faults if f.gpu_uuid != uuid)))
    return 0, f"GPU {board.bus_id} was successfully reset."


def _needs_its_peers(node: Node, board: Board) -> bool:
    if board.model.architecture < AMPERE:
        return board.on_switch or bool(board.nvlink_peers)
    return board.on_switch and board.model.architecture < HOPPER and not node.fabric_ready


def _board(node: Node, uuid: str) -> Board:
    return next(board for board in node.boards if board.uuid == uuid)


if __name__ == "__main__":
    folder, gpu_uuid, *mode = sys.argv[1:]
    opened = Store(Path(folder))
    status, text = set_persistence(opened, gpu_uuid, mode == ["1"]) if mode else reset(opened, gpu_uuid)
    sys.stdout.write(f"{text}\n")
    sys.exit(status)
