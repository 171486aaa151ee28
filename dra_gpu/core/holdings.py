"""Who holds what: the values in the ledger."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from dra_gpu.core.portions import Partition, Portion
from dra_gpu.core.sharing import Sharing

Api = Literal["dra", "legacy"]

# reserved: recorded, with the hardware untouched and no CDI spec.
# active: containers may use it; its partitions, settings and spec are kept in place.
# releasing: its spec is withdrawn; it is held until its processes are gone and its changes undone.
State = Literal["reserved", "active", "releasing"]


@dataclass(frozen=True)
class Grant:
    device: str  # its name in a slice, or its ID in the device plugin's list
    portion: Portion
    request: str = ""  # the claim's request, with any subrequest, or the extended resource's name
    admin: bool = False
    on_demand: bool = False  # we may create the partition, or switch MIG mode, to serve it
    share_id: str | None = None
    sharing: Sharing = field(default_factory=Sharing)


@dataclass(frozen=True)
class Change:
    """Something we did to a GPU and must undo. It is recorded before it is done."""

    gpu_uuid: str
    kind: Literal["mig-mode", "partition", "compute-mode", "time-slice"]
    before: str = ""  # the setting to put back; for mig-mode, on or off
    partition: Partition | None = None


@dataclass(frozen=True)
class Holding:
    """One claim, or one answer to the device plugin's Allocate."""

    id: str  # the claim's UID, or a name made up for the answer
    api: Api
    state: State
    grants: tuple[Grant, ...]
    namespace: str = ""
    name: str = ""  # of the claim, or of a legacy holder's pod
    pods: tuple[str, ...] = ()  # UIDs of the pods known to use it
    created: float = 0.0  # Unix time
    changes: tuple[Change, ...] = ()
    boot_id: str = ""  # changes do not outlive the boot they were made in
    # cdi: our spec. plain: mounts in the answer itself. foreign: another driver's spec or runtime.
    injection: Literal["cdi", "plain", "foreign"] = "cdi"

    @cached_property
    def portions(self) -> tuple[Portion, ...]:
        """What others cannot have. Admin access only looks on."""
        return tuple(grant.portion for grant in self.grants if not grant.admin)

    @cached_property
    def gpu_uuids(self) -> frozenset[str]:
        return frozenset(grant.portion.gpu_uuid for grant in self.grants)


def rivals(wanted: Holding, holdings: Iterable[Holding]) -> tuple[Holding, ...]:
    """The holdings that stand in the way of `wanted`. Containers of one legacy pod may reuse a device."""
    others = [
        other
        for other in holdings
        if other.id != wanted.id and not wanted.gpu_uuids.isdisjoint(other.gpu_uuids)
        if not (wanted.api == other.api == "legacy" and set(wanted.pods) & set(other.pods))
    ]
    held = [portion for other in others for portion in other.portions]
    refused = [
        portion
        for position, portion in enumerate(wanted.portions)
        if not portion.fits([*held, *wanted.portions[:position]])
    ]
    return tuple(
        other
        for other in others
        if any(p.overlaps(q) for p in refused for q in other.portions)
        or any(_daemons_clash(ours, theirs) for ours in wanted.grants for theirs in other.grants)
    )


def _daemons_clash(ours: Grant, theirs: Grant) -> bool:
    """MPS shuts out every process but its own clients, which matters when a rule changes under shares in use."""
    daemons = [grant.sharing.mps and grant.sharing.mps.daemon for grant in (ours, theirs)]
    return daemons[0] != daemons[1] and not (ours.admin or theirs.admin) and ours.portion.overlaps(theirs.portion)
