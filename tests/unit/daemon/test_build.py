"""Which steps run where, and what the probes make of them."""

import threading

from dra_gpu import reconcile
from tests.waiting import wait_for


def test_an_instance_that_does_not_lead_only_observes_and_answers_kubelet(node):
    daemon, ran = node.start(leads=False), set()
    for step in daemon.steps.values():
        step.run = lambda name=step.name: ran.add(name)
        step.attempt()
    assert ran >= {"driver upgrade", "driver root"}  # each instance has NVML processes of its own
    assert ran - {"driver upgrade", "driver root"} == {
        "node",
        "runtime",
        "features",
        "taint rules",
        "device health",
        "gpu handles",
        "queue",
        "limits",
        "kept gpus",
    }


def test_a_slow_label_patch_or_runtime_delays_no_report_of_a_fault(node):
    threads = [{step.name for step in reconciler.steps} for reconciler in node.start().built.reconcilers]
    for report in "health events", "device health":
        (thread,) = (names for names in threads if report in names)
        assert thread.isdisjoint({"labels", "ledger", "runtime"})


def test_failing_to_publish_fails_readiness_and_failing_to_label_does_not(node):
    daemon = node.start()
    node.kubelet.register_dra_plugin(*node.kubelet.dra_sockets())
    node.run("slices", "runtime")
    node.cluster.refusals = {"node": 403, "resourceslices": 403}
    daemon.steps["labels"].attempt()
    assert daemon.steps["labels"].problem and daemon.built.readiness.problems() == []

    node.cluster.slices.clear()
    node.run("runtime")  # the informer sees the deletion
    daemon.steps["slices"].attempt()
    assert (daemon.built.readiness.problems(), daemon.built.liveness()) == (["refused"], [])


def test_liveness_names_the_step_that_is_stuck(node, monkeypatch):
    monkeypatch.setattr(reconcile, "STUCK_SECONDS", 0)
    daemon, unblocked = node.start(), threading.Event()
    daemon.steps["slices"].run = unblocked.wait
    threading.Thread(target=daemon.steps["slices"].attempt, daemon=True).start()
    assert wait_for(daemon.built.liveness) == ["the slices loop is stuck."]
    unblocked.set()
