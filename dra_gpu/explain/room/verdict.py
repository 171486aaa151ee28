"""Whether a pod is one that room can be made for, and the plan or the reason why there is none."""

import math
from collections.abc import Iterable
from dataclasses import replace

from dra_gpu.explain import pod_causes
from dra_gpu.explain.claim_causes import faulty_claims
from dra_gpu.explain.diagnose import explain
from dra_gpu.explain.findings import Cause, Unchecked, sentence, some
from dra_gpu.explain.references import missing_objects
from dra_gpu.explain.room.allocation import can_allocate
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import NoPlan, Planner
from dra_gpu.explain.room.tenants import title
from dra_gpu.explain.snapshot import Json, Snapshot, key_of
from dra_gpu.explain.workloads import find_workloads, wants_devices

MOST_REASONS = 8
UNGUARDED = "make-room cannot allocate this pod's claims itself, so another pending pod may get the devices first."


def why_not_waiting(pod: Json) -> str | None:
    """What can be told from the pod alone."""
    spec, status = pod["spec"], pod.get("status", {})
    if "deletionTimestamp" in pod["metadata"]:
        return "It is being deleted."
    if status.get("phase") in ("Succeeded", "Failed"):
        return "It has ended."
    if node := spec.get("nodeName"):
        return f"It {'runs on' if status.get('phase') == 'Running' else 'is already bound to'} {node}."
    if not wants_devices(pod):
        return "It asks for no GPU."
    if gates := spec.get("schedulingGates"):
        return f"It has the scheduling gate {some(gate['name'] for gate in gates)}."
    if not pod_causes.scheduler_message(pod):
        return f"Its scheduler, {spec.get('schedulerName', 'default-scheduler')}, has not tried to place it yet."
    return None


def by_priority(pods: Iterable[Json]) -> list[Json]:
    """Those that wait for the scheduler, in its own order."""
    waiting = (pod for pod in pods if not why_not_waiting(pod))
    return sorted(waiting, key=lambda pod: (-pod["spec"].get("priority", 0), pod["metadata"]["creationTimestamp"]))


def plan_for(
    planner: Planner, snapshot: Snapshot, pod: Json, most_evictions: float = math.inf, within: Plan | None = None
) -> Plan | NoPlan:
    if why := why_not_waiting(pod):
        return NoPlan("not-gpu", [why])
    nominated = pod["status"].get("nominatedNodeName")
    if any("deletionTimestamp" in other["metadata"] for other in snapshot.pods_by_node.get(nominated, ())):
        return NoPlan("blocked", [f"The scheduler is already preempting pods for it on {nominated}."])
    (workload,) = find_workloads([pod], snapshot, key_of(pod)[1])
    findings = [*faulty_claims(snapshot, workload), *missing_objects(snapshot, workload)]
    if cause := next((finding for finding in findings if isinstance(finding, Cause)), None):
        return NoPlan("not-gpu", [f"{cause.summary} {cause.remedy}"])
    if any(claim.key[0] != "ResourceClaim" for claim in workload.claims):
        return NoPlan("not-gpu", ["Kubernetes has not made its claims yet. See `kubectl describe pod`."])
    demand = Demand(planner.what_if.snapshot, planner.limits.as_claims(workload))
    found = planner.plan(demand, most_evictions, within)
    if isinstance(found, Plan):
        doubts = [f"we could not check {each.what}." for each in findings if isinstance(each, Unchecked)]
        return replace(found, notes=[*found.notes, *doubts, *([] if can_allocate(found.spot) else [UNGUARDED])])
    if found.kind == "not-gpu" and not found.reasons:
        cause = explain([pod], snapshot, key_of(pod)[1])[0].cause
        return replace(found, reasons=[f"{cause.summary} {cause.remedy}"])
    return found


def refusal(pod: Json, found: NoPlan) -> str:
    name = f"pod {title(pod)}"
    if found.kind == "needless":
        return f"{name} needs no room, because {found.reasons[0]} has it. If it stays pending, ask `explain`."
    lead = {
        "not-gpu": f"no eviction would help {name}:",
        "blocked": f"no plan lets {name} run:",
        "unknown": f"no plan was found for {name}, but there were too many to try them all:",
    }[found.kind]
    more = [f"There are {len(found.reasons) - MOST_REASONS} more reasons."] if found.reasons[MOST_REASONS:] else []
    return "\n  ".join([lead, *map(sentence, found.reasons[:MOST_REASONS]), *more])
