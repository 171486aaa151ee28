"""The watchdog in a whole daemon. NVML is the simulator's, and /proc is a folder that the test writes."""

import itertools
import os
import shutil
from dataclasses import replace

import pytest

from dra_gpu.core.config.parse import parse_config
from dra_gpu.core.errors import InputError
from dra_gpu.daemon.watchdog.loop import COUNTING_SECONDS, SAMPLE_SECONDS
from dra_gpu.daemon.watchdog.overuse import REPEAT_SECONDS, SAMPLES_TO_EVICT
from dra_gpu.sim import control
from tests.scrapes import Scrape

MIB, SHARE_MIB = 2**20, 5758  # a quarter of an L4
USED, LIMIT = "dra_gpu_pod_memory_used_bytes", "dra_gpu_pod_memory_limit_bytes"
BUSY, STRAYS = "dra_gpu_pod_utilization_ratio", "dra_gpu_stray_processes"
REASONS = ("GPUMemoryExceeded", "EvictedForOveruse", "EvictionFailed", "StrayGPUProcess", "ConfigWarning")


class Watched:
    def __init__(self, node):
        self.node, self.cluster, self.sim = node, node.cluster, node.rig.sim
        self.proc, self._numbers = node.cluster.folder / "host/proc", itertools.count(5_000)
        node.rig.machine = replace(node.rig.machine, host_root=self.proc.parent)
        self.set_own_pids(4242)

    def start(self, rule="shares: 4, overuse: evict"):
        self.daemon = self.node.start(parse_config(f"gpus: [{{{rule}}}]".encode(), "config", {}))
        self.node.rig.until_watched(0, 1)
        return self

    def set_own_pids(self, *pids):
        (self.proc / "self").mkdir(parents=True, exist_ok=True)
        (self.proc / "self/status").write_text("\t".join(("NSpid:", *map(str, pids))))

    def pod(self, *devices, **fields):
        pod = self.cluster.bind(**{"claim": self.cluster.new_claim(*devices) if devices else None} | fields)
        if not pod.static:
            pod.uid = f"{next(self._numbers):08}-0000-4000-8000-000000000000"
            (self.cluster.folder / "pods" / pod.uid).mkdir()
        if devices:
            self.daemon.prepare(pod)
        pod.phase = "Running"
        return pod

    def spawn(self, pod, pid=None, program="python"):
        pid, path = pid or next(self._numbers), f"/kubepods/pod{pod.uid}/c0ffee" if pod else "/system.slice/a.service"
        (folder := self.proc / str(pid)).mkdir(exist_ok=True)
        (folder / "cgroup").write_text(f"0::{path}\n")
        (folder / "stat").write_text(f"{pid} (a b) S{' 0' * 18} {next(self._numbers)} 0\n")
        (folder / "cmdline").write_text(f"/usr/bin/{program}\0--token=secret\0")
        return pid

    def use(self, pod, memory_mib, gpu=0, pid=None, program="python", **options):
        pid = pid or self.spawn(pod, program=program)
        control.add_process(self.sim, gpu, pid, memory_mib=memory_mib, **options)
        return pid

    def samples(self, count=1):
        """Returns the Events that they led to."""
        for _ in range(count):
            self.node.clock.sleep(SAMPLE_SECONDS)
            self.pause = self.node.run("watchdog")
        found = [event for event in self.daemon.events.about if event[1] in REASONS]
        self.daemon.events.about.clear()
        self.messages = [message for _, _, message in found]
        return [(subject, reason) for subject, reason, _ in found]

    def column(self, name, label="pod"):
        self.node.clock.sleep(1)
        self.daemon.watch()
        return dict(Scrape(self.daemon.built.exporter.render().decode()).column(name, label))


def share(slot, gpu=0):
    return f"gpu-{gpu}-share-{slot}-of-4"


@pytest.fixture
def watched(node):
    return Watched(node)


