"""Why suitable devices cannot be allocated now, or their nodes cannot take the pod."""

from collections import Counter
from collections.abc import Collection, Sequence

from dra_gpu.core.wording import nearest
from dra_gpu.explain.device_index import Device, DeviceIndex
from dra_gpu.explain.findings import Cause, counted, sentence, some
from dra_gpu.explain.limits import Limits
from dra_gpu.explain.nodes import blocking_node_taints, taint_text, unmet_selector
from dra_gpu.explain.request_trace import (
    RequestTrace,
    Step,
    blocking_taints,
    health_problems,
    holders,
    holders_of_same_gpus,
    is_ours,
    trace_request,
)
from dra_gpu.explain.snapshot import Json
from dra_gpu.explain.withdrawals import withdrawn_cause
from dra_gpu.explain.workloads import Claim, Constraint, Request

REPAIR = "Repair or reset the GPU, and it returns by itself. `dra-gpu status` lists every fault."
LIFT_RULE = "Change `exclude` or `apis` in dra-gpu's `gpus:` rules, or ask for other GPUs."
NODE_STATES = {
    "node.kubernetes.io/unschedulable": ("is cordoned", "Run `kubectl uncordon` on it once its maintenance is over."),
    "node.kubernetes.io/not-ready": ("is not ready", "Repair it; `kubectl describe node` gives the reason."),
    "node.kubernetes.io/unreachable": ("is unreachable", "Check that it is up and that its kubelet runs."),
}


def scarce(device_index: DeviceIndex, limits: Limits, trace: RequestTrace, step: Step, nodes: Collection[str]) -> Cause:
    """After `step`, none of the nodes has enough. The cause describes the one that came closest."""
    before = trace.nodes_after(trace.steps[trace.steps.index(step) - 1])
    node = max(sorted(before.intersection(nodes)), key=lambda name: step.left.get(name, 0))
    dropped = [device for device in step.dropped if node in device.nodes]
    need, left = trace.need(node), step.left.get(node, 0)
    state = {"health": "healthy", "rules": "on offer"}.get(step.kind, "free")
    title = trace.title[0].upper() + trace.title[1:]
    shortage = f"{title} needs {counted(need, 'device')}, and {node} has {left} {state}"
    if dropped and not left and trace.guessed.issuperset(dropped):
        summary = f"No published device matches the selectors of {trace.title}. We cannot tell if a withdrawn one does."
        return Cause("unknown", summary, f"Check them against {some(device.label for device in dropped)} by hand.")
    if step.kind == "rules":
        summary = f"{shortage}. A rule keeps {some(f'{node}/{device.gpu}' for device in dropped)} from claims."
        return Cause("excluded", summary, LIFT_RULE)
    if step.kind == "pool":
        return device_index.pools.cause(dropped[0].pool)
    if step.kind == "health":
        on_offer = f"{title} needs {counted(need, 'device')}, and {node} has {left} on offer"
        return _on_purpose(limits, trace.request, on_offer, node, dropped) or _unhealthy(
            limits, trace.request, shortage, node, dropped
        )
    fewer = f", or ask for {left}" if left else ""
    remedy = f"Wait for a holder to end{fewer}.{_free_profiles(device_index, trace, nodes)}"
    if step.kind == "counters":
        names = holders_of_same_gpus(device_index, dropped)
        summary = f"{shortage}. Parts of the other GPUs are held by {some(names)}."
        if trace.request.admin:
            summary += " The scheduler tests counters even for adminAccess."
        return Cause("counters", summary, remedy)
    names = holders(device_index, dropped) if trace.claim else limits.holders(trace.request.name, [node])
    if not names and "Pod" in limits.snapshot.objects and "Pod" not in limits.snapshot.forbidden:
        remedy = "If a holder has just ended, wait a few seconds. Otherwise see `dra-gpu status` and the node's Events."
        return Cause("unknown", f"{shortage}, although we see no pod or claim that holds the others.", remedy)
    return Cause("in-use", f"{shortage}. In use by {some(names) or 'pods that we cannot see'}.", remedy)


def _on_purpose(limits: Limits, request: Request, shortage: str, node: str, dropped: list[Device]) -> Cause | None:
    """A sound GPU that an administrator can put back comes before those that need a repair."""
    if dropped:
        sound = (device for device in dropped if not device.report.get("faults"))
        withdrawn = {device.gpu: each for device in sound for each in device.report.get("withdrawals", ())[:1]}
        return withdrawn_cause(shortage, node, withdrawn) if withdrawn else None
    reasons = {gpu.rpartition("/")[2]: reason for gpu, reason in limits.faults(node, request.name)}
    if withdrawn := {gpu: reason for gpu, reason in reasons.items() if reason.get("withdrawn")}:
        return withdrawn_cause(shortage, node, withdrawn)
    for gpu, reason in reasons.items():
        if rule := reason.get("rule"):
            remedy = f"Delete the DeviceTaintRule {rule}, or use a claim that tolerates it. A legacy pod cannot."
            return Cause("device-taint", f"{shortage}: a DeviceTaintRule taints {node}/{gpu}.", remedy)
    return None


