"""Which pods make-room would move or preempt, and why it sometimes would not."""

import itertools
import random

import pytest

from benchmarks import packing
from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.view import Features, GpuPolicy
from dra_gpu.core.withdrawal import GPU_CORDONED, GPU_KEPT, Withdrawal
from dra_gpu.explain.room.allocation import allocation_for, claims_on
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.planner import NoPlan
from dra_gpu.explain.room.verdict import UNGUARDED
from tests.cluster.manifests import SHARE, alternative, container, first_available, opaque, request
from tests.unit import gpus
from tests.unit.rooms import Room, partition
from tests.unit.snapshots import COUNTERS, NEWEST, driver_pod

LIMIT = "nvidia.com/gpu"
EVERY_CLUSTER = pytest.mark.parametrize("features", [Features(), COUNTERS, NEWEST], ids=["plain", "counters", "newest"])
SMALL = partition("1g.10gb")


def steps(plan):
    """The pods that move, and those that are preempted."""
    assert isinstance(plan, Plan), plan
    groups = ([move.tenant for move in plan.moves], plan.preempted)
    return tuple(sorted(pod["metadata"]["name"] for each in group for pod in each.running) for group in groups)


def refused(found, kind, *pieces):
    assert isinstance(found, NoPlan), list(found.lines())
    text = " ".join(found.reasons)
    assert (found.kind, [piece for piece in pieces if piece not in text]) == (kind, []), text


def mig_room(count=2):
    return Room(COUNTERS, a=gpus.node(f"h100:{count}", gpus.DYNAMIC))


def small(room, name, gpu, start, **options):
    room.claiming(name, f"gpu-{gpu}-mig-1g10gb-19-{start}", asks=SMALL, **{"movable": True} | options)


@EVERY_CLUSTER
@pytest.mark.parametrize("asks", [{"limits": {LIMIT: 3}}, {}], ids=["limit", "claim"])
def test_the_lowest_pods_of_both_apis_go_for_a_pod_of_either(features, asks):
    room = Room(features, a="h100:4")
    room.claiming("claim-low", "gpu-0", priority=1), room.claiming("claim-high", "gpu-1", priority=5)
    room.legacy("legacy-low", 2, priority=2)
    room.pending("target", *([] if asks else [request(count=3)]), **asks)
    plan = room.plan("target")
    assert steps(plan) == ([], ["claim-low", "legacy-low"])
    assert sorted(plan.spot.gpus) == ["gpu-0", "gpu-2", "gpu-3"]


@pytest.mark.parametrize(
    ("first", "second", "chosen"),
    [
        ([(5, 2, 0)], [(1, 1, 0), (1, 1, 0)], "b"),  # the highest priority counts before the number
        ([(5, 2, 0)], [(5, 1, 0), (-9, 1, 0)], "a"),  # and a negative one does not make a further victim cheap
        ([(5, 1, 0), (4, 1, 0)], [(5, 1, 0), (3, 1, 0)], "b"),
        ([(5, 2, 0)], [(5, 2, 30)], "b"),  # it has run for less time
    ],
)
def test_nodes_rank_as_in_the_schedulers_preemption(first, second, chosen):
    room = Room(a="h100:2", b="h100:2")
    for node, pods in {"a": first, "b": second}.items():
        free = iter(["gpu-0", "gpu-1"])
        for number, (priority, count, minute) in enumerate(pods):
            room.claiming(
                f"{node}{number}", *itertools.islice(free, count), node=node, priority=priority, minute=minute
            )
    room.pending("target", request(count=2))
    assert room.plan("target").spot.node == chosen


@pytest.mark.parametrize("seed", range(25))
def test_no_set_of_victims_is_lower_or_fewer_than_the_plans(seed):
    chance, room, pods, free = random.Random(seed), Room(a="h100:8"), {}, list(range(8))
    while free:
        name, taken = f"pod-{len(pods)}", [free.pop() for _ in range(min(len(free), chance.choice([1, 1, 2, 3])))]
        pods[name] = len(taken), (priority := chance.randint(1, 3))
        devices = (f"gpu-{number}" for number in taken)
        room.legacy(name, *taken, priority=priority) if seed % 2 else room.claiming(name, *devices, priority=priority)
    room.pending("target", request(count=(wanted := chance.randint(1, 6))))

    def cost(names):
        return max(pods[name][1] for name in names), len(names), sum(pods[name][1] for name in names)

    every = (each for size in range(1, 9) for each in itertools.combinations(pods, size))
    best = min(cost(each) for each in every if sum(pods[name][0] for name in each) >= wanted)
    assert cost(steps(room.plan("target"))[1]) == best