def test_only_the_pod_over_its_share_is_told_and_after_several_samples_evicted(watched):
    watched.start()
    over, exact, twice_listed, idle = (watched.pod(share(slot)) for slot in (1, 2, 3, 4))
    wide = watched.pod(share(1, gpu=1), share(2, gpu=1))
    watched.use(over, SHARE_MIB, utilization=30), watched.use(over, 1, utilization=25)
    watched.use(exact, SHARE_MIB)
    watched.use(twice_listed, 4000, also_graphics=True)
    watched.use(wide, 9000, gpu=1)
    mib = {over.uid: SHARE_MIB + 1, exact.uid: SHARE_MIB, twice_listed.uid: 4000, idle.uid: 0, wide.uid: 9000}
    assert watched.column(USED) == {uid: amount * MIB for uid, amount in mib.items()}
    assert watched.column(LIMIT) == dict.fromkeys(mib, SHARE_MIB * MIB) | {wide.uid: 2 * SHARE_MIB * MIB}
    assert watched.column(BUSY) == dict.fromkeys(mib, 0) | {over.uid: 0.55}

    assert watched.samples(SAMPLES_TO_EVICT - 1) == [(over.uid, "GPUMemoryExceeded")]
    assert "uses 5759 MiB of gpu-0, and its share is 5758 MiB" in watched.messages[0]
    assert watched.pause == pytest.approx(COUNTING_SECONDS)
    watched.node.clock.sleep(2)
    watched.node.run("watchdog", "watchdog")  # as after notifications, which are no samples
    assert watched.cluster.evicted == []
    assert watched.samples() == [(over.uid, "EvictedForOveruse")]
    over.deleting = True
    assert watched.samples(SAMPLES_TO_EVICT) == [] and watched.cluster.evicted == [over.uid]
    assert Scrape(watched.daemon.built.exporter.render().decode()).value("dra_gpu_overuse_evictions_total") == 1


def test_by_default_a_pod_is_only_told_and_reminded(watched):
    watched.start("shares: 4").use(pod := watched.pod(share(1)), 9000)
    assert watched.samples(SAMPLES_TO_EVICT + 1) == [(pod.uid, "GPUMemoryExceeded")]
    watched.node.clock.sleep(REPEAT_SECONDS)
    assert watched.samples() == [(pod.uid, "GPUMemoryExceeded")] and watched.cluster.evicted == []


def test_a_sample_that_is_unknown_or_within_the_share_starts_the_count_again(watched):
    pid = watched.start().use(pod := watched.pod(share(1)), 9000)
    other = watched.spawn(pod)
    gaps = [
        (lambda: watched.use(pod, 100, pid=pid), {pod.uid: 100 * MIB}),
        (lambda: watched.use(pod, 100, pid=other, memory_unavailable=True), {}),
        (lambda: control.fail(watched.sim, "NO_PERMISSION", call="nvmlDeviceGetGraphicsRunningProcesses"), {}),
        (lambda: control.fail(watched.sim, "NOT_SUPPORTED", call="nvmlDeviceGetComputeRunningProcesses"), {}),
        (lambda: watched.set_own_pids(4242, 1), {}),
    ]
    for begin, series in gaps:
        watched.samples(SAMPLES_TO_EVICT - 1)
        begin()
        watched.samples()
        assert watched.column(USED) == series and watched.column(LIMIT) == {pod.uid: SHARE_MIB * MIB}
        control.clear_faults(watched.sim), control.remove_processes(watched.sim, 0, other)
        watched.set_own_pids(4242), watched.use(pod, 9000, pid=pid)
    assert "hostPID" in watched.messages[0] and watched.cluster.evicted == []
    watched.samples(SAMPLES_TO_EVICT)
    assert watched.cluster.evicted == [pod.uid]


def test_a_pod_is_not_charged_for_an_ended_process_whose_pid_it_got(watched):
    watched.start()
    first, second = watched.pod(share(1)), watched.pod(share(2))
    reused_at_once, reused_later = watched.use(first, 3000), watched.use(first, 2000)
    watched.use(second, 5000)
    assert watched.samples() == []
    watched.spawn(second, reused_at_once)
    shutil.rmtree(watched.proc / str(reused_later))
    assert watched.samples() == []
    watched.spawn(second, reused_later)
    assert watched.samples(SAMPLES_TO_EVICT) == [("node", "StrayGPUProcess")] and "has ended" in watched.messages[0]
    assert watched.column(USED) == {first.uid: 0, second.uid: 5000 * MIB}


