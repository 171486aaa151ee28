"""Each pod's own use of its GPUs. A figure that is unknown has no series."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from dra_gpu.core.gpu.inventory import Inventory
from dra_gpu.core.gpu.pod_usage import Sample
from dra_gpu.daemon.metrics.families import family
from dra_gpu.daemon.metrics.gpus import partition_labels


def pod_families(node: str, inventory: Inventory, numbers: Mapping[str, int], sample: Sample) -> Iterator[Metric]:
    places = {
        (gpu.uuid, instance.id if instance else None): (
            {"node": node, "device": f"gpu-{numbers[gpu.uuid]}", "UUID": gpu.uuid} | partition_labels(gpu, instance)
        )
        for gpu in inventory.gpus
        for instance in (None, *(gpu.mig.instances if gpu.mig else ()))
    }
    rows = [
        (place | {"namespace": usage.pod.namespace, "pod": usage.pod.name}, usage)
        for usage in sample.pods
        if (place := places.get((usage.gpu_uuid, usage.gpu_instance)))
    ]
    used = [(labels, usage.memory_bytes) for labels, usage in rows if usage.memory_bytes is not None]
    yield family("dra_gpu_pod_memory_used_bytes", "gauge", "The GPU memory of a pod's own processes.", used)
    limits = [(labels, usage.limit_bytes) for labels, usage in rows if usage.limit_bytes is not None]
    yield family("dra_gpu_pod_memory_limit_bytes", "gauge", "The GPU memory that a pod's shares allow.", limits)
    busy = [(labels, usage.percent / 100) for labels, usage in rows if usage.percent is not None]
    yield family("dra_gpu_pod_utilization_ratio", "gauge", "The part of the time that a pod's kernels ran.", busy)
    counts = Counter(stray.gpu_uuid for stray in sample.strays)
    strays = [(places[gpu.uuid, None], counts[gpu.uuid]) for gpu in inventory.gpus if gpu.uuid in sample.listed]
    yield family("dra_gpu_stray_processes", "gauge", "Processes on a GPU that no holder of it runs.", strays)
