"""The label nvidia.com/mig.config, served by the whole daemon."""

import pytest

from dra_gpu.core.config.model import Config
from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.errors import DeviceUnavailable
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.layouts.progress import ANSWERED_ANNOTATION, ORDER_LABEL, STATE_LABEL
from dra_gpu.daemon.layouts.manager import BINDING_SECONDS, FIRST_PAUSE, HANDOVER_SECONDS
from dra_gpu.kube.client import ApiError
from dra_gpu.kube.informer import Informer
from dra_gpu.sim import control
from tests.cluster.partitions import layout
from tests.unit.daemon.conftest import Node
from tests.unit.daemon.test_resets import answer, give
from tests.waiting import wait_for

BY_LABEL = Config(default_mig="label", mig_strategy="single")
HALVES = ["3g.40gb@0", "3g.40gb@4"]
FILE = "version: v1\nmig-configs:\n  mine:\n    - {devices: all, mig-enabled: true, mig-devices: {4g.40gb: 1}}\n"


@pytest.fixture
def node(request, tmp_path_factory, monkeypatch):
    node = Node(tmp_path_factory.mktemp("n"), getattr(request, "param", "h100:2"))
    monkeypatch.setattr(Informer, "start", lambda informer: node.informers.append(informer))
    yield node
    node.close()


def labels(node):
    return node.cluster.node["metadata"]["labels"]


def ask(node, name):
    labels(node)[ORDER_LABEL] = name
    return settle(node)


def settle(node):
    """Returns the state."""

    def is_off_offer():
        node.clock.sleep(BINDING_SECONDS)
        return node.run("node", "queue", "slices", "shim", "allocatable", "withdrawals") is None

    for _ in range(3):
        wait_for(is_off_offer, "the withdrawals to be confirmed")
        node.run("layouts", "health events")
    node.run("layouts", "slices")
    return labels(node).get(STATE_LABEL)


def layouts(node):
    return [layout(node.rig.sim, minor) for minor in range(len(node.rig.uuids))]


def offered(node):
    node.run("slices")
    return sorted(name for name, device in node.cluster.devices().items() if not device.get("taints"))


def told(node, reason):
    return [message for _, each, message in node.daemon.events.about if each == reason]


def reboot(node, **flags):
    node.stop(node.daemon)
    node.rig.stop()
    control.reboot(node.rig.sim)
    for pod in node.cluster.pods:
        pod.has_sandbox = False
    node.rig.start()
    node.start(BY_LABEL, **flags)


def test_each_gpu_changes_by_itself_and_a_held_one_after_its_pod(node):
    node.start(BY_LABEL)
    assert settle(node) is None and offered(node) == ["gpu-0", "gpu-1"]
    pod = node.claim("gpu-0")
    assert (ask(node, "all-3g.40gb"), layouts(node)) == ("pending", [None, HALVES])
    assert offered(node) == ["gpu-1-mig-3g40gb-9-0", "gpu-1-mig-3g40gb-9-4"]
    wait_for(lambda: node.run("shim") or len(node.kubelet.healthy() or ()) == 2, "`single` to serve the partitions")
    assert told(node, "MIGLayoutWaiting") == [
        "gpu-0 gets the MIG layout all-3g.40gb once it is no longer held by the claim with UID claim-1."
    ]
    node.end(pod)
    assert (settle(node), layouts(node)) == ("success", [HALVES, HALVES])
    assert told(node, "MIGLayoutApplied") == ["The MIG layout all-3g.40gb is in place on gpu-0, gpu-1."]
    assert not told(node, "ConfigWarning")
    with pytest.raises(DeviceUnavailable, match="no device 'gpu-1'"):
        node.claim("gpu-1")

    node.cluster.pods.clear()
    settle(node)
    node.cluster.writes.clear()
    assert settle(node) == "success" and node.cluster.writes == []
    control.mig(node.rig.sim, 1, ["7g.80gb"])
    wait_for(lambda: len(node.rig.gpu(1).mig.instances) == 1, "the change by hand to be seen")
    assert (settle(node), layouts(node)) == ("success", [HALVES, HALVES])


def test_a_gpu_changes_only_once_the_scheduler_has_stopped_choosing_it(node):
    node.start(BY_LABEL)
    settle(node)
    labels(node)[ORDER_LABEL] = "all-enabled"
    for _ in range(2):
        node.run("withdrawals", "layouts")
        node.clock.sleep(BINDING_SECONDS)
    assert layouts(node) == [None, None]
    assert node.claim("gpu-1").cdi_names
    assert (settle(node), layouts(node)) == ("pending", [[], None])


