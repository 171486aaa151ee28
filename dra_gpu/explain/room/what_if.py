"""The cluster's GPUs with tenants that can be taken out and put in, to try what would then fit."""

import contextlib
import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from dra_gpu import DRIVER_NAME
from dra_gpu.core.kube.objects import pod_from
from dra_gpu.explain import capacity
from dra_gpu.explain.device_index import Device, DeviceIndex, Holder
from dra_gpu.explain.planned import allocation_result
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.offers import Offers
from dra_gpu.explain.room.tenants import Part, Tenant, find_tenants, part_of
from dra_gpu.explain.search import Budget, Pick, Search
from dra_gpu.explain.snapshot import Snapshot, amount
from dra_gpu.explain.workloads import Request, limits_of


@dataclass(frozen=True)
class Spot:
    """Devices of one node that would serve a pod."""

    node: str
    picks: Sequence[Pick]
    parts: Sequence[tuple[Part, int]]

    @property
    def gpus(self) -> list[str]:
        ours = (pick.device.gpu for pick in self.picks if pick.device.pool[0] == DRIVER_NAME)
        return list(dict.fromkeys([*ours, *(part.gpu for part, _ in self.parts)]))


class WhatIf:
    def __init__(self, snapshot: Snapshot, own_order: str | None = None) -> None:
        self.snapshot = copy.copy(snapshot)
        self.snapshot.pods_by_node = defaultdict(list, {node: [*pods] for node, pods in snapshot.pods_by_node.items()})
        self.snapshot.pods_with_anti_affinity = snapshot.pods_with_anti_affinity  # even while they are taken out
        self.index = DeviceIndex(self.snapshot)
        self.offers, self.budget = Offers(self.index, own_order), Budget()
        self.nodes = [name for name in sorted(snapshot.nodes) if not snapshot.presence(name).is_down]
        # Both are by node and GPU.
        self._on_gpu: dict[str, dict[str, list[Tenant]]] = defaultdict(lambda: defaultdict(list))
        self._legacy: dict[str, dict[str, list[tuple[Part, int]]]] = defaultdict(lambda: defaultdict(list))
        # The index leaves out the holders of devices that are off offer, so all are put in afresh.
        self.index.spent = defaultdict(int)
        for device in self.index.devices:
            device.holders.clear()
        for tenant in find_tenants(snapshot, self.offers.by_name):
            self._hold(tenant)

    def tenants(self, node: str, gpus: Iterable[str] | None = None) -> list[Tenant]:
        on_node = self._on_gpu[node]
        return list(dict.fromkeys(tenant for gpu in (on_node if gpus is None else gpus) for tenant in on_node[gpu]))

    def add(self, tenant: Tenant) -> None:
        self.snapshot.pods_by_node[tenant.node] += tenant.pods
        self._hold(tenant)

    def _hold(self, tenant: Tenant) -> None:
        for device, holder in tenant.devices:
            self._charge(device, 1)
            device.holders.append(holder)
        for gpu in tenant.gpus:
            self._on_gpu[tenant.node][gpu].append(tenant)
        for part, count in tenant.parts:
            self._legacy[tenant.node][part.gpu].append((part, count))

    def remove(self, tenant: Tenant) -> None:
        pods, gone = self.snapshot.pods_by_node[tenant.node], set(map(id, tenant.pods))
        pods[:] = [pod for pod in pods if id(pod) not in gone]
        for device, holder in tenant.devices:
            device.holders.remove(holder)
            self._charge(device, -1)
        for gpu in tenant.gpus:
            self._on_gpu[tenant.node][gpu].remove(tenant)
        for part, count in tenant.parts:
            self._legacy[tenant.node][part.gpu].remove((part, count))

    def _charge(self, device: Device, sign: int) -> None:
        """A device consumes its counters once, however many hold it."""
        for key, cost in () if device.holders else device.consumes.items():
            self.index.spent[key] += sign * cost

    @contextlib.contextmanager
    def without(self, tenants: Collection[Tenant]) -> Iterator[None]:
        for tenant in tenants:
            self.remove(tenant)
        try:
            yield
        finally:
            for tenant in tenants:
                self.add(tenant)

    def settle(self, demand: Demand, spot: Spot) -> Tenant:
        """Adds the pod as a tenant that no plan will evict."""
        pod = demand.workload.pod | {"spec": demand.workload.spec | {"nodeName": spot.node}}
        devices = [
            (pick.device, Holder("dra", "", (), consumed=allocation_result(pick)["consumedCapacity"]))
            for pick in spot.picks
            if not pick.request.admin
        ]
        self.add(tenant := Tenant(spot.node, [pod], [], devices, list(spot.parts), is_known=False))
        return tenant

    def fit(self, demand: Demand, node: str, barred: Collection[str] = ()) -> Spot | None:
        """The first devices that would serve it now, on GPUs other than `barred`. May raise BudgetExhausted."""
        self.budget.spend(1)
        picks = self._picks(demand, node, barred)
        if picks is None:
            return None
        claimed, parts = [part_of(pick.device) for pick in picks] if demand.workload.limits else [], []
        for resource, count in demand.workload.limits.items():
            if (found := self._parts(resource, count, node, barred, claimed)) is None:
                return None
            parts += found
        return Spot(node, picks, parts)

    def _picks(self, demand: Demand, node: str, barred: Collection[str]) -> list[Pick] | None:
        if request := demand.only_request:
            device = next(self._free(request, node, barred), None)
            return [Pick(demand.claims[0], request, device)] if device else None
        candidates = {request: list(self._free(request, node, barred)) for request in demand.requests}
        for request in demand.requests:
            if len(candidates[request]) < (request.count or len(self.offers.usable(request, node))):
                candidates[request] = []
        if demand.requests and not any(candidates.values()):
            return None
        return Search(self.index, candidates, self.budget).place(demand.claims)

    def _free(self, request: Request, node: str, barred: Collection[str]) -> Iterator[Device]:
        legacy, spent, counters = self._legacy[node], self.index.spent, self.index.counters
        for device in self.offers.usable(request, node):
            if device.gpu in barred:
                continue
            if device.holders:
                is_free = capacity.has_capacity_for(request, device) if device.shared else request.admin
            else:
                is_free = all(spent[key] + cost <= counters.get(key, 0) for key, cost in device.consumes.items())
            if is_free and not (
                (parts := legacy.get(device.gpu)) and any(part_of(device).overlaps(p) for p, _ in parts)
            ):
                yield device

    def _parts(
        self, resource: str, count: int, node: str, barred: Collection[str], claimed: Sequence[Part]
    ) -> list[tuple[Part, int]] | None:
        pods, offered = self.snapshot.pods_by_node[node], self.offers.legacy(resource, node)
        if offered is None:
            allocatable = amount(self.snapshot.nodes[node].get("status", {}).get("allocatable", {}).get(resource, 0))
            return [] if count + sum(limits_of(pod["spec"]).get(resource, 0) for pod in pods) <= allocatable else None
        ids = {
            part: total - self._ids_in_use(node, part)
            for part, total in offered.items()
            if part.gpu not in barred and not (self._claimers(node, part) or any(map(part.overlaps, claimed)))
        }
        if sum(ids.values()) < count or sum(ids.values()) < count + self._arriving(resource, node):
            return None
        parts = []
        for part, free in ids.items():
            if (taken := min(free, count)) > 0:
                parts.append((part, taken))
                count -= taken
        return parts

    def _ids_in_use(self, node: str, part: Part) -> int:
        return sum(count for other, count in self._legacy[node][part.gpu] if other == part)

    def _arriving(self, resource: str, node: str) -> int:
        """The scheduler also counts the legacy pods that are bound and have no devices yet."""
        served = {id(pod) for tenant in self.tenants(node) if tenant.parts for pod in tenant.pods}
        others = (pod for pod in self.snapshot.pods_by_node[node] if id(pod) not in served and limits_of(pod["spec"]))
        return sum(Counter(dict(pod_from(pod).legacy_counts))[resource] for pod in others)

    def _claimers(self, node: str, part: Part) -> list[Tenant]:
        on_gpu = self._on_gpu[node][part.gpu]
        return [tenant for tenant in on_gpu if any(part.overlaps(part_of(device)) for device, _ in tenant.devices)]

    def blockers(self, demand: Demand, node: str, barred: Collection[str]) -> list[frozenset[Tenant]]:
        """Each set of tenants whose leaving would free one more device for it, or more of a shared one."""
        found: list[Iterable[Tenant]] = []
        for request in demand.requests:
            for device in self.offers.usable(request, node):
                if device.pool[0] == DRIVER_NAME and device.gpu not in barred:
                    found += self._blockers_of(device, node)
        for resource in demand.workload.limits:
            for part in self.offers.legacy(resource, node) or ():
                if part.gpu not in barred:
                    users = (tenant for tenant in self._on_gpu[node][part.gpu] if part in dict(tenant.parts))
                    found += [self._claimers(node, part), *([tenant] for tenant in users)]
        return [tenants for tenants in dict.fromkeys(map(frozenset, found)) if tenants]

    def _blockers_of(self, device: Device, node: str) -> list[Iterable[Tenant]]:
        rivals, sharers = list[Tenant](), list[Tenant]()
        for tenant in self._on_gpu[node][device.gpu]:
            if any(part_of(device).overlaps(part) for part, _ in tenant.parts):
                rivals.append(tenant)
            for other, _ in tenant.devices:
                if other is device:
                    (sharers if device.shared else rivals).append(tenant)
                elif not other.consumes.keys().isdisjoint(device.consumes) and not _are_shares(device, other):
                    rivals.append(tenant)
        return [rivals, *([tenant] for tenant in sharers)]


def _are_shares(*devices: Device) -> bool:
    """Those of one GPU consume the same counters, which are large enough for all."""
    return all("-share-" in device.name for device in devices)
