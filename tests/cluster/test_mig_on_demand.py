"""Partitions that dra-gpu makes for claims."""

import sys

import pytest

from dra_gpu.sim import control
from dra_gpu.sim.cluster.components import command_lines
from dra_gpu.sim.cluster.options import Options
from tests.cluster.manifests import MIG, claim_pod, pod, request, template
from tests.cluster.partitions import (
    COUNTERS,
    COUNTERS_AND_TAINTS,
    DYNAMIC,
    available,
    layout,
    partition,
    partitions_in,
    shown,
    slice_versions,
    wait_all_put_back,
    wait_available,
)
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(gates=COUNTERS_AND_TAINTS)


@pytest.mark.parametrize("gpus", [3, pytest.param(8, marks=pytest.mark.long)])
def test_seven_pods_fill_each_gpu_and_leave_it_whole(install_chart, namespace, node, gpus):
    # The simulated GPUs run on dra-gpu's CPU, and compete for it with the start of up to 56 containers.
    chart = install_chart(f"h100:{gpus}", values={"mig": {"dynamic": True}, "resources": {"requests": {"cpu": "1"}}})
    node.wait_allocatable(gpus)
    published, names = slice_versions(node), [f"pod-{number}" for number in range(7 * gpus)]
    namespace.create(template("small", partition("1g.10gb")))

    def start(wanted):
        report = "echo $(ls /dev/nvidia-caps) $(nvidia-smi -L | grep -o 'MIG-[^)]*'); exec sleep inf"
        namespace.schedule_in_turn(pod(name, templates=["small"], script=report) for name in wanted)
        return [wait_for(lambda name=name: printed(name), f"{name} to print", 600, every=0.5) for name in wanted]

    def printed(name):
        return namespace.phase(name) == "Running" and namespace.logs(name).split()

    seen = start(names[:7])
    assert sum(not gpu["migMode"] for gpu in shown(chart.gpus)) >= gpus - 2
    seen += start(names[7:])

    made = [device["uuid"] for gpu in shown(chart.gpus) for device in gpu["migDevices"]]
    assert sorted(uuid for _, _, uuid in seen) == sorted(made)
    assert len({capability for *capabilities, _ in seen for capability in capabilities}) == 2 * len(names)
    node.wait_allocatable(0)
    assert node.capacity() == gpus

    namespace.empty(seconds=600)
    wait_all_put_back(node, chart.gpus)
    node.wait_allocatable(gpus)
    assert namespace.gpus_in(namespace.run(claim_pod("all", request(count=gpus)))) == list(range(gpus))
    assert slice_versions(node) == published
    # Kubelet's own read of a new claim fails while the node authorizer lags behind. That never reaches dra-gpu.
    assert not [e for e in namespace.events() if e.startswith("FailedPrepare") and "fetch ResourceClaim" not in e]


def test_partitions_fit_around_an_administrators(make_gpus, start_driver, namespace, node):
    gpus = make_gpus("h100:1")
    theirs = ["1g.10gb@0", "1g.10gb@1", "1g.10gb@5"]
    control.mig(gpus, 0, theirs)
    start_driver(gpus, DYNAMIC)
    assert available(node, "gpu") == []

    at_least_19 = "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('19Gi')) >= 0"
    namespace.create(
        claim_pod("large", partition("3g.40gb")), claim_pod("medium", request("mig", MIG, where=at_least_19))
    )
    namespace.create(claim_pod("small", partition("1g.10gb")))
    assert "cannot allocate" in namespace.wait_pending("large")
    assert partitions_in(namespace, namespace.wait_running("medium"))[0][0] == "1g.20gb"
    namespace.wait_running("small")
    assert layout(gpus, 0) == [*theirs, "1g.20gb@6"]

    namespace.empty()
    wait_for(lambda: not node.ledger_entries(), "every ledger entry to go")
    assert layout(gpus, 0) == theirs


def test_with_the_spread_order_a_claim_for_one_gpus_partitions_fits_beside_a_small_one(start_driver, namespace):
    driver = start_driver("h100:2", DYNAMIC | {"migOrder": "spread"})
    namespace.run(claim_pod("small", partition("1g.10gb")))
    profiles = ["1g.10gb", "1g.10gb", "2g.20gb", "3g.40gb"]
    requests = [partition(profile, f"mig-{number}") for number, profile in enumerate(profiles)]
    four = namespace.run(claim_pod("four", *requests, constraints=[{"matchAttribute": "gpu.nvidia.com/parentUUID"}]))
    assert sorted(profile for profile, _ in partitions_in(namespace, four)) == profiles
    assert [len(layout(driver.gpus, minor)) for minor in (0, 1)] == [1, 4]


