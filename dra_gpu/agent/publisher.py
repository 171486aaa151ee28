"""Keep the node's slices, labels and status annotation equal to the picture."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from dra_gpu.agent.parts import Parts
from dra_gpu.agent.picture import NotReady, Picture
from dra_gpu.cluster.client import Json
from dra_gpu.cluster.features import probe
from dra_gpu.cluster.slices import FieldsDropped, Slices
from dra_gpu.core.labels import is_ours, node_labels
from dra_gpu.core.node_status import ANNOTATION, status_annotation
from dra_gpu.core.offer import slice_specs


class Publisher:
    def __init__(self, parts: Parts, may_publish: Callable[[], bool]) -> None:
        self._parts, self._may_publish = parts, may_publish
        name = parts.settings.node_name
        self.slices = Slices(parts.client, name, self._api_version, parts.changes.announce, self._doubt_features)
        self._doubts, self._doubts_answered = 1, 0
        self._specs: tuple[Picture, list[Json]] | None = None
        self._in_step: object = None
        self.has_published = False

    def learn_features(self) -> None:
        if (doubts := self._doubts) != self._doubts_answered:
            self._parts.observer.features = probe(self._parts.client, self._parts.settings.node_name)
            self._doubts_answered = doubts
            self._parts.changes.announce()

    def publish_slices(self) -> None:
        parts = self._parts
        node, picture = parts.node.get(), parts.observer.look()
        if node is None or picture is None or self._doubts != self._doubts_answered or not self._may_publish():
            return
        if picture.view.inventory.gpus and not parts.ledger.is_complete():
            return
        if self._specs is None or self._specs[0] is not picture:
            order, evict = picture.config.mig_order, parts.settings.evict
            specs = slice_specs(picture.slices_view, picture.features, parts.node.name, mig_order=order, evict=evict)
            self._specs = (picture, specs)
        state = (self._specs[1], self.slices.mirror.objects, node.uid)
        if state != self._in_step:
            try:
                parts.metrics.slice_writes.inc(self.slices.publish(self._specs[1], node.uid))
            except FieldsDropped:
                self._doubt_features()
                raise
            self._in_step, self.has_published = state, True

    def describe_node(self, problem: str | None) -> None:
        parts = self._parts
        node, picture = parts.node.get(), parts.observer.look()
        if node is None or picture is None or not self._may_publish():
            return
        labels: dict[str, str | None] = {}
        # Labels outlive a driver that is being upgraded: they are only wrong once the GPUs are gone.
        if picture.config.write_labels and (picture.view.inventory.gpus or not picture.hardware.nvidia_present):
            wanted = node_labels(picture.view, picture.config, self._machine_type(picture))
            labels = dict.fromkeys(filter(is_ours, node.labels.keys() - wanted.keys()))
            labels |= {key: value for key, value in wanted.items() if node.labels.get(key) != value}
        status = status_annotation(picture.claims_view, problem) if picture.hardware.nvidia_present else None
        if labels or node.annotations.get(ANNOTATION) != status:
            parts.node.patch_metadata(labels, {ANNOTATION: status})

    def _machine_type(self, picture: Picture) -> str | None:
        path = Path(picture.config.machine_type_file or self._parts.machine.sys / "class/dmi/id/product_name")
        with contextlib.suppress(OSError):
            return path.read_text(errors="replace")[:256].strip()
        return None

    def _api_version(self) -> str:
        if self._parts.observer.features is None:
            raise NotReady
        return self._parts.observer.features.api_version

    def _doubt_features(self) -> None:
        self._doubts += 1
        self._parts.changes.announce()
