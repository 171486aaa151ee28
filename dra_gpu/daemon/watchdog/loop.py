"""Decides when the GPUs' processes are sampled, and passes each sample on."""

import math

from dra_gpu.core.gpu.pod_usage import Sample
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.state import NodeState
from dra_gpu.daemon.watchdog.overuse import OveruseHandler
from dra_gpu.daemon.watchdog.sampler import PodSampler
from dra_gpu.daemon.watchdog.strays import StrayReporter
from dra_gpu.reconcile import Clock

# Between samples: usually, and while an eviction waits for more of them. `benchmarks.watchdog` has their cost.
SAMPLE_SECONDS, COUNTING_SECONDS = 10.0, 5.0
HIDDEN = (
    "dra-gpu cannot see the pods' GPU processes, so it does not know whether they keep to their shares. "
    "Set the Helm value hostPID to true."
)


class Watchdog:
    def __init__(
        self,
        state: NodeState,
        sampler: PodSampler,
        overuse: OveruseHandler,
        strays: StrayReporter,
        problems: ProblemReporter,
        clock: Clock,
    ) -> None:
        self._state, self._sampler, self._overuse, self._strays = state, sampler, overuse, strays
        self._problems, self._clock = problems, clock
        self._due = self._seen_at = -math.inf

    def reconcile(self) -> float | None:
        """While no share is held it takes no sample, and only looks at those that scrapes have taken."""
        if (snapshot := self._state.complete_snapshot()) is None:
            return None
        view, now = snapshot.view, self._clock.monotonic()
        self._overuse.check_right(view, now)
        shared = any(ref.share for entry in view.entries if entry.state != "reserved" for ref in entry.refs)
        if now >= self._due:
            if shared:
                self._sampler.sample()
            at, sample = self._sampler.latest
            if at > self._seen_at:
                self._overuse.handle(view, sample if shared else Sample(), now)
                self._strays.report(view, sample, at)
                unwatched = sample.hidden and any(usage.limits for usage in sample.pods)
                self._problems.update({HIDDEN: "ConfigWarning"} if unwatched else {})
                self._seen_at, now = at, self._clock.monotonic()
                self._due = now + (COUNTING_SECONDS if self._overuse.is_counting else SAMPLE_SECONDS)
        return max(0, self._due - now) if shared else None
