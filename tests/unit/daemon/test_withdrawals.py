"""GPUs that are off offer on purpose: no new pod gets them, and nothing treats them as failed."""

import json

import pytest

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.orders import CORDON, Order
from dra_gpu.core.ledger.race import LONGEST_GRACE_SECONDS
from dra_gpu.core.withdrawal import Withdrawal
from dra_gpu.daemon.withdrawals import UNASKED_SECONDS
from dra_gpu.sim import control
from tests.simulated_hardware import OPENS_ALL, OPENS_EACH
from tests.unit.daemon.test_shim import counts, serving, until_listed
from tests.waiting import wait_for


def cordon(node, gpu, reason="fan"):
    order = Order(CORDON, gpu, reason, "first")
    node.cluster.node["metadata"]["annotations"][order.key] = order.value


def reported(node, minor):
    node.run("withdrawals", "labels")
    return json.loads(node.cluster.node["metadata"]["annotations"][ANNOTATION])["gpus"][minor]


def test_a_cordoned_gpu_is_in_no_slice_or_list_from_the_start_and_is_not_a_fault(node):
    node.cluster.dropped_fields = {"taints"}
    cordon(node, node.rig.uuids[0])
    daemon = node.start(evict=True)
    node.run("slices", "health events")
    until_listed(node, 1)
    assert list(node.cluster.devices()) == ["gpu-1"] and len(node.kubelet.lists["nvidia.com/gpu"]) == 1
    (withdrawal,) = reported(node, 0)["withdrawals"]
    assert withdrawal == {"kind": "gpu-cordoned", "message": "fan", "order": "first", "settled": True}
    assert reported(node, 0)["faults"] == [] and "withdrawals" not in reported(node, 1)
    assert daemon.state.problems() == [] and "GPUUnhealthy" not in daemon.events
    assert daemon.state.require().view.faults == ()


def test_each_writer_withdraws_for_itself_and_never_evicts(node):
    daemon, own = node.start(evict=True), [Withdrawal(None, "upgrade", "the driver is being replaced")]
    daemon.state.withdrawal_sources.append(lambda: own)
    cordon(node, "gpu-1")

    def taints():
        node.run("slices")
        return {
            name: [tuple(t.values())[:2] for t in d.get("taints", ())] for name, d in node.cluster.devices().items()
        }

    cordoned, upgrade = ("gpu.nvidia.com/gpu-cordoned", "NoSchedule"), ("gpu.nvidia.com/upgrade", "NoSchedule")
    assert taints() == {"gpu-0": [upgrade], "gpu-1": [cordoned, upgrade]}
    own.clear()
    assert taints() == {"gpu-0": [], "gpu-1": [cordoned]}


def test_pods_that_were_bound_just_before_a_cordon_still_start(node):
    daemon = serving(node)
    cordon(node, "gpu-0"), cordon(node, "gpu-1")
    node.run("shim", "allocatable")
    assert counts(node) == ("2", "0") and len(node.kubelet.healthy()) == 2
    assert node.claim("gpu-0").cdi_names
    legacy = node.cluster.bind(ids=(node.rig.uuids[1],))
    for _ in "init container", "main container":
        daemon.allocate(legacy)
        node.cluster.write_checkpoint()
        node.run("legacy pods")
    node.run("queue", "rescheduling")
    assert daemon.state.queue.waiters == ()
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    until_listed(node, 1)


@pytest.mark.parametrize(("version", "stays_open"), [(OPENS_ALL, True), (OPENS_EACH, False)])
def test_a_cordoned_gpu_is_closed_once_it_is_idle_unless_that_would_hide_the_xids_of_others(node, version, stays_open):
    control.upgrade_driver(node.rig.sim, version)
    node.rig.stop()
    node.rig.start()
    node.start()
    pod, _ = node.claim("gpu-0"), node.claim("gpu-1")
    cordon(node, "gpu-0")
    node.run("gpu handles")
    node.rig.until_watched(0)
    node.end(pod)
    for whole_node, expected in (
        (False, [stays_open, True]),
        (True, [False, not stays_open]),
        (False, [stays_open, True]),
    ):
        node.cluster.node["spec"]["unschedulable"] = whole_node
        node.run("gpu handles")
        wait_for(lambda expected=expected: [control.attached(node.rig.sim, minor) for minor in (0, 1)] == expected)
    node.rig.until_watched(1)


def is_settled(node):
    return reported(node, 0)["withdrawals"][0]["settled"]


@pytest.mark.parametrize("last", ["slices", "kubelet"])
def test_a_cordon_is_settled_only_once_the_slices_and_kubelet_both_obey_it(node, last):
    serving(node)
    cordon(node, "gpu-0")
    node.run("shim")

    def tell_kubelet():
        node.clock.sleep(LONGEST_GRACE_SECONDS)
        until_listed(node, 1)

    steps = {"slices": lambda: node.run("slices"), "kubelet": tell_kubelet}
    for name in sorted(steps, key=lambda name: name == last):
        assert not is_settled(node)
        steps[name]()
    assert is_settled(node) and node.run("withdrawals") is None


def test_a_cordon_is_settled_in_the_end_although_kubelet_cannot_be_asked(node):
    cordon(node, "gpu-0")
    node.start()
    node.kubelet.stop()
    node.run("slices")
    assert not is_settled(node)
    node.clock.sleep(UNASKED_SECONDS)
    assert is_settled(node)
    node.kubelet.start()


def test_a_legacy_pod_keeps_its_id_under_a_cordon_and_passes_it_to_nobody(node):
    daemon = serving(node)
    daemon.allocate(pod := node.cluster.bind(ids=(node.rig.uuids[0],)))
    node.cluster.write_checkpoint()
    pod.phase, pod.has_sandbox = "Running", True
    node.run("legacy pods", "ledger")
    cordon(node, "gpu-0")
    node.run("shim", "slices")
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    node.run("shim", "allocatable")
    assert counts(node) == ("2", "2")  # or the scheduler would count the pod against gpu-1
    assert is_settled(node) and reported(node, 0)["holders"] == {"count": 1, "pods": [pod.uid]}
    assert daemon.built.allocator.prefer("nvidia.com/gpu", node.rig.uuids, (), 1) == [node.rig.uuids[1]]

    with pytest.raises(TemporaryError, match="is cordoned"):  # as after a force-delete that we have yet to see
        daemon.built.allocator.allocate("nvidia.com/gpu", pod.ids)

    pod.deleting = True
    node.cluster.bind(ids=(node.rig.uuids[1],))
    until_listed(node, 1)  # with no grace, although a pod awaits admission
