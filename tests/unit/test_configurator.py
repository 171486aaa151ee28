"""What is done to the GPUs for a holder, and undone after it."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.ledger.changes import without_other_partitions
from dra_gpu.core.ledger.device_ref import DeviceRef, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.devices import warnings
from dra_gpu.core.view import GpuPolicy
from dra_gpu.node.gpu import configurator
from dra_gpu.sim import control
from tests.cluster.partitions import is_untouched, layout, mps, sharing, time_slice
from tests.leftovers import set_compute_mode
from tests.mps_node import MpsNode
from tests.unit.rig import FEATURES, BrokerRig
from tests.unit.slice_rules import available
from tests.waiting import wait_for

SMALL = [f"gpu-0-mig-1g10gb-19-{start}" for start in range(7)]
LARGE = "gpu-0-mig-3g40gb-9-4"


@pytest.fixture
def unserved(tmp_path):
    rig = BrokerRig(tmp_path)
    yield rig
    rig.stop()


@pytest.fixture
def rig(unserved):
    return unserved.create("h100:2").serve()


@pytest.fixture
def supervisor(unserved, tmp_path):
    unserved.create("h100:2")
    node = MpsNode(tmp_path, "--simulate", unserved.sim).start()
    yield node
    node.close()


def slices(rig):
    return desired_slices(rig.view(), FEATURES, "node")


def capabilities(rig, entry):
    return set(re.findall(r'"path": "/dev/nvidia-caps/nvidia-cap(\d+)"', rig.specs.path(entry).read_text()))


def assert_all_put_back(rig):
    assert rig.ledger.read() == ()
    assert all(map(is_untouched, control.show(rig.sim)["gpus"]))


def test_a_burst_on_one_gpu_changes_no_slice_and_the_last_release_restores_the_mode(rig):
    idle = slices(rig)
    with ThreadPoolExecutor(7) as pool:
        entries = list(pool.map(rig.broker.activate, [rig.reserve(name) for name in SMALL]))
    assert layout(rig.sim, 0) == [f"1g.10gb@{start}" for start in range(7)]
    assert len(set().union(*(capabilities(rig, entry) for entry in entries))) == 14

    for left in reversed(range(7)):
        assert slices(rig) == idle
        assert rig.release(entries.pop())
        assert layout(rig.sim, 0) == ([f"1g.10gb@{start}" for start in range(left)] or None)
    assert slices(rig) == idle
    assert_all_put_back(rig)


def test_a_holder_sees_a_change_of_its_own_partition_and_not_of_a_neighbours(rig):
    entry = rig.prepare(LARGE)
    before = without_other_partitions(entry, rig.gpu(0))
    rig.prepare(SMALL[0])
    assert without_other_partitions(entry, rig.gpu(0)) == before
    rig.hardware.destroy_partition(rig.uuids[0], entry.refs[0].partition)
    assert without_other_partitions(entry, rig.gpu(0)) != before


def test_a_replica_of_a_partition_gets_that_partition_and_changes_nothing(unserved):
    rig = unserved.create("h100:1")
    control.mig(rig.sim, 0, ["3g.40gb@4", "1g.10gb@0"])
    claim = rig.serve().prepare(LARGE)
    expected = capabilities(rig, claim)
    assert len(expected) == 2
    assert rig.release(claim)

    grant = GrantedDevice("id::0", replace(claim.refs[0], share=Share("replicas", 2, 0)), "nvidia.com/gpu")
    replica = rig.broker.activate(rig.broker.reserve(LedgerEntry("pod", "legacy", "reserved", (grant,))))
    assert (capabilities(rig, replica), replica.changes) == (expected, ())


def test_a_stuck_gpu_delays_no_other(rig):
    control.hang(rig.sim, call="nvmlDeviceCreateGpuInstanceWithPlacement", gpu=0)
    with ThreadPoolExecutor(1) as pool:
        stuck = pool.submit(rig.prepare, LARGE)
        wait_for(lambda: rig.shown(0)["migMode"])
        rig.prepare("gpu-1-mig-3g40gb-9-4")
        assert not stuck.done()
        control.clear_faults(rig.sim)
    assert stuck.result().state == "active"


@pytest.mark.parametrize(
    "call",
    ["nvmlDeviceSetMigMode", "nvmlDeviceCreateGpuInstanceWithPlacement", "nvmlGpuInstanceCreateComputeInstance"],
)
def test_a_failed_step_leaves_nothing_and_a_retry_succeeds(rig, call):
    control.fail(rig.sim, "UNKNOWN", call=call, gpu=1, times=1)
    entry = rig.reserve(LARGE, "gpu-1-mig-3g40gb-9-4")
    with pytest.raises(TemporaryError, match=call):
        rig.broker.activate(entry)
    assert (layout(rig.sim, 0), layout(rig.sim, 1)) == (None, None)
    assert not rig.specs.path(entry).exists()

    rig.broker.activate(entry)
    assert layout(rig.sim, 0) == layout(rig.sim, 1) == ["3g.40gb@4"]
    assert rig.configurator.refused_modes() == {}
    assert rig.release(entry)
    assert_all_put_back(rig)


@pytest.mark.parametrize("call", ["nvmlComputeInstanceDestroy", "nvmlGpuInstanceDestroy", "nvmlDeviceSetMigMode"])
def test_what_is_in_use_stays_held_and_unavailable_until_it_can_be_undone(rig, call):
    entry = rig.prepare(LARGE)
    control.fail(rig.sim, "IN_USE", call=call)
    for _ in range(3):
        assert not rig.release(entry)
        assert {"gpu-0", LARGE, SMALL[5]}.isdisjoint(available(slices(rig)))
        assert SMALL[0] in available(slices(rig))
        with pytest.raises(TemporaryError, match="in use by another holder"):
            rig.reserve(SMALL[5])
    control.clear_faults(rig.sim)
    assert rig.release(entry)
    assert_all_put_back(rig)


@pytest.mark.parametrize(("enabled", "refused", "other"), [(True, "gpu-0", LARGE), (False, LARGE, "gpu-0")])
def test_a_mode_that_the_gpu_refused_is_not_offered_for_a_while(unserved, monkeypatch, enabled, refused, other):
    rig = unserved.create("h100:1")
    if enabled:
        control.mig(rig.sim, 0, [])
    control.add_process(rig.sim, 0, 4242)
    entry = rig.serve().reserve(refused)
    with pytest.raises(TemporaryError, match="IN_USE"):
        rig.broker.activate(entry)
    assert rig.release(entry)

    assert layout(rig.sim, 0) == ([] if enabled else None)
    assert {refused, other} & set(available(slices(rig))) == {other}
    assert f"could not be turned {'off' if enabled else 'on'}" in warnings(rig.view(), FEATURES)[0]
    monkeypatch.setattr(configurator, "REFUSAL_SECONDS", 0)
    assert {refused, other} <= set(available(slices(rig)))


def test_an_administrators_mode_is_put_back_after_a_whole_gpu(unserved):
    rig = unserved.create("h100:1")
    control.mig(rig.sim, 0, [])
    entry = rig.serve().prepare("gpu-0")
    assert layout(rig.sim, 0) is None
    assert rig.release(entry)
    assert layout(rig.sim, 0) == []


def test_a_mode_that_needs_a_reset_is_never_changed(unserved):
    rig = unserved.create("a100-80gb:2")
    control.mig(rig.sim, 0, [])
    control.set_virtualization(rig.sim, 1, "passthrough")
    with pytest.raises(InputError, match="virtual machine"):
        control.mig(rig.sim, 1, [])
    offered = available(slices(rig.serve()))
    assert {name for name in offered if not name.startswith("gpu-0-mig")} == {"gpu-1"}

    assert rig.release(rig.prepare(LARGE, "gpu-1"))
    assert [(rig.shown(n)["migMode"], rig.shown(n)["migModePending"]) for n in (0, 1)] == [(True, True), (False, True)]


def test_an_instance_that_the_administrator_adds_beside_ours_outlives_it(rig):
    entry = rig.prepare(LARGE)
    control.mig(rig.sim, 0, ["3g.40gb@4", "1g.10gb@0"])
    assert rig.release(entry)
    assert layout(rig.sim, 0) == ["1g.10gb@0"]


def test_a_reused_instance_id_is_neither_injected_nor_destroyed(rig):
    entry = rig.prepare(SMALL[0])
    ours = rig.shown(0)["migDevices"][0]["gpuInstance"]
    control.mig(rig.sim, 0, ["1g.10gb+me@0"])
    assert rig.shown(0)["migDevices"][0]["gpuInstance"] == ours

    with pytest.raises(TemporaryError, match="in the way"):
        rig.broker.activate(entry)
    assert not rig.specs.path(entry).exists()
    assert rig.release(entry)
    assert layout(rig.sim, 0) == ["1g.10gb+me@0"]


def test_partitions_and_settings_are_made_again_after_a_reboot(rig):
    entries = [rig.prepare(LARGE), rig.prepare("gpu-1", config=time_slice("Long"))]
    rig.stop()
    control.reboot(rig.sim)
    for entry in entries:
        rig.specs.remove(entry)
    assert all(map(is_untouched, control.show(rig.sim)["gpus"]))

    rig.serve()
    for entry in entries:
        rig.broker.activate(entry)
    assert (layout(rig.sim, 0), rig.shown(1)["timeSlice"]) == (["3g.40gb@4"], 3)
    assert len(capabilities(rig, entries[0])) == 2
    assert all(map(rig.release, entries))
    assert_all_put_back(rig)


def test_an_instance_made_by_the_administrator_after_a_reboot_is_not_ours(rig):
    entry = rig.prepare(LARGE)
    rig.stop()
    control.reboot(rig.sim)
    control.mig(rig.sim, 0, ["3g.40gb@4"])
    rig.serve().broker.activate(entry)
    assert rig.release(entry)
    assert layout(rig.sim, 0) == ["3g.40gb@4"]


def test_settings_go_back_to_what_the_administrator_had(rig):
    rig.hardware.set_compute_mode(rig.uuids[0], 3)
    entry = rig.prepare("gpu-0", config=time_slice("Short"))
    assert (rig.shown(0)["computeMode"], rig.shown(0)["timeSlice"]) == ("DEFAULT", 1)
    rig.serve().broker.activate(entry)
    assert rig.release(entry)
    assert (rig.shown(0)["computeMode"], rig.shown(0)["timeSlice"]) == ("EXCLUSIVE_PROCESS", 0)


@pytest.mark.parametrize("mode", ["EXCLUSIVE_PROCESS", "PROHIBITED"])
def test_shares_get_the_default_compute_mode_until_the_last_leaves_also_across_a_restart(unserved, mode):
    policy = GpuPolicy(shares=4)
    set_compute_mode(unserved.create("l4:1").sim, 0, mode)
    rig = unserved.serve(policy)
    entries = [rig.prepare(f"gpu-0-share-{number}-of-4") for number in (1, 2)]
    rig.serve(policy)
    for entry in entries:
        assert rig.shown(0)["computeMode"] == "DEFAULT"
        assert rig.release(entry)
    assert rig.shown(0)["computeMode"] == mode


@pytest.mark.parametrize(("left", "met"), [("PROHIBITED", "DEFAULT"), ("EXCLUSIVE_PROCESS", "EXCLUSIVE_PROCESS")])
def test_a_whole_gpu_keeps_any_compute_mode_that_lets_it_work(rig, left, met):
    set_compute_mode(rig.sim, 0, left)
    entry = rig.prepare("gpu-0")
    assert rig.shown(0)["computeMode"] == met
    assert rig.release(entry)
    assert rig.shown(0)["computeMode"] == left


def test_a_share_gets_no_spec_until_the_compute_mode_is_right(unserved):
    set_compute_mode(unserved.create("l4:1").sim, 0, "EXCLUSIVE_PROCESS")
    rig = unserved.serve(GpuPolicy(shares=4))
    control.fail(rig.sim, "NO_PERMISSION", call="nvmlDeviceSetComputeMode", times=1)
    entry = rig.reserve("gpu-0-share-1-of-4")
    with pytest.raises(TemporaryError, match="set the compute mode"):
        rig.broker.activate(entry)
    assert not rig.specs.path(entry).exists()
    rig.broker.activate(entry)
    assert rig.shown(0)["computeMode"] == "DEFAULT"


def test_a_gpu_that_does_not_tell_its_compute_mode_is_still_granted(rig):
    control.fail(rig.sim, "NOT_SUPPORTED", call="nvmlDeviceGetComputeMode")
    assert rig.release(rig.prepare("gpu-0"))


def test_the_compute_mode_stays_under_pods_that_already_run(rig):
    ours = rig.prepare("gpu-0")
    set_compute_mode(rig.sim, 0, "PROHIBITED")
    rig.broker.repair(ours)
    assert rig.shown(0)["computeMode"] == "PROHIBITED"

    # A replica from NVIDIA's device plugin may be a client of its MPS daemon.
    set_compute_mode(rig.sim, 1, "EXCLUSIVE_PROCESS")
    grant = GrantedDevice("id::0", DeviceRef(rig.uuids[1], share=Share("replicas", 2, 0)), "nvidia.com/gpu")
    rig.broker.adopt(theirs := LedgerEntry("adopted-1", "legacy", "active", (grant,), injection="foreign"))
    rig.broker.repair(theirs)
    assert rig.shown(1)["computeMode"] == "EXCLUSIVE_PROCESS"


def test_a_blackwell_gpu_that_rules_out_mig_is_left_whole_and_says_so(unserved):
    """As a GB200 may while the NVIDIA driver manages its coherent memory."""
    rig = unserved.create("b200:1")
    control.fail(rig.sim, "NOT_SUPPORTED", call="nvmlDeviceSetMigMode")
    entry = rig.serve().reserve(next(name for name in available(slices(rig)) if "mig" in name))
    with pytest.raises(TemporaryError, match="does not support that"):
        rig.broker.activate(entry)
    assert rig.release(entry)
    assert list(available(slices(rig))) == ["gpu-0"]
    assert "could not be turned on" in warnings(rig.view(), FEATURES)[0]
    assert_all_put_back(rig)


def test_no_config_and_admin_access_change_nothing(rig):
    assert rig.release(rig.prepare("gpu-0"))
    admins = [rig.prepare("gpu-0", config=time_slice("Long"), admin=True), rig.prepare(LARGE, admin=True)]
    assert all(map(is_untouched, control.show(rig.sim)["gpus"]))
    assert all(map(rig.release, admins))
    assert control.settings_history(rig.sim, 0) == []


def test_a_gpu_without_time_slices_refuses_only_an_interval(rig):
    control.set_time_slicing_supported(rig.sim, 0, False)
    assert rig.release(rig.prepare("gpu-0"))
    assert rig.release(rig.prepare("gpu-0", config=sharing(strategy="TimeSlicing")))
    entry = rig.reserve("gpu-0", config=time_slice("Long"))
    with pytest.raises(InputError, match="has no time-slice setting"):
        rig.broker.activate(entry)
    assert rig.release(entry)
    assert_all_put_back(rig)


def test_mps_without_its_pod_names_the_helm_value_and_changes_nothing(rig):
    entry = rig.reserve("gpu-0", config=mps(50, "1Gi"))
    with pytest.raises(TemporaryError, match=r"mps\.enabled=true"):
        rig.broker.activate(entry)
    assert is_untouched(rig.shown(0))
    assert rig.release(entry)


def test_enforced_shares_have_one_daemon_until_the_last_leaves(unserved, supervisor):
    rig = unserved.serve(GpuPolicy(shares=4, enforce_mps=True), supervisor.control)
    first, second = rig.prepare("gpu-0-share-1-of-4"), rig.prepare("gpu-0-share-2-of-4")
    shared = rig.shown(0)
    assert (shared["computeMode"], shared["mps"]["activeThreadPercentage"]) == ("EXCLUSIVE_PROCESS", 100)
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25" in rig.specs.path(first).read_text()
    with pytest.raises(InputError, match="shares of several GPUs"):
        rig.reserve("gpu-0-share-3-of-4", "gpu-1-share-1-of-4")

    assert rig.release(first)
    assert rig.shown(0) == shared
    rig.policy = GpuPolicy(shares=4)
    assert not [name for name in available(slices(rig)) if name.startswith("gpu-0-share")]
    assert rig.release(second)
    assert "gpu-0-share-1-of-4" in available(slices(rig))
    assert_all_put_back(rig)


def test_the_gpus_of_one_mps_config_have_one_daemon(unserved, supervisor):
    rig = unserved.serve(mps=supervisor.control)
    entry = rig.prepare("gpu-0", "gpu-1", config=mps(50, "1Gi"))
    assert rig.shown(0)["mps"] == rig.shown(1)["mps"]
    assert sorted(rig.shown(0)["mps"]["devices"]) == sorted(rig.uuids)
    assert rig.release(entry)
    assert_all_put_back(rig)
