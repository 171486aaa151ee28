"""`usage` on a real Prometheus: with hours of made-up history, and with a scripted run on the cluster."""

import contextlib
import json
import re
import subprocess
import time
from collections import defaultdict

import pytest
from click.testing import CliRunner

from dra_gpu.cli import usage
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.usage.activity import Activity
from dra_gpu.core.usage.counters import UsageCounters
from dra_gpu.core.usage.metric_names import HELD
from dra_gpu.daemon.metrics.usage import usage_families
from dra_gpu.prometheus import Prometheus as Client
from dra_gpu.sim import control
from dra_gpu.sim.cluster.debian import debian_packages
from tests.cluster.manifests import MIG, SHARE, claim_pod, legacy_pod, request
from tests.cluster.test_monitoring import DASHBOARD, PORT, Prometheus
from tests.unit.test_usage_counters import WHOLE, claim, held, share
from tests.waiting import wait_for

MINUTES = 240
# Node, namespace, device, the minutes in which it is held, and its load. Prometheus scrapes each minute from 0 on.
HISTORY = [
    ("a", "steady", share("slots", 2, 0), (-600, MINUTES + 1), 25),
    ("a", "brief", share("slots", 2, 1), (130.25, 130.75), 0),
    ("a", "past", share("slots", 2, 1), (10, 40), 50),
    ("b", "steady", WHOLE, (150, 200), 100),
]
SCRAPED_FROM = {"a": 0, "b": 160}  # b is added at 150, and its counter is well above zero when it is first seen


def scrapes_of(node, minute):
    """The labels that Prometheus adds. It is a pair, of which one loses an hour. dra-gpu's pod changes twice."""
    pod = {"instance": f"{node}-{minute // 100}", "job": "dra-gpu"}
    replicas = ["1"] if 90 <= minute < 150 else ["1", "2"]
    return [pod | {"replica": replica} for replica in replicas] if minute >= SCRAPED_FROM[node] else []


def open_metrics(start):
    lines = defaultdict(list)
    for node in SCRAPED_FROM:
        here = [row[1:] for row in HISTORY if row[0] == node]
        changes = {minute for _, _, span, _ in here for minute in span if minute <= MINUTES}
        counters = UsageCounters("boot", start + 60 * min(changes), 60 * min(changes))
        for minute in sorted(each for each in {*changes, *range(MINUTES + 1)} if each >= min(changes)):
            holdings = held(*(claim(name, ref) for name, ref, (began, ended), _ in here if began <= minute < ended))
            counters.advance(holdings, 60 * minute, now := start + 60 * minute)
            targets = scrapes_of(node, minute) if minute == int(minute) else []
            if targets:
                loads = {name: load for name, _, _, load in here}
                counters.sample({each.key: Activity(loads[each.namespace], False) for each in holdings})
            for target in targets:
                for sample in (each for family in usage_families(node, counters, now) for each in family.samples):
                    labels = target | sample.labels
                    if node == "b":  # it is scraped without honor_labels
                        labels |= {f"exported_{key}": labels.get(key, "") for key in ("node", "namespace")}
                        labels |= {"namespace": "dra-gpu", "node": "b.example"}
                    text = ",".join(f'{key}="{value}"' for key, value in labels.items() if value)
                    lines[f"{sample.name}{{{text}}}"].append(f" {sample.value} {now}\n")
    return "".join(series + line for series in sorted(lines) for line in lines[series]) + "# EOF\n"


@contextlib.contextmanager
def prometheus_with(history, folder):
    (folder / "history").write_text(history)
    (folder / "config").write_text("")
    promtool = debian_packages("promtool") / "usr/bin/promtool"
    subprocess.run([promtool, "tsdb", "create-blocks-from", "openmetrics", "-q", "history"], cwd=folder, check=True)
    program = debian_packages("prometheus") / "usr/bin/prometheus"
    flags = (
        "--config.file=config",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
        "--web.route-prefix=/prom",
    )

    def ready():
        log = (folder / "log").read_text()
        assert process.poll() is None, log
        return "Server is ready" in log and re.search(r'"Listening on" address=(\S+)', log)[1]

    with (folder / "log").open("w") as log, subprocess.Popen([program, *flags], cwd=folder, stderr=log) as process:
        try:
            yield f"http://{wait_for(ready, 'Prometheus to be ready')}"
        finally:
            process.kill()


def in_minutes(found):
    keys = ("heldGpuHours", "busyGpuHours")
    return {row["namespace"]: [row[key] and round(60 * row[key], 2) for key in keys] for row in found["namespaces"]}


