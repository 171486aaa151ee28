"""What `enforce` may say, what is published for it, and how the MPS limits of several shares add up."""

from dataclasses import replace

import pytest

from dra_gpu.core.claims.allocation import Allocation, ClaimRef, entry_for
from dra_gpu.core.claims.mps_shares import summed_limits
from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.objects import Container, Pod
from dra_gpu.core.ledger.entries import conflicts
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features, GpuPolicy
from tests.small_nodes import MIB, h100, node, uuid

V1_36 = Features(server_version=(1, 36, 2), consumable_capacity=True)
REPLICAS = "sharing: {timeSlicing: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}\n"
EIGHTH = 81559 // 8


def rule_of(text):
    (rule,) = parse_config(text.encode(), "config.yaml", {}).rules
    return rule.enforce_cgroup, rule.enforce_mps


@pytest.mark.parametrize(
    ("text", "means"),
    [
        ("gpus: [{shares: 128, enforce: cgroup}]", (True, False)),
        ("gpus: [{shares: memory, enforce: [cgroup, mps]}]", (True, True)),
        ("gpus: [{shares: 4, enforce: 'MPS, cgroup'}]", (True, True)),
        ("gpus: [{shares: 4, enforce: mps}]", (False, True)),
        (f"{REPLICAS}gpus: [{{enforce: cgroup}}]", (True, False)),
    ],
)
def test_enforce_names_one_means_or_both(text, means):
    assert rule_of(text) == means


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus: [{shares: 4, enforce: cgroups}]", "mps or cgroup"),
        ("gpus: [{shares: 4, enforce: []}]", "names nothing"),
        ("gpus: [{shares: 4, enforce: {cgroup: true}}]", "enforce"),
        ("gpus: [{enforce: cgroup}]", "nothing to limit"),
        (f"{REPLICAS}gpus: [{{enforce: cgroup, apis: [dra]}}]", "nothing to limit"),
        (f"{REPLICAS}legacy: {{injection: plain}}\ngpus: [{{enforce: cgroup}}]", "needs CDI"),
        ("gpus: [{shares: 64, enforce: [cgroup, mps]}]", "at most 48"),
    ],
)
def test_an_enforce_that_cannot_work_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        rule_of(text)


def view_of(policy, *entries):
    return replace(node(h100(0, reserved_bytes=559 * MIB)), policies={uuid(0): policy}, entries=entries)


def entry(view, *devices, uid="claim", features=V1_36, **fields):
    """Each device is (request, name)."""
    results = tuple({"request": request, "device": name, **fields} for request, name in devices)
    return entry_for(
        Allocation(ClaimRef("team", "claim", uid), results, (), (), None), view, catalog(view, features), 0
    )


def published_memory(view):
    devices = (device for each in desired_slices(view, V1_36, "node") for device in each["devices"])
    return {device["name"]: device["capacity"]["memory"]["value"] for device in devices}


def test_shares_by_memory_leave_out_the_reserve_and_what_unlimited_ones_still_hold():
    limited, plain = GpuPolicy(shares="memory", enforce_cgroup=True), GpuPolicy(shares="memory")
    assert published_memory(view_of(limited)) == {"gpu-0-limited-share-memory": "81000Mi"}
    earlier = entry(view_of(plain), ("r", "gpu-0-share-memory"), consumedCapacity={"memory": "40Gi"})
    left = 81000 * (81559 - 40960) // 81559
    assert published_memory(view_of(limited, earlier)) == {"gpu-0-limited-share-memory": f"{left}Mi"}


def shares(*requests):
    return [(request, f"gpu-0-share-{slot}-of-8") for slot, request in enumerate(requests, 1)]


@pytest.mark.parametrize(
    ("containers", "counts"),
    [
        ([[""]], (3, 3)),
        ([["one", "two"]], (3, 3)),
        ([["one"], ["two"]], (1, 2)),
        ([[""], ["one"]], (1, 3)),
        ([], (1, 2)),
    ],
)
def test_mps_limits_are_the_sum_of_the_shares_that_every_user_of_a_request_has(containers, counts):
    held = entry(view_of(GpuPolicy(shares=8, enforce_mps=True)), *shares("one", "two/sub", "two/sub"))
    users = tuple(Container("main", claims=tuple(("claim", request) for request in each)) for each in containers)
    limits = [summed_limits(held, grant, [Pod("uid", "team", "pod", containers=users)]) for grant in held.grants[:2]]
    assert limits == [(100 * count // 8, EIGHTH * count) for count in counts]
    assert all(grant.sharing.mps.per_client for grant in held.grants)  # a daemon's own limits would cap the sum


def test_a_single_share_still_joins_a_daemon_of_release_0_1_0():
    policy = GpuPolicy(shares=8, enforce_mps=True)
    new = entry(view_of(policy), ("r", "gpu-0-share-8-of-8"), uid="old")
    (grant,) = new.grants
    sharing = replace(grant.sharing, mps=replace(grant.sharing.mps, per_client=False))
    view = view_of(policy, old := replace(new, grants=(replace(grant, sharing=sharing),)))
    assert len(published_memory(view)) == 8
    assert conflicts(entry(view, *shares("r")), [old]) == ()
    assert conflicts(entry(view, *shares("r", "r")), [old]) == (old,)
