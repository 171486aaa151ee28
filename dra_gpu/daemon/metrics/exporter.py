"""Answers a scrape: the daemon's counters, and what is computed from the node's state and NVML's readings."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client import generate_latest
from prometheus_client.core import Metric

from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.gpu.users import User, users_of
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.daemon.metrics.counters import Metrics
from dra_gpu.daemon.metrics.families import family
from dra_gpu.daemon.metrics.gpus import gpu_families
from dra_gpu.daemon.metrics.node import node_families, queue_families
from dra_gpu.daemon.metrics.pods import pod_families
from dra_gpu.daemon.metrics.usage import usage_families
from dra_gpu.daemon.settings import Settings
from dra_gpu.daemon.state import NodeState
from dra_gpu.daemon.usage import Measurement, UsageMeter
from dra_gpu.daemon.watchdog.sampler import PodSampler
from dra_gpu.kube.objects import PodInformer
from dra_gpu.kubelet.checkpoint import CheckpointReader
from dra_gpu.node.gpu.hardware import Hardware

# Scrapes this close together share one reading, so that a flood of them neither queues nor keeps NVML busy.
REUSE_SECONDS = 1.0
# The library ends the heading of every counter in _total, which dcgm-exporter's names lack.
_DCGM_COUNTER_HEADING = re.compile(rb"^(# (?:HELP|TYPE) DCGM_\w+)_total ", re.MULTILINE)


@dataclass
class Exporter:
    _settings: Settings
    _metrics: Metrics
    _state: NodeState
    _hardware: Hardware
    _pods: PodInformer
    _checkpoint: CheckpointReader
    _is_ready: Callable[[], bool]
    _sampler: PodSampler
    _usage: UsageMeter
    _reading: threading.Lock = field(default_factory=threading.Lock)
    _last: tuple[float, Mapping[str, Readings]] = (-math.inf, {})

    def render(self) -> bytes:
        return _DCGM_COUNTER_HEADING.sub(rb"\1 ", generate_latest(self))

    def collect(self) -> Iterator[Metric]:
        node = self._settings.node_name
        yield from self._metrics.registry.collect()
        yield family("dra_gpu_ready", "gauge", "1 if dra-gpu is ready.", [({"node": node}, self._is_ready())])
        readings = self._readings() if self._settings.gpu_metrics else None
        try:
            snapshot, complete = self._state.snapshot(), self._state.complete_snapshot() is not None
        except DraGpuError:  # the ledger cannot be read, which readiness reports
            return
        if snapshot is None or snapshot.hardware.inventory is None:
            return
        view = snapshot.claims_view
        yield from node_families(node, view, complete, self._hardware.xid_counts())
        yield from queue_families(node, snapshot.queue, time.monotonic())
        if readings is not None:
            inventory = snapshot.hardware.inventory  # unlike the view's, it has the partitions that we created
            yield from gpu_families(node, inventory, view.numbers, readings, self._users(view.entries))
            sample = self._sampler.sample(REUSE_SECONDS)
            yield from pod_families(node, inventory, view.numbers, sample)
        if counters := self._usage.for_scrape(None if readings is None else (readings, sample.pods)):
            yield from usage_families(node, counters, time.time())

    def measure(self) -> Measurement:
        """For `top`, which so shares the readings of scrapes."""
        return self._readings(), self._sampler.sample(REUSE_SECONDS).pods

    def _readings(self) -> Mapping[str, Readings]:
        with self._reading:
            if time.monotonic() - self._last[0] > REUSE_SECONDS:
                readings = self._hardware.readings()
                self._last = (time.monotonic(), readings)
            return self._last[1]

    def _users(self, entries: tuple[LedgerEntry, ...]) -> tuple[User, ...]:
        containers = {}
        with contextlib.suppress(DraGpuError):  # without kubelet's checkpoint, only container names are missing
            containers = {a.grant_id: a.container for a in self._checkpoint.read().assignments if a.grant_id}
        return users_of(entries, self._pods.by_uid or {}, containers)
