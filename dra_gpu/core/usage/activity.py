"""What one reading of the GPUs says about each holder."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from dra_gpu.core.gpu.pod_usage import PodUsage
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.gpu.users import is_idle
from dra_gpu.core.usage.holdings import Holding


@dataclass(frozen=True)
class Activity:
    """None means unknown."""

    percent: int | None  # of the whole GPU's time
    idle: bool | None


def activities(
    holdings: Sequence[Holding], readings: Mapping[str, Readings], pods: Iterable[PodUsage]
) -> dict[str, Activity]:
    """By the holding's key."""
    holders = Counter(holding.ref.gpu_uuid for holding in holdings)
    by_pod: dict[str, dict[str, int | None]] = defaultdict(dict)
    for usage in pods:
        by_pod[usage.gpu_uuid][usage.pod.uid] = usage.percent
    return {
        holding.key: _activity(holding, readings.get(uuid, Readings()), holders[uuid] == 1, by_pod[uuid])
        for holding in holdings
        for uuid in [holding.ref.gpu_uuid]
    }


def gpu_percent(board: Readings) -> int | None:
    """Of its busiest engine, because a GPU that only transcodes runs no kernel."""
    if board.gpu_percent is None:
        return None
    return max(board.gpu_percent, board.encoder_percent or 0, board.decoder_percent or 0)


def _activity(holding: Holding, board: Readings, is_alone: bool, by_pod: Mapping[str, int | None]) -> Activity:
    if holding.ref.partition:  # NVML has no utilisation in MIG mode
        return Activity(None, is_idle(board, holding.instance) if holding.instance else None)
    percent = gpu_percent(board)
    if percent != 0 and not is_alone:
        own = [by_pod.get(pod.uid) for pod in holding.pods]
        percent = min(100, sum(filter(None, own))) if own and None not in own else None
        if percent == 0 and (board.encoder_percent or board.decoder_percent):
            percent = None  # a pod's own figure leaves out the video engines
    return Activity(percent, None if percent is None else percent == 0)
