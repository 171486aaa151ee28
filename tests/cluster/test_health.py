"""Faulty GPUs, hung calls and changes of the NVIDIA driver, as the cluster and its users see them."""

import contextlib
import json

import pytest

from dra_gpu.sim import control
from tests.cluster.manifests import MIG, claim, claim_pod, legacy_pod, pod, request
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]
EVICT = ["--evict-from-failed-gpus"]


def gpu_names(*minors):
    return {f"gpu-{minor}" for minor in minors}


def wait_offered(node, *minors):
    """Through both APIs."""
    wait_for(lambda: set(node.offered()) == gpu_names(*minors), f"the slices to have {minors}", every=0.15)
    node.wait_allocatable(len(minors))


def metric_lines(driver, *texts):
    return [line for line in driver.http_get("/metrics")[1].splitlines() if all(text in line for text in texts)]


def probe(driver, path):
    with contextlib.suppress(ConnectionError):
        return driver.http_get(path)[0]


def declared_minors(namespace, name):
    """Systemd takes back, when it reloads, any device that the container's OCI spec does not allow."""
    container = namespace.pod(name)["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    spec = namespace.cluster.path(f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{container}/config.json")
    linux = json.loads(spec.read_text())["linux"]
    allowed = {(rule.get("major"), rule.get("minor")) for rule in linux["resources"]["devices"] if rule["allow"]}
    assert {(device["major"], device["minor"]) for device in linux["devices"]} <= allowed
    return sorted(minor for major, minor in allowed if major == 195 and minor < 254)


def on_gpu(uuid):
    return request(where=f"device.attributes['gpu.nvidia.com'].uuid == '{uuid}'")


def test_xid_79_takes_one_gpu_from_both_apis_until_it_is_reset(chart, namespace, node):
    gpus, first_pod, healthy = chart.gpus, chart.pod(), [0, 1, 2, 4, 5, 6, 7]
    uuid = control.uuid_of(gpus, 3)
    wait_offered(node, *range(8))

    control.xid(gpus, 5, 13)
    wait_for(lambda: metric_lines(chart, "dra_gpu_xids_total", '"13"'), "XID 13 to be counted", every=0.3)
    assert (len(node.offered()), node.allocatable()) == (8, 8)

    control.xid(gpus, 3, 79)
    wait_offered(node, *healthy)
    node.wait_event("GPUUnhealthy", "gpu-3", uuid, "XID 79", "reboot the node")
    assert metric_lines(chart, "dra_gpu_fault{", uuid, 'xid="79"')
    assert metric_lines(chart, "dra_gpu_healthy{", uuid)[0].endswith(" 0.0")
    assert namespace.gpus_in(namespace.run(legacy_pod("legacy", 7))) == healthy
    namespace.delete("legacy")
    assert namespace.gpus_in(namespace.run(claim_pod("seven", request(count=7)))) == healthy
    namespace.wait_pending(namespace.create(claim_pod("eighth")))

    with node.cordoned():
        control.reset(gpus, 3, patience=60)
    assert namespace.gpus_in(namespace.wait_running("eighth")) == [3]
    node.wait_event("GPURecovered", uuid)
    namespace.empty()
    wait_offered(node, *range(8))
    assert chart.pod()["status"]["containerStatuses"] == first_pod["status"]["containerStatuses"]

    chart.stop()
    assert not any(control.attached(gpus, minor) for minor in range(8))