@pytest.mark.parametrize(
    ("theirs", "ours", "why"),
    [(10, {}, "priority of 10 is not below 10"), (0, {"preemptionPolicy": "Never"}, "preemptionPolicy is Never")],
)
def test_a_pod_that_may_not_be_preempted_can_still_move(theirs, ours, why):
    for movable in False, True:
        room = Room(a="h100:2", b="h100:1")
        room.claiming("holder", "gpu-0", priority=theirs, movable=movable)
        room.pending("target", request(count=2), **ours)
        if movable:
            assert steps(room.plan("target")) == (["holder"], [])
        else:
            refused(room.plan("target"), "blocked", "team/holder has not opted in", why)


def test_nobody_goes_unless_that_is_enough():
    room = Room(a="h100:2")
    room.claiming("low", "gpu-0"), room.claiming("high", "gpu-1", priority=99)
    room.pending("target", request(count=2))
    refused(room.plan("target"), "blocked", "team/high")


def test_any_moves_come_before_one_preemption():
    room = Room(a="h100:2", b="h100:2", c="h100:1", d="h100:1")
    room.claiming("lowest", "gpu-0", "gpu-1", priority=-5)
    room.claiming("one", "gpu-0", node="b", movable=True, priority=99), room.legacy("two", 1, node="b", movable=True)
    room.pending("target", request(count=2))
    plan = room.plan("target")
    assert steps(plan) == (["one", "two"], []) and {move.spot.node for move in plan.moves} == {"c", "d"}


def test_scarce_places_go_to_the_pods_that_cannot_be_preempted():
    room = Room(a="h100:3", b="h100:1")
    (
        room.claiming("high-1", "gpu-0", movable=True, priority=50),
        room.claiming("high-2", "gpu-1", movable=True, priority=50),
    )
    room.claiming("low", "gpu-2", movable=True)
    room.pending("target", request(count=2))
    moved, preempted = steps(room.plan("target"))
    assert (len(moved), preempted) == (1, ["low"])


TOLERATES = request(tolerations=[{"operator": "Exists"}])
GREEDY = [container(resources={"requests": {"cpu": "600"}})]
SPREAD = [{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule"}]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"owner": ""}, "has no controller"),
        ({"nodeSelector": {"kubernetes.io/hostname": "a"}}, "no place elsewhere"),
        ({"containers": GREEDY}, "no place elsewhere"),
        ({"topologySpreadConstraints": SPREAD}, "no place elsewhere"),
        ({"asks": TOLERATES}, "tolerates the taint"),
        ({"asks": request(where="device.attributes['gpu.nvidia.com'].productName == 'x'")}, "would fit nowhere"),
    ],
)
def test_a_pod_moves_only_if_its_replacement_would_run_elsewhere(options, why):
    room = Room(a="h100:2", b="h100:2")
    room.claiming("holder", "gpu-0", movable=True, priority=50, **options)
    room.claiming("filler", "gpu-0", node="b", priority=50, containers=GREEDY)
    room.pending("target", request(count=2))
    refused(room.plan("target"), "blocked", why)


def test_a_pod_does_not_move_onto_a_gpu_that_is_kept():
    room = Room(a="h100:2")
    room.claiming("holder", "gpu-0", movable=True, priority=50)
    room.pending("target", request(count=2))
    refused(room.plan("target"), "blocked", "no place elsewhere")


IGNORES = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
FAILS = {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [1]}}


@pytest.mark.parametrize(
    ("job", "moved"),
    [
        ({"backoffLimit": 0}, 0),
        ({"backoffLimit": 1}, 1),
        ({"backoffLimit": 2}, 2),
        ({"backoffLimit": 0, "podFailurePolicy": {"rules": [IGNORES, FAILS]}}, 2),
        ({"backoffLimit": 9, "podFailurePolicy": {"rules": [FAILS, IGNORES]}}, 0),
    ],
)
def test_a_move_never_fails_a_job_and_a_preemption_says_that_it_may(job, moved):
    room = Room(a="h100:2", b="h100:1", c="h100:1")
    room.job("j", **job)
    for number in range(2):
        room.claiming(f"job-{number}", f"gpu-{number}", movable=True, owner="Job")
    room.pending("target", request(count=2))
    plan = room.plan("target")
    assert (len(plan.moves), len(plan.preempted)) == (moved, 2 - moved)
    assert sum("may fail its Job" in note for note in plan.notes) == 2 - moved


