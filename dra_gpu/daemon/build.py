"""Wires the daemon's classes together, for production and for tests. It starts no loop and opens no socket."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from dra_gpu.daemon.config import ConfigReloader
from dra_gpu.daemon.deviceplugin.allocator import Allocator
from dra_gpu.daemon.dra.preparer import ClaimPreparer
from dra_gpu.daemon.driver_upgrade import DriverRootCheck, DriverUpgrade
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.health import HealthReporter, close_unneeded_gpus, report_to_kubelet
from dra_gpu.daemon.instance import Instance
from dra_gpu.daemon.labels import label_node
from dra_gpu.daemon.ledger.recovery import LedgerRecovery
from dra_gpu.daemon.metrics.exporter import Exporter
from dra_gpu.daemon.readiness import Readiness
from dra_gpu.daemon.usage import UsageMeter
from dra_gpu.daemon.wiring.grants import DevicePluginApi, DraApi, LedgerUpkeep
from dra_gpu.daemon.wiring.monitoring import Monitoring
from dra_gpu.daemon.wiring.node import Checks, Repairs
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.daemon.withdrawals import WithdrawalCheck
from dra_gpu.kube.configuration import uses_service_account
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.node.config_source import ConfigSource
from dra_gpu.reconcile import Reconciler, Step

# Loops that poll files and sockets run each TICK. The others are notified of every change, and only RESYNC.
TICK, RESYNC = 1.0, 60.0
# No pod waits for health reports, labels and Events, so a burst of changes is taken in one run.
DEBOUNCE_SECONDS = 0.2


@dataclass(frozen=True)
class Daemon:
    """What `serve` runs, and what kubelet calls. No part of the daemon receives this object."""

    reconcilers: Sequence[Reconciler]
    shutdown: Sequence[Callable[[], None]]  # in order, after the reconcilers have ended
    instance: Instance
    reloader: ConfigReloader
    upgrade: DriverUpgrade
    driver_root: DriverRootCheck
    readiness: Readiness
    exporter: Exporter
    usage: UsageMeter
    node: NodeInformer
    preparer: ClaimPreparer
    allocator: Allocator

    def liveness(self) -> list[str]:
        """Only what a restart would cure."""
        steps = (step for reconciler in self.reconcilers for step in reconciler.steps)
        return [f"the {step.name} loop is stuck." for step in steps if step.is_stuck()]


def build(shared: Shared, config: ConfigSource) -> Daemon:
    upkeep = LedgerUpkeep(shared, lambda: shim.manager.resend_lists())
    dra = DraApi(shared, upkeep)
    shim: DevicePluginApi = DevicePluginApi(shared, upkeep)
    checks, repairs = Checks(shared, config), Repairs(shared, upkeep.liveness)
    vital = _VitalSteps(shared, upkeep, dra, shim, checks, repairs)
    readiness = Readiness(
        shared.state,
        shared.node,
        shared.pods,
        dra.registration,
        shared.instance,
        dra.publisher,
        ProblemReporter(shared.events),
        vital.all,
    )
    monitoring = Monitoring(shared, lambda: not readiness.problems())
    return Daemon(
        reconcilers=[
            *_granting_loops(shared, vital, upkeep, dra, shim, checks, monitoring),
            *_debounced_loops(shared, dra, shim, checks, repairs, monitoring, readiness),
        ],
        # The shim stops before the next leader starts its own: kubelet closes the newest stream when an older one ends.
        shutdown=[
            shared.jobs.stop,
            shim.manager.drain,
            monitoring.usage.stop,
            shared.instance.resign,
            dra.registration.stop,
        ],
        instance=shared.instance,
        reloader=checks.reloader,
        upgrade=checks.upgrade,
        driver_root=checks.driver_root,
        readiness=readiness,
        exporter=monitoring.exporter,
        usage=monitoring.usage,
        node=shared.node,
        preparer=dra.preparer,
        allocator=shim.allocator,
    )


class _VitalSteps:
    """The node is not ready while one of these fails."""

    def __init__(
        self, shared: Shared, upkeep: LedgerUpkeep, dra: DraApi, shim: DevicePluginApi, checks: Checks, repairs: Repairs
    ) -> None:
        def check_node() -> None:
            dra.registration.reconcile()  # first, because it may find the ledger incomplete before anything is granted
            repairs.layout_orders.reload()
            checks.node.reconcile(checks.reloader.reload())

        recovery = LedgerRecovery(
            shared.state,
            shared.ledger,
            shared.specs,
            shared.broker,
            shared.pods,
            dra.reservations,
            shim.pods,
            upkeep.takeover,
            shared.events,
            shared.notifier,
        )
        as_leader = partial(Step, when=shared.instance.is_leader)
        self.node, self.features = Step("node", check_node), Step("features", dra.publisher.probe_features)
        self.claims = [as_leader("recovery", recovery.reconcile), as_leader("claims", dra.reservations.reconcile)]
        self.slices = as_leader("slices", dra.publisher.publish)
        self.all = [self.node, self.features, *self.claims, self.slices]


def _granting_loops(
    shared: Shared,
    vital: _VitalSteps,
    upkeep: LedgerUpkeep,
    dra: DraApi,
    shim: DevicePluginApi,
    checks: Checks,
    monitoring: Monitoring,
) -> list[Reconciler]:
    """Pods wait for these. Steps that can block on different peers have separate threads."""
    is_leader = shared.instance.is_leader
    as_leader = partial(Step, when=is_leader)
    poll, watch = (partial(Reconciler, notifier=shared.notifier, interval=seconds) for seconds in (TICK, RESYNC))
    shim_step = Step("shim", shim.manager.reconcile, when=lambda: is_leader() and shim.taint_rules.are_known)
    return [
        poll([vital.node, as_leader("foreign specs", upkeep.foreign_specs.reconcile)]),
        poll([Step("runtime", checks.node.check_runtime), Step("driver root", checks.driver_root.reconcile)]),
        poll([as_leader("ledger", upkeep.entries.reconcile)]),
        poll([as_leader("legacy pods", shim.pods.reconcile)]),
        poll([Step("queue", upkeep.queue.reconcile), shim_step]),
        watch([vital.features, vital.slices, Step("taint rules", shim.taint_rules.reconcile)]),
        watch(vital.claims),
        watch([Step("limits", monitoring.limits.reconcile)]),
        watch([as_leader("retries", dra.retries.reconcile), as_leader("rescheduling", upkeep.rescheduler.reconcile)]),
        watch([as_leader("allocatable", partial(shim.allocatable.reconcile, shim.manager.resend_lists))]),
    ]


def _debounced_loops(
    shared: Shared,
    dra: DraApi,
    shim: DevicePluginApi,
    checks: Checks,
    repairs: Repairs,
    monitoring: Monitoring,
    readiness: Readiness,
) -> list[Reconciler]:
    settings, state, node, notifier, clock = shared.settings, shared.state, shared.node, shared.notifier, shared.clock
    as_leader = partial(Step, when=shared.instance.is_leader)
    health = [
        Step("kept gpus", shared.kept.reconcile),
        Step("driver upgrade", checks.upgrade.reconcile),
        Step("device health", partial(report_to_kubelet, state, dra.plugin)),
        Step("gpu handles", partial(close_unneeded_gpus, state, node, shared.hardware)),
    ]
    reports_and_repairs = [
        as_leader(
            "health events", HealthReporter(state, shared.pods, shared.events, clock, settings.evict).record_events
        ),
        as_leader("node events", readiness.record_events),
        as_leader("upgrade events", checks.blockers.record_events),
        as_leader("refusals", shim.pods.report_refusals),
        as_leader("usage", monitoring.usage.reconcile),
        as_leader("maintenance", repairs.finish_interrupted),
        as_leader("resets", repairs.resets.reconcile),
        as_leader("layouts", repairs.layouts.reconcile),
        as_leader("bindings", shared.abandoned.reconcile),
        as_leader("conditions", repairs.conditions.reconcile),
    ]
    gpu_users = [
        as_leader("watchdog", monitoring.watchdog.reconcile),
        as_leader("leftovers", monitoring.leftovers.record_events),
    ]
    withdrawals = WithdrawalCheck(state, dra.publisher, settings.pod_resources_socket, notifier, clock)
    label = partial(label_node, state, node, shared.machine, in_pod=uses_service_account(settings.kubeconfig))
    labels = [as_leader("withdrawals", withdrawals.reconcile), as_leader("labels", label)]
    return [
        Reconciler(steps, notifier, RESYNC, DEBOUNCE_SECONDS)
        for steps in (health, reports_and_repairs, gpu_users, labels)
    ]
