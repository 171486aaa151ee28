"""Cuts a node's devices and counter sets into slices.

Before 1.36 the scheduler visits slices in a random order and follows ours only within each. So devices that compete
for a request are kept in as few slices as the version's limits allow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from dra_gpu.core import slice_limits
from dra_gpu.core.device_order import MigOrder, ordered_runs
from dra_gpu.core.menu import Device, Menu, fits_one_slice
from dra_gpu.core.view import Features


@dataclass
class Page:
    """The contents of one slice."""

    counter_sets: list[Menu] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)


def lay_out(menus: Sequence[Menu], features: Features, mig_order: MigOrder) -> list[Page]:
    runs = ordered_runs(menus, mig_order)
    counted = [menu for menu in menus if menu.counters]
    limit = slice_limits.max_devices(features)
    if features.counters == "slice":
        return _by_gpu(counted, runs, features) or [Page()]
    step = slice_limits.COUNTER_SETS
    counter_pages = [Page(counted[start : start + step]) for start in range(0, len(counted), step)]
    return counter_pages + _append_runs([], runs, limit) or [Page()]


def _by_gpu(counted: list[Menu], runs: list[list[Device]], features: Features) -> list[Page]:
    pages: list[Page] = []
    for menu in counted:
        if not pages or not fits_one_slice([*pages[-1].counter_sets, menu], features):
            pages.append(Page())
        pages[-1].counter_sets.append(menu)
        pages[-1].devices += menu.devices
    placed = {menu.gpu.uuid for menu in counted}
    rest = [[device for device in run if device.portion.gpu_uuid not in placed] for run in runs]
    pages = _append_runs(pages, rest, slice_limits.max_devices(features))
    rank = {device.name: position for position, device in enumerate(device for run in runs for device in run)}
    for page in pages:
        page.devices.sort(key=lambda device: rank[device.name])
    return pages


def _append_runs(pages: list[Page], runs: list[list[Device]], limit: int) -> list[Page]:
    """A run is split only if no slice could hold it, and then evenly, which tends to cut between GPUs."""
    for run in filter(None, runs):
        size = math.ceil(len(run) / math.ceil(len(run) / limit))
        for start in range(0, len(run), size):
            part = run[start : start + size]
            if not pages or len(pages[-1].devices) + len(part) > limit:
                pages.append(Page())
            pages[-1].devices += part
    return pages
