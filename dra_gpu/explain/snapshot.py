"""What we could read of a cluster."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from fractions import Fraction
from typing import Any

from dra_gpu import DRIVER_NAME
from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.presence import Presence, is_driver_pod, presence
from dra_gpu.core.kube.quantity import parse_quantity
from dra_gpu.core.resourceslice.device_classes import class_specs
from dra_gpu.explain.documents import without_nulls
from dra_gpu.explain.findings import Unchecked
from dra_gpu.explain.manifests import DEVICE, check

Json = dict[str, Any]
Amount = int | Fraction
Answer = Json | str | Unchecked  # to a dry run: the object as it would be stored, or why it would be refused

UNPUBLISHED = {
    "attributes!": DEVICE["attributes"],
    "devices!": [{**DEVICE, "name!": str, "reasons!": [str], "count!": range(1, 2**16)}],
}
REPORT = {
    "problem": str,
    "runsAs": str,
    "warnings": [str],
    "obstacles": [{"kind!": str, "message!": str, "gpus": [str], "withheld": {"*": [str]}}],
    "gpus": [
        {
            "name!": str,
            "uuid": str,
            "index": int,
            "product": str,
            "apis": [str],
            "resources": [str],
            "unpublished": UNPUBLISHED,
            "memorySlices": range(65),
            "faults": [{"kind!": str, "message!": str}],
            "withdrawals": [{"kind!": str, "message!": str, "order": str, "settled": bool}],
            "taintRules": [str],
            "passthrough": bool,
            "holders": {"count": int, "pods": [str]},
            "held": [
                {
                    "type!": str,
                    "device": str,
                    "pods": [str],
                    "start": range(64),
                    "size": range(65),
                    "count": range(2**31),
                }
            ],
        }
    ],
    "replicas": {"*": {"onePerRequest": bool, "perMpsDaemon": range(1, 2**31)}},
    "waiting": [{"pod!": str, "api!": str, "state!": str, "gpus": [str]}],
}


@dataclass
class Snapshot:
    objects: dict[str, list[Json]]  # by kind; a kind that could not be read is absent
    version: tuple[int, int, int] | None = None
    gaps: tuple[str, ...] = ()  # for the user: what is missing, and what follows from that
    dry_runs: Mapping[tuple[str, str, str], Answer] = field(default_factory=dict)  # by the object's key
    # The objects that pods name, such as ConfigMaps. None: there is no such object. Absent: we did not look.
    named: Mapping[tuple[str, str, str], Json | Unchecked | None] = field(default_factory=dict)
    unapplied: frozenset[tuple[str, str, str]] = frozenset()  # of those, the ones that only the user's files have
    now: datetime | None = None  # when `explain` read the cluster; None offline
    consumable_capacity: bool | None = None  # whether that gate is on; asked only when it matters
    forbidden: frozenset[str] = frozenset()  # the kinds that the user may not list in full
    driver_pods: list[Json] | None = None  # all of dra-gpu's own; None offline, or without the right to list them

    @classmethod
    def of(cls, objects: Iterable[Json]) -> "Snapshot":
        by_kind: dict[str, list[Json]] = {"ResourceSlice": []}
        for found in objects:
            by_kind.setdefault(found["kind"], []).append(found)
        missing = {"DeviceClass": "the chart's classes", "ResourceClaim": "idle GPUs", "Node": "no node taints"}
        assumed = [text for kind, text in missing.items() if kind not in by_kind]
        gaps = (f"Offline, so assuming: {', '.join(assumed)}.",) if assumed else ()
        return cls(by_kind, gaps=gaps)

    def all(self, kind: str) -> list[Json]:
        return self.objects.get(kind, [])

    def since(self, *version: int) -> bool:
        """An unknown version counts as an old one."""
        return self.version is not None and self.version >= version

    @property
    def ignores_distinct(self) -> bool:
        """The scheduler of 1.34 asks only that each device has the attribute of a distinctAttribute constraint."""
        return self.version is not None and self.version[:2] == (1, 34)

    @functools.cached_property
    def nodes(self) -> dict[str, Json]:
        return {name_of(node): node for node in self.all("Node")}

    @functools.cached_property
    def classes(self) -> dict[str, Json]:
        """Each class's spec. Where they cannot be read, the chart's are assumed."""
        if "DeviceClass" in self.objects:
            return {name_of(found): found.get("spec", {}) for found in self.all("DeviceClass")}
        return class_specs()

    @functools.cached_property
    def reports(self) -> dict[str, Json]:
        """dra-gpu's status annotation on each Node, with what slices and claims cannot show."""
        texts = ((name, node["metadata"].get("annotations", {}).get(ANNOTATION)) for name, node in self.nodes.items())
        return {name: read_report(text) for name, text in texts if text}

    @functools.cached_property
    def pods_by_uid(self) -> dict[str, Json]:
        return {pod["metadata"].get("uid", ""): pod for pod in self.all("Pod")}

    @functools.cached_property
    def pods_by_node(self) -> dict[str, list[Json]]:
        """Without those that have ended, which take nothing of their node."""
        pods = self.all("Pod")
        return _by_node(pod for pod in pods if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"))

    @functools.cached_property
    def pods_with_anti_affinity(self) -> list[tuple[str, Json]]:
        """Each with its node."""
        pods = ((node, pod) for node, pods in self.pods_by_node.items() for pod in pods)
        return [(node, pod) for node, pod in pods if "podAntiAffinity" in pod["spec"].get("affinity", {})]

    @functools.cached_property
    def claims_by_key(self) -> dict[tuple[str, str, str], Json]:
        """The claims and templates that the cluster has."""
        stored = (*self.all("ResourceClaim"), *self.all("ResourceClaimTemplate"))
        return {key_of(found): found for found in stored if "spec" in found}

    @functools.cached_property
    def events_by_uid(self) -> dict[str, list[Json]]:
        events: dict[str, list[Json]] = {}
        for event in self.all("Event"):
            events.setdefault(event.get("involvedObject", {}).get("uid"), []).append(event)
        return events

    def presence(self, node: str) -> Presence:
        """Whether dra-gpu serves this node. Unless it does, the node's report may be out of date."""
        pods = self.driver_pods_by_node.get(node, None if self.driver_pods is None else [])
        slices = None if "ResourceSlice" in self.forbidden else self._slices_by_node.get(node, ())
        return presence(self.nodes.get(node), self.reports.get(node, {}), slices, pods)

    @functools.cached_property
    def driver_pods_by_node(self) -> dict[str, list[Json]]:
        """A dump may hold some of them, but does not show that there are no others."""
        return _by_node(filter(is_driver_pod, self.all("Pod")) if self.driver_pods is None else self.driver_pods)

    @functools.cached_property
    def _slices_by_node(self) -> dict[str, list[Json]]:
        return _by_node(found for found in self.all("ResourceSlice") if found["spec"]["driver"] == DRIVER_NAME)


def _by_node(objects: Iterable[Json]) -> dict[str, list[Json]]:
    groups: dict[str, list[Json]] = {}
    for found in objects:
        if node := found["spec"].get("nodeName"):
            groups.setdefault(node, []).append(found)
    return groups


def read_report(text: str) -> Json:
    try:
        report: Json = json.loads(text, object_hook=without_nulls)
        check(report, REPORT, "", "")
    except (ValueError, RecursionError, InputError):
        return {"problem": f"its annotation {ANNOTATION} is unreadable. Remove it, and dra-gpu writes it again."}
    return report


def name_of(found: Json) -> str:
    return str(found["metadata"].get("name") or found["metadata"].get("generateName", ""))


def key_of(found: Json, namespace: str = "default") -> tuple[str, str, str]:
    return found["kind"], found["metadata"].get("namespace") or namespace, name_of(found)


@functools.lru_cache(maxsize=4096)  # a search among shares parses the same few at every step
def amount(quantity: str | float) -> Amount:
    """Whole numbers stay ints, which add up much faster than fractions."""
    value = parse_quantity(str(quantity))
    return int(value) if value.denominator == 1 else value