def test_a_gpu_that_matches_keeps_its_pods_and_a_label_can_be_taken_back(node):
    control.mig(node.rig.sim, 0, ["1g.10gb@5", "2g.20gb@2"])
    control.mig(node.rig.sim, 1, ["3g.40gb@4", "2g.20gb@2", "1g.10gb@0", "1g.10gb@1"])
    before = node.rig.shown(1)
    wait_for(lambda: node.rig.gpu(0).mig.instances and node.rig.gpu(1).mig.instances)
    node.start(BY_LABEL)
    node.claim("gpu-1-mig-3g40gb-9-4")
    assert ask(node, "all-balanced") == "success" and len(offered(node)) == 8
    assert ask(node, "all-disabled") == "pending" and offered(node) == ["gpu-0"]
    del labels(node)[ORDER_LABEL]
    assert settle(node) is None and len(offered(node)) == 5 and node.rig.shown(1) == before
    assert ANSWERED_ANNOTATION not in node.cluster.node["metadata"]["annotations"]


def test_a_label_that_changes_in_the_middle_of_a_change(node, monkeypatch):
    node.start(BY_LABEL)
    create, states = node.rig.hardware.create_partition, set()

    def relabel(*arguments):
        labels(node)[ORDER_LABEL] = "all-7g.80gb"
        node.run("layouts")
        states.add(labels(node)[STATE_LABEL])
        return create(*arguments)

    monkeypatch.setattr(node.rig.hardware, "create_partition", relabel)
    ask(node, "all-1g.10gb")
    assert (settle(node), layouts(node)) == ("success", [["7g.80gb@0"]] * 2)
    assert states == {"pending"} and len(told(node, "MIGLayoutApplied")) == 1


def test_success_is_not_written_for_a_label_that_has_just_changed_and_nothing_changes_under_it(node):
    daemon = node.start(BY_LABEL)
    labels(node)[ORDER_LABEL] = "all-disabled"
    node.run("node")
    labels(node)[ORDER_LABEL] = "all-enabled"
    daemon.steps["layouts"].run()  # its informer still has the first
    assert STATE_LABEL not in labels(node)
    assert ask(node, "all-disabled") == "success"
    labels(node)[ORDER_LABEL], node.cluster.refusals["node"] = "all-enabled", 503
    for _ in range(3):
        daemon.state.settled = frozenset(node.run("node") or daemon.state.require().view.withdrawals)
        node.clock.sleep(BINDING_SECONDS)
        with pytest.raises(ApiError):
            node.run("layouts")
    assert layouts(node) == [None, None]


def test_bad_names_and_files_change_nothing_and_the_last_good_file_outlives_a_reboot(node, tmp_path):
    (file := tmp_path / "config.yaml").write_text("version: v2\n")
    node.start(BY_LABEL, mig_parted_file=file)
    assert ask(node, "all-enabled") == "failed" and "file is unusable" in told(node, "MIGLayoutFailed")[-1]
    file.write_text(FILE)
    assert (ask(node, "mine"), layouts(node)) == ("success", [["4g.40gb@0"]] * 2)
    assert ask(node, "mien") == "failed" and "all-1g.20gb, mine." in told(node, "MIGLayoutFailed")[-1]
    node.run("labels")
    assert "there is no layout 'mien'" in node.cluster.node["metadata"]["annotations"][ANNOTATION]
    file.write_text(FILE.replace("gb: 1", "gb: 2"))
    assert ask(node, "mine") == "failed" and "2 x 4g.40gb do not fit" in told(node, "MIGLayoutFailed")[-1]
    assert len(offered(node)) == 2 and layouts(node) == [["4g.40gb@0"]] * 2

    file.write_text(FILE)
    settle(node)
    file.write_text(FILE.replace("devices: all", "devices: some"))
    assert settle(node) == "success"
    reboot(node, mig_parted_file=file)
    assert (settle(node), layouts(node)) == ("success", [["4g.40gb@0"]] * 2)
    (message,) = told(node, "InvalidConfig")
    assert message.startswith(f"{file}:4: mig-configs.mine[0].devices: expected all") and "last good" in message


@pytest.mark.parametrize(("then", "start"), [("all-3g.40gb", 4), ("all-7g.80gb", None)])
def test_after_a_reboot_the_layout_does_not_wait_for_pods_that_wait_for_it(node, then, start):
    node.start(BY_LABEL)
    ask(node, "all-3g.40gb")
    pod = node.claim("gpu-0-mig-3g40gb-9-4")
    ask(node, then)
    reboot(node)
    assert layouts(node) == [None, None] and offered(node) == []
    node.cluster.down.add("runtime")  # so the pod may be running
    assert (settle(node), layouts(node)[0]) == ("pending", None)
    node.cluster.down.clear()
    assert (settle(node), layouts(node)[0]) == ("success", HALVES if start else ["7g.80gb@0"])
    if start:
        node.daemon.prepare(pod)


