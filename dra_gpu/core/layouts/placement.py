"""Where on a GPU a layout's MIG devices go, or why they do not fit."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import GpuInstance, MigProfile, Placement
from dra_gpu.core.layouts.mig_parted import PROFILE, Counts
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.core.resourceslice.counters import limits_of

# Of a compute instance that is smaller than its GPU instance. NVML lists them only once that exists.
SMALLER_COMPUTE_SLICES = (1, 2, 3, 4)


@dataclass(frozen=True, order=True)
class Instance:
    """A GPU instance, with the slices of each of its compute instances, widest first."""

    placement: Placement
    profile_id: int
    computes: tuple[int, ...]

    @classmethod
    def of(cls, live: GpuInstance) -> "Instance":
        computes = sorted((compute.compute_slices for compute in live.compute_instances), reverse=True)
        return cls(live.placement, live.profile_id, tuple(computes))

    @property
    def partition(self) -> Partition:
        return Partition(self.profile_id, self.placement)


_Unplaced = tuple[MigProfile, tuple[int, ...]]


def devices_in(counts: Counts, profiles: Sequence[MigProfile]) -> list[tuple[MigProfile, int]]:
    """The profile and the compute slices of each MIG device. Raises InputError for a name that the GPU lacks."""
    by_name, devices = {profile.name: profile for profile in profiles}, []
    for name, count in counts:
        match = PROFILE.fullmatch(name)
        if not (profile := by_name.get(match[2] if match else name)):
            raise InputError(f"there is no profile {name}. The profiles are {', '.join(by_name)}.")
        whole = profile.compute_slices
        slices = int(match[1]) if match and match[1] else whole
        if slices != whole and not (slices in SMALLER_COMPUTE_SLICES and 2 * slices <= whole + 1):
            raise InputError(f"{profile.name} has no compute instance of {slices} slices. Choose another size.")
        devices += [(profile, slices)] * count
    return devices


@functools.lru_cache(maxsize=64)  # each step on one GPU has the layout checked for all
def place(
    counts: Counts, profiles: tuple[MigProfile, ...], keep: frozenset[Partition] = frozenset()
) -> tuple[Instance, ...]:
    """Of the ways that fit, the first that has the most of `keep`. Raises InputError if there is none."""
    if not (wanted := _in_instances(devices_in(counts, profiles))):
        return ()
    ids = [profile.id for profile, _ in wanted]
    ways = _ways(list(Counter(wanted).items()), ()) if all(each.allows(ids) for each in limits_of(profiles)) else ()
    best = max(ways, key=lambda way: sum(instance.partition in keep for instance in way), default=None)
    if best is None:
        listed = ", ".join(f"{count} x {name}" for name, count in counts)
        raise InputError(f"{listed} do not fit. Ask for fewer or smaller ones.")
    return tuple(sorted(best))


def _in_instances(devices: list[tuple[MigProfile, int]]) -> list[_Unplaced]:
    """Smaller compute instances fill a GPU instance before the next one is made. The largest come first."""
    instances: list[tuple[MigProfile, list[int]]] = []
    for profile, slices in sorted(devices, key=lambda each: (-each[0].memory_bytes, each[0].id, -each[1])):
        with_room = (c for p, c in instances if p == profile and sum(c) + slices <= profile.compute_slices)
        if (computes := next(with_room, None)) is None:
            instances.append((profile, computes := []))
        computes.append(slices)
    return [(profile, tuple(computes)) for profile, computes in instances]


def _ways(wanted: list[tuple[_Unplaced, int]], placed: tuple[Instance, ...]) -> Iterator[tuple[Instance, ...]]:
    if not wanted:
        yield placed
        return
    (profile, computes), count = wanted[0]
    free = [each for each in profile.placements if not any(each.overlaps(other.placement) for other in placed)]
    for chosen in itertools.combinations(free, count):
        if not any(one.overlaps(other) for one, other in itertools.combinations(chosen, 2)):
            yield from _ways(wanted[1:], (*placed, *(Instance(each, profile.id, computes) for each in chosen)))
