"""Whether the API server would accept a workload's pods and claims, and what else they need before they can start."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dra_gpu.core.wording import quoted
from dra_gpu.explain import quota
from dra_gpu.explain.events import warnings_about
from dra_gpu.explain.findings import Cause, Unchecked, sentence
from dra_gpu.explain.snapshot import Json, Snapshot
from dra_gpu.explain.workloads import Key, Workload, containers_of, limits_of

GENERATED_CLAIM, TEMPLATE_POD = "claim of", "pod of"
REMEDIES = {
    "exceeded quota": quota.REMEDY,
    "failed quota": "The namespace's ResourceQuota needs these values. Set them, or add a LimitRange with defaults.",
    r"RuntimeClass .* not found": (
        "Remove runtimeClassName, which dra-gpu does not need, or create that RuntimeClass. The Helm value "
        "runtimeClass.create=true makes the one named nvidia."
    ),
    "no PriorityClass|service account|namespaces .* not found": "Create it, or correct the name.",
    "PodSecurity": "Change those fields, or the namespace's pod-security.kubernetes.io/enforce label.",
    "per Container|per Pod": "Stay within the namespace's LimitRange.",
}


def made_from(what: str, key: Key) -> Key:
    """The key of the dry run of something that a controller makes from the object with this key."""
    return f"{what} {key[0]}", key[1], key[2]


def refused(summary: str) -> Cause:
    remedies = (remedy for words, remedy in REMEDIES.items() if re.search(words, summary))
    return Cause("rejected", sentence(summary), next(remedies, "Correct the manifest."))


def as_admitted(snapshot: Snapshot, workload: Workload) -> Workload:
    """Admission adds to a pod: a LimitRange's defaults, a RuntimeClass's node selector, a webhook's containers."""
    answer = snapshot.dry_runs.get(made_from(TEMPLATE_POD, workload.key))
    if not isinstance(answer, dict):
        return workload
    spec = answer["spec"]
    if "runtimeClassName" in workload.spec and "runtimeClassName" not in spec:  # the same file has that class
        name = workload.spec["runtimeClassName"]
        found = snapshot.named.get(("RuntimeClass", "", name))
        adds = found.get("scheduling", {}) if isinstance(found, dict) else {}
        spec = spec | {
            "runtimeClassName": name,
            "nodeSelector": spec.get("nodeSelector", {}) | adds.get("nodeSelector", {}),
            "tolerations": spec.get("tolerations", []) + adds.get("tolerations", []),
        }
    pod = {"metadata": {"labels": answer["metadata"].get("labels", {})}, "spec": spec}
    return replace(workload, pod=pod, limits=limits_of(spec))


def admission(snapshot: Snapshot, workload: Workload, quota_before: Counter[str]) -> Iterator[Cause | Unchecked]:
    """The refusals of claims and templates themselves are in `claim_causes`."""
    templates = [claim.key for claim in workload.claims if claim.key[0] == "ResourceClaimTemplate"]
    whats = {made_from(TEMPLATE_POD, workload.key): "the pod" if workload.key[0] == "Pod" else "its pods"}
    if workload.pod:
        whats[workload.key[0], workload.key[1], workload.key[2].partition("/")[0]] = f"the {workload.key[0]}"
    whats |= {made_from(GENERATED_CLAIM, key): f"the claim from the template {key[2]}" for key in templates}
    for key, what in whats.items():
        if isinstance(answer := snapshot.dry_runs.get(key), str):
            yield refused(f"The API server would refuse {what}: {answer}")
    yield from quota.exceeded_quotas(snapshot, workload, quota_before)
    for event in warnings_about(snapshot, workload.pod) if templates else ():
        if event.get("reason") == "FailedResourceClaimCreation":
            yield refused(f"Its claim could not be created: {event['message']}")
    if workload.pod and workload.is_new and snapshot.now:
        for _, _, name in (key for key in snapshot.unapplied if key[:2] == ("LimitRange", workload.key[1])):
            yield Unchecked(f"the new LimitRange {name}", "Create it first.")
    answers = (snapshot.dry_runs.get(key) for key in (*whats, *(claim.key for claim in workload.claims)))
    yield from (answer for answer in answers if isinstance(answer, Unchecked))


def unknown_scheduler(snapshot: Snapshot, workload: Workload) -> Iterator[Cause | Unchecked]:
    """Kubernetes keeps no list of schedulers. One is known to exist once it has placed a pod."""
    name = workload.spec.get("schedulerName") or "default-scheduler"
    if name == "default-scheduler" or workload.spec.get("nodeName") or not snapshot.now:
        return
    placed = (pod["spec"] for pods in snapshot.pods_by_node.values() for pod in pods)
    if not any(spec.get("schedulerName") == name for spec in placed):
        what = f"whether its scheduler {name} runs, as no pod that it has placed was seen"
        yield Unchecked(what, "Correct or remove schedulerName, or start that scheduler.")


def unknown_runtime(snapshot: Snapshot, workload: Workload, node: str) -> Iterator[Cause | Unchecked]:
    """A RuntimeClass may name a handler that the node's runtime lacks. Only newer runtimes list theirs."""
    name = workload.spec.get("runtimeClassName", "")
    if (found := snapshot.named.get(("RuntimeClass", "", name))) is None:
        return
    if any(_runs_with(pod, name) for pod in snapshot.pods_by_node.get(node, ())):
        return
    handlers = [each.get("name") for each in snapshot.nodes.get(node, {}).get("status", {}).get("runtimeHandlers", ())]
    remedy = "Remove runtimeClassName, which dra-gpu does not need, or configure that handler in the runtime."
    if name == "nvidia":
        remedy += " Or delete the class, and set the Helm value runtimeClass.create=true to run such pods as usual."
    if isinstance(found, Unchecked):
        yield found
    elif not handlers:
        yield Unchecked(f"whether the runtime of {node} has the handler {found.get('handler')} of {name}", remedy)
    elif found.get("handler") not in handlers:
        summary = f"The runtime of {node} lacks the handler {found.get('handler')} of the RuntimeClass {name}."
        yield Cause("not-gpu", summary, remedy)


def unusable_images(snapshot: Snapshot, workload: Workload, node: str) -> Iterator[Cause | Unchecked]:
    """Only a pull shows whether a registry has an image. Kubelet lists no more than 50 of those on its node."""
    images = snapshot.nodes.get(node, {}).get("status", {}).get("images")
    for container in containers_of(workload.spec):
        image = container.get("image", "")
        if re.search(r"\s|[A-Z]", re.sub(r"^[^/]*[.:][^/]*/|[:@][^/]*$", "", image)):  # without registry and tag
            yield Cause("not-gpu", f"{quoted(image)} is not a valid image name.", "Write its repository in lower case.")
        elif container.get("imagePullPolicy") == "Never" and images is not None:
            names = (name for each in images for name in each.get("names", ()))
            if not any(f"/{name}".endswith((f"/{image}", f"/{image}:latest")) for name in names):
                what = f"whether {node} has the image {image}, which it does not list and may never pull"
                yield Unchecked(what, "Load the image onto that node, or change imagePullPolicy.")


def _runs_with(pod: Json, runtime_class: str) -> bool:
    return bool(
        pod["spec"].get("runtimeClassName") == runtime_class and pod.get("status", {}).get("phase") == "Running"
    )
