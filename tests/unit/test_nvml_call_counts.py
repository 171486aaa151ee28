"""How many NVML calls work on a partitioned GPU takes. On a real node they may all queue for one lock."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dra_gpu.node.nvml.board import Board
from dra_gpu.node.nvml.processes import read_processes
from dra_gpu.node.nvml.protocol import Target
from dra_gpu.node.nvml.watcher import POLLS_PER_THOROUGH_CHECK, Watcher
from dra_gpu.sim import control
from tests.unit import sim_nvml
from tests.unit.rig import IMPATIENT, BrokerRig
from tests.waiting import wait_for

start = sim_nvml.start
GPUS, SECONDS_A_CALL, KUBELETS_SECONDS = 8, 0.005, 45
NO_POLLS = replace(IMPATIENT, poll=1e6, silence=1e6)
COUNTING_WORKER = """
import os, pathlib, sys
from dra_gpu.node.nvml.worker import serve
from dra_gpu.sim.library import load

folder, log = pathlib.Path(sys.argv[1]), os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
library = load(folder)

class Counting:
    def __getattr__(self, name):
        function = getattr(library, name)
        return lambda *arguments: os.write(log, name.encode() + b" ") and function(*arguments)

serve(Counting, folder / "sys")
"""


@pytest.fixture
def rig(tmp_path):
    rig = BrokerRig(tmp_path)
    yield rig
    rig.stop()


def test_a_burst_of_56_partitions_takes_a_third_of_kubelets_time(rig, tmp_path):
    def calls():
        return [name for name in log.read_text().split() if not name.startswith("nvmlEventSetWait")]

    log = tmp_path / "calls"
    control.mig(rig.create("h100:1").sim, 0)
    rig.machine = replace(rig.machine, nvml_command=(sys.executable, "-c", COUNTING_WORKER, str(rig.sim), str(log)))
    rig.serve(limits=NO_POLLS).until_watched(0)
    before = len(calls())
    entries = [rig.prepare(f"gpu-0-mig-1g10gb-19-{start}") for start in range(7)]
    prepared = len(calls())
    assert len(rig.shown(0)["migDevices"]) == 7
    assert (prepared - before) * GPUS * SECONDS_A_CALL < KUBELETS_SECONDS / 3

    assert all(map(rig.release, entries))
    assert (len(calls()) - prepared) * GPUS * SECONDS_A_CALL < KUBELETS_SECONDS / 2


def test_polls_refreshes_and_scrapes_of_seven_partitions_walk_no_list_of_devices(start, monkeypatch):
    def calls_of(work):
        calls.clear()
        assert work()
        assert calls.count("nvmlDeviceGetMigDeviceHandleByIndex") <= 1
        return len(calls)

    folder, calls = start("h100"), []
    control.mig(folder, 0, ["1g.10gb"] * 7)
    board = Board(control.uuid_of(folder, 0), Target(0), folder / "sys", lambda kind, message: None)
    ids = [instance.id for instance in board.current().mig.instances]
    library = sim_nvml.nvml.nvmlLib.library

    class Counting:
        def __getattr__(self, name):
            function = getattr(library, name)
            return lambda *arguments: calls.append(name) or function(*arguments)

    monkeypatch.setattr(sim_nvml.nvml.nvmlLib, "library", Counting())
    assert calls_of(lambda: board.is_unchanged(thorough=False)) <= 2
    assert calls_of(lambda: board.is_unchanged(thorough=True)) <= 26
    assert calls_of(board.current) <= 33
    assert calls_of(lambda: len(board.readings(ids).instances) == 7) <= 26
    for number in range(7):
        control.add_process(folder, 0, 4242 + number, start=number)
    assert calls_of(lambda: len(read_processes(board.new_handle())) == 7) <= 7


def test_the_gpus_take_turns_at_the_thorough_check(start):
    def first_checks(index):
        checks = []
        board = SimpleNamespace(
            target=Target(index),
            changed_at=0,
            new_handle=lambda: sim_nvml.gpu(0),
            has_instances=lambda: True,
            mig_enabled=lambda: False,
            is_unchanged=lambda thorough: checks.append(thorough) or True,
        )
        watcher = Watcher(board, poll_seconds=0.01)
        wait_for(lambda: len(checks) >= POLLS_PER_THOROUGH_CHECK)
        watcher.stop()
        return checks[:POLLS_PER_THOROUGH_CHECK]

    start("h100")
    assert [sum(at_one_poll) for at_one_poll in zip(*map(first_checks, range(GPUS)), strict=True)] == [2, 2, 2, 2]
