"""Injects errors, misbehaving calls and load."""

import difflib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from dra_gpu.core.errors import InputError
from dra_gpu.node.cuda.api import SIGNATURES
from dra_gpu.sim import xids
from dra_gpu.sim.calls import CALLS
from dra_gpu.sim.control.admin import save
from dra_gpu.sim.control.observe import open_gpu, open_store, uuid_of
from dra_gpu.sim.cuda.library import WRONG_RESULTS
from dra_gpu.sim.faults import family, one_lock_file
from dra_gpu.sim.memory_limits import charged
from dra_gpu.sim.pid_namespaces import own_namespace
from dra_gpu.sim.state import NO_INSTANCE, Board, CallFault, Code, GpuState, Process

LONGEST_DELAY = 86400


def _change(folder: Path, gpu: int | str, change: Callable[[Board, GpuState], GpuState]) -> None:
    store, board = open_gpu(folder, gpu)
    with store.gpu_lock(board.uuid):
        save(store, board, change(board, store.gpu(board.uuid)))


def _require_range(what: str, value: float, lowest: int, highest: int) -> None:
    if not lowest <= value <= highest:
        raise InputError(f"{what} cannot be {value}. Give a number from {lowest} to {highest}.")


def _instance_ids(board: Board, state: GpuState, start: int | None, compute_instance: int | None) -> tuple[int, int]:
    if start is None:
        return NO_INSTANCE, NO_INSTANCE
    instance = next((instance for instance in state.instances if instance.start == start), None)
    if instance is None:
        raise InputError(f"no instance of GPU {board.minor} starts at slice {start}. See `dra-gpu sim show`.")
    if compute_instance is None:
        return instance.id, instance.compute_instances[0].id if instance.compute_instances else NO_INSTANCE
    if all(compute.id != compute_instance for compute in instance.compute_instances):
        raise InputError(f"that instance has no compute instance {compute_instance}. See `dra-gpu sim show`.")
    return instance.id, compute_instance


def xid(
    folder: Path, gpu: int | str, number: int, *, start: int | None = None, compute_instance: int | None = None
) -> None:
    """Raise an XID, with its side effects. `start` blames the instance that starts at that memory slice."""
    _require_range("an XID", number, 1, 999)

    def raised(board: Board, state: GpuState) -> GpuState:
        return xids.after_xid(state, number, *_instance_ids(board, state, start, compute_instance))

    _change(folder, gpu, raised)


def lose(folder: Path, gpu: int | str, *, code: int | str = "GPU_IS_LOST") -> None:
    """The GPU falls off the bus without an XID. NVML then answers with this error, which may also be UNKNOWN."""
    number = _error_number(code)
    _change(folder, gpu, lambda board, state: xids.lost(state, number))


def set_recovery_action(folder: Path, gpu: int | str, action: int) -> None:
    _require_range("a recovery action", action, 0, 255)
    _change(folder, gpu, lambda board, state: xids.with_recovery_action(state, action))


def add_ecc_errors(folder: Path, gpu: int | str, *, corrected: int = 0, uncorrected: int = 0) -> None:
    """Only the counters move, as when the event was missed."""
    _require_range("a count of errors", min(corrected, uncorrected), 0, 2**32)
    _change(folder, gpu, lambda board, state: xids.with_ecc_errors(state, corrected, uncorrected))


def add_process(
    folder: Path,
    gpu: int | str,
    pid: int,
    *,
    memory_mib: int = 512,
    kind: Literal["compute", "graphics", "mps"] = "compute",
    start: int | None = None,
    compute_instance: int | None = None,
    utilization: int = 0,
    also_graphics: bool = False,
    memory_unavailable: bool = False,
) -> None:
    """NVML lists this process until it is removed, whether or not it exists. `pid` is in the caller's namespace."""
    _require_range("a process ID", pid, 1, 2**22)
    _require_range("a process's memory in MiB", memory_mib, 0, 2**20)
    _require_range("utilization", utilization, 0, 100)
    if kind not in ("compute", "graphics", "mps"):
        raise InputError(f"{kind!r} is no kind of process. Choose from compute, graphics, mps.")

    def added(board: Board, state: GpuState) -> GpuState:
        ids = _instance_ids(board, state, start, compute_instance)
        process = Process(pid, kind, memory_mib, *ids, own_namespace(), utilization, also_graphics, memory_unavailable)
        process = charged(folder, state, process)
        return replace(state, processes=(*(other for other in state.processes if other.pid != pid), process))

    _change(folder, gpu, added)


def remove_processes(folder: Path, gpu: int | str, pid: int | None = None) -> None:
    def removed(board: Board, state: GpuState) -> GpuState:
        return replace(state, processes=tuple(process for process in state.processes if pid not in (None, process.pid)))

    _change(folder, gpu, removed)


