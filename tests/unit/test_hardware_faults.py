import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.health import HealthRules
from dra_gpu.core.gpu.inventory import Placement
from dra_gpu.node.gpu.examination import confirm_reset, examine, stored_state
from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.simulated_hardware import OPENS_ALL, OPENS_EACH, QUICK
from tests.waiting import wait_for

IMPATIENT = replace(QUICK, query=1, change=1.5)


@pytest.mark.parametrize("version", [OPENS_ALL, OPENS_EACH])
@pytest.mark.parametrize(("xid", "kinds"), [(119, {"xid", "reset-required"}), (79, {"xid", "gpu-lost"})])
def test_a_fatal_xid_costs_one_gpu_until_it_is_reset(rig, xid, kinds, version):
    hardware = rig.create("h100:2", driver_version=version).start()
    rig.until_watched(0, 1)
    for harmless in (13, 31, 69, 94):
        control.xid(rig.sim, 0, harmless)
    wait_for(lambda: (rig.uuids[0], 94) in hardware.xid_counts())
    control.xid(rig.sim, 1, xid)
    rig.until_faults({1: kinds})
    assert hardware.readings()[rig.uuids[1]].last_xid == xid
    control.reset(rig.sim, 1, patience=90)
    rig.until_faults({})
    rig.until_watched(0, 1)


def test_a_contained_memory_error_in_the_middle_of_a_poll_is_no_fault(rig):
    hardware = rig.create("h100:1").start()
    rig.until_watched(0)
    control.hang(rig.sim, call="nvmlDeviceGetMinorNumber", times=1)  # asked before the count of ECC errors
    control.xid(rig.sim, 0, 13)
    wait_for(lambda: not any(fault.times for fault in Store(rig.sim).node().faults), "the poll to begin")
    control.xid(rig.sim, 0, 94)
    control.clear_faults(rig.sim)
    wait_for(lambda: (rig.uuids[0], 94) in hardware.xid_counts())
    rig.until_watched(0)
    assert [fault.kind for state in rig.seen for fault in state.faults] == []


def test_a_reset_succeeds_on_a_driver_that_opens_every_gpu_or_none(rig):
    rig.create("h100:3").start()
    rig.until_watched(0, 1, 2)
    control.xid(rig.sim, 1, 119)
    rig.until_faults({1: {"xid", "reset-required"}})
    control.lose(rig.sim, 2)
    rig.until_faults({1: {"xid", "reset-required"}, 2: {"gpu-lost"}})
    for minor in 1, 2:
        control.reset(rig.sim, minor, patience=90)
    rig.until_faults({})
    rig.until_watched(0, 1, 2)


def test_a_clique_shows_once_the_fabric_has_registered_the_gpu(rig):
    clique = "0f0f0f0f-0f0f-0f0f-0f0f-0f0f0f0f0f0f.7"
    control.set_fabric_ready(rig.create("h100:1", clique=clique).sim, False)
    hardware = rig.start()
    rig.until_watched(0)
    assert hardware.state().inventory.gpus[0].clique is None
    control.set_fabric_ready(rig.sim, True)
    wait_for(lambda: hardware.state().inventory.gpus[0].clique == clique, "the clique")


def test_a_reset_right_after_the_xid_is_not_missed(rig):
    rig.create("h100:1").start()
    rig.until_watched(0)
    control.xid(rig.sim, 0, 48)
    control.reset(rig.sim, 0, patience=90)
    wait_for(lambda: any(state.faults for state in rig.seen))
    rig.until_faults({})


def test_an_xid_that_leaves_no_trace_outlasts_restarts_but_not_a_reboot(rig):
    rig.create("l4:2").start()
    rig.until_watched(0)
    control.xid(rig.sim, 0, 54)
    rig.until_faults({0: {"xid"}})
    rig.stop()
    hardware = rig.start()
    hardware.refresh(rig.uuids[0])
    assert rig.faults() == {0: {"xid"}}
    epoch = hardware.state().epoch
    control.reboot(rig.sim)
    rig.until_faults({})
    wait_for(lambda: hardware.state().epoch > epoch)


def test_an_instance_that_missed_an_xid_learns_it_from_the_other(rig):
    deaf = rig.create("l4:1").start()
    deaf.keep_closed(frozenset(rig.uuids))
    wait_for(lambda: not control.attached(rig.sim, 0))
    rig.start()
    rig.until_watched(0)
    control.xid(rig.sim, 0, 54)
    assert wait_for(lambda: deaf.state().faults)[0].xid == 54


