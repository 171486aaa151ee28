"""What a fleet of drivers asks of one API server. Needs root.

Run `python -m benchmarks.fleet`. It runs 20 drivers of 8 simulated H100s for 20 Node objects that have no kubelet, and
the real node's driver for the cost of a pod. The API server counts, by a flow schema for the drivers' account.
With `--taint-rules` the cluster serves DeviceTaintRules, which each node then watches.
"""

import contextlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.outside import print_table
from dra_gpu.sim.cluster.cluster import Cluster
from dra_gpu.sim.cluster.driver import driver_process
from dra_gpu.sim.cluster.options import Options
from dra_gpu.sim.create import create
from tests.cluster.driver import Driver
from tests.cluster.fake_nodes import TAINT_RULE_GATES
from tests.cluster.manifests import claim_pod, legacy_pod
from tests.cluster.namespace import Namespace
from tests.cluster.node import Node
from tests.waiting import wait_for

NODES, PODS, IDLE_SECONDS, QUIET_SECONDS = 20, 10, 120, 15
ACCOUNT = "drivers"
# They share the CDI folder, because a driver offers no GPU unless the runtime reads its folder.
FOLDER_FLAGS = (
    "kubelet-plugins-directory-path",
    "kubelet-registrar-directory-path",
    "device-plugin-directory",
)


def counted_kubeconfig(cluster):
    api, subject = cluster.api, {"name": ACCOUNT, "namespace": "default"}
    named, everything = {"metadata": {"name": ACCOUNT}}, {"verbs": ["*"]}
    api.create({"apiVersion": "v1", "kind": "ServiceAccount"} | named)
    binding = {
        "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount"} | subject],
    }
    api.create({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding"} | named | binding)
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": subject}],
        "resourceRules": [
            everything | {"apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": True}
        ],
        "nonResourceRules": [everything | {"nonResourceURLs": ["*"]}],
    }
    spec = {"matchingPrecedence": 10, "priorityLevelConfiguration": {"name": "workload-low"}, "rules": [rule]}
    api.create({"apiVersion": "flowcontrol.apiserver.k8s.io/v1", "kind": "FlowSchema", "spec": spec} | named)
    request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest"}
    reply = api.request("POST", f"/api/v1/namespaces/default/serviceaccounts/{ACCOUNT}/token", request)
    settings = yaml.safe_load(cluster.kubeconfig.read_text())
    settings["users"][0]["user"] = {"token": json.loads(reply)["status"]["token"]}
    path = cluster.folder / "drivers.kubeconfig"
    path.write_text(yaml.safe_dump(settings))
    return path


def metric(cluster, pattern):
    return sum(map(float, re.findall(rf"^{pattern}.* (\S+)$", cluster.api.request("GET", "/metrics"), re.M)))


def requests(cluster):
    return metric(cluster, rf'apiserver_flowcontrol_dispatched_requests_total\{{flow_schema="{ACCOUNT}"')


def watches(cluster):
    return metric(cluster, r'apiserver_longrunning_requests\{.*verb="WATCH"')


def stored_bytes(cluster):
    """As JSON without managed fields, which is more than etcd's protobuf."""
    stored = cluster.api.items("resourceslices") + cluster.api.items("nodes")
    return sum(len(json.dumps(each | {"metadata": each["metadata"] | {"managedFields": []}})) for each in stored)


def requests_once_quiet(cluster):
    before = -1
    while before != (before := requests(cluster)):
        time.sleep(QUIET_SECONDS)
    return before


def per_pod(cluster, gpus, kubeconfig):
    driver, namespace = (
        Driver(cluster, gpus, arguments=["--kubeconfig", kubeconfig]).start(),
        Namespace(cluster, "pods"),
    )
    for label, manifest in ("a claim", claim_pod), ("nvidia.com/gpu", legacy_pod):
        before = requests_once_quiet(cluster)
        for number in range(PODS):
            namespace.delete(namespace.run(manifest(f"{manifest.__name__[:5]}-{number}")))
            wait_for(lambda: Node(cluster).allocatable() == 8 == len(Node(cluster).offered()), "the GPU to return")
        yield f"Requests for a pod with {label}", (requests_once_quiet(cluster) - before) / PODS
    driver.stop()


def per_node(cluster, gpus, kubeconfig, stack):
    names = [f"fake-{number}" for number in range(NODES)]
    for name in names:
        cluster.api.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    before = requests_once_quiet(cluster), watches(cluster), stored_bytes(cluster)
    for name in names:
        folders = [f"--{flag}=/run/{name}/{number}" for number, flag in enumerate(FOLDER_FLAGS)]
        arguments = ["--node-name", name, "--kubeconfig", kubeconfig, "--simulate", gpus, *folders]
        process = driver_process(cluster, [*arguments, f"--pod-resources-socket=/run/{name}/none"], name)
        process.start()
        stack.callback(process.kill)
        wait_for(lambda name=name: cluster.api.items("resourceslices", fieldSelector=f"spec.nodeName={name}"), "slices")
    started = requests_once_quiet(cluster)
    offered = sum(len(each["spec"]["devices"] or ()) for each in cluster.api.items("resourceslices"))
    assert offered == 8 * NODES, f"the drivers offer only {offered} GPUs"
    yield "Requests at the first start", (started - before[0]) / NODES
    yield "Open watches", (watches(cluster) - before[1]) / NODES
    yield "Stored bytes: slices, labels and annotation", (stored_bytes(cluster) - before[2]) / NODES
    time.sleep(IDLE_SECONDS)
    yield f"Requests in {IDLE_SECONDS} idle seconds", (requests(cluster) - started) / NODES
    cluster.restart("kube-apiserver")
    yield "Requests after the API server restarts", requests_once_quiet(cluster) / NODES


if __name__ == "__main__":
    options = Options(gates=tuple(TAINT_RULE_GATES) if "--taint-rules" in sys.argv else ())
    with tempfile.TemporaryDirectory() as scratch, Cluster(options) as cluster, contextlib.ExitStack() as stack:
        gpus, kubeconfig = Path(scratch, "gpus"), counted_kubeconfig(cluster)
        create(gpus, "h100:8")
        rows = [*per_pod(cluster, gpus, kubeconfig)]
        cluster.api.delete("resourceslices", None)
        print_table(("Figure", "For each node"), [*rows, *per_node(cluster, gpus, kubeconfig, stack)])
