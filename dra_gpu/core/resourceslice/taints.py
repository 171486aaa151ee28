"""Taints for the devices that the scheduler believes to be free, but must not allocate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dra_gpu.core.kinds import handler_for
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.resourceslice.allocatable import AllocatableDevices, Device, by_name
from dra_gpu.core.resourceslice.shares import shares_without_room
from dra_gpu.core.view import NodeView

HELD, MIG_MODE = "held", "mig-mode"


@dataclass(frozen=True)
class Taint:
    kind: str  # the kind of a fault, withdrawal or obstacle, HELD or MIG_MODE
    value: str = ""
    failed: bool = False  # only then may it evict


def device_taints(view: NodeView, parents: Sequence[AllocatableDevices]) -> dict[str, tuple[Taint, ...]]:
    """By device name: one taint of each kind, failures first."""
    published = by_name(parents)
    grants: dict[str, list[tuple[LedgerEntry, GrantedDevice]]] = defaultdict(list)
    for entry in view.entries:
        for grant in entry.distinct_grants:
            if not grant.admin:
                grants[grant.ref.gpu_uuid].append((entry, grant))
    tainted = {}
    for parent in parents:
        uuid = parent.gpu.uuid
        held = [grant.ref for entry, grant in grants[uuid] if not _scheduler_knows(entry, grant, published)]
        # Without counters, the scheduler does not know that a GPU's VFIO device and its others exclude each other.
        has_twins = parent.policy.vfio and not parent.counters
        is_vfio_held = {grant.ref.vfio for _, grant in grants[uuid] if has_twins}
        no_room = shares_without_room(view, parent, [grant for _, grant in grants[uuid]])
        faults = [fault for fault in view.faults if fault.gpu_uuid == uuid]
        faults.sort(key=lambda fault: (not fault.failed, fault.kind, fault.xid or 0))
        refused_mode = view.refused_modes.get(uuid)
        no_mps = view.lacks_mps(uuid) if parent.policy.enforce_mps else None
        unshared: dict[str, Taint] = {each.kind: Taint(each.kind) for each in (no_mps, view.lacks_limits(uuid)) if each}
        withdrawn = {each.kind: Taint(each.kind) for each in view.withdrawals_of(uuid)}
        if not (held or is_vfio_held or faults or withdrawn or no_room or unshared or refused_mode is not None):
            continue
        for device in parent.devices:
            taints: dict[str, Taint] = {}
            for fault in faults:
                if device.ref.is_hit_by(fault):
                    value = str(fault.xid) if fault.kind == "xid" and fault.xid is not None else ""
                    taints.setdefault(fault.kind, Taint(fault.kind, value, fault.failed))
            taints |= withdrawn
            if device.ref.share:
                taints |= unshared
            is_free = device.ref.fits(held) and _within_limits(parent, device, held)
            if not is_free or device.name in no_room or is_vfio_held - {device.ref.vfio}:
                taints.setdefault(HELD, Taint(HELD))
            if device.on_demand and handler_for(device.ref).needs_mig_mode == refused_mode:
                taints[MIG_MODE] = Taint(MIG_MODE)
            if taints:
                tainted[device.name] = tuple(taints.values())
    return tainted


def _scheduler_knows(entry: LedgerEntry, grant: GrantedDevice, published: Mapping[str, Device]) -> bool:
    """The scheduler looks allocated devices up by name in the current slices, and frees them with their claim."""
    device = published.get(grant.device)
    if entry.api != "dra" or entry.state == "releasing" or device is None:
        return False
    return handler_for(grant.ref).published_ref() == device.ref


def _within_limits(parent: AllocatableDevices, device: Device, held: Sequence[DeviceRef]) -> bool:
    """Partitions that do not overlap can still compete, as two `+me` do for the one optical-flow engine."""
    mig = parent.gpu.mig
    if mig is None or device.profile is None or not device.on_demand:
        return True
    partitions = {(ref.partition.profile_id, ref.partition.placement) for ref in held if ref.partition}
    ours = [profile_id for profile_id, placement in partitions if not mig.instance_at(profile_id, placement)]
    return all(limit.allows([device.profile.id, *ours]) for limit in parent.free.limits)
