"""`make-room` against a cluster that the test plays, with all that can go wrong on the way."""

import copy
import json
import os
import signal
from dataclasses import replace

import pytest
from click.testing import CliRunner

from dra_gpu.cli import kubectl, make_room
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.gpu.inventory import Fault
from dra_gpu.core.kube.keep import KEEP, KEEP_FOR_LEGACY, LEASE_SECONDS, keep_orders, seconds_left, withdrawal_for
from dra_gpu.core.kube.orders import CORDON, Order
from dra_gpu.core.resourceslice.device_classes import class_specs
from dra_gpu.kube.client import ApiError, Client
from dra_gpu.kube.reader import PLURALS
from tests.cluster.manifests import request
from tests.unit.model.daemon import FakeClock
from tests.unit.rooms import Room

LIMIT = "nvidia.com/gpu"
KINDS = {plural: kind for kind, plural in PLURALS.items()}
BUDGET = ApiError(429, "", {"message": "Cannot evict pod as it would violate the pod's disruption budget."})


def merge(target, patch):
    for key, value in patch.items():
        if isinstance(value, dict):
            merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class Played(FakeClock):
    """The API server, dra-gpu, a scheduler that binds only what is handed over, and the clock."""

    namespace = "team"

    def __init__(self, room):
        super().__init__()
        self.room, self.obeys, self.schedules = room, True, True
        self.evicted, self.writes, self.refusals, self.due, self.exit_seconds = [], [], {}, [], {}
        self.on_write = lambda path: None
        self.version = 1

    def orders(self, node="a"):
        return keep_orders(self.room.nodes[node]["metadata"].get("annotations", {}))

    def give(self, order, node="a"):
        self.room.nodes[node]["metadata"].setdefault("annotations", {})[order.key] = order.value
        self.version += 1

    def after(self, seconds, action):
        self.due.append((self.now + seconds, action))

    def sleep(self, seconds):
        assert seconds > 0 and self.now < 1e9 + 3600, "it spins, or never ends"
        self.now += max(seconds, 1)
        for each in [each for each in self.due if each[0] <= self.now]:
            self.due.remove(each)
            each[1]()
        for node in self.room.nodes if self.obeys else ():
            in_force = (order for order in self.orders(node) if seconds_left(order, self.time()))
            self.room.withdrawals[node] = list(map(withdrawal_for, in_force))
        for name, pod in self.room.pods.items() if self.schedules else ():
            self._schedule(name, pod)

    def _schedule(self, name, pod):
        allocation = self.room.claims.get(name, {}).get("status", {}).get("allocation")
        opened = [int(order.gpu[4:]) for order in self.orders() if order.verb == KEEP_FOR_LEGACY]
        if "nodeName" in pod["spec"] or not (allocation or (opened and pod["status"].get("nominatedNodeName"))):
            return
        if allocation:
            self.room.allocate(name, "a", *(result["device"] for result in allocation["devices"]["results"]))
        else:
            self.room.grant(name, "a", LIMIT, *opened)
        pod["spec"]["nodeName"], pod["status"]["phase"] = "a", "Running"

    def _objects(self, kind):
        classes = [{"kind": "DeviceClass", "metadata": {"name": n}, "spec": spec} for n, spec in class_specs().items()]
        stored = self.room.objects() if kind in ("Node", "ResourceSlice") else self.room.stored()
        found = [each for each in (*stored, *classes) if each["kind"] == kind]
        for each in found:
            each["metadata"].setdefault("uid", each["metadata"]["name"])
            each["metadata"]["resourceVersion"] = str(self.version)
        return found

    def _find(self, path):
        *_, plural, name = path.removesuffix("/status").split("/")
        if found := next((each for each in self._objects(KINDS[plural]) if each["metadata"]["name"] == name), None):
            return found
        raise ApiError(404, "not found")

    def get(self, path, fieldSelector="", labelSelector="", **query):
        if error := self.refusals.get(last := path.rpartition("/")[2]):
            raise error
        if path in ("/version", "/apis/resource.k8s.io"):
            return {"gitVersion": "v1.34.3", "major": "1", "minor": "34", "versions": [{"version": "v1"}]}
        if path == "/api/v1":
            return {"resources": []}
        if last not in KINDS:
            return copy.deepcopy(self._find(path))
        node, items = fieldSelector.partition("spec.nodeName=")[2], self._objects(KINDS[last])
        items = [each for each in items if not labelSelector and node in ("", each.get("spec", {}).get("nodeName"))]
        return {"metadata": {}, "items": copy.deepcopy(items)}

    def request(self, method, path, body, query=None, content_type=None):
        what = "/".join(path.split("/")[-2:])
        if not query:
            self.on_write(what)
        if error := self.refusals.get(what) or (None if query else self.refusals.get(f"real {what}")):
            raise error
        if body["metadata"].get("resourceVersion", str(self.version)) != str(self.version):
            raise ApiError(409, "conflict")
        if query:
            return copy.deepcopy(self._find(path.removesuffix("/eviction")))
        self.writes.append(what)
        if path.endswith("/eviction"):
            return self._evict(body["metadata"]["name"])
        if "resourceclaims" in path and body.get("status", {}).get("allocation"):
            assert not set(self.evicted) & self.room.entries["a"].keys(), "allocated before the GPUs were free"
        merge(self._find(path), body)
        self.version += 1
        return copy.deepcopy(self._find(path))

    def _evict(self, name):
        room, node = self.room, self.room.pods[name]["spec"]["nodeName"]
        assert room.withdrawals[node], "evicted before the GPUs were kept"
        self.evicted.append(name)
        room.pods[name]["metadata"]["deletionTimestamp"] = "2999-01-01T00:00:00Z"
        self.after(
            seconds := self.exit_seconds.get(name, 3), lambda: (room.pods.pop(name), room.claims.pop(name, None))
        )
        self.after(seconds + 3, lambda: room.entries[node].pop(name))

    def run(self, *words):
        """What the command printed, with its error."""
        done = CliRunner().invoke(kubectl.group, ["make-room", *words])
        self.error = done.exception
        if not isinstance(self.error, (DraGpuError, SystemExit, type(None))):
            raise self.error
        return done.output + (f"error: {self.error}" if isinstance(self.error, DraGpuError) else "")


