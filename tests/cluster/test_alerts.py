"""Each alert, triggered by what the daemon exports when its trouble is real. promtool supplies the passing time."""

# ruff: noqa: F811 - `node` is imported as a fixture

import json
import re
import subprocess
import time
from collections import defaultdict

import pytest
import yaml

from dra_gpu.core.errors import DraGpuError
from dra_gpu.daemon.metrics import exporter
from dra_gpu.sim import control
from dra_gpu.sim.cluster.debian import debian_packages
from tests.scrapes import MONITORING, Scrape
from tests.unit.daemon.conftest import node  # noqa: F401 - the daemon in this process, rather than the cluster's node
from tests.unit.model import world

RULES = {rule["alert"]: rule for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]}
TARGET = {"job": "dra-gpu", "instance": "10.0.0.1:8080", "namespace": "dra-gpu", "pod": "dra-gpu-x"}
USED = set(re.findall(r"\w+", " ".join(rule["expr"] for rule in RULES.values())))
CALM_MINUTES = 10


def scrape(node):
    return Scrape(node.daemon.built.exporter.render().decode())


def failed(node):
    control.xid(node.rig.sim, 1, 54)
    node.rig.until_faults({1: {"xid"}})
    return [scrape(node)] * 2


def closed(node):
    control.add_ecc_errors(node.rig.sim, 1, uncorrected=1)
    node.rig.until_faults({1: {"ecc"}})
    return [scrape(node)] * 12


def hot(node):
    control.set_readings(node.rig.sim, 1, temperature=88)
    return [scrape(node)] * 12


def held_idle(node):
    control.set_readings(node.rig.sim, 0, utilization=0)
    return [scrape(node)] * 68


def release_stuck(node):
    (pod,) = node.cluster.pods
    pod.phase = None  # deleted by force, while its container runs on
    node.run("runtime")
    node.daemon.unprepare(pod)
    return [scrape(node)] * 17


def pod_waiting(node):
    node.cluster.bind(claim=node.cluster.new_claim("gpu-0"))
    node.clock.now = time.monotonic() - 601
    node.run("claims", "queue")
    node.clock.now = time.monotonic()
    node.run("queue")
    return [scrape(node)] * 2


def down(node):
    return [None] * 12


def not_ready(node):
    node.cluster.refusals["resourceslices"] = 403
    node.cluster.slices.clear()
    node.run("runtime")
    node.daemon.steps["slices"].attempt()
    return [scrape(node)] * 12


def ledger_incomplete(node):
    next(node.daemon.ledger.folder.glob("*.holder")).write_text("{")
    node.daemon.ledger.read()
    return [scrape(node)] * 7


def prepare_failing(node):
    pod, scrapes = node.cluster.bind(claim=node.cluster.new_claim("gpu-9")), []
    for _ in range(17):
        with pytest.raises(DraGpuError):
            node.daemon.prepare(pod)
        scrapes.append(scrape(node))
    return scrapes


def pods_refused(node):
    node.run("refusals")
    for _ in range(4):
        node.cluster.bind(ids=("any",), phase="Failed", reason="UnexpectedAdmissionError")
    node.run("refusals")
    return [scrape(node)] * 2


# What causes it, the minutes after which it fires, and the labels besides the node that say where to look.
TROUBLES = {
    "GPUFailed": (failed, 0, {"device": "gpu-1", "kind": "xid", "xid": "54"}),
    "GPUClosed": (closed, 10, {"device": "gpu-1"}),
    "GPUHot": (hot, 10, {"hostname": world.NODE}),
    "GPUHeldIdle": (held_idle, 65, {"device": "gpu-0", "namespace": world.NAMESPACE, "pod": "pod-2"}),
    "GPUReleaseStuck": (release_stuck, 15, {}),
    "GPUPodWaiting": (pod_waiting, 0, {}),
    "GPUDriverDown": (down, 10, {}),
    "GPUDriverNotReady": (not_ready, 10, {}),
    "GPULedgerIncomplete": (ledger_incomplete, 5, {}),
    "GPUPrepareFailing": (prepare_failing, 15, {}),
    "GPUPodsRefused": (pods_refused, 0, {}),
}


def selector(name, labels):
    return f"{name}{{{','.join(f'{key}={json.dumps(value)}' for key, value in labels.items() if value)}}}"


def input_series(scrapes):
    """One scrape a minute, with `honor_labels`. None is a scrape that failed."""
    values = defaultdict(dict)
    for minute, each in enumerate(scrapes):
        values[selector("up", TARGET)][minute] = int(each is not None)
        for sample in each.samples if each else ():
            if sample.name in USED:
                values[selector(sample.name, TARGET | sample.labels)][minute] = sample.value
    return [
        {"series": series, "values": " ".join(str(by_minute.get(minute, "stale")) for minute in range(len(scrapes)))}
        for series, by_minute in values.items()
    ]


def count_is(count, labels, minute):
    expression = f"count({selector('ALERTS', labels)}) or vector(0)"
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": [{"labels": "{}", "value": count}]}


def test_every_alert_has_its_trouble_and_its_summary_names_only_labels_that_it_has():
    assert TROUBLES.keys() == RULES.keys()
    for rule in RULES.values():
        kept = re.match(r"\w+ by \((.*?)\)", rule["expr"])[1].split(", ")
        assert set(re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) <= set(kept)


@pytest.mark.parametrize("alert", TROUBLES)
def test_it_fires_in_time_and_not_before(alert, node, can_run_clusters, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "REUSE_SECONDS", -1)
    node.clock.now = time.monotonic() - 1000  # the exporter measures waits by the real clock
    node.start()
    node.kubelet.register_dra_plugin(*node.kubelet.dra_sockets())
    node.run("slices", "runtime")
    control.set_readings(node.rig.sim, 0, utilization=50)
    node.claim("gpu-0")
    node.run("ledger")
    node.rig.until_watched(0, 1)
    cause, minutes, labels = TROUBLES[alert]
    scrapes = [scrape(node)] * CALM_MINUTES + cause(node)

    firing, where = (
        {"alertname": alert, "alertstate": "firing"},
        {"hostname" if "hostname" in labels else "node": "node"},
    )
    checks = [
        count_is(0, {"alertstate": "pending"}, CALM_MINUTES - 1),
        count_is(0, {"alertstate": "firing"}, CALM_MINUTES - 1),
        count_is(0, firing, CALM_MINUTES + minutes - 1),
        count_is(1, firing, CALM_MINUTES + minutes),
        count_is(1, firing | where | labels, CALM_MINUTES + minutes),
    ]
    test = {"interval": "1m", "input_series": input_series(scrapes), "promql_expr_test": checks}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": [test]}))
    promtool = debian_packages("promtool") / "usr/bin/promtool"
    result = subprocess.run([promtool, "test", "rules", tmp_path / "test.json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
