"""What pods and claims alone say about who holds a GPU, for the nodes that `top` cannot ask."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime

from dra_gpu import DRIVER_NAME
from dra_gpu.core.kube.objects import pod_from
from dra_gpu.core.ledger.marks import GPU_NUMBER
from dra_gpu.core.usage.top import GpuFigures, NodeFigures, PodFigures
from dra_gpu.explain.snapshot import Json, amount, key_of

UNKNOWN_GPU = "?"


def only_of(namespace: str, node: NodeFigures) -> NodeFigures:
    gpus = (replace(gpu, pods=tuple(pod for pod in gpu.pods if pod.namespace == namespace)) for gpu in node.gpus)
    return replace(node, gpus=tuple(gpu for gpu in gpus if gpu.pods))


def gpus_by_node(
    pods: Iterable[Json], claims: Iterable[Json] | None, slices: Iterable[Json], now: datetime
) -> dict[str, tuple[GpuFigures, ...]]:
    """`claims` is None where they could not be read."""
    by_name = None if claims is None else {key_of(claim)[1:]: claim for claim in claims}
    sizes = {
        (found["spec"]["pool"]["name"], device["name"]): memory["value"]
        for found in slices
        for device in found["spec"].get("devices") or ()
        if (memory := device.get("basic", device).get("capacity", {}).get("memory"))
    }
    rows: dict[str, dict[str, list[PodFigures]]] = defaultdict(lambda: defaultdict(list))
    for pod in pods:
        status, (_, namespace, name) = pod.get("status", {}), key_of(pod)
        if status.get("phase") == "Running" and (started := status.get("startTime")):
            age = max(0, round((now - datetime.fromisoformat(started)).total_seconds()))
            for gpu, held_as, limit in _held(pod, by_name, sizes):
                figures = PodFigures(namespace, name, held_as, limit_bytes=limit, held_seconds=age)
                rows[pod["spec"]["nodeName"]][gpu].append(figures)
    return {
        node: tuple(GpuFigures(name, pods=tuple(gpus[name])) for name in sorted(gpus, key=lambda n: (len(n), n)))
        for node, gpus in rows.items()
    }


def _held(
    found: Json, claims: Mapping[tuple[str, str], Json] | None, sizes: Mapping[tuple[str, str], str]
) -> Iterator[tuple[str, str, int | None]]:
    pod = pod_from(found)
    for resource, count in pod.legacy_counts:
        yield UNKNOWN_GPU, f"{resource}: {count}", None
    for name in pod.claims:
        if claims is None:
            yield UNKNOWN_GPU, f"claim {name}", None
            continue
        allocation = claims.get((pod.namespace, name), {}).get("status", {}).get("allocation", {})
        for result in allocation.get("devices", {}).get("results", ()):
            if result["driver"] == DRIVER_NAME and not result.get("adminAccess"):
                device = result["device"]
                size = result.get("consumedCapacity", {}).get("memory") or sizes.get((result["pool"], device))
                gpu = GPU_NUMBER.match(device)
                kind = "partition" if "-mig-" in device else "share" if "-share" in device else "whole"
                yield (
                    f"gpu-{gpu[1]}" if gpu else device,
                    "vfio" if "-vfio-" in device else kind,
                    int(amount(size or 0)) or None,
                )