@pytest.fixture
def cluster(monkeypatch):
    """`target` needs both GPUs of node a, which a pod of each API holds."""
    played = Played(room := Room(a="h100:2", b="h100:1"))
    room.claiming("claim", "gpu-0"), room.legacy("legacy", 1), room.claiming("high", "gpu-0", node="b", priority=99)
    room.pending("target", request(count=2))
    monkeypatch.setattr(Client, "connect", lambda *_: played)
    monkeypatch.setattr(make_room, "time", played)
    return played


def assert_untouched(cluster, printed, why):
    assert why in printed and cluster.error, printed
    assert (cluster.evicted, cluster.orders()) == ([], [])


def test_without_apply_it_prints_the_plan_and_writes_nothing(cluster):
    assert cluster.run("target").splitlines() == [
        "pod team/target can run on a, with gpu-0, gpu-1, after preempting 2 pods:",
        "  preempt pod team/claim, of priority 0, which has gpu-0",
        "  preempt pod team/legacy, of priority 0, which has gpu-1",
        "Nothing was changed. Add --apply to carry this out.",
    ]
    assert (cluster.error, cluster.writes) == (None, [])


@pytest.mark.parametrize("limits", [None, {LIMIT: 2}])
def test_the_gpus_stay_kept_however_long_a_victim_takes(cluster, limits):
    cluster.room.pending("other", *([] if limits else [request(count=2)]), limits=limits)
    cluster.exit_seconds["claim"], seen = 3 * LEASE_SECONDS, []
    cluster.after(3 * LEASE_SECONDS, lambda: seen.extend(each.kind for each in cluster.room.withdrawals["a"]))
    assert cluster.run("other", "--apply").endswith("pod team/other runs on a\n")
    assert (cluster.evicted, cluster.orders(), seen) == (["claim", "legacy"], [], ["gpu-kept"] * 2)


def test_a_release_that_ignores_the_orders_costs_no_pod(cluster):
    cluster.obeys = False
    assert_untouched(cluster, cluster.run("target", "--apply"), "has not confirmed that it keeps gpu-0, gpu-1")


CHANGES = {
    "has been deleted meanwhile": lambda room: room.pods.pop("target"),
    "has been deleted meanwhile.": lambda room: room.pods["target"]["metadata"].update(uid="another"),
    "It is already bound to b": lambda room: room.pods["target"]["spec"].update(nodeName="b"),
    "Its spec was edited": lambda room: room.pods["target"]["spec"].update(tolerations=[{"operator": "Exists"}]),
    "disruption budget team/l": lambda room: room.budget("l", 0),
    "priority of 50": lambda room: room.pods["claim"]["spec"].update(priority=50),
    "team/newcomer was not in the plan": lambda room: room.share("claim", "newcomer"),
}


@pytest.mark.parametrize("why", CHANGES)
def test_a_change_before_the_first_eviction_ends_the_run(cluster, why):
    cluster.after(1, lambda: CHANGES[why](cluster.room))
    printed = cluster.run("target", "--apply")
    assert_untouched(cluster, printed, why)
    assert printed.endswith("Nobody was evicted.")