def test_a_faulty_partition_leaves_its_neighbours_watched_while_they_work(rig):
    control.mig(rig.create("h100:1").sim, 0, ["3g.40gb@0", "3g.40gb@4"])
    control.add_process(rig.sim, 0, 4242, start=0)
    hardware = rig.start()
    hardware.set_rules(HealthRules(fatal_xids=frozenset({13}), recovery_seconds=0))
    rig.until_watched(0)
    control.xid(rig.sim, 0, 13, start=4)
    assert [fault.placement for fault in wait_for(lambda: hardware.state().faults)] == [Placement(4, 4)]
    rig.until_watched(0)
    control.remove_processes(rig.sim, 0)
    wait_for(lambda: not control.attached(rig.sim, 0))
    hardware.set_rules(HealthRules(recovery_seconds=0))
    rig.until_faults({})


def test_polling_finds_memory_errors_and_a_pending_repair_only_frees_the_gpu_for_its_reset(rig):
    hardware = rig.create("h100:2").start()
    rig.until_watched(0, 1)
    control.add_ecc_errors(rig.sim, 0, uncorrected=1)
    control.xid(rig.sim, 1, 63)
    wait_for(lambda: hardware.state().warnings)
    rig.until_faults({0: {"ecc"}})
    for minor in (0, 1):
        control.reset(rig.sim, minor, patience=90)
    wait_for(lambda: not hardware.state().warnings)
    known = stored_state(rig.machine, rig.state_dir, HealthRules())
    examine(rig.machine, known, QUICK)
    assert confirm_reset(known, rig.state_dir, rig.uuids[0])
    rig.until_faults({})


def test_gpus_that_went_away_while_we_were_down_keep_their_names_and_lend_them_to_no_other(rig):
    rig.create("l4:3").start()
    rig.stop()
    control.lose(rig.sim, 1)
    control.swap_minors(rig.sim, 0, 2)
    control.remove(rig.sim, rig.uuids[0])
    rig.start()
    assert rig.faults() == {0: {"gpu-lost"}, 1: {"gpu-lost"}}
    assert [rig.gpu(n).minor for n in range(3)] == [None, 1, 0]
    control.reset(rig.sim, 1, patience=90)
    control.restore(rig.sim, rig.uuids[0])
    rig.until_faults({})
    assert [rig.gpu(n).minor for n in range(3)] == [2, 1, 0]


def test_a_hung_call_is_named_and_costs_that_gpu_only(rig):
    hardware = rig.create("h100:2").start(IMPATIENT)
    rig.until_watched(0, 1)
    with capture_logs() as logs:
        control.hang(rig.sim, call="nvmlDeviceGetMigMode", gpu=1)
        rig.until_faults({1: {"unresponsive"}})
    assert ("nvmlDeviceGetMigMode", rig.uuids[1]) in [(line.get("call"), line.get("gpu")) for line in logs]
    with pytest.raises(TemporaryError, match="nvmlDeviceGetMigMode does not return"):
        hardware.refresh(rig.uuids[1])
    assert hardware.set_mig_mode(rig.uuids[0], True).mig.enabled
    control.clear_faults(rig.sim)
    rig.until_faults({})


def test_a_session_that_will_not_open_is_blamed_on_no_gpu(rig):
    hardware = rig.create("l4:2").start(IMPATIENT)
    rig.until_watched(0, 1)
    control.hang(rig.sim, call="nvmlInit")
    hardware.keep_closed(frozenset(rig.uuids[:1]))
    wait_for(lambda: "nvmlInitWithFlags does not return" in (hardware.state().problem or ""))
    assert rig.faults() == {0: {"driver-unavailable"}, 1: {"driver-unavailable"}}


def test_one_stuck_session_is_enough_to_withdraw_the_gpus_until_another_opens(rig):
    hardware = rig.create("l4:2").start(IMPATIENT)
    rig.until_watched(0, 1)
    control.hang(rig.sim, call="nvmlInit", times=1)
    hardware.keep_closed(frozenset(rig.uuids[:1]))
    wait_for(lambda: any("nvmlInitWithFlags does not return" in (state.problem or "") for state in rig.seen))
    rig.until_faults({})
    rig.until_watched(1)


