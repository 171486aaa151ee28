"""How long `make-room` takes to plan for 1,000 full nodes of 8 GPUs, from the objects as the API server gives them.

Run `python -m benchmarks.room`. The time to read those objects comes on top; `benchmarks.explain` has a whole
command. Exits with 1 if a plan takes more than 10 s of CPU time.
"""

import gc
import os
import random
import sys
import time
from collections.abc import Callable

from dra_gpu.cli.kubectl_options import rare_collections
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import Planner
from dra_gpu.explain.room.verdict import plan_for
from dra_gpu.explain.room.what_if import WhatIf
from tests.cluster.manifests import request
from tests.unit import gpus
from tests.unit.rooms import Room, partition
from tests.unit.snapshots import COUNTERS

NODES, TARGET_SECONDS = [f"node-{number}" for number in range(1000)], 10.0


def whole_gpus(*, movable: bool = False, free: int = 0) -> Room:
    """Claims and legacy pods of priorities 1 to 9 hold one GPU each. The last nodes have a free one."""
    room, chance = Room(**dict.fromkeys(NODES, gpus.node("h100:8"))), random.Random(0)
    for number, node in enumerate(NODES):
        for gpu in range(8 - (number >= len(NODES) - free)):
            name, options = f"pod-{number}-{gpu}", {"node": node, "priority": chance.randint(1, 9), "movable": movable}
            room.legacy(name, gpu, **options) if gpu % 4 == 0 else room.claiming(name, f"gpu-{gpu}", **options)
    return room


def preempting() -> Room:
    (room := whole_gpus()).pending("target", request(count=4))
    return room


def preempting_for_limit() -> Room:
    (room := whole_gpus()).pending("target", limits={"nvidia.com/gpu": 8})
    return room


def moving() -> Room:
    (room := whole_gpus(movable=True, free=4)).pending("target", request(count=4), priority=0)
    return room


def too_few_places() -> Room:
    (room := whole_gpus(movable=True, free=2)).pending("target", request(count=4), priority=0)
    return room


def tight_budget() -> Room:
    (room := preempting()).budget("p", 3)
    return room


def scattered() -> Room:
    """Each GPU offers 26 devices, and has one small partition in use."""
    room = Room(COUNTERS, **dict.fromkeys(NODES, gpus.node("h100:8", gpus.DYNAMIC)))
    for node in NODES:
        for gpu in range(8):
            device = f"gpu-{gpu}-mig-1g10gb-19-6"
            room.claiming(f"pod-{node}-{gpu}", device, node=node, asks=partition("1g.10gb"), movable=True)
    room.pending("target", priority=0)
    return room


# Each with its right answer.
CASES: dict[str, tuple[Callable[[], Room], str]] = {
    "A claim for 4 GPUs": (preempting, "preempting 4 pods"),
    "A limit of 8 GPUs": (preempting_for_limit, "preempting 8 pods"),
    "4 GPUs, all pods movable": (moving, "moving 3 pods"),
    "The same, too few places": (too_few_places, "no plan"),
    "4 GPUs, a budget of 3": (tight_budget, "no plan"),
    "A whole GPU among partitions": (scattered, "moving 1 pod"),
}


def main() -> int:
    print("| 1,000 nodes | Result | CPU seconds | Seconds |\n|---|---|---|---|")
    slowest = 0.0
    for label, (build, answer) in CASES.items():
        gc.collect()
        with rare_collections():
            room = build()
            snapshot = room.snapshot()
            used, started = time.process_time(), time.monotonic()
            found = plan_for(Planner(WhatIf(snapshot)), snapshot, room.pods["target"])
            used, passed = time.process_time() - used, time.monotonic() - started
        if (result := found.summary if isinstance(found, Plan) else "no plan") != answer:
            sys.exit(f"{label} gave {result} instead of {answer}")
        print(f"| {label} | {result} | {used:.1f} | {passed:.1f} |", flush=True)
        slowest = max(slowest, used)
    print(f"\nThe load average was {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
    return int(slowest > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
