"""Shares, replicas, time slices and MPS."""

import itertools

import pytest

from dra_gpu.sim import control
from tests.cluster.manifests import SHARE, claim, claim_pod, legacy_pod, pod, request
from tests.cluster.partitions import (
    ATTRIBUTES,
    COUNTERS_AND_TAINTS,
    available,
    layout,
    mps,
    partition,
    partitions_in,
    sharing,
    shown,
    slice_versions,
    time_slice,
    wait_all_put_back,
    wait_available,
)
from tests.leftovers import set_compute_mode
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]

A_SHARE = request("share", SHARE)


def on(minor, device_class="gpu.nvidia.com", **fields):
    return request("gpu", device_class, where=f"{ATTRIBUTES}.minor == {minor}", **fields)


def container_of(running):
    (status,) = running["status"]["containerStatuses"]
    return status["containerID"], status["state"]


@pytest.mark.long
def test_four_namespaces_share_a_gpu_and_a_changed_configmap_takes_it_from_none(install_chart, make_namespace, node):
    chart = install_chart("l4:1", {"gpus": [{"shares": 4}]})
    *tenants, fifth = [make_namespace() for _ in range(5)]
    for tenant in tenants:
        tenant.create(claim_pod("user", A_SHARE))
    containers = {tenant: container_of(tenant.wait_running("user")) for tenant in tenants}
    assert [tenant.gpus_in("user") for tenant in tenants] == [[0]] * 4
    assert "cannot allocate" in fifth.wait_pending(fifth.create(claim_pod("user", A_SHARE)))
    node.wait_allocatable(0)

    leaver, *stayers = tenants
    leaver.delete("user")
    assert fifth.gpus_in(fifth.wait_running("user")) == [0]

    chart.write_config({"gpus": []})
    wait_available(node, "share", [])
    assert available(node, "gpu") == []
    leaver.wait_pending(leaver.create(claim_pod("whole")))
    assert len(node.ledger_entries()) == len(node.cdi_specs()) == 4
    for tenant in stayers:
        assert container_of(tenant.pod("user")) == containers[tenant]
        assert control.uuid_of(chart.gpus, 0) in tenant.sh("user", "nvidia-smi -L")

    for tenant in [*stayers, fifth]:
        tenant.delete("user", wait=False)
    assert leaver.gpus_in(leaver.wait_running("whole")) == [0]
    assert control.settings_history(chart.gpus, 0) == []


@pytest.mark.cluster(gates=COUNTERS_AND_TAINTS)
def test_a_share_a_partition_and_the_whole_gpu_exclude_each_other_in_every_order(start_driver, namespace, node):
    driver = start_driver("h100:1", {"gpus": [{"shares": 4, "mig": "dynamic"}]})
    requests = {"share": A_SHARE, "part": partition("1g.10gb"), "whole": request()}
    # Each kind follows each other kind once.
    turns = ["share", "part", "whole", "share", "whole", "part", "share"]
    assert set(itertools.pairwise(turns)) == set(itertools.permutations(requests, 2))

    holder = namespace.run(claim_pod("first", requests[turns[0]]))
    for number, kind in enumerate(turns[1:]):
        successor = namespace.create(claim_pod(f"{kind}-{number}", requests[kind]))
        assert "cannot allocate" in namespace.wait_pending(successor)
        namespace.delete(holder)
        holder = namespace.wait_running(successor)
        assert layout(driver.gpus, 0) == (["1g.10gb@6"] if kind == "part" else None)
    namespace.empty()
    wait_all_put_back(node, driver.gpus)


def test_nvidias_replicas_and_a_claim_use_the_same_gpus(start_driver, make_gpus, namespace, node):
    replicas = {"timeSlicing": {"resources": [{"name": "nvidia.com/gpu", "replicas": 4}]}}
    gpus = make_gpus("h100:8")
    for minor in range(8):  # as a killed MPS daemon of NVIDIA's leaves them
        set_compute_mode(gpus, minor, "EXCLUSIVE_PROCESS")
    driver = start_driver(gpus, {"version": "v1", "sharing": replicas})
    node.wait_allocatable(32)
    wait_for(lambda: node.labels().get("nvidia.com/gpu.product", "").endswith("-SHARED"), "the -SHARED label")
    assert node.labels()["nvidia.com/gpu.replicas"] == "4"

    claimed = namespace.gpus_in(namespace.run(claim_pod("claim")))
    node.wait_allocatable(28)
    two = namespace.gpus_in(namespace.run(legacy_pod("two", 2)))
    assert len({*claimed, *two}) == 3
    assert [gpu["minor"] for gpu in shown(gpus) if gpu["computeMode"] == "DEFAULT"] == two
    assert "not in the compute mode DEFAULT" in namespace.wait_event("claim", "LeftoverState")
    wait_available(node, "gpu", [f"gpu-{minor}" for minor in range(8) if minor not in two])
    namespace.delete("claim", "two")
    node.wait_allocatable(32)
    wait_for(lambda: {gpu["computeMode"] for gpu in shown(gpus)} == {"EXCLUSIVE_PROCESS"}, "the old compute mode")

    replicas["timeSlicing"] |= {"renameByDefault": True, "failRequestsGreaterThanOne": True}
    driver.write_config({"version": "v1", "sharing": replicas})
    node.wait_allocatable(32, "nvidia.com/gpu.shared")
    greedy = namespace.wait_ended(namespace.create(legacy_pod("greedy", 2, "nvidia.com/gpu.shared")))
    assert "failRequestsGreaterThanOne" in greedy["status"]["message"]
    node.wait_allocatable(0)


