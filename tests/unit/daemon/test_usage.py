"""The usage counters across restarts and upgrades, and what a node pays for them."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from dra_gpu.core.usage.metric_names import BUSY, GAPS, HELD, MEASURED
from dra_gpu.daemon import usage
from dra_gpu.daemon.metrics import exporter
from dra_gpu.sim import control
from tests.scrapes import Scrape
from tests.unit.daemon.test_watchdog import MIB, SHARE_MIB, Watched, share


@pytest.fixture(autouse=True)
def fresh_readings(monkeypatch):
    monkeypatch.setattr(exporter, "REUSE_SECONDS", -1)


def scrape(daemon):
    return Scrape(daemon.built.exporter.render().decode())


def counted(daemon, *metrics):
    found = scrape(daemon)
    return [round(found.value(metric)) for metric in metrics or (HELD, MEASURED, BUSY)]


def top(node):
    return json.loads(node.daemon.built.usage.render_top())


def hold(node, device="gpu-0"):
    pod = node.claim(device)
    node.rig.until_watched(0, 1)
    node.run("usage")
    return pod


def file_of(node):
    return node.daemon.settings.state_folder / "usage/counters.json"


def test_of_two_instances_one_counts_and_the_next_goes_on_from_there(node):
    old = node.start()
    control.set_readings(node.rig.sim, 0, utilization=50)
    hold(node)
    node.clock.sleep(100)
    assert counted(old) == [100, 100, 50]
    series = scrape(old).find(HELD)[0].labels
    new = node.start(leads=False)
    assert not scrape(new).find(HELD) and top(node)["gpus"][0]["pods"][0]["percent"] == 50

    node.clock.sleep(20)
    began = node.clock.now - 120
    node.stop(old)  # which takes a moment
    assert not scrape(old).find(HELD)
    new.lead()
    node.clock.sleep(40)
    total = node.clock.now - began
    assert counted(new, HELD, MEASURED, BUSY, GAPS) == pytest.approx([total, total, total / 2, total - 120], abs=0.7)
    assert scrape(new).find(HELD)[0].labels == series

    page = (Path(__file__).parents[3] / "docs/usage.md").read_text()
    listed = {
        name: (kind, set(re.findall(r"\w+", labels)))
        for name, kind, labels in re.findall(r"^\| `(dra_gpu_\w+)` \| (\w+) \|(.*?)\|", page, re.M)
    }
    found = scrape(new)
    ours = (name for name in found.types if name.startswith(("dra_gpu_namespace_", "dra_gpu_usage_")))
    assert listed == {name: (found.types[name], set(found.find(name)[0].labels)) for name in ours}


def test_after_a_kill_only_pods_that_ran_right_through_are_charged_for_the_gap(node):
    old = node.start()
    hold(node)
    ends = hold(node, "gpu-1")
    node.clock.sleep(10)
    assert counted(old, HELD) == [20]
    old.built.instance.resign()  # as the kernel does for a killed process
    ends.phase = "Succeeded"
    node.clock.sleep(1000)
    assert counted(node.start(), HELD, MEASURED, GAPS) == [1020, 20, 1000]


def test_while_the_ledger_is_rebuilt_nothing_is_exported_and_nothing_lost(node):
    daemon = node.start()
    hold(node)
    daemon.ledger.mark_incomplete()
    node.clock.sleep(30)
    assert not scrape(daemon).find(HELD)
    node.run("recovery")
    assert counted(daemon, HELD) == [30]


@pytest.mark.parametrize("damage", ["", "[]", '{"boot_id": 1}', "another boot"])
def test_counters_that_cannot_be_trusted_start_as_new_series(node, damage):
    old = node.start()
    hold(node)
    node.clock.sleep(100)
    before = scrape(old).find(HELD)[0]
    node.stop(old)
    saved = json.loads(file_of(node).read_text())
    file_of(node).write_text(json.dumps(saved | {"boot_id": "x"}) if damage == "another boot" else damage)
    after = scrape(node.start()).find(HELD)[0]
    assert (after.value, after.labels["since"] > before.labels["since"]) == (0, True)


def test_a_file_that_cannot_be_written_stops_no_scrape(node):
    daemon = node.start()
    file_of(node).parent.write_text("in the way")
    hold(node)
    node.clock.sleep(10)
    assert counted(daemon, HELD) == [10]


def test_a_node_reads_and_writes_nothing_until_top_asks_and_then_for_a_while(node, monkeypatch):
    node.start(gpu_metrics=False)
    readings, asked = node.rig.hardware.readings, []
    monkeypatch.setattr(node.rig.hardware, "readings", lambda: asked.append(1) or readings())
    pod = hold(node)
    node.clock.sleep(600)
    assert (node.run("usage"), asked, file_of(node).exists()) == (None, [], False)
    assert (counted(node.daemon), asked) == ([600, 0, 0], [])

    def idle():
        (figures,) = top(node)["gpus"][0]["pods"]
        return figures["pod"], figures["idle_seconds"], figures["idle_for_longer"]

    writes = list(node.cluster.writes)
    assert idle() == (pod.uid, 0, True)
    for turn in range(20):
        if turn == 10:
            assert node.cluster.writes == writes
            node.stop(node.daemon)
            node.start(gpu_metrics=False)
        node.clock.sleep(usage.SAMPLE_EVERY)
        assert node.run("usage") == usage.SAMPLE_EVERY
    assert node.run("usage") < usage.SAMPLE_EVERY
    assert (len(asked), idle()) == (21, (pod.uid, pytest.approx(600, abs=1), True))
    node.clock.sleep(usage.SAMPLE_FOR + 1)
    assert (node.run("usage"), len(asked)) == (None, 22)


def test_pods_on_one_gpu_each_get_their_own_figures_and_busy_time(node):
    watched = Watched(node).start("shares: 4")
    light, heavy, resting = (watched.pod(share(slot)) for slot in (1, 2, 3))
    watched.use(light, 1000, utilization=10)
    watched.use(heavy, 7000, utilization=60)
    control.set_readings(node.rig.sim, 0, utilization=70)
    node.run("usage")
    node.clock.sleep(100)
    assert counted(node.daemon) == [75, 75, 10 + 25]
    keys = ("percent", "memory_bytes", "limit_bytes", "idle")
    assert {pod["pod"]: [pod[key] for key in keys] for pod in top(node)["gpus"][0]["pods"]} == {
        light.uid: [10, 1000 * MIB, SHARE_MIB * MIB, False],
        heavy.uid: [60, 7000 * MIB, SHARE_MIB * MIB, False],
        resting.uid: [0, 0, SHARE_MIB * MIB, True],
    }


def test_a_node_without_gpus_has_nothing_to_show_and_one_without_a_driver_says_so(node, monkeypatch):
    node.start()
    state = replace(node.rig.hardware.state(), inventory=None, problem="no NVIDIA driver")
    monkeypatch.setattr(node.rig.hardware, "state", lambda: state)
    assert top(node) == {"gpus": [], "problem": "no NVIDIA driver"}
    state = replace(state, nvidia_present=False)
    assert top(node) == {"gpus": [], "problem": None}
