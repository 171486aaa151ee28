"""What measures and limits the use of GPUs."""

from collections.abc import Callable

from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.leftovers import LeftoverReporter
from dra_gpu.daemon.limits import MemoryLimits
from dra_gpu.daemon.metrics.exporter import Exporter
from dra_gpu.daemon.usage import UsageMeter
from dra_gpu.daemon.watchdog.loop import Watchdog
from dra_gpu.daemon.watchdog.overuse import OveruseHandler
from dra_gpu.daemon.watchdog.sampler import PodSampler
from dra_gpu.daemon.watchdog.strays import StrayReporter
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.node.limits.limiter import Limiter


class Monitoring:
    def __init__(self, shared: Shared, is_ready: Callable[[], bool]) -> None:
        state, node, pods, machine, hardware = shared.state, shared.node, shared.pods, shared.machine, shared.hardware
        events, metrics, jobs, clock = shared.events, shared.metrics, shared.jobs, shared.clock
        folder, is_leader = shared.settings.state_folder, shared.instance.is_leader
        limiter, probed = (
            Limiter(machine, hardware, shared.locks, folder / "limits/containers"),
            folder / "limits/probed.json",
        )
        self.limits = MemoryLimits(
            state,
            shared.ledger,
            node,
            pods,
            machine,
            shared.limit_hook,
            limiter,
            probed,
            events,
            jobs,
            shared.notifier,
            clock,
            is_leader,
        )
        self.leftovers = LeftoverReporter(state, node, pods, machine, hardware, folder / "mps", events, clock)
        sampler = PodSampler(state, hardware, pods, machine.host_root / "proc", clock)
        overuse, strays = OveruseHandler(pods, events, metrics), StrayReporter(pods, events)
        self.watchdog = Watchdog(state, sampler, overuse, strays, ProblemReporter(events), clock)
        usage_file = folder / "usage/counters.json"
        self.usage = UsageMeter(
            state, pods, lambda: self.exporter.measure(), is_leader, machine.boot_id, usage_file, jobs, clock
        )
        self.exporter: Exporter = Exporter(
            shared.settings, metrics, state, hardware, pods, shared.checkpoint, is_ready, sampler, self.usage
        )
