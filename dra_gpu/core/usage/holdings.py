"""The ledger as parts of GPUs: what each claim or legacy pod holds, as a fraction of one GPU."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dra_gpu.core.gpu.inventory import Gpu, GpuInstance, Inventory
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition
from dra_gpu.core.ledger.entries import GrantGroup, LedgerEntry

USUAL_MEMORY_SLICES = 8


@dataclass(frozen=True)
class Holding:
    """All that one claim or legacy pod has of one GPU or partition."""

    entry: LedgerEntry  # of a legacy pod's several, the oldest
    ref: DeviceRef  # one of its shares stands for all
    namespace: str  # empty until a legacy pod has been identified
    pods: tuple[Pod, ...]  # those that have not finished
    fraction: float  # of the whole GPU
    instance: GpuInstance | None = None

    @property
    def key(self) -> str:
        place = self.ref.partition
        within = f"/{place.placement.start}/{place.compute_instance}" if place else ""
        return f"{self.entry.id}/{self.ref.gpu_uuid}{within}"


def holdings_of(entries: Iterable[LedgerEntry], inventory: Inventory, pods: Mapping[str, Pod]) -> tuple[Holding, ...]:
    """The fractions of one GPU add up to at most 1. Reservations and admin access hold nothing."""
    gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
    by_claim: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods.values():
        for claim in pod.claims:
            by_claim[pod.namespace, claim].append(pod)

    # The containers of a legacy pod have an entry each, and may have the same device.
    grouped: dict[object, tuple[LedgerEntry, list[GrantGroup]]] = {}
    for entry in sorted(entries, key=lambda entry: entry.created):
        owner = entry.pods if entry.api == "legacy" and entry.pods else entry.id
        for group in entry.groups:
            if entry.state != "reserved" and not group.first.admin:
                ref = group.first.ref
                grouped.setdefault((owner, ref.gpu_uuid, ref.partition), (entry, []))[1].append(group)

    by_gpu: dict[str, list[Holding]] = defaultdict(list)
    for entry, groups in grouped.values():
        ref = groups[0].first.ref
        gpu, place = gpus.get(ref.gpu_uuid), ref.partition
        legacy = [pods[uid] for uid in entry.pods if uid in pods]
        users = by_claim[entry.namespace, entry.name] if entry.api == "dra" else legacy
        namespace = entry.namespace or next((pod.namespace for pod in users), "")
        instance = gpu.mig.instance_at(place.profile_id, place.placement) if gpu and gpu.mig and place else None
        fraction = _of_device(groups) * (_of_gpu(place, gpu) if place else 1)
        running = tuple(pod for pod in users if not pod.finished)
        by_gpu[ref.gpu_uuid].append(Holding(entry, ref, namespace, running, fraction, instance))
    return tuple(holding for together in by_gpu.values() for holding in _within_one_gpu(together))


def _of_device(groups: Sequence[GrantGroup]) -> float:
    share = groups[0].first.ref.share
    if share is None:
        return 1
    if slots := frozenset().union(*(group.slots for group in groups)):
        return len(slots) / share.total
    return sum(each.amount / each.total for group in groups if (each := group.first.ref.share))


def _of_gpu(partition: Partition, gpu: Gpu | None) -> float:
    """By compute slices, so that the seven smallest partitions of an H100 make one GPU."""
    if gpu is None or gpu.mig is None or (profile := gpu.mig.profile(partition.profile_id)) is None:
        return partition.placement.size / USUAL_MEMORY_SLICES  # the GPU is lost, and only the ledger is left
    found = partition.find_on(gpu)
    slices = found[1].compute_slices if found else profile.compute_slices
    return slices / max(each.compute_slices for each in gpu.mig.profiles)


def _within_one_gpu(holdings: Sequence[Holding]) -> list[Holding]:
    """Shares without a size split what the others leave. Replicas can exceed a GPU after their number has changed."""
    total, unsized = sum(each.fraction for each in holdings), sum(not each.fraction for each in holdings)
    return [
        replace(each, fraction=each.fraction / max(1, total) if each.fraction else max(0, 1 - total) / unsized)
        for each in holdings
    ]
