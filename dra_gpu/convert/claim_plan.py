"""The claims of a pod, with as many devices as a device plugin would give it."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dra_gpu import DRIVER_NAME
from dra_gpu.convert.asks import Ask
from dra_gpu.convert.report import NotConvertible
from dra_gpu.explain.snapshot import Json

MAX_DEVICES = 32  # in one claim's allocation


@dataclass(frozen=True)
class Container:
    asks: Mapping[Ask, int]
    ends_first: bool  # an init container that is not a sidecar


@dataclass(frozen=True)
class PlannedClaim:
    ask: Ask
    devices: Json
    users: tuple[int, ...]  # indexes of containers


def plan_claims(containers: Sequence[Container], same_numa_node: bool) -> list[PlannedClaim]:
    """`containers` are in the order in which they start.

    The devices of each sort are numbered. A container takes the next free ones, and an init container gives them back.
    Each run of numbers that has the same users becomes a claim. It cannot be a request of one claim, because CRDs and
    server-side apply refuse a container that names a claim twice.
    """
    taken: Counter[Ask] = Counter()
    runs: dict[Ask, dict[int, range]] = {}
    for index, container in enumerate(containers):
        for ask, count in container.asks.items():
            runs.setdefault(ask, {})[index] = range(taken[ask], taken[ask] + count)
        if not container.ends_first:
            taken.update(container.asks)
    return [claim for ask, by_container in runs.items() for claim in _claims(ask, by_container, same_numa_node)]


def _claims(ask: Ask, runs: Mapping[int, range], same_numa_node: bool) -> list[PlannedClaim]:
    constraints = []
    if ask.type == "share":  # two shares of one GPU would look like one device
        constraints.append({"distinctAttribute": f"{DRIVER_NAME}/parentUUID"})
    if same_numa_node:
        constraints.append({"matchAttribute": "resource.kubernetes.io/numaNode"})
    claims = []
    for start, stop in itertools.pairwise(sorted({end for run in runs.values() for end in (run.start, run.stop)})):
        users = tuple(index for index, run in runs.items() if start in run)
        if stop - start > MAX_DEVICES:
            raise NotConvertible(f"A claim holds at most {MAX_DEVICES} devices. Write several by hand.")
        if constraints and any(runs[index] != range(start, stop) for index in users):
            raise NotConvertible(
                "An init container passes on only some of the devices that must be chosen together. Give it as many "
                "as the next container."
            )
        devices: Json = {"requests": [{"name": ask.type, "exactly": ask.request(stop - start)}]}
        if constraints and stop - start > 1:
            devices["constraints"] = constraints
        elif ask.pieces and stop - start == 1:
            devices["requests"] = [{"name": ask.type, "firstAvailable": ask.alternatives()}]
            devices["constraints"] = [{"matchAttribute": f"{DRIVER_NAME}/parentUUID"}]
        claims.append(PlannedClaim(ask, devices, users))
    return claims