@pytest.mark.cluster(gates=COUNTERS_AND_TAINTS)
def test_settings_last_as_long_as_their_holders_and_mps_outlives_the_dra_gpu_pod(install_chart, namespace, node):
    config = {
        "gpus": [{"select": f"{ATTRIBUTES}.minor == 3", "shares": 4, "enforce": "mps"}, {"mig": "dynamic"}],
        "sharing": {
            "mps": {"renameByDefault": True, "resources": [{"name": "nvidia.com/gpu", "replicas": 5, "devices": [4]}]}
        },
    }
    # The simulator's MPS program starts Python for every command, which the pod's usual share of a busy CPU starves.
    chart = install_chart("h100:5", config, {"mps": {"enabled": True, "resources": {"requests": {"cpu": "1"}}}})
    node.wait_allocatable(5, "nvidia.com/gpu.shared")
    namespace.create(
        claim_pod("sliced", on(0), config=time_slice("Long")),
        claim_pod("whole", on(1), config=mps(50, "10Gi")),
        claim_pod("part", partition("3g.40gb", on=2), config=mps(30, "2Gi", "MigDeviceConfig")),
        claim_pod("share-1", A_SHARE),
        claim_pod("share-2", A_SHARE),
        legacy_pod("replica", resource="nvidia.com/gpu.shared"),
    )
    for name in "sliced", "whole", "part", "share-1", "share-2", "replica":
        namespace.wait_running(name)

    sliced, whole, partitioned, shared, replicated = before = shown(chart.gpus)
    assert (sliced["timeSlice"], sliced["mps"]) == (3, None)
    assert {gpu["computeMode"] for gpu in (whole, shared, replicated)} == {"EXCLUSIVE_PROCESS"}
    (part,) = partitioned["migDevices"]
    assert partitions_in(namespace, "part") == [("3g.40gb", part["uuid"])]
    limits = [
        (d["mps"]["activeThreadPercentage"], d["mps"]["pinnedMemoryLimitsMiB"])
        for d in (whole, part, shared, replicated)
    ]
    assert limits == [
        (50, {whole["uuid"]: 10240}),
        (30, {part["uuid"]: 2048}),
        (100, {}),  # each client has its own, so that several shares can add up
        (20, {replicated["uuid"]: 81559 // 5}),
    ]

    own = namespace.sh("share-1", "echo $CUDA_MPS_ACTIVE_THREAD_PERCENTAGE $CUDA_MPS_PINNED_DEVICE_MEM_LIMIT")
    assert own == f"25 0={81559 // 4}M"

    chart.restart()
    chart.roll()
    namespace.delete("share-1")
    assert shown(chart.gpus) == before

    chart.cluster.run_in_container(chart.pod("mps"), "python3", "-c", f"import os; os.kill({whole['mps']['pid']}, 9)")

    def restarted():
        daemon = shown(chart.gpus)[1]["mps"]
        return daemon and daemon["pid"] != whole["mps"]["pid"] and daemon | {"pid": 0} == whole["mps"] | {"pid": 0}

    wait_for(restarted, "a new daemon with the same limits")
    assert namespace.sh("whole", 'ls "$CUDA_MPS_PIPE_DIRECTORY"/control')

    namespace.create(claim("first", A_SHARE), claim("second", on(0)), pod("mixed", claims=["first", "second"]))
    namespace.delete("sliced")
    assert "container main cannot use all its GPUs" in namespace.wait_event("mixed", "GPUOutOfReach")

    namespace.empty()
    wait_all_put_back(node, chart.gpus)
    assert not list(node.state_folder.glob("mps/daemons/*"))


def test_a_bad_config_fails_its_claim_alone_and_admin_access_changes_nothing(start_driver, namespace, node):
    driver = start_driver("h100:2")
    published = slice_versions(node)
    namespace.allow_admin_access()
    namespace.create(
        claim_pod("bad", on(0), config=time_slice("Forever")),
        claim_pod("good", on(1), config=time_slice("Short")),
    )
    event = namespace.wait_event("bad", "FailedPrepare")
    assert "parameters.sharing.timeSlicingConfig.interval: expected Default or Short or Medium or Long" in event
    namespace.wait_running("good")

    everything = request(allocationMode="All", adminAccess=True)
    monitor = namespace.run(claim_pod("monitor", everything, config=sharing(strategy="MPS")))
    assert namespace.gpus_in(monitor) == [0, 1]
    namespace.delete(monitor)
    assert [control.settings_history(driver.gpus, minor) for minor in (0, 1)] == [[], [("time-slice", 1)]]

    namespace.empty()
    wait_all_put_back(node, driver.gpus)
    assert slice_versions(node) == published
