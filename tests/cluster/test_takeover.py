"""Taking a node over from NVIDIA's DRA driver and device plugin while their pods run."""

import shutil
import signal

import pytest

from dra_gpu.sim import control
from tests.cluster.manifests import claim_pod, legacy_pod, opaque, request
from tests.cluster.nvidia import NvidiaDevicePlugin, NvidiaDraDriver
from tests.nvidia_files import partition, whole_gpu
from tests.waiting import wait_for

LONG_SLICES = {
    "apiVersion": "resource.nvidia.com/v1beta1",
    "kind": "GpuConfig",
    "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}},
}
ALWAYS = {"restartPolicy": "Always"}


@pytest.fixture
def gpus(make_gpus):
    return make_gpus("h100:6")


@pytest.fixture
def their_driver(node, gpus):
    stand_in = NvidiaDraDriver(node, gpus)
    yield stand_in
    stand_in.stop()


@pytest.fixture
def their_plugin(node, gpus):
    stand_in = NvidiaDevicePlugin(node, gpus)
    yield stand_in
    stand_in.stop()


def pod_on(name, device, **options):
    return claim_pod(name, request(where=f"device.attributes['gpu.nvidia.com'].id == '{device}'"), **options, **ALWAYS)


def whole_gpus(gpus, *minors):
    return {f"gpu-{minor}": whole_gpu(control.uuid_of(gpus, minor)) for minor in minors}


def wait_unready(driver, text):
    driver.wait_log(text)
    status, body = driver.http_get("/readyz")
    assert status == 503
    assert text in body


def test_their_pods_keep_their_gpus_restart_and_are_cleaned_up_after(
    cluster, node, namespace, gpus, start_driver, their_driver, their_plugin
):
    uuids = [control.uuid_of(gpus, minor) for minor in range(6)]
    for minor in 3, 4:
        control.mig(gpus, minor, ["3g.40gb@4"])
    found, made = (control.show(gpus)["gpus"][minor]["migDevices"][0] for minor in (3, 4))
    hardware = whole_gpus(gpus, 0, 1, 2) | {
        "gpu-3-mig-3g40gb-9-4": partition(uuids[3], found["gpuInstance"], found["computeInstance"], found["uuid"]),
        "gpu-4-mig-3g40gb-9-4": partition(uuids[4], made["gpuInstance"], made["computeInstance"]),
    }
    cluster.run(gpus / "usr/bin/nvidia-smi", "compute-policy", "-i", uuids[1], "--set-timeslice", "3")
    cluster.run(gpus / "usr/bin/nvidia-smi", "-i", uuids[2], "-c", "EXCLUSIVE_PROCESS")
    their_driver.start(hardware, {"gpu-2": {"mpsControlDaemonID": "abc-12345"}})
    names = dict(zip(("plain", "sliced", "mps", "found", "made"), hardware, strict=True))
    for name, device in names.items():
        namespace.create(pod_on(name, device, config=[opaque(LONG_SLICES)] * (name == "sliced")))
    their_plugin.start([0])
    namespace.run(legacy_pod("legacy", **ALWAYS))
    for name in names:
        namespace.wait_running(name)
    their_slices, their_checkpoint = node.slices(), their_driver.checkpoint.read_bytes()

    driver = start_driver(gpus, wait=False)
    wait_unready(driver, "another DRA driver for gpu.nvidia.com is running")
    wait_unready(driver, "NVIDIA's device plugin is running")
    wait_for(lambda: not any(control.attached(gpus, minor) for minor in range(6)), "dra-gpu to close their GPUs")
    assert node.slices() == their_slices
    assert (node.allocatable(), node.ledger_entries()) == (1, [])

    their_driver.stop()
    their_plugin.stop(leave_sockets=True)
    driver.wait_ready()
    node.wait_event("TookOver", ": 6.")
    node.wait_event("GPUHeldTwice", uuids[0], namespace.pod("legacy")["metadata"]["uid"])
    node.wait_event("MPSDaemonLeft", "mps-control-daemon-abc-12345")
    wait_for(lambda: "gpu-5" in node.offered() and len(node.slices()) == 1, "our slice to replace theirs")
    assert "gpu-4" not in node.offered()
    node.wait_allocatable(2)  # the legacy pod's, and the one that is free
    assert namespace.gpus_in(namespace.run(legacy_pod("late-legacy"))) == [5]

    namespace.restart_containers("plain")
    assert (namespace.gpus_in("plain"), namespace.sh("plain", "echo $SPEC_BY")) == ([0], "nvidia")
    assert "SPEC_BY" in their_plugin.spec.read_text()
    specs = node.cdi_specs()
    for spec in specs:
        spec.unlink()
    wait_for(lambda: node.cdi_specs() == specs, "every spec to be back")
    namespace.restart_containers("legacy", "made")
    assert (namespace.gpus_in("legacy"), namespace.gpus_in("made"), len(namespace.caps_in("made"))) == ([0], [4], 2)
    assert [uuid for uuid in uuids if uuid in their_plugin.spec.read_text()] == [uuids[0]]
    during = control.show(gpus)["gpus"]
    assert (during[1]["timeSlice"], during[2]["computeMode"], during[4]["migDevices"]) == (
        3,
        "EXCLUSIVE_PROCESS",
        [made],
    )

    namespace.empty()
    wait_for(lambda: not node.ledger_entries() and not node.cdi_specs(), "every ledger entry and spec to go")
    after = control.show(gpus)["gpus"]
    assert (after[1]["timeSlice"], after[2]["computeMode"], after[4]["migMode"]) == (0, "DEFAULT", False)
    assert after[3]["migDevices"] == [found]

    # Their checkpoint still lists all five claims, and an administrator has made a partition like the one it names.
    driver.stop()
    control.mig(gpus, 4, ["3g.40gb@4"])
    shutil.rmtree(node.state_folder / "ledger")
    driver.start()
    assert driver.log_lines(event="the ledger is complete")[-1]["holders"] == 0
    assert their_driver.checkpoint.read_bytes() == their_checkpoint


