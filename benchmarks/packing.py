"""How much of a mixed load fits on 8 H100s with on-demand MIG, given the order of the devices in our slices.

Run `python -m benchmarks.packing`. A model of the scheduler takes the first device whose counters are free. Requests
arrive at random and stay for a random time; one that is refused leaves. In the last row every pod is movable, and
`make-room`'s planner is asked about each refused request. That takes some minutes. Exits with 1 if a target is missed.
"""

import heapq
import random
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.order import MigOrder
from dra_gpu.core.view import Features
from dra_gpu.explain.device_index import Holder
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import Planner
from dra_gpu.explain.room.rules import MOVABLE
from dra_gpu.explain.room.tenants import Tenant
from dra_gpu.explain.room.what_if import WhatIf
from dra_gpu.explain.snapshot import Snapshot
from tests.cluster.manifests import GPU, MIG, claim, pod, request
from tests.unit.gpus import DYNAMIC, node
from tests.unit.snapshots import gpu_node

GPUS, LOAD, REQUESTS, WARM_UP, SEEDS = 8, 0.95, 21_000, 1_000, range(10)
COMPUTE_SLICES = {"1g.10gb": 1, "2g.20gb": 2, "3g.40gb": 3, "4g.40gb": 4, "whole": 7}
MIXES = {
    "small": (60, 25, 10, 5, 0),
    "medium": (30, 30, 25, 5, 10),
    "even": (20, 20, 20, 20, 20),
    "bimodal": (80, 0, 0, 0, 20),
}
BY_GPU = Features(counters="slice")
BY_PROFILE = Features(server_version=(1, 35, 0), counters="pool")
PROFILE = f"device.attributes['{GPU}'].profile"

Request = tuple[float, str, float]  # arrival, kind, departure
Slice = list[dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    label: str
    slices: list[Slice]
    random_first: bool  # before 1.36 the scheduler starts at any slice
    target: float = 0.0


MOVING, MOST_MOVES = Layout("`packed`, from 1.35, with `make-room`", [], False, target=81.0), 0.12


def ours(features: Features, mig_order: MigOrder = "packed") -> list[Slice]:
    specs = desired_slices(node(f"h100:{GPUS}", DYNAMIC), features, "node", mig_order=mig_order)
    return [spec.get("devices", []) for spec in specs]


def nvidias() -> list[Slice]:
    """The same devices as NVIDIA's driver lists them: a slice for each GPU, sorted by name."""
    devices = sorted((device for devices in ours(BY_GPU) for device in devices), key=lambda device: device["name"])
    return [[device for device in devices if device["name"].split("-")[1] == str(gpu)] for gpu in range(GPUS)]


def kind_of(device: dict[str, Any]) -> str:
    return str(device["attributes"].get("profile", {"string": "whole"})["string"])


def candidates(slices: list[Slice]) -> dict[str, list[list[int]]]:
    """For each kind of request and each first slice, the devices in order. Counters are all 1, so each is a bit."""
    bits: dict[tuple[str, str], int] = {}

    def mask(device: dict[str, Any]) -> int:
        (use,) = device["consumesCounters"]
        return sum(1 << bits.setdefault((use["counterSet"], name), len(bits)) for name in use["counters"])

    rotations = [slices[first:] + slices[:first] for first in range(len(slices))]
    return {
        kind: [[mask(d) for devices in rotation for d in devices if kind_of(d) == kind] for rotation in rotations]
        for kind in COMPUTE_SLICES
    }


def trace(weights: tuple[int, ...], seed: int) -> Iterator[Request]:
    chance, kinds, now = random.Random(seed), list(COMPUTE_SLICES), 0.0
    rate = LOAD * GPUS * 7 / statistics.fmean(COMPUTE_SLICES.values(), weights)
    for _ in range(REQUESTS):
        now += chance.expovariate(rate)
        (kind,) = chance.choices(kinds, weights)
        yield now, kind, now + chance.expovariate(1)


def percent_accepted(layout: Layout, requests: list[Request], seed: int) -> float:
    lists, chance = candidates(layout.slices), random.Random(f"slices {seed}")
    departures: list[tuple[float, int]] = []
    used = asked = accepted = 0
    for number, (arrival, kind, departure) in enumerate(requests):
        while departures and departures[0][0] <= arrival:
            used ^= heapq.heappop(departures)[1]
        masks = chance.choice(lists[kind]) if layout.random_first else lists[kind][0]
        taken = next((mask for mask in masks if not mask & used), 0)
        if taken:
            used |= taken
            heapq.heappush(departures, (departure, taken))
        if number >= WARM_UP:
            asked += COMPUTE_SLICES[kind]
            accepted += COMPUTE_SLICES[kind] if taken else 0
    return 100 * accepted / asked


class Moving:
    """The planner decides who moves and what the request gets. The model of the scheduler places those that move."""

    def __init__(self) -> None:
        slices = ours(BY_PROFILE)
        self._lists = {kind: rotations[0] for kind, rotations in candidates(slices).items()}
        self._cluster = Cluster(gpu_node(node(f"h100:{GPUS}", DYNAMIC), BY_PROFILE))
        self._names = {
            kind: dict(zip(masks, (d["name"] for each in slices for d in each if kind_of(d) == kind), strict=True))
            for kind, masks in self._lists.items()
        }
        self._pods: dict[int, tuple[str, int, Tenant]] = {}
        self._used = self.moves = 0

    def first_free(self, kind: str, barred: int = 0) -> int:
        return next((mask for mask in self._lists[kind] if not mask & (self._used | barred)), 0)

    def start(self, number: int, kind: str, mask: int) -> None:
        assert mask and not mask & self._used, "the plan does not hold"
        self._used |= mask
        self._pods[number] = kind, mask, self._cluster.add(number, kind, self._names[kind][mask])

    def end(self, number: int) -> None:
        _, mask, tenant = self._pods.pop(number)
        self._used ^= mask
        self._cluster.planner.what_if.remove(tenant)

    def make_room(self, kind: str) -> int:
        plan = self._cluster.planner.plan(self._cluster.pending[kind])
        if not isinstance(plan, Plan):
            assert plan.kind == "blocked", plan
            return 0
        assert not plan.preempted
        mask = next(mask for mask, name in self._names[kind].items() if name == plan.spot.picks[0].device.name)
        kept = next(whole for whole in self._lists["whole"] if whole & mask)
        for move in plan.moves:
            number = int(move.tenant.pods[0]["metadata"]["uid"])
            its_kind = self._pods[number][0]
            place = self.first_free(its_kind, kept)
            self.end(number)
            self.start(number, its_kind, place)
        self.moves += len(plan.moves)
        return mask


class Cluster:
    """The planner's view of the node. All pods have a ReplicaSet, have opted in, and are of one priority."""

    def __init__(self, objects: list[dict[str, Any]]) -> None:
        asked = {kind: request(device_class=MIG, where=f"{PROFILE} == '{kind}'") for kind in COMPUTE_SLICES}
        self._claims = {kind: claim(kind, each) for kind, each in (asked | {"whole": request()}).items()}
        self.planner = Planner(WhatIf(Snapshot.of([*objects, *self._claims.values()])))
        snapshot = self.planner.what_if.snapshot
        self.pending = {kind: Demand.of_replacement(snapshot, self._pod(-1, kind)) for kind in COMPUTE_SLICES}

    def add(self, number: int, kind: str, device_name: str) -> Tenant:
        what_if = self.planner.what_if
        held = (what_if.offers.by_name[GPU, "a", device_name], Holder("dra", "default", ()))
        what_if.add(tenant := Tenant("a", [self._pod(number, kind)], [self._claims[kind]], [held]))
        return tenant

    @staticmethod
    def _pod(number: int, kind: str) -> dict[str, Any]:
        owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": kind, "uid": kind, "controller": True}
        found = pod(f"pod-{number}", templates=["gpu"], nodeName="a")
        found["metadata"] |= {"namespace": "default", "uid": str(number), "ownerReferences": [owner]}
        found["metadata"]["annotations"] = {MOVABLE: "true"}
        return found | {"status": {"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": kind}]}}


