"""`enforce: cgroup` in the whole daemon, on a stand-in for cgroup v2. tests/cluster has the real hook and cgroups."""

import hashlib
import itertools
import json
import shutil

import pytest

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.ledger.race import LONGEST_GRACE_SECONDS
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.daemon.limits import PROBE_SECONDS, RESTORE_SECONDS
from dra_gpu.kube.informer import Informer
from dra_gpu.node.limits.hook import LimitHook
from dra_gpu.sim import control
from dra_gpu.sim.machine import simulated_machine
from tests.memory_limits import NEW_DRIVER, CgroupTree, limits_on
from tests.simulated_hardware import Rig
from tests.small_nodes import config
from tests.unit.daemon import conftest
from tests.unit.model.world import NODE
from tests.waiting import wait_for

# gpu-0 has eight shares or four replicas.
CONFIG = """
sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4, devices: 1}]}}
gpus: [{select: "device.attributes['gpu.nvidia.com'].minor == 0", shares: 8, enforce: cgroup}, {exclude: true}]
"""
SHARES = [f"gpu-0-limited-share-{slot}-of-8" for slot in range(1, 9)]
POD = "/kubepods/besteffort/pod3f6c1b2e-0000-4000-8000-00000000000a"
_numbers = itertools.count()


class LimitableRig(Rig):
    def create(self, gpus):
        super().create(gpus, driver_version=NEW_DRIVER)
        control.set_persistence(self.sim, True)
        self.cgroups = CgroupTree(self.sim)
        self.machine = simulated_machine(self.sim)
        return self


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(conftest, "Rig", LimitableRig)
    monkeypatch.setattr(LimitHook, "listen", lambda hook, on_request: hook.make_folder())
    node = conftest.Node(tmp_path_factory.mktemp("n"))
    monkeypatch.setattr(Informer, "start", lambda informer: node.informers.append(informer))
    yield node
    node.close()


def start(node, text=CONFIG):
    node.start(config(text))
    node.run("limits")


def usable_mib(node):
    gpu = node.rig.gpu(0)
    assert gpu.reserved_bytes > 0
    return (gpu.memory_bytes - gpu.reserved_bytes) >> 20


def hooks_of(node, pod):
    """The arguments after the script, of each limit hook that the runtime would run for the pod's container."""
    specs = [json.loads(path.read_text().partition("\n")[2]) for path in (node.cluster.folder / "cdi").glob("*.yaml")]
    devices = {f"{spec['kind']}={each['name']}": each["containerEdits"] for spec in specs for each in spec["devices"]}
    return [hook["args"][4:] for name in pod.cdi_names for hook in devices[name].get("hooks", ())]


def ask(node, cgroup, holder, device, gpus):
    folder, name = node.daemon.settings.state_folder / "limits/requests", next(_numbers)
    (folder / f"{name}.request").write_text(f"{holder} {device} {gpus} {cgroup}\n")
    node.run("limits")
    return (folder / f"{name}.answer").read_text().strip()


def start_container(node, *pods, enabled=None):
    """One container with the devices of all these pods. Returns its cgroup, and what each hook was told."""
    cgroup = node.rig.cgroups.make(f"{POD}/container-{next(_numbers)}", enabled)
    return cgroup, [ask(node, cgroup, *hook[2:]) for pod in pods for hook in hooks_of(node, pod)]


def legacy(node, *slots):
    pod = node.cluster.bind(ids=tuple(f"{node.rig.uuids[0]}::{slot}" for slot in slots))
    node.daemon.allocate(pod)
    node.cluster.write_checkpoint()
    node.run("legacy pods", "queue", "ledger")
    return pod


def shares_on_offer(node):
    snapshot = node.daemon.state.require()
    devices = [d for each in desired_slices(snapshot.slices_view, snapshot.features, NODE) for d in each["devices"]]
    shares = [device for device in devices if device["attributes"]["type"]["string"] == "share"]
    says = {device["attributes"]["enforcement"]["string"] for device in shares}
    free = [device["name"] for device in shares if not device.get("taints")]
    assert says == {"cgroup"} if free else "cgroup" not in says
    return free


