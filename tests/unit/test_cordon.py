"""`cordon`, `uncordon` and `drain` against a cluster that the test plays, and what `status` and `explain` show."""

import copy
import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from dra_gpu.cli import cordon, drain, kubectl, uncordon
from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.kube.node_status import ANNOTATION, status_annotation
from dra_gpu.core.kube.orders import CORDON, Order, orders
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.ledger.queue import Queue
from dra_gpu.core.view import GpuPolicy
from dra_gpu.core.withdrawal import GPU_CORDONED, RuleTaint, Withdrawal, by_uuid
from dra_gpu.kube.client import ApiError, Client
from tests.cluster import manifests
from tests.unit import gpus, test_status
from tests.unit.model.daemon import FakeClock
from tests.unit.snapshots import NEWEST, bound, driver_pod, explained, held, says
from tests.unit.test_explain_checks import EVERY_CLUSTER, reported

TWO = gpus.node("h100:2")
UUIDS = FIRST, SECOND = [gpu.uuid for gpu in TWO.inventory.gpus]
KEY = f"cordon.gpu.nvidia.com/{FIRST}"
STATIC_UID = "a" * 32
BUDGET = ApiError(429, "", {"message": "Cannot evict pod as it would violate the pod's disruption budget."})
run_status = test_status.run


class Played(FakeClock):
    """The API server, a node's dra-gpu, and the clock. An evicted pod ends in 3 s, and its GPU is free 3 s later."""

    def __init__(self):
        super().__init__()
        self.annotations, self.pods, self.claims, self.entries = {}, {}, {}, {}
        self.daemon, self.refusals, self.evicted, self.due = "current", {}, [], []
        self._report()

    def add(self, name, *numbers, owner="ReplicaSet", claim=None, uid=None, **metadata):
        """A pod on these GPUs. `claim` is the name of one that the pod names, or "" for a generated one."""
        pod = bound(manifests.pod(name, claims=[claim] if claim else ()))
        reference = {"apiVersion": "apps/v1", "kind": owner, "name": "o", "uid": name[0], "controller": True}
        pod["metadata"] |= metadata | ({"ownerReferences": [reference]} if owner else {})
        self.pods[name], uid = pod, uid or pod["metadata"]["uid"]
        grants = tuple(GrantedDevice(UUIDS[n], DeviceRef(UUIDS[n])) for n in numbers)
        self.entries[name] = LedgerEntry(name, "legacy" if claim is None else "dra", "active", grants, pods=(uid,))
        if claim is not None:
            self.claims[name] = held(claim or name, *(f"gpu-{n}" for n in numbers))
            self.claims[name]["status"]["reservedFor"] = [{"uid": uid}]
        self._report()

    def after(self, seconds, action):
        self.due.append((self.now + seconds, action))

    def sleep(self, seconds):
        assert seconds > 0 and self.now < 1e9 + 3600, "it spins, or never ends"
        self.now += seconds
        for each in [each for each in self.due if each[0] <= self.now]:
            self.due.remove(each)
            each[1]()
        self._report()

    def _report(self):
        found = orders(self.annotations, CORDON) if self.daemon == "current" else ()
        asked = [Withdrawal(order.gpu, GPU_CORDONED, order.reason, order.id) for order in found]
        withdrawals = by_uuid(asked, TWO.inventory, TWO.numbers)
        view = replace(TWO, entries=tuple(self.entries.values()), withdrawals=withdrawals)
        if self.daemon != "down":
            report = status_annotation(view, Config(), None, (), Queue(), in_pod=True, settled=withdrawals)
            self.annotations[ANNOTATION] = report

    def get(self, path, **query):
        if error := self.refusals.get(path.rpartition("/")[2]):
            raise error
        node = {"metadata": {"name": "a", "uid": "a", "annotations": self.annotations}}
        lists = {"nodes": [node], "pods": [*self.pods.values()], "resourceclaims": [*self.claims.values()]}
        answers = {name: {"metadata": {}, "items": items} for name, items in lists.items()}
        answers |= {"a": node, "resource.k8s.io": {"versions": [{"version": "v1"}]}}
        if (answer := answers.get(path.rpartition("/")[2])) is None:
            raise ApiError(404, "not found")
        return copy.deepcopy(answer)

    def request(self, method, path, body, query=None, content_type=None):
        name = body["metadata"].get("name")
        if error := self.refusals.get(name):
            raise error
        if not query and method == "PATCH":
            merged = self.annotations | body["metadata"]["annotations"]
            self.annotations = {key: value for key, value in merged.items() if value is not None}
        elif not query:
            assert orders(self.annotations, CORDON)[0].id in self.annotations[ANNOTATION], "evicted before the cordon"
            self.evicted.append(name)
            self.pods[name]["metadata"]["deletionTimestamp"] = "now"
            self.after(3, lambda: (self.pods.pop(name), self.claims.pop(name, None)))
            self.after(6, lambda: self.entries.pop(name))
        return self.get("a")

    def run(self, *words):
        """What the command printed, with its error."""
        done = CliRunner().invoke(kubectl.group, words)
        self.error = done.exception
        assert self.error is None or isinstance(self.error, (DraGpuError, SystemExit)), repr(self.error)
        return done.output + (f"error: {self.error}" if isinstance(self.error, DraGpuError) else "")


