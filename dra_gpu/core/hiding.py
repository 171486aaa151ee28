"""Which devices the scheduler must not give out although its own account says that it could."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dra_gpu.core.holdings import Grant, Holding
from dra_gpu.core.menu import Device, Menu, by_name
from dra_gpu.core.portions import Portion
from dra_gpu.core.view import NodeView

HELD, MIG_MODE = "held", "mig-mode"


@dataclass(frozen=True)
class Reason:
    kind: str  # a fault's kind, HELD or MIG_MODE
    value: str = ""
    failed: bool = False


def hidden_devices(view: NodeView, menus: Sequence[Menu]) -> dict[str, list[Reason]]:
    """By device name: one reason of each kind, failures first."""
    published = by_name(menus)
    unseen = [
        grant.portion
        for holding in view.holdings
        for grant in holding.grants
        if not grant.admin and not _scheduler_knows(holding, grant, published)
    ]
    # MPS shuts out all but its clients, so after `enforce` has changed the old shares must end before new ones start.
    under_old_rule = {
        grant.portion.gpu_uuid
        for holding in view.holdings
        for grant in holding.grants
        if grant.portion.share and not grant.admin
        if bool(grant.sharing.mps) != view.policy(grant.portion.gpu_uuid).enforce_mps
    }
    hidden = {}
    for menu in menus:
        held = [portion for portion in unseen if portion.gpu_uuid == menu.gpu.uuid]
        faults = [fault for fault in view.faults if fault.gpu_uuid == menu.gpu.uuid]
        faults.sort(key=lambda fault: (not fault.failed, fault.kind, fault.xid or 0))
        refused_mode, shares_clash = view.refused_modes.get(menu.gpu.uuid), menu.gpu.uuid in under_old_rule
        for device in menu.devices if held or faults or shares_clash or refused_mode is not None else ():
            reasons: dict[str, Reason] = {}
            for fault in faults:
                if device.portion.is_hit_by(fault):
                    value = str(fault.xid) if fault.kind == "xid" and fault.xid is not None else ""
                    reasons.setdefault(fault.kind, Reason(fault.kind, value, fault.failed))
            has_room = device.portion.fits(held) and _within_limits(menu, device, held)
            if not has_room or (shares_clash and device.portion.share):
                reasons.setdefault(HELD, Reason(HELD))
            if device.on_demand and (device.portion.partition is not None) == refused_mode:
                reasons[MIG_MODE] = Reason(MIG_MODE)
            if reasons:
                hidden[device.name] = list(reasons.values())
    return hidden


def _scheduler_knows(holding: Holding, grant: Grant, published: Mapping[str, Device]) -> bool:
    """It looks allocated devices up by name in the current slices, and forgets them when the claim goes."""
    device = published.get(grant.device)
    if holding.api != "dra" or holding.state == "releasing" or device is None:
        return False
    portion = grant.portion
    if portion.share and portion.share.scheme == "memory":
        portion = replace(portion, share=replace(portion.share, amount=0))
    return portion == device.portion


def _within_limits(menu: Menu, device: Device, held: Sequence[Portion]) -> bool:
    """Partitions that do not overlap can still compete, as two `+me` do for the one optical-flow engine."""
    mig = menu.gpu.mig
    if mig is None or device.profile is None or not device.on_demand:
        return True
    partitions = {(p.partition.profile_id, p.partition.placement) for p in held if p.partition}
    ours = [profile_id for profile_id, placement in partitions if not mig.instance_at(profile_id, placement)]
    return all(limit.allows([device.profile.id, *ours]) for limit in menu.room.limits)