@pytest.mark.parametrize(
    ("what", "error", "why"),
    [
        ("legacy/eviction", BUDGET, "disruption budget"),
        ("real claim/eviction", BUDGET, "disruption budget"),
        ("legacy/eviction", ApiError(403, "no evictions"), "no evictions"),
        ("target/status", ApiError(403, "no status"), "could not be given its GPUs: no status"),
        ("nodes/a", ApiError(403, "no patch"), "the right to patch their Node"),
        ("nodes", ApiError(403, ""), "you may not list all nodes. Ask an administrator"),
        ("poddisruptionbudgets", ApiError(403, ""), "you may not list all poddisruptionbudgets"),
    ],
)
def test_what_the_api_server_would_refuse_is_found_before_any_eviction(cluster, what, error, why):
    cluster.refusals[what] = error
    assert_untouched(cluster, cluster.run("target", "--apply"), why)


@pytest.mark.parametrize("generated", [True, False])
def test_a_claim_that_takes_no_finalizer_is_allocated_only_if_it_ends_with_its_pod(cluster, generated):
    cluster.refusals["resourceclaims/target"] = ApiError(422, "", {"details": {"causes": [{"field": "spec"}]}})
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "target", "uid": "target", "controller": True}
    cluster.room.claims["target"]["metadata"]["ownerReferences"] = [owner] * generated
    printed = cluster.run("target", "--apply")
    if generated:
        assert printed.endswith("pod team/target runs on a\n")
    else:
        assert_untouched(cluster, printed, "Create the claim again with kubectl")


def test_a_budget_that_tightens_halfway_is_waited_for(cluster):
    cluster.refusals["real legacy/eviction"] = BUDGET
    cluster.after(100, cluster.refusals.clear)
    printed = cluster.run("target", "--apply")
    assert "waiting for pod team/legacy: Cannot evict" in printed and cluster.error is None


def test_a_pod_that_runs_is_bad_input(cluster):
    assert_untouched(cluster, cluster.run("claim", "--apply"), "It runs on a.")
    assert isinstance(cluster.error, InputError)


@pytest.mark.parametrize("words", [(), ("target", "--pending"), ("--pending", "--max-evictions=-1"), ("",)])
def test_it_needs_one_pod_or_all(cluster, words):
    cluster.run(*words, "--apply")
    assert cluster.error and not cluster.writes


@pytest.mark.parametrize(
    ("node", "pod", "why"),
    [("a", "other", "a/gpu-0 for another pod"), ("a", "target", "for this pod"), ("b", "target", "of b for this pod")],
)
def test_of_two_runs_that_start_together_the_later_gives_way(cluster, node, pod, why):
    theirs = Order(KEEP, "GPU-0", pod, "theirs", int(cluster.time()) + LEASE_SECONDS)

    def overtake(_):
        cluster.on_write = lambda _: None
        cluster.give(theirs, node)

    cluster.on_write = overtake
    assert why in cluster.run("target", "--apply")
    assert (cluster.evicted, [*cluster.orders("a"), *cluster.orders("b")]) == ([], [theirs])


def test_the_orders_of_a_run_that_died_are_in_the_way_only_until_they_end(cluster):
    cluster.give(Order(KEEP_FOR_LEGACY, "GPU-0", "target", "dead", int(cluster.time()) + LEASE_SECONDS))
    assert f"try again in {LEASE_SECONDS} s" in cluster.run("target", "--apply")
    cluster.sleep(LEASE_SECONDS)
    assert "runs on a" in cluster.run("target", "--apply") and not cluster.orders()


def test_an_administrators_cordon_ends_the_run_and_stays(cluster):
    cordon = Order(CORDON, "GPU-1", "fan")
    cluster.exit_seconds["claim"] = 50
    cluster.after(20, lambda: cluster.give(cordon))
    assert cluster.run("target", "--apply").endswith("somebody has cordoned a/gpu-1.\n2 pods had been evicted.")
    assert not cluster.orders() and cluster.room.nodes["a"]["metadata"]["annotations"][cordon.key] == cordon.value
    assert not cluster.room.claims["target"]["status"]


