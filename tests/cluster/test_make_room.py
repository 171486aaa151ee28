"""make-room on a real cluster, where the stock scheduler has other pods waiting for the same GPUs."""

import re

import pytest

from dra_gpu.core.kube.keep import LEASE_SECONDS, keep_orders
from dra_gpu.explain.room.rules import MOVABLE
from tests.cluster import fake_nodes
from tests.cluster.chart import NAMESPACE, RELEASE
from tests.cluster.manifests import MIG, claim_pod, deployment, legacy_pod, opaque, pod, request, template
from tests.cluster.races import wait_bound
from tests.cluster.test_maintenance import budget, containers, gpu, wait_containers
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
TWO_NODES = pytest.mark.cluster(nodes=2)
URGENT = {"priorityClassName": "urgent"}
# It ignores SIGTERM, and ends only when the test lets it.
SLOW = {"script": "until [ -e /tmp/end ]; do sleep 0.2; done", "terminationGracePeriodSeconds": 300}


@pytest.fixture
def urgent(cluster):
    metadata = {"name": "urgent"}
    cluster.api.create(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": metadata, "value": 9}
    )
    yield
    cluster.api.delete("priorityclasses", "urgent")


def on(node):
    return {"nodeSelector": {"kubernetes.io/hostname": node.name}}


def make_room(namespace, *words, status=0):
    return gpu(namespace.cluster, "make-room", "-n", namespace.name, *words, status=status)


def evicted(printed):
    return sorted(re.findall(r"^evicted pod \S+/(\S+)$", printed, re.M))


def kept(node):
    return keep_orders(node.get()["metadata"]["annotations"])


def movable(workload):
    workload["spec"]["template"]["metadata"]["annotations"] = {MOVABLE: "true"}
    return workload


@TWO_NODES
def test_an_urgent_pod_of_either_api_gets_the_gpus_of_its_victims(start_driver, cluster, nodes, namespace, urgent):
    here, other = nodes
    for driver in [start_driver("h100:4", on=node, wait=False) for node in nodes]:
        driver.wait_ready()
    here.wait_allocatable(4), other.wait_allocatable(4)
    namespace.create(deployment(legacy_pod("legacy", 2, **on(here))), budget("legacy", 1))
    namespace.create(claim_pod("equal", request(count=2), **on(other), **URGENT))
    namespace.create(claim_pod("far", request(count=2), **on(other)))
    wait_for(lambda: len(here.offered()) == 2, "the legacy pod's GPUs to leave the slices")
    namespace.create(template("gpu"))
    namespace.schedule_in_turn([pod("quick", templates=["gpu"]), pod("slow", templates=["gpu"], **SLOW)])
    before = wait_containers(namespace, 5)
    (legacy,) = (name for name in before if name.startswith("legacy"))
    here.wait_allocatable(2), other.wait_allocatable(0)
    namespace.create(claim_pod("big", request(count=4), **URGENT))
    namespace.create(pod("rival-claim", templates=["gpu"]), legacy_pod("rival-legacy"))
    for name in "big", "rival-claim", "rival-legacy":
        namespace.wait_pending(name)

    assert f"disruption budget {namespace.name}/legacy" in make_room(namespace, "big", "--apply", status=1)
    assert containers(namespace) == before and not kept(here)
    namespace.api.delete("poddisruptionbudgets", "legacy", namespace.name)
    explained = " ".join(gpu(cluster, "explain", "-n", namespace.name, "big", status=1).split())
    assert f"on {here.name} after preempting 3 pods: see `kubectl gpu make-room big" in explained

    # Three of the GPUs are free for as long as the slow pod takes, and the other pods do not get them.
    run = cluster.process("make-room", "kubectl-gpu", "make-room", "-n", namespace.name, "big", "--apply")
    run.start()
    try:
        namespace.wait_gone(legacy), namespace.wait_gone("quick")
        wait_for(lambda: len(here.ledger_entries()) == 1, "the GPUs to be released")
        assert "another run of make-room keeps" in make_room(namespace, "big", "--apply", status=1)
        assert (here.offered(), here.allocatable()) == ({}, 0)
        namespace.exec("slow", "touch", "/tmp/end")
        wait_for(lambda: not run.running, "make-room to end", namespace.kubelet_seconds)
    finally:
        run.kill()
    assert (run.exit_status, evicted(run.log())) == (0, [legacy, "quick", "slow"]), run.log()
    assert namespace.gpus_in("big") == [0, 1, 2, 3] and namespace.pod("big")["spec"]["nodeName"] == here.name
    assert "Scheduled" in namespace.wait_event("big", "Successfully assigned") and not kept(here)

    # Kubernetes cannot preempt a claim for a legacy pod either.
    namespace.wait_pending(namespace.create(legacy_pod("old-style", 2, **URGENT)))
    freed = namespace.gpus_in("far")
    assert evicted(make_room(namespace, "--pending", "--apply", "--max-evictions", "1")) == ["far"]
    assert namespace.gpus_in("old-style") == freed and not kept(other)
    assert containers(namespace).keys() == {"big", "equal", "old-style"}
    assert containers(namespace)["equal"] == before["equal"]


