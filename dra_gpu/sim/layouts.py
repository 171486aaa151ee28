"""Turns an administrator's list of MIG profiles into instances."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dra_gpu.core.errors import InputError
from dra_gpu.sim import partitions
from dra_gpu.sim.models import Model, Profile
from dra_gpu.sim.state import Board, GpuState, Refusal

MOST_DEVICES = 7


@dataclass
class Wish:
    """One GPU instance, and the slices of each compute instance in it."""

    profile: Profile
    start: int | None
    computes: list[int] = field(default_factory=list)


def parse(model: Model, names: Sequence[str]) -> list[Wish]:
    """Smaller compute instances of one profile fill a GPU instance before the next one is made."""
    if len(names) > MOST_DEVICES:
        raise InputError(f"a GPU holds at most {MOST_DEVICES} MIG devices, not {len(names)}. Ask for fewer.")
    profiles = {profile.name: profile for profile in model.profiles}
    wishes: list[Wish] = []
    for name in names:
        match = re.fullmatch(r"(?:([0-9])c\.)?([^@]+)(?:@([0-9]{1,2}))?", name)
        if not match or match[2] not in profiles:
            raise InputError(f"{model.name} has no MIG profile {name[:40]!r}. Choose from {', '.join(profiles)}.")
        profile, start = profiles[match[2]], int(match[3]) if match[3] else None
        slices = int(match[1] or profile.compute_slices)
        if start is not None and start not in profile.starts:
            raise InputError(f"{profile.name} cannot start at slice {start}. Choose from {list(profile.starts)}.")
        sizes = sorted(set(partitions.compute_profiles(profile).values()))
        if slices and slices not in sizes:
            raise InputError(f"{profile.name} has no compute instance of {slices} slices. Choose from {sizes}.")
        open_wishes = (
            wish
            for wish in wishes
            if (wish.profile, wish.start) == (profile, start)
            and 0 < sum(wish.computes) <= profile.compute_slices - slices
        )
        wish = next(open_wishes, None) if slices else None
        if wish is None:
            wishes.append(wish := Wish(profile, start))
        if slices:
            wish.computes.append(slices)
    return wishes


def partitioned(board: Board, state: GpuState, names: Sequence[str]) -> GpuState:
    """Replaces the instances. Each takes the lowest start that leaves room for those after it."""
    placed = _place(board, replace(state, instances=()), parse(board.model, names))
    if placed is None:
        raise InputError(f"{' '.join(names)} do not fit on one {board.model.name}. Leave one out, or choose smaller.")
    return placed


def _place(board: Board, state: GpuState, wishes: list[Wish]) -> GpuState | None:
    if not wishes:
        return state
    wish = wishes[0]
    profile_ids = {slices: profile_id for profile_id, slices in partitions.compute_profiles(wish.profile).items()}
    for start in wish.profile.starts if wish.start is None else (wish.start,):
        try:
            tried = partitions.add_instance(board.model, state, wish.profile, start)
            for slices in sorted(wish.computes, reverse=True):
                tried = partitions.add_compute_instance(board, tried, tried.instances[-1], profile_ids[slices])
        except Refusal:
            continue
        if placed := _place(board, tried, wishes[1:]):
            return placed
    return None