@pytest.fixture
def cluster(monkeypatch):
    played = Played()
    monkeypatch.setattr(Client, "connect", lambda *_: played)
    for module in cordon, uncordon, drain:
        monkeypatch.setattr(module, "time", played)
    return played


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("", ""),
        ("the fan rattles", "the fan rattles"),
        ("true", "true"),
        ('{"reason": "fan", "until": "a field of a later release"}', "fan"),
        ('{"reason": 7, "id": []}', ""),
        ('{"reason": "a\\u001b[2J\\ud800b\\n"}', "a [2J b"),
        ("[" * 100_000, "[" * 256),
    ],
    ids=range(7),
)
def test_any_value_of_the_annotation_cordons(value, reason):
    found = orders({KEY: value, "gpu.nvidia.com/cordon": "", f"reset.gpu.nvidia.com/{FIRST}": ""}, CORDON)
    assert found == (Order(CORDON, FIRST, reason),)


def test_a_cordon_keeps_its_reason_until_it_is_given_another_or_lifted(cluster):
    cluster.annotations["cordon.gpu.nvidia.com/gpu-0"] = "by hand"
    assert cluster.run("cordon", "a", "gpu-0", FIRST.lower()) == "a/gpu-0 cordoned\n"
    cluster.run("drain", "a", "--all")
    assert {order.gpu: order.reason for order in orders(cluster.annotations, CORDON)} == {
        FIRST: "by hand",
        SECOND: "drained",
    }
    cluster.run("cordon", "a", "gpu-0", "--reason", "Lüfter")
    assert json.loads(cluster.annotations[KEY])["reason"] == "Lüfter"
    assert cluster.run("uncordon", "a", "gpu-1") == "a/gpu-1 uncordoned\n"
    assert cluster.run("uncordon", "a", "gpu-0", "gpu-1") == "a/gpu-0 uncordoned\na/gpu-1 already uncordoned\n"
    assert list(cluster.annotations) == [ANNOTATION]