def with_moves(requests: list[Request]) -> tuple[float, float]:
    """The percentage of compute slices accepted, and the moves for each accepted request."""
    gpus, departures = Moving(), list[tuple[float, int]]()
    asked = accepted = count = 0
    for number, (arrival, kind, departure) in enumerate(requests):
        if number == WARM_UP:
            asked = accepted = count = gpus.moves = 0
        while departures and departures[0][0] <= arrival:
            gpus.end(heapq.heappop(departures)[1])
        asked += COMPUTE_SLICES[kind]
        if mask := gpus.first_free(kind) or gpus.make_room(kind):
            gpus.start(number, kind, mask)
            heapq.heappush(departures, (departure, number))
            accepted, count = accepted + COMPUTE_SLICES[kind], count + 1
    return 100 * accepted / asked, gpus.moves / count


def main() -> int:
    layouts = [
        Layout("NVIDIA's order, up to 1.35", nvidias(), True),
        Layout("NVIDIA's order, from 1.36", nvidias(), False),
        Layout("`packed`, 1.33 and 1.34", ours(BY_GPU), True, target=73.5),
        Layout("`packed`, from 1.35", ours(BY_PROFILE), True, target=76.0),
        Layout("`spread`, 1.33 and 1.34", ours(BY_GPU, "spread"), True),
        Layout("`spread`, from 1.35", ours(BY_PROFILE, "spread"), True),
    ]
    results: dict[tuple[str, str], list[float]] = {}
    moves = []
    for mix, weights in MIXES.items():
        for seed in SEEDS:
            requests = list(trace(weights, seed))
            for layout in layouts:
                results.setdefault((layout.label, mix), []).append(percent_accepted(layout, requests, seed))
            percent, moved = with_moves(requests)
            results.setdefault((MOVING.label, mix), []).append(percent)
            moves.append(moved)
    print(f"| Percent of compute slices accepted | {' | '.join(MIXES)} | mean |\n{'|---' * (len(MIXES) + 2)}|")
    missed = []
    for layout in *layouts, MOVING:
        means = [statistics.fmean(results[layout.label, mix]) for mix in MIXES]
        print(f"| {layout.label} | {' | '.join(f'{mean:.1f}' for mean in (*means, statistics.fmean(means)))} |")
        if statistics.fmean(means) < layout.target:
            missed.append(f"{layout.label} is below its target of {layout.target}%")
    print(f"\nmake-room moved {statistics.fmean(moves):.3f} pods for each accepted request.")
    if statistics.fmean(moves) > MOST_MOVES:
        missed.append(f"That is above the target of {MOST_MOVES}")
    print(*missed, sep="\n", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
