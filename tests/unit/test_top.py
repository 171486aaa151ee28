"""`top` on a made-up cluster. tests/cluster/test_monitoring.py runs it on a real one, with real rights."""

import json
import re
import threading

import pytest
from click.testing import CliRunner

from dra_gpu.cli import top
from dra_gpu.core.codec import encode
from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.usage.top import GpuFigures, NodeFigures, PodFigures
from dra_gpu.kube import top as reader
from dra_gpu.kube.client import ApiError, Client

GIB = 2**30
OURS = PodFigures("team", "mine", "share", 0.25, 0, 7 * GIB, 6 * GIB, 7200, True, 3900, True)
THEIRS = PodFigures("rivals", "secret\x1b", "share", 0.25, 40, GIB, 6 * GIB, 60, False)
SHARED = GpuFigures("gpu-0", "GPU-0", "NVIDIA L4", 40, 8 * GIB, 24 * GIB, (OURS, THEIRS))
FIGURES = encode(NodeFigures((SHARED, GpuFigures("gpu-1", "GPU-1", "NVIDIA L4", None, 0, 24 * GIB))))


def driver(node, name=None, created="2026-01-01T00:00:00Z", ready=True):
    container = {"env": [{"name": "DEVICE_PLUGIN_DIRECTORY"}], "ports": [{"name": "metrics", "containerPort": 81}]}
    labels = {"app.kubernetes.io/component": "driver"}
    return {
        "metadata": {"name": name or node, "namespace": "dra-gpu", "labels": labels, "creationTimestamp": created},
        "spec": {"nodeName": node, "containers": [container]},
        "status": {"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": str(ready)}]},
    }


class Cluster:
    namespace = "team"

    def __init__(self, *drivers, forbidden="$^"):
        self.drivers, self.forbidden, self.asked, self.answer = drivers, forbidden, [], lambda pod: FIGURES
        self.nodes = []

    def get(self, path, **query):
        if re.search(self.forbidden, path):
            raise ApiError(403, "forbidden")
        if found := re.fullmatch(r"/api/v1/namespaces/dra-gpu/pods/(.*):81/proxy/top", path):
            self.asked.append(found[1])
            return self.answer(found[1])
        spec = {
            "nodeName": "a",
            "containers": [{"name": "main"}],
            "resourceClaims": [{"name": "c", "resourceClaimName": "c"}],
        }
        metadata = {"namespace": "team", "name": "mine", "uid": "1"}
        result = {"driver": "gpu.nvidia.com", "pool": "a", "device": "gpu-0-share-1-of-4"}
        device = {"name": result["device"], "capacity": {"memory": {"value": "6Gi"}}}
        lists = {
            "pods": [
                {
                    "metadata": metadata,
                    "spec": spec,
                    "status": {"phase": "Running", "startTime": "2026-01-01T00:00:00Z"},
                }
            ],
            "nodes": [{"metadata": {"name": name, "annotations": {ANNOTATION: "{}"}}} for name in self.nodes],
            "resourceclaims": [
                {"metadata": metadata | {"name": "c"}, "status": {"allocation": {"devices": {"results": [result]}}}}
            ],
            # The API server gives null for a slice without devices.
            "resourceslices": [
                {"metadata": {}, "spec": {"pool": {"name": "a"}, "devices": each}} for each in ([device], None)
            ],
        }
        items = self.drivers if "labelSelector" in query else lists.get(path.rpartition("/")[2])
        return {"items": items, "metadata": {}, "versions": [{"version": "v1"}]}


@pytest.fixture
def run(monkeypatch):
    def run(cluster, *words):
        monkeypatch.setattr(Client, "connect", lambda *_: cluster)
        printed = CliRunner().invoke(top.command, words, catch_exceptions=False).stdout
        return json.loads(printed) if "json" in words else re.sub(" +", " ", printed)

    return run


