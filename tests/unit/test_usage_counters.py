"""Fractions of GPUs, and what the counters make of holders that come, work, rest and go."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dra_gpu.core.gpu.inventory import ComputeInstance, Gpu, GpuInstance, Inventory, Mig, MigProfile, Placement
from dra_gpu.core.gpu.pod_usage import PodUsage
from dra_gpu.core.gpu.readings import InstanceMemory, Readings
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.usage import counters as limits
from dra_gpu.core.usage.activity import Activity, activities
from dra_gpu.core.usage.counters import UsageCounters
from dra_gpu.core.usage.holdings import holdings_of
from dra_gpu.core.usage.top import node_figures

PROFILES = tuple(MigProfile(f"{n}g", n, n, 1, n * 1000, 0, 0, 0, 0, 0, 0, ()) for n in (1, 3, 7))
THREE = Partition(3, Placement(4, 4))
SPLIT = GpuInstance(5, 3, THREE.placement, (ComputeInstance(0, "MIG-0", 0, 1, 0), ComputeInstance(1, "MIG-1", 1, 2, 0)))
GPU = Gpu("GPU-0", 0, 0, "H100", memory_bytes=8000, mig=Mig(True, True, True, PROFILES, (SPLIT,)))
WHOLE = DeviceRef(GPU.uuid)


def share(scheme, total, slot=None, amount=1, of=None):
    return DeviceRef(GPU.uuid, of, Share(scheme, total, slot, amount))


def claim(name, *refs, admin=False, **fields):
    grants = tuple(GrantedDevice("device", ref, admin=admin) for ref in refs)
    return replace(LedgerEntry(name, "dra", "active", grants, name, name), **fields)


def legacy(name, pod, *refs):
    return replace(claim(name, *refs), api="legacy", namespace=pod, pods=(pod,) if pod else ())


def pod_of(name):
    return Pod(name, name, name, claims=(name,))


def held(*entries):
    pods = {entry.namespace: pod_of(entry.namespace) for entry in entries if entry.namespace}
    return holdings_of(entries, Inventory("", None, (GPU,)), pods)


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([claim("a", WHOLE)], [1]),
        ([claim("a", WHOLE, state="releasing")], [1]),
        ([claim("a", WHOLE, state="reserved"), claim("b", WHOLE, admin=True)], []),
        (
            [claim("a", DeviceRef(GPU.uuid, THREE)), claim("b", DeviceRef(GPU.uuid, Partition(1, Placement(0, 1))))],
            [3 / 7, 1 / 7],
        ),
        ([claim("a", DeviceRef(GPU.uuid, replace(THREE, compute_instance=1)))], [2 / 7]),
        ([claim("a", DeviceRef("GPU-lost", THREE))], [1 / 2]),
        ([claim("a", share("slots", 8, 0), share("slots", 8, 1), share("slots", 8, 2))], [3 / 8]),
        ([claim("a", share("memory", 8000, amount=1000))], [1 / 8]),
        (
            [claim(name, share("memory", 8, amount=size)) for name, size in (("a", 4), ("b", 0), ("c", 0))],
            [1 / 2, 1 / 4, 1 / 4],
        ),
        ([legacy("1", "a", share("replicas", 2, 0, of=THREE))], [3 / 14]),
        ([legacy("init", "a", WHOLE), legacy("main", "a", WHOLE)], [1]),
        (
            [
                legacy("1", "a", share("replicas", 4, 0)),
                legacy("2", "a", share("replicas", 4, 0), share("replicas", 4, 1)),
            ],
            [1 / 2],
        ),
        ([legacy("1", "a", share("replicas", 1, 0)), legacy("2", "b", share("replicas", 2, 1))], [2 / 3, 1 / 3]),
    ],
)
def test_each_holder_has_its_fraction(entries, expected):
    assert [holding.fraction for holding in held(*entries)] == pytest.approx(expected)


def doing(entries, percents=(), **board):
    holdings = held(*entries)
    usages = [PodUsage(pod_of(name), GPU.uuid, None, 0, percent) for name, percent in dict(percents).items()]
    return [(each.percent, each.idle) for each in activities(holdings, {GPU.uuid: Readings(**board)}, usages).values()]


def test_a_gpus_load_is_a_holders_only_where_that_is_certain():
    two = [claim("a", share("slots", 2, 0)), claim("b", share("slots", 2, 1))]
    assert doing(two[:1], gpu_percent=40) == [(40, False)]
    assert doing(two[:1], gpu_percent=0, encoder_percent=30) == [(30, False)]
    assert doing(two, gpu_percent=0) == [(0, True)] * 2
    assert doing(two, gpu_percent=40) == doing(two) == [(None, None)] * 2
    assert doing(two, {"a": 40, "b": 0}, gpu_percent=40) == [(40, False), (0, True)]
    assert doing(two, {"a": 0, "b": 0}, gpu_percent=0, decoder_percent=9) == [(None, None)] * 2
    partition = [claim("a", DeviceRef(GPU.uuid, THREE))]
    assert doing(partition, instances=(InstanceMemory(5, 500, 2500),)) == [(None, False)]
    assert doing(partition, instances=(InstanceMemory(5, 1, 2999),)) == [(None, True)]


class Meter:
    def __init__(self):
        self.counters = UsageCounters("boot", 0, 0)

    def at(self, now, *entries, percent="no sample"):
        holdings = held(*entries)
        self.counters.advance(holdings, now, now)
        if percent != "no sample":
            activity = Activity(percent, None if percent is None else percent == 0)
            self.counters.sample({holding.key: activity for holding in holdings})
        return {name: (each.held, each.measured, each.busy) for name, each in self.counters.namespaces.items()}


def test_busy_time_is_counted_only_between_samples_that_are_close():
    meter, entry = Meter(), claim("a", WHOLE)
    meter.at(0, entry)
    assert meter.at(30, entry, percent=50) == {"a": (30, 30, 15)}
    assert meter.at(60, entry, percent=None) == {"a": (60, 30, 15)}
    assert meter.at(1000, entry, percent=100) == {"a": (1000, 30, 15)}
    assert meter.at(1010) == meter.at(2000) == {"a": (1010, 40, 25)}


def test_a_pod_between_two_scrapes_is_held_but_not_measured():
    meter = Meter()
    meter.at(10, claim("a", WHOLE))
    meter.at(12)
    assert meter.at(30, percent=0) == {"a": (2, 0, 0)}


@pytest.mark.parametrize(("percent", "busy"), [(10, 10), (25, 25), (100, 25)])
def test_a_share_is_never_busier_than_it_is_large(percent, busy):
    meter, entry = Meter(), claim("a", share("slots", 4, 0))
    meter.at(0, entry)
    assert meter.at(100, entry, percent=percent) == {"a": (25, 25, pytest.approx(busy))}


def test_a_legacy_pods_first_moments_wait_for_its_name():
    meter = Meter()
    meter.at(0, legacy("1", "", WHOLE))
    assert meter.at(1, legacy("1", "", WHOLE)) == {}
    assert meter.at(2, legacy("1", "a", WHOLE)) == {"a": (2, 0, 0)}
    meter.at(2, legacy("2", "", WHOLE))
    assert meter.at(100, legacy("2", "", WHOLE)) == {"a": (2, 0, 0), "(unknown)": (98, 0, 0)}


def test_idle_time_says_whether_its_start_was_seen():
    meter, entry = Meter(), claim("a", WHOLE)

    def idle(now, percent):
        meter.at(now, entry, percent=percent)
        readings = {GPU.uuid: Readings(gpu_percent=percent)}
        (pod,) = node_figures({"gpu-0": GPU}, held(entry), readings, (), meter.counters, now).gpus[0].pods
        return pod.idle, pod.idle_seconds, pod.idle_for_longer

    assert [idle(0, 0), idle(30, 0)] == [(True, 0, True), (True, 30, True)]
    assert [idle(60, 5), idle(90, 0), idle(120, 0)] == [(False, None, False), (True, 0, False), (True, 30, False)]
    assert idle(1000, 0) == (True, 0, True)  # it may have worked while nobody looked
    assert [idle(1030, None), idle(1060, 0)] == [(None, None, False), (True, 0, True)]


def test_past_namespaces_stay_until_prometheus_has_them_and_are_bounded():
    meter, stays = Meter(), claim("stays", share("slots", 2, 0))
    for number in range(300):
        meter.at(number, stays, claim(f"ci-{number}", share("slots", 2, 1)))
    meter.at(300, stays)
    kept = meter.at(10 * limits.KEEP_SECONDS, stays)
    assert len(kept) == 1 + limits.MOST_PAST_NAMESPACES and "ci-299" in kept
    for _ in range(limits.KEEP_SCRAPES):
        meter.counters.note_scrape()
    later = 11 * limits.KEEP_SECONDS
    assert list(meter.at(later, stays)) == ["stays"]
    meter.at(later, claim("ci-299", WHOLE))
    assert meter.counters.namespaces["ci-299"].since == later


REFS = [WHOLE, DeviceRef(GPU.uuid, THREE), share("slots", 2, 0), share("replicas", 3, 1), share("memory", 8, amount=0)]
STEPS = st.tuples(st.integers(0, 400), st.lists(st.sampled_from(REFS), max_size=4), st.none() | st.integers(0, 100))


@settings(max_examples=50)
@given(st.lists(STEPS, max_size=8))
def test_whatever_the_ledger_says_a_gpu_gives_at_most_a_second_a_second_and_no_counter_falls(steps):
    meter, now, last = Meter(), 0, {}
    for seconds, refs, percent in steps:
        now += seconds
        found = meter.at(now, *(claim(f"n{number}", ref) for number, ref in enumerate(refs)), percent=percent)
        assert sum(each[0] for each in found.values()) <= now + 1e-6
        assert all(busy <= measured + 1e-6 <= total + 2e-6 for total, measured, busy in found.values())
        assert all(old <= new for name in last for old, new in zip(last[name], found[name], strict=True))
        last = found
