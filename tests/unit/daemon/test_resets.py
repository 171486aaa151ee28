"""Resets on order and after faults, the command that waits for them, and the Node's conditions."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu.inventory import Fault
from dra_gpu.core.gpu.repair import DAY, IN_USE_PAUSE_SECONDS, Attempt, History, need_of
from dra_gpu.core.gpu.reset import SavedSettings
from dra_gpu.core.kube.conditions import REBOOT, REPLACEMENT
from dra_gpu.core.kube.orders import Order, orders
from dra_gpu.core.kube.reset_orders import ANSWERS, RESET, read_answers
from dra_gpu.core.ledger.device_ref import DeviceRef
from dra_gpu.daemon.reset.controller import STUCK_SECONDS
from dra_gpu.kube.orders import read_node
from dra_gpu.kube.resets import reset
from dra_gpu.node.gpu.reset import LOCK
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.maintenance import Maintenance
from dra_gpu.sim import control
from dra_gpu.sim.store import Store
from tests.simulated_hardware import holder
from tests.unit.model.daemon import InlineWorkQueue

AUTO = parse_config(b"health: {autoReset: true, recoverySeconds: 0}", "config", {})


def annotations(node):
    return node.cluster.node["metadata"]["annotations"]


def resets(node, minor=0):
    return Store(node.rig.sim).gpu(node.rig.uuids[minor]).epoch


def restart(node, config=None):
    node.stop(node.daemon)
    return node.start(config)


def reboot(node):
    node.rig.stop()
    control.reboot(node.rig.sim)
    node.rig.start()
    restart(node, AUTO)


def give(node, order_id, gpu="gpu-0", seconds=300):
    order = Order(RESET, gpu, id=order_id, expires=int(node.clock.time() + seconds))
    annotations(node)[order.key] = order.value


def answer(node, gpu="gpu-0"):
    node.run("resets", "resets")
    found = read_answers(annotations(node))[gpu]
    return found.state, found.message


def fail(node, xid):
    node.rig.until_faults({})
    node.rig.until_watched(0)
    control.xid(node.rig.sim, 0, xid)
    node.rig.until_faults({0: {54: {"xid"}, 64: {"xid", "reset-required", "row-remap-failed"}}[xid]})


def conditions(node):
    node.run("conditions")
    return {each["type"]: each["status"] for each in node.cluster.node["status"].get("conditions", ())}


def command(node, seconds=60, steps=("resets",)):
    """The daemon runs these steps whenever the command sleeps. Returns what it printed."""

    def sleep(seconds):
        node.clock.sleep(10 * seconds)
        node.run("labels", *steps)

    def get(path):
        return node.cluster.get("/api/v1/nodes")["items"][0]

    def request(*arguments, **options):
        node.cluster.request(*arguments, **options)
        return get("")

    node.run("labels")
    client, printed = SimpleNamespace(get=get, request=request), []
    clock = SimpleNamespace(time=node.clock.time, monotonic=node.clock.monotonic, sleep=sleep)
    try:
        reset(client, found := read_node(client, "node"), found.gpu("gpu-0"), seconds, printed.append, clock)
    finally:
        assert not orders(annotations(node), RESET)
    return printed


def test_an_order_is_carried_out_once_whatever_is_restarted_or_lost(node):
    daemon = node.start()
    assert node.run("resets", "conditions", "maintenance") is None and node.cluster.writes == []
    give(node, "first")
    assert answer(node) == ("done", "") and daemon.events[-2:] == ["GPUResetStarted", "GPUResetDone"]

    del annotations(node)[ANSWERS]
    restart(node)
    assert answer(node) == ("done", "")
    (daemon.settings.state_folder / "resets.json").write_text("{")
    restart(node)
    assert answer(node) == ("done", "") and resets(node) == 1


def test_a_declined_order_says_why_and_never_begins_later(node):
    second = f"device.attributes['gpu.nvidia.com'].uuid == '{node.rig.uuids[1]}'"
    node.start(parse_config(f'gpus: [{{select: "{second}", exclude: true}}]'.encode(), "config", {}))
    pod = node.claim("gpu-0")
    give(node, "held")
    assert answer(node) == ("declined", "A pod holds it. `kubectl gpu drain node gpu-0` frees it.")
    node.end(pod)
    del annotations(node)[ANSWERS]
    assert answer(node)[0] == "declined"
    for order_id, gpu, seconds, why in [
        ("old", "gpu-0", -1, "expired"),
        ("far", "gpu-0", DAY, "valid for too long"),
        ("", "gpu-0", 300, "lacks its id"),
        ("unknown", "gpu-9", 300, "no such GPU"),
        ("excluded", "gpu-1", 300, "excludes it"),
    ]:
        give(node, order_id, gpu, seconds)
        state, message = answer(node, gpu)
        assert state == "declined" and why in message
    annotations(node)[Order(RESET, "gpu-0").key] = "by hand"
    assert "lacks its id" in answer(node)[1]
    assert resets(node, 0) == resets(node, 1) == 0


def test_the_command_takes_its_order_back_however_it_ends(node):
    node.start()
    with pytest.raises(TemporaryError, match="has not answered"):
        command(node, steps=())
    pod = node.claim("gpu-0")
    with pytest.raises(TemporaryError, match=r"node/gpu-0 was not reset. A pod holds it"):
        command(node)
    pod.phase = None  # force-deleted, and still running
    node.daemon.unprepare(pod)
    with pytest.raises(TemporaryError, match=r"not begun in time, and is taken back. Its last pod has not ended"):
        command(node, seconds=5)
    node.end(pod)
    node.run("resets")
    assert resets(node) == 0 and ANSWERS not in annotations(node)
    command(node)
    assert resets(node) == 1


def test_a_reset_that_waits_for_its_last_pod_holds_up_no_other_gpu(node, monkeypatch):
    daemon, queued = node.start(), []
    pod = node.claim("gpu-0")
    pod.phase = None  # force-deleted, and stuck in the kernel
    daemon.unprepare(pod)
    # As on a node, a job runs on after the step that submits it.
    monkeypatch.setattr(InlineWorkQueue, "submit", lambda _, kind, holder, job, *rest: queued.append(job))
    monkeypatch.setattr(InlineWorkQueue, "is_running", lambda _, kind: bool(queued))
    give(node, "stuck", "gpu-0")
    give(node, "free", "gpu-1")
    for _ in range(3):
        node.run("resets")
        queued.pop()()
    assert (answer(node, "gpu-0")[0], answer(node, "gpu-1")[0]) == ("waiting", "done")


def test_an_automatic_reset_says_so_while_it_waits_for_a_deleted_pod(node):
    daemon = node.start(AUTO)
    pod = node.claim("gpu-0")
    pod.phase = None
    daemon.unprepare(pod)
    fail(node, 54)
    node.run("resets", "resets")
    assert resets(node) == 0 and daemon.events.count("GPUResetWaiting") == 1


def test_nothing_is_reset_unless_it_can_be_recorded(node):
    daemon = node.start()
    (daemon.settings.state_folder / "resets.json").mkdir()
    give(node, "first")
    state, message = answer(node)
    assert state == "waiting" and "cannot be recorded" in message and resets(node) == 0


def test_an_automatic_reset_is_off_by_default_waits_for_the_pod_and_has_a_limit_that_outlasts_restarts(node):
    folder = node.start().settings.state_folder
    earlier = tuple(Attempt(node.rig.uuids[0], node.clock.time(), "an earlier boot", outcome="done") for _ in range(2))
    ResetHistory(folder, lambda: None).change(lambda _: History(earlier))
    fail(node, 54)
    node.run("resets")
    assert resets(node) == 0
    daemon = restart(node, AUTO)
    daemon.ledger.put(replace(holder(DeviceRef(node.rig.uuids[0])), pods=("pod",)))
    node.run("resets", "resets")
    assert resets(node) == 0 and daemon.events.count("GPUResetWaiting") == 1
    daemon.ledger.drop("holder")
    node.run("resets")
    fail(node, 54)
    daemon = restart(node, AUTO)
    node.run("resets")
    assert resets(node) == 1 and "3 automatic resets within a day" in daemon.events.about[-1][2]
    assert conditions(node) == {}, "a workload that keeps breaking its GPU must not reboot the node"
    node.clock.sleep(DAY)
    node.run("resets")
    node.rig.until_faults({})


def test_a_holder_whose_changes_the_failed_gpu_will_not_undo_does_not_keep_it_from_its_reset(node):
    daemon = node.start(AUTO)
    node.rig.hardware.set_compute_mode(node.rig.uuids[0], 2)
    pod = node.claim("gpu-0")
    control.fail(node.rig.sim, "RESET_REQUIRED", gpu=0)
    node.rig.until_faults({0: {"reset-required"}})
    node.end(pod)
    assert [entry.state for entry in daemon.ledger.read()] == ["releasing"]
    node.run("resets", "ledger")
    assert daemon.ledger.read() == () and node.rig.shown(0)["computeMode"] == "PROHIBITED"


def test_a_failed_reset_keeps_a_gpu_out_and_asks_for_a_reboot_until_there_is_one(node):
    node.cluster.dropped_fields = {"taints"}
    node.start()
    control.set_reset(node.rig.sim, "fails")
    with pytest.raises(TemporaryError, match=r"may be unusable.*did not complete reset"):
        command(node)
    assert conditions(node) == {REBOOT: "True"}

    restart(node)
    node.run("slices")
    writes = len(node.cluster.writes)
    assert list(node.cluster.devices()) == ["gpu-1"]
    assert conditions(node) == {REBOOT: "True"} and len(node.cluster.writes) == writes

    reboot(node)
    node.run("slices")
    assert conditions(node) == {REBOOT: "False"} and list(node.cluster.devices()) == ["gpu-0", "gpu-1"]


def test_an_nvidia_smi_that_outlives_dra_gpu_and_never_ends_asks_for_a_reboot(node):
    folder, uuid = node.start().settings.state_folder, node.rig.uuids[0]
    running = Attempt(uuid, node.clock.time(), node.rig.machine.boot_id())
    ResetHistory(folder, lambda: None).change(lambda _: History((running,)))
    maintenance = Maintenance(
        folder / "maintenance",
        node.daemon.ledger,
        locks := Locks(folder / "locks"),
        node.rig.machine.boot_id,
        lambda: None,
    )
    with maintenance.take(uuid, "resetting", "It is being reset."):
        maintenance.owe(uuid, SavedSettings())
    with os.fdopen(locks.try_take(LOCK)):
        node.run("maintenance", "resets")
        assert conditions(node) == {}
        node.clock.sleep(STUCK_SECONDS + 1)
        node.run("maintenance", "resets")
        assert conditions(node) == {REBOOT: "True"} and "does not end" in node.daemon.events.about[-1][2]


def test_a_gpu_that_a_reboot_does_not_bring_back_needs_replacing_and_stays_so_while_nothing_is_known(node):
    node.start(AUTO)
    control.remove(node.rig.sim, 1)
    node.rig.until_faults({1: {"gpu-lost"}})
    assert conditions(node) == {REBOOT: "True"}

    reboot(node)
    assert conditions(node) == {REBOOT: "False", REPLACEMENT: "True"}
    control.fail(node.rig.sim, "DRIVER_NOT_LOADED")
    (node.rig.state_dir / "health.json").unlink()
    node.rig.stop()
    assert node.rig.start().state().problem
    restart(node, AUTO)
    assert conditions(node) == {REBOOT: "False", REPLACEMENT: "True"}

    control.restore(node.rig.sim, 1)
    reboot(node)
    assert conditions(node) == {REBOOT: "False", REPLACEMENT: "False"}
    fail(node, 64)
    before = resets(node)
    node.run("resets")
    assert conditions(node) == {REBOOT: "False", REPLACEMENT: "True"} and resets(node) == before


@pytest.mark.parametrize(
    ("kind", "xid", "why_not", "outcomes", "remedy"),
    [
        ("xid", 119, None, (), "reset"),
        ("xid", 119, "It is a vGPU.", (), "reboot"),
        ("xid", 119, None, ("refused",), "reboot"),
        ("xid", 119, None, ("in-use", "in-use"), "reset"),
        ("xid", 119, None, ("in-use", "in-use", "in-use"), "reboot"),
        ("xid", 119, None, ("failed", "done"), "reset"),
        ("xid", 79, None, (), "reboot"),
        ("gpu-lost", None, None, ("running",), None),
        ("unresponsive", None, None, (), None),
        ("fabric", None, "It is a vGPU.", (), None),
    ],
)
def test_what_a_fault_needs(kind, xid, why_not, outcomes, remedy):
    history = History(tuple(Attempt("GPU-0", at, "boot", "", each, "It said so.") for at, each in enumerate(outcomes)))
    need = need_of("GPU-0", [Fault("GPU-0", kind, "It broke. Mend it.", xid)], why_not, history, "boot", 10)
    assert (need and need.remedy) == remedy


def test_the_pause_after_a_gpu_in_use_and_the_limit_of_a_whole_node():
    history = History(tuple(Attempt(f"GPU-{n}", 0, "boot", outcome="in-use") for n in range(8)))
    assert history.is_pausing("GPU-0", "boot", 1) and not history.is_pausing("GPU-0", "boot", IN_USE_PAUSE_SECONDS)
    assert "the node has had 8" in history.limit_reached("GPU-9", 1) and not history.limit_reached("GPU-9", DAY)


def test_auto_reset_is_a_boolean():
    with pytest.raises(InputError, match=r"health.autoReset"):
        parse_config(b"health: {autoReset: sometimes}", "config", {})
