"""SIGKILL before every durable step of every operation, then a retry or a release. Neither may leave anything.

The steps are counted in a first run: each rename, unlink and fsync, each nvidia-smi and each change through NVML.
"""

import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from unittest import mock

import pytest

from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.kube.orders import Order
from dra_gpu.core.kube.reset_orders import RESET
from dra_gpu.core.layouts.plan import LayoutOrder
from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.cluster.manifests import opaque
from tests.cluster.partitions import layout
from tests.mps_node import MpsNode
from tests.unit.model import fuse
from tests.unit.model.daemon import ModelDaemon
from tests.unit.model.victim import exit_status_of
from tests.unit.model.world import World
from tests.unit.rig import IMPATIENT, BrokerRig

CONFIG = Config(default_mig="dynamic", hooks="none")
PARTITION = "gpu-0-mig-1g10gb-19-0"


def sharing(**settings):
    return [opaque({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": settings})]


# The device, the claim's config, and how the GPU then differs.
CLAIMS = {
    "whole": ("gpu-0", [], set()),
    "partition": (PARTITION, [], {"migMode", "migModePending", "migInstances", "migDevices"}),
    "time-slice": ("gpu-0", sharing(strategy="TimeSlicing", timeSlicingConfig={"interval": "Long"}), {"timeSlice"}),
    "mps": ("gpu-0", sharing(strategy="MPS"), {"computeMode", "mps"}),
}


class Stage:
    def __init__(self, folder, gpus="h100:2"):
        self.folder, self.fuse, self.rig = folder, fuse.Fuse(folder / "fuse"), BrokerRig(folder).create(gpus)
        command = (sys.executable, "-P", fuse.__file__, str(self.rig.sim), str(folder / "fuse"))
        self.rig.machine = replace(self.rig.machine, nvml_command=command)
        self.rig.start(IMPATIENT)
        self.mps = MpsNode(folder, "--simulate", self.rig.sim)
        self.world = World(folder, self.mps.plugins)
        self.mps.start()
        self.pristine = control.show(self.rig.sim)["gpus"]
        self.restart().run()

    def restart(self):
        self.daemon = ModelDaemon(self.world, self.rig.machine, self.rig.hardware, CONFIG).skip_start_up()
        self.daemon.run("watch")
        return self.daemon

    def kill(self, steps, method, *arguments):
        task = self.world, self.rig.machine, CONFIG, method, arguments, self.fuse, steps
        status = exit_status_of(self.rig.hardware, *task)
        reached = self.fuse.remove()
        assert status == (0 if steps is None else -signal.SIGKILL), reached
        if steps is not None and reached[-1].startswith("nvml"):
            self.rig.stop()
            self.rig.start(IMPATIENT)
        self.restart()
        return reached

    def at_every_step(self, set_up, method, *recoveries):
        """`set_up` returns the method's arguments. Returns the steps."""
        steps = self.kill(None, method, *set_up())
        self.release_everything()
        for number in range(len(steps)):
            for recover in recoveries:
                print(f"{recover.__name__} after a kill at {steps[: number + 1]}")
                arguments = set_up()
                assert self.kill(number, method, *arguments) == steps[: number + 1]
                recover(*arguments)
                self.release_everything()
        print(f"{len(steps)} steps, {len(steps) * len(recoveries)} kills")
        return steps

    def release_everything(self):
        """Kubelet never unprepares here. The sweep comes some minutes later."""
        for pod in self.world.pods:
            self.world.stop(pod)
        self.world.pods.clear()
        self.world.write_checkpoint()
        with mock.patch.object(time, "time", lambda now=time.time: now() + 300):
            self.restart().run()
        self.assert_nothing_is_left()

    def assert_nothing_is_left(self):
        assert control.show(self.rig.sim)["gpus"] == self.pristine
        assert os.listdir(self.daemon.ledger.folder) == ["complete"]  # noqa: PTH208
        assert not [path for path in self.daemon.specs.folder.rglob("*") if path.is_file()]
        assert not self.mps.desired() and not self.mps.daemon_pids()

    def assert_it_can_start(self, pod, differences):
        specs = "".join(path.read_text() for path in self.daemon.specs.folder.glob("*.yaml"))
        assert pod.cdi_names and all(f'"{name.partition("=")[2]}"' in specs for name in pod.cdi_names)
        now = self.rig.shown(0)
        assert {key for key in now if now[key] != self.pristine[0][key]} == differences
        assert len(now["migDevices"]) == len(now["migInstances"]) <= 1

    def bind(self, kind):
        device, config, _ = CLAIMS[kind]
        return self.world.bind(claim=self.world.new_claim(device, config=config))

    def admit(self, minor=0):
        pod = self.world.bind(ids=(self.rig.uuids[minor],))
        self.daemon.allocate(pod)
        pod.has_sandbox = True
        self.world.write_checkpoint()
        return pod


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("kills"))
    yield stage
    stage.mps.close()
    stage.rig.stop()


def sweep(*_):
    """`release_everything` does it."""


def test_reserve(stage):
    def set_up():
        stage.bind("partition")
        return ["claims"]

    def prepare(_):
        stage.daemon.prepare(pod := stage.world.pods[0])
        stage.assert_it_can_start(pod, CLAIMS["partition"][2])

    assert {"fsync", "rename"} <= set(stage.at_every_step(set_up, "run", prepare, sweep))


@pytest.mark.parametrize("kind", CLAIMS)
def test_prepare(stage, kind):
    def set_up():
        pod = stage.bind(kind)
        if kind != "whole":  # the steps of reserving are the same for all
            stage.daemon.run("watch", "claims")
        return [pod]

    def retry(pod):
        stage.daemon.prepare(pod)
        stage.assert_it_can_start(pod, CLAIMS[kind][2])
        unprepare(pod)

    def unprepare(pod):
        stage.world.stop(pod)
        stage.daemon.unprepare(pod)
        assert control.show(stage.rig.sim)["gpus"] == stage.pristine and not stage.daemon.ledger.read()

    steps = stage.at_every_step(set_up, "prepare", retry, sweep, *([unprepare] if kind == "partition" else []))
    expected = {
        "whole": "rename",
        "partition": "nvmlGpuInstanceCreateComputeInstance",
        "time-slice": "nvidia-smi",
        "mps": "nvmlDeviceSetComputeMode",
    }
    assert expected[kind] in steps


@pytest.mark.parametrize("kind", CLAIMS)
def test_unprepare(stage, kind):
    def set_up():
        stage.daemon.prepare(pod := stage.bind(kind))
        pod.has_sandbox = False
        return [pod]

    def retry(pod):
        stage.daemon.unprepare(pod)
        stage.assert_nothing_is_left()

    def prepare_again(pod):
        stage.daemon.prepare(pod)
        stage.assert_it_can_start(pod, CLAIMS[kind][2])

    recoveries = [retry] if kind == "mps" else [retry, prepare_again]  # starting a daemon takes longest
    assert "unlink" in stage.at_every_step(set_up, "unprepare", *recoveries)


def test_allocate(stage):
    def give_it_to_the_next_pod(pod):
        pod.phase = "Failed"
        next_pod = stage.admit()
        stage.daemon.run()
        stage.assert_it_can_start(next_pod, set())

    def set_up():
        return [stage.world.bind(ids=(stage.rig.uuids[0],))]

    assert "rename" in stage.at_every_step(set_up, "allocate", give_it_to_the_next_pod, sweep)


def test_starting_a_legacy_pod(stage):
    def set_up():
        stage.admit()
        return []

    def retry():
        stage.daemon.run()
        stage.assert_it_can_start(stage.world.pods[0], set())

    assert "rename" in stage.at_every_step(set_up, "run", retry, sweep)


def test_releasing_a_legacy_pod(stage):
    def set_up():
        pod = stage.admit()
        stage.daemon.run()
        stage.world.stop(pod)
        pod.phase = "Succeeded"
        return []

    assert "unlink" in stage.at_every_step(set_up, "run", sweep)


@pytest.mark.parametrize("skipped", [("fsync", "rename"), pytest.param((), marks=pytest.mark.long)])
def test_reset(stage, skipped):
    """The short run kills before each change to the GPU, and before its record goes."""
    rig, store = stage.rig, Store(stage.rig.sim)
    control.mig(rig.sim, 0, ["3g.40gb@4"])
    control.set_persistence(rig.sim, True, gpu=0)

    def new_order():
        return Order(RESET, "gpu-0", id=str(time.time_ns()), expires=int(time.time()) + 600)

    def hardware():
        devices = [(device["profile"], device["start"]) for device in rig.shown(0)["migDevices"]]
        return devices, store.node().boards[0].persistence

    def recover(order):
        rig.stop()
        rig.start(IMPATIENT)
        daemon = stage.restart()
        assert hardware() == before or daemon.state.require().view.withdrawals_of(rig.uuids[0])
        daemon.obey(order)
        assert hardware() == before and not daemon.state.require().view.withdrawals
        return daemon.events

    before = hardware()
    steps = stage.kill(None, "obey", order := new_order())
    assert recover(order) == [] and steps.count("nvidia-smi") == 3 and "nvmlGpuInstanceCreateComputeInstance" in steps
    for number in (number for number, step in enumerate(steps) if step not in skipped):
        order = new_order()
        assert stage.kill(number, "obey", order) == steps[: number + 1]
        if "nvidia-smi" in steps[: number + 1]:
            assert "GPUResetStarted" not in recover(order), "an order is carried out once"
        else:
            recover(order)
    control.set_persistence(rig.sim, False)
    control.mig_off(rig.sim, 0)
    stage.release_everything()


def test_rebuild(stage):
    def set_up():
        stage.daemon.prepare(stage.bind("partition"))
        stage.admit(minor=1)
        stage.daemon.run()
        stage.held, stage.shown = stage.daemon.ledger.read(), stage.rig.shown(0)
        shutil.rmtree(stage.daemon.ledger.folder)
        return ["recovery"]

    def retry(_):
        with pytest.raises(DraGpuError):
            stage.daemon.prepare(stage.bind("whole"))
        stage.world.stop(stage.world.pods.pop())
        stage.daemon.run()
        assert (stage.daemon.ledger.read_if_complete(), stage.rig.shown(0)) == (stage.held, stage.shown)

    assert stage.at_every_step(set_up, "run", retry, sweep).count("rename") == 3


@pytest.mark.parametrize(
    ("before", "after", "expected", "call"),
    [
        ("all-disabled", "all-7g.80gb", ["7g.80gb@0"], "nvmlGpuInstanceCreateComputeInstance"),
        ("all-7g.80gb", "all-disabled", None, "nvmlGpuInstanceDestroy"),
        pytest.param("all-balanced", "all-3g.40gb", ["3g.40gb@0", "3g.40gb@4"], "fsync", marks=pytest.mark.long),
    ],
)
def test_changing_a_layout(stage, before, after, expected, call):
    uuid = stage.rig.uuids[0]

    def set_up():
        stage.daemon.lay_out(uuid, before)
        return [uuid, after]

    def retry(*_):
        stage.daemon.state.config = replace(CONFIG, default_mig="label")
        stage.daemon.state.layout_order = lambda: LayoutOrder(after)
        shown = stage.rig.shown(0)
        is_complete = layout(stage.rig.sim, 0) == expected and len(shown["migDevices"]) == len(expected or ())
        assert is_complete or stage.daemon.state.require().view.withdrawals_of(uuid)
        stage.daemon.run("maintenance")
        stage.daemon.lay_out(uuid, after)
        assert layout(stage.rig.sim, 0) == expected and len(stage.rig.shown(0)["migDevices"]) == len(expected or ())
        assert not stage.daemon.state.require().view.withdrawals_of(uuid)
        stage.daemon.lay_out(uuid, "all-disabled")

    steps = stage.kill(None, "lay_out", *set_up())
    retry()
    for number in range(len(steps)):
        assert stage.kill(number, "lay_out", *set_up()) == steps[: number + 1]
        retry()
    stage.release_everything()
    assert {"rename", "unlink", call} <= set(steps)


@pytest.mark.long
def test_changing_a_layout_through_a_reset(tmp_path_factory, request):
    stage = Stage(tmp_path_factory.mktemp("a30"), "a30:1")
    request.addfinalizer(stage.mps.close)
    request.addfinalizer(stage.rig.stop)
    uuid = stage.rig.uuids[0]

    def retry():
        stage.rig.stop()
        stage.rig.start(IMPATIENT)
        stage.restart().run("maintenance")
        for name, expected in ("all-4g.24gb", ["4g.24gb@0"]), ("all-disabled", None):
            stage.daemon.lay_out(uuid, name)
            assert layout(stage.rig.sim, 0) == expected and not stage.daemon.state.require().view.withdrawals

    steps = stage.kill(None, "lay_out", uuid, "all-4g.24gb")
    retry()
    for number in (number for number, step in enumerate(steps) if step != "fsync"):
        assert stage.kill(number, "lay_out", uuid, "all-4g.24gb") == steps[: number + 1]
        retry()
    assert {"nvmlDeviceSetMigMode", "nvidia-smi"} <= set(steps)
