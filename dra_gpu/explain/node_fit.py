"""Whether a node can take a pod beside those it has: CPU and memory, host ports, pod affinity and volumes."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator

from dra_gpu.core.kube.quantity import format_bytes
from dra_gpu.explain.findings import Cause, Unchecked
from dra_gpu.explain.manifests import REQUIRED
from dra_gpu.explain.nodes import has_labels, selects
from dra_gpu.explain.references import volumes_of
from dra_gpu.explain.snapshot import Amount, Json, Snapshot, amount, key_of, name_of
from dra_gpu.explain.workloads import Workload, added_up, containers_of


def pod_resources(spec: Json, section: str = "requests") -> Counter[str]:
    """The values are quantities. A request that is left out equals its limit."""

    def of(owner: Json) -> Counter[str]:
        resources = owner.get("resources", {})
        return _amounts(resources.get("limits", {}) | resources.get(section, {}))

    total = added_up(spec, of)
    for name, size in _amounts(spec.get("resources", {}).get(section, {})).items():
        total[name] = size
    return total + _amounts(spec.get("overhead", {}))


def _amounts(quantities: Json) -> Counter[str]:
    return Counter({name: amount(size) for name, size in quantities.items()})


def shown(resource: str, size: Amount) -> str:
    if size != int(size):
        return f"{round(size * 1000)}m"
    return format_bytes(int(size)) if any(word in resource for word in ("memory", "storage", "pages")) else str(size)


def _terms(spec: Json, kind: str) -> list[Json]:
    terms: list[Json] = spec.get("affinity", {}).get(kind, {}).get(REQUIRED, [])
    return terms


def _host_ports(spec: Json) -> list[tuple[int, str, str]]:
    field = "containerPort" if spec.get("hostNetwork") else "hostPort"
    ports = (port for container in containers_of(spec) for port in container.get("ports", ()) if port.get(field))
    return [(port[field], port.get("protocol", "TCP"), port.get("hostIP") or "0.0.0.0") for port in ports]


def _matches(term: Json, owner: Json, other: Json) -> bool:
    """Whether a term of one pod is about another. Of namespace selectors, only the empty one is followed."""
    namespaces = term.get("namespaces") or [key_of(owner)[1]]
    own, theirs = (pod["metadata"].get("labels", {}) for pod in (owner, other))
    return (
        ("namespaceSelector" in term or key_of(other)[1] in namespaces)
        and has_labels(term.get("labelSelector"), theirs)
        and all(theirs.get(key) == own[key] for key in term.get("matchLabelKeys", ()) if key in own)
        and all(theirs.get(key) != own[key] for key in term.get("mismatchLabelKeys", ()) if key in own)
    )


class NodeFit:
    def __init__(self, snapshot: Snapshot, workload: Workload) -> None:
        self._snapshot, self._workload, self._spec = snapshot, workload, workload.spec
        metadata = workload.pod.get("metadata", {}) | {"namespace": workload.key[1]}
        self._pod = {"kind": "Pod", "metadata": metadata, "spec": self._spec}
        # GPUs are counted elsewhere, and so is whatever a DeviceClass stands for.
        others = {*workload.asked, *(spec.get("extendedResourceName") for spec in snapshot.classes.values())}
        needs = pod_resources(self._spec) + Counter(pods=1)
        self._needs = {name: size for name, size in needs.items() if name not in others}
        self._volumes = volumes_of(snapshot, workload)

    def obstacle(self, node: str) -> Cause | None:
        if not self._workload.pod or node not in self._snapshot.nodes:
            return None
        found = next(self._obstacles(node), None)
        return found and Cause("not-gpu", f"Node {node} has room for its devices, but {found[0]}.", found[1])

    def room(self, node: str) -> int:
        """How many of the workload's pods, on a node without an obstacle."""
        if _host_ports(self._spec) or self._apart_by:
            return 1
        free = self._free(node)
        return min([self._workload.replicas, *(free[name] // self._needs[name] for name in free)])

    def doubts(self, nodes: list[str]) -> Iterator[Unchecked]:
        """What the scheduler also tests on these nodes, and we do not."""
        remedy = "Apply it, and run `explain` on its pods."
        together = _terms(self._spec, "podAffinity")
        if any(term.get("namespaceSelector") for term in together + _terms(self._spec, "podAntiAffinity")):
            yield Unchecked("the namespaceSelector of its pod affinity", remedy)
        if self._workload.replicas > 1:
            shares_a_domain = any(len(self._domains(nodes, key)) < len(nodes) for key in self._apart_by)
            if shares_a_domain or any(len(self._domains(nodes, term["topologyKey"])) > 1 for term in together):
                yield Unchecked("whether its pod affinity lets all its pods run at once", remedy)
        for rule in self._spread_rules:
            if rule.get("minDomains", 1) > 1 or len(self._domains(list(self._snapshot.nodes), rule["topologyKey"])) > 1:
                yield Unchecked(f"its topologySpreadConstraint on {rule['topologyKey']}", remedy)

    @property
    def _spread_rules(self) -> list[Json]:
        rules = self._spec.get("topologySpreadConstraints", ())
        return [rule for rule in rules if rule.get("whenUnsatisfiable") == "DoNotSchedule"]

    @functools.cached_property
    def _apart_by(self) -> list[str]:
        """The topology keys by which the workload's pods avoid each other."""
        terms = _terms(self._spec, "podAntiAffinity")
        return [term["topologyKey"] for term in terms if _matches(term, self._pod, self._pod)]

    def _label(self, node: str, key: str) -> str | None:
        value: str | None = self._snapshot.nodes.get(node, {}).get("metadata", {}).get("labels", {}).get(key)
        return value

    def _domains(self, nodes: list[str], key: str) -> set[str | None]:
        return {self._label(node, key) for node in nodes} - {None}

    def _free(self, node: str) -> dict[str, Amount]:
        """Empty for a Node that gives no figures, as one in a dump may."""
        allocatable = self._snapshot.nodes.get(node, {}).get("status", {}).get("allocatable", {})
        if "pods" not in allocatable:
            return {}
        pods = self._snapshot.pods_by_node.get(node, ())
        used = Counter(pods=len(pods))
        for pod in pods if self._needs.keys() - {"pods"} else ():
            used += pod_resources(pod["spec"])
        return {name: max(0, amount(allocatable.get(name, 0)) - used[name]) for name in self._needs}

    def _obstacles(self, node: str) -> Iterator[tuple[str, str]]:
        for name, free in self._free(node).items():
            if free < self._needs[name]:
                sizes = f"the pod needs {shown(name, self._needs[name])}, and {shown(name, free)} is free"
                yield f"too little {name}: {sizes}", f"Ask for less {name}, or end other pods on that node."
        for port, protocol, address in _host_ports(self._spec):
            for pod in self._snapshot.pods_by_node.get(node, ()):
                taken = (other[2] for other in _host_ports(pod["spec"]) if other[:2] == (port, protocol))
                if any(address == other or "0.0.0.0" in (address, other) for other in taken):
                    yield f"the pod {_title(pod)} has its hostPort {port}", "Use another port, or none."
        for volume in self._volumes:
            if not selects(volume.get("spec", {}).get("nodeAffinity", {}).get("required"), self._snapshot.nodes[node]):
                yield f"cannot reach the PersistentVolume {name_of(volume)}", "Use a volume in that node's zone."
        if self._spec.get("nodeName"):
            return  # kubelet tests none of the rest
        for rule in self._spread_rules:
            if self._label(node, rule["topologyKey"]) is None:
                lacks = f"lacks the label {rule['topologyKey']} of the pod's topologySpreadConstraints"
                yield lacks, "Label the node, or write ScheduleAnyway."
        for key, domains in self._wanted_domains:
            if self._label(node, key) not in domains:
                yield f"is beside no pod that its podAffinity asks for, by {key}", "Start that pod, or drop the rule."
        for key, pods in self._avoided_domains.items():
            if foe := pods.get(self._label(node, key)):
                yield f"a podAntiAffinity keeps it away from the pod {_title(foe)}", "Relax the rule, or add a node."

    def _neighbours(self) -> Iterator[tuple[str, Json]]:
        return ((node, pod) for node, pods in self._snapshot.pods_by_node.items() for pod in pods)

    @functools.cached_property
    def _wanted_domains(self) -> list[tuple[str, set[str | None]]]:
        terms = _terms(self._spec, "podAffinity")
        if not terms or "Pod" in self._snapshot.forbidden:
            return []
        nodes = [node for node, pod in self._neighbours() if all(_matches(term, self._pod, pod) for term in terms)]
        if not nodes and all(_matches(term, self._pod, self._pod) for term in terms):
            nodes = list(self._snapshot.nodes)  # the first of a group may go anywhere
        return [(term["topologyKey"], self._domains(nodes, term["topologyKey"])) for term in terms]

    @functools.cached_property
    def _avoided_domains(self) -> dict[str, dict[str | None, Json]]:
        """By topology key and value, a pod that this one avoids or is avoided by."""
        found: dict[str, dict[str | None, Json]] = defaultdict(dict)
        avoids_some = _terms(self._spec, "podAntiAffinity")
        for node, pod in self._neighbours() if avoids_some else self._snapshot.pods_with_anti_affinity:
            for owner, other in (self._pod, pod), (pod, self._pod):
                for term in _terms(owner["spec"], "podAntiAffinity"):
                    domain = self._label(node, term["topologyKey"])
                    if domain is not None and not term.get("namespaceSelector") and _matches(term, owner, other):
                        found[term["topologyKey"]][domain] = pod
        return found


def _title(pod: Json) -> str:
    return "/".join(key_of(pod)[1:])
