"""What the scheduler may still place after the configuration has changed under running pods."""

import pytest

from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.sim.cluster.options import Options
from tests.cluster.legacy_pods import refused_pods
from tests.cluster.manifests import SHARE, claim_pod, legacy_pod, request
from tests.cluster.partitions import wait_all_put_back, wait_available
from tests.waiting import wait_for


def configured(replicas, shares, strategy="timeSlicing"):
    """gpu-0 is for legacy pods and gpu-1 for claims."""
    first = {"select": "device.attributes['gpu.nvidia.com'].minor == 0", "apis": ["legacy"]}
    sharing = {strategy: {"resources": [{"name": "nvidia.com/gpu", "replicas": replicas}]}}
    return {"gpus": [first, {"shares": shares, "apis": ["dra"]}], "sharing": sharing}


def test_new_numbers_of_replicas_and_shares_apply_beside_running_pods(start_driver, cluster, namespace, node):
    driver = start_driver("l4:2", configured(replicas=4, shares=2))
    node.wait_allocatable(4)
    namespace.create(legacy_pod("first"), claim_pod("half", request("share", SHARE)))
    for name in "first", "half":
        namespace.wait_running(name)

    driver.write_config(configured(replicas=8, shares=4))
    node.wait_allocatable(8)
    wait_available(node, "share", ["gpu-1-share-1-of-4", "gpu-1-share-2-of-4"])
    count = 3 if cluster.options.has_gate("DRAPartitionableDevices") else 2  # then the whole GPU is a device too
    node.wait_event(
        "CapacityHeldBack", f"gpu-1 holds back {count} of its devices for claims", "until the claim with UID"
    )
    namespace.create(legacy_pod("seven", 7), claim_pod("quarters", request("share", SHARE, count=2)))
    assert [namespace.gpus_in(namespace.wait_running(name)) for name in ("seven", "quarters")] == [[0], [1]]

    driver.write_config(configured(replicas=2, shares=4))
    namespace.delete("seven", "half")
    node.wait_allocatable(2)
    wait_available(node, "share", [f"gpu-1-share-{slot}-of-4" for slot in (1, 2, 3, 4)])
    namespace.run(legacy_pod("second"))
    namespace.wait_pending(namespace.create(legacy_pod("third")))

    with driver.mps_pod():
        driver.write_config(configured(replicas=8, shares=4, strategy="mps"))
        node.wait_event("CapacityHeldBack", "gpu-0 holds back 6 of its nvidia.com/gpu", "MPS", "until the pod with UID")
        assert (node.allocatable(), refused_pods(namespace)) == (2, [])


def test_mps_replicas_and_shares_are_offered_only_once_the_mps_pod_runs(start_driver, namespace, node):
    config = configured(replicas=1, shares=2, strategy="mps")
    config["gpus"][1]["enforce"] = "mps"
    driver = start_driver("l4:2", config)
    node.wait_event("MPSUnavailable", "nvidia.com/gpu on gpu-0", "shared.gpu.nvidia.com on gpu-1", "mps.enabled=true")
    namespace.create(legacy_pod("replica"), claim_pod("share", request("share", SHARE)))
    assert "Insufficient nvidia.com/gpu" in namespace.wait_pending("replica")
    assert "cannot allocate" in namespace.wait_pending("share")
    with driver.mps_pod():
        for minor, name in enumerate(("replica", "share")):
            assert namespace.gpus_in(namespace.wait_running(name)) == [minor]
            assert namespace.sh(name, 'ls "$CUDA_MPS_PIPE_DIRECTORY"/control')
        namespace.empty()
        wait_all_put_back(node, driver.gpus)


@pytest.mark.long
def test_kubelet_takes_a_replica_for_each_mib_of_four_gpus_and_more_are_refused(start_driver, namespace, node):
    def sliced(count):
        sharing = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": count}]}}
        return {"flags": {"plugin": {"sharedDevicesAllocationPolicy": "packed"}}, "sharing": sharing}

    driver = start_driver("t4:4", sliced(15360))
    node.wait_allocatable(4 * 15360)
    namespace.create(legacy_pod("large", 12000), legacy_pod("small", 3000))
    large, small = (namespace.gpus_in(namespace.wait_running(name)) for name in ("large", "small"))
    assert len(large) == 1 and small == large
    wait_available(node, "gpu", [f"gpu-{minor}" for minor in range(4) if minor not in large])
    wait_for(lambda: '"count":12000' in node.get()["metadata"]["annotations"][ANNOTATION], "the Node's status")

    driver.write_config(sliced(16000))
    assert "Set replicas to at most 15" in node.wait_event("InvalidConfig", "64,000 replicas of nvidia.com/gpu")
    assert node.allocatable() == 4 * 15360

    namespace.empty()
    driver.write_config(sliced(1))
    node.wait_allocatable(4)
    assert len(namespace.gpus_in(namespace.run(legacy_pod("whole", 2)))) == 2


@pytest.mark.skipif(Options().minor < 36, reason="shares by memory need Kubernetes 1.36 with the default gates")
def test_shares_by_memory_get_what_a_numbered_share_leaves(start_driver, namespace, node):
    def sized(name, size):
        return claim_pod(name, request("share", SHARE, capacity={"requests": {"memory": size}}))

    driver = start_driver("l4:1", {"gpus": [{"shares": 2}]})
    namespace.run(claim_pod("half", request("share", SHARE)))
    driver.write_config({"gpus": [{"shares": "memory"}]})
    wait_available(node, "share", ["gpu-0-share-memory"])
    namespace.wait_pending(namespace.create(claim_pod("unsized", request("share", SHARE))))
    namespace.run(sized("fits", "8Gi"))
    namespace.wait_pending(namespace.create(sized("waits", "8Gi")))
    namespace.delete("half")
    namespace.wait_running("waits")
