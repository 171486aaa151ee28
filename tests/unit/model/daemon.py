"""One instance of dra-gpu, wired by `build` as in production. Its steps run only when a test calls them."""

import contextlib
import time
from dataclasses import replace
from types import SimpleNamespace

from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.kube.objects import node_from
from dra_gpu.core.layouts.plan import LayoutOrder
from dra_gpu.core.view import Features
from dra_gpu.daemon.build import build
from dra_gpu.daemon.settings import Settings
from dra_gpu.daemon.wiring.shared import Shared
from dra_gpu.reconcile import Notifier
from tests.unit.model.world import NODE, RESOURCE

LEDGER_STEPS = ("watch", "recovery", "claims", "legacy pods", "queue", "ledger", "retries", "rescheduling")


class FakeClock:
    """Each reading takes a millisecond, so that no two ledger entries have the same age."""

    def __init__(self):
        self.now = 1e9

    def monotonic(self):
        self.now += 0.001
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += seconds


class InlineWorkQueue:
    running = ()  # the kinds of job that a test pretends to be slow

    def submit(self, kind, holder, job, longest_pause, gpu):
        with contextlib.suppress(DraGpuError):
            job()

    def is_running(self, kind):
        return kind in self.running

    def forget_all_but(self, holders):
        pass

    def stop(self):
        pass


class EventList(list):
    """Compares as the list of reasons. `about` has the object and the message too."""

    def __init__(self):
        self.about = []

    def on_node(self, reason, message, *_):
        self.append(reason)
        self.about.append((NODE, reason, message))

    report = on_node

    def on_pod(self, pod, reason, message):
        self.append(reason)
        self.about.append((pod.name, reason, message))


class ModelDaemon:
    """`world` is the API server and the runtime. `built` is what `build` returned."""

    def __init__(self, world, machine, hardware, config, clock=time, **flags):
        self.world, self.config, self.events, self.notifier = world, config, EventList(), Notifier()
        self.settings = Settings(
            NODE,
            cdi_root=world.folder / "cdi",
            plugins_folder=world.plugins_folder,
            registry_folder=world.folder / "registry",
            device_plugin_folder=world.folder / "device-plugins",
            pod_resources_socket=world.folder / "pod-resources.sock",
            **flags,
        )
        self.queue = InlineWorkQueue()
        source = SimpleNamespace(load=lambda labels: self.config)
        shared = Shared(self.settings, machine, hardware, world, world, self.events, self.queue, self.notifier, clock)
        self.built = built = build(shared, source)
        built.allocator.seconds = 600  # so that no answer overtakes its ledger entry on a busy machine
        # What the tests inspect, or stand in for, behind kubelet's two entry points.
        preparer, self.configurator = built.preparer, built.allocator._configurator
        self.ledger, self.specs, self.broker = preparer._ledger, preparer._specs, preparer._broker
        self.state, self.pods, self.nominated = preparer._state, preparer._pods, preparer._queue._nominated
        self.sampler = built.exporter._sampler
        self.steps = {step.name: step for reconciler in built.reconcilers for step in reconciler.steps}

    def skip_start_up(self):
        """Stands for the steps that open sockets and probe the cluster, which tests of the ledger do not need."""
        self.state.config, self.state.features = self.config, Features(counters="slice")
        self.nominated.informer.start = lambda: None
        self.built.preparer._retries._is_registered = lambda: True
        return self

    def lead(self):
        self.built.instance.become_leader(self.notifier)

    def run(self, *steps):
        for name in steps or LEDGER_STEPS:
            with contextlib.suppress(DraGpuError):
                self.watch() if name == "watch" else self.steps[name].run()

    def watch(self):
        self.pods.informer.relist()
        self.nominated.informer.relist()

    def prepare(self, pod):
        devices = self.built.preparer.prepare(pod.claim.ref, deadline=0)
        pod.cdi_names = [*pod.cdi_names[: bool(pod.ids)], *(device.cdi_id for device in devices)]
        pod.has_sandbox = True

    def unprepare(self, pod):
        self.built.preparer.unprepare(pod.claim.ref)

    def lay_out(self, uuid, name):
        """The job that changes one GPU, with the order standing in for the Node's label."""
        self.state.config, self.state.layout_order = (
            replace(self.config, default_mig="label"),
            lambda: LayoutOrder(name),
        )
        self.steps["layouts"].run.__self__._changer.change(uuid)

    def obey(self, order):
        """The steps that reset a GPU, on a Node that has this order and that keeps no answer."""
        node = node_from({"metadata": {"uid": NODE, "annotations": {order.key: order.value}}})
        self.built.node.get, self.built.node.patch_metadata = lambda: node, lambda *_: None
        self.run("maintenance", "resets")

    def allocate(self, pod):
        pod.cdi_names = [self.built.allocator.allocate(RESOURCE, pod.ids)]
