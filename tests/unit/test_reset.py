"""A reset of one GPU by dra-gpu: who is kept off the GPU meanwhile, what is put back, and how it can go wrong."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.reset import ResetError, SavedSettings, setback_of, why_not_alone
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.node.gpu import reset
from dra_gpu.node.gpu.reset import GpuResetter
from dra_gpu.node.gpu.time_slice import set_time_slice
from dra_gpu.node.ledger.maintenance import Held
from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.simulated_hardware import OPENS_ALL, OPENS_EACH, holder
from tests.unit.gpus import gpu
from tests.unit.model.daemon import FakeClock
from tests.unit.rig import BrokerRig
from tests.waiting import wait_for


class ResetRig(BrokerRig):
    def serve(self):
        super().serve()
        self.resetter = GpuResetter(self.machine, self.hardware, self.maintenance, self.locks, FakeClock())
        return self

    def reset(self, minor=0, **options):
        with self.maintenance.take(self.uuids[minor], "resetting", "It is being reset."):
            self.resetter.reset(self.uuids[minor], **options)

    def setback(self):
        with pytest.raises(ResetError) as raised:
            self.reset()
        return raised.value.outcome, str(raised.value)

    def fail(self, xid):
        self.until_watched(0)
        control.xid(self.sim, 0, xid)
        self.until_faults({0: {"xid"} if xid == 54 else {"xid", "reset-required"}})

    def is_persistent(self):
        return Store(self.sim).node().boards[0].persistence


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(reset, "IN_USE_SECONDS", reset.PAUSE_SECONDS)
    yield (rig := ResetRig(tmp_path))
    rig.stop()


@pytest.mark.parametrize("version", [OPENS_ALL, OPENS_EACH])
def test_a_reset_cures_the_gpu_restores_its_settings_and_spares_its_neighbour(rig, version):
    control.set_persistence(rig.create("h100:2", driver_version=version).sim, True)
    rig.serve().prepare("gpu-1")
    rig.hold(1)
    control.add_process(rig.sim, 1, 4242)
    rig.hardware.set_compute_mode(uuid := rig.uuids[0], 3)
    rig.hardware.set_power_limit(uuid, 300_000)
    set_time_slice(rig.machine, uuid, "Long")
    before = control.show(rig.sim)
    rig.fail(119)
    rig.reset()
    assert control.show(rig.sim) == before and rig.is_persistent() and rig.hardware.power_limit(uuid) == 300_000
    assert not rig.maintenance.records()
    rig.until_faults({})
    rig.until_watched(0, 1)


@pytest.mark.parametrize("model", ["h100", pytest.param("a100-80gb", marks=pytest.mark.long)])
def test_the_administrators_instances_come_back_and_the_reset_itself_ends_the_fault(rig, model):
    """Nothing else shows this reset: XID 54 sets no recovery action, and there is no persistence mode."""
    control.mig(rig.create(f"{model}:1").sim, 0, ["1c.3g.40gb@4", "2g.20gb@2", "1g.10gb@1"])

    def layout():
        return [(device["profile"], device["start"]) for device in rig.shown(0)["migDevices"]]

    before = layout()
    rig.serve().fail(54)
    rig.reset()
    assert layout() == before and Store(rig.sim).gpu(rig.uuids[0]).epoch
    rig.until_faults({})

    rig.reset(keep_layout=False)
    assert layout() == []


def test_a_gpu_that_does_not_answer_is_reset_and_gets_its_last_known_layout(rig):
    control.mig(rig.create("h100:2", driver_version=OPENS_EACH).sim, 0, ["3g.40gb@4"])
    rig.serve()
    control.fail(rig.sim, "RESET_REQUIRED", gpu=0)
    rig.until_faults({0: {"reset-required"}})
    rig.reset()
    assert rig.shown(0)["migInstances"] == [{"profile": "3g.40gb", "start": 4}]
    rig.until_faults({})


def test_a_reset_that_goes_wrong_says_how_and_leaves_the_fault_and_persistence_mode(rig):
    control.set_persistence(rig.create("l4:2").sim, True)
    rig.serve().fail(119)

    def check(outcome, words, persistent=True):
        found, message = rig.setback()
        assert found == outcome and words in message, message
        assert rig.is_persistent() == persistent and not rig.maintenance.records() and "xid" in rig.faults()[0]

    control.add_process(rig.sim, 0, 4242)
    check("in-use", "In use by another client")
    control.remove_processes(rig.sim, 0)
    control.set_reset(rig.sim, "fails")
    check("failed", "did not complete reset")
    control.set_persistence(rig.sim, False)  # which saves two runs of nvidia-smi each time
    control.set_reset(rig.sim, "hangs")
    rig.resetter.seconds = 0.5
    check("failed", "did not answer in 0.5 s", persistent=False)
    rig.resetter.seconds = reset.RESET_SECONDS
    control.set_reset(rig.sim, "cures-nothing")
    outcome, message = rig.setback()
    assert outcome == "failed" and "still has a fault" in message and rig.faults()


def test_turning_persistence_mode_off_and_on_does_not_pass_for_the_reset_that_was_refused(rig):
    control.set_persistence(rig.create("l4:1").sim, True)
    control.set_virtualization(rig.sim, 0, "passthrough")
    control.add_ecc_errors(rig.sim, 0, uncorrected=1)
    rig.serve().until_faults({0: {"ecc"}})
    assert rig.setback()[0] == "refused"
    rig.hardware.refresh(rig.uuids[0])
    assert rig.hardware.lasting_fault(rig.uuids[0]).kind == "ecc"


def test_a_reset_that_waits_for_another_client_stops_when_a_driver_upgrade_begins(rig, monkeypatch):
    rig.create("l4:1").serve()
    runs = []

    def in_use(*arguments, **options):
        runs.append(arguments)
        rig.hardware.keep_nvml_closed("The GPU Operator is replacing the NVIDIA driver.")
        return (255, "In use by another client") if len(runs) == 1 else (9, "The NVIDIA driver is not loaded")

    monkeypatch.setattr(reset, "run_nvidia_smi", in_use)
    with pytest.raises(TemporaryError, match="GPU Operator") as raised:
        rig.reset()
    assert len(runs) == 1 and not isinstance(raised.value, ResetError)


def test_a_gpu_in_confidential_computing_mode_is_refused(rig, monkeypatch):
    rig.create("l4:1").serve()
    monkeypatch.setattr(rig.hardware, "is_confidential", lambda uuid: True)
    assert rig.setback() == ("refused", "It is in confidential computing mode, and would have to be attested again.")
    assert not Store(rig.sim).gpu(rig.uuids[0]).epoch


def test_no_reset_begins_or_is_finished_while_an_earlier_nvidia_smi_lives(rig):
    rig.create("l4:1").serve()
    lock = rig.locks.try_take(reset.LOCK)
    assert rig.setback()[0] == "in-use"
    with rig.maintenance.take(uuid := rig.uuids[0], "resetting", ""):
        rig.maintenance.owe(uuid, SavedSettings(persistent=True))
    with pytest.raises(ResetError):
        rig.resetter.finish(uuid)
    assert rig.maintenance.records() and not rig.is_persistent()
    os.close(lock)
    assert rig.resetter.finish(uuid) is None and rig.is_persistent() and not rig.maintenance.records()


def test_a_failed_reset_leaves_no_record_when_a_starting_process_has_a_copy_of_the_lock(rig, monkeypatch):
    rig.create("l4:1").serve()
    control.set_reset(rig.sim, "fails")
    try_take, copies, refusals = rig.locks.try_take, [], []

    def copied_until_first_refusal(name):
        descriptor = try_take(name)
        if name == reset.LOCK and descriptor is None:
            refusals.append(name)
            copies[0].close()
        elif name == reset.LOCK and not copies:
            copies.append(os.fdopen(os.dup(descriptor)))
        return descriptor

    monkeypatch.setattr(rig.locks, "try_take", copied_until_first_refusal)
    assert rig.setback()[0] == "failed"
    assert refusals and not rig.maintenance.records()


def test_nvidia_smi_holds_the_lock_after_dra_gpu_has_let_go(rig):
    rig.create("l4:1").serve()
    control.set_reset(rig.sim, "hangs")
    lock, store = rig.locks.try_take(reset.LOCK), Store(rig.sim)
    rig.stop()
    with ThreadPoolExecutor() as pool:
        try:
            listening = set(store.listeners.iterdir())
            running = pool.submit(rig.resetter._run_nvidia_smi, rig.uuids[0], lock)
            wait_for(lambda: set(store.listeners.iterdir()) - listening, "nvidia-smi to hang")
            os.close(lock)
            assert rig.resetter.is_under_way()
        finally:
            control.set_reset(rig.sim, "works")
    running.result()
    assert not rig.resetter.is_under_way()


def test_maintenance_and_holders_exclude_each_other_also_across_a_crash(rig):
    rig.create("l4:2").serve()
    uuid, entry = rig.uuids[0], rig.prepare("gpu-0")
    with pytest.raises(Held) as raised:
        rig.reset()
    assert raised.value.holders == (entry,)
    rig.release(entry)

    with rig.maintenance.take(uuid, "resetting", "It is being reset."):
        rig.maintenance.owe(uuid, SavedSettings(compute_mode=3))
        assert rig.locks.is_taken(f"work-{uuid}"), "which is what release 0.1.0 waits for"
    waiting = rig.serve().reserve("gpu-0")
    assert waiting.state == "reserved"
    with pytest.raises(TemporaryError, match="It is being reset"):
        rig.broker.activate(waiting)
    rig.release(waiting)
    with pytest.raises(TemporaryError, match="It is being reset"):
        rig.broker.reserve(replace(holder(DeviceRef(uuid)), api="legacy", injection="plain"))
    rig.prepare("gpu-1")

    rig.resetter.finish(uuid)
    assert rig.shown(0)["computeMode"] == "EXCLUSIVE_PROCESS"
    rig.prepare("gpu-0")


@pytest.mark.parametrize("since", ["reboot", "rollback", "damage"])
def test_a_record_that_is_out_of_date_changes_no_setting_and_goes(rig, since):
    rig.create("l4:1").serve()
    with rig.maintenance.take(uuid := rig.uuids[0], "resetting", ""):
        rig.maintenance.owe(uuid, SavedSettings(compute_mode=2))
    if since == "reboot":
        control.reboot(rig.sim)
    elif since == "rollback":
        rig.ledger.put(holder(DeviceRef(uuid)))
    else:
        (rig.state_dir / f"maintenance/{uuid}.json").write_text("[1")
    assert rig.resetter.finish(uuid) is None
    assert rig.shown(0)["computeMode"] == "DEFAULT" and not rig.maintenance.records()


def test_which_boards_cannot_be_reset_alone():
    linked = {"nvlinks": {"0000:3b:00.0": 2}}
    assert "NVLink" in why_not_alone(replace(gpu("t4", 0), **linked))
    assert "vGPU" in why_not_alone(replace(gpu("l4", 0), vgpu_guest=True))
    assert why_not_alone(gpu("t4", 0)) is why_not_alone(replace(gpu("a100-80gb", 0), **linked)) is None


@pytest.mark.parametrize(
    ("status", "output", "expected"),
    [
        (0, "GPU 00000000:3B:00.0 was successfully reset.\nAll done.", None),
        (0, "Resetting GPU 00000000:3B:00.0 is not supported.", "refused"),
        (255, "GPU Reset couldn't run because GPU 00000000:3B:00.0 is the primary GPU.", "refused"),
        (255, "1 device is currently being used by one or more other processes", "in-use"),
        (0, "Error occurred during reset of GPU 00000000:3B:00.0: Unknown Error", "failed"),
        (-9, "", "failed"),
    ],
)
def test_what_nvidia_smi_means(status, output, expected):
    assert setback_of(status, output) == expected