@pytest.mark.cluster(gates=["DRADeviceTaints", "DRAPartitionableDevices"])
def test_taints_name_the_fault_spare_other_partitions_and_outlast_a_restart(make_gpus, start_driver, namespace, node):
    def taints():
        found = {name: device.get("taints") for name, device in node.devices().items() if name.startswith("gpu-")}
        return {name: {(t["key"], t.get("value"), t["effect"]) for t in each} for name, each in found.items() if each}

    gpus = make_gpus("h100:3")
    control.mig(gpus, 0, ["3g.40gb@0", "3g.40gb@4"])
    driver = start_driver(gpus, "flags: {migStrategy: mixed}\nversion: v1", EVICT)
    pods = {namespace.allocated(namespace.run(claim_pod(name, request(device_class=MIG))))[0]: name for name in "ab"}
    node.wait_allocatable(2)

    control.xid(gpus, 1, 13)
    control.xid(gpus, 2, 79)
    control.xid(gpus, 0, 54, start=4)
    namespace.wait_gone(pods["gpu-0-mig-3g40gb-9-4"])
    wait_for(lambda: len(taints().get("gpu-2", ())) == 2, "both taints of the lost GPU")
    node.wait_allocatable(1)
    expected = {
        "gpu-0-mig-3g40gb-9-4": {("gpu.nvidia.com/xid", "54", "NoExecute")},
        "gpu-2": {("gpu.nvidia.com/xid", "79", "NoExecute"), ("gpu.nvidia.com/gpu-lost", None, "NoExecute")},
    }
    wait_for(lambda: taints() == expected, "the taints")

    driver.kill()
    node.api.delete("resourceslices", None)
    driver.start()
    assert taints() == expected
    assert node.allocatable("nvidia.com/mig-3g.40gb") == 0
    assert namespace.phase(pods["gpu-0-mig-3g40gb-9-0"]) == "Running"

    with node.cordoned():
        control.reset(gpus, 2, patience=60)
    wait_for(lambda: "gpu-2" not in taints(), "the taints to go")
    node.wait_allocatable(2)
    control.xid(gpus, 1, 63)
    node.wait_event("GPUWarning", control.uuid_of(gpus, 1), "Reset it when it is idle")
    assert "gpu-1" not in taints()


@pytest.mark.cluster(gates=["ResourceHealthStatus"])
def test_a_fault_while_the_api_server_is_down_reaches_the_pod_and_may_evict_it(cluster, start_driver, namespace, node):
    def health(name):
        resources = namespace.pod(name)["status"]["containerStatuses"][0].get("allocatedResourcesStatus", [])
        return [each["health"] for resource in resources for each in resource.get("resources", [])]

    driver = start_driver("h100:3")
    uuids = [control.uuid_of(driver.gpus, minor) for minor in range(3)]
    # Kubelet 1.34 shows no health for a claim that was made from a template.
    namespace.create(claim("hit", on_gpu(uuids[0])), pod("hit", claims=["hit"]))
    namespace.run(claim("spared", on_gpu(uuids[1])), pod("spared", claims=["spared"]))
    namespace.wait_running("hit")
    namespace.run(legacy_pod("legacy"))
    for name in "hit", "spared":
        wait_for(lambda name=name: health(name) == ["Healthy"], f"the health of {name}", every=0.3)

    cluster.components["kube-apiserver"].kill()
    control.xid(driver.gpus, 0, 119)
    control.xid(driver.gpus, 2, 119)
    wait_for(lambda: len(metric_lines(driver, "dra_gpu_fault{", 'xid="119"')) == 2, "the faults", every=0.3)
    cluster.recover()

    wait_for(lambda: set(node.offered()) == {"gpu-1"}, "the slice to be written after all", every=0.3)
    node.wait_event("GPUUnhealthy", uuids[0], "XID 119")
    for name in "hit", "legacy":
        assert "--gpu-reset" in namespace.wait_event(name, "GPUFailed")
        wait_for(lambda name=name: health(name) == ["Unhealthy"], f"the health of {name}", every=0.3)
        assert "deletionTimestamp" not in namespace.pod(name)["metadata"]

    driver.stop()
    start_driver(driver.gpus, arguments=EVICT)
    for name in "hit", "legacy":
        namespace.wait_gone(name)
    assert namespace.phase("spared") == "Running"
    wait_for(lambda: health("spared") == ["Healthy"], "the health of spared", every=0.3)


@pytest.mark.long
def test_a_hung_call_costs_one_gpu_and_kubelet_gets_answers_when_all_hang(start_driver, namespace, node):
    driver = start_driver("h100:3")
    gpus, uuid = driver.gpus, control.uuid_of(driver.gpus, 1)
    wait_offered(node, 0, 1, 2)

    control.hang(gpus, gpu=1)
    assert namespace.gpus_in(namespace.run(claim_pod("meanwhile", on_gpu(control.uuid_of(gpus, 0))))) == [0]
    wait_for(lambda: set(node.offered()) == gpu_names(0, 2), "the hung GPU to leave", every=0.3)
    node.wait_allocatable(1)
    assert driver.log_lines(event="an NVML call has not returned", gpu=uuid)[0]["call"].startswith("nvmlDevice")
    assert driver.http_get("/readyz")[0] == 200

    # A call that opens a GPU is given 45 s, so first let the process that replaces the stuck one get to work.
    wait_for(
        lambda: control.xid(gpus, 2, 43) or metric_lines(driver, "dra_gpu_xids_total", '"43"'),
        "XIDs to be heard again",
        every=0.5,
    )
    control.hang(gpus)
    namespace.delete("meanwhile")
    wait_offered(node)
    assert driver.http_get("/healthz")[0] == driver.http_get("/metrics")[0] == 200
    status, reason = driver.http_get("/readyz")
    assert status == 503
    assert "does not return" in reason
    assert not node.ledger_entries()

    control.clear_faults(gpus)
    wait_offered(node, 0, 1, 2)
    driver.wait_ready()


