"""Adds up the nodes' usage counters over a period, from the lowest and highest values that Prometheus has of each.

`increase()` would extrapolate, miss what a counter had reached by its first scrape, and count each replica.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dra_gpu.core.usage.durations import format_duration
from dra_gpu.core.usage.metric_names import BUSY, CLOCK, GAPS, HELD, MEASURED
from dra_gpu.explain.findings import some

METRICS = (CLOCK, GAPS, HELD, MEASURED, BUSY)

# Scrapes of different nodes are up to an interval apart, and Prometheus allows intervals of up to five minutes.
SCRAPE_SECONDS = 300.0
# Below this part of the period, a gap is not worth a remark.
NEGLIGIBLE = 0.005


class Series(NamedTuple):
    node: str
    since: float  # the Unix time at which it was zero
    namespace: str


class Extremes(NamedTuple):
    lowest: float
    highest: float


@dataclass(frozen=True)
class NamespaceUsage:
    """In GPU-seconds."""

    namespace: str
    held: float
    measured: float
    busy: float | None  # within `measured`; None if nothing was


@dataclass(frozen=True)
class UsageTotals:
    start: float  # of what the figures cover, in Unix time
    end: float
    namespaces: tuple[NamespaceUsage, ...]
    gaps: tuple[str, ...]  # for the user: what the figures lack


def totals(
    found: Mapping[str, Mapping[Series, Extremes]], scraped_nodes: Collection[str], seconds: int, now: float
) -> UsageTotals:
    """`found` is by metric, for the `seconds` before `now`, and has at least one series of CLOCK."""
    start = min(each.lowest for each in found[CLOCK].values())
    end = max(each.highest for each in found[CLOCK].values())

    def added_up(metric: str, by: str) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for series, (lowest, highest) in found[metric].items():
            sums[getattr(series, by)] += highest if series.since >= start else highest - lowest
        return sums

    held, measured, busy = (added_up(metric, "namespace") for metric in (HELD, MEASURED, BUSY))
    rows = []
    for name in sorted(filter(held.get, held), key=lambda name: (-held[name], name)):
        # A sample just after the start also stands for a moment before it.
        known = min(measured[name], held[name])
        rows.append(NamespaceUsage(name, held[name], known, busy[name] * known / measured[name] if known else None))

    gaps = []
    if max(start - (now - seconds), now - end) > min(SCRAPE_SECONDS, seconds / 10):
        covered, asked = format_duration(end - start), format_duration(seconds)
        gaps.append(f"Prometheus has counters for only {covered} of the last {asked}. The rest is unknown, not zero.")
    gaps += _node_gaps(found[CLOCK], scraped_nodes, start, end)
    if down := {node: gap for node, gap in added_up(GAPS, "node").items() if gap > NEGLIGIBLE * (end - start)}:
        gaps.append(
            f"dra-gpu was down for up to {format_duration(max(down.values()))} on {some(sorted(down))}. "
            "That time counts only for pods that ran right through it."
        )
    return UsageTotals(start, end, tuple(rows), tuple(gaps))


def _node_gaps(clocks: Mapping[Series, Extremes], scraped: Collection[str], start: float, end: float) -> Iterator[str]:
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    late, slack = set(), max(SCRAPE_SECONDS, NEGLIGIBLE * (end - start))
    for series, (first, last) in clocks.items():
        spans[series.node].append((series.since if series.since >= start else first, last))
        if series.since < start and first > start + slack:
            late.add(series.node)
    early = set()
    for node, found in spans.items():
        reached = min(found)[0]
        for began, ended in [*sorted(found), (end, end)]:
            if began > reached + slack:
                early.add(node)
            reached = max(reached, ended)
    if late:
        yield f"The start of the period is missing for {some(sorted(late))}, which Prometheus did not scrape then."
    if early:
        yield f"Part of the period is missing for {some(sorted(early))}: removed, switched off or not scraped then."
    if without := set(scraped) - spans.keys():
        yield f"There are no counters for {some(sorted(without))}, where dra-gpu is too old to have any."
