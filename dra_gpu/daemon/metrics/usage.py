"""The counters that `dra-gpu usage` reads."""

from collections.abc import Iterator

from prometheus_client.core import Metric

from dra_gpu.core.usage.counters import UsageCounters
from dra_gpu.core.usage.metric_names import BUSY, CLOCK, GAPS, HELD, MEASURED
from dra_gpu.daemon.metrics.families import family


def usage_families(node: str, counters: UsageCounters, unix_time: float) -> Iterator[Metric]:
    series = [
        ({"node": node, "namespace": namespace, "since": f"{totals.since:.3f}"}, totals)
        for namespace, totals in counters.namespaces.items()
    ]
    yield family(HELD, "counter", "GPU-seconds held.", [(labels, each.held) for labels, each in series])
    measured = [(labels, each.measured) for labels, each in series]
    yield family(MEASURED, "counter", "Held GPU-seconds whose utilisation is known.", measured)
    busy = [(labels, each.busy) for labels, each in series]
    yield family(BUSY, "counter", "Measured GPU-seconds in which the GPU worked for its holder.", busy)
    own = {"node": node, "since": f"{counters.since:.3f}"}
    yield family(CLOCK, "gauge", "The Unix time up to which usage has been counted.", [(own, unix_time)])
    yield family(GAPS, "counter", "Seconds in which no dra-gpu was counting usage.", [(own, counters.gap_seconds)])
