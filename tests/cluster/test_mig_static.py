"""Partitions that an administrator made, on a cluster with default gates."""

import subprocess
import sys

import pytest

from dra_gpu.sim import control
from tests.cluster.manifests import claim_pod, legacy_pod
from tests.cluster.partitions import available, layout, partition, partitions_in, shown, wait_available
from tests.waiting import wait_for

HALVES = ["gpu-0-mig-1c3g40gb-9-4-1", "gpu-0-mig-2c3g40gb-9-4-0"]


@pytest.mark.long
def test_partitions_are_followed_while_dra_gpu_runs_and_never_destroyed(start_driver, namespace, node):
    driver = start_driver("h100:2")
    assert "1g.10gb" in node.devices()["gpu-0"]["attributes"]["migProfiles"]["string"].split(",")

    profiles = ["1c.3g.40gb@4", "2c.3g.40gb@4", "2g.20gb@0"]
    subprocess.run([sys.executable, "-m", "dra_gpu", "sim", "mig", driver.gpus, "0", *profiles], check=True)
    wait_available(node, "mig", [*HALVES, "gpu-0-mig-2g20gb-14-0"])
    assert available(node, "gpu") == ["gpu-1"]
    node.wait_allocatable(1)

    namespace.create(claim_pod("one", partition("1c.3g.40gb")), claim_pod("two", partition("2c.3g.40gb")))
    uuids = {device["profile"]: device["uuid"] for device in shown(driver.gpus)[0]["migDevices"]}
    for name, profile in ("one", "1c.3g.40gb"), ("two", "2c.3g.40gb"):
        assert partitions_in(namespace, namespace.wait_running(name)) == [(profile, uuids[profile])]
    one, two = set(namespace.caps_in("one")), set(namespace.caps_in("two"))
    assert (len(one), len(two), len(one & two)) == (2, 2, 1), "they share a GPU instance and nothing else"

    control.mig(driver.gpus, 0, [*profiles[:2], "1g.10gb@3"])
    wait_available(node, "mig", [*HALVES, "gpu-0-mig-1g10gb-19-3"])
    assert partitions_in(namespace, "one") == [("1c.3g.40gb", uuids["1c.3g.40gb"])]

    namespace.empty()
    wait_for(lambda: not node.ledger_entries(), "every ledger entry to go")
    assert layout(driver.gpus, 0) == ["1g.10gb@3", "3g.40gb@4"]
    assert len(shown(driver.gpus)[0]["migDevices"]) == 3

    control.mig(driver.gpus, 0, [])
    wait_available(node, "mig", [])
    assert available(node, "gpu") == ["gpu-1"]
    control.mig_off(driver.gpus, 0)
    wait_available(node, "gpu", ["gpu-0", "gpu-1"])


def test_the_shim_serves_partitions_under_both_strategies(make_gpus, start_driver, namespace, node):
    gpus = make_gpus("a100-80gb:1")
    control.mig(gpus, 0, ["1g.10gb"] * 7)
    driver = start_driver(gpus, {"version": "v1", "flags": {"migStrategy": "single"}})

    def wait_labels(expected):
        wanted = {f"nvidia.com/{key}": value for key, value in expected.items()}
        wait_for(lambda: {key: node.labels().get(key) for key in wanted} == wanted, f"the labels {wanted}", every=0.2)

    node.wait_allocatable(7)
    wait_labels({"mig.strategy": "single", "gpu.count": "7", "gpu.product": "NVIDIA-A100-SXM4-80GB-MIG-1g.10gb"})
    ((profile, _),) = partitions_in(namespace, namespace.run(legacy_pod("single")))
    assert profile == "1g.10gb"
    namespace.delete("single")
    wait_for(lambda: not node.ledger_entries(), "its ledger entry to go")

    control.mig(gpus, 0, ["1g.10gb@0", "1g.10gb@1", "3g.40gb@4"])
    driver.write_config({"version": "v1", "flags": {"migStrategy": "mixed"}})
    node.wait_allocatable(2, "nvidia.com/mig-1g.10gb")
    node.wait_allocatable(1, "nvidia.com/mig-3g.40gb")
    node.wait_allocatable(0)
    wait_labels({"mig.strategy": "mixed", "mig-1g.10gb.count": "2", "mig-3g.40gb.slices.gi": "3"})

    namespace.create(legacy_pod("old", resource="nvidia.com/mig-3g.40gb"), claim_pod("new", partition("1g.10gb")))
    assert [partitions_in(namespace, namespace.wait_running(name))[0][0] for name in ("old", "new")] == [
        "3g.40gb",
        "1g.10gb",
    ]
    node.wait_allocatable(1, "nvidia.com/mig-1g.10gb")
    wait_available(node, "mig", ["gpu-0-mig-1g10gb-19-0", "gpu-0-mig-1g10gb-19-1"])

    namespace.delete("old")
    control.mig(gpus, 0, ["1g.10gb@0", "1g.10gb@1"])
    node.wait_allocatable(0, "nvidia.com/mig-3g.40gb")
    wait_labels({"mig-3g.40gb.count": None})
