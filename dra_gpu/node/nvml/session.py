"""An NVML session, and the operations that the parent can ask of it."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pynvml

from dra_gpu.core.codec import decode
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.node.nvml import describe, memory_limits, mig_changes, processes
from dra_gpu.node.nvml.board import Board, Send
from dra_gpu.node.nvml.calls import CallError, call, optional, work_on
from dra_gpu.node.nvml.protocol import Limits, Report, Target
from dra_gpu.node.nvml.watcher import Watcher

REMEDIES = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "The NVIDIA kernel driver is not loaded, or its device nodes are not visible "
    "here. Install or load it; `nvidia-smi` must work on the node.",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The NVIDIA libraries and the kernel driver have a version mismatch. "
    "Finish the NVIDIA driver's upgrade by reloading its modules or rebooting the node.",
    pynvml.NVML_ERROR_NO_PERMISSION: "This process may not open /dev/nvidiactl. Run its container privileged.",
}


class Session:
    def __init__(self, load_library: Callable[[], object], sys_root: Path, limits: Limits, send: Send) -> None:
        self._load_library = load_library
        self._sys_root = sys_root
        self._limits = limits
        self._send = send
        self._opening = threading.Lock()
        self._count: int | None = None
        self._opens_all = False
        self._boards: dict[str, Board] = {}
        self._watchers: dict[str, Watcher] = {}
        self._watch_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def perform(self, operation: str, target: Target | None, arguments: list[Any]) -> object:
        count = self._open()
        work_on(target)  # only now: a hang in opening the session is no GPU's fault
        if target is None:
            return self._system(count) if operation == "system" else self._distances(*arguments)
        if target.uuid is None:
            return self._discover(target)
        board = self._board(target.uuid, target)
        match operation:
            case "report":
                board.report(always_send=True)
            case "watch":
                self._watch(board)
            case "refresh":
                board.current()
            case "set_mig_mode":
                self._set_mig_mode(board, *arguments)
            case "create_partition":
                self._create(board, decode(Partition, arguments[0]), *arguments[1:])
            case "destroy_partition":
                self._destroy(board, decode(Partition, arguments[0]))
            case "compute_mode":
                return call("nvmlDeviceGetComputeMode", board.new_handle())
            case "set_compute_mode":
                call("nvmlDeviceSetComputeMode", board.new_handle(), *arguments)
            case "power_limit":
                return _changed_power_limit(board.new_handle())
            case "set_power_limit":
                call("nvmlDeviceSetPowerManagementLimit", board.new_handle(), *arguments)
            case "set_memory_limits":
                return memory_limits.set_limits(board.new_handle(), *arguments)
            case "busy":
                return board.busy(decode(Partition, arguments[0]) if arguments[0] else None)
            case "readings":
                return board.readings(*arguments)
            case "processes":
                return processes.read_processes(board.new_handle())
            case _:
                raise ValueError(f"unknown operation {operation!r}")
        return None

    def _open(self) -> int:
        with self._opening:
            if self._count is None:
                try:
                    pynvml.nvmlLib = pynvml.nvmlLib or self._load_library()
                except (DraGpuError, OSError) as error:
                    raise CallError("driver", str(error)) from error
                with _node_wide():
                    self._count, self._opens_all = _initialise()
            return self._count

    def _system(self, count: int) -> dict[str, Any]:
        with _node_wide():
            version = call("nvmlSystemGetDriverVersion")
            cuda = optional("nvmlSystemGetCudaDriverVersion")
            return {"version": version, "cuda": cuda, "count": count, "opens_all": self._opens_all}

    def _board(self, uuid: str, target: Target) -> Board:
        return self._boards.get(uuid) or self._boards.setdefault(uuid, Board(uuid, target, self._sys_root, self._send))

    def _discover(self, target: Target) -> Report | None:
        handle = call("nvmlDeviceGetHandleByIndex", target.index)
        board = self._board(call("nvmlDeviceGetUUID", handle), target)
        report = board.read(handle)
        return None if report.gpu and report.gpu.product_name in describe.DISPLAY_ONLY else report

    def _distances(self, uuids: list[str]) -> dict[str, dict[str, int]]:
        handles = {}
        for uuid in uuids:
            with contextlib.suppress(CallError):
                handles[uuid] = self._boards[uuid].new_handle()
        distances: dict[str, dict[str, int]] = {uuid: {} for uuid in handles}
        for one, other in itertools.combinations(handles, 2):
            if (level := describe.pci_distance(handles[one], handles[other])) is not None:
                distances[one][other] = distances[other][one] = level
        return distances

    def _watch(self, board: Board) -> None:
        with self._watch_locks[board.uuid]:
            if board.uuid not in self._watchers:
                self._watchers[board.uuid] = Watcher(board, self._limits.poll)
        board.report(always_send=True)

    def _set_mig_mode(self, board: Board, enabled: bool, after_reset: bool = False) -> None:
        gpu = board.current()
        if gpu.mig and gpu.mig.enabled == gpu.mig.pending == enabled:
            return
        with self._watch_locks[board.uuid]:
            if watcher := self._watchers.pop(board.uuid, None):
                watcher.stop()  # our own event set would keep the GPU in use
            try:
                with _changing(board):
                    if after_reset:
                        mig_changes.set_pending_mode(board.new_handle, enabled)
                    else:
                        mig_changes.set_mode(board.new_handle, gpu, enabled, self._limits.mode_in_use)
                    board.current()
            finally:
                if watcher:
                    self._watchers[board.uuid] = Watcher(board, self._limits.poll)

    def _create(self, board: Board, partition: Partition, compute_slices: Sequence[int] = ()) -> None:
        with _changing(board):
            profile = board.profile(partition)
            if profile is None:
                raise CallError("error", "MIG mode is off")
            if any(slices < profile.compute_slices for slices in compute_slices):
                mig_changes.create_split(board.new_handle(), profile, partition.placement, compute_slices)
                board.current()
            else:
                board.report_created(profile, mig_changes.create(board.new_handle(), profile, partition.placement))

    def _destroy(self, board: Board, partition: Partition) -> None:
        with _changing(board):
            if profile := board.profile(partition):
                mig_changes.destroy(board.new_handle(), profile, partition.placement, self._limits.partition_in_use)
            board.current()


def _changed_power_limit(handle: Any) -> int | None:
    limit: int | None = optional("nvmlDeviceGetPowerManagementLimit", handle)
    return None if limit == optional("nvmlDeviceGetPowerManagementDefaultLimit", handle) else limit


def _initialise() -> tuple[int, bool]:
    """Attach no GPU until it is asked for, since NVML can only detach all of them at once.

    Returns the number of GPUs, and whether this NVIDIA driver made us attach them all.
    """
    try:
        call("nvmlInitWithFlags", pynvml.NVML_INIT_FLAG_NO_GPUS | pynvml.NVML_INIT_FLAG_NO_ATTACH)
    except CallError as error:
        if error.is_fatal:
            raise
    else:
        if count := optional("nvmlDeviceGetCount"):
            return int(count), False
        call("nvmlShutdown")
    call("nvmlInitWithFlags", pynvml.NVML_INIT_FLAG_NO_GPUS)  # some versions list only attached GPUs
    return int(call("nvmlDeviceGetCount")), True


@contextlib.contextmanager
def _node_wide() -> Iterator[None]:
    try:
        yield
    except CallError as error:
        remedy = REMEDIES.get(error.code, "Check that `nvidia-smi` works on the node, and see the kernel's log.")
        raise CallError("unloaded" if error.failure.kind == "unloaded" else "driver", f"{error}. {remedy}") from None


@contextlib.contextmanager
def _changing(board: Board) -> Iterator[None]:
    """Report what a change that failed has left behind."""
    with board.lock:
        board.changed_at = time.monotonic()
        try:
            yield
        except CallError:
            board.report(always_send=True)
            raise
