"""The dashboard, the alert rules, `top`, `usage` and the doctor, on dra-gpu as the chart runs it."""

import contextlib
import json
import re
import sys
from urllib.parse import urlencode

import pytest
import yaml

from dra_gpu.sim import control
from dra_gpu.sim.cluster.debian import debian_packages
from tests.cluster.manifests import MIG, SHARE, claim_pod, legacy_pod, request
from tests.scrapes import MONITORING
from tests.trees import snapshot
from tests.waiting import wait_for

pytest_plugins = ["tests.cluster.chart"]

PORT = 19090
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())


class Prometheus:
    """It scrapes as the chart's PodMonitor would have it, only faster."""

    def __init__(self, cluster, addresses, folder):
        own_labels = {"namespace": "dra-gpu", "pod": "dra-gpu-x", "container": "driver"}
        targets = [{"targets": addresses, "labels": own_labels}]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [{"job_name": "dra-gpu", "honor_labels": True, "static_configs": targets}],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self.cluster = cluster
        self.process = cluster.process(
            "prometheus",
            debian_packages("prometheus") / "usr/bin/prometheus",
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/tsdb",
            f"--web.listen-address=127.0.0.1:{PORT}",
        )

    def query(self, expression):
        assert self.process.running, self.process.log_tail()
        with contextlib.suppress(ConnectionError):
            status, body = self.cluster.http_get(PORT, f"/api/v1/query?{urlencode({'query': expression})}", "127.0.0.1")
            assert status in (200, 503), f"{expression}: {body}"
            return [each["metric"] for each in json.loads(body)["data"]["result"]] if status == 200 else []
        return []

    def wait(self, expression):
        return wait_for(lambda: self.query(expression), expression, every=0.3)

    def alerts(self):
        return {(each["alertname"], each.get("device"), each["alertstate"]) for each in self.query("ALERTS")}


def dashboard_queries():
    for panel in DASHBOARD["panels"]:
        for target in panel["targets"]:
            yield re.sub(r"\$__(rate_interval|range)", "1m", re.sub(r"\$(node|namespace)\b", ".*", target["expr"]))
    for variable in DASHBOARD["templating"]["list"][1:]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        yield f'{metric}{{{label}!=""}}'


def findings(result):
    found = json.loads(result.stdout)["findings"]
    return {status: [each["check"] for each in found if each["status"] == status] for status in ("failed", "skipped")}


def top(cluster, *words):
    """The first node's problem, and the pods by name."""
    (found,) = json.loads(cluster.run("kubectl", "gpu", "top", "-o", "json", *words).stdout)["nodes"]
    return found["problem"], {pod["name"]: pod for gpu in found["gpus"] for pod in gpu["pods"]}


def check_top(cluster, namespace):
    problem, pods = top(cluster)
    figures = {
        name: [pod[key] for key in ("heldAs", "fraction", "utilizationPercent", "idle")] for name, pod in pods.items()
    }
    assert (problem, figures) == (
        None,
        {
            "partition": ["3g.40gb", 0.4286, None, True],
            "legacy": ["whole", 1, 0, True],
            "share": ["share", 0.5, 0, True],
            "whole": ["whole", 1, 90, False],
        },
    )
    assert pods["share"]["memoryLimitBytes"] == pytest.approx(pods["whole"]["memoryLimitBytes"] / 2, rel=0.01)
    assert pods["legacy"]["idleSeconds"] is not None

    kubeconfig = yaml.safe_load(cluster.kubeconfig.read_text())
    token = cluster.run("kubectl", "create", "token", "default", "-n", namespace.name).stdout.strip()
    kubeconfig["users"][0]["user"], kubeconfig["contexts"][0]["context"]["namespace"] = {"token": token}, namespace.name
    (path := cluster.folder / f"{namespace.name}.kubeconfig").write_text(json.dumps(kubeconfig))

    def grant(where, *rights):
        rules = [{"apiGroups": ["", "resource.k8s.io"], "resources": [kind], "verbs": [verb]} for verb, kind in rights]
        head = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": namespace.name, "namespace": where}}
        account = {"kind": "ServiceAccount", "name": "default", "namespace": namespace.name}
        role = {"kind": "Role", "name": namespace.name}
        cluster.api.create(head | {"kind": "Role", "rules": rules}, where)
        cluster.api.create(head | {"kind": "RoleBinding", "subjects": [account], "roleRef": role}, where)
        verb, (kind, _, part) = rights[-1][0], rights[-1][1].partition("/")
        words = ("auth", "can-i", verb, kind, f"--subresource={part}", "-n", where, "--kubeconfig", path)
        wait_for(lambda: not cluster.run("kubectl", *words, check=False).returncode, "the rights to apply")

    grant(namespace.name, ("list", "pods"), ("list", "resourceclaims"))
    problem, own = top(cluster, "--kubeconfig", path)
    assert "get pods/proxy in dra-gpu" in problem
    assert {name: (pod["heldAs"], pod["idle"]) for name, pod in own.items()} == {
        name: ("nvidia.com/gpu: 1" if name == "legacy" else name, None) for name in pods
    }
    grant("dra-gpu", ("list", "pods"), ("get", "pods/proxy"))
    problem, own = top(cluster, "--kubeconfig", path)
    assert (problem, own["whole"]["utilizationPercent"]) == (None, 90)


