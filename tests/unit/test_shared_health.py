"""No change of a GPU's health is lost between the processes that share health.json."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dra_gpu.core.gpu.health import HealthRules, HealthSample
from dra_gpu.node.gpu import saved
from dra_gpu.node.gpu.discovery import Discovery
from dra_gpu.node.gpu.examination import confirm_reset
from dra_gpu.node.gpu.saved import StateFiles
from dra_gpu.node.gpu.state_store import GpuStateStore
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.nvml.protocol import Report, XidEvent
from tests.unit.gpus import gpu

GPU = gpu()


def report(errors):
    return Report(GPU.uuid, time.monotonic(), GPU, HealthSample(uncorrectable_errors=errors, persistent=False))


def discovery(errors):
    return Discovery(time.monotonic(), "boot", True, driver_version="580.105.08", reports=(report(errors),))


def faults(folder):
    return [fault.kind for fault in StateFiles(folder).gpu_health.load().gpus[GPU.uuid].faults]


@pytest.fixture
def start(tmp_path):
    def start(errors):
        store = GpuStateStore(tmp_path, lambda: None)
        store.load("boot")
        found = discovery(errors)
        with store.changing() as known:
            known.set_rules(HealthRules(recovery_seconds=0), time.monotonic())
            known.apply_discovery(found, driver_changed=False)
        return store

    return start


def test_an_xid_that_only_the_other_instance_heard_stays(start, tmp_path):
    ours, theirs = start(errors=None), start(errors=None)
    with theirs.changing() as known:
        known.apply_xid(XidEvent(GPU.uuid, time.monotonic(), 54, None))
    with ours.changing() as known:
        known.apply_report(report(errors=0))
    assert [fault.xid for fault in ours.state.faults] == [54]
    assert faults(tmp_path) == ["xid"]


def test_a_confirmed_reset_stays_when_the_next_poll_sees_the_count_restart(start, tmp_path):
    daemon, command = start(errors=1), start(errors=1)
    assert faults(tmp_path) == ["ecc"]
    with command.reading() as known:
        known.apply_discovery(discovery(errors=0), driver_changed=False)
        assert confirm_reset(known, tmp_path, GPU.uuid)
    with daemon.changing() as known:
        known.apply_report(report(errors=0))
    assert not daemon.state.faults and not faults(tmp_path)


def test_an_xid_from_before_the_last_change_is_saved_too(start, tmp_path):
    store, heard_at = start(errors=None), time.monotonic()
    with store.changing() as known:
        known.apply_report(report(errors=0))
    with store.changing() as known:
        known.apply_xid(XidEvent(GPU.uuid, heard_at, 54, None))
    assert faults(tmp_path) == ["xid"]


@pytest.fixture
def meanwhile(monkeypatch):
    """Starts a function in a thread, and returns when it has ended or waits for a lock."""
    stopped, try_take = threading.Event(), Locks.try_take

    def noting(locks, name):
        if (descriptor := try_take(locks, name)) is None:
            stopped.set()
        return descriptor

    def meanwhile(function):
        (future := pool.submit(function)).add_done_callback(lambda _: stopped.set())
        assert stopped.wait(60)
        return future

    monkeypatch.setattr(Locks, "try_take", noting)
    monkeypatch.setattr(saved, "LOCK_SECONDS", 60)
    with ThreadPoolExecutor() as pool:
        yield meanwhile


def hear(store, xid):
    with store.changing() as known:
        known.apply_xid(XidEvent(GPU.uuid, time.monotonic(), xid, None))


def test_two_changes_at_once_both_stay(start, meanwhile):
    ours, theirs = start(errors=0), start(errors=0)
    with ours.changing() as known:
        known.apply_xid(XidEvent(GPU.uuid, time.monotonic(), 54, None))
        change = meanwhile(lambda: hear(theirs, 79))
    change.result()
    ours.sync()
    for store in ours, theirs:
        with store.reading() as known:
            assert [xid.number for xid in known.health(GPU.uuid).xids] == [54, 79]


def test_a_reset_that_is_confirmed_during_a_change_stays(start, meanwhile, tmp_path):
    daemon, command = start(errors=1), start(errors=1)
    with command.reading() as examined:
        examined.apply_discovery(discovery(errors=0), driver_changed=False)
    with daemon.changing() as known:
        confirmed = meanwhile(lambda: confirm_reset(examined, tmp_path, GPU.uuid))
        known.apply_report(report(errors=0))
    assert confirmed.result()
    daemon.sync()
    assert not daemon.state.faults and not faults(tmp_path)


def test_a_process_that_hangs_with_the_lock_holds_back_no_fault(start, tmp_path):
    store = start(errors=0)
    with StateFiles(tmp_path).changing_health():
        hear(store, 54)
        assert [fault.xid for fault in store.state.faults] == [54]
        assert faults(tmp_path) == ["xid"]
