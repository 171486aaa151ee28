"""Finds the cheapest tenants whose leaving lets a pod run.

Each set of tenants that blocks one device is a start. The cheapest further sets join it until the pod fits, and then
each tenant that is not needed after all is spared, dearest first, as the scheduler does. For one device that finds
the best plan there is. For several, it is the best of those that it tries.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from dra_gpu.explain.driver_causes import refusals
from dra_gpu.explain.findings import Cause, counted, some
from dra_gpu.explain.limits import Limits
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.moves import Destinations
from dra_gpu.explain.room.plan import Cost, Move, Plan, cost_of
from dra_gpu.explain.room.rules import Rules
from dra_gpu.explain.room.tenants import Tenant, title, to_evict
from dra_gpu.explain.room.what_if import Spot, WhatIf
from dra_gpu.explain.search import BUDGET, Budget, BudgetExhausted

# Every node's cheapest start is tried, and so many more: the first number if there is a plan by then, else the second.
FURTHER_STARTS, LAST_STARTS = 200, 500
Step = Literal["move", "preempt", "wait"]
Tenants = frozenset[Tenant]


@dataclass(frozen=True)
class NoPlan:
    # needless: it fits as things are. not-gpu: no eviction could help. blocked: those in the way must stay.
    kind: Literal["needless", "not-gpu", "blocked", "unknown"]
    reasons: Sequence[str] = ()


class Start(NamedTuple):
    node: str
    tenants: Tenants
    unplaced: Tenants = frozenset()  # these found no place on an earlier try from here, so they do not move
    prefers_large: bool = False  # of the sets that raise the highest priority no further, the largest join first


class Planner:
    def __init__(self, what_if: WhatIf) -> None:
        self.what_if, self.rules, self.destinations = what_if, Rules(what_if.snapshot), Destinations(what_if)
        self.limits = Limits(what_if.index)

    def plan(self, demand: Demand, most_evictions: float = math.inf, within: Plan | None = None) -> Plan | NoPlan:
        """With `within`, it uses only that earlier plan's GPUs, and evicts only that plan's pods."""
        self.what_if.budget = Budget(4 * BUDGET)
        self.destinations.forget()
        return _Attempt(self, demand, most_evictions, within).run()

    def assume(self, plan: Plan) -> None:
        """Later plans start from the cluster as this one would leave it."""
        self.rules.spend(plan.victims)
        for tenant in plan.victims:
            self.what_if.remove(tenant)
        for demand, spot in (plan.demand, plan.spot), *((move.demand, move.spot) for move in plan.moves):
            self.what_if.settle(demand, spot)


class _Attempt:
    def __init__(self, planner: Planner, demand: Demand, most_evictions: float, within: Plan | None) -> None:
        self._what_if, self._rules, self._destinations = planner.what_if, planner.rules, planner.destinations
        self._limits, self._demand, self._most_evictions = planner.limits, demand, most_evictions
        self._within, spot = within, within.spot if within else None
        self._nodes = [n for n in self._what_if.nodes if (not spot or n == spot.node) and demand.may_go_to(n)]
        self._barred = {d.gpu for d in self._what_if.offers.on_node[spot.node]} - set(spot.gpus) if spot else set()
        self._steps: dict[Tenant, Step | None] = {}
        self._blockers: dict[str, list[Tenants]] = {}  # by node; only those that can go
        self._tried: set[tuple[Tenants, Tenants]] = set()
        self._best: Plan | None = None
        self._objections: dict[str, None] = {}  # to plans that would have freed enough
        self._obstacles: dict[str, None] = {}  # that have nothing to do with holders
        self._stays: dict[Tenant, str] = {}

    def run(self) -> Plan | NoPlan:
        try:
            full = []
            for node in self._nodes:
                if (spot := self._fit(node)) is None:
                    full.append(node)
                elif not self._is_obstructed(spot):
                    return NoPlan("needless", [node])
            is_complete = self._try_all(*self._starts(full))
        except BudgetExhausted:
            is_complete = False
        if self._best:
            return self._best
        reasons = [*self._objections, *(f"{tenant} {why}." for tenant, why in self._stays.items())]
        if is_complete and not reasons:
            return NoPlan("not-gpu", [*self._obstacles])
        return NoPlan("blocked" if is_complete else "unknown", [*self._obstacles, *reasons])

    def _starts(self, nodes: Iterable[str]) -> list[deque[Start]]:
        """Each node's cheapest, and the others."""
        first, further = list[tuple[Cost, Start]](), list[tuple[Cost, Start]]()
        for node in nodes:
            blockers = self._what_if.blockers(self._demand, node, self._barred)
            everybody = dict.fromkeys(tenant for tenants in blockers for tenant in _in_order(tenants))
            with self._what_if.without(everybody):
                if not self._fit(node):
                    continue
            going = {tenant for tenant in everybody if self._step(tenant)}
            if len(going) < len(everybody):
                with self._what_if.without([tenant for tenant in everybody if tenant in going]):
                    if not going or not self._fit(node):
                        continue
            self._blockers[node] = [tenants for tenants in blockers if tenants <= going]
            starts = [(self._cost(tenants), Start(node, tenants)) for tenants in self._blockers[node]]
            starts.sort(key=lambda each: each[0])
            first += starts[:1]
            further += starts[1:]
            if not self._demand.only_request and len({tenant.size for tenant in going}) > 1:
                further += [(cost, start._replace(prefers_large=True)) for cost, start in starts]
        return [deque(start for _, start in sorted(group, key=lambda each: each[0])) for group in (first, further)]

    def _try_all(self, first: deque[Start], further: deque[Start]) -> bool:
        """False if some had to be left untried."""
        tries = -len(first)
        while (first or further) and tries < (FURTHER_STARTS if self._best else LAST_STARTS):
            start = (first or further).popleft()
            if self._may_go(start.tenants, start.unplaced) and self._is_cheaper(start.tenants, start.unplaced):
                tries += 1
                if (victims := self._grow(start)) and (unplaced := self._consider(start, victims)):
                    further.appendleft(start._replace(unplaced=start.unplaced | unplaced))
        return not (first or further)

    def _grow(self, start: Start) -> list[Tenant] | None:
        """The tenants that must leave, or None if those that may are not enough."""
        what_if, gone, unplaced = self._what_if, list[Tenant](), start.unplaced
        more: Tenants | None = start.tenants
        try:
            while more:
                for tenant in _in_order(more):
                    what_if.remove(tenant)
                    gone.append(tenant)
                if self._fit(start.node):
                    break
                options = (rest for tenants in self._blockers[start.node] if (rest := tenants.difference(gone)))
                allowed = (rest for rest in options if self._may_go(rest.union(gone), unplaced))
                more = min(allowed, key=lambda rest: self._rank(rest, gone, start), default=None)
            else:
                return None
            for tenant in sorted(gone, key=lambda each: self._cost([each], unplaced), reverse=True) * (len(gone) > 1):
                what_if.add(tenant)
                gone.remove(tenant)
                if not self._fit(start.node):
                    what_if.remove(tenant)
                    gone.append(tenant)
            return _in_order(gone)
        finally:
            for tenant in gone:
                what_if.add(tenant)

    def _rank(self, tenants: Tenants, gone: Sequence[Tenant], start: Start) -> Cost:
        cost = self._cost(tenants, start.unplaced)
        if not start.prefers_large:
            return cost
        highest = max(cost[0], self._cost(gone, start.unplaced)[0])
        return highest, -sum(each.size for each in tenants) / sum(len(each.pods) for each in tenants), *cost

    def _consider(self, start: Start, victims: Sequence[Tenant]) -> Tenants:
        """Keeps the plan if it is the best so far. Returns the tenants that were to move and found no place."""
        if (key := (frozenset(victims), start.unplaced)) in self._tried or not self._is_cheaper(*key):
            return frozenset()
        self._tried.add(key)
        if (count := sum(len(tenant.running) for tenant in victims)) > self._most_evictions:
            self._object(f"It would take {counted(count, 'eviction')}, and the limit leaves {self._most_evictions}.")
            return frozenset()
        with self._what_if.without(victims):
            spot = self._fit(start.node)
            assert spot
            staying = self._what_if.tenants(spot.node, spot.gpus)
        movers, preempted, leaving = self._by_step(victims, start.unplaced)
        moves, unplaced = self._moves(movers, spot)
        for tenant in (stuck := [tenant for tenant in unplaced if self._why_not_preempted(tenant)]):
            self._stays[tenant] = f"would find no place elsewhere, and {self._why_not_preempted(tenant)}"
        plan = Plan(self._demand, spot, moves, [*preempted, *unplaced], leaving, staying)
        if not stuck and (self._best is None or plan.cost < self._best.cost) and self._would_run(plan):
            self._best = replace(plan, notes=list(self._notes(plan)))
        return frozenset(unplaced)

    def _moves(self, tenants: Sequence[Tenant], spot: Spot) -> tuple[list[Move], list[Tenant]]:
        """If not all can move, the places go to those that it would cost most to preempt."""
        moves = None if self._rules.failing_jobs(tenants) else self._destinations.moves(tenants, spot)
        if moves is not None:
            return moves, []
        moves, unplaced = [], []
        for tenant in sorted(tenants, key=lambda tenant: tenant.priorities, reverse=True):
            group = [*(move.tenant for move in moves), tenant]
            is_new = len(group) < len(tenants) and not self._rules.failing_jobs(group)
            if is_new and (found := self._destinations.moves(group, spot)):
                moves = found
            else:
                unplaced.append(tenant)
        return moves, unplaced

    def _would_run(self, plan: Plan) -> bool:
        """Replacements may take some of its node's CPU and memory."""
        with self._what_if.without(plan.victims):
            settled = [self._what_if.settle(move.demand, move.spot) for move in plan.moves]
            try:
                return not self._is_obstructed(plan.spot)
            finally:
                for tenant in settled:
                    self._what_if.remove(tenant)

    def _is_obstructed(self, spot: Spot) -> bool:
        # Of `refusals`, "in-use" goes by the holders that the cluster really has.
        refused = refusals(self._limits, self._demand.workload, spot.node, spot.picks)
        causes = (each for each in refused if isinstance(each, Cause) and each.kind != "in-use")
        if cause := self._demand.obstacle(spot.node) or next(causes, None):
            self._obstacles[f"{cause.summary} {cause.remedy}"] = None
        return bool(cause)

    def _notes(self, plan: Plan) -> Iterator[str]:
        for pod in self._rules.failing_jobs([*(move.tenant for move in plan.moves), *plan.preempted]):
            yield f"preempting {title(pod)} may fail its Job."
        for doubt in self._demand.doubts(plan.spot.node):
            yield f"we could not check {doubt.what}."

    def _fit(self, node: str) -> Spot | None:
        return self._what_if.fit(self._demand, node, self._barred)

    def _object(self, reason: str) -> None:
        self._objections[reason] = None

    def _may_go(self, tenants: Tenants, unplaced: Tenants) -> bool:
        if any(self._why_not_preempted(tenant) for tenant in tenants & unplaced):
            return False
        if why := self._rules.why_over_budget(tenants):
            self._object(f"One of {some(_in_order(tenants))} {why}.")
        return not why

    def _is_cheaper(self, tenants: Collection[Tenant], unplaced: Tenants) -> bool:
        return self._best is None or self._cost(tenants, unplaced) < self._best.cost

    def _cost(self, tenants: Collection[Tenant], unplaced: Tenants = frozenset()) -> Cost:
        return cost_of(*self._by_step(tenants, unplaced))

    def _by_step(
        self, tenants: Collection[Tenant], unplaced: Tenants
    ) -> tuple[list[Tenant], list[Tenant], list[Tenant]]:
        groups: dict[Step | None, list[Tenant]] = {"move": [], "preempt": [], "wait": []}
        for tenant in tenants:
            groups["preempt" if tenant in unplaced else self._steps[tenant]].append(tenant)
        return groups["move"], groups["preempt"], groups["wait"]

    def _step(self, tenant: Tenant) -> Step | None:
        step: Step | None = None
        if why := self._rules.why_fixed(tenant):
            self._stays[tenant] = why
        elif not tenant.running:
            step = "wait"
        elif self._within and not _were_among(tenant, self._within.victims):
            self._stays[tenant] = "was not in the plan"
        elif not (unmoved := self._rules.why_unmoved(tenant) or self._destinations.why_nowhere(tenant)):
            step = "move"
        elif not (why := self._why_not_preempted(tenant)):
            step = "preempt"
        else:
            self._stays[tenant] = f"{unmoved}, and {why}"
        self._steps[tenant] = step
        return step

    def _why_not_preempted(self, tenant: Tenant) -> str | None:
        spec = self._demand.workload.spec
        if self._within and not _were_among(tenant, self._within.preempted):
            return "the plan was to move it"
        if (theirs := max(tenant.priorities)) >= (ours := spec.get("priority", 0)):
            return f"its priority of {theirs} is not below {ours}"
        return "the pending pod's preemptionPolicy is Never" if spec.get("preemptionPolicy") == "Never" else None


def _were_among(tenant: Tenant, earlier: Iterable[Tenant]) -> bool:
    return to_evict([tenant]).keys() <= to_evict(earlier).keys()


def _in_order(tenants: Iterable[Tenant]) -> list[Tenant]:
    """The same cluster must give the same plan."""
    return sorted(tenants, key=lambda tenant: tenant.name)
