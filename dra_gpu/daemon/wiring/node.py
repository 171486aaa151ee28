"""What keeps the node and its GPUs fit for use: checks, upgrades of the NVIDIA driver, resets and MIG layouts."""

from functools import partial

from dra_gpu.daemon.config import ConfigReloader
from dra_gpu.daemon.driver_upgrade import DriverRootCheck, DriverUpgrade, UpgradeReporter
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.layouts.changer import LayoutChanger
from dra_gpu.daemon.layouts.manager import LayoutManager
from dra_gpu.daemon.layouts.orders import LayoutOrders
from dra_gpu.daemon.ledger.pod_liveness import PodLiveness
from dra_gpu.daemon.node_checks import NodeChecks
from dra_gpu.daemon.obstacles import ObstacleChecks
from dra_gpu.daemon.reset.conditions import NodeConditions
from dra_gpu.daemon.reset.controller import ResetController
from dra_gpu.daemon.reset.interrupted import finish_interrupted
from dra_gpu.daemon.reset.needs import GpuNeeds
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.node.config_source import ConfigSource
from dra_gpu.node.gpu.reset import GpuResetter
from dra_gpu.node.gpu.reset_history import ResetHistory
from dra_gpu.node.layout_source import LayoutSource


class Checks:
    def __init__(self, shared: Shared, config: ConfigSource) -> None:
        state, node, pods, machine, hardware = shared.state, shared.node, shared.pods, shared.machine, shared.hardware
        configurator, events, notifier, clock = shared.configurator, shared.events, shared.notifier, shared.clock
        self.reloader = ConfigReloader(
            config, state, node, machine, hardware, configurator, ProblemReporter(events), notifier
        )
        obstacles = ObstacleChecks(machine, shared.mps, configurator, clock)
        self.node = NodeChecks(
            shared.settings, state, node, shared.instance, shared.runtime, configurator, obstacles, notifier, clock
        )
        self.upgrade = DriverUpgrade(node, hardware, shared.settings.state_folder, clock)
        self.driver_root = DriverRootCheck(machine, hardware, notifier)
        self.blockers = UpgradeReporter(
            self.upgrade, state, node, pods, machine, events, ProblemReporter(events), notifier, clock
        )


class Repairs:
    def __init__(self, shared: Shared, liveness: PodLiveness) -> None:
        settings, state, node, pods = shared.settings, shared.state, shared.node, shared.pods
        machine, hardware, maintenance = shared.machine, shared.hardware, shared.maintenance
        events, jobs, notifier, clock = shared.events, shared.jobs, shared.notifier, shared.clock
        resetter = GpuResetter(machine, hardware, maintenance, shared.locks, clock)
        history = ResetHistory(settings.state_folder, notifier.notify)
        needs = GpuNeeds(machine, history, resetter, clock)
        state.withdrawal_sources.append(needs.withdrawals)
        self.finish_interrupted = partial(finish_interrupted, state, maintenance, resetter, events, jobs)
        self.conditions = NodeConditions(state, node, needs, history, clock)
        self.resets = ResetController(
            state, node, pods, liveness, machine, hardware, maintenance, resetter, needs, history, events, jobs, clock
        )

        layout_file = LayoutSource(settings.mig_parted_file, settings.state_folder)
        self.layout_orders = LayoutOrders(layout_file, settings.default_layout, node, pods, notifier)
        state.layout_order = self.layout_orders.current
        changer = LayoutChanger(state, hardware, maintenance, resetter, liveness, history, machine, clock)
        self.layouts = LayoutManager(state, self.layout_orders, changer, node, pods, events, jobs, notifier, clock)