def test_a_budget_counts_all_victims_together():
    room = Room(a="h100:3")
    room.claiming("web-0", "gpu-0"), room.legacy("web-1", 1), room.claiming("dearer", "gpu-2", priority=5)
    room.budget("w", 1)
    room.pending("two", request(count=2)), room.pending("three", request(count=3))
    assert steps(room.plan("two"))[1][0] == "dearer"
    refused(room.plan("three"), "blocked", "disruption budget team/w, which allows 1 eviction")


@pytest.mark.parametrize(
    ("ready", "budget", "may_go"),
    [
        (True, {"unhealthyPodEvictionPolicy": "AlwaysAllow"}, False),
        (False, {"unhealthyPodEvictionPolicy": "AlwaysAllow"}, True),
        (False, {"status": {"currentHealthy": 1, "desiredHealthy": 1}}, True),
        (False, {"status": {"currentHealthy": 0, "desiredHealthy": 1}}, False),
        (True, {"selector": {}}, False),
        (True, {"selector": None}, True),
    ],
)
def test_a_budget_covers_the_pods_that_the_eviction_api_says(ready, budget, may_go):
    room = Room(a="h100:1")
    room.claiming("web", "gpu-0")["status"]["conditions"] = [{"type": "Ready", "status": str(ready)}]
    room.budget("w", 0, **budget), room.pending("target")
    assert isinstance(room.plan("target"), Plan) == may_go


def test_the_pods_of_a_shared_claim_go_all_or_none():
    room = Room(a="h100:1")
    room.claiming("first", "gpu-0"), room.share("first", "second", priority=3)
    room.pending("above"), room.pending("between", priority=2)
    assert steps(room.plan("above")) == ([], ["first", "second"])
    refused(room.plan("between"), "blocked", "priority of 3")
    refused(room.plan("above", most_evictions=1), "blocked", "2 evictions, and the limit leaves 1")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda room: room.share("web", "other", owner="ReplicaSet"), "replacement would keep the same GPU"),
        (lambda room: (room.budget("w", 5), room.budget("w", 5, "second")), "several disruption budgets"),
        (lambda room: room.pods.pop("web"), "claim team/web is not settled"),
        (lambda room: room.pods["web"]["metadata"].update(deletionTimestamp="2030-01-01T11:00:00Z"), "stuck"),
    ],
)
def test_holders_that_an_eviction_would_not_remove(change, why):
    room = Room(a="h100:1")
    room.claiming("web", "gpu-0"), change(room), room.pending("target")
    refused(room.plan("target"), "blocked", why)


def test_a_terminating_pod_is_waited_for_instead_of_evicting_another():
    room = Room(a="h100:2")
    room.claiming("low", "gpu-0"), room.pending("target")
    room.claiming("ending", "gpu-1", priority=99)["metadata"]["deletionTimestamp"] = "2030-01-01T12:00:20Z"
    plan = room.plan("target")
    assert (plan.evictions, plan.spot.gpus, plan.summary) == (0, ["gpu-1"], "waiting for 1 pod")


def test_the_gpu_with_the_fewest_partitions_is_cleared():
    room = mig_room(3)
    for gpu, starts in enumerate([(0, 1, 2), (3, 6), (0, 2, 4, 6)]):
        for start in starts:
            small(room, f"p-{gpu}-{start}", gpu, start)
    room.pending("target", priority=0)
    plan = room.plan("target")
    assert steps(plan) == (["p-1-3", "p-1-6"], []) and plan.spot.gpus == ["gpu-1"]


def test_only_the_partitions_in_the_way_of_a_placement_move():
    room = mig_room()
    for gpu, start in (0, 0), (0, 1), (0, 5), (1, 0), (1, 2), (1, 4), (1, 6):
        small(room, f"p-{gpu}-{start}", gpu, start)
    room.pending("target", partition("3g.40gb"), priority=0)
    plan = room.plan("target")
    assert steps(plan) == (["p-0-5"], []) and [pick.device.name for pick in plan.spot.picks] == ["gpu-0-mig-3g40gb-9-4"]


