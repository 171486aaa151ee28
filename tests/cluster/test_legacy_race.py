"""Claims and `nvidia.com/gpu` competing for the same GPUs."""

import json
import re
import signal

import pytest

from tests.cluster.chart import NAMESPACE, RELEASE
from tests.cluster.legacy_pods import LOCK_GPUS, GpuLocks, refused_pods, wait_all_free, wait_offered_to_claims
from tests.cluster.manifests import claim, legacy_pod, pod, request, with_host_folder
from tests.cluster.races import allocate_by_hand
from tests.cluster.test_chart import roll_under
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]


@pytest.fixture
def locks(tmp_path):
    return GpuLocks(tmp_path / "locks")


def test_each_api_sees_only_what_the_other_has_left(chart, namespace, node, locks):
    node.wait_allocatable(8)
    one = namespace.run(legacy_pod("one"))
    assert namespace.gpus_in(one) == [7]  # the last that a claim would get
    assert len(namespace.sh(one, "nvidia-smi -L").splitlines()) == 1
    assert node.capacity() == 8
    namespace.delete(one)
    wait_offered_to_claims(node, 8)

    namespace.run(locks.claim_pod("five-claimed", request(count=5)))
    node.wait_allocatable(3)
    assert "Insufficient nvidia.com/gpu" in namespace.wait_pending(namespace.create(locks.legacy_pod("four", 4)))
    assert node.capacity() == 8
    namespace.delete("five-claimed")
    assert len(namespace.gpus_in(namespace.wait_running("four"))) == 4

    namespace.run(locks.legacy_pod("fifth"))
    wait_offered_to_claims(node, 3)
    waiting = namespace.create(locks.claim_pod("four-claimed", request(count=4)))
    assert "cannot allocate all claims" in namespace.wait_pending(waiting)
    assert (node.capacity(), node.allocatable()) == (8, 8)
    namespace.delete("four", "fifth")
    assert len(namespace.gpus_in(namespace.wait_running(waiting))) == 4
    locks.wait_locked("four-claimed", 4)
    assert locks.faults() == []


def test_eight_pods_of_each_kind_at_once_all_complete_and_never_share_a_gpu(chart, cluster, namespace, node, locks):
    node.wait_allocatable(8)
    # The worst case: the scheduler finds all 16 waiting, and binds them before it hears anything from dra-gpu.
    cluster.api.patch("nodes", node.name, {"spec": {"unschedulable": True}})
    namespace.create(locks.two_jobs("until [ -e /host/finish ]; do sleep 0.2; done"))
    wait_for(lambda: len(namespace.items("pods")) == 16 and len(namespace.items("resourceclaims")) == 8, every=0.3)
    cluster.api.patch("nodes", node.name, {"spec": {"unschedulable": None}})

    def every_pod_has_a_gpu_or_was_told_to_wait():
        told = {event["involvedObject"]["name"] for event in namespace.items("events") if event["reason"] == "GPUInUse"}
        bound = {pod["metadata"]["name"] for pod in namespace.items("pods") if pod["spec"].get("nodeName")}
        return locks.faults() or (len(locks.users()) >= 8 and bound <= told | set(locks.users()))

    wait_for(every_pod_has_a_gpu_or_was_told_to_wait, every=0.5)
    assert locks.faults() == []
    (locks.folder / "finish").touch()
    assert [namespace.wait_complete(job)["status"]["succeeded"] for job in ("legacy", "claims")] == [8, 8]
    assert (locks.faults(), len(locks.users())) == ([], 16)
    wait_all_free(node, 8)


def deny_node_patches(api):
    role = api.get("clusterroles", RELEASE)
    api.replace(role | {"rules": [rule for rule in role["rules"] if rule["resources"] != ["nodes/status"]]})
    attributes = {"verb": "patch", "resource": "nodes", "subresource": "status"}
    spec = {"user": f"system:serviceaccount:{NAMESPACE}:{RELEASE}", "resourceAttributes": attributes}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}, "spec": spec}
    wait_for(lambda: not api.create(review)["status"]["allowed"], "the right to be withdrawn")


@pytest.mark.long
def test_losers_are_told_of_the_holder_but_not_its_name(install_chart, make_namespace, node, locks):
    chart = install_chart("h100:1", values={"deleteWaitingPods": False})
    theirs, ours = make_namespace(), make_namespace()
    node.wait_allocatable(1)

    def assert_told(loser, holder):
        assert holder["metadata"]["uid"] in ours.wait_event(loser, "GPUInUse")
        assert not re.search(f"secret|{theirs.name}", json.dumps([ours.events(), ours.pod(loser)["status"]]))

    def lose_to_a_claim(name, **spec):
        wait_all_free(node, 1)
        kubelet = chart.cluster.components["kubelet"]
        kubelet.send(signal.SIGSTOP)  # the legacy pod is bound first, but reaches dra-gpu second
        try:
            ours.create(locks.legacy_pod(name))
            wait_for(lambda: ours.pod(name)["spec"].get("nodeName"), "the legacy pod to be bound")
            theirs.create(locks.claim_pod(f"secret-{name}", **spec))
            wait_for(node.ledger_entries, "the claim's ledger entry")
        finally:
            kubelet.send(signal.SIGCONT)
        assert_told(name, next(c for c in theirs.items("resourceclaims") if name in c["metadata"]["name"]))
        locks.wait_locked(f"secret-{name}")

    holder = theirs.run(locks.legacy_pod("secret-pod"))
    ours.create(claim("late"))
    allocate_by_hand(ours, node, "late", "gpu-0")
    ours.create(with_host_folder(pod("claiming", claims=["late"], script=LOCK_GPUS), locks.folder))
    assert_told("claiming", holder)
    theirs.delete(holder)
    assert ours.wait_ended("claiming")["status"]["phase"] == "Succeeded"

    lose_to_a_claim("waits")
    ours.wait_event("waits", "unresolvable CDI devices")
    theirs.delete("secret-waits")
    ours.wait_running("waits")
    wait_for(lambda: "gpu.nvidia.com/retry" in ours.pod("waits")["metadata"].get("annotations", {}), "the retry")
    ours.delete("waits")

    # A service never ends and the loser may not be deleted, so it is refused.
    # Without Node patches, kubelet lowers the count.
    wait_all_free(node, 1)
    deny_node_patches(chart.api)
    lose_to_a_claim("refused", restartPolicy="Always")
    assert "the GPU went to the claim with UID" in ours.wait_ended("refused")["status"]["message"]
    chart.wait_log("cannot patch the Node's status")
    node.wait_allocatable(0)
    assert (locks.faults(), "refused" in locks.users()) == ([], False)


def test_a_rolling_upgrade_refuses_no_legacy_pod(chart, namespace, node, locks):
    node.wait_allocatable(8)
    its_template, *jobs = locks.two_jobs("sleep 0.5", completions=10_000, parallelism=3, backoffLimit=1000)
    namespace.create(its_template, jobs)
    roll_under(chart, namespace, jobs)
    assert locks.faults() == []
    assert [each["status"]["message"] for each in refused_pods(namespace)] == []