def test_of_pods_that_exceed_one_claim_together_only_the_largest_goes(watched):
    small = watched.start().pod(share(1))
    large, idle = watched.pod(claim=small.claim), watched.pod(claim=small.claim)
    watched.use(small, 2000), watched.use(large, 4000)
    unknown = watched.use(idle, 0, memory_unavailable=True)
    assert watched.samples(SAMPLES_TO_EVICT) == []
    control.remove_processes(watched.sim, 0, unknown)
    assert watched.samples() == [(large.uid, "GPUMemoryExceeded"), (small.uid, "GPUMemoryExceeded")]
    watched.samples(SAMPLES_TO_EVICT - 1)
    large.deleting = True  # and it keeps its memory meanwhile
    assert watched.samples(SAMPLES_TO_EVICT) == [] and watched.cluster.evicted == [large.uid]


def test_a_refused_eviction_says_why_and_is_tried_again(watched):
    watched.cluster.may_delete = False  # the answer to every access review
    watched.start()
    assert watched.samples() == [("node", "ConfigWarning")] and "evictOverusingPods" in watched.messages[0]
    pod, static = watched.pod(share(1)), watched.pod(share(2), static="mirrored")
    watched.use(pod, 6000), watched.use(static, 6000)
    watched.cluster.refusals["eviction"] = 403
    assert watched.samples(SAMPLES_TO_EVICT + 1)[2:] == [(pod.uid, "EvictionFailed"), (static.uid, "EvictionFailed")]
    assert "evictOverusingPods" in watched.messages[2] and "static pod" in watched.messages[3]
    watched.cluster.refusals["eviction"] = 429
    assert watched.samples(2) == [(pod.uid, "EvictionFailed")] and "keeps trying" in watched.messages[0]
    watched.cluster.refusals.clear()
    assert watched.samples() == [(pod.uid, "EvictedForOveruse")] and watched.cluster.evicted == [pod.uid]


def test_strays_are_reported_once_they_last_and_never_evicted(watched):
    watched.start()
    holder, privileged, ours = watched.pod(share(1)), watched.pod(), watched.pod()
    watched.spawn(ours, os.getpid())
    watched.use(ours, 300)
    watched.use(holder, 9000, gpu=1), watched.use(privileged, 9000), watched.use(privileged, 10)
    watched.use(None, 700, program="X\x1b[2Jorg")
    passing = watched.use(None, 700, program="passing")
    assert watched.samples() == []
    control.remove_processes(watched.sim, 0, passing)
    told = sorted(subject for subject, _ in watched.samples(SAMPLES_TO_EVICT))
    assert told == [holder.uid, privileged.uid, "node", "node", "node"] and watched.cluster.evicted == []
    text = " ".join(watched.messages)
    assert r"('X\x1b[2Jorg') belongs to no pod and uses 700 MiB of gpu-0" in text and "secret" not in text
    assert watched.column(STRAYS, "device") == {"gpu-0": 3, "gpu-1": 1} and watched.column(USED) == {holder.uid: 0}


def test_without_shares_nvml_is_asked_only_for_a_scrape(watched, monkeypatch):
    hardware, asked = watched.node.rig.hardware, []
    real = hardware.processes
    monkeypatch.setattr(hardware, "processes", lambda: asked.append(1) or real())
    watched.start("overuse: report").use(whole := watched.pod("gpu-0"), 20_000)
    watched.use(None, 700, gpu=1)
    assert watched.samples(3) == [] and watched.pause is None and asked == []
    for expected in [], [("node", "StrayGPUProcess")]:
        assert watched.column(USED) == {whole.uid: 20_000 * MIB}
        assert watched.samples() == expected
    assert len(asked) == 2 and watched.column(LIMIT) == {}


def test_utilization_is_unknown_where_nvml_keeps_no_samples(watched):
    pid = watched.start().use(pod := watched.pod(share(1)), 100)
    assert watched.column(BUSY) == {pod.uid: 0}
    control.set_readings(watched.sim, 0, utilization=80)
    assert watched.column(BUSY) == {}
    watched.use(pod, 100, pid=pid, utilization=80)
    control.fail(watched.sim, "NOT_SUPPORTED", call="nvmlDeviceGetProcessUtilization")
    assert watched.column(BUSY) == {} and watched.column(USED) == {pod.uid: 100 * MIB}


@pytest.mark.parametrize("value", ["kill", "true", "[evict]"])
def test_another_word_for_overuse_is_refused(value):
    with pytest.raises(InputError, match=r"overuse.*report or evict"):
        parse_config(f"gpus: [{{shares: 4, overuse: {value}}}]".encode(), "config", {})
