"""What a pod needs of a node: the pending pod, or the replacement of one that moves."""

import functools
from dataclasses import replace

from dra_gpu.core.kube.objects import pod_from
from dra_gpu.explain.findings import Cause, Unchecked
from dra_gpu.explain.node_fit import NodeFit
from dra_gpu.explain.nodes import blocking_node_taints, selects, unmet_selector
from dra_gpu.explain.snapshot import Json, Snapshot, key_of
from dra_gpu.explain.workloads import Request, Workload, read_claim


class Demand:
    def __init__(self, snapshot: Snapshot, workload: Workload) -> None:
        self._snapshot, self.workload = snapshot, workload
        self.claims = [claim for claim in workload.claims if not claim.allocation]
        self.requests = [request for claim in self.claims for group in claim.requests for request in group]
        self._pins = [claim.allocation.get("nodeSelector") for claim in workload.claims if claim.allocation]
        self._has_pod_affinity = any(kind.startswith("pod") for kind in workload.spec.get("affinity", {}))

    @classmethod
    def of_replacement(cls, snapshot: Snapshot, pod: Json) -> "Demand":
        known, namespace = pod_from(pod), key_of(pod)[1]
        keys = [("ResourceClaim", namespace, name) for name in known.claims]
        stored = snapshot.claims_by_key
        claims = tuple(read_claim(key, stored[key] | {"status": {}}) for key in keys if key in stored)
        missing = tuple(key for key in keys if key not in stored)
        unbound = pod | {"spec": {key: value for key, value in pod["spec"].items() if key != "nodeName"}, "status": {}}
        return cls(snapshot, Workload(key_of(pod), unbound, claims, missing, dict(known.legacy_counts)))

    @functools.cached_property
    def signature(self) -> str:
        """Equal for pods that the same devices would serve."""
        claims = [replace(claim, key=("", "", ""), source={}) for claim in self.claims]
        return repr((claims, self.workload.limits))

    @functools.cached_property
    def only_request(self) -> Request | None:
        """Set if it wants just one device, which needs no search."""
        is_one = len(self.requests) == 1 and self.requests[0].count == 1 and not self.claims[0].constraints
        return self.requests[0] if is_one else None

    def may_go_to(self, name: str) -> bool:
        spec, node = self.workload.spec, self._snapshot.nodes[name]
        is_barred = blocking_node_taints(spec, node) or unmet_selector(spec, node)
        return not is_barred and all(selects(pin, node) for pin in self._pins)

    def obstacle(self, node: str) -> Cause | None:
        """Anything but devices, going by the pods that the node has at this moment."""
        return (NodeFit(self._snapshot, self.workload) if self._has_pod_affinity else self._fit).obstacle(node)

    def doubts(self, node: str) -> list[Unchecked]:
        return list(self._fit.doubts([node]))

    @functools.cached_property
    def _fit(self) -> NodeFit:
        return NodeFit(self._snapshot, self.workload)