def test_the_table_has_gpus_and_pods_with_use_against_the_limit(run):
    assert run(Cluster(driver("a"))).splitlines()[:6] == [
        "NODE GPU POD HELD AS UTIL MEMORY HELD FOR IDLE FOR",
        "a gpu-0 (all) L4 40% 8.0Gi / 24.0Gi",
        " team/mine share 25% 0% over: 7.0Gi / 6.0Gi 2h 1h5m+",
        r" rivals/secret\x1b share 25% 40% 1.0Gi / 6.0Gi 1m -",
        "a gpu-1 (none) L4 ? 0.0Gi / 24.0Gi",
        "2 GPUs on 1 node, 1 held by 2 pods: 1 idle.",
    ]


@pytest.mark.parametrize(
    ("forbidden", "words"), [("^/api/v1/pods", ()), ("^/api/v1/pods", ("-A",)), ("$^", ("-n", "team"))]
)
def test_a_namespaces_view_has_no_other_names_and_asks_only_its_nodes(run, forbidden, words):
    cluster = Cluster(driver("a"), driver("b"), forbidden=forbidden)
    printed = run(cluster, *words) + str(run(cluster, *words, "-o", "json"))
    assert "team/mine share 25% 0%" in printed and not re.search("rivals|secret", printed)
    assert "1 GPU on 1 node, 1 held by 1 pod: 1 idle." in printed
    assert set(cluster.asked) == {"a"}


@pytest.mark.parametrize(
    ("forbidden", "row", "right"),
    [
        ("proxy", "a gpu-0 team/mine share ? ? / 6.0Gi", "you may not get pods/proxy in dra-gpu"),
        (
            "v1/pods|dra-gpu|slices",
            "a gpu-0 team/mine share ? ? ",
            "you may not list pods and get pods/proxy in dra-gpu",
        ),
        ("proxy|claims", "a ? team/mine claim c ? ? ", "may not list resourceclaims"),
    ],
)
def test_with_fewer_rights_it_shows_what_it_can_and_names_the_missing_one(run, forbidden, row, right):
    printed = run(Cluster(driver("a"), forbidden=forbidden))
    assert row in printed and right in printed and "idle" not in printed


def test_a_node_without_gpus_is_left_out(run):
    cluster = Cluster(driver("a"))
    cluster.answer = lambda pod: {"gpus": []}
    assert run(cluster) == "No node with dra-gpu and a GPU was found.\n"


def test_a_namespace_that_is_not_the_users_is_refused(run):
    with pytest.raises(InputError, match="may not list pods in namespace rivals"):
        run(Cluster(driver("a"), forbidden="v1/pods|rivals"), "-n", "rivals")


def test_in_an_upgrade_the_older_pod_is_asked_first_and_an_old_release_is_told(run):
    def answer(pod):
        if pod != "new":
            raise ApiError(404, "Try /healthz")
        return FIGURES

    cluster = Cluster(driver("a", "new", "2026-02-01T00:00:00Z"), driver("a", "old"), driver("b"))
    cluster.answer, cluster.nodes = answer, ["a", "b", "c"]
    problems = [node["problem"] for node in run(cluster, "-o", "json")["nodes"]]
    assert [pod for pod in cluster.asked if pod != "b"] == ["old", "new"]
    assert problems[0] is None and "release without `top`" in problems[1] and "no dra-gpu pod" in problems[2]


def test_silent_nodes_hold_up_none_of_a_thousand_others_and_make_one_line(run, monkeypatch):
    monkeypatch.setattr(reader, "ALL_SECONDS", 600)
    all_asked, answered = threading.Event(), []

    def answer(pod):
        if pod.startswith("live"):
            answered.append(pod)
            if len(answered) == 1000:
                all_asked.set()
            return {"gpus": FIGURES["gpus"][1:]}
        assert all_asked.wait(60)
        raise ApiError(0, f"{pod} timed out")

    known = (driver(f"dead-{number}", ready=False) for number in range(150))
    sudden = (driver(f"cut-{number}") for number in range(50))
    cluster = Cluster(*known, *sudden, *(driver(f"live-{number}") for number in range(1000)))
    cluster.answer = answer
    total, silent = run(cluster).splitlines()[1001:]
    assert total.startswith("1000 GPUs on 1000 nodes") and "and 197 more: dra-gpu did not answer" in silent
