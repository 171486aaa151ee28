"""What a cordon outlives, who may order one, and DeviceTaintRules for legacy pods."""

import pytest

from tests.cluster import fake_nodes
from tests.cluster.manifests import claim, claim_pod, deployment, legacy_pod, pod
from tests.cluster.partitions import COUNTERS_AND_TAINTS
from tests.cluster.test_maintenance import containers, gpu, wait_containers
from tests.cluster.test_status import as_reader_of, wait_states
from tests.waiting import wait_for

WITH_RULES = sorted({*COUNTERS_AND_TAINTS, *fake_nodes.TAINT_RULE_GATES})  # a cluster that other tests need too


def cordons(node):
    return [key for key in node.get()["metadata"]["annotations"] if key.startswith("cordon.")]


def test_a_cordon_outlives_a_restart_and_no_tenant_can_lift_or_order_one(start_driver, cluster, node, namespace):
    driver = start_driver("l4:2")
    wait_for(lambda: "gpu.nvidia.com/status" in node.get()["metadata"]["annotations"], "dra-gpu's report")
    assert gpu(cluster, "cordon", node.name, "gpu-0", "--reason", "fan rattles") == f"{node.name}/gpu-0 cordoned\n"
    assert list(node.offered()) == ["gpu-1"]

    driver.restart()
    namespace.wait_pending(namespace.create(legacy_pod("two", 2)))
    assert namespace.gpus_in(namespace.run(claim_pod("one"))) == [1]
    assert f"{node.name}/gpu-0: it is cordoned: fan rattles" in gpu(cluster, "status")
    explained = cluster.run("kubectl", "gpu", "explain", "-n", namespace.name, "two", "-o", "json", check=False)
    assert "it is cordoned: fan rattles" in explained.stdout

    # Even a tenant who may read everything that the commands read.
    tenant, before = as_reader_of(cluster, namespace, "pods"), cordons(node)
    reads = {"apiGroups": ["*"], "resources": ["nodes", "pods", "resourceclaims"], "verbs": ["get", "list"]}
    writes = reads | {"resources": ["pods", "resourceclaims"], "verbs": ["create"]}
    cluster.api.patch("clusterroles", namespace.name, {"rules": [reads, writes]})
    wait_for(lambda: cluster.run("kubectl", "get", "nodes", *tenant, check=False).returncode == 0, "the rights")
    for words in ("uncordon", node.name, "gpu-0"), ("drain", node.name, "gpu-1", "--force"):
        assert "need the right to patch their Node" in gpu(cluster, *words, *tenant, status=1)
    assert cordons(node) == before and list(containers(namespace)) == ["one"]


@pytest.mark.cluster(gates=WITH_RULES)
def test_a_taint_rule_keeps_legacy_pods_off_a_gpu(start_driver, cluster, node, namespace):
    start_driver("l4:2")
    node.wait_allocatable(2)
    # Without the rule, a legacy pod would get the last GPU first.
    selector = {"driver": "gpu.nvidia.com", "pool": node.name, "device": "gpu-1"}
    spec = {"deviceSelector": selector, "taint": {"key": "example.com/repair", "effect": "NoSchedule"}}
    head = {"apiVersion": cluster.api.resource("DeviceTaintRule").api_version, "kind": "DeviceTaintRule"}
    cluster.api.create(head | {"metadata": {"name": "repair"}, "spec": spec})
    node.wait_allocatable(1)
    assert namespace.gpus_in(namespace.run(legacy_pod("first"))) == [0]
    namespace.wait_pending(namespace.create(legacy_pod("second")))
    cluster.api.delete("devicetaintrules", "repair")
    assert namespace.gpus_in(namespace.wait_running("second")) == [1]


@pytest.mark.long
@pytest.mark.cluster(fresh=True)
def test_a_cordon_outlives_a_reboot_and_the_released_daemon_never_confirms_one(
    start_driver, released, cluster, node, namespace
):
    old = start_driver("l4:2", program=(released.python, "-P", "-m", "dra_gpu"))
    wait_for(lambda: "gpu.nvidia.com/status" in node.get()["metadata"]["annotations"], "dra-gpu's report")
    assert "has not confirmed" in gpu(cluster, "drain", node.name, "gpu-1", "--timeout", "3s", status=1)
    assert "has not confirmed" in gpu(cluster, "status")
    old.stop()
    driver = start_driver(old.gpus)
    wait_states(cluster, "ok", "gpu-cordoned")
    cluster.reboot()
    driver.start()
    wait_states(cluster, "ok", "gpu-cordoned")
    node.wait_allocatable(1)
    assert list(node.offered()) == ["gpu-0"]
    assert namespace.gpus_in(namespace.run(legacy_pod("after"))) == [0]


@pytest.mark.long
def test_a_drain_moves_pods_of_both_apis_and_does_not_chase_a_named_claim(start_driver, cluster, node, namespace):
    start_driver("l4:4")
    generated, moving = claim_pod("moving")
    daemon_set = deployment(legacy_pod("daemon")) | {"kind": "DaemonSet"}
    del daemon_set["spec"]["replicas"]
    for count, objects in enumerate(
        [[generated, deployment(moving)], [claim("one"), deployment(pod("named", claims=["one"]))], [daemon_set]], 1
    ):
        namespace.create(objects)
        wait_containers(namespace, count)

    def minor_of(prefix):
        (name,) = (name for name in wait_containers(namespace, 3) if name.startswith(prefix))
        return namespace.gpus_in(name)[0]

    for prefix in "moving", "daemon":
        device = f"gpu-{minor_of(prefix)}"
        assert f"would evict pod {namespace.name}/{prefix}" in gpu(cluster, "drain", node.name, device, "--dry-run")
        assert cordons(node) == []
        gpu(cluster, "drain", node.name, device, "--timeout", "2m")
        assert f"gpu-{minor_of(prefix)}" != device
        gpu(cluster, "uncordon", node.name, device)

    device = f"gpu-{minor_of('named')}"
    assert "names the claim one" in gpu(cluster, "drain", node.name, device, status=1)
    assert "has replaced an evicted pod" in gpu(cluster, "drain", node.name, device, "--force", status=1)
    namespace.api.patch("deployments", "named", {"spec": {"replicas": 0}}, namespace.name)
    wait_containers(namespace, 2)
    assert gpu(cluster, "drain", node.name, device, "--timeout", "2m").endswith("drained\n")


@pytest.mark.long
def test_no_waiting_pod_inherits_a_cordoned_gpu_from_one_that_is_force_deleted(start_driver, cluster, node, namespace):
    start_driver("l4:4")
    node.wait_allocatable(4)
    namespace.create(deployment(legacy_pod("busy"), 8))
    names = sorted(wait_containers(namespace, 4))
    gpu(cluster, "cordon", node.name, "gpu-0", "gpu-1", "gpu-2", "gpu-3")
    namespace.delete(*names[:2], force=True)
    namespace.delete(*names[2:])
    wait_for(lambda: not node.ledger_entries(), "the GPUs to be free")
    assert containers(namespace) == {} and node.allocatable() == 0
