"""What every subject needs: the watches, the node's state, the ledger and its broker."""

from functools import partial

from dra_gpu.daemon.cordons import cordons
from dra_gpu.daemon.dra.metadata import claim_metadata
from dra_gpu.daemon.instance import Instance
from dra_gpu.daemon.kept import KeptGpus
from dra_gpu.daemon.metrics.counters import Metrics
from dra_gpu.daemon.settings import Settings
from dra_gpu.daemon.state import NodeState
from dra_gpu.daemon.vfio import AbandonedBindings
from dra_gpu.kube.client import Client
from dra_gpu.kube.events import EventRecorder
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.kubelet.checkpoint import CheckpointReader
from dra_gpu.kubelet.runtime import Runtime
from dra_gpu.node.cdi.injector import Injector
from dra_gpu.node.cdi.spec_store import CdiSpecStore
from dra_gpu.node.gpu.configurator import DeviceConfigurator
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.gpu.names import Names
from dra_gpu.node.ledger.broker import Broker
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.maintenance import Maintenance
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.node.limits.hook import LimitHook
from dra_gpu.node.machine import Machine
from dra_gpu.node.migration import NvidiaCheckpoint
from dra_gpu.node.mps.control import MpsControl
from dra_gpu.node.vfio.bus import BusReader
from dra_gpu.node.vfio.passthrough import Passthrough
from dra_gpu.reconcile import Clock, Notifier, WorkQueue


class Shared:
    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        hardware: Hardware,
        runtime: Runtime,
        client: Client,
        events: EventRecorder,
        jobs: WorkQueue,
        notifier: Notifier,
        clock: Clock,
    ) -> None:
        self.settings, self.machine, self.hardware, self.runtime = settings, machine, hardware, runtime
        self.client, self.events, self.jobs, self.notifier, self.clock = client, events, jobs, notifier, clock
        name, folder = settings.node_name, settings.state_folder
        self.node = node = NodeInformer(client, name, notifier.notify)
        self.pods = pods = PodInformer(client, name, notifier.notify)
        self.checkpoint = CheckpointReader(settings.device_plugin_folder)
        self.nvidia = nvidia = NvidiaCheckpoint(folder, name, machine)
        self.locks = locks = Locks(folder / "locks")
        self.instance, self.metrics = Instance(settings, locks, clock), Metrics(clock)

        self.specs = specs = CdiSpecStore(settings.cdi_root)
        self.ledger = ledger = Ledger(folder / "ledger", specs, partial(events.report, "LedgerDamaged"))
        names = Names(folder, locks, lambda: (*nvidia.named_gpus(), *ledger.read()))
        self.state = state = NodeState(machine, hardware, ledger, names, specs, clock)

        hardware.follow_bus(bus := BusReader(machine, folder, settings.cdi_root))
        passthrough, injector = Passthrough(machine, hardware, bus.bindings, locks), Injector(machine, hooks="none")
        self.mps, self.limit_hook = MpsControl(folder / "mps"), LimitHook(folder / "limits/requests")
        self.configurator = DeviceConfigurator(
            machine, hardware, self.mps, injector, lambda: pods.by_uid or {}, self.limit_hook, passthrough
        )

        self.kept = KeptGpus(node, notifier, clock)
        self.abandoned = AbandonedBindings(hardware, ledger, locks, passthrough, jobs)
        self.maintenance = Maintenance(folder / "maintenance", ledger, locks, machine.boot_id, notifier.notify)
        state.withdrawal_sources += [
            partial(cordons, node),
            self.kept.withdrawals,
            self.abandoned.withdrawals,
            self.maintenance.withdrawals,
        ]
        self.broker = Broker(
            ledger,
            locks,
            specs,
            self.configurator,
            lambda: state.runtime.knows_gids,
            notifier.notify_soon,
            self.maintenance.why_taken,
            partial(claim_metadata, state, pods, name),
        )
