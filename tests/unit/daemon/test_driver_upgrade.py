"""The daemon while the GPU Operator replaces the NVIDIA driver."""

import pytest

from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.driver_upgrade import CLOSED, LONGEST_SECONDS, upgrade_labels
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.objects import Node
from dra_gpu.daemon.driver_upgrade import SCAN_SECONDS
from dra_gpu.node.gpu import children, time_slice
from dra_gpu.sim import control
from tests.operator_labels import COMPONENTS, OLDEST, PAUSED, STATE, deploy_labels
from tests.unit.daemon.test_leftovers import time_slice as time_sliced
from tests.waiting import wait_for

VALIDATOR = "nvidia.com/gpu.deploy.operator-validator"


@pytest.mark.parametrize(
    ("labels", "cordoned", "closes"),
    [
        *((deploy_labels(components, PAUSED), False, True) for components in COMPONENTS.values()),
        *((deploy_labels(components, "true"), True, False) for components in COMPONENTS.values()),
        ({VALIDATOR: f"custom_{PAUSED}"}, False, True),
        ({VALIDATOR: "paused-for-mig-change"}, False, False),
        ({"example.com/monitor": PAUSED}, False, False),
        ({STATE: "pod-restart-required"}, True, True),
        ({STATE: "pod-restart-required"}, False, False),
        # Jobs may take days to end, and the validator may need a GPU from us.
        *(({STATE: state}, True, False) for state in ("wait-for-jobs-required", "validation-required")),
        ({STATE: "upgrade-failed"}, True, False),
    ],
)
def test_which_labels_announce_an_upgrade(labels, cordoned, closes):
    assert bool(upgrade_labels(Node("uid", labels, {}, {}, {}, cordoned, "v1.34.3"))) == closes


def label(node, labels):
    node.cluster.node["metadata"]["labels"] |= labels
    node.run("driver upgrade")


def processes(node):
    return [child for child in node.rig.hardware._supervisor._children if not child.gone]


def offered(node):
    return {name for name, device in node.cluster.devices().items() if not device.get("taints")}


def pause(node):
    label(node, deploy_labels(OLDEST, PAUSED))
    wait_for(lambda: node.rig.hardware.state().problem == CLOSED and not processes(node), "NVML to close")


def wait_open(node):
    wait_for(lambda: node.rig.hardware.state().problem is None, "NVML to open")


def resume(node):
    label(node, deploy_labels(OLDEST, "true"))
    wait_open(node)


def reported(node, seconds=0):
    node.clock.sleep(SCAN_SECONDS)
    node.run("upgrade events")
    node.clock.sleep(seconds)
    node.run("upgrade events")
    found = [each for each in node.daemon.events.about if each[1].startswith("DriverUpgrade")]
    node.daemon.events.about.clear()
    return found


def test_nothing_opens_the_driver_and_undoing_waits_for_the_end(node, monkeypatch):
    node.start(Config())
    node.daemon.prepare(pod := node.cluster.bind(claim=node.cluster.new_claim("gpu-0", config=time_sliced("Long"))))
    control.xid(node.rig.sim, 1, 119)  # so that this GPU is probed
    wait_for(node.rig.faults, "the fault")
    pause(node)

    started = []
    with monkeypatch.context() as patch:
        patch.setattr(children, "Child", lambda *given: started.append(given))
        patch.setattr(time_slice, "run_nvidia_smi", lambda *given: started.append(given))
        node.end(pod)
        node.run("node", "ledger", "leftovers", "slices")
        with pytest.raises(TemporaryError, match="GPU Operator is replacing"):
            node.rig.hardware.refresh(node.rig.uuids[0])
        control.unload_driver(node.rig.sim)
        wait_for(lambda: node.rig.hardware._store._known.discovery.unloaded, "the unload to be noticed")
        control.load_driver(node.rig.sim)
        wait_for(lambda: not node.rig.hardware._store._known.discovery.unloaded, "the load to be noticed")
    assert (started, offered(node), list(node.daemon.specs.folder.glob("*.yaml"))) == ([], set(), [])
    assert [entry.state for entry in node.daemon.ledger.read()] == ["releasing"]

    resume(node)
    node.rig.until_faults({})  # the same version was loaded again, which has reset the GPU
    node.run("ledger", "slices")
    assert (node.daemon.ledger.read(), offered(node)) == ((), {"gpu-0", "gpu-1"})


