"""GPUs that make-room keeps for a pod: off offer while its orders last, and never for longer."""

from dataclasses import replace

import pytest

from dra_gpu.core.kube.keep import KEEP, KEEP_FOR_LEGACY, LEASE_SECONDS, LONGEST_SECONDS
from dra_gpu.core.kube.orders import Order
from tests.unit.daemon.test_shim import until_listed
from tests.unit.daemon.test_withdrawals import cordon, reported


def keep(node, gpu, seconds=LEASE_SECONDS, verb=KEEP):
    order = Order(verb, gpu, "uid", "run", int(node.clock.time()) + seconds)
    node.cluster.node["metadata"]["annotations"][order.key] = order.value
    return order


def offered(node):
    node.run("kept gpus", "slices")
    return [name for name, device in node.cluster.devices().items() if not device.get("taints")]


def test_a_kept_gpu_comes_back_by_itself_and_a_cordon_stays(node):
    keep(node, "gpu-0"), keep(node, "gpu-1"), cordon(node, "gpu-1")
    daemon = node.start()
    assert offered(node) == [] and not daemon.state.require().view.closing & {node.rig.uuids[0]}
    until_listed(node)
    (answer,) = reported(node, 0)["withdrawals"]
    assert (answer["kind"], answer["order"], answer["settled"]) == ("gpu-kept", "run", True)

    node.clock.sleep(LEASE_SECONDS)
    assert offered(node) == ["gpu-0"]
    until_listed(node, 0)
    assert [each["kind"] for each in reported(node, 1)["withdrawals"]] == ["gpu-cordoned"]


@pytest.mark.parametrize("expires", [None, -1, LONGEST_SECONDS + 60, 10**400])
def test_an_order_without_a_near_end_keeps_nothing(node, expires):
    order = keep(node, "gpu-0", expires or 0)
    node.cluster.node["metadata"]["annotations"][order.key] = (order if expires else replace(order, expires=None)).value
    node.start()
    assert offered(node) == ["gpu-0", "gpu-1"]


def test_a_gpu_kept_for_a_legacy_pod_is_offered_to_that_api_alone(node):
    keep(node, "gpu-0", verb=KEEP_FOR_LEGACY)
    node.start()
    assert offered(node) == ["gpu-1"]
    until_listed(node, 0, 1)
    assert reported(node, 0)["withdrawals"][0]["settled"]


def test_the_end_of_an_order_wakes_the_other_loops(node):
    keep(node, "gpu-0")
    daemon = node.start()
    step = daemon.steps["kept gpus"]
    assert LEASE_SECONDS - 5 < step.run() <= LEASE_SECONDS
    seen = daemon.notifier.count
    assert step.run() and daemon.notifier.count == seen
    node.clock.sleep(LEASE_SECONDS)
    assert step.run() is None and daemon.notifier.count > seen