def test_replicas_upgrades_gaps_and_late_series_are_each_counted_once(can_run_clusters, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    end = int(time.time())
    with prometheus_with(open_metrics(end - 60 * MINUTES), tmp_path) as url:

        def run(url, since):
            words = ["--prometheus", url, "--since", since, "-o", "json"]
            return json.loads(CliRunner().invoke(usage.command, words, catch_exceptions=False).stdout)

        with pytest.raises(DraGpuError, match="path prefix"):
            run(url, "30d")
        found = run(url := f"{url}/prom", "30d")
        assert in_minutes(found) == {"steady": [120 + 50, 60 + 40], "past": [15, 15], "brief": [0.25, None]}
        assert found["notes"] == ["Prometheus has counters for only 4h of the last 30d. The rest is unknown, not zero."]

        monkeypatch.setattr(Client, "now", lambda _: end)
        found = run(url, "2h1s")
        assert (in_minutes(found), found["notes"]) == ({"steady": [60 + 50, 30 + 40], "brief": [0.25, None]}, [])

        (panel,) = (panel for panel in DASHBOARD["panels"] if panel["title"].startswith("GPU-hours"))
        query = panel["targets"][0]["expr"].replace("$node", "a").replace("$namespace", ".*").replace("$__range", "2h")
        shown = {labels["namespace"]: round(60 * hours, 2) for labels, hours in Client(url, {}).query(query, end)}
        assert shown == {"steady": 60, "past": 0, "brief": 0.25}


@pytest.mark.long
def test_it_agrees_with_a_scripted_run_across_a_kill_and_an_upgrade(
    cluster, make_namespace, make_gpus, start_driver, tmp_path
):
    """What is expected comes from this test's own clock, and from when it saw each container start and its pod go."""
    gpus = make_gpus("h100:1,l4:3")
    control.mig(gpus, 0, ["3g.40gb"])
    uuid = "device.attributes['gpu.nvidia.com'].uuid"
    rules = [
        {"select": f"{uuid} == '{control.uuid_of(gpus, 1)}'", "apis": ["legacy"]},
        {"select": f"{uuid} == '{control.uuid_of(gpus, 2)}'", "apis": ["dra"], "shares": 4},
        {"apis": ["dra"]},
    ]
    first = start_driver(gpus, {"gpus": rules})
    prometheus = Prometheus(cluster, [f"127.0.0.1:{first.port + later}" for later in (0, 1)], tmp_path)
    # Each pod with its fraction, and the percent of the GPU's time that it uses, at first and later.
    pods = {
        "partition": (claim_pod("p", request(device_class=MIG)), 3 / 7, None),
        "legacy": (legacy_pod("p"), 1, (1, 100, 40)),
        "share": (claim_pod("p", request(device_class=SHARE)), 1 / 4, (2, 10, 20)),
        "whole": (claim_pod("p", request(where=f"{uuid} == '{control.uuid_of(gpus, 3)}'")), 1, (3, 80, 80)),
    }
    spaces, began, ended = {name: make_namespace() for name in pods}, {}, {}

    def set_loads(phase):
        for gpu, *percents in filter(None, (load for *_, load in pods.values())):
            control.set_readings(gpus, gpu, utilization=percents[phase])
        return time.time()

    def run_until_held(seconds):
        query = f'{HELD}{{namespace="{spaces["whole"].name}"}} > {seconds}'
        wait_for(lambda: prometheus.query(query), query, seconds=300, every=0.5)

    def finish(name):
        spaces[name].delete("p")
        ended[name] = time.time()

    prometheus.process.start()
    try:
        prometheus.wait("dra_gpu_usage_timestamp_seconds")
        set_loads(0)
        for name, (manifests, *_) in pods.items():
            spaces[name].run(manifests)
            began[name] = time.time()
        run_until_held(60)
        first.kill()
        prometheus.wait("max(up) == 0")
        first.start()
        run_until_held(100)
        changed = set_loads(1)
        second = start_driver(gpus, {"gpus": rules})
        prometheus.wait("count(dra_gpu_ready) == 2")
        run_until_held(120)
        first.stop()
        run_until_held(170)
        finish("legacy")
        run_until_held(200)
        for name in "share", "partition", "whole":
            finish(name)
        prometheus.wait(f'dra_gpu_usage_timestamp_seconds{{instance=~".*:{second.port}"}} > {time.time() + 2}')
        words = ("--prometheus", f"http://127.0.0.1:{PORT}", "-o", "json")
        found = {
            row["namespace"]: row
            for row in json.loads(cluster.run("kubectl", "gpu", "usage", *words).stdout)["namespaces"]
        }
    finally:
        prometheus.process.kill()

    assert found.keys() == {space.name for space in spaces.values()}
    for name, (_, fraction, load) in pods.items():
        row, before, after = found[spaces[name].name], changed - began[name], ended[name] - changed
        expected = [fraction * (before + after), *([(before * load[1] + after * load[2]) / 100] if load else ())]
        seconds = [3600 * row[key] for key in ("heldGpuHours", "busyGpuHours") if row[key] is not None]
        print(name, seconds, expected)
        assert seconds == pytest.approx(expected, rel=0.02), name