def test_a_setting_is_put_back_if_the_module_was_not_unloaded_after_all(node):
    node.start()
    node.daemon.prepare(pod := node.cluster.bind(claim=node.cluster.new_claim("gpu-0", config=time_sliced("Long"))))
    pause(node)
    node.end(pod)
    assert node.rig.shown(0)["timeSlice"] == 3
    resume(node)
    node.run("ledger")
    assert (node.rig.shown(0)["timeSlice"], node.daemon.ledger.read()) == (0, ())


def test_labels_left_paused_stop_counting_also_across_a_restart_and_hide_no_later_upgrade(node):
    first = node.start()
    pause(node)
    node.clock.sleep(LONGEST_SECONDS - 60)
    node.stop(first)
    node.start()
    assert (node.run("driver upgrade"), reported(node)) == (pytest.approx(60, abs=5), [])

    node.clock.sleep(60)
    assert node.run("driver upgrade") is None
    wait_open(node)
    ((_, reason, message),) = reported(node)
    assert reason == "DriverUpgradeStalled" and "gpu.deploy.container-toolkit" in message
    node.run("labels")
    assert message in node.cluster.node["metadata"]["annotations"][ANNOTATION], "an Event expires within an hour"

    node.cluster.node["spec"]["unschedulable"] = True
    label(node, {STATE: "pod-restart-required"})
    wait_for(lambda: node.rig.hardware.state().problem == CLOSED, "NVML to close")
    label(node, {STATE: "validation-required"})
    wait_open(node)


def test_a_start_without_the_api_server_goes_by_the_labels_last_seen(node, monkeypatch):
    first = node.start()
    pause(node)
    node.stop(first)
    node.rig.hardware.keep_nvml_closed(None)
    built = node.start(leads=False).built

    def refuse():
        raise TemporaryError("the API server is down")

    monkeypatch.setattr(built.node.informer, "list_uncached", refuse)
    built.upgrade.before_first_discovery()
    with pytest.raises(TemporaryError, match="GPU Operator"):
        node.rig.hardware.require_open()


def add_process(node, pid, command, device, cgroup="0::/system.slice/some.service"):
    folder = node.rig.machine.proc / str(pid)
    (folder / "fd").mkdir(parents=True)
    (folder / "fd/0").symlink_to("/dev/null")
    (folder / "fd/7").symlink_to(device)
    (folder / "comm").write_text(f"{command}\n")
    (folder / "cgroup").write_text(f"{cgroup}\n")


def test_whoever_holds_the_module_is_named_once(node):
    node.start()
    claimant, monitor = node.claim("gpu-0"), node.cluster.bind()
    monitor.uid = "0a1b2c3d-1111-2222-3333-444455556666"
    slices = f"0::/kubepods.slice/kubepods-pod{monitor.uid.replace('-', '_')}.slice/cri-containerd-1.scope"
    add_process(node, 101, "nvtop\x1b", "/dev/nvidia1")
    add_process(node, 102, "dcgm-exporter", "/run/nvidia/driver/dev/nvidiactl", slices)
    add_process(node, 103, "vim", "/home/dev/nvidia-notes")
    for module, holder in ("nvidia", "nvidia_uvm"), ("nvidia", "nvidia_modeset"), ("nvidia_modeset", "nvidia_drm"):
        (node.rig.machine.sys / "module" / module / "holders" / holder).mkdir(parents=True)
    assert reported(node, 10) == []

    # The driver pod's own daemons may have it open in this state, so only holders of GPUs count.
    node.cluster.node["spec"]["unschedulable"] = True
    label(node, {STATE: "pod-restart-required"})
    assert reported(node) == []
    ((subject, reason, message),) = reported(node, 10)
    assert (subject, reason) == (claimant.uid, "DriverUpgradeBlocked") and "pods with claims" in message

    pause(node)
    assert sorted((subject, message.partition(",")[0]) for subject, _, message in reported(node, 10)) == [
        (monitor.uid, "The process 102 ('dcgm-exporter') of this pod has a GPU open"),
        ("node", "The kernel module nvidia_drm is loaded"),
        ("node", "The process 101 ('nvtop\\x1b') on the host has a GPU open"),
    ]
    assert reported(node, 10) == []
