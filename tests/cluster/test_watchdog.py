"""The memory watchdog, on real processes and cgroups. Only the byte counts are simulated."""

import json
import sys

import pytest

from tests.cluster import manifests
from tests.cluster.manifests import SHARE, claim_pod, pod
from tests.scrapes import Scrape
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
pytestmark = pytest.mark.cluster(containerd=2)

MIB, SHARE_MIB = 2**20, 5758  # a quarter of an L4
CONFIG, A_SHARE = {"gpus": [{"shares": 4, "overuse": "evict"}]}, manifests.request(device_class=SHARE)


def pids_of(cluster, running):
    """In the node's namespace: the container's shell and its child."""
    container = running["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")

    def both():
        pids = json.loads(
            cluster.run("runc", "--root=/run/containerd/runc/k8s.io", "ps", "-f", "json", container).stdout
        )
        return len(pids) == 2 and pids

    return wait_for(both, "the container's processes")


def add_process(driver, pid, mib, *flags):
    driver.cluster.run(
        sys.executable, "-m", "dra_gpu", "sim", "process", driver.gpus, 0, pid, f"--memory={mib}", *flags
    )


@pytest.mark.parametrize("how", ["start_driver", pytest.param("install_chart", marks=pytest.mark.long)])
def test_of_four_pods_on_one_gpu_the_one_that_overuses_is_told_and_alone_evicted(how, cluster, namespace, request):
    driver = request.getfixturevalue(how)("l4:1", CONFIG)
    for name in "greedy", "full", "unknown", "idle":
        template, its_pod = claim_pod(name, A_SHARE)
        namespace.create(template)
        namespace.schedule_in_turn([its_pod])
    namespace.create(pod("outsider"))
    greedy, full, unknown, outsider = (
        pids_of(cluster, namespace.wait_running(name)) for name in ("greedy", "full", "unknown", "outsider")
    )
    namespace.wait_running("idle")
    processes = [
        (full[0], SHARE_MIB, "--also-graphics", "--utilization=60"),
        (unknown[0], 9000, "--memory-unavailable"),
        (outsider[0], 100),
        (1, 200),  # the node's first process
        (greedy[0], 3000),
        (greedy[1], 3000),
    ]
    for process in processes:
        add_process(driver, *process)

    assert f"uses 6000 MiB of gpu-0, and its share is {SHARE_MIB} MiB" in namespace.wait_event(
        "greedy", "GPUMemoryExceeded"
    )
    scrape = Scrape(driver.http_get("/metrics")[1])
    used = dict(scrape.column("dra_gpu_pod_memory_used_bytes", "pod"))
    assert (used["full"], used["idle"], used.get("unknown")) == (SHARE_MIB * MIB, 0, None)
    assert scrape.value("dra_gpu_pod_utilization_ratio", pod="full") == 0.6

    namespace.wait_event("greedy", "EvictedForOveruse")
    namespace.wait_gone("greedy")
    namespace.wait_event("outsider", "StrayGPUProcess")
    wait_for(lambda: "belongs to no pod and uses 200 MiB" in driver.log(), "the node's own process to be reported")
    left = {each["metadata"]["name"]: each for each in namespace.items("pods")}
    assert left.keys() == {"full", "unknown", "idle", "outsider"}
    assert not any("deletionTimestamp" in each["metadata"] for each in left.values())
    assert sum(event.startswith("GPUMemoryExceeded") for event in namespace.events()) == 1
    assert "ConfigWarning" not in driver.log()


@pytest.mark.long
def test_without_the_hosts_pids_or_the_right_to_evict_it_says_so_and_gives_no_figure(install_chart, cluster, namespace):
    chart = install_chart("l4:1", CONFIG, {"hostPID": False, "evictOverusingPods": False})
    add_process(chart, pids_of(cluster, namespace.run(*claim_pod("greedy", A_SHARE)))[0], 9000)
    for value in "hostPID", "evictOverusingPods":
        chart.wait_log(f"Set the Helm value {value} to true")
    scrape = Scrape(chart.http_get("/metrics")[1])
    assert scrape.value("dra_gpu_pod_memory_limit_bytes", pod="greedy") == SHARE_MIB * MIB
    assert scrape.find("dra_gpu_pod_memory_used_bytes") == scrape.find("dra_gpu_stray_processes") == []