def test_their_checkpoint_names_a_force_deleted_pods_board_after_minors_have_moved(
    cluster, node, namespace, gpus, start_driver, their_driver
):
    uuids = [control.uuid_of(gpus, minor) for minor in range(6)]
    their_driver.start(whole_gpus(gpus, 0, 1))
    namespace.create(pod_on("moved", "gpu-0"))
    namespace.run(pod_on("deleted", "gpu-1"))
    namespace.wait_running("moved")
    their_driver.stop(leave_sockets=True)
    control.swap_minors(gpus, 0, 2)

    cluster.components["kubelet"].send(signal.SIGSTOP)  # so that the container outlives its pod for as long as we need
    try:
        namespace.delete("deleted", force=True)
        driver = start_driver(gpus, arguments=["--pod-uid", "ours"], wait=False)
        driver.wait_log("the ledger is complete")
        wait_for(lambda: "gpu-5" in node.offered() and len(node.slices()) == 1, "our slice to replace theirs")
        assert len(node.ledger_entries()) == 2
        assert node.devices()["gpu-0"]["attributes"]["uuid"] == {"string": uuids[0]}
        wait_for(lambda: "gpu-1" not in node.offered(), "the deleted pod's GPU to be withdrawn")
    finally:
        cluster.components["kubelet"].send(signal.SIGCONT)
    wait_for(lambda: "gpu-1" in node.offered() and len(node.ledger_entries()) == 1, "the deleted pod's GPU to be free")
    assert not (node.state_folder / "dra.sock").exists()
    assert not cluster.path("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock").exists()
    namespace.restart_containers("moved")
    assert uuids[0] in namespace.sh("moved", "nvidia-smi -L")
    assert namespace.gpus_in("moved") == [2]


@pytest.mark.long
def test_we_stand_by_for_their_driver_but_not_for_our_own_successor(node, namespace, gpus, start_driver, their_driver):
    old = start_driver(gpus)
    new = start_driver(gpus, arguments=["--pod-uid", "successor"])
    namespace.run(claim_pod("ours"))
    assert old.http_get("/readyz")[0] == 200
    assert old.stop() == 0
    assert "another DRA driver" not in old.log() + new.log()

    (held,) = namespace.gpus_in("ours")
    first, second = sorted(set(range(6)) - {held})[:2]
    their_driver.start(whole_gpus(gpus, first, second), publish=False)
    wait_unready(new, "another DRA driver for gpu.nvidia.com is running")
    their_driver.publish()
    namespace.run(pod_on("theirs", f"gpu-{first}"))
    assert namespace.sh("theirs", "echo $SPEC_BY") == "nvidia"
    assert set(node.devices()) == {f"gpu-{first}", f"gpu-{second}"}

    # What they grant while no instance of ours runs is found at the next start, before anything is offered.
    their_driver.stop()
    new.wait_ready()
    new.stop()
    their_driver.start(whole_gpus(gpus, second))
    namespace.run(pod_on("unseen", f"gpu-{second}"))
    their_driver.stop()
    new.start()
    assert new.log_lines(event="the ledger is complete")[-1]["holders"] == 3
    node.wait_allocatable(3)