def test_a_failure_stays_with_its_gpu_and_is_tried_again(node):
    control.mig(node.rig.sim, 0, ["1g.10gb@0", "1g.10gb@1"])
    control.add_process(node.rig.sim, 0, 1, start=1)
    wait_for(lambda: node.rig.gpu(0).mig.instances)
    node.start(BY_LABEL)
    assert (ask(node, "all-3g.40gb"), layouts(node)) == ("failed", [["1g.10gb@0", "1g.10gb@1"], HALVES])
    assert "gpu-0: it has a process" in told(node, "MIGLayoutFailed")[-1]
    control.remove_processes(node.rig.sim, 0)
    control.fail(node.rig.sim, "INSUFFICIENT_RESOURCES", call="nvmlGpuInstanceCreateComputeInstance", gpu=0)
    node.clock.sleep(10 * FIRST_PAUSE)
    assert settle(node) == "failed" and "INSUFFICIENT_RESOURCES" in told(node, "MIGLayoutFailed")[-1]
    assert offered(node) == ["gpu-1-mig-3g40gb-9-0", "gpu-1-mig-3g40gb-9-4"]
    control.clear_faults(node.rig.sim)
    node.clock.sleep(60 * FIRST_PAUSE)
    assert (settle(node), layouts(node)) == ("success", [HALVES, HALVES])
    control.lose(node.rig.sim, 1)
    node.rig.until_faults({1: {"gpu-lost"}})
    assert settle(node) == "failed"


@pytest.mark.parametrize("node", ["a30:1,l4:1"], indirect=True)
def test_an_ampere_card_is_reset_to_change_its_mode(node):
    node.start(parse_config(b"gpus: [{mig: label}]", "f", {}), default_layout="all-2g.12gb")
    assert (settle(node), layouts(node)) == ("success", [["2g.12gb@0", "2g.12gb@2"], None])
    assert (ask(node, "all-disabled"), layouts(node)) == ("success", [None, None])
    assert offered(node) == ["gpu-0", "gpu-1"]


@pytest.mark.parametrize("node", ["a30:1"], indirect=True)
def test_a_gpu_whose_reset_for_a_layout_failed_is_not_offered_when_the_label_goes(node):
    control.set_reset(node.rig.sim, "fails")
    node.start(BY_LABEL)
    assert ask(node, "all-2g.12gb") == "failed"
    del labels(node)[ORDER_LABEL]
    assert settle(node) is None and offered(node) == []
    node.run("conditions")
    assert [each["type"] for each in node.cluster.node["status"]["conditions"]] == ["GPURebootRequired"]
    assert ask(node, "all-2g.12gb") == "failed" and not layouts(node)[0]
    control.set_reset(node.rig.sim, "works")
    give(node, "again")
    assert answer(node) == ("done", "")
    assert settle(node) == "success" and len(offered(node)) == 2


@pytest.mark.parametrize("node", ["a100-80gb:1"], indirect=True)
def test_an_ampere_board_that_cannot_be_reset_alone_changes_at_the_next_reboot(node):
    control.set_virtualization(node.rig.sim, 0, "passthrough")
    node.start(BY_LABEL)
    assert ask(node, "all-3g.40gb") == "failed" and "eboot" in told(node, "MIGLayoutFailed")[-1]
    assert offered(node) == []
    assert (ask(node, "all-disabled"), layouts(node)) == ("success", [None])
    ask(node, "all-3g.40gb")
    reboot(node)
    assert (settle(node), layouts(node)) == ("success", [HALVES])


def test_without_the_opt_in_the_label_gets_an_event_and_nothing_else(node):
    node.start()
    assert ask(node, "all-disabled") is None and not told(node, "MIGLayoutIgnored")
    assert (ask(node, "all-1g.10gb"), layouts(node), offered(node)) == (None, [None, None], ["gpu-0", "gpu-1"])
    (message,) = told(node, "MIGLayoutIgnored")
    assert "migManager.enabled=true" in message


def test_dra_gpu_stands_aside_for_nvidias_manager_but_not_for_a_tenants_copy(node, monkeypatch):
    container = {"image": "nvcr.io/nvidia/cloud-native/k8s-mig-manager:v0.15.0"}
    metadata = {"uid": "m", "name": "m", "namespace": "n", "labels": {"app": "nvidia-mig-manager"}}
    pods, get = [{"metadata": metadata, "spec": {"containers": [container]}}], node.cluster.get
    monkeypatch.setattr(node.cluster, "get", lambda p, **q: {"items": pods} if p == "/api/v1/pods" else get(p, **q))
    node.start(BY_LABEL)
    assert ask(node, "all-disabled") == "success"
    container["securityContext"] = {"privileged": True}
    labels(node)[STATE_LABEL] = "rebooting"
    assert (ask(node, "all-enabled"), offered(node)) == ("rebooting", ["gpu-0", "gpu-1"])
    assert "NVIDIA's MIG manager runs" in told(node, "MIGLayoutIgnored")[0]
    pods.clear()
    node.run("slices", "layouts")
    assert (labels(node)[STATE_LABEL], layouts(node)) == ("pending", [None, None])
    node.clock.sleep(HANDOVER_SECONDS)
    assert (settle(node), layouts(node)) == ("success", [[], []])