def test_prometheus_and_the_doctor_see_holders_and_faults(cluster, node, namespace, make_gpus, install_chart, tmp_path):
    gpus = make_gpus("h100:1,l4:4")
    control.mig(gpus, 0, ["3g.40gb"])
    uuids = [gpu["uuid"] for gpu in control.show(gpus)["gpus"]]
    uuid = "device.attributes['gpu.nvidia.com'].uuid"
    rules = [
        {"select": f"{uuid} == '{uuids[1]}'", "apis": ["legacy"]},
        {"select": f"{uuid} == '{uuids[2]}'", "apis": ["dra"], "shares": 2},
        {"apis": ["dra"]},
    ]
    chart = install_chart(gpus, {"gpus": rules})
    prometheus = Prometheus(cluster, [f"{chart.pod()['status']['podIP']}:8080"], tmp_path)
    prometheus.process.start()
    try:
        namespace.create(
            claim_pod("partition", request(device_class=MIG)),
            legacy_pod("legacy"),
            claim_pod("share", request(device_class=SHARE)),
            claim_pod("whole", request(where=f"{uuid} == '{uuids[3]}'")),
        )
        control.set_readings(gpus, 3, utilization=90)
        for pod in "partition", "legacy", "share", "whole":
            namespace.wait_running(pod)
        prometheus.wait(f'count(DCGM_FI_DEV_FB_USED{{namespace="{namespace.name}", container="main"}}) == 4')
        holders = {each["UUID"]: each.get("pod") for each in prometheus.query("DCGM_FI_DEV_FB_USED")}
        assert holders == dict(zip(uuids, ["partition", "legacy", "share", "whole", None], strict=True))
        idle = {("GPUHeldIdle", f"gpu-{number}", "pending") for number in (0, 1, 2)}
        wait_for(lambda: prometheus.alerts() == idle, "only the idle holders' alerts", every=0.3)
        check_top(cluster, namespace)

        # On the node, with an administrator's rights, so that the doctor could write if it tried.
        def everything():
            files = [snapshot(folder) for folder in (node.state_folder / "locks", node.state_folder / "ledger")]
            return files, snapshot(node.cdi_folder), node.slices()

        before, flags = everything(), ("--simulate", gpus, "--node-name", node.name, "-o", "json")
        (config := tmp_path / "config.json").write_text(json.dumps({"gpus": rules}))
        flags += ("--config", config, "--http-endpoint", f"{chart.pod()['status']['podIP']}:8080")
        on_host = cluster.run(sys.executable, "-m", "dra_gpu", "doctor", *flags)
        assert findings(on_host) == {"failed": [], "skipped": []}
        assert everything() == before

        control.xid(gpus, 4, 79)
        control.add_ecc_errors(gpus, 3, uncorrected=1)
        control.set_readings(gpus, 2, temperature=95)
        expected = {("GPUFailed", "gpu-4", "firing"), ("GPUClosed", "gpu-3", "pending"), ("GPUHot", None, "pending")}
        in_pod = wait_for(lambda: (r := chart.exec("dra-gpu", "doctor", "-o", "json", check=False)).returncode and r)
        assert (in_pod.returncode, set(findings(in_pod)["failed"])) == (1, {"gpus"})
        # The first on the GPU that has failed, and the second because the pod may not list them.
        assert findings(in_pod)["skipped"] == ["leftovers", "device-classes"]
        wait_for(lambda: prometheus.alerts() >= expected, f"the alerts {expected}", every=0.3)

        # Without its threshold, a rule must return data.
        for query in *dashboard_queries(), *(re.sub(r" (>|==) \d+$", "", rule["expr"]) for rule in RULES):
            prometheus.wait(query)
        words = ("--prometheus", f"http://127.0.0.1:{PORT}", "-o", "json")
        (used,) = json.loads(cluster.run("kubectl", "gpu", "usage", *words).stdout)["namespaces"]
        assert used["namespace"] == namespace.name
        assert 0 < used["busyGpuHours"] < used["measuredGpuHours"] < used["heldGpuHours"]
        with chart.frozen():
            assert prometheus.wait('ALERTS{alertname="GPUDriverDown"}')[0]["node"] == node.name
    finally:
        prometheus.process.kill()