def test_a_failed_partition_is_withdrawn_and_its_neighbours_are_not(start_driver, namespace, node):
    driver = start_driver("h100:1", DYNAMIC)
    namespace.run(claim_pod("hit", partition("3g.40gb")))
    control.add_process(driver.gpus, 0, 4242, start=4)

    control.xid(driver.gpus, 0, 54, start=4)
    assert "XID 54" in namespace.wait_event("hit", "GPUFailed")
    wait_available(node, "gpu", [])
    assert node.devices()["gpu-0-mig-3g40gb-9-4"]["taints"][0]["key"] == "gpu.nvidia.com/xid"
    namespace.run(claim_pod("neighbour", partition("1g.10gb")))
    assert layout(driver.gpus, 0) == ["1g.10gb@3", "3g.40gb@4"]

    control.remove_processes(driver.gpus, 0)
    namespace.delete("hit", "neighbour")
    wait_all_put_back(node, driver.gpus)
    control.reset(driver.gpus, 0, patience=90)
    # XID 54 sets no recovery action, and without persistence mode nothing else shows the reset.
    node.cluster.run(sys.executable, "-m", "dra_gpu", "confirm-reset", "gpu-0", "--simulate", driver.gpus)
    wait_available(node, "gpu", ["gpu-0"])
    assert partitions_in(namespace, namespace.run(claim_pod("next", partition("3g.40gb"))))[0][0] == "3g.40gb"


@pytest.mark.cluster(gates=COUNTERS)
def test_refusals_of_the_hardware_leave_no_orphan_and_are_not_offered_again(make_gpus, start_driver, namespace, node):
    gpus = make_gpus("h100:2")
    control.mig(gpus, 1, [])
    start_driver(gpus, DYNAMIC)
    control.fail(gpus, "UNKNOWN", call="nvmlGpuInstanceCreateComputeInstance", times=1)
    control.fail(gpus, "UNKNOWN", call="nvmlDeviceSetMigMode", gpu=1)
    namespace.create(claim_pod("whole"))
    assert "turn MIG mode off" in namespace.wait_event("whole", "FailedPrepare")
    assert "gpu-1: MIG mode could not be turned off" in node.wait_event("could not be turned off")
    namespace.delete("whole")
    wait_available(node, "gpu", ["gpu-0"])

    namespace.create(claim_pod("small", partition("1g.10gb", on=0)))
    assert "cannot create the partition" in namespace.wait_event("small", "FailedPrepare")
    namespace.nudge("small")
    namespace.wait_running("small")
    assert layout(gpus, 0) == ["1g.10gb@6"]

    control.fail(gpus, "IN_USE", call="nvmlGpuInstanceDestroy")
    namespace.delete("small")
    wait_available(node, "gpu", [])
    assert "gpu-0-mig-1g10gb-19-6" not in available(node, "mig")
    namespace.wait_pending(namespace.create(claim_pod("waits")))
    control.clear_faults(gpus, call="nvmlGpuInstanceDestroy")
    assert namespace.gpus_in(namespace.wait_running("waits")) == [0]
    assert (layout(gpus, 0), layout(gpus, 1)) == (None, [])


def set_gates(cluster, *gates):
    """Restart the control plane with other feature gates."""
    commands = command_lines(cluster.folder, Options(cluster.options.version, gates))
    for name in "kube-scheduler", "kube-apiserver":
        cluster.components[name].kill()
        cluster.components[name] = cluster.process(name, name, *commands[name])
    cluster.recover()


@pytest.mark.cluster(version="1.33", gates=[], fresh=True)
@pytest.mark.long
def test_the_slices_follow_the_control_planes_gates(cluster, start_driver, namespace, node):
    driver = start_driver("h100:16", DYNAMIC)
    assert "`mig: dynamic` has no effect" in node.wait_event("DRAPartitionableDevices")
    assert (len(available(node, "gpu")), available(node, "mig")) == (16, [])

    set_gates(cluster, *COUNTERS)
    wait_for(lambda: len(available(node, "mig")) == 16 * 25, "every partition of 16 GPUs", every=0.5)
    holder = namespace.run(claim_pod("holder", partition("2g.20gb", on=0)))
    its_partition = partitions_in(namespace, holder)

    set_gates(cluster)
    wait_available(node, "mig", [])
    wait_available(node, "gpu", [f"gpu-{number}" for number in range(1, 16)])
    assert partitions_in(namespace, holder) == its_partition != []
    namespace.delete(holder)
    wait_all_put_back(node, driver.gpus)
    wait_available(node, "gpu", [f"gpu-{number}" for number in range(16)])


@pytest.mark.long
@pytest.mark.cluster(fresh=True)
def test_a_running_pod_has_its_partition_again_after_a_reboot(cluster, start_driver, namespace, node):
    driver = start_driver("h100:1", DYNAMIC)
    before = namespace.run(claim_pod("stays", partition("3g.40gb"), restartPolicy="Always"))

    driver.kill()
    cluster.reboot(while_off=lambda: control.reboot(driver.gpus))
    assert layout(driver.gpus, 0) is None
    driver.start()

    def runs_again():
        namespace.nudge("stays")
        (status,) = namespace.pod("stays")["status"]["containerStatuses"]
        return "running" in status["state"] and status["containerID"] != first_container

    first_container = before["status"]["containerStatuses"][0]["containerID"]
    wait_for(runs_again, "the pod to run again", 240, every=2)
    assert layout(driver.gpus, 0) == ["3g.40gb@4"]
    assert partitions_in(namespace, "stays") == [("3g.40gb", shown(driver.gpus)[0]["migDevices"][0]["uuid"])]
    namespace.delete("stays")
    wait_all_put_back(node, driver.gpus)
