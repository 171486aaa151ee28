"""Adds up the GPU-seconds that each namespace has held and used on one node.

No counter ever falls. One that starts again from zero has another `since`, and so is another series. Whoever reads
them can therefore take the largest value from any number of dra-gpu pods and Prometheus replicas.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dra_gpu.core.usage.activity import Activity
from dra_gpu.core.usage.holdings import Holding

UNKNOWN_NAMESPACE = "(unknown)"
# A legacy pod is identified a moment after its grant. Until then its time is kept for it.
NAMING_SECONDS = 60.0
# A sample stands for the time since the previous one, if that is no longer ago than Prometheus looks back.
SAMPLE_SECONDS = 300.0
# A namespace that holds nothing any more is dropped after both, so that an outage of Prometheus loses none of it.
KEEP_SECONDS, KEEP_SCRAPES = 6 * 3600.0, 10
MOST_PAST_NAMESPACES = 256


@dataclass
class NamespaceTotals:
    since: float  # the Unix time at which these were zero
    last_held: float
    held: float = 0.0
    measured: float = 0.0  # the part of `held` whose use is known
    busy: float = 0.0
    scrapes: int = 0  # since `last_held`


@dataclass
class Holder:
    namespace: str
    fraction: float
    began: float
    unnamed: float = 0.0  # GPU-seconds that wait for the namespace to be known
    unsampled: float = 0.0  # GPU-seconds since the last sample
    sampled_at: float | None = None
    load: float | None = None  # how much of its fraction it used then
    idle: bool | None = None
    idle_since: float = 0.0
    idle_for_longer: bool = True  # perhaps: no sample saw it stop working


@dataclass
class UsageCounters:
    """Times other than `since` are on the monotonic clock, which all processes of one boot share."""

    boot_id: str
    since: float
    until: float  # all before this has been counted
    gap_seconds: float = 0.0  # in which no dra-gpu was counting
    sample_until: float = 0.0  # `top` has asked for samples until then
    namespaces: dict[str, NamespaceTotals] = field(default_factory=dict)
    holders: dict[str, Holder] = field(default_factory=dict)  # by the holding's key

    def skip_gap(self, holdings: Sequence[Holding], now: float) -> None:
        """Call this before `advance` if nobody was counting. When a pod ended meanwhile is not known."""
        running = {holding.key for holding in holdings if holding.pods}
        self.holders = {key: holder for key, holder in self.holders.items() if key in running}
        self.gap_seconds += max(0, now - self.until)

    def advance(self, holdings: Sequence[Holding], now: float, unix_time: float) -> None:
        """Charges the time since the last call to those who held something then. `holdings` hold from now on."""
        current, seconds = {holding.key: holding for holding in holdings}, max(0, now - self.until)
        for key, holder in list(self.holders.items()):
            holder.unnamed += seconds * holder.fraction
            holder.unsampled += seconds * holder.fraction
            if (holding := current.get(key)) is not None:
                holder.namespace, holder.fraction = holding.namespace or holder.namespace, holding.fraction
            if not holder.namespace and (holding is None or now - holder.began > NAMING_SECONDS):
                holder.namespace = UNKNOWN_NAMESPACE
            if holder.namespace:
                self._totals(holder.namespace, now, unix_time).held += holder.unnamed
                holder.unnamed = 0.0
            if holding is None:
                if holder.sampled_at is not None:
                    self._measure(holder, now)
                del self.holders[key]
        for key in current.keys() - self.holders.keys():
            self.holders[key] = Holder(current[key].namespace, current[key].fraction, now)
            if current[key].namespace:
                self._totals(current[key].namespace, now, unix_time)
        self.until = now
        self._forget(now)

    def sample(self, activities: Mapping[str, Activity]) -> None:
        """Takes what the holders were doing at the last `advance`."""
        now = self.until
        for key, holder in self.holders.items():
            activity, is_recent = activities[key], _is_recent(holder, now)
            known = activity.percent is not None and holder.fraction > 0
            # A share may run for longer than its part while the others rest, but is not charged more than it holds.
            holder.load = min(1, (activity.percent or 0) / 100 / holder.fraction) if known else None
            self._measure(holder, now)
            if activity.idle and not (holder.idle and is_recent):
                holder.idle_since, holder.idle_for_longer = now, not (holder.idle is False and is_recent)
            holder.idle, holder.sampled_at, holder.unsampled = activity.idle, now, 0.0

    def note_scrape(self) -> None:
        for totals in self.namespaces.values():
            totals.scrapes += 1

    def _measure(self, holder: Holder, now: float) -> None:
        if holder.load is not None and _is_recent(holder, now) and (totals := self.namespaces.get(holder.namespace)):
            totals.measured += holder.unsampled
            totals.busy += holder.unsampled * holder.load

    def _totals(self, namespace: str, now: float, unix_time: float) -> NamespaceTotals:
        totals = self.namespaces.setdefault(namespace, NamespaceTotals(unix_time, now))
        totals.last_held, totals.scrapes = now, 0
        return totals

    def _forget(self, now: float) -> None:
        past = sorted(((each.last_held, name) for name, each in self.namespaces.items() if each.last_held < now))
        for position, (last_held, name) in enumerate(reversed(past)):
            is_stored = now - last_held > KEEP_SECONDS and self.namespaces[name].scrapes >= KEEP_SCRAPES
            if is_stored or position >= MOST_PAST_NAMESPACES:
                del self.namespaces[name]


def _is_recent(holder: Holder, now: float) -> bool:
    return now - (holder.began if holder.sampled_at is None else holder.sampled_at) <= SAMPLE_SECONDS
