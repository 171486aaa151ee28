"""The device lists that kubelet gets, and the counts that the scheduler sees on the Node."""

import pytest

from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.ledger.race import COOLING_SECONDS, LONGEST_GRACE_SECONDS
from dra_gpu.daemon.deviceplugin.allocatable import CONFIRM_TRIES
from dra_gpu.daemon.instance import PLUGIN_ABSENCE_SECONDS
from dra_gpu.daemon.ledger.reconciler import SPECS_WAIT_SECONDS
from tests.unit.model.world import RESOURCE
from tests.waiting import wait_for


def until_listed(node, *minors):
    node.run("shim")
    wait_for(lambda: node.kubelet.healthy() == {node.rig.uuids[minor] for minor in minors}, "the device list")


def counts(node):
    status = node.cluster.node["status"]
    return status["capacity"].get(RESOURCE), status["allocatable"].get(RESOURCE)


def sockets(node):
    return list(node.cluster.folder.glob("device-plugins/dra-gpu-*.sock"))


def serving(node):
    daemon = node.start()
    until_listed(node, 0, 1)
    node.run("allocatable")
    assert counts(node) == ("2", "2")
    return daemon


def test_a_claimed_gpu_leaves_the_count_first_and_the_list_after_a_grace(node):
    serving(node)
    node.claim("gpu-0")
    node.run("shim", "allocatable")
    assert counts(node) == ("2", "1") and len(node.kubelet.healthy()) == 2
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    until_listed(node, 1)


def test_the_count_rises_only_after_kubelet_has_confirmed_the_list(node):
    serving(node)
    pod = node.claim("gpu-0")
    node.run("shim", "allocatable")
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    until_listed(node, 1)
    node.end(pod)
    node.run("shim", "allocatable")
    assert counts(node) == ("2", "1")  # the scheduler may be giving the GPU to the next claim

    node.kubelet.lagging = True
    node.clock.sleep(COOLING_SECONDS)
    until_listed(node, 0, 1)
    lists = len(node.kubelet.lists[RESOURCE])
    node.run(*["allocatable"] * CONFIRM_TRIES)
    assert counts(node) == ("2", "1")
    wait_for(lambda: len(node.kubelet.lists[RESOURCE]) > lists, "the list to be sent again")

    node.kubelet.lagging = False
    node.run("allocatable")
    assert counts(node) == ("2", "2")


def test_a_count_that_is_right_or_on_its_way_is_not_patched_again(node):
    daemon = serving(node)
    node.run("allocatable")
    node.cluster.writes.clear()
    node.run("allocatable")
    assert node.cluster.writes == []

    node.claim("gpu-0")
    node.run("shim")
    daemon.run("allocatable", "allocatable")  # without the informer catching up in between
    assert node.cluster.writes == [("PATCH", "/api/v1/nodes/node/status")]


def test_a_refused_patch_says_what_it_costs(node):
    node.start()
    until_listed(node, 0, 1)
    node.cluster.refusals["status"] = 403
    with pytest.raises(TemporaryError, match=r"cannot patch the Node's status.*may be refused"):
        node.run("allocatable")


def test_a_restarted_kubelet_gets_a_new_registration(node):
    serving(node)
    node.kubelet.stop()
    node.kubelet.lists.clear()
    node.kubelet.start()
    wait_for(lambda: node.run("shim") or node.kubelet.registrations == [RESOURCE] * 2, "the second registration")
    until_listed(node, 0, 1)


def test_nothing_is_offered_before_the_ledger_is_complete_and_its_specs_are_written(node):
    daemon = node.start(leads=False)
    node.run("shim")
    daemon.lead()
    node.run("recovery", "shim")
    assert node.kubelet.registrations == []
    daemon.queue.running = {"repair"}
    node.run("ledger", "shim")
    assert node.kubelet.registrations == []

    daemon.queue.running = ()
    node.run("shim")
    assert node.kubelet.registrations == [RESOURCE]


def test_a_stuck_repair_delays_the_shim_only_briefly(node):
    node.start().queue.running = {"repair"}
    node.clock.sleep(SPECS_WAIT_SECONDS)
    until_listed(node, 0, 1)


def test_the_shim_stays_away_while_nvidias_plugin_runs(node):
    serving(node)
    theirs = node.listen("device-plugins/nvidia-gpu.sock")
    node.run("node", "shim")
    assert sockets(node) == []

    theirs.close()
    node.run("node", "shim")
    assert sockets(node) == []  # it may only be restarting
    node.clock.sleep(PLUGIN_ABSENCE_SECONDS)
    node.run("node", "shim")
    assert len(sockets(node)) == 1


def test_in_extended_resource_mode_an_old_plugins_key_leaves_the_node(node):
    for part in "capacity", "allocatable":
        node.cluster.node["status"][part][RESOURCE] = "0"
    node.start(Config(legacy_mode="extendedResource"))
    node.run("shim", "allocatable")
    assert (counts(node), node.kubelet.registrations) == ((None, None), [])
