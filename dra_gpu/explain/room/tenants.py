"""Who holds each node's GPUs, through either API, in the groups that can only leave together."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dra_gpu import DRIVER_NAME
from dra_gpu.explain.device_index import Device, Holder
from dra_gpu.explain.findings import some
from dra_gpu.explain.snapshot import Json, Snapshot, key_of, name_of

WHOLE_GPU_SIZE = 16  # more than the counters of any partition


class Part(NamedTuple):
    """What legacy pods can have: a whole GPU, or the static partition that starts at this memory slice."""

    gpu: str
    start: int | None = None

    def overlaps(self, other: "Part") -> bool:
        return self.gpu == other.gpu and (self.start is None or other.start is None or self.start == other.start)


def part_of(device: Device) -> Part:
    """A partition's name ends in its profile's ID, its start and perhaps its compute instance."""
    numbers = [word for word in device.name.partition("-mig-")[2].split("-") if word.isdecimal()]
    return Part(device.gpu, int(numbers[1]) if numbers[1:] else None)


@dataclass(eq=False)
class Tenant:
    """One pod, or all the pods that share claims."""

    node: str
    pods: list[Json] = field(default_factory=list)
    claims: list[Json] = field(default_factory=list)
    devices: list[tuple[Device, Holder]] = field(default_factory=list)  # of its claims
    parts: list[tuple[Part, int]] = field(default_factory=list)  # of its limits, each with a number of device IDs
    is_known: bool = True  # False if some holder is no pod that we can see on the node

    def __str__(self) -> str:
        return self.name

    @functools.cached_property
    def name(self) -> str:
        if self.pods:
            return some(map(title, self.pods))
        return f"claim {title(self.claims[0])}" if self.claims else f"a holder of {self.node}/{some(self.gpus)}"

    @functools.cached_property
    def gpus(self) -> list[str]:
        ours = (device.gpu for device, _ in self.devices if device.pool[0] == DRIVER_NAME)
        return list(dict.fromkeys([*ours, *(part.gpu for part, _ in self.parts)]))

    @functools.cached_property
    def running(self) -> list[Json]:
        """The pods that would have to be evicted. The others are on their way out."""
        return [pod for pod in self.pods if "deletionTimestamp" not in pod["metadata"]]

    @functools.cached_property
    def priorities(self) -> list[int]:
        return [pod["spec"].get("priority", 0) for pod in self.running]

    @functools.cached_property
    def size(self) -> int:
        """Only for comparing: a larger tenant is harder to place."""
        sizes = (len(device.consumes) or WHOLE_GPU_SIZE for device, _ in self.devices)
        return sum(sizes) + WHOLE_GPU_SIZE * len(self.parts)


def title(found: Json) -> str:
    return "/".join(key_of(found)[1:])


def to_evict(tenants: Iterable[Tenant]) -> dict[str, Json]:
    """By UID."""
    return {pod["metadata"]["uid"]: pod for tenant in tenants for pod in tenant.running}


def find_tenants(snapshot: Snapshot, devices: Mapping[tuple[str, str, str], Device]) -> list[Tenant]:
    """`devices` is by driver, pool and name."""
    by_pod: dict[str, Tenant] = {}
    found: dict[Tenant, None] = {}
    for tenant, uids in (*_of_claims(snapshot, devices), *_of_limits(snapshot)):
        for uid in uids:
            pod = snapshot.pods_by_uid.get(uid)
            if pod is None or pod["spec"].get("nodeName") != tenant.node:
                tenant.is_known = False
            elif uid not in by_pod:
                tenant.pods.append(pod)
            elif (earlier := by_pod[uid]) in found:
                del found[earlier]
                _merge(tenant, earlier)
        tenant.is_known &= bool(tenant.pods)
        by_pod |= {pod["metadata"]["uid"]: tenant for pod in tenant.pods}
        found[tenant] = None
    return list(found)


def _merge(tenant: Tenant, other: Tenant) -> None:
    tenant.pods += other.pods
    tenant.claims += other.claims
    tenant.devices += other.devices
    tenant.parts += other.parts
    tenant.is_known &= other.is_known


def _of_claims(
    snapshot: Snapshot, devices: Mapping[tuple[str, str, str], Device]
) -> Iterator[tuple[Tenant, Iterable[str]]]:
    for claim in snapshot.all("ResourceClaim"):
        status, namespace = claim.get("status", {}), key_of(claim)[1]
        results = status.get("allocation", {}).get("devices", {}).get("results", ())
        held = [
            (device, Holder("dra", namespace, (), name_of(claim), consumed=result.get("consumedCapacity", {})))
            for result in results
            if not result.get("adminAccess")
            and (device := devices.get((result["driver"], result["pool"], result["device"])))
        ]
        if held:
            node = next((result["pool"] for result in results if result["driver"] == DRIVER_NAME), None)
            # A claim for other drivers' devices frees no GPU, so its pods need not leave together.
            uids = [user.get("uid", "") for user in status.get("reservedFor", ())] if node else []
            yield Tenant(node or "", claims=[claim], devices=held), uids


def _of_limits(snapshot: Snapshot) -> Iterator[tuple[Tenant, Iterable[str]]]:
    for node, report in snapshot.reports.items():
        parts = defaultdict(list)
        for gpu in report.get("gpus", ()):
            for held in gpu.get("held", ()):
                parts[tuple(held.get("pods", ()))].append((Part(gpu["name"], held.get("start")), held.get("count", 1)))
        yield from ((Tenant(node, parts=own), uids) for uids, own in parts.items())
