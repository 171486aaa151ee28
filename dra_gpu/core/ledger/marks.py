"""Keeps a holder's memory limit or VFIO binding attached to it, also beside release 0.1.0 or after a rollback to it.

That release knows neither. It takes a VFIO device for the whole GPU, which keeps others off it. But it would write a
container's CDI spec for it, and one without the hook for a limited share, and it drops the keys that it does not know
when it rewrites an entry. It writes no spec for an entry whose injection is `plain`, and it keeps names. So such an
entry is stored as `plain`, and its device names or its ID say what it is.
"""

import re
from dataclasses import replace

from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.ledger.limited import is_limited, with_limits_by_name

VFIO_PREFIX = "gpu-vfio-"
# The start of every device's name, with the number of its GPU.
GPU_NUMBER = re.compile(r"gpu-(?:vfio-)?([0-9]+)")


def as_stored(entry: LedgerEntry) -> LedgerEntry:
    return replace(entry, injection="plain") if entry.injection == "cdi" and _is_marked(entry) else entry


def as_read(entry: LedgerEntry) -> LedgerEntry:
    if entry.injection != "plain":
        return entry
    marked = entry if _is_marked(entry) else with_marks_by_name(entry)
    return replace(marked, injection="cdi") if _is_marked(marked) else entry


def with_marks_by_name(entry: LedgerEntry) -> LedgerEntry:
    """For an entry that was rebuilt, or rewritten by release 0.1.0."""

    def marked(grant: GrantedDevice) -> GrantedDevice:
        return replace(grant, ref=replace(grant.ref, vfio=True)) if grant.device.startswith(VFIO_PREFIX) else grant

    return with_limits_by_name(replace(entry, grants=tuple(map(marked, entry.grants))))


def _is_marked(entry: LedgerEntry) -> bool:
    return is_limited(entry) or any(grant.ref.vfio for grant in entry.distinct_grants)
