"""Adding processes up by pod: partitions, MPS, admin access, replicas and claims that pods share."""

from dataclasses import replace

import pytest

from dra_gpu.core.gpu.overuse import overuses
from dra_gpu.core.gpu.pod_usage import Holders, PodUsage
from dra_gpu.core.gpu.processes import MPS_SERVER, GpuProcess, Origin
from dra_gpu.core.gpu.sharing import Mps, Sharing
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.node.gpu.hardware import discover
from dra_gpu.sim import control
from tests.simulated_hardware import Rig

MIB = 2**20
PODS = {name: Pod(name, "ns", name) for name in "abc"}
MPS = Sharing(mps=Mps("daemon", 25, 1000))


@pytest.fixture(scope="module")
def inventory(tmp_path_factory):
    """The second GPU has two partitions."""
    rig = Rig(tmp_path_factory.mktemp("usage")).create("h100:2")
    control.mig(rig.sim, 1, ["3g.40gb", "1g.10gb"])
    return discover(rig.machine).inventory


def entry(pod, *grants, api="dra", name=None, state="active"):
    return LedgerEntry(name or pod, api, state, grants, "ns", name or pod, (pod,))


def sized(gpu, mib, **fields):
    return GrantedDevice("share", DeviceRef(gpu.uuid, share=Share("memory", 2**36, amount=mib * MIB)), **fields)


def sample(inventory, entries, gpu, *listed, pods=PODS):
    """Each process is given as its pod's name or its Origin, and its fields."""
    processes = [GpuProcess(pid, **fields) for pid, (_, fields) in enumerate(listed)]
    origins = {pid: Origin(who) if isinstance(who, str) else who for pid, (who, _) in enumerate(listed)}
    found = Holders(entries, inventory, pods).sample({gpu.uuid: processes}, origins)
    rows = [(usage.pod.name, usage.memory_bytes, usage.percent, usage.limit_bytes) for usage in found.pods]
    return rows, [stray.pid for stray in found.strays]


def test_a_process_counts_on_its_own_partition_and_is_a_stray_on_a_neighbours(inventory):
    gpu = inventory.gpus[1]
    one, other = gpu.mig.instances
    grants = [GrantedDevice("mig", DeviceRef(gpu.uuid, Partition(i.profile_id, i.placement))) for i in (one, other)]
    listed = [("a", {"gpu_instance": instance.id, "memory_bytes": 7}) for instance in (one, other)]
    apart = [entry("a", grants[0]), entry("b", grants[1])]
    assert sample(inventory, apart, gpu, *listed) == ([("a", 7, None, None), ("b", 0, None, None)], [1])
    nowhere = ("a", {"memory_bytes": 7})
    assert sample(inventory, apart[:1], gpu, nowhere) == ([("a", 7, None, None)], [])
    assert sample(inventory, [entry("a", *grants)], gpu, nowhere) == ([("a", None, None, None)] * 2, [])


def test_under_mps_memory_is_known_only_if_clients_are_listed_and_our_server_is_no_stray(inventory):
    gpu = inventory.gpus[0]
    entries = [entry(name, sized(gpu, 1000, sharing=MPS)) for name in "ab"]
    server = (Origin("mps-pod", MPS_SERVER), {"memory_bytes": 9000, "percent": 90})
    client, limit = ("a", {"memory_bytes": 7, "mps_client": True}), 1000 * MIB
    assert sample(inventory, entries, gpu, server, client) == ([("a", 7, None, limit), ("b", 0, None, limit)], [])
    assert sample(inventory, entries, gpu, server) == ([("a", None, None, limit), ("b", None, None, limit)], [])
    assert sample(inventory, [], gpu, server) == ([], [0])


def test_admin_access_is_neither_limited_nor_a_stray(inventory):
    gpu = inventory.gpus[0]
    admin = GrantedDevice("gpu-0", DeviceRef(gpu.uuid), admin=True)
    entries = [entry("a", admin), entry("b", sized(gpu, 1)), entry("b", admin, name="second")]
    listed = [(name, {"memory_bytes": 2 * MIB, "percent": 70}) for name in "abb"]
    assert sample(inventory, entries, gpu, *listed) == ([("b", 4 * MIB, 100, None)], [])


def test_a_pods_replicas_add_up_but_not_those_that_an_init_container_passed_on(inventory):
    gpu = inventory.gpus[0]

    def replica(container, slot, sharing=MPS):
        ref = DeviceRef(gpu.uuid, share=Share("replicas", 4, slot))
        return entry("a", GrantedDevice(f"id::{slot}", ref, sharing=sharing), api="legacy", name=container)

    entries = [replica("init", 0), replica("main", 0), replica("sidecar", 1)]
    assert sample(inventory, entries, gpu)[0] == [("a", 0, None, 2000 * MIB)]
    assert sample(inventory, [replica("main", 0, Sharing())], gpu)[0] == [("a", 0, 0, None)]


def test_a_force_deleted_holder_is_no_stray_but_one_that_only_waits_is(inventory):
    gpu = inventory.gpus[0]
    entries = [entry("gone", sized(gpu, 1), state="releasing"), entry("a", sized(gpu, 1), state="reserved")]
    pods = PODS | {"b": replace(PODS["b"], claims=("gone",))}  # a new claim of the same name
    assert sample(inventory, entries, gpu, ("gone", {}), ("a", {}), ("b", {}), pods=pods) == ([], [1, 2])


@pytest.mark.parametrize(
    ("used", "expected"),
    [((10, 10, 0), []), ((5, 12, 4), [("bac", 21, 20)]), ((11, 12, 0), [("a", 11, 10)]), ((5, 16, None), [])],
)
def test_pods_whose_claims_overlap_have_the_sum_of_those_claims(used, expected):
    """The pod b has two claims, and shares one with each of the others."""
    limits = {"a": {"x": 10}, "c": {"y": 10}, "b": {"x": 10, "y": 10}}
    memory = dict(zip("abc", used, strict=True))
    found = overuses(PodUsage(PODS[name], "GPU-0", None, memory[name], 0, limits[name]) for name in limits)
    assert [("".join(u.pod.name for u in each.users), each.used_bytes, each.limit_bytes) for each in found] == expected
