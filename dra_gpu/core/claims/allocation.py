"""What a ResourceClaim's allocation asks of this node."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dra_gpu import DRIVER_NAME
from dra_gpu.core.cdi.metadata import POD_CLAIM_ANNOTATION
from dra_gpu.core.cdi.spec import cdi_device_id
from dra_gpu.core.claims.mps_reach import require_one_daemon_per_request
from dra_gpu.core.claims.mps_shares import beside
from dra_gpu.core.claims.opaque_config import ConfigTarget, sharing_for
from dra_gpu.core.errors import DeviceUnavailable, TemporaryError
from dra_gpu.core.gpu.share_sizes import require_usable_limits
from dra_gpu.core.gpu.sharing import Sharing
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.kube.objects import Json
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry, State
from dra_gpu.core.ledger.marks import GPU_NUMBER, VFIO_PREFIX, with_marks_by_name
from dra_gpu.core.resourceslice.allocatable import Device, why_no_vfio
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features, NodeView


@dataclass(frozen=True)
class ClaimRef:
    namespace: str
    name: str
    uid: str


@dataclass(frozen=True)
class PreparedDevice:
    request: str
    name: str
    cdi_id: str
    share_id: str | None


@dataclass(frozen=True)
class Allocation:
    claim: ClaimRef
    results: tuple[Json, ...]  # those for our devices on this node
    configs: tuple[Json, ...]
    pods: tuple[str, ...]
    owner: str | None  # the pod that the claim was generated for; such a claim is never allocated twice
    pod_claim: str = ""  # that pod's name for it

    def is_recorded_by(self, entry: LedgerEntry) -> bool:
        wanted = [(r["request"], r["device"], r.get("shareID")) for r in self.results]
        return wanted == [(grant.request, grant.device, grant.share_id) for grant in entry.grants]


def allocation_of(claim: Json, node_name: str) -> Allocation | None:
    """None: the claim is not allocated."""
    metadata, status = claim["metadata"], claim.get("status") or {}
    if not status.get("allocation"):
        return None
    devices = status["allocation"].get("devices", {})
    return Allocation(
        ClaimRef(metadata["namespace"], metadata["name"], metadata["uid"]),
        results=tuple(r for r in devices.get("results", ()) if (r["driver"], r["pool"]) == (DRIVER_NAME, node_name)),
        configs=tuple(devices.get("config", ())),
        pods=tuple(sorted(user["uid"] for user in status.get("reservedFor", ()) if user["resource"] == "pods")),
        owner=next((o["uid"] for o in metadata.get("ownerReferences", ()) if o["kind"] == "Pod"), None),
        pod_claim=_label((metadata.get("annotations") or {}).get(POD_CLAIM_ANNOTATION, "")),
    )


def _label(text: str) -> str:
    """The claim's owner can write any annotation, and this one becomes part of a path."""
    return text if re.fullmatch(r"[a-z0-9-]{1,63}", text) else ""


def checked_allocation(wanted: ClaimRef, claim: Json | None, node_name: str) -> Allocation:
    name = f"{wanted.namespace}/{wanted.name}"
    if claim is None or claim["metadata"]["uid"] != wanted.uid:
        fate = "deleted" if claim is None else "deleted and created again"
        raise DeviceUnavailable(f"the claim {name} was {fate} after the pod was scheduled.")
    allocation = allocation_of(claim, node_name)
    if allocation is None or not allocation.results:
        raise TemporaryError(
            f"the claim {name} is not allocated any device of {DRIVER_NAME} on node {node_name}. "
            "Let the scheduler place the pod: remove its nodeName, or delete it and create it again."
        )
    return allocation


def entry_for(allocation: Allocation, view: NodeView, devices: Mapping[str, Device], now: float) -> LedgerEntry:
    """`devices` is the node's catalog."""
    for result in allocation.results:
        if result["device"] not in devices:
            raise DeviceUnavailable(f"this node has no device {result['device']!r}: {_why_not(result['device'], view)}")
    grants = _with_sharing(allocation, [_grant(r, devices[r["device"]]) for r in allocation.results], view)
    refs = [grant.ref for grant in grants if not grant.admin]
    if not all(ref.fits(refs[:position]) for position, ref in enumerate(refs)):
        raise DeviceUnavailable(
            "the claim was allocated devices that exclude each other. Check that the scheduler has the same feature "
            "gates as the API server."
        )
    require_usable_limits(grants, view.inventory.gpus)
    # A grant that changes nothing on its GPU is usable as soon as it is recorded.
    plain = not any(grant.on_demand or grant.sharing != Sharing() for grant in grants)
    claim = allocation.claim
    state: State = "active" if plain else "reserved"
    entry = LedgerEntry(claim.uid, "dra", state, grants, claim.namespace, claim.name, allocation.pods, now)
    return replace(entry, pod_claim=allocation.pod_claim)


