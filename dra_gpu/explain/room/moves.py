"""Whether the replacements of some pods would all find a place, without the GPUs that are kept for the pending pod."""

import weakref
from collections.abc import Collection, Iterator, Sequence

from dra_gpu.core.withdrawal import GPU_KEPT
from dra_gpu.explain.nodes import untolerated
from dra_gpu.explain.references import missing_objects
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.plan import Move
from dra_gpu.explain.room.tenants import Tenant
from dra_gpu.explain.room.what_if import Spot, WhatIf

KEPT_TAINT = {"key": f"gpu.nvidia.com/{GPU_KEPT}", "effect": "NoSchedule"}


class Destinations:
    """A replacement comes while its predecessor may still run, so it must fit in what is free already."""

    def __init__(self, what_if: WhatIf) -> None:
        self._what_if = what_if
        self._demands = weakref.WeakKeyDictionary[Tenant, Demand]()
        self._on_trial: list[Tenant] = []
        # By signature: the nodes that were found to have its devices, and those not looked at yet.
        self._nodes: dict[str, tuple[list[str], Iterator[str]]] = {}

    def forget(self) -> None:
        """Call it when tenants have come or gone for good."""
        self._nodes = {}

    def why_nowhere(self, tenant: Tenant) -> str | None:
        """A quick test, by devices alone."""
        demand = self._demand(tenant)
        if not all(untolerated([KEPT_TAINT], request.tolerations) for request in demand.requests):
            return "tolerates the taint on kept GPUs, so its replacement could come back"
        return None if not demand.workload.missing and any(self._nodes_for(demand)) else "would fit nowhere else"

    def moves(self, tenants: Sequence[Tenant], kept: Spot) -> list[Move] | None:
        """The scheduler takes the first free device for each, so they must fit with the largest first, and last."""
        largest_first = sorted(tenants, key=lambda tenant: -tenant.size)
        moves = self._in_turn(largest_first, kept)
        is_mixed = moves and len({move.demand.signature for move in moves}) > 1
        return None if is_mixed and self._in_turn(largest_first[::-1], kept) is None else moves

    def _in_turn(self, tenants: Sequence[Tenant], kept: Spot) -> list[Move] | None:
        moves = []
        try:
            for tenant in tenants:
                if (spot := self._first_spot(demand := self._demand(tenant), kept.node, kept.gpus)) is None:
                    return None
                moves.append(Move(tenant, demand, spot))
                self._on_trial.append(self._what_if.settle(demand, spot))
        finally:
            while self._on_trial:
                self._what_if.remove(self._on_trial.pop())
        return moves

    def _first_spot(self, demand: Demand, kept_node: str, kept_gpus: Collection[str]) -> Spot | None:
        if any(missing_objects(self._what_if.snapshot, demand.workload)):
            return None
        for node in self._nodes_for(demand):
            spot = demand.may_go_to(node) and self._what_if.fit(demand, node, kept_gpus if node == kept_node else ())
            if spot and not (demand.obstacle(node) or demand.doubts(node)):
                return spot
        return None

    def _nodes_for(self, demand: Demand) -> Iterator[str]:
        """A node where trial replacements stand counts anyway, because they are taken out again."""
        found, unseen = self._nodes.setdefault(demand.signature, ([], iter(self._what_if.nodes)))
        yield from found
        for node in unseen:
            if any(tenant.node == node for tenant in self._on_trial) or self._what_if.fit(demand, node):
                found.append(node)
                yield node

    def _demand(self, tenant: Tenant) -> Demand:
        if tenant not in self._demands:
            self._demands[tenant] = Demand.of_replacement(self._what_if.snapshot, tenant.pods[0])
        return self._demands[tenant]