@pytest.mark.cluster(gates=fake_nodes.ALL_GATES)
def test_a_whole_gpu_claim_runs_once_scattered_partitions_have_moved(start_driver, node, namespace):
    start_driver("h100:2", {"gpus": [{"mig": "dynamic"}]})
    small = request(device_class=MIG, where="device.attributes['gpu.nvidia.com'].profile == '1g.10gb'")
    namespace.create(template("small", small))

    def start(*names, off):
        """The scheduler packs partitions, so it has to be kept from the other GPU."""
        node.cluster.api.patch("nodes", node.name, {"metadata": {"annotations": {f"cordon.gpu.nvidia.com/{off}": ""}}})
        try:
            wait_for(lambda: {each[:5] for each in node.offered()} == {"gpu-0", "gpu-1"} - {off}, "the cordon")
            for name in names:
                namespace.create(movable(deployment(pod(name, templates=["small"]))))
                wait_bound(namespace, name)
        finally:
            annotations = {f"cordon.gpu.nvidia.com/{off}": None}
            node.cluster.api.patch("nodes", node.name, {"metadata": {"annotations": annotations}})

    start("left-a", "left-b", "left-c", off="gpu-1"), start("right-a", "right-b", off="gpu-0")
    before = wait_containers(namespace, 5)
    right = sorted(name for name in before if name.startswith("right"))
    wait_for(lambda: "withdrawals" not in node.get()["metadata"]["annotations"]["gpu.nvidia.com/status"], "no cordon")
    namespace.wait_pending(namespace.create(claim_pod("whole")))

    printed = make_room(namespace, "whole", "--apply")
    assert evicted(printed) == right and "after moving 2 pods:" in printed
    assert namespace.allocated("whole") == ["gpu-1"] and namespace.gpus_in("whole") == [1]
    assert "MIG" not in namespace.sh("whole", "nvidia-smi -L")
    after = containers(namespace)
    assert len(after) == 6 and len(after.items() & before.items()) == 3
    for name in after.keys() - {"whole"}:
        assert namespace.gpus_in(name) == [0] and "MIG 1g.10gb" in namespace.sh(name, "nvidia-smi -L")

    # Kubernetes frees a claim that make-room has allocated like any other.
    namespace.delete("whole")
    wait_for(lambda: len(namespace.items("resourceclaims")) == len(node.ledger_entries()) == 5, "the claim to go")


@pytest.mark.long
def test_the_charts_cronjob_makes_room_with_its_own_rights(install_chart, cluster, node, namespace, urgent):
    install_chart("h100:3", values={"makeRoom": {"enabled": True, "schedule": "0 0 31 2 *", "maxEvictions": 2}})
    node.wait_allocatable(3)
    namespace.run(legacy_pod("legacy"))
    wait_for(lambda: len(node.offered()) == 2, "the legacy pod's GPU to leave the slices")
    namespace.run(claim_pod("claim-1")), namespace.run(claim_pod("claim-2"))
    node.wait_allocatable(1)
    sharing = {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}
    config = opaque({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing})
    namespace.wait_pending(namespace.create(claim_pod("big", request(count=3), **URGENT)))

    def run_job(name):
        def status():
            return cluster.api.get("jobs", name, NAMESPACE)["status"]

        cluster.run("kubectl", "create", "job", "-n", NAMESPACE, name, f"--from=cronjob/{RELEASE}-make-room")
        try:
            wait_for(lambda: status().keys() & {"succeeded", "failed"}, "the Job to end", 180)
            succeeded = "succeeded" in status()
            printed = cluster.run("kubectl", "logs", "-n", NAMESPACE, f"job/{name}").stdout
        finally:
            cluster.api.delete("jobs", name, NAMESPACE)
        assert succeeded, printed
        return printed

    assert "It would take 3 evictions, and the limit leaves 2." in run_job("too-many")
    assert len(containers(namespace)) == 3
    namespace.delete("big", "legacy")
    namespace.run(claim_pod("claim-3"))
    node.wait_allocatable(0)
    namespace.wait_pending(namespace.create(claim_pod("new-style", config=[config], **URGENT)))
    namespace.wait_pending(namespace.create(legacy_pod("old-style", **URGENT)))
    assert len(evicted(run_job("two"))) == 2
    assert len({*namespace.gpus_in("new-style"), *namespace.gpus_in("old-style")}) == 2 and not kept(node)
    (claim,) = (each for each in namespace.items("resourceclaims") if each["metadata"]["name"].startswith("new-style"))
    assert [each["opaque"] for each in claim["status"]["allocation"]["devices"]["config"]] == [config["opaque"]]
    namespace.delete("new-style")
    wait_for(lambda: not cluster.api.find("resourceclaims", claim["metadata"]["name"], namespace.name), "it to go")


@pytest.mark.long
def test_the_gpus_of_a_killed_run_come_back_by_themselves(start_driver, cluster, node, namespace, urgent):
    start_driver("h100:2")
    node.wait_allocatable(2)
    namespace.run(claim_pod("slow", **SLOW))
    namespace.wait_pending(namespace.create(claim_pod("big", request(count=2), **URGENT)))
    run = cluster.process("make-room", "kubectl-gpu", "make-room", "-n", namespace.name, "big", "--apply")
    run.start()
    try:
        wait_for(lambda: evicted(run.log()), "the eviction")
    finally:
        run.kill()
    try:
        assert (node.offered(), node.allocatable()) == ({}, 0)
        namespace.create(legacy_pod("small"))
        wait_for(lambda: namespace.pod("small")["spec"].get("nodeName"), "the orders to end", LEASE_SECONDS + 20)
        assert len(namespace.gpus_in(namespace.wait_running("small"))) == 1
    finally:
        namespace.exec("slow", "touch", "/tmp/end")
        annotations = dict.fromkeys(order.key for order in kept(node))
        cluster.api.patch("nodes", node.name, {"metadata": {"annotations": annotations}})
