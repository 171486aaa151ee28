"""HAMi's resources and annotations. A container gets at least what it asked for. Only the node can hold it to that."""

import math
import re
from collections.abc import Callable, Mapping

from dra_gpu import DRIVER_NAME
from dra_gpu.convert.asks import ATTRIBUTES, CORES, MEMORY, MEMORY_PERCENT, PRIORITY, Ask
from dra_gpu.convert.report import NotConvertible

SCHEDULER = "hami-scheduler"
NUMA_BIND, MODE = "nvidia.com/numa-bind", "nvidia.com/vgpu-mode"
MAX_MIB = 2**31 - 1  # HAMi refuses more
# Before 1.36 the scheduler tries every order of a GPU's free shares before it refuses. For 8 that takes seconds.
MOST_PIECES = 6


def _has_model(models: list[str]) -> str:
    """Not with orValue, whose result may have any length, so that the API server finds the selector too costly."""
    name, pattern = f"{ATTRIBUTES}.productName", f"(?i){'|'.join(map(re.escape, models))}"
    return f"has({name}) && {name}.matches({pattern!a})"


def _has_uuid(uuids: list[str]) -> str:
    return f"{ATTRIBUTES}.?parentUUID.orValue({ATTRIBUTES}.?uuid.orValue('')) in {uuids!a}"


# Each takes a list with commas.
FILTERS: Mapping[str, Callable[[list[str]], str]] = {
    "nvidia.com/use-gputype": _has_model,
    "nvidia.com/nouse-gputype": lambda models: f"!({_has_model(models)})",
    "nvidia.com/use-gpuuuid": _has_uuid,
    "nvidia.com/nouse-gpuuuid": lambda uuids: f"!({_has_uuid(uuids)})",
}
ANNOTATIONS = (*FILTERS, NUMA_BIND, MODE)


def ask_for(counts: Mapping[str, int], annotations: Mapping[str, object], otherwise: str) -> Ask:
    """One of a container's nvidia.com/gpu. `otherwise` is its type if none of HAMi's sizes is given."""
    mib, cores = counts.get(MEMORY, 0), counts.get(CORES, 0)
    percent = 0 if mib else counts.get(MEMORY_PERCENT, 0)
    if mib > MAX_MIB:
        raise NotConvertible(f"{MEMORY} counts MiB, so it takes no suffix such as Gi. Write 4096 for 4 GiB.")
    filters = [test(items) for key, test in FILTERS.items() if (items := _items(annotations.get(key, "")))]
    selectors = [*filters, _at_least(mib)] if mib else [*filters]
    if annotations.get(MODE) == "mig":
        if not mib:
            raise NotConvertible(f"With {MODE}: mig, only {MEMORY} tells which partition is meant. Add it.")
        return Ask("mig", tuple(selectors))
    if not (mib or percent or cores):
        return Ask(otherwise, tuple(selectors))
    # With no size for memory, HAMi gives all of it. And no share is larger than half a GPU.
    if not (mib or percent) or max(percent, cores) > 50:
        return Ask("gpu", tuple(selectors))
    if part := max(percent, cores):
        most = 100 // part
        # A GPU that is shared by memory has no number of shares. It suits only a container that names its size.
        selectors.append(f"{ATTRIBUTES}.?shares.orValue({1 if mib else most + 1}) <= {most}")
    pieces = tuple((*filters, *_piece(mib, part, count)) for count in range(2, MOST_PIECES + 1))
    return Ask("share", tuple(selectors), f"{mib}Mi" if mib else "", pieces)


def _at_least(mib: int) -> str:
    return f"device.capacity['{DRIVER_NAME}'].?memory.orValue(quantity('0')).compareTo(quantity('{mib}Mi')) >= 0"


def _piece(mib: int, part: int, count: int) -> list[str]:
    """Selects the numbered shares of which `count` make up the size. `part` is a percentage of the GPU."""
    selectors = [f"has({ATTRIBUTES}.shares)" + (f" && {ATTRIBUTES}.shares <= {100 * count // part}" if part else "")]
    return [_at_least(math.ceil(mib / count)), *selectors] if mib else selectors


def binds_numa(annotations: Mapping[str, object]) -> bool:
    return str(annotations.get(NUMA_BIND)).lower() in ("true", "t", "1")


def losses(counts: Mapping[str, int], ask: Ask) -> list[str]:
    found = []
    if ask.type == "share" and counts.keys() & {MEMORY, MEMORY_PERCENT}:
        found.append(
            "HAMi's hard limit on memory is gone, unless dra-gpu's config says `enforce: cgroup`, which needs NVIDIA "
            "driver 615. Otherwise the scheduler counts a share's memory, but a container can use more. With "
            "`enforce: mps`, each process is held to its share."
        )
    if 0 < counts.get(CORES, 0) < 100:
        found.append(
            f"{CORES} no longer limits or reserves compute. It only asks for shares that add up to that part of their "
            "GPU, and has no effect under `shares: memory`."
        )
    if PRIORITY in counts:
        found.append(f"{PRIORITY} was removed: pods on one GPU have no priorities.")
    return found


def notes(counts: Mapping[str, int], ask: Ask) -> list[str]:
    if not counts.keys() & {MEMORY, MEMORY_PERCENT, CORES}:
        return []
    if ask.type == "gpu":
        return ["A container that asked HAMi for all of a GPU's memory, or for over half a GPU, gets a whole one."]
    if ask.memory:
        return [
            f"{MEMORY} gets exactly its size under `shares: memory`, which needs Kubernetes 1.35 and the gate "
            f"DRAConsumableCapacity. Under `shares: N` it gets up to {MOST_PIECES} shares of one GPU that add up to at "
            "least as much, or else waits. A container with several GPUs gets one share of each."
        ]
    if ask.type == "share":
        return [f"{MEMORY_PERCENT} gets shares that are at least that part of their GPU, and only under `shares: N`."]
    return []


def _items(text: object) -> list[str]:
    return [item.strip() for item in str(text).split(",") if item.strip()]
