"""What a node tells `top`. None means unknown. The names of the fields are keys of the answer, and must stay."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.pod_usage import PodUsage
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.usage.activity import Activity, activities, gpu_percent
from dra_gpu.core.usage.counters import UsageCounters
from dra_gpu.core.usage.holdings import Holding

PATH = "/top"


@dataclass(frozen=True)
class PodFigures:
    namespace: str
    pod: str  # empty for a claim whose pods have gone
    held_as: str  # whole, share, or a partition's profile
    fraction: float | None = None
    percent: int | None = None
    memory_bytes: int | None = None
    limit_bytes: int | None = None
    held_seconds: int | None = None
    idle: bool | None = None
    idle_seconds: int | None = None
    idle_for_longer: bool = False  # perhaps: it was idle already when the samples began


@dataclass(frozen=True)
class GpuFigures:
    name: str
    uuid: str | None = None
    product: str | None = None
    percent: int | None = None
    memory_bytes: int | None = None
    total_bytes: int | None = None
    pods: tuple[PodFigures, ...] = ()


@dataclass(frozen=True)
class NodeFigures:
    gpus: tuple[GpuFigures, ...]
    problem: str | None = None  # why there are no figures


def node_figures(
    gpus: Mapping[str, Gpu],
    holdings: Sequence[Holding],
    readings: Mapping[str, Readings],
    usages: Iterable[PodUsage],
    counters: UsageCounters | None,
    unix_time: float,
) -> NodeFigures:
    """`gpus` are by name. An instance that does not lead has no `counters`, and so no idle times."""
    by_pod = {(usage.pod.uid, usage.gpu_uuid, usage.gpu_instance): usage for usage in usages}
    doing = activities(holdings, readings, by_pod.values())
    found = []
    for name, gpu in gpus.items():
        board = readings.get(gpu.uuid, Readings())
        pods = tuple(
            figures
            for holding in holdings
            if holding.ref.gpu_uuid == gpu.uuid
            for figures in _pods(holding, gpu, board, doing[holding.key], by_pod, counters, unix_time)
        )
        used = board.memory_used_bytes
        found.append(GpuFigures(name, gpu.uuid, gpu.product_name, gpu_percent(board), used, gpu.memory_bytes, pods))
    return NodeFigures(tuple(found))


def _pods(
    holding: Holding,
    gpu: Gpu,
    board: Readings,
    activity: Activity,
    by_pod: Mapping[tuple[str, str, int | None], PodUsage],
    counters: UsageCounters | None,
    unix_time: float,
) -> Iterator[PodFigures]:
    ref, instance, entry = holding.ref, holding.instance, holding.entry
    profile = gpu.mig.profile(ref.partition.profile_id) if gpu.mig and ref.partition else None
    held_as, size, device = "vfio" if ref.vfio else "whole", gpu.memory_bytes, board
    if ref.partition:
        held_as, size = (profile.name, profile.memory_bytes) if profile else ("partition", None)
        device = board.of_instance(instance.id) if instance else Readings()
    if ref.share:
        held_as, size = "share", None
    holder = counters.holders.get(holding.key) if counters and activity.idle else None
    is_one_pod = len(holding.pods) <= 1
    has_all = is_one_pod and not ref.share and not (ref.partition and ref.partition.compute_instance is not None)
    # A legacy pod that was deleted by force still runs, and only the ledger has its name.
    gone = [("", entry.name if entry.api == "legacy" else "")]
    for uid, name in [(pod.uid, pod.name) for pod in holding.pods] or gone:
        own = by_pod.get((uid, gpu.uuid, instance.id if instance else None))
        memory = own.memory_bytes if own else None
        yield PodFigures(
            holding.namespace,
            name,
            held_as,
            round(holding.fraction, 4),
            percent=activity.percent if is_one_pod or activity.idle else own.percent if own else None,
            memory_bytes=device.memory_used_bytes if has_all and not memory else memory,
            limit_bytes=(own.limit_bytes if own else None) or size,
            held_seconds=max(0, round(unix_time - entry.created)) if entry.created else None,
            idle=activity.idle,
            idle_seconds=round(counters.until - holder.idle_since) if counters and holder else None,
            idle_for_longer=bool(holder and holder.idle_for_longer),
        )
