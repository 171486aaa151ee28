"""MIG layouts by the Node's label, from the chart, on a cluster with default gates."""

import pytest

from dra_gpu.core.layouts.progress import STATE_LABEL
from dra_gpu.sim import control
from tests.cluster.manifests import claim_pod, legacy_pod, request
from tests.cluster.partitions import available, layout, partition, partitions_in, shown, wait_available
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

SMALL = "nvidia.com/mig-1g.10gb"
FILE = "version: v1\nmig-configs:\n  too-big:\n    - {devices: all, mig-enabled: true, mig-devices: {4g.40gb: 2}}\n"


def ask(node, name, state):
    node.ask_for_layout(name)
    node.wait_layout(name, state)


def test_a_label_gives_partitions_to_both_apis_and_takes_them_away(install_chart, namespace, node):
    manager = {"enabled": True, "config": {"create": True, "data": {"config.yaml": FILE}}}
    chart = install_chart("h100:3", values={"migManager": manager, "migStrategy": "mixed"})
    node.wait_allocatable(3)
    holder = namespace.run(legacy_pod("holder"))
    (held,) = namespace.gpus_in(holder)
    first, second = (minor for minor in range(3) if minor != held)

    def every_partition_of(*minors):
        return sorted(("1g.10gb", each["uuid"]) for minor in minors for each in shown(chart.gpus)[minor]["migDevices"])

    ask(node, "all-1g.10gb", "pending")
    node.wait_allocatable(14, SMALL)
    namespace.run(claim_pod("claimed", partition("1g.10gb", on=first, count=7)))
    node.wait_allocatable(7, SMALL)
    namespace.run(legacy_pod("legacy", 7, SMALL))
    for name, minor in ("claimed", first), ("legacy", second):
        seen = sorted(partitions_in(namespace, name))
        assert (len(set(seen)), seen, namespace.gpus_in(name)) == (7, every_partition_of(minor), [minor])
    assert (layout(chart.gpus, held), node.labels()[STATE_LABEL]) == (None, "pending")
    assert "MIG" not in namespace.sh(holder, "nvidia-smi -L") and not node.get()["spec"].get("unschedulable")
    assert namespace.pod(holder)["status"]["containerStatuses"] == holder["status"]["containerStatuses"]
    namespace.delete(holder)
    node.wait_layout("all-1g.10gb", "success")
    wait_for(lambda: len(available(node, "mig")) >= 14 and node.allocatable(SMALL) == 14, "the third GPU's partitions")

    ask(node, "too-big", "failed")
    node.wait_event("MIGLayoutFailed", "config.yaml:4", "2 x 4g.40gb do not fit")
    assert len(every_partition_of(0, 1, 2)) == 21

    ask(node, "all-disabled", "pending")
    wait_available(node, "gpu", [f"gpu-{held}"])
    assert available(node, "mig") == []
    assert sorted(partitions_in(namespace, "claimed")) == every_partition_of(first) != []
    assert sorted(partitions_in(namespace, "legacy")) == every_partition_of(second) != []
    namespace.create(claim_pod("whole", request(count=3)))
    namespace.delete("claimed", "legacy")
    namespace.wait_running("whole")
    assert (namespace.gpus_in("whole"), partitions_in(namespace, "whole")) == ([0, 1, 2], [])
    node.wait_layout("all-disabled", "success")
    node.wait_allocatable(0, SMALL)


@pytest.mark.long
def test_after_a_reboot_a_pod_gets_its_partition_back(start_driver, cluster, namespace, node):
    driver = start_driver("h100:8", {"gpus": [{"mig": "label"}], "flags": {"migStrategy": "single"}})
    ask(node, "all-1g.10gb", "success")
    node.wait_allocatable(56)
    pod = namespace.run(claim_pod("stays", partition("1g.10gb"), restartPolicy="Always"))
    before = partitions_in(namespace, pod)
    cluster.reboot(lambda: (driver.kill(), control.reboot(driver.gpus)))
    assert layout(driver.gpus, 0) is None
    driver.start()
    wait_for(lambda: len(available(node, "mig")) == 56 and all(gpu["migDevices"] for gpu in shown(driver.gpus)))
    namespace.nudge(pod)

    def has_restarted():
        (status,) = namespace.pod(pod)["status"]["containerStatuses"]
        return status["restartCount"] and "running" in status["state"]

    wait_for(has_restarted, "the pod to run again", 120, every=0.3)
    assert partitions_in(namespace, "stays") == before
    node.wait_layout("all-1g.10gb", "success")
    node.wait_allocatable(55)


@pytest.mark.long
def test_a100s_are_reset_into_mig_mode_beside_a_running_pod(start_driver, namespace, node):
    driver = start_driver("a100-80gb:4", {"gpus": [{"mig": "label"}], "flags": {"migStrategy": "single"}})
    holder = namespace.run(claim_pod("holder"))
    (held,) = namespace.gpus_in(holder)
    ask(node, "all-1g.10gb", "pending")
    node.wait_allocatable(21)
    assert [profile for profile, _ in partitions_in(namespace, namespace.run(legacy_pod("small")))] == ["1g.10gb"]
    assert layout(driver.gpus, held) is None and namespace.gpus_in(holder) == [held]
    assert namespace.pod(holder)["status"]["containerStatuses"] == holder["status"]["containerStatuses"]
    namespace.delete(holder)
    node.wait_layout("all-1g.10gb", "success")
    node.wait_allocatable(28)
    assert [event for event in node.events() if event.startswith(("MIGLayoutFailed", "GPUUnhealthy"))] == []
