"""A DeviceTaintRule keeps legacy pods off a GPU, and costs nothing where the cluster has no such rules."""

from dataclasses import replace

import pytest

from dra_gpu.cel.taint_rules import concerns, rule_taints
from dra_gpu.core.config.model import Config
from dra_gpu.core.deviceplugin.resources import legacy_resources
from dra_gpu.core.ledger.race import LONGEST_GRACE_SECONDS
from dra_gpu.core.resourceslice.device_classes import class_specs
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import GpuPolicy
from dra_gpu.daemon.deviceplugin.taint_rules import REREAD_SECONDS
from tests.selector_cases import expand
from tests.unit import gpus
from tests.unit.daemon.test_shim import until_listed
from tests.unit.snapshots import NEWEST


def rule(effect="NoSchedule", where=None, **selector):
    selector |= {"selectors": [{"cel": {"expression": expand(where)}}]} if where else {}
    spec = {"taint": {"key": "example.com/repair", "effect": effect}} | (
        {"deviceSelector": selector} if selector else {}
    )
    return {"metadata": {"name": "repair", "uid": "repair"}, "spec": spec}


def kept_off(view, given, config=None):
    """The positions of the unhealthy IDs in the shim's lists."""
    classes = {"absent": None, **class_specs()}
    taints = rule_taints([given] if concerns(given, "node") else [], classes, view, NEWEST)
    resources = legacy_resources(replace(view, rule_taints=taints), config or Config())
    return [place for place, device in enumerate(d for each in resources for d in each.devices) if not device.healthy]


@pytest.mark.parametrize("policy", [gpus.STATIC, gpus.DYNAMIC, GpuPolicy(apis=frozenset({"legacy"}))])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (rule(driver="gpu.nvidia.com", pool="node", device="gpu-1"), [1]),
        (rule("NoExecute", device="gpu-0"), [0]),
        (rule(pool="node"), [0, 1]),
        (rule(), [0, 1]),
        (rule(where="@.productName.contains('L4')"), [1]),
        (rule(deviceClassName="gpu.nvidia.com", device="gpu-0"), [0]),
        (rule(where="@.noSuchAttribute == 1"), []),
        (rule(where="a syntax that is newer than ours"), [0, 1]),
        (rule("None", pool="node"), []),
        (rule(pool="other"), []),
        (rule(driver="nic.example.com", device="gpu-0"), []),
        (rule(deviceClassName="mig.nvidia.com"), []),
        (rule(deviceClassName="absent"), []),
    ],
)
def test_which_gpus_a_rule_keeps_from_legacy_pods(policy, given, expected):
    assert kept_off(gpus.node("h100:1,l4:1", policy), given) == expected


def test_a_rule_for_one_partition_spares_its_siblings_and_one_for_a_share_takes_the_gpu():
    view = gpus.node([gpus.partitioned(gpus.gpu(), ("1g.10gb", 0), ("1g.10gb", 1))])
    assert kept_off(view, rule(device=list(catalog(view, NEWEST))[1]), Config(mig_strategy="mixed")) == [1]
    shared = gpus.node("l4:2", GpuPolicy(shares=2))
    assert kept_off(shared, rule(device=list(catalog(shared, NEWEST))[-1])) == [1]


def test_a_tainted_gpu_is_never_listed_at_a_start_and_returns_with_the_rules_end(node):
    node.cluster.rules = [rule(deviceClassName="mine", device="gpu-0")]
    node.cluster.classes = {"mine": {}}
    daemon = node.start()
    daemon.steps["shim"].attempt()
    assert node.kubelet.registrations == []
    node.run("taint rules")
    daemon.steps["shim"].attempt()
    assert node.kubelet.registrations
    until_listed(node, 1)
    assert len(node.kubelet.lists["nvidia.com/gpu"]) == 1

    node.cluster.rules = []
    node.run("taint rules")
    until_listed(node, 0, 1)
    node.cluster.rules = [rule(device="gpu-1")]
    node.run("taint rules", "shim")
    node.clock.sleep(LONGEST_GRACE_SECONDS)
    until_listed(node, 0)


@pytest.mark.parametrize(("dropped", "requests"), [({"taints"}, 0), (set(), 2)])
def test_a_cluster_without_rules_gets_no_watch_and_is_asked_at_most_once(node, dropped, requests):
    node.cluster.dropped_fields = dropped
    daemon = node.start()
    watches, reads = len(node.informers), len(node.cluster.reads)
    for _ in range(3):
        daemon.steps["taint rules"].run()
    assert (len(node.informers) - watches, len(node.cluster.reads) - reads) == (0, requests)


def test_without_the_right_to_list_rules_legacy_pods_are_served_and_an_event_says_so(node):
    node.cluster.rules, node.cluster.refusals = [rule(device="gpu-0")], {"reads": 403}
    daemon = node.start()
    node.run("taint rules")
    daemon.steps["shim"].attempt()
    assert node.kubelet.registrations and "DeviceTaintRules may not keep" in daemon.events.about[-1][2]
    node.cluster.refusals = {}
    node.clock.sleep(REREAD_SECONDS)
    node.run("taint rules")
    assert [taint.ref.gpu_uuid for taint in daemon.state.rule_taints] == node.rig.uuids[:1]
