"""What changes while a GPU works: memory, processes, sensors and error counters."""

import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path

import pynvml

from dra_gpu.sim.calls.output import fill, put, put_text, require_version
from dra_gpu.sim.calls.table import DEVICE, GPU, INT, MASK, POINTER, POINTER_OR_NULL, UINT, call, number
from dra_gpu.sim.models import AMPERE
from dra_gpu.sim.pid_namespaces import visible
from dra_gpu.sim.session import Session, Target
from dra_gpu.sim.state import Code, Process, Refusal, found, require

MIB = 2**20
SAMPLING_MICROSECONDS = 200_000
NOT_AVAILABLE = 2**64 - 1
SAMPLE_BUFFER = 100  # the size that NVML asks for, however few samples it has
# The multiprocessors' and the video engines' clocks are an H100's, apart from the top one in the model.
IDLE_MEGAHERTZ, IDLE_VIDEO_MEGAHERTZ, VIDEO_MEGAHERTZ = 345, 765, 1545


def _memory(session: Session, device: Target) -> tuple[int, int, int]:
    """Total, reserved and used bytes."""
    total = found(device.model.memory_mib, Code.NOT_SUPPORTED)
    reserved, processes = device.model.reserved_under(device.node.driver_branch), device.state.processes
    if device.is_mig:
        session.subscribe(device)
        total, reserved = device.profile.memory_mib, 0
        processes = tuple(process for process in processes if process.gpu_instance == device.instance.id)
    return total * MIB, reserved * MIB, min(total - reserved, sum(process.memory_mib for process in processes)) * MIB


@call("nvmlDeviceGetMemoryInfo", DEVICE, POINTER)
def memory(session: Session, device: Target, out: int) -> None:
    total, reserved, used = _memory(session, device)
    fill(pynvml.c_nvmlMemory_t, out, total=total, used=reserved + used, free=total - reserved - used)


@call("nvmlDeviceGetMemoryInfo_v2", DEVICE, POINTER)
def memory_with_reserve(session: Session, device: Target, out: int) -> None:
    require_version(out, pynvml.nvmlMemory_v2)
    total, reserved, used = _memory(session, device)
    fill(pynvml.c_nvmlMemory_v2_t, out, total=total, reserved=reserved, used=used, free=total - reserved - used)


def _runs_on(process: Process, device: Target) -> bool:
    place = (process.gpu_instance, process.compute_instance)
    return not device.is_mig or place == (device.instance.id, device.compute.id)


def processes(kind: str, session: Session, device: Target, count: int, array: int | None) -> None:
    if device.is_mig:
        session.subscribe(device)
    listed = (
        each for each in device.state.processes if each.kind == kind or (kind == "graphics" and each.also_graphics)
    )
    running = visible(process for process in listed if _runs_on(process, device))
    capacity = ctypes.c_uint.from_address(count).value if array else 0
    put(count, len(running))
    require(len(running) <= capacity, Code.INSUFFICIENT_SIZE)
    for position, (process, pid) in enumerate(running):
        fill(
            pynvml.c_nvmlProcessInfo_v3_t,
            (array or 0) + position * ctypes.sizeof(pynvml.c_nvmlProcessInfo_v3_t),
            pid=pid,
            usedGpuMemory=NOT_AVAILABLE if process.memory_unavailable else process.memory_mib * MIB,
            gpuInstanceId=process.gpu_instance,
            computeInstanceId=process.compute_instance,
        )


for _name, _kind in (("Compute", "compute"), ("Graphics", "graphics"), ("MPSCompute", "mps")):
    _enter = call(f"nvmlDeviceGet{_name}RunningProcesses_v3", DEVICE, POINTER, POINTER_OR_NULL)
    _enter(functools.partial(processes, _kind))