def test_moves_must_hold_in_whichever_order_the_replacements_come():
    """On gpu-1 slices 4, 5 and 0 are free. The scheduler would put the 1g at 4, where alone the 2g fits."""
    room = mig_room()
    small(room, "one", 0, 6), room.claiming("two", "gpu-0-mig-2g20gb-14-0", asks=partition("2g.20gb"), movable=True)
    for start in 1, 2, 3, 6:
        small(room, f"fixed-{start}", 1, start, movable=False)
    room.pending("target", priority=0)
    refused(room.plan("target"), "blocked", "no place elsewhere")


def test_moves_hold_under_a_random_load_and_let_more_of_it_in():
    """The benchmark places each moved pod as the scheduler would, and fails if one does not fit."""
    requests = list(itertools.islice(packing.trace(packing.MIXES["medium"], 0), 2000))
    unmoved = packing.percent_accepted(packing.Layout("", packing.ours(packing.BY_PROFILE), False), requests, 0)
    assert packing.with_moves(requests)[0] > unmoved + 3


def test_a_constraint_decides_which_gpus_are_freed():
    room = Room(a="h100:4")
    for number, priority in enumerate([1, 9, 2, 3]):
        room.claiming(f"on-{number}", f"gpu-{number}", priority=priority)
    constraints = [{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]
    room.pending("target", request(count=2), devices={"constraints": constraints})
    assert steps(room.plan("target")) == ([], ["on-2", "on-3"])


@EVERY_CLUSTER
def test_shares_make_room_for_shares_also_while_their_gpu_is_kept(features):
    room = Room(features, a=gpus.node("h100:1", GpuPolicy(shares=4)))
    for slot, priority in (1, 5), (2, 1), (4, 3):
        room.claiming(f"share-{slot}", f"gpu-0-share-{slot}-of-4", priority=priority)
    room.pending("target", request(device_class=SHARE, count=2))
    for own_order in None, "ours":
        room.withdrawals["a"] = [Withdrawal("gpu-0", GPU_KEPT, "", own_order)] if own_order else []
        plan = room.plan("target", own_order)
        assert steps(plan) == ([], ["share-2"])
        assert {pick.device.name for pick in plan.spot.picks} == {"gpu-0-share-2-of-4", "gpu-0-share-3-of-4"}


def test_shares_by_memory_go_until_there_is_enough():
    room = Room(NEWEST, a=gpus.node("h100:1", GpuPolicy(shares="memory")))
    for name, size, priority in ("big", 40, 2), ("tiny", 5, 1), ("dear", 30, 9):
        room.claiming(
            name, "gpu-0-share-memory", priority=priority, result={"consumedCapacity": {"memory": f"{size}Gi"}}
        )
    room.pending("target", request(device_class=SHARE, capacity={"requests": {"memory": "20Gi"}}))
    plan = room.plan("target")
    assert steps(plan) == ([], ["big"])
    (result,) = allocation_for(room.snapshot(), *claims_on(plan.spot), plan.spot)["devices"]["results"]
    assert float(result["consumedCapacity"]["memory"]) == 20 << 30 and len(result["shareID"]) == 36


@EVERY_CLUSTER
def test_a_claim_needs_all_replicas_of_a_gpu_and_a_limit_only_one(features):
    config = parse_config(
        b"{version: v1, sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 2}]}}}", "config", {}
    )
    room = Room(features, config, a="h100:2")
    for position, priority in enumerate([1, 9, 2, 3]):
        room.legacy(f"replica-{position}", position, priority=priority)
    room.pending("claim"), room.pending("limit", limits={LIMIT: 1})
    assert steps(room.plan("claim")) == ([], ["replica-2", "replica-3"])
    assert steps(room.plan("limit")) == ([], ["replica-0"])


@EVERY_CLUSTER
def test_static_partitions_pass_between_the_apis(features):
    board = gpus.partitioned(gpus.gpu(), ("3g.40gb", 0), ("1g.10gb", 4), ("1g.10gb", 5))
    config = parse_config(b"{version: v1, flags: {migStrategy: mixed}}", "config", {})
    room, resource = Room(features, config, a=gpus.node([board])), "nvidia.com/mig-"
    room.claiming("large", "gpu-0-mig-3g40gb-9-0", priority=5)
    (
        room.legacy("dear", 0, resource=f"{resource}1g.10gb", priority=2),
        room.legacy("cheap", 1, resource=f"{resource}1g.10gb"),
    )
    room.pending("claim", SMALL), room.pending("limit", limits={f"{resource}3g.40gb": 1})
    plan = room.plan("claim")
    assert steps(plan) == ([], ["cheap"]) and plan.spot.picks[0].device.name == "gpu-0-mig-1g10gb-19-5"
    assert steps(room.plan("limit")) == ([], ["large"])


@EVERY_CLUSTER
@pytest.mark.parametrize("kind", [GPU_CORDONED, GPU_KEPT])
@pytest.mark.parametrize("limits", [None, {LIMIT: 1}])
def test_no_room_is_made_on_a_gpu_that_is_off_offer(features, kind, limits):
    room = Room(features, a="h100:2")
    room.claiming("cheap", "gpu-0"), room.claiming("dear", "gpu-1", priority=5), room.pending("target", limits=limits)
    room.withdrawals["a"] = [Withdrawal("gpu-0", kind, "", "theirs")]
    assert steps(room.plan("target", "ours")) == ([], ["dear"])


def test_no_room_is_made_where_dra_gpu_is_down():
    room = Room(a="h100:1", b="h100:1")
    room.claiming("cheap", "gpu-0"), room.claiming("dear", "gpu-0", node="b", priority=5), room.pending("target")
    room.others += [driver_pod("a", ready=False), driver_pod("b")]
    assert steps(room.plan("target")) == ([], ["dear"])


BAD_CONFIG = {"config": [opaque({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "Nonsense"})]}


@pytest.mark.parametrize(
    ("requests", "options", "why"),
    [
        ([], {"nodeName": "a"}, "already bound"),
        ([], {"schedulingGates": [{"name": "queue"}]}, "scheduling gate queue"),
        ([], {"nodeSelector": {"zone": "moon"}}, "zone=moon"),
        ([], {"containers": [container(resources={"requests": {"cpu": "2000"}})]}, "too little cpu"),
        ([], {"devices": BAD_CONFIG}, "would refuse"),
        ([request(count=2)], {}, "2"),
        ([request(device_class="typo")], {}, "typo"),
    ],
)
def test_a_pod_that_something_else_blocks_gets_that_reason(requests, options, why):
    room = Room(a="h100:1")
    room.claiming("cheap", "gpu-0"), room.pending("target", *requests, **options)
    refused(room.plan("target"), "not-gpu", why)


def test_a_pod_that_fits_needs_no_room():
    room = Room(a="h100:2")
    room.claiming("cheap", "gpu-0"), room.pending("target")
    refused(room.plan("target"), "needless")


def test_the_schedulers_own_preemption_is_left_to_finish():
    room = Room(a="h100:1", b="h100:1")
    room.legacy("ending", 0)["metadata"]["deletionTimestamp"] = "2030-01-01T12:00:20Z"
    room.claiming("cheap", "gpu-0", node="b")
    room.pending("target", limits={LIMIT: 1})["status"]["nominatedNodeName"] = "a"
    refused(room.plan("target"), "blocked", "already preempting")


def test_an_allocation_has_the_configs_of_the_class_and_of_the_chosen_alternative():
    room, parameters = Room(a="h100:1"), {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    asked = first_available(alternative("pair", count=2), alternative("one"))
    configs = [opaque(parameters, requests) for requests in (["gpu/pair"], ["gpu/one"], ["gpu"], [])]
    room.claiming("cheap", "gpu-0"), room.pending("target", asked, devices={"config": configs})
    plan, snapshot = room.plan("target"), room.snapshot()
    snapshot.classes["gpu.nvidia.com"] = {"config": [{"opaque": configs[0]["opaque"]}]}
    devices = allocation_for(snapshot, *claims_on(plan.spot), plan.spot)["devices"]
    assert devices["results"] == [{"request": "gpu/one", "driver": "gpu.nvidia.com", "pool": "a", "device": "gpu-0"}]
    sources = [(each["source"], *each["requests"]) for each in devices["config"]]
    assert sources == [("FromClass", "gpu/one"), ("FromClaim", "gpu/one"), ("FromClaim", "gpu"), ("FromClaim",)]


def test_the_plan_says_when_the_pod_could_lose_its_gpus():
    room = Room(a="h100:2")
    room.claiming("cheap", "gpu-0", "gpu-1"), room.pending("plain")
    room.pending("admin", request(), request("watch", adminAccess=True))
    assert (room.plan("plain").notes, room.plan("admin").notes) == ([], [UNGUARDED])