def test_a_gpu_that_fails_meanwhile_is_not_handed_over(cluster):
    views, fault = cluster.room.views, Fault("GPU-0", "xid", "It fell off the bus.", failed=True)
    cluster.exit_seconds["claim"] = 50
    cluster.after(20, lambda: views.update(a=replace(views["a"], faults=(fault,))))
    assert "a/gpu-0 has gone off offer: It fell off the bus." in cluster.run("target", "--apply")
    assert not cluster.room.claims["target"]["status"] and not cluster.orders()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_an_interrupted_run_releases_the_gpus_and_a_new_one_evicts_nobody_else(cluster, number, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    cluster.exit_seconds = {"claim": 50, "legacy": 50}
    cluster.after(20, lambda: os.kill(os.getpid(), number))
    cluster.run("target", "--apply")
    assert cluster.error and not cluster.orders()
    cluster.sleep(1)
    assert "after waiting for 2 pods" in cluster.run("target", "--apply")
    assert (cluster.error, cluster.evicted) == (None, ["claim", "legacy"])


def test_a_run_that_was_suspended_past_its_orders_allocates_nothing(cluster):
    cluster.after(5, lambda: setattr(cluster, "now", cluster.now + 2 * LEASE_SECONDS))
    assert "has run out" in cluster.run("target", "--apply")
    assert not cluster.room.claims["target"]["status"]


def test_a_victim_that_never_ends_is_named_when_the_time_is_up(cluster):
    cluster.exit_seconds["legacy"] = 9999
    assert "still waiting for:\n  pod team/legacy to end\n" in cluster.run("target", "--apply", "--timeout", "30s")
    assert not cluster.orders()


def test_a_claim_that_tolerates_the_taint_is_not_allocated_over(cluster):
    cluster.exit_seconds["legacy"] = 50
    cluster.after(20, lambda: cluster.room.claiming("intruder", "gpu-0"))
    assert "claim team/intruder has taken one of the GPUs" in cluster.run("target", "--apply")
    assert not cluster.room.claims["target"]["status"] and not cluster.orders()


def test_a_pod_that_is_not_placed_does_not_keep_its_allocation(cluster):
    cluster.schedules = False
    assert "the pod was not placed. The scheduler last said: 0/2 nodes" in cluster.run("target", "--apply")
    assert "target/status" in cluster.writes and not cluster.room.claims["target"]["status"] and not cluster.orders()


def test_a_legacy_pod_that_loses_anyway_is_told_to_whom(cluster):
    cluster.schedules, pod = False, cluster.room.pending("old", limits={LIMIT: 2})
    cluster.on_write = lambda what: what == "old/status" and cluster.after(1, lambda: cluster.room.legacy("winner", 0))
    assert "The scheduler gave the freed GPUs to team/winner instead." in cluster.run("old", "--apply")
    assert "nominatedNodeName" not in pod["status"] and not cluster.orders()


def test_a_move_that_has_lost_its_place_does_not_become_a_preemption(cluster):
    room = cluster.room
    del room.pods["high"], room.claims["high"], room.entries["b"]["high"]
    room.legacy("legacy", 1, movable=True)
    cluster.after(1, lambda: room.claiming("quicker", "gpu-0", node="b"))
    assert_untouched(cluster, cluster.run("target", "--apply"), "would fit nowhere else, and the plan was to move it")


def test_moved_pods_have_their_places_before_any_pod_is_preempted(cluster):
    room = cluster.room
    del room.pods["high"], room.claims["high"], room.entries["b"]["high"]
    room.legacy("legacy", 1, movable=True)
    cluster.after(30, lambda: cluster.evicted.append(room.legacy("later", 0, node="b", movable=True) and "replaced"))
    assert cluster.run("target", "--apply").endswith("pod team/legacy has a replacement that runs\n")
    assert cluster.evicted == ["legacy", "replaced", "claim"]


@pytest.mark.parametrize("apply", [(), ("--apply",)])
def test_pending_pods_are_served_by_priority_within_the_limit(cluster, apply):
    cluster.room.pending("first", priority=30), cluster.room.pending("last", priority=5)
    printed = cluster.run("--pending", "--max-evictions", "1", *apply)
    heads = [line.split(",")[0] for line in printed.splitlines() if " can run " in line or line.startswith("no ")]
    assert heads == ["pod team/first can run on a", *(f"no plan lets pod team/{n} run:" for n in ("target", "last"))]
    assert "the limit leaves 0" in printed and (cluster.error, len(cluster.evicted)) == (None, len(apply))


def test_one_pods_failure_does_not_stop_the_others_but_fails_the_command(cluster):
    cluster.refusals["target/status"] = ApiError(403, "no status")
    cluster.room.pending("second", priority=5)
    printed = cluster.run("--pending", "--apply")
    assert "pod team/second runs on a" in printed and printed.endswith("for 1 of the pods.")


def test_explain_mentions_a_plan_only_where_there_is_one_and_it_can_be_checked(cluster):
    def remedy():
        done = CliRunner().invoke(kubectl.group, ["explain", "target", "-o", "json"])
        return json.loads(done.output)["items"][0]["cause"]["remedy"]

    assert "on a after preempting 2 pods: see `kubectl gpu make-room target -n team`" in remedy()
    cluster.refusals["poddisruptionbudgets"] = ApiError(403, "")
    assert "make-room" not in remedy()
    cluster.refusals.clear(), cluster.room.budget("l", 0)
    assert "make-room" not in remedy()
