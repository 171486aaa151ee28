"""The two APIs that grant GPUs, and what they share: the queue, and the upkeep of ledger entries."""

from collections.abc import Callable

from dra_gpu.daemon.deviceplugin.allocatable import AllocatableUpdater
from dra_gpu.daemon.deviceplugin.allocator import Allocator
from dra_gpu.daemon.deviceplugin.drain import ShimDrain
from dra_gpu.daemon.deviceplugin.manager import DevicePluginManager
from dra_gpu.daemon.deviceplugin.pods import LegacyPods
from dra_gpu.daemon.deviceplugin.taint_rules import TaintRules
from dra_gpu.daemon.dra.allocations import AllocationReader
from dra_gpu.daemon.dra.preparer import ClaimPreparer
from dra_gpu.daemon.dra.publisher import SlicePublisher
from dra_gpu.daemon.dra.registration import DraRegistration
from dra_gpu.daemon.dra.reservations import ClaimReservations
from dra_gpu.daemon.dra.retries import PrepareRetries
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.ledger.admitted_pods import AdmittedPods
from dra_gpu.daemon.ledger.foreign_specs import ForeignSpecs
from dra_gpu.daemon.ledger.pod_liveness import PodLiveness
from dra_gpu.daemon.ledger.queue import PodQueue
from dra_gpu.daemon.ledger.reconciler import LedgerReconciler
from dra_gpu.daemon.ledger.rescheduler import Rescheduler
from dra_gpu.daemon.ledger.takeover import Takeover
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.kube.objects import NominatedPods
from dra_gpu.kubelet.dra import DraPlugin
from dra_gpu.node.cdi.root import Root


class LedgerUpkeep:
    def __init__(self, shared: Shared, resend_lists: Callable[[], bool]) -> None:
        settings, state, ledger = shared.settings, shared.state, shared.ledger
        specs, broker = shared.specs, shared.broker
        pods, checkpoint, events, clock = shared.pods, shared.checkpoint, shared.events, shared.clock
        host, on_host = Root(shared.machine.host_root), str(settings.plugins_folder.with_name("pods"))
        pods_folder = host.here(host.resolve(on_host) or on_host)
        admitted = AdmittedPods(checkpoint, settings.pod_resources_socket, pods_folder, resend_lists, ledger, clock)
        self.liveness = liveness = PodLiveness(pods, admitted, shared.runtime, shared.hardware, pods_folder, clock)
        self.allocations = allocations = AllocationReader(shared.client, state, settings.node_name, clock)
        nominated = NominatedPods(shared.client, settings.node_name, shared.notifier.notify)
        self.queue = PodQueue(state, broker, pods, nominated, shared.notifier, clock)
        self.rescheduler = Rescheduler(
            state, pods, shared.runtime, events, shared.metrics, clock, settings.delete_waiting_pods
        )
        self.entries = LedgerReconciler(
            state,
            ledger,
            specs,
            broker,
            self.queue,
            shared.configurator,
            allocations,
            pods,
            liveness,
            events,
            shared.jobs,
            clock,
            settings.retry_pods,
        )
        self.takeover = Takeover(
            ledger,
            specs,
            broker,
            shared.nvidia,
            checkpoint,
            allocations,
            liveness,
            shared.hardware,
            shared.machine,
            events,
            clock,
        )
        self.foreign_specs = ForeignSpecs(state, specs, shared.configurator, checkpoint)


class DraApi:
    def __init__(self, shared: Shared, upkeep: LedgerUpkeep) -> None:
        settings, state, ledger = shared.settings, shared.state, shared.ledger
        specs, broker = shared.specs, shared.broker
        node, pods, metrics, notifier, clock = shared.node, shared.pods, shared.metrics, shared.notifier, shared.clock
        queue, allocations, liveness = upkeep.queue, upkeep.allocations, upkeep.liveness
        self.reservations = reservations = ClaimReservations(
            state, ledger, specs, broker, queue, allocations, pods, liveness, shared.events, clock
        )
        self.retries = PrepareRetries(
            ledger, queue, reservations, pods, liveness, lambda: self.plugin.registered, clock, settings.retry_pods
        )
        self.preparer = ClaimPreparer(
            state,
            ledger,
            specs,
            broker,
            queue,
            allocations,
            reservations,
            self.retries,
            pods,
            liveness,
            metrics,
            notifier,
            clock,
        )
        self.plugin: DraPlugin = DraPlugin(self.preparer, settings.node_name, notifier.notify)
        self.registration = DraRegistration(
            self.plugin, shared.instance, state, node, ledger, upkeep.takeover, notifier, clock
        )
        self.publisher = SlicePublisher(state, shared.client, node, pods, metrics, notifier, settings.evict)


class DevicePluginApi:
    def __init__(self, shared: Shared, upkeep: LedgerUpkeep) -> None:
        settings, state, ledger = shared.settings, shared.state, shared.ledger
        broker, checkpoint = shared.broker, shared.checkpoint
        node, pods, metrics, notifier, clock = shared.node, shared.pods, shared.metrics, shared.notifier, shared.clock
        pod_resources = settings.pod_resources_socket
        self.allocator = Allocator(
            state, broker, shared.configurator, pods, metrics, clock, lambda: upkeep.rescheduler.may_delete
        )
        self.allocatable = AllocatableUpdater(state, node, ledger, checkpoint, pod_resources, notifier, clock)
        drain = ShimDrain(self.allocatable, node, pods, ledger, clock)
        self.manager = DevicePluginManager(
            state,
            ledger,
            node,
            pods,
            shared.instance,
            self.allocator,
            self.allocatable,
            drain,
            settings.device_plugin_folder,
            upkeep.entries.specs_are_in_place,
            notifier,
            clock,
        )
        self.taint_rules = TaintRules(
            state, shared.client, settings.node_name, ProblemReporter(shared.events), notifier, clock
        )
        self.pods = LegacyPods(
            state, ledger, broker, pods, upkeep.liveness, checkpoint, pod_resources, shared.events, metrics, clock
        )
