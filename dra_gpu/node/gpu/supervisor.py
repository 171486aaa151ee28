"""Runs the child processes: sends each request to the right one, and applies what they report.

The monitor watches the sound GPUs. A GPU that must stay closed is reached through a child that lives for one request.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import structlog

from dra_gpu.core.gpu.inventory import GpuInstance
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.node.gpu import host
from dra_gpu.node.gpu.attachment import Holders, Unneeded
from dra_gpu.node.gpu.bus_watch import BusWatch
from dra_gpu.node.gpu.child import CHECK_THE_DRIVER, Child, Notification, RequestError
from dra_gpu.node.gpu.children import Children
from dra_gpu.node.gpu.discovery import Discovery, closed_discovery
from dra_gpu.node.gpu.monitor import Monitor
from dra_gpu.node.gpu.probes import Probes
from dra_gpu.node.gpu.rediscovery import Rediscovery
from dra_gpu.node.gpu.renewals import Renewals
from dra_gpu.node.gpu.state_store import GpuStateStore
from dra_gpu.node.gpu.watch_plan import WatchPlanner
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Failure, Limits, Report, SlowCall, Target, XidEvent
from dra_gpu.node.vfio.bus import BusReader

SETTLED_POLLS = 2  # between rounds while a monitor watches, since it reports trouble at once

STOPPING = Failure("driver", "This instance of dra-gpu is shutting down. Its successor will take the retry.")

log = structlog.get_logger()


class Supervisor:
    def __init__(self, machine: Machine, limits: Limits, store: GpuStateStore, bus: BusReader) -> None:
        self.holders = Holders()  # call `wake` after a change to either
        self.unneeded = Unneeded()
        self.closed_because: str | None = None  # while set, no child is started
        self._machine = machine
        self._limits = limits
        self._store = store
        self._lock = threading.Condition()  # taken before the store's lock, and notified after each round
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hardware", daemon=True)
        self._stopped = False
        self._fingerprint = host.Fingerprint(machine)
        self._children = Children(machine.nvml_command, limits, self._on_notification)
        self._monitor = Monitor(self._children, limits, self._after_read)
        self._probes = Probes(self._children, limits, self._after_read)
        self._discovery = Rediscovery(machine, limits, store, self._children, self._apply_discovery, self.wake)
        self._renewals = Renewals()
        self._planner = WatchPlanner(limits)
        self._resetting: str | None = None  # a GPU's UUID
        self.bus = BusWatch(bus, store, self.wake)

    def start(self) -> None:
        self.bus.read_if_possible()
        with self._lock:
            if not self.closed_because:
                self._discovery.start(self._fingerprint.take(), watching=False)
        self._thread.start()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._lock.notify_all()
        self._wake.set()
        for child in self._children:
            child.kill(STOPPING)
        for child in self._children:
            child.wait(self._limits.poll)
        if self._thread.is_alive():
            self._thread.join(self._limits.query)

    def wake(self) -> None:
        self._wake.set()

    @property
    def stopped(self) -> bool:
        return self._stopped

    def set_resetting(self, uuid: str | None) -> None:
        """That GPU is neither watched nor probed. Returns once no child has it open, or one has had its time."""
        with self._lock:
            self._resetting = uuid
            self._wake.set()
        if uuid:
            self.wait_until_closed(uuid)

    def wait_until_closed(self, uuid: str) -> None:
        deadline = time.monotonic() + self._limits.query
        with self._lock:
            while self._may_have_open(uuid) and time.monotonic() < deadline:
                self._lock.wait(self._limits.poll / 20)

    @property
    def _shut(self) -> frozenset[str]:
        """The GPUs that no child may have open."""
        return self.bus.rebinding | {self._resetting} if self._resetting else self.bus.rebinding

    def _may_have_open(self, uuid: str) -> bool:
        alive = (child for child in self._children if not child.gone)
        return any(
            self._children.opens_all or child is self._discovery.child or uuid in child.opened for child in alive
        )

    def _may_ask(self) -> bool:
        """A request that has waited for a reset long enough goes ahead, so that the neighbours' pods still start."""
        return self._stopped or not (self._children.has_outdated() or (self._shut and self._children.opens_all))

    def request(self, operation: str, target: Target, *arguments: object) -> Any:
        """Raises RequestError or HostError. Every operation is idempotent, so a new session may repeat it."""
        while True:
            with self._lock:
                self._lock.wait_for(self._may_ask, self._limits.query)
                child, answer = self._ask(operation, target, arguments)
                switch = Counter([(child, target.name)] if operation == "set_mig_mode" else [])
                self._children.switches += switch
                if switch and self._children.opens_all:
                    self._probes.interrupt()
                    self._monitor.end_outgoing(time.monotonic(), at_once=True)
            try:
                result = child.result(answer)
                if operation == "destroy_partition" and isinstance(partition := arguments[0], Partition):
                    child.subscribed -= {(target.name, partition.placement)}
                return result
            except RequestError as error:
                if error.failure.node_wide:
                    self._request_discovery()
                if not self._renewals.blames_session(child, target.name, error.failure):
                    raise
            finally:
                with self._lock:
                    self._children.switches -= switch
                if switch or child.outdated or child is not self._monitor.child:
                    self._wake.set()

    def ask_readings(self, instances: Mapping[str, Sequence[GpuInstance]]) -> dict[str, Future[Any]]:
        """Of each GPU that the monitor watches, with the memory of these GPU instances."""
        answers = {}
        with self._lock, self._store.reading() as known:
            if child := self._monitor.child:
                for uuid in (self._monitor.watches.keys() & known.gpus.keys()) - self.unneeded.gpus:
                    wanted = instances.get(uuid, ())
                    child.subscribed |= {(uuid, instance.placement) for instance in wanted}
                    answers[uuid] = child.ask("readings", known.target(uuid), [instance.id for instance in wanted])
        return answers

    def ask_processes(self) -> dict[str, Future[Any]]:
        """Of each GPU that the monitor watches."""
        with self._lock, self._store.reading() as known:
            child, uuids = self._monitor.child, (self._monitor.watches.keys() & known.gpus.keys()) - self.unneeded.gpus
            return {uuid: child.ask("processes", known.target(uuid)) for uuid in uuids} if child else {}

    def _ask(self, operation: str, target: Target, arguments: Sequence[object]) -> tuple[Child, Future[Any]]:
        if self._stopped:
            raise RequestError(STOPPING)
        if reason := self.closed_because:
            raise RequestError(Failure("driver", reason))
        monitor = self._monitor.child_for(target.name)
        child = monitor if monitor and self._children.only in (None, monitor) else self._children.borrow()
        if child.start_error:
            raise child.start_error
        answer = child.ask(operation, target, *arguments)
        if child is not self._monitor.child:
            child.close()
        return child, answer

    def _run(self) -> None:
        fingerprint = None
        while not self._stopped:
            self._wake.clear()
            seconds = self._limits.poll
            try:
                self._store.sync()
                last, fingerprint = fingerprint, self._fingerprint.take()
                if self.bus.is_needed or last not in (None, fingerprint):  # another instance may have taken a GPU
                    self.bus.read_if_possible()
                with self._lock:
                    if not self._stopped:
                        seconds = self._reconcile(fingerprint, time.monotonic())
                    self._lock.notify_all()
            except Exception:
                log.exception("cannot supervise the NVML processes; trying again")
            self._wake.wait(seconds)

    def _reconcile(self, fingerprint: tuple[object, ...], now: float) -> float:
        """Returns the seconds until the next round."""
        monitor, discovery = self._monitor, self._discovery
        monitor.replace_if_silent(now)
        self._children.check()
        if monitor.child and monitor.child.ended:
            discovery.needed = True
        if reason := self.closed_because:
            self._close(reason, now)
        elif not self._shut:
            with self._store.reading() as known:
                discovery.needed |= bool(known.returning) and discovery.child is None
            discovery.reconcile(fingerprint, now, watching=monitor.child is not None)
        with self._store.reading() as known:
            plan = self._planner.plan(
                known, self.holders, self.unneeded, now, shut=self._shut, switching=self._children.switching
            )
        may_start = not discovery.needed
        monitor.read_before_closing(plan.closing)
        monitor.reconcile(plan.watched, self.holders.staying, now, may_start=may_start)
        next_probe = self._probes.reconcile(plan.probed, monitor.child, now, may_start=may_start)
        pause = self._limits.poll * (SETTLED_POLLS if monitor.child and may_start else 1)
        silent_in = monitor.child.silent_at - now if monitor.child else 0
        return min(pause, next_probe, silent_in if silent_in > 0 else math.inf)

    def _close(self, reason: str, now: float) -> None:
        """With a problem, nothing is watched or probed, and every child ends once its requests are answered."""
        self._discovery.interrupt()
        found = closed_discovery(self._machine, reason, now)
        with self._store.changing() as known:
            if known.discovery is None or replace(known.discovery, at=now) != found:
                self._monitor.read_before_closing({uuid: known.target(uuid) for uuid in known.gpus})
                known.apply_discovery(found, driver_changed=False)

    def _apply_discovery(self, child: Child, found: Discovery) -> bool:
        self.bus.read_if_possible()  # another instance may just have passed a GPU through, which is then not lost
        with self._lock:
            if self._stopped or self.closed_because or child is self._discovery.interrupted:
                return False
            if self._discovery.repeat_if_disturbed(found):
                return False
            self._discovery.needed = any(
                self._renewals.blames_report_on_session(child, report) for report in found.reports
            )
            if self._discovery.needed:
                return False
            self._monitor.retire(time.monotonic())
            self._children.opens_all = found.opens_all
            # After any trouble, this child may have a stuck call or a faulty GPU open, so it cannot be reused.
            promoted = not (found.problem or found.unidentified or child.slow or child.ended or self._children.only)
            if promoted:
                self._monitor.child = child
            with self._store.changing() as known:
                known.apply_discovery(found, driver_changed=self._discovery.driver_changed)
            self._discovery.driver_changed = False
            return promoted

    def _request_discovery(self) -> None:
        self._discovery.needed = True
        self._wake.set()

    def _after_read(self, answer: Future[Any]) -> None:
        if isinstance(error := answer.exception(), RequestError) and error.failure.node_wide:
            self._discovery.needed = True
        self._wake.set()

    def _note_stuck_session(self, call: SlowCall) -> None:
        """No GPU is being watched, and a discovery would take as long again to find that out."""
        with self._store.changing() as known:
            if known.discovery:
                problem = f"{call.failure().message}. {CHECK_THE_DRIVER}"
                known.apply_discovery(
                    replace(known.discovery, at=time.monotonic(), problem=problem), driver_changed=False
                )

    def _on_notification(self, child: Child, message: Notification) -> None:
        is_monitor = child is self._monitor.child
        if isinstance(message, SlowCall):
            gpu = message.target.name if message.target else None
            log.warning("an NVML call has not returned", call=message.call, gpu=gpu, seconds=round(message.seconds))
            if message.stuck and message.target is None and is_monitor:
                self._note_stuck_session(message)
            if not (message.stuck and message.target and message.target.uuid):
                return
            message = Report(message.target.uuid, time.monotonic(), failure=message.failure())
        if self._stopped or (child is self._discovery.child and not is_monitor):
            return  # a discovery's reports are applied together when it ends
        if isinstance(message, Report) and message.failure:
            self.bus.read_if_possible()
        if isinstance(message, XidEvent):
            self._apply_xid(child, message)
        elif message.failure and message.failure.node_wide:
            if not is_monitor:
                return
            self._discovery.needed = True
        elif not self._renewals.blames_report_on_session(child, message):
            with self._store.changing() as known:
                if message.failure and child.started_at < known.back_at.get(message.uuid, -math.inf):
                    child.outdated = True
                else:
                    known.apply_report(message)
        self._wake.set()

    def _apply_xid(self, child: Child, event: XidEvent) -> None:
        with self._store.changing() as known:
            if not known.xid_counts[event.uuid, event.xid]:  # a storm shows in the metrics
                log.warning("the NVIDIA driver reported an XID", gpu=event.uuid, xid=event.xid)
            before = known.health(event.uuid).xids
            known.apply_xid(event)
            if known.health(event.uuid).xids != before:
                # Read the GPU before closing it: a later reset shows only as a change from this sample.
                child.ask("report", known.target(event.uuid))