def _why_not(device: str, view: NodeView) -> str:
    named = (gpu for gpu in view.inventory.gpus if device == f"{VFIO_PREFIX}{view.numbers[gpu.uuid]}" and gpu.pci)
    return next(
        filter(None, map(why_no_vfio, named)), "its GPUs or their settings changed after the claim was allocated."
    )


def with_vfio_config(entry: LedgerEntry, allocation: Allocation) -> LedgerEntry:
    """Gives back to an entry with a VFIO device what it has lost in a rebuild, or to release 0.1.0."""
    if all(grant.sharing.iommu for grant in entry.distinct_grants if grant.ref.vfio):
        return entry
    targets = [ConfigTarget(grant.request, grant.ref.type, grant.device) for grant in entry.grants if grant.ref.vfio]
    found = iter(sharing_for(entry.id, allocation.configs, targets))
    grants = tuple(replace(grant, sharing=next(found)) if grant.ref.vfio else grant for grant in entry.grants)
    return replace(entry, grants=grants, pod_claim=allocation.pod_claim)


def entry_in_use(allocation: Allocation, view: NodeView, features: Features, now: float) -> LedgerEntry:
    """For a running claim that has no entry. Its devices are held even if the policy no longer publishes them.

    No changes are recorded, because the settings from before the claim are unknown.
    """
    devices = {**catalog(replace(view, policies={}), features), **catalog(view, features)}
    uuids = {number: uuid for uuid, number in view.numbers.items()}
    grants = []
    for result in allocation.results:
        if device := devices.get(result["device"]):
            grants.append(_grant(result, device))
        elif (named := GPU_NUMBER.match(result["device"])) and int(named[1]) in uuids:
            whole = Device(result["device"], DeviceRef(uuids[int(named[1])]), on_demand=False)
            grants.append(_grant(result, whole))
    claim = allocation.claim
    found = LedgerEntry(claim.uid, "dra", "active", tuple(grants), claim.namespace, claim.name, allocation.pods, now)
    return with_marks_by_name(replace(found, pod_claim=allocation.pod_claim))


def _grant(result: Json, device: Device) -> GrantedDevice:
    ref, admin = handler_for(device.ref).granted_ref(result), bool(result.get("adminAccess"))
    return GrantedDevice(
        device.name, ref, result["request"], admin, device.on_demand and not admin, result.get("shareID")
    )


def _with_sharing(allocation: Allocation, grants: Sequence[GrantedDevice], view: NodeView) -> tuple[GrantedDevice, ...]:
    gpus = {gpu.uuid: gpu for gpu in view.inventory.gpus}
    targets = []
    for grant in grants:
        gpu = gpus[grant.ref.gpu_uuid]
        location = handler_for(grant.ref).locate(gpu)
        uuid = location.uuid if location else grant.device
        targets.append(ConfigTarget(grant.request, grant.ref.type, uuid, grant.admin, gpu.compute_capability))
    configured = []
    for grant, sharing in zip(grants, sharing_for(allocation.claim.uid, allocation.configs, targets), strict=True):
        gpu = gpus[grant.ref.gpu_uuid]
        enforced = handler_for(grant.ref).enforced_sharing(gpu, view.policy(gpu.uuid), view.inventory.driver_version)
        if enforced and sum(other.ref.gpu_uuid == gpu.uuid for other in grants) == 1:
            enforced = beside(enforced, view.entries)
        configured.append(replace(grant, sharing=enforced if enforced and not grant.admin else sharing))
    require_one_daemon_per_request([(grant.request, grant.sharing) for grant in configured])
    return tuple(configured)


def prepared_devices(entry: LedgerEntry) -> list[PreparedDevice]:
    """Kubelet matches a container's request by the parent's name, never by a subrequest's."""
    return [
        PreparedDevice(grant.request.partition("/")[0], grant.device, cdi_device_id(entry, grant), grant.share_id)
        for grant in entry.grants
    ]


def describe_holders(holders: Iterable[LedgerEntry], namespace: str | None) -> str:
    """Holders outside `namespace` appear by UID, which is enough for an administrator and tells a tenant nothing."""

    def describe(holder: LedgerEntry) -> str:
        kind, uid = ("claim", holder.id) if holder.api == "dra" else ("pod", next(iter(holder.pods), None))
        using = "" if holder.api == "dra" else f" through {holder.grants[0].request}"
        if holder.name and holder.namespace == namespace:
            return f"the {kind} {holder.name}{using}"
        return f"the {kind} with UID {uid}{using}" if uid else f"a pod that is starting{using}"

    descriptions = list(dict.fromkeys(map(describe, holders)))
    more = f" and {len(descriptions) - 4} more" if len(descriptions) > 4 else ""
    return ", ".join(descriptions[:4]) + more
