"""Keeps the node's usage counters, hands them on to the next dra-gpu, and answers `top`."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import structlog

from dra_gpu.core.codec import decode, encode
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.gpu.pod_usage import PodUsage
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.usage.activity import activities
from dra_gpu.core.usage.counters import UsageCounters
from dra_gpu.core.usage.holdings import Holding, holdings_of
from dra_gpu.core.usage.top import NodeFigures, node_figures
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import PodInformer
from dra_gpu.node.files import read_bytes, remove_leftovers, replace_file
from dra_gpu.reconcile import Clock, WorkQueue

log = structlog.get_logger()

# Without Prometheus nothing reads the GPUs, so `top` could never say how long one has been idle. Once it has asked,
# held GPUs are sampled this often, for long enough to span a weekend.
SAMPLE_EVERY, SAMPLE_FOR = 30.0, 7 * 24 * 3600.0

Measurement = tuple[Mapping[str, Readings], Sequence[PodUsage]]


class UsageMeter:
    """Only the leader counts. It reads NVML and writes its file only on a node that Prometheus or `top` has asked."""

    def __init__(
        self,
        state: NodeState,
        pods: PodInformer,
        measure: Callable[[], Measurement],
        is_leader: Callable[[], bool],
        boot_id: Callable[[], str],
        path: Path,
        jobs: WorkQueue,
        clock: Clock,
    ) -> None:
        self._state, self._pods, self._measure, self._is_leader = state, pods, measure, is_leader
        self._boot_id, self._path, self._jobs, self._clock = boot_id, path, jobs, clock
        self._mutex = threading.Lock()
        self._counters: UsageCounters | None = None
        self._last: tuple[object, tuple[Holding, ...]] = (None, ())
        self._in_gap = self._is_read = self._stopped = self._cannot_save = False
        self._sampled_at = 0.0

    def reconcile(self) -> float | None:
        with self._mutex:
            before = self._last[1]
            if (counters := self._advance()) is None:
                return None
            if self._last[1] != before:
                self._save()
            if not counters.holders or counters.until > counters.sample_until:
                return None
            due = self._sampled_at + SAMPLE_EVERY - counters.until
        if due > 0:
            return due
        self._jobs.submit("usage", "", lambda: self._record(self._measure()), SAMPLE_EVERY, "usage")
        return SAMPLE_EVERY

    def for_scrape(self, measurement: Measurement | None) -> UsageCounters | None:
        """None unless this instance counts."""
        with self._mutex:
            if (counters := self._advance(measurement)) is None:
                return None
            counters.note_scrape()
            self._is_read = True
            self._save()  # before anybody sees them, so that the next dra-gpu starts from no less
            return deepcopy(counters)

    def render_top(self) -> bytes:
        try:
            figures = self._figures()
        except DraGpuError as error:
            figures = NodeFigures((), str(error))
        return json.dumps(encode(figures)).encode()

    def stop(self) -> None:
        """Call this before the next leader can read the file."""
        with self._mutex:
            try:
                if self._is_read and self._advance():
                    self._save()
            except DraGpuError as error:
                log.warning("cannot count the last seconds of usage", error=str(error))
            self._stopped = True

    def _figures(self) -> NodeFigures:
        if (hardware := self._state.hardware) and not hardware.nvidia_present:
            return NodeFigures(())
        readings, usages = measurement = self._measure()
        with self._mutex:
            snapshot = self._state.require()
            if (inventory := snapshot.hardware.inventory) is None or snapshot.hardware.problem:
                return NodeFigures((), snapshot.hardware.problem or "dra-gpu has found no GPU.")
            if (holdings := self._holdings()) is None:
                return NodeFigures((), "dra-gpu is still finding out who holds the GPUs. Try again in a moment.")
            if counters := self._advance(measurement):
                holdings, counters.sample_until, self._is_read = self._last[1], counters.until + SAMPLE_FOR, True
                self._save()
            numbers = snapshot.view.numbers
            gpus = {f"gpu-{numbers[gpu.uuid]}": gpu for gpu in sorted(inventory.gpus, key=lambda g: numbers[g.uuid])}
            return node_figures(gpus, holdings, readings, usages, counters, self._clock.time())

    def _record(self, measurement: Measurement) -> bool:
        with self._mutex:
            if self._advance(measurement):
                self._save()
        return True

    def _holdings(self) -> tuple[Holding, ...] | None:
        snapshot, pods = self._state.complete_snapshot(), self._pods.by_uid
        if snapshot is None or pods is None:
            return None
        # Unlike the view's inventory, the hardware's has the partitions that we created.
        inputs = snapshot.view.entries, snapshot.hardware.inventory or snapshot.view.inventory, pods
        if self._last[0] != inputs:
            self._last = inputs, holdings_of(*inputs)
        return self._last[1]

    def _advance(self, measurement: Measurement | None = None) -> UsageCounters | None:
        if self._stopped or not self._is_leader():
            return None
        was_in_gap, self._in_gap = self._in_gap, True  # until the holders are known, which can also fail
        if (holdings := self._holdings()) is None:
            return None
        now, unix_time = self._clock.monotonic(), self._clock.time()
        if self._counters is None:
            self._counters = self._load(now) or UsageCounters(self._boot_id(), unix_time, now)
            was_in_gap = True
        if was_in_gap:
            self._counters.skip_gap(holdings, now)
        self._in_gap = False
        self._counters.advance(holdings, now, unix_time)
        if measurement is not None:
            self._counters.sample(activities(holdings, *measurement))
            self._sampled_at = now
        return self._counters

    def _load(self, now: float) -> UsageCounters | None:
        """The file is never synced, so after a reboot it may be older than what Prometheus has seen."""
        try:
            if (content := read_bytes(self._path)) is None:
                return None
            remove_leftovers(self._path.parent)
            self._is_read = True
            counters = decode(UsageCounters, json.loads(content))
        except (ValueError, RecursionError, OSError) as error:
            log.warning("the usage counters start again from zero", file=str(self._path), error=str(error))
            return None
        return counters if counters.boot_id == self._boot_id() and counters.until <= now else None

    def _save(self) -> None:
        if not self._is_read:
            return
        try:
            self._path.parent.mkdir(exist_ok=True)
            replace_file(self._path, json.dumps(encode(self._counters)).encode(), durable=False)
        except OSError as error:
            if not self._cannot_save:
                log.warning("cannot save the usage counters; a restart would lose some", error=str(error))
            self._cannot_save = True
        else:
            self._cannot_save = False
