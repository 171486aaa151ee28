"""How much of a GPU is left for new shares, beside those of an earlier `shares` or `enforce`."""

from collections.abc import Iterable, Sequence

from dra_gpu.core.claims.mps_shares import beside
from dra_gpu.core.gpu.sharing import Sharing
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.ledger.device_ref import DeviceRef, memory_fraction
from dra_gpu.core.ledger.entries import GrantedDevice, same_daemon
from dra_gpu.core.resourceslice.allocatable import LEAST_MEMORY, AllocatableDevices
from dra_gpu.core.view import NodeView


def share_sharing(view: NodeView, parent: AllocatableDevices) -> Sharing | None:
    """What a new share of this GPU would run under. None: it has no shares."""
    ref = next((device.ref for device in parent.devices if device.ref.share), None)
    if ref is None:
        return None
    sharing = handler_for(ref).enforced_sharing(parent.gpu, parent.policy, view.inventory.driver_version)
    return sharing and beside(sharing, view.entries)


def memory_left(view: NodeView, parents: Sequence[AllocatableDevices]) -> dict[str, int]:
    """By device name: the bytes of a GPU that is now shared by memory, without what its other shares still hold."""
    by_memory = [parent for parent in parents if parent.policy.shares == "memory"]
    grants = [grant for entry in view.entries for grant in entry.distinct_grants] if by_memory else []
    return {
        device.name: left
        for parent in by_memory
        for device in parent.devices
        if (share := device.ref.share)
        and LEAST_MEMORY <= (left := _bytes_left(device.name, device.ref, grants)) < share.total
    }


def _bytes_left(name: str, by_memory: DeviceRef, held: Iterable[GrantedDevice]) -> int:
    """The scheduler itself subtracts the shares that it allocated under this name."""
    assert by_memory.share
    others = (grant.ref for grant in held if grant.device != name and not grant.admin)
    taken = memory_fraction(ref.share for ref in others if ref.share and ref.overlaps(by_memory))
    return by_memory.share.total * (1 - taken) // MIB * MIB


def shares_without_room(view: NodeView, parent: AllocatableDevices, grants: Sequence[GrantedDevice]) -> set[str]:
    """After `shares` or `enforce` has changed, the shares that must wait so that the rest can all be held at once."""
    held = [grant.ref.share for grant in grants if grant.ref.share]
    if not held or (sharing := share_sharing(view, parent)) is None:
        return set()
    shares = {device.name: device.ref.share for device in parent.devices if device.ref.share}
    if not all(same_daemon(sharing, grant.sharing) for grant in grants if grant.ref.share):
        return set(shares)
    first = next(iter(shares.values()))
    if first.scheme == "memory":
        left = _bytes_left(next(iter(shares)), DeviceRef(parent.gpu.uuid, share=first), grants)
        return set(shares) if left < LEAST_MEMORY else set()
    # The last ones wait, so that the choice stays the same while claims take the others and give them back.
    room, taken = max(0, (1 - memory_fraction(held)) * first.total // 1), set(held)
    return set([name for name, share in shares.items() if share not in taken][room:])