def set_readings(
    folder: Path,
    gpu: int | str,
    *,
    utilization: int | None = None,
    memory_utilization: int | None = None,
    temperature: int | None = None,
    watts: int | None = None,
) -> None:
    """Those left out keep their values."""
    _require_range("utilization", utilization or 0, 0, 100)
    _require_range("memory utilization", memory_utilization or 0, 0, 100)
    _require_range("a temperature", temperature or 0, 0, 150)
    _require_range("power in watts", watts or 0, 0, 5000)
    given = {
        "utilization": utilization,
        "memory_utilization": memory_utilization,
        "temperature": temperature,
        "power_milliwatts": None if watts is None else watts * 1000,
    }
    changes = {name: value for name, value in given.items() if value is not None}

    def changed(board: Board, state: GpuState) -> GpuState:
        now = time.time()
        readings = replace(state.readings, energy_millijoules=state.readings.energy_at(now), energy_time=now)
        return replace(state, readings=replace(readings, **changes))

    _change(folder, gpu, changed)


def corrupt_results(folder: Path, gpu: int | str) -> None:
    """Until the GPU's next reset, each kernel gets one bit wrong, and nothing reports an error."""
    store, board = open_gpu(folder, gpu)
    store.record_setting(board.uuid, WRONG_RESULTS, 1)


def set_time_slicing_supported(folder: Path, gpu: int | str, supported: bool) -> None:
    store, board = open_gpu(folder, gpu)
    flag = store.gpu_folder(board.uuid) / "no-time-slice"
    if supported:
        flag.unlink(missing_ok=True)
    else:
        flag.touch()


def _known_call(call: str) -> str:
    known = {family(name) for name in (*CALLS, *SIGNATURES)}
    if family(call) not in known:
        nearest = difflib.get_close_matches(call[:80], known, n=1, cutoff=0)[0]
        raise InputError(f"the simulator has no NVML call {call[:80]!r}. The nearest is {nearest}.")
    return family(call)


def _add_fault(
    folder: Path,
    effect: Literal["slow", "hang", "fail"],
    call: str | None,
    gpu: int | str | None,
    times: int | None,
    **details: Any,
) -> None:
    if times is not None:
        _require_range("the number of times", times, 1, 10**6)
    uuid = None if gpu is None else uuid_of(folder, gpu)
    fault = CallFault(os.urandom(6).hex(), effect, call and _known_call(call), uuid, times=times, **details)
    open_store(folder).change_node(lambda node: replace(node, faults=(*node.faults, fault)))


def slow(
    folder: Path,
    seconds: float,
    *,
    call: str | None = None,
    gpu: int | str | None = None,
    times: int | None = None,
    one_lock: bool = False,
) -> None:
    """Here and below: without `call` every call is affected, without `gpu` every GPU, and without `times` for good.

    With `one_lock`, the calls of all threads and processes spend their delay one after another.
    """
    _require_range("a delay in seconds", seconds, 0, LONGEST_DELAY)
    one_lock_file(open_store(folder)).touch()
    _add_fault(folder, "slow", call, gpu, times, seconds=seconds, one_lock=one_lock)


def hang(folder: Path, *, call: str | None = None, gpu: int | str | None = None, times: int | None = None) -> None:
    """Calls block until `clear_faults`, and then go on."""
    _add_fault(folder, "hang", call, gpu, times)


def fail(
    folder: Path, code: int | str, *, call: str | None = None, gpu: int | str | None = None, times: int | None = None
) -> None:
    """`code` is NVML's number or name for the error, such as 19 or "IN_USE"."""
    _add_fault(folder, "fail", call, gpu, times, code=_error_number(code))


def _error_number(code: int | str) -> int:
    names = {known.name: known.value for known in Code if known}
    text = str(int(code)) if isinstance(code, int) else code.upper().removeprefix("NVML_ERROR_")
    number = int(text) if text.isdecimal() and len(text) < 4 else names.get(text)
    if not number:
        raise InputError(f"{text[:40]!r} is no NVML error. Give its number, or one of {', '.join(names)}.")
    return number


def missing(folder: Path, call: str) -> None:
    """The library lacks this function, as an older driver's would."""
    fail(folder, Code.FUNCTION_NOT_FOUND, call=call)


def clear_faults(folder: Path, *, call: str | None = None, gpu: int | str | None = None) -> None:
    """Ends the faults that were set for this call and GPU, or all of them, and so releases hung calls."""
    name, uuid = call and _known_call(call), None if gpu is None else uuid_of(folder, gpu)

    def stays(fault: CallFault) -> bool:
        return name not in (None, fault.call) or uuid not in (None, fault.gpu_uuid)

    open_store(folder).change_node(lambda node: replace(node, faults=tuple(filter(stays, node.faults))))