def _unhealthy(limits: Limits, request: Request, shortage: str, node: str, dropped: list[Device]) -> Cause:
    for device in dropped:
        if taint := next((taint for taint in blocking_taints(device, request) if not is_ours(taint)), None):
            origin = f"delete the DeviceTaintRule {taint['rule']}" if "rule" in taint else "ask who set it"
            summary = f"{shortage}: {device.label} has the taint {taint_text(taint)}."
            return Cause("device-taint", summary, f"Tolerate it in the request, or {origin}.")
    gpus = {f"{node}/{device.gpu}": health_problems(device, request)[0] for device in dropped}
    if dropped:
        known = {f"{node}/{d.gpu}": fault for d in dropped for fault in d.report.get("faults", ())[:1]}
        no_mps = [] if known else [d.report["lacksMps"] for d in dropped if "lacksMps" in d.report]
        no_limit = [d.report.get("lacksLimits", "") for d in dropped if health_problems(d, request)[0] == "no-limit"]
    else:
        known = dict(limits.faults(node, request.name))
        no_mps = [fault["message"] for fault in known.values() if fault["kind"] == "no-mps"]
        no_limit = [fault["message"] for fault in known.values() if fault["kind"] == "no-limit"]
    if no_limit:
        summary = f"{shortage}. The others need a limit on memory, which that node cannot set."
        return Cause("no-limit", summary, sentence(no_limit[0] or "see the Node's Events"))
    if no_mps:
        return Cause("no-mps", f"{shortage}. The others need MPS, which that node cannot run.", sentence(no_mps[0]))
    reported = {gpu: fault["message"] for gpu, fault in known.items()}
    faults = some((f"{gpu}: {text.rstrip('.')}" for gpu, text in (gpus | reported).items()), 2, "; ")
    return Cause("unhealthy", f"{shortage}. {faults or 'Its device plugin lists the others as unhealthy'}.", REPAIR)


def _free_profiles(device_index: DeviceIndex, trace: RequestTrace, nodes: Collection[str]) -> str:
    if not trace.claim or not any(device.value("profile") for device in trace.suitable.kept):
        return ""
    free = trace_request(device_index, trace.claim, Request("", trace.request.device_class)).steps[-1].kept
    free = [device for device in free if device.value("profile") and any(node in nodes for node in device.nodes)]
    profiles = sorted({device.value("profile") for device in free}, key=str, reverse=True)
    return f" Profiles that fit now: {some(profiles, 6)}." if profiles else ""


def unmet_constraint(claim: Claim, constraint: Constraint, devices: Sequence[Device]) -> Cause:
    values = [device.value(constraint.attribute) for device in devices]
    if not any(value is not None for value in values):
        names = {n if "/" in n else f"{d.pool[0]}/{n}" for d in devices for n in d.entry.get("attributes", ())}
        by_word = {name.rpartition("/")[2]: name for name in sorted(names)}
        meant = nearest(constraint.attribute.rpartition("/")[2], by_word)
        remedy = f"Did you mean {by_word[meant]}?" if meant else f"Use one of {some(by_word.values(), 32)}."
        return Cause("unknown-attribute", f"No suitable device has the attribute of {constraint}.", remedy)
    groups = some(f"{size} with {value}" for value, size in Counter(map(str, values)).most_common())
    return Cause(
        "constraint",
        f"No choice of free devices meets {constraint} in claim {claim.key[2]}. On the best node: {groups}.",
        "Ask for fewer, wait for more to be free, or remove the constraint.",
    )


def ineligible_node(pod_spec: Json, name: str, node: Json | None) -> Cause:
    lead = f"Node {name} has suitable devices, but"
    if node is None:
        return Cause("node-unavailable", f"{lead} no Node object.", "Start its kubelet, or delete its ResourceSlices.")
    if unmet := unmet_selector(pod_spec, node):
        labels = node["metadata"].get("labels", {})
        has = some(f"{key}={labels[key]}" for key in pod_spec.get("nodeSelector", ()) if key in labels)
        remedy = f"Change what the pod asks of its node, or label the node.{f' It has {has}.' if has else ''}"
        return Cause("node-selector", f"{lead} does not meet the pod's {unmet}.", remedy)
    taint = blocking_node_taints(pod_spec, node)[0]
    if state := NODE_STATES.get(taint["key"]):
        return Cause("node-unavailable", f"{lead} {state[0]}.", state[1])
    remedy = f"Add to the pod's tolerations: {{key: {taint['key']}, operator: Exists, effect: {taint['effect']}}}"
    return Cause("node-taint", f"{lead} the pod does not tolerate its taint {taint_text(taint)}.", remedy)