def test_a_cordon_frees_gpus_for_a_reset_and_a_new_nvidia_driver_gets_new_specs(start_driver, namespace, node):
    driver = start_driver("h100:3", arguments=EVICT)
    gpus = driver.gpus
    namespace.run(claim_pod("kept", on_gpu(control.uuid_of(gpus, 0)), restartPolicy="Always"))
    assert control.attached(gpus, 1)
    with node.cordoned():
        control.reset(gpus, 1, patience=60)
    wait_for(lambda: control.attached(gpus, 1), "the idle GPU to be watched again")

    control.unload_driver(gpus)
    wait_offered(node)
    node.wait_event("NoGPUsOffered")
    assert driver.http_get("/readyz")[0] == 503

    control.upgrade_driver(gpus, "590.44.01")
    control.load_driver(gpus)
    wait_for(lambda: set(node.offered()) == gpu_names(0, 1, 2), "the GPUs to return", every=0.3)
    node.wait_allocatable(2)
    assert node.devices()["gpu-0"]["attributes"]["driverVersion"] == {"version": "590.44.1"}
    (spec,) = node.cdi_specs()
    wait_for(lambda: "libcuda.so.590.44.01" in spec.read_text(), "the spec to name the new libraries")
    namespace.restart_containers("kept")
    assert "590.44.01" in namespace.sh("kept", "cat /proc/self/mountinfo")


def test_odd_and_broken_boards_at_the_first_start_leave_the_rest_usable(make_gpus, start_driver, namespace, node):
    """Unified memory, no events, a GPU off the bus, and one whose discovery hangs."""
    gpus = make_gpus("rtx4090:1,h100:3,gb10:1")
    control.fail(gpus, "NOT_SUPPORTED", call="nvmlDeviceRegisterEvents", gpu=0)
    control.lose(gpus, 2)
    control.hang(gpus, call="nvmlDeviceGetName", gpu=3)
    driver = start_driver(gpus, wait=False)
    driver.wait_log("starting")
    wait_for(lambda: probe(driver, "/healthz") == 200, "the liveness probe", every=0.15)
    assert "nvmlDeviceGetName" in driver.wait_log("an NVML call has not returned")
    wait_offered(node, 0, 1, 4)

    assert "memory" not in node.devices()["gpu-4"].get("capacity", {})
    assert namespace.gpus_in(namespace.run(claim_pod("unified", on_gpu(control.uuid_of(gpus, 4))))) == [4]
    assert namespace.gpus_in(namespace.run(legacy_pod("legacy", 2))) == [0, 1]
    assert (declared_minors(namespace, "unified"), declared_minors(namespace, "legacy")) == ([4], [0, 1])
    control.clear_faults(gpus)


def test_no_pod_starts_on_a_node_whose_fabric_manager_is_late(make_gpus, start_driver, namespace, node):
    gpus = make_gpus("h100:2")
    control.set_fabric(gpus, "in-progress")
    driver = start_driver(gpus, wait=False)
    node.wait_event("NoGPUsOffered", "Fabric Manager")
    status, reason = driver.http_get("/readyz")
    assert (status, "error 802" in reason) == (503, True)
    for each in claim_pod("claim"), legacy_pod("legacy"):
        namespace.wait_pending(namespace.create(each))

    namespace.delete("legacy")
    control.set_fabric(gpus, "completed", gpu=1)
    driver.wait_ready()
    assert namespace.gpus_in(namespace.wait_running("claim")) == [1]
    control.set_fabric(gpus, "completed")
    assert namespace.gpus_in(namespace.run(legacy_pod("next"))) == [0]
