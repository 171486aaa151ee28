"""Prometheus metrics. Those that NVIDIA's DRA driver has keep its names and labels."""

import contextlib
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator

import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dra_gpu import DRIVER_NAME
from dra_gpu.agent.picture import Picture
from dra_gpu.core.errors import DraGpuError

log = structlog.get_logger()

OPERATIONS = ("prepare", "unprepare", "allocate")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        labels = ("driver", "operation")
        self._successes = Counter("nvidia_dra_requests", "Successful requests.", labels, registry=registry)
        self._in_flight = Gauge("nvidia_dra_requests_inflight", "Requests being served.", labels, registry=registry)
        self._durations = Histogram(
            "nvidia_dra_request_duration_seconds",
            "How long requests take.",
            labels,
            buckets=[0.05 * 2**doublings for doublings in range(9)],
            registry=registry,
        )
        self._errors = {
            operation: Counter(
                f"nvidia_dra_node_{operation}_errors",
                f"Failed {operation} calls.",
                ("driver", "error_type"),
                registry=registry,
            ).labels(DRIVER_NAME, f"{operation}_devices")
            for operation in OPERATIONS
        }
        for operation in OPERATIONS:
            for metric in (self._successes, self._in_flight, self._durations):
                metric.labels(DRIVER_NAME, operation)
        self.slice_writes = Counter("dra_gpu_slice_writes", "Writes of ResourceSlices.", registry=registry)
        self.failed_admissions = Counter(
            "dra_gpu_failed_admissions", "Older pods that kubelet could not give their GPUs.", registry=registry
        )

    @contextlib.contextmanager
    def request(self, operation: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._in_flight.labels(DRIVER_NAME, operation).track_inprogress():
                yield
        except Exception as error:
            self._errors[operation].inc()
            log.warning(f"{operation} failed", error=str(error))
            raise
        else:
            self._successes.labels(DRIVER_NAME, operation).inc()
        finally:
            self._durations.labels(DRIVER_NAME, operation).observe(time.monotonic() - began)

    def render(self) -> bytes:
        return generate_latest(self.registry)


class NodeCollector(Collector):
    """Figures that follow from the picture, worked out at each scrape."""

    def __init__(self, node_name: str, look: Callable[[], Picture | None], is_ready: Callable[[], bool]) -> None:
        self._node_name, self._look, self._is_ready = node_name, look, is_ready

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("dra_gpu_ready", "1 if the driver is ready.", value=self._is_ready())
        with contextlib.suppress(DraGpuError):
            if picture := self._look():
                yield from self._holdings(picture)
                yield from self._health(picture)

    def _holdings(self, picture: Picture) -> Iterator[Metric]:
        grants = Tally((h.api, g.portion.type, h.state) for h in picture.view.holdings for g in h.grants)
        prepared = GaugeMetricFamily(
            "nvidia_dra_prepared_devices", "Devices prepared for claims.", labels=("node", "driver", "device_type")
        )
        for kind in ("gpu", "mig", "share"):
            prepared.add_metric((self._node_name, DRIVER_NAME, kind), grants["dra", kind, "active"])
        held = GaugeMetricFamily(
            "dra_gpu_held_devices", "Devices in the ledger.", labels=("api", "device_type", "state")
        )
        for labels, count in grants.items():
            held.add_metric(labels, count)
        yield from (prepared, held)

    def _health(self, picture: Picture) -> Iterator[Metric]:
        view = picture.claims_view
        healthy = GaugeMetricFamily("dra_gpu_healthy", "1 if the GPU takes new pods.", labels=("device", "uuid"))
        faults = GaugeMetricFamily("dra_gpu_fault", "Why a GPU does not.", labels=("device", "uuid", "kind", "xid"))
        for gpu in view.inventory.gpus:
            name = f"gpu-{view.numbers[gpu.uuid]}"
            reasons = {(fault.kind, str(fault.xid or "")) for fault in view.faults if fault.gpu_uuid == gpu.uuid}
            healthy.add_metric((name, gpu.uuid), not reasons)
            for reason in sorted(reasons):
                faults.add_metric((name, gpu.uuid, *reason), 1)
        yield from (healthy, faults)
