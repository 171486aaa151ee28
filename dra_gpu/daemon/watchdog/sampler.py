"""Samples the GPUs' processes for whoever asks: a scrape, or the watchdog. It has no thread of its own."""

import contextlib
import math
import os
import threading
from collections.abc import Collection, Mapping
from pathlib import Path

from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.gpu.pod_usage import Holders, Sample
from dra_gpu.core.gpu.processes import Origin
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import PodInformer
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.processes import pod_of, program_of, shares_pids_with, start_of
from dra_gpu.reconcile import Clock

# After a longer gap between samples, a PID may have left NVML's list and come back with a new process.
MEMORY_SECONDS = 120.0
ENDED = Origin(ended=True)


class PodSampler:
    def __init__(self, state: NodeState, hardware: Hardware, pods: PodInformer, host_proc: Path, clock: Clock) -> None:
        self._state, self._hardware, self._pods, self._proc, self._clock = state, hardware, pods, host_proc, clock
        self._lock = threading.Lock()
        self._holders: tuple[object, object, Holders] | None = None
        self._known: Mapping[int, tuple[str | None, Origin]] = {}  # by PID, with its start
        self.latest: tuple[float, Sample] = (-math.inf, Sample())  # when it was taken, on the monotonic clock

    def sample(self, max_age: float = 1.0) -> Sample:
        """Thread-safe. It raises nothing: what cannot be read is unknown."""
        with self._lock:
            at, sample = self.latest
            if (age := self._clock.monotonic() - at) >= max_age:
                sample = self._take(age)
                self.latest = (self._clock.monotonic(), sample)
            return sample

    def _take(self, gap: float) -> Sample:
        if (holders := self._current_holders()) is None:
            return Sample()
        with contextlib.suppress(DraGpuError):
            if not shares_pids_with(self._proc):
                return holders.sample({}, {}, hidden=True)
            processes = self._hardware.processes()
            pids = {process.pid for listed in processes.values() for process in listed}
            origins = self._origins(pids, self._known if gap < MEMORY_SECONDS else {})
            # `doctor --cuda` runs in our own pod.
            if own_pod := pod_of(os.getpid(), self._proc):
                processes = {
                    uuid: tuple(each for each in listed if origins[each.pid].pod_uid != own_pod)
                    for uuid, listed in processes.items()
                }
            return holders.sample(processes, origins)
        return holders.sample({}, {})

    def _current_holders(self) -> Holders | None:
        try:
            snapshot, pods = self._state.complete_snapshot(), self._pods.by_uid
        except DraGpuError:  # the ledger cannot be read, which readiness reports
            return None
        if snapshot is None or snapshot.hardware.inventory is None or pods is None:
            return None
        if self._holders is None or self._holders[0] is not snapshot or self._holders[1] is not pods:
            self._holders = (snapshot, pods, Holders(snapshot.view.entries, snapshot.hardware.inventory, pods))
        return self._holders[2]

    def _origins(self, pids: Collection[int], earlier: Mapping[int, tuple[str | None, Origin]]) -> dict[int, Origin]:
        """A PID that stays listed while its process changes belongs to the one that ended, not to the newcomer."""
        known = {}
        for pid in pids:
            start = start_of(pid, self._proc)
            if pid in earlier:
                known[pid] = earlier[pid] if earlier[pid][0] == start else (None, ENDED)
            else:
                origin = Origin(pod_of(pid, self._proc), program_of(pid, self._proc) or "")
                known[pid] = (start, origin) if start and start == start_of(pid, self._proc) else (None, ENDED)
        self._known = known
        return {pid: origin for pid, (_, origin) in known.items()}
