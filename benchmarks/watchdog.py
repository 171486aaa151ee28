"""What the memory watchdog costs on a full node. Needs root. Run `python -m benchmarks.watchdog`.

The daemon is wired as in production, with a fake API server. Each pod has a share, and a real process in a real cgroup.
"""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
import uuid
from pathlib import Path
from unittest import mock

from benchmarks import outside
from dra_gpu.core.config.model import Config, Rule
from dra_gpu.daemon.watchdog.loop import COUNTING_SECONDS, SAMPLE_SECONDS
from dra_gpu.kube.informer import Informer
from dra_gpu.node.gpu.hardware import Limits
from dra_gpu.sim import control
from dra_gpu.sim.cluster import cgroups
from tests.simulated_hardware import Rig
from tests.unit.daemon.cluster import Cluster
from tests.unit.model.daemon import FakeClock, ModelDaemon

PODS, GPUS, SHARES = 110, 8, 14
# A round has ten samples a second apart, each with cold CPU caches, and then as long without any.
ROUNDS, SAMPLES = 3, 10


@contextlib.contextmanager
def process_of(pod_uid, root):
    (group := root / f"kubepods/besteffort/pod{pod_uid}/main").mkdir(parents=True)
    with subprocess.Popen(["sleep", "inf"]) as process:
        try:
            (group / "cgroup.procs").write_text(str(process.pid))
            yield process.pid
        finally:
            process.kill()


def cpu_ms_per_turn(pids, work):
    before = [outside.cpu_ms([pid]) for pid in pids]
    for _ in range(SAMPLES):
        time.sleep(1)
        work()
    return [(outside.cpu_ms([pid]) - ms) / SAMPLES for pid, ms in zip(pids, before, strict=True)]


def extra_cpu_ms(pids, work):
    """For each process, the median of what `work` adds to an idle second."""
    rounds = [(cpu_ms_per_turn(pids, work), cpu_ms_per_turn(pids, lambda: None)) for _ in range(ROUNDS)]
    return [statistics.median(busy[n] - idle[n] for busy, idle in rounds) for n in range(len(pids))]


def measure(folder, stack):
    rig, cluster, clock = Rig(folder).create(f"h100:{GPUS}"), Cluster(folder), FakeClock()
    rig.start(Limits())
    stack.callback(rig.stop)
    rig.until_watched(*range(GPUS))
    pids = outside.family(os.getpid())  # the daemon and its NVML child
    daemon = ModelDaemon(cluster, rig.machine, rig.hardware, Config(rules=(Rule(shares=SHARES),)), clock)
    daemon.skip_start_up().lead()
    daemon.built.node.informer.relist()
    daemon.run()
    sampler = daemon.sampler

    def wake():
        """The watchdog's thread also runs the check for leftovers, whose own reads of the GPUs are not due here."""
        clock.sleep(SAMPLE_SECONDS)
        daemon.steps["watchdog"].run()
        daemon.steps["leftovers"].run()

    stack.enter_context(mock.patch("dra_gpu.daemon.leftovers.READ_SECONDS", 1e6))
    wake()
    print(f"Without shares, the watchdog has {'not ' * (sampler.latest[0] < 0)}asked NVML.\n")

    root = cgroups.hierarchies()[0].own_group / f"dra-gpu-benchmark-{os.getpid()}"
    stack.callback(cgroups.remove, [root])
    for number in range(PODS):
        slot, gpu = divmod(number, GPUS)
        pod = cluster.bind(claim=cluster.new_claim(f"gpu-{gpu}-share-{slot + 1}-of-{SHARES}"))
        pod.uid = str(uuid.uuid4())
        daemon.prepare(pod)
        pod.phase = "Running"
        control.add_process(rig.sim, gpu, stack.enter_context(process_of(pod.uid, root)), memory_mib=100, utilization=5)
    daemon.watch()
    wake()
    own, *children = extra_cpu_ms(pids, wake)
    assert [(usage.memory_bytes, usage.percent) for usage in sampler.latest[1].pods] == [(100 * 2**20, 5)] * PODS
    rows = [
        (name, own / seconds, sum(children) / seconds, (own + sum(children)) / seconds)
        for name, seconds in (
            ("A sample, in ms", 1),
            ("Usually, in ms/s", SAMPLE_SECONDS),
            ("While an eviction waits for samples, in ms/s", COUNTING_SECONDS),
        )
    ]
    outside.print_table(("CPU time", "Daemon", "NVML child", "Together"), rows)
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(Informer, "start"),
        contextlib.ExitStack() as stack,
    ):
        measure(Path(scratch), stack)