def test_the_cordon_of_a_replaced_gpu_can_be_lifted(cluster):
    cluster.annotations["cordon.gpu.nvidia.com/GPU-gone"] = ""
    assert "GPU-gone uncordoned" in cluster.run("uncordon", "a", "GPU-gone")
    assert list(cluster.annotations) == [ANNOTATION]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["cordon", "b", "gpu-0"], "no node 'b'. The nodes with GPUs are a."),
        (["drain", "../pods", "--all"], "no node '../pods'"),
        (["cordon", "a", "gpu-0", "gpu-2"], f"no GPU 'gpu-2'. Its GPUs are gpu-0 ({FIRST}), gpu-1 ({SECOND})."),
        (["uncordon", "a", "\x1b[2J"], r"no GPU '\x1b[2J'"),
        (["cordon", "a", "gpu-0", "--reason", "a\x1b[2J"], r"contains '\x1b'"),
        (["cordon", "a", "gpu-0", "--reason", "a" * 257], "Shorten it to 256"),
        (["drain", "a"], "or give --all"),
        (["drain", "a", "gpu-0", "--all"], "not both"),
        (["drain", "a", "gpu-0", "--timeout", "5"], "like 90s"),
        (["drain", "a", "gpu-0", "--timeout=-1s"], "like 90s"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(cluster, words, text):
    assert text in cluster.run(*words)
    assert isinstance(cluster.error, InputError) or cluster.error.code == 2
    assert list(cluster.annotations) == [ANNOTATION]


@pytest.mark.parametrize("daemon", ["down", "released"])
@pytest.mark.parametrize("verb", ["cordon", "drain"])
def test_nothing_is_done_until_a_live_dra_gpu_confirms_this_very_order(cluster, daemon, verb):
    cluster.run("cordon", "a", "gpu-0")
    cluster.add("web", 0)
    cluster.daemon = daemon
    assert cluster.run(verb, "a", "gpu-0").startswith("error: the cordon is recorded, but dra-gpu on a has not")
    assert KEY in cluster.annotations and cluster.evicted == []


def test_an_uncordon_is_not_done_while_dra_gpu_is_down(cluster):
    cluster.run("cordon", "a", "gpu-0")
    cluster.daemon = "down"
    assert cluster.run("uncordon", "a", "gpu-0").startswith("error: the cordon is removed, but")


def test_a_drain_evicts_the_gpus_pods_and_outwaits_the_ledger(cluster):
    cluster.add("both", 0, 1, claim="")
    cluster.add("daemon", 0, owner="DaemonSet")
    cluster.add("other", 1, owner=None)
    cluster.add("ending", 0, owner=None, deletionTimestamp="now")
    cluster.after(20, lambda: cluster.pods.pop("ending"))
    cluster.after(60, lambda: cluster.entries.pop("ending"))
    cluster.claims["admin"] = held("monitor", "gpu-0", adminAccess=True)
    cluster.claims["elsewhere"] = held("elsewhere", "gpu-0", node="b")
    cluster.claims["tenth"] = held("tenth", "gpu-01")
    assert cluster.run("drain", "a", "gpu-0").splitlines() == [
        "a/gpu-0 cordoned",
        "ignoring claim team/monitor, which has only admin access; its processes can block a reset",
        "evicting pod team/both",
        "evicting pod team/daemon",
        "waiting for pod team/both to end",
        "waiting for pod team/daemon to end",
        "waiting for pod team/ending to end",
        "pod team/both evicted",
        "pod team/daemon evicted",
        "waiting for dra-gpu to take gpu-0 back from the pod with UID uid-ending",
        "a/gpu-0 drained",
    ]
    assert list(cluster.entries) == ["other"]


def test_a_drain_catches_a_pod_that_was_on_its_way(cluster):
    cluster.after(1.5, lambda: cluster.add("late", 0))
    assert cluster.run("drain", "a", "gpu-0").endswith("drained\n")
    assert (cluster.evicted, cluster.entries) == (["late"], {})


def test_a_claim_that_is_allocated_without_a_pod_holds_the_drain_up(cluster):
    cluster.claims["early"] = held("early", "gpu-0-mig-1g10gb-19-0")
    assert "still waiting for:\n  claim team/early" in cluster.run("drain", "a", "gpu-0", "--timeout", "1m30s")
    assert 90 <= cluster.now - 1e9 < 92


@pytest.mark.parametrize(
    ("pod", "text", "force_helps"),
    [
        ({"owner": None}, "has no controller", True),
        ({"claim": "shared"}, "names the claim shared", True),
        ({"uid": STATIC_UID, "annotations": {"kubernetes.io/config.mirror": STATIC_UID}}, "is a static pod", False),
        ({"owner": None, "annotations": {"kubernetes.io/config.mirror": STATIC_UID}}, "has no controller", True),
    ],
)
def test_one_pod_that_must_not_be_evicted_spares_them_all(cluster, pod, text, force_helps):
    cluster.add("web", 0)
    cluster.add("special", 0, **pod)
    assert f"pod team/special {text}" in cluster.run("drain", "a", "gpu-0")
    assert cluster.evicted == [] and KEY in cluster.annotations
    assert cluster.run("drain", "a", "gpu-0", "--force").endswith("drained\n") == force_helps


def test_a_replacement_that_returns_to_the_gpu_ends_the_drain(cluster):
    cluster.add("web-1", 0, claim="shared")
    cluster.after(2, lambda: cluster.add("web-2", 0, claim="shared"))
    assert "web-2 has replaced an evicted pod on the same GPU" in cluster.run("drain", "a", "gpu-0", "--force")
    assert cluster.evicted == ["web-1"]


def test_a_drain_outlasts_a_budget_and_an_api_server_that_restarts(cluster):
    cluster.add("web", 0)
    cluster.refusals["web"] = BUDGET
    cluster.after(10, lambda: cluster.refusals.update(pods=ApiError(0, "cannot reach it")))
    cluster.after(60, cluster.refusals.clear)
    printed = cluster.run("drain", "a", "gpu-0")
    assert (printed.count("disruption budget"), printed.count("cannot reach it")) == (1, 1)
    assert printed.endswith("drained\n") and cluster.evicted == ["web"]


def test_a_drain_stops_at_a_missing_right_or_an_uncordon(cluster):
    cluster.add("web", 0)
    cluster.refusals = {"resourceclaims": ApiError(403, "may not list claims")}
    assert "may not list claims" in cluster.run("drain", "a", "gpu-0") and KEY not in cluster.annotations
    cluster.refusals = {"web": ApiError(403, "forbidden")}
    assert "cannot evict pod team/web: forbidden" in cluster.run("drain", "a", "gpu-0")
    cluster.refusals = {"web": BUDGET}
    cluster.after(10, lambda: cluster.annotations.pop(KEY))
    assert "somebody has uncordoned gpu-0" in cluster.run("drain", "a", "gpu-0")


def test_a_dry_run_changes_nothing(cluster):
    cluster.add("web", 0)
    cluster.add("db", 0, claim="")
    cluster.refusals["db"] = BUDGET
    assert cluster.run("drain", "a", "gpu-0", "--dry-run").splitlines() == [
        "a/gpu-0 would be cordoned",
        "would evict pod team/web",
        f"would wait for pod team/db: {BUDGET.message}",
    ]
    assert cluster.evicted == [] and list(cluster.annotations) == [ANNOTATION]


def withdrawn(kind=GPU_CORDONED):
    return replace(TWO, withdrawals=(Withdrawal(FIRST, kind, "fan"),))


@EVERY_CLUSTER
@pytest.mark.parametrize("kind", [GPU_CORDONED, "resetting"])
def test_status_shows_a_withdrawal_and_does_not_call_it_unhealthy(run_status, features, kind):
    objects = [*reported(withdrawn(kind), features), driver_pod()]
    printed = run_status(objects)
    assert f"0 unhealthy, 1 {kind}.\na/gpu-0: it is " in printed and ": fan\n" in printed
    first, second = run_status(objects, "-o", "json")["nodes"][0]["gpus"]
    assert (first["states"], first["healthy"], first["faults"]) == ([kind], None, [])
    assert (first["withdrawals"], second["withdrawals"]) == ([{"kind": kind, "message": "fan"}], [])


def test_status_warns_of_cordons_that_keep_no_pod_away(run_status):
    objects = [*reported(TWO), driver_pod()]
    objects[0]["metadata"]["annotations"] |= {KEY: "", "cordon.gpu.nvidia.com/GPU-gone": ""}
    printed = run_status(objects)
    assert "gpu-0 is cordoned, but dra-gpu has not confirmed" in printed and "uncordon a GPU-gone" in printed


@EVERY_CLUSTER
@pytest.mark.parametrize("wanted", [manifests.claim("c", manifests.request(count=2)), manifests.legacy_pod("p", 2)])
def test_explain_names_the_cordon_and_its_reason(features, wanted):
    objects = reported(withdrawn(), features, **{"nvidia.com/gpu": "2"})
    objects[0]["status"]["allocatable"] = objects[0]["status"]["allocatable"] | {"nvidia.com/gpu": "1"}
    says(explained(wanted, objects), "withdrawn", "a/gpu-0: it is cordoned: fan.", "kubectl gpu uncordon a gpu-0")


def test_a_rule_on_a_gpu_that_is_only_for_legacy_pods_shows_in_status_and_explain(run_status):
    view = gpus.node("h100:1", GpuPolicy(apis=frozenset({"legacy"})))
    objects = reported(
        replace(view, rule_taints=(RuleTaint(DeviceRef(FIRST), "repair"),)), NEWEST, **{"nvidia.com/gpu": "1"}
    )
    objects[0]["status"]["allocatable"] = objects[0]["status"]["allocatable"] | {"nvidia.com/gpu": "0"}
    says(explained(manifests.legacy_pod("p"), objects), "device-taint", "DeviceTaintRule repair")
    assert "a/gpu-0: the DeviceTaintRule repair taints it" in run_status([*objects, driver_pod()])