@call("nvmlDeviceGetProcessUtilization", DEVICE, POINTER_OR_NULL, POINTER, MASK)
def process_utilization(session: Session, device: Target, array: int | None, count: int, since: int) -> None:
    """An idle process has no sample. Nor has a client of MPS, whose work counts as the server's."""
    require(not device.state.mig_enabled, Code.NOT_SUPPORTED)
    working = visible(process for process in device.state.processes if process.utilization and process.kind != "mps")
    if not array or ctypes.c_uint.from_address(count).value < len(working):
        put(count, max(SAMPLE_BUFFER, len(working)))
        raise Refusal(Code.INSUFFICIENT_SIZE)
    now, kind = time.time_ns() // 1000, pynvml.c_nvmlProcessUtilizationSample_t
    require(working and since < now, Code.NOT_FOUND)
    put(count, len(working))
    for position, (process, pid) in enumerate(working):
        fill(kind, array + position * ctypes.sizeof(kind), pid=pid, timeStamp=now, smUtil=process.utilization)


@call("nvmlSystemGetProcessName", UINT, POINTER, UINT)
def process_name(session: Session, pid: int, out: int, size: int) -> None:
    """Like the real library, this asks /proc, so a made-up process has no name."""
    require(size, Code.INVALID_ARGUMENT)
    try:
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        raise Refusal(Code.NOT_FOUND) from None
    put_text(out, size, command.partition(b"\0")[0][: size - 1].decode(errors="ignore"))


@call("nvmlDeviceGetUtilizationRates", DEVICE, POINTER)
def utilization(session: Session, device: Target, out: int) -> None:
    require(not device.state.mig_enabled, Code.NOT_SUPPORTED)
    readings = device.state.readings
    percent = max(readings.utilization, min(100, sum(process.utilization for process in device.state.processes)))
    fill(pynvml.c_nvmlUtilization_t, out, gpu=percent, memory=readings.memory_utilization)


@call("nvmlDeviceGetEncoderUtilization", DEVICE, POINTER, POINTER)
@call("nvmlDeviceGetDecoderUtilization", DEVICE, POINTER, POINTER)
def video_utilization(session: Session, device: Target, percent: int, period: int) -> None:
    require(not device.state.mig_enabled, Code.NOT_SUPPORTED)
    put(percent, 0)
    put(period, SAMPLING_MICROSECONDS)


@call("nvmlDeviceGetTemperature", GPU, UINT, POINTER)
def temperature(session: Session, gpu: Target, sensor: int, out: int) -> None:
    require(sensor == pynvml.NVML_TEMPERATURE_GPU, Code.INVALID_ARGUMENT)
    put(out, gpu.state.readings.temperature)


@call("nvmlDeviceGetTemperatureV", GPU, POINTER)
def versioned_temperature(session: Session, gpu: Target, out: int) -> None:
    require_version(out, pynvml.nvmlTemperature_v1)
    sensor = pynvml.c_nvmlTemperature_v1_t.from_address(out).sensorType
    require(sensor == pynvml.NVML_TEMPERATURE_GPU, Code.INVALID_ARGUMENT)
    fill(pynvml.c_nvmlTemperature_v1_t, out, temperature=gpu.state.readings.temperature)


number("nvmlDeviceGetPersistenceMode", GPU, lambda gpu: gpu.board.persistence)
number("nvmlDeviceGetPowerUsage", GPU, lambda gpu: gpu.state.readings.power_milliwatts)


number("nvmlDeviceGetPowerManagementDefaultLimit", GPU, lambda gpu: gpu.model.watts * 1000)


@call("nvmlDeviceGetPowerManagementLimit", GPU, POINTER)
def power_limit(session: Session, gpu: Target, out: int) -> None:
    put(out, session.store.setting(gpu.board.uuid, "power-limit") or gpu.model.watts * 1000)


@call("nvmlDeviceSetPowerManagementLimit", GPU, UINT)
def set_power_limit(session: Session, gpu: Target, milliwatts: int) -> None:
    require(0 < milliwatts <= gpu.model.watts * 1000, Code.INVALID_ARGUMENT)
    session.store.record_setting(gpu.board.uuid, "power-limit", milliwatts)


