"""Too many clients, too many Events, and an NVML child that has stopped."""

import os
import resource
import signal
import sys

import pytest

from dra_gpu.sim import control
from tests import slow_clients
from tests.cluster.manifests import claim, claim_pod, legacy_pod, pod, request
from tests.processes import children_of
from tests.waiting import wait_for


def test_probes_answer_and_pods_start_among_more_slow_clients_than_open_files(cluster, start_driver, namespace, node):
    driver = start_driver("h100:2")
    node.wait_allocatable(2)
    resource.prlimit(driver.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    clients = cluster.process("slow-clients", sys.executable, "-P", slow_clients.__file__, str(driver.port), "1100")
    clients.start()
    try:
        wait_for(lambda: slow_clients.READY in clients.log(), "the clients to connect")
        for workload in legacy_pod("legacy"), claim_pod("claim"):
            assert [driver.http_get(path)[0] for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
            assert len(namespace.gpus_in(namespace.run(workload))) == 1
        assert clients.running
    finally:
        clients.kill()
    assert "no GPU" not in driver.log() and "Too many open files" not in driver.log()


def test_a_gpu_that_falls_off_the_bus_is_withdrawn_although_the_nvml_child_is_stopped(start_driver, node):
    driver = start_driver("h100:2")
    node.wait_allocatable(2)

    def watched():
        control.xid(driver.gpus, 1, 43)
        return "dra_gpu_xids_total{" in driver.http_get("/metrics")[1]

    wait_for(watched, every=0.3)
    (child,) = children_of(driver.process.pid)
    os.kill(child, signal.SIGSTOP)
    control.lose(driver.gpus, 1)

    wait_for(lambda: set(node.offered()) == {"gpu-0"}, "the slices to lose the GPU", seconds=60, every=0.15)
    node.wait_allocatable(1)
    assert {line["gpu"] for line in driver.log_lines(event="GPU is out of service")} == {
        control.uuid_of(driver.gpus, 1)
    }
    assert not driver.log_lines(event="no GPU is usable")


@pytest.mark.long
def test_no_event_is_lost_when_more_are_due_at_once_than_the_burst(driver, namespace, node):
    """Six pods and the Node, times eight GPUs, are 56 Events. That is cheaper than over 50 pods on one GPU."""
    namespace.run(claim("all", request(count=8)), pod("pod-0", claims=["all"]))
    for each in [namespace.create(pod(f"pod-{number}", claims=["all"])) for number in range(1, 6)]:
        namespace.wait_running(each)
    for minor in range(8):
        control.lose(driver.gpus, minor)

    def counts():
        return [
            sum(event.startswith(reason) for event in events)
            for reason, events in (("GPUFailed", namespace.events()), ("GPUUnhealthy", node.events()))
        ]

    wait_for(lambda: counts() == [48, 8], "every Event", seconds=60, every=0.5)
