"""Keeps the node's ResourceSlices equal to its snapshot, in the form that the cluster's features allow."""

from dataclasses import dataclass

from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.withdrawal import Withdrawal
from dra_gpu.daemon.metrics.counters import Metrics
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.client import Client
from dra_gpu.kube.features import probe
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.kube.slices import FieldsDropped, Slices
from dra_gpu.reconcile import Notifier


@dataclass
class SlicePublisher:
    _state: NodeState
    _client: Client
    _node: NodeInformer
    _pods: PodInformer
    _metrics: Metrics
    _notifier: Notifier
    _evict: bool
    _probes_requested: int = 1
    _probes_done: int = 0
    _watching: bool = False
    _published: tuple[object, object] = (None, None)
    has_published: bool = False
    published_withdrawals: tuple[Withdrawal, ...] = ()

    def __post_init__(self) -> None:
        name, api_version = self._node.name, self._state.api_version
        self._slices = Slices(self._client, name, api_version, self._notifier.notify, self._request_probe)

    def probe_features(self) -> None:
        """Also starts the watches on pods and slices. A node without GPUs watches nothing but its own Node."""
        hardware = self._state.hardware
        if hardware is not None and not hardware.nvidia_present and not self._watching:
            return
        if (requested := self._probes_requested) != self._probes_done:
            self._state.features = probe(self._client, self._node.name)
            self._probes_done = requested
            self._notifier.notify()
        if hardware is not None and not self._watching:
            self._watching = True
            self._pods.informer.start()
            self._slices.informer.start()

    def publish(self) -> None:
        node, snapshot = self._node.get(), self._state.snapshot()
        if node is None or snapshot is None or self._probes_requested != self._probes_done or self._state.other_driver:
            return
        if snapshot.view.inventory.gpus and self._state.complete_snapshot() is None:
            return
        view, order = snapshot.slices_view, snapshot.config.mig_order
        slices = desired_slices(view, snapshot.features, self._node.name, mig_order=order, evict=self._evict)
        # Most grants change no slice, and benchmarks/partitions.py shows the cost of planning writes for each.
        # The cache goes by identity, because slices that were created and then deleted leave an equal one behind.
        inputs, stored = (slices, node.uid, self._probes_done), self._slices.informer.objects
        if inputs == self._published[0] and stored is self._published[1]:
            self.published_withdrawals = view.withdrawals
            return
        try:
            self._metrics.slice_writes.inc(self._slices.publish(slices, node.uid))
        except FieldsDropped:
            self._request_probe()
            raise
        self._published, self.has_published = (inputs, stored), True
        self.published_withdrawals = view.withdrawals

    def _request_probe(self) -> None:
        """A broken watch or a dropped field may mean that the control plane now has other feature gates."""
        self._probes_requested += 1
        self._notifier.notify()
