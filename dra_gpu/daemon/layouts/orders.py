"""Which layout the administrator asks dra-gpu for."""

from dataclasses import dataclass

from dra_gpu.core.layouts.plan import LayoutOrder
from dra_gpu.core.layouts.progress import ORDER_LABEL
from dra_gpu.kube.objects import NodeInformer, PodInformer
from dra_gpu.node.layout_source import LayoutSource
from dra_gpu.reconcile import Notifier


@dataclass
class LayoutOrders:
    _source: LayoutSource
    _default: str | None  # for a Node without the label
    _node: NodeInformer
    _pods: PodInformer
    _notifier: Notifier
    file_problem: str | None = None

    def reload(self) -> None:
        """Must run before the first snapshot, or a GPU could be offered in a shape that the file rules out."""
        before = (self._source.layouts, self.file_problem)
        self.file_problem = self._source.reload()
        if (self._source.layouts, self.file_problem) != before:
            self._notifier.notify()

    def name(self) -> str | None:
        node = self._node.get()
        return (node and node.labels.get(ORDER_LABEL)) or self._default

    def nvidia_serves(self) -> bool:
        return self._pods.has_mig_manager

    def current(self) -> LayoutOrder | None:
        """Asked at every snapshot."""
        name = self.name()
        return LayoutOrder(name, self._source.layouts) if name and not self.nvidia_serves() else None
