"""Reads the GPUs once, for a command, and judges them together with what the daemon has stored."""

import time
from dataclasses import replace
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.bus import BusGpu
from dra_gpu.core.gpu.health import HealthRules, after_confirmed_reset
from dra_gpu.core.kube.driver_upgrade import Upgrade
from dra_gpu.node.files import HostError, read_bytes, status_of
from dra_gpu.node.gpu import host
from dra_gpu.node.gpu.child import Child
from dra_gpu.node.gpu.discovery import Discovery, run_discovery
from dra_gpu.node.gpu.saved import HEALTH_FILE, INVENTORY_FILE, UPGRADE_FILE, StateFiles, StoredHealth, StoredValue
from dra_gpu.node.gpu.state import GpuState
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Limits


def stored_state(machine: Machine, state_dir: Path, rules: HealthRules, bus: tuple[BusGpu, ...] = ()) -> GpuState:
    """What the daemon has stored since this boot. NVML reports an XID only to processes that were watching."""
    known, files = GpuState(), StateFiles(state_dir)
    stored = files.gpu_health.load()
    # The command may lack the daemon's configuration, so a stored XID counts unless these rules name it.
    xids = {xid.number for health in (stored.gpus.values() if stored else ()) for xid in health.xids}
    known.rules = replace(rules, fatal_xids=rules.fatal_xids | (xids - rules.ignored_xids), recovery_seconds=0)
    if stored and stored.boot_id == host.boot_id(machine):
        known.boot_id = stored.boot_id
        if inventory := files.inventory.load():
            known.restore(inventory)
        known.merge_health(stored.gpus, time.monotonic())
    known.set_bus(bus, time.monotonic())
    return known


def unread_health(state_dir: Path) -> str | None:
    """Why `stored_state` may lack faults that the daemon has stored."""
    path = state_dir / HEALTH_FILE
    try:
        if read_bytes(path) is None or StateFiles(state_dir).gpu_health.load() is not None:
            return None
        why = f"{path} is damaged, or comes from a later release."
    except HostError as error:
        why = str(error)
    return f"earlier XIDs are unknown: {why}"


def has_no_records(state_dir: Path) -> bool:
    """Then no daemon has watched these GPUs from this folder. It stores its inventory as it starts."""
    try:
        return not any(status_of(state_dir / name) for name in (INVENTORY_FILE, HEALTH_FILE))
    except HostError:
        return False


def why_closed(state_dir: Path) -> str | None:
    """Why a command must not open NVML, going by the labels that the daemon has seen."""
    upgrade = StoredValue(state_dir / UPGRADE_FILE, Upgrade).load()
    if upgrade and upgrade.seconds_left(time.time()):
        return "the GPU Operator is replacing the NVIDIA driver, and opening NVML could keep it from that. Try later."
    return None


def examine(machine: Machine, known: GpuState, limits: Limits) -> None:
    """Adds one discovery to what is known, without writing or logging anything."""
    child = Child(machine.nvml_command, limits, lambda child, notification: None)
    try:
        found = run_discovery(machine, child, limits, hurry=True)
    except HostError as error:
        found = Discovery(time.monotonic(), known.boot_id or "", nvidia_present=True, problem=str(error))
    finally:
        child.kill()
        child.wait(limits.poll)
    known.apply_discovery(found, driver_changed=False)


def confirm_reset(known: GpuState, state_dir: Path, uuid: str) -> bool:
    """Ends the faults that an examined GPU no longer shows, or none. Returns whether any was stored.

    The daemon takes the change from the file as it would another instance's.
    """
    reports = known.discovery.reports if known.discovery else ()
    sample = next((report.sample for report in reports if report.uuid == uuid), None)
    files = StateFiles(state_dir)
    with files.changing_health():
        stored, now = files.gpu_health.load(), time.monotonic()
        gpus = stored.gpus if stored and stored.boot_id == known.boot_id else {}
        health = gpus.get(uuid) or known.health(uuid)
        cured = after_confirmed_reset(uuid, health, sample, known.rules, now) if sample else known.health(uuid)
        if cured.faults:
            cause = "A memory repair is still pending." if cured.remap_pending else cured.faults[-1].message
            raise TemporaryError(f"{uuid} stays out of service, because it does not look reset. {cause}")
        if uuid not in gpus or not (health.faults or health.remap_pending):
            return False
        if files.gpu_health.save(StoredHealth(known.boot_id or "", {**gpus, uuid: cured})):
            return True
    raise TemporaryError(f"cannot write health.json in {state_dir}. Run this as root, on a disk with free space.")
