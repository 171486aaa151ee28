"""What `explain` says of plans."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from dra_gpu.explain.findings import Explanation
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import Planner
from dra_gpu.explain.room.verdict import by_priority, plan_for
from dra_gpu.explain.room.what_if import WhatIf
from dra_gpu.explain.snapshot import Json, Snapshot, key_of

SHORTAGES = ("in-use", "counters", "constraint")
MOST_PODS = 10  # each plan can take seconds on a large cluster


def may_have_plans(found: Sequence[Explanation], subjects: Iterable[Json]) -> list[Json]:
    short = {(item.kind, item.namespace, item.name) for item in found if item.cause.kind in SHORTAGES}
    pods = {key_of(each): each for each in subjects if each["kind"] == "Pod" and key_of(each) in short}
    return by_priority(pods.values())[:MOST_PODS]


def with_plans(found: Sequence[Explanation], pods: Sequence[Json], snapshot: Snapshot) -> list[Explanation]:
    planner = Planner(WhatIf(snapshot))
    plans = {key_of(pod): plan_for(planner, snapshot, pod) for pod in pods}

    def mentioned(item: Explanation) -> Explanation:
        plan = plans.get((item.kind, item.namespace, item.name))
        if not (isinstance(plan, Plan) and plan.evictions):
            return item
        command = f"`kubectl gpu make-room {item.name} -n {item.namespace}`"
        remedy = f"{item.cause.remedy} It could run on {plan.spot.node} after {plan.summary}: see {command}."
        return replace(item, cause=replace(item.cause, remedy=remedy))

    return list(map(mentioned, found))
