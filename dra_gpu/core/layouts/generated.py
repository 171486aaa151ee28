"""The layouts that NVIDIA's MIG manager generates from the hardware, under the same names."""

import re
from collections.abc import Sequence

from dra_gpu.core.gpu.inventory import MigProfile
from dra_gpu.core.layouts.mig_parted import Counts, Entry, Layouts

ALL_DISABLED = "all-disabled"
# By a GPU's compute slices: how many instances of each width.
BALANCED = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}
_NEEDS_PROFILES = re.compile(r"all-(balanced|[1-9]g\.[0-9]+gb[-.a-z]*)")


def generated_layouts(profiles: Sequence[MigProfile]) -> Layouts:
    """For one GPU. A label's value cannot hold a plus, so a dot stands for it."""
    counts: dict[str, Counts] = {"all-enabled": ()}
    if balanced := _balanced(profiles):
        counts["all-balanced"] = balanced
    counts |= {f"all-{each.name.replace('+', '.')}": ((each.name, each.max_instances),) for each in profiles}
    return {ALL_DISABLED: (Entry(False),)} | {name: (Entry(True, each),) for name, each in counts.items()}


def could_be_generated(name: str) -> bool:
    """For a GPU that lists its profiles only in MIG mode."""
    return _NEEDS_PROFILES.fullmatch(name) is not None


def _balanced(profiles: Sequence[MigProfile]) -> Counts:
    plain = sorted((each for each in profiles if each.name.endswith("gb")), key=lambda each: -each.memory_bytes)
    smallest = {profile.compute_slices: profile.name for profile in plain}
    widths = BALANCED.get(max(smallest, default=0), {})
    return (
        tuple((smallest[width], count) for width, count in widths.items()) if widths.keys() <= smallest.keys() else ()
    )