def test_a_gpu_that_hangs_during_discovery_is_added_once_it_answers(rig):
    control.hang(rig.create("l4:2").sim, gpu=0)
    hardware = rig.start(IMPATIENT)
    wait_for(lambda: not hardware.state().problem)
    assert [gpu.uuid for gpu in hardware.state().inventory.gpus] == [rig.uuids[1]]
    control.clear_faults(rig.sim)
    wait_for(lambda: len(hardware.state().inventory.gpus) == 2)


@pytest.mark.parametrize("code", [None, "UNKNOWN", "LIB_RM_VERSION_MISMATCH"])
def test_when_every_call_hangs_or_fails_all_gpus_are_withdrawn_until_nvml_is_back(rig, code):
    hardware = rig.create("l4:2").start(IMPATIENT)
    rig.until_watched(0, 1)
    control.fail(rig.sim, code) if code else control.hang(rig.sim)
    wait_for(lambda: hardware.state().problem)
    assert set(rig.faults()) == {0, 1}
    assert not any(fault.failed for state in rig.seen for fault in state.faults)
    with pytest.raises(TemporaryError):
        hardware.refresh(rig.uuids[0])
    control.clear_faults(rig.sim)
    rig.until_faults({})
    assert hardware.state().problem is None
    rig.until_watched(0, 1)


@pytest.mark.parametrize("cordoned", [False, True])
def test_a_driver_that_is_installed_upgraded_or_unloaded_under_us_is_noticed(rig, cordoned):
    control.unload_driver(rig.create("l4:1").sim)
    hardware = rig.start()
    hardware.keep_closed(frozenset(rig.uuids if cordoned else ()))
    assert "not loaded" in hardware.state().problem
    control.load_driver(rig.sim)
    wait_for(lambda: hardware.state().inventory)
    epoch = hardware.state().epoch
    control.upgrade_driver(rig.sim, "590.48.01")
    wait_for(lambda: hardware.state().inventory.driver_version == "590.48.01")
    assert hardware.state().epoch > epoch
    control.unload_driver(rig.sim)
    rig.until_faults({0: {"driver-unavailable"}})


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_child_that_dies_or_freezes_is_replaced(rig, signal_number):
    rig.create("l4:1").start(replace(IMPATIENT, change=1, mode_in_use=0))
    rig.until_watched(0)
    for process in Path("/proc").glob("[0-9]*"):
        if is_our_child(process, rig.sim):
            os.kill(int(process.name), signal_number)
            break
    else:
        pytest.fail("no child serves this simulator")
    wait_for(lambda: not process.exists())
    rig.until_watched(0)
    rig.until_faults({})


def is_our_child(process, sim):
    try:
        ours = f"PPid:\t{os.getpid()}\n" in (process / "status").read_text()
        return ours and bytes(sim) in (process / "cmdline").read_bytes()
    except OSError:
        return False


@pytest.mark.parametrize("damage", [b'{"version": 1, "val', b"[]", b'{"version": 1, "value": {"gpus": 3}}'])
def test_damaged_state_files_are_written_anew(rig, damage):
    rig.create("l4:1").state_dir.mkdir()
    for name in ("health.json", "inventory.json"):
        (rig.state_dir / name).write_bytes(damage)
    rig.start()
    control.lose(rig.sim, 0)
    rig.until_faults({0: {"gpu-lost"}})
    assert list(json.loads((rig.state_dir / "health.json").read_text())["value"]["gpus"]) == rig.uuids
    assert json.loads((rig.state_dir / "inventory.json").read_text())["value"]["gpus"][0]["uuid"] == rig.uuids[0]


def test_health_that_cannot_be_written_holds_and_is_written_later(rig):
    rig.create("l4:1").state_dir.write_text("in the way")
    rig.start()
    control.lose(rig.sim, 0)
    rig.until_faults({0: {"gpu-lost"}})
    rig.state_dir.unlink()
    wait_for((rig.state_dir / "health.json").exists)
    wait_for((rig.state_dir / "inventory.json").exists)


def test_confidential_gpus_stay_open_until_persistence_mode_can_take_over(rig):
    control.set_confidential(rig.create("h100:2").sim, "ready")
    rig.start()
    rig.until_watched(0, 1)
    assert rig.faults() == {0: {"confidential-computing"}, 1: {"confidential-computing"}}
    control.set_persistence(rig.sim, True)  # which is refused once a GPU has been closed
    rig.until_faults({})