@pytest.mark.parametrize("dmem", [False, True], ids=["misc", "dmem"])
def test_a_container_gets_the_sum_of_the_shares_that_it_has_and_no_more(node, dmem):
    if dmem:
        node.rig.cgroups.use_dmem()
    start(node)
    share, cgroups = usable_mib(node) // 8, node.rig.cgroups
    three, one = node.claim(*SHARES[:3]), node.claim(SHARES[3])
    (first, answers), (second, _) = start_container(node, three), start_container(node, three, one)
    assert answers == ["ok"] * 3
    assert ask(node, first, *hooks_of(node, three)[0][2:]) == "ok"  # as when both instances answer
    assert limits_on(node.rig.sim) == {first: 3 * share, second: 4 * share}

    cgroups.allocate(first, 4_000_001, 2 * share)
    cgroups.allocate(cgroups.make(f"{first}/nested"), 4_000_002, share)
    with pytest.raises(TemporaryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        cgroups.allocate(first, 4_000_003, 1)
    cgroups.allocate(second, 4_000_003, 4 * share)


def test_replicas_add_up_too_and_one_too_small_is_refused(node):
    start(node, CONFIG.replace("replicas: 4", "replicas: 100"))
    with pytest.raises(InputError, match="too small"):
        legacy(node, 0)
    cgroup, answers = start_container(node, legacy(node, 1, 2, 3))
    assert answers == ["ok"] and limits_on(node.rig.sim) == {cgroup: 3 * usable_mib(node) // 100}


def test_a_claim_that_is_too_small_is_refused(node):
    start(node, CONFIG.replace("shares: 8", "shares: 128"))
    with pytest.raises(InputError, match="at least 256 MiB"):
        node.claim("gpu-0-limited-share-1-of-128")
    assert not node.daemon.ledger.read()


def older_driver(rig):
    control.upgrade_driver(rig.sim, "595.45.04")
    wait_for(lambda: (found := rig.hardware.state()).inventory.driver_version == "595.45.04" and not found.problem)


LACKS = {
    "driver 615 or later, and this node has 595.45.04": older_driver,
    "needs cgroup v2": lambda rig: (rig.cgroups.root / "cgroup.subtree_control").unlink(),
    "controller misc": lambda rig: rig.cgroups.offer("cpu"),
    "controller dmem": lambda rig: (rig.cgroups.use_dmem(), rig.cgroups.offer("cpu misc")),
    "persistence mode": lambda rig: control.set_persistence(rig.sim, False),
    "NVML_ERROR_NOT_SUPPORTED": lambda rig: control.fail(rig.sim, "NOT_SUPPORTED", call="nvmlDeviceSetMemoryLimits_v1"),
    "NVML_ERROR_NOT_FOUND": lambda rig: control.fail(rig.sim, "NOT_FOUND", call="nvmlDeviceGetMemoryLimits_v1"),
}


@pytest.mark.parametrize("reason", LACKS)
def test_a_node_that_cannot_limit_says_why_and_serves_no_share(node, reason):
    LACKS[reason](node.rig)
    start(node)
    node.run("health events", "shim")
    (event,) = (message for _, why, message in node.daemon.events.about if why == "MemoryLimitsUnavailable")
    assert reason in event and "no nvidia.com/gpu on gpu-0 or shared.gpu.nvidia.com on gpu-0" in event
    assert shares_on_offer(node) == []
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    node.run("shim")
    wait_for(lambda: (ids := node.kubelet.healthy()) is not None and not ids, "a list without healthy replicas")
    with pytest.raises(TemporaryError, match=reason):
        legacy(node, 0)
    with pytest.raises(TemporaryError, match=reason):
        node.claim(SHARES[0])
    assert not list((node.cluster.folder / "cdi").glob("*.yaml"))
    assert not limits_on(node.rig.sim) and not list(node.rig.cgroups.root.glob("dra-gpu-*"))


def test_shares_are_offered_only_after_a_probe_which_a_restart_remembers(node):
    node.start(config(CONFIG))
    node.run("health events")
    assert shares_on_offer(node) == [] and "MemoryLimitsUnavailable" not in node.daemon.events
    node.run("limits")
    assert shares_on_offer(node) == SHARES

    node.stop(node.daemon)
    node.start(config(CONFIG))
    assert shares_on_offer(node) == SHARES
    node.run("limits")
    control.set_persistence(node.rig.sim, False)
    node.clock.sleep(PROBE_SECONDS)
    node.run("limits")
    assert shares_on_offer(node) == []


def test_a_hook_is_refused_unless_its_limit_will_hold(node):
    start(node)
    pod = node.claim(SHARES[0])
    ((_, _, holder, device, gpu),), cgroups = hooks_of(node, pod), node.rig.cgroups
    # The NVIDIA driver would take this limit and read it back, and charge the memory to the pod's cgroup.
    assert f"controller misc, which /sys/fs/cgroup{POD}/" in start_container(node, pod, enabled="cpu")[1][0]
    assert "no pod's cgroup" in ask(node, cgroups.make("/system.slice/containerd.service"), holder, device, gpu)
    for wrong in ("nobody", device, gpu), (holder, "nothing", gpu), (holder, device, node.rig.uuids[1]):
        assert "the ledger has no share" in ask(node, cgroups.make(f"{POD}/container"), *wrong)
    assert not limits_on(node.rig.sim)

    control.fail(node.rig.sim, "NO_PERMISSION", call="nvmlDeviceSetMemoryLimits_v1")
    assert "NVML_ERROR_NO_PERMISSION" in start_container(node, pod)[1][0]
    node.run("limits")
    assert shares_on_offer(node) == []


def test_limits_come_back_after_a_driver_reload_and_are_forgotten_with_their_containers(node):
    start(node)
    cgroup, _ = start_container(node, node.claim(*SHARES[:2]))
    before = limits_on(node.rig.sim)
    node.stop(node.daemon)
    control.upgrade_driver(node.rig.sim, "620.70.06")
    wait_for(lambda: (found := node.rig.hardware.state()).inventory.driver_version == "620.70.06" and not found.problem)
    assert before and not limits_on(node.rig.sim)
    start(node, "gpus: []")
    assert limits_on(node.rig.sim) == before

    shutil.rmtree(node.rig.cgroups.root / cgroup[1:])
    node.clock.sleep(RESTORE_SECONDS)
    node.run("limits")
    assert not list(node.daemon.settings.state_folder.glob("limits/containers/*"))


def test_a_pod_is_told_when_its_limit_cannot_be_kept(node):
    start(node)
    pod = node.cluster.bind(claim=node.cluster.new_claim(SHARES[0]))
    pod.uid = POD.rpartition("/pod")[2]
    node.daemon.prepare(pod)
    start_container(node, pod)
    control.set_persistence(node.rig.sim, False)
    node.clock.sleep(RESTORE_SECONDS)
    node.run("limits")
    assert [about for about, reason, _ in node.daemon.events.about if reason == "GPUMemoryLimitLost"] == [pod.uid]
    node.run("limits")
    assert node.daemon.state.require().view.lacks_limits(node.rig.uuids[0]), "or `status` would say ok for minutes"


def test_a_claim_that_was_allocated_with_a_limit_is_not_served_without_one(node):
    start(node, CONFIG.replace(", enforce: cgroup", ""))
    with pytest.raises(TemporaryError, match="has no device"):
        node.claim(SHARES[0])
    assert node.run("limits") is None and not (node.daemon.settings.state_folder / "limits").exists()


@pytest.mark.parametrize("loss", ["rewritten by release 0.1.0", "lost"])
@pytest.mark.parametrize("api", ["dra", "legacy"])
def test_a_holder_keeps_its_limit_when_its_entry_is(node, api, loss):
    start(node)
    pod = node.claim(*SHARES[:2]) if api == "dra" else legacy(node, 0)
    pod.phase, pod.has_sandbox = "Running", True
    node.run("limits")
    node.stop(node.daemon)
    (record,) = node.daemon.settings.state_folder.glob("ledger/*.holder")
    body = record.read_bytes().split(b" ", 2)[2].strip()
    assert json.loads(body)["injection"] == "plain"  # for which that release writes no spec
    shutil.rmtree(node.cluster.folder / "cdi")
    if loss == "lost":
        shutil.rmtree(record.parent)
    else:
        older = body.replace(b',"cgroup":true', b"")
        assert older != body
        record.write_bytes(b"1 %s %s\n" % (hashlib.sha256(older).hexdigest().encode(), older))

    start(node)
    cgroup, _ = start_container(node, pod)
    assert limits_on(node.rig.sim)[cgroup] in (usable_mib(node) // 4, usable_mib(node) // 8 * 2)
