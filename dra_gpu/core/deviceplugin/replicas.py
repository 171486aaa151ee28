"""The IDs under which the shim lists one GPU or partition: its UUID, or one for each replica."""

from collections.abc import Mapping
from dataclasses import dataclass

from dra_gpu.core.deviceplugin.plan import PlannedDevice
from dra_gpu.core.gpu.sharing import Mps, Sharing
from dra_gpu.core.kinds.share import equal_mps_limits
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.entries import GrantGroup

Parent = tuple[str, Partition | None]  # the GPU or partition that a device is, or is a replica of


@dataclass(frozen=True, slots=True)
class LegacyDevice:
    id: str
    ref: DeviceRef
    numa_node: int | None
    healthy: bool
    sharing: Sharing
    retired: bool = False  # no longer in the configuration, and listed only for the pod that holds it
    claimed: bool = False  # unhealthy only because a claim holds it
    lacks_mps: bool = False  # unhealthy only until MPS works
    withdrawn: bool = False  # off offer on purpose, and healthy only while a pod uses it

    @property
    def parent(self) -> Parent:
        return self.ref.gpu_uuid, self.ref.partition


class Replicas:
    """Built once, because lists of the same objects compare at once, however long they are."""

    def __init__(self, whole: LegacyDevice, total: int | None) -> None:
        self.devices: Mapping[str, LegacyDevice] = {whole.id: whole}  # all healthy, by ID
        if total:
            uuid, partition = whole.parent
            refs = (DeviceRef(uuid, partition, Share("replicas", total, slot)) for slot in range(total))
            ids = (f"{whole.id}::{slot}" for slot in range(total))
            self.devices = {
                each: LegacyDevice(each, ref, whole.numa_node, True, whole.sharing)
                for each, ref in zip(ids, refs, strict=True)
            }
        self.first = next(iter(self.devices.values()))
        self._unhealthy: dict[tuple[bool, ...], Mapping[str, LegacyDevice]] = {}

    def unhealthy(
        self, claimed: bool = False, lacks_mps: bool = False, withdrawn: bool = False
    ) -> Mapping[str, LegacyDevice]:
        if (why := (claimed, lacks_mps, withdrawn)) not in self._unhealthy:
            self._unhealthy[why] = {
                each.id: LegacyDevice(each.id, each.ref, each.numa_node, False, each.sharing, False, *why)
                for each in self.devices.values()
            }
        return self._unhealthy[why]

    def include(self, group: GrantGroup) -> bool:
        """Whether these IDs would be granted just like that now."""
        grant, device = group.first, self.devices.get(group.first.device)
        is_same = device is not None and (device.ref, device.sharing) == (grant.ref, grant.sharing)
        return is_same and group.ids <= self.devices.keys()


def replicas_of(planned: PlannedDevice) -> Replicas:
    total, mps = planned.replicas, None
    if total and planned.replication and planned.replication.mps:
        mps = equal_mps_limits("replicas", planned.ref, planned.gpu, total)
        mps = mps if total > 1 else Mps(mps.daemon)  # a lone client has nobody to leave room for
    sharing = Sharing(mps=mps, cgroup=planned.limited)
    return _replicas(LegacyDevice(planned.uuid, planned.ref, planned.gpu.numa_node, True, sharing), total)


_built: dict[DeviceRef, tuple[object, Replicas]] = {}


def _replicas(whole: LegacyDevice, total: int | None) -> Replicas:
    """Only the latest of each device is kept: 15,360 replicas take 6 MB, and a configuration may change often."""
    if total is None:
        _built.pop(whole.ref, None)
        return Replicas(whole, None)
    known = _built.get(whole.ref)
    if known is None or known[0] != (whole, total):
        known = _built[whole.ref] = ((whole, total), Replicas(whole, total))
    return known[1]
