"""What an XID, or a reset, does to a GPU."""

from dataclasses import replace

from dra_gpu.sim.models import Model
from dra_gpu.sim.state import NO_INSTANCE, Code, Event, GpuState, Readings

SINGLE_BIT_EVENT, DOUBLE_BIT_EVENT, XID_EVENT, UNAVAILABLE_EVENT, RECOVERY_EVENT = 1, 2, 8, 0x4000, 0x8000
RESET_GPU, REBOOT_NODE, DRAIN_AND_RESET = 1, 2, 4
RECOVERY_ACTIONS = {
    **dict.fromkeys((46, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158), RESET_GPU),
    48: DRAIN_AND_RESET,
    79: REBOOT_NODE,
    151: REBOOT_NODE,
}
UNCORRECTED_XIDS = (48, 94, 95)
# A client that falls this far behind loses events, as it would with the kernel's bounded queue.
KEPT_EVENTS = 128


def with_event(
    state: GpuState, kind: int, data: int, gpu_instance: int = NO_INSTANCE, compute_instance: int = NO_INSTANCE
) -> GpuState:
    event = Event(state.serial + 1, kind, data, gpu_instance, compute_instance)
    return replace(state, serial=event.serial, events=(*state.events, event)[-KEPT_EVENTS:])


def with_recovery_action(state: GpuState, action: int) -> GpuState:
    if action == state.recovery_action:
        return state
    return with_event(replace(state, recovery_action=action), RECOVERY_EVENT, action)


def with_ecc_errors(state: GpuState, corrected: int, uncorrected: int) -> GpuState:
    memory = replace(
        state.memory,
        corrected_errors=state.memory.corrected_errors + corrected,
        uncorrected_errors=state.memory.uncorrected_errors + uncorrected,
        lifetime_corrected_errors=state.memory.lifetime_corrected_errors + corrected,
        lifetime_uncorrected_errors=state.memory.lifetime_uncorrected_errors + uncorrected,
    )
    return replace(state, memory=memory)


def lost(state: GpuState, code: int = Code.UNKNOWN) -> GpuState:
    return replace(state, lost=True, lost_code=code, processes=())


def after_xid(state: GpuState, xid: int, gpu_instance: int, compute_instance: int) -> GpuState:
    state = with_event(state, XID_EVENT, xid, gpu_instance, compute_instance)
    if xid in UNCORRECTED_XIDS:
        state = with_ecc_errors(state, 0, 1)
    match xid:
        case 48:
            state = with_event(state, DOUBLE_BIT_EVENT, 0, gpu_instance, compute_instance)
        case 63:
            memory = replace(state.memory, remapped_rows=state.memory.remapped_rows + 1, remap_pending=True)
            state = replace(state, memory=memory)
        case 64:
            state = replace(state, memory=replace(state.memory, remap_failed=True))
        case 79:
            state = lost(state)
        case 92:
            state = with_event(with_ecc_errors(state, 1, 0), SINGLE_BIT_EVENT, 0, gpu_instance, compute_instance)
    return with_recovery_action(state, RECOVERY_ACTIONS.get(xid, state.recovery_action))


def idle_readings(model: Model, now: float) -> Readings:
    return Readings(power_milliwatts=model.watts * 100, energy_time=now)


def after_start(state: GpuState, now: float) -> GpuState:
    """The volatile counters begin again. The recovery action and a pending remap are kept on the board, and stay."""
    memory = replace(state.memory, corrected_errors=0, uncorrected_errors=0)
    readings = replace(state.readings, energy_millijoules=0, energy_time=now)
    return replace(state, started=True, start_time=now, memory=memory, readings=readings, limits=())


def after_reset(model: Model, state: GpuState, now: float) -> GpuState:
    """Only the pending MIG mode and the lifetime counters outlast it."""
    return GpuState(
        epoch=state.epoch + 1,
        serial=state.serial,
        mig_enabled=state.mig_pending,
        mig_pending=state.mig_pending,
        memory=replace(state.memory, corrected_errors=0, uncorrected_errors=0, remap_pending=False, remap_failed=False),
        readings=idle_readings(model, now),
    )
