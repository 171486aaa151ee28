"""A shim that stops leaves no legacy pod to meet a kubelet without devices."""

import pytest

from dra_gpu.core.ledger.race import BINDING_SECONDS
from dra_gpu.daemon.deviceplugin.drain import DRAIN_SECONDS
from tests.unit.daemon.test_shim import counts, serving, sockets
from tests.unit.model.world import RESOURCE
from tests.waiting import wait_for


@pytest.fixture
def stop(node, monkeypatch):
    """Stops a serving daemon, and returns how long the shim stayed.

    `events` are run so many seconds into the stop. The watches show nothing new for the first `lag` seconds.
    """
    daemon, sleep = serving(node), node.clock.sleep
    node.run("allocatable")

    def run(events=None, lag=0):
        began, due, stayed = node.clock.now, dict(events or {}), [0]

        def passing(seconds):
            sleep(seconds)
            if sockets(node) and daemon.built.instance.is_leader():
                stayed[0] = now = node.clock.now - began
                for at in [at for at in sorted(due) if at <= now]:
                    due.pop(at)()
                for informer in node.informers if now >= lag else ():
                    informer.relist()

        monkeypatch.setattr(node.clock, "sleep", passing)
        node.stop(daemon)
        assert (list(due), counts(node), sockets(node)) == ([], ("2", "0"), [])
        return stayed[0]

    return run


def wait_healthy(node, count):
    wait_for(lambda: len(node.kubelet.healthy()) == count, f"{count} Healthy IDs", seconds=10)


def test_the_count_goes_to_zero_first_then_the_ids_and_last_the_socket_and_the_leadership(node, stop):
    def only_the_count():
        assert (counts(node), len(node.kubelet.healthy())) == (("2", "0"), 2)

    stayed = stop({BINDING_SECONDS / 2: only_the_count, BINDING_SECONDS * 1.5: lambda: wait_healthy(node, 0)})
    assert stayed == pytest.approx(2 * BINDING_SECONDS, abs=0.1)


def test_a_report_of_kubelets_that_was_on_its_way_makes_the_ids_healthy_again(node, stop):
    def report():
        wait_healthy(node, 0)
        node.cluster.node["status"]["allocatable"][RESOURCE] = "2"

    assert stop({1.0: report, 1.1: lambda: wait_healthy(node, 2)}) > 1.0 + 2 * BINDING_SECONDS


@pytest.mark.parametrize("lag", [0, DRAIN_SECONDS], ids=["watched", "missed by the watch"])
def test_a_bound_pod_is_served_although_kubelet_is_slow(node, stop, lag):
    node.cluster.node["status"]["allocatable"][RESOURCE] = "0"
    node.run("node")
    pod = node.cluster.bind(ids=(node.rig.uuids[0],))

    def admit():
        wait_healthy(node, 2)
        node.daemon.allocate(pod)
        node.cluster.pods.remove(pod)

    assert stop({8.0: admit}, lag) < 10
    assert pod.cdi_names


def test_slow_watches_give_the_scheduler_longer_too(stop):
    assert 1 + 2 * 3 <= stop(lag=1.02) < 8


def test_a_pod_that_kubelet_never_admits_does_not_keep_the_shim(node, stop):
    node.cluster.bind(ids=(node.rig.uuids[0],))
    assert stop() == pytest.approx(DRAIN_SECONDS, abs=0.1)
