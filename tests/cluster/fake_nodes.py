"""Fake nodes: Node objects without a kubelet. The scheduler treats them as real, and their pods never run."""

import contextlib
import json

from dra_gpu.core.cdi.runtimes import parse_version
from dra_gpu.core.view import Features
from dra_gpu.sim.cluster.options import Options
from tests.waiting import wait_for

TAINT_RULE_GATES = ["DRADeviceTaints", *(["DRADeviceTaintRules"] if Options().minor >= 35 else [])]
ALL_GATES = ["DRAConsumableCapacity", "DRAPartitionableDevices", *TAINT_RULE_GATES]
LABEL = "kubernetes.io/hostname"


def features(cluster):
    """What dra-gpu would find on a cluster with ALL_GATES."""
    version = parse_version(json.loads(cluster.api.request("GET", "/version"))["gitVersion"])
    counters = "pool" if cluster.options.minor >= 35 else "slice"
    return Features(server_version=version, taints=True, counters=counters, consumable_capacity=True)


def node_object(name, **more):
    capacity = {"cpu": "1000", "memory": "1Ti", "pods": "1000", **more}
    status = {"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": {LABEL: name}}, "status": status}


def slice_objects(specs):
    return [
        {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": f"{spec['nodeName']}-{number:02}"},
            "spec": spec | {"pool": spec["pool"] | {"generation": 1}},
        }
        for number, spec in enumerate(specs)
    ]


def add_node(api, name, specs, **spec):
    api.create(node_object(name))
    api.patch("nodes", name, {"spec": {"taints": None, **spec}})  # the API server marks a new node as not ready
    for each in slice_objects(specs):
        api.create(each)


def on(node=None):
    """A pod's fields for a fake node, which the control plane taints as unreachable after a minute."""
    tolerations = [{"key": "node.kubernetes.io/unreachable", "operator": "Exists"}]
    return {"nodeSelector": {LABEL: node} if node else {}, "tolerations": tolerations}


def scheduling_results(namespace, names):
    """For each pod, None once it has a node, or the scheduler's reason for refusing it."""

    def decided():
        found = {}
        for pod in namespace.items("pods"):
            refusals = [c.get("message", "") for c in pod["status"].get("conditions", []) if c["status"] == "False"]
            if pod["spec"].get("nodeName"):
                found[pod["metadata"]["name"]] = None
            elif refusals and "not created yet" not in refusals[0]:
                found[pod["metadata"]["name"]] = refusals[0]
        return set(names) <= found.keys() and {name: found[name] for name in names}

    return wait_for(decided, "the scheduler to decide", seconds=240, every=0.3)


@contextlib.contextmanager
def removing_pods(namespace):
    """No kubelet will confirm that these pods have stopped."""
    try:
        yield
    finally:
        for pod in namespace.items("pods", fieldSelector=f"spec.nodeName!={namespace.cluster.node_name}"):
            namespace.delete(pod, force=True, wait=False)