@call("nvmlDeviceGetTotalEnergyConsumption", GPU, POINTER)
def energy(session: Session, gpu: Target, out: int) -> None:
    put(out, gpu.state.readings.energy_at(time.time()), ctypes.c_ulonglong)


@call("nvmlDeviceGetClockInfo", GPU, UINT, POINTER)
def clock(session: Session, gpu: Target, kind: int, out: int) -> None:
    require(kind < pynvml.NVML_CLOCK_COUNT, Code.INVALID_ARGUMENT)
    top, memory = gpu.model.megahertz
    core, video = (top, VIDEO_MEGAHERTZ) if gpu.state.readings.utilization else (IDLE_MEGAHERTZ, IDLE_VIDEO_MEGAHERTZ)
    put(out, (core, core, memory, video)[kind])


@call("nvmlDeviceGetTotalEccErrors", GPU, UINT, UINT, POINTER)
def ecc_errors(session: Session, gpu: Target, uncorrected: int, lifetime: int, out: int) -> None:
    require(uncorrected < 2 and lifetime < 2, Code.INVALID_ARGUMENT)
    require(gpu.model.ecc, Code.NOT_SUPPORTED)
    counts = gpu.state.memory
    volatile = (counts.corrected_errors, counts.uncorrected_errors)
    aggregate = (counts.lifetime_corrected_errors, counts.lifetime_uncorrected_errors)
    put(out, (aggregate if lifetime else volatile)[uncorrected], ctypes.c_ulonglong)


def _remapping(gpu: Target, position: int) -> int | None:
    """Rows remapped for correctable and for uncorrectable errors, then whether one is pending or has failed."""
    rows = gpu.state.memory
    remaps = gpu.model.remaps_without_ecc or (gpu.model.ecc and gpu.model.architecture >= AMPERE)
    supported = remaps and (gpu.node.remap_fields_under_mig or not gpu.state.instances)
    return (0, rows.remapped_rows, rows.remap_pending, rows.remap_failed)[position] if supported else None


@call("nvmlDeviceGetRemappedRows", GPU, POINTER, POINTER, POINTER, POINTER)
def remapped_rows(session: Session, gpu: Target, *outs: int) -> None:
    require(not gpu.state.instances, Code.NOT_SUPPORTED)
    for position, out in enumerate(outs):
        put(out, found(_remapping(gpu, position), Code.NOT_SUPPORTED))


def _retirement_pending(gpu: Target) -> int | None:
    """Boards before Ampere retire pages where later ones remap rows."""
    return gpu.state.memory.remap_pending if gpu.model.ecc and gpu.model.architecture < AMPERE else None


number("nvmlDeviceGetRetiredPagesPendingStatus", GPU, _retirement_pending)

FIELDS: dict[int, Callable[[Target], int | None]] = {
    **{pynvml.NVML_FI_DEV_REMAPPED_COR + n: functools.partial(_remapping, position=n) for n in range(4)},
    pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION: lambda gpu: gpu.state.recovery_action,
    pynvml.NVML_FI_DEV_MEMORY_TEMP: lambda gpu: gpu.state.readings.temperature if gpu.model.sxm else None,
}


@call("nvmlDeviceGetFieldValues", GPU, INT, POINTER)
def field_values(session: Session, gpu: Target, count: int, array: int) -> None:
    require(count > 0, Code.INVALID_ARGUMENT)
    for field in (pynvml.c_nvmlFieldValue_t * count).from_address(array):
        field_id = field.fieldId
        value = FIELDS[field_id](gpu) if field_id in FIELDS else None
        field.nvmlReturn = Code.NOT_SUPPORTED if value is None else Code.SUCCESS
        field.timestamp = time.time_ns() // 1000
        narrow = field_id == pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION
        field.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT if narrow else pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
        field.value.ullVal = value or 0
