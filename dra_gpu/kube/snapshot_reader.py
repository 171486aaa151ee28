"""Reads the snapshot of the cluster that `status`, `explain` and `make-room` each need."""

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from dra_gpu.core.errors import TemporaryError
from dra_gpu.explain.findings import Unchecked
from dra_gpu.explain.manifests import CLAIM_KINDS
from dra_gpu.explain.planned import given_objects
from dra_gpu.explain.pod_templates import pod_templates
from dra_gpu.explain.references import key_in, references, storage_of
from dra_gpu.explain.room.rules import has_opted_in
from dra_gpu.explain.snapshot import Snapshot, key_of, name_of
from dra_gpu.explain.workloads import Key, Workload, devices_of, find_workloads, limits_of, wants_devices
from dra_gpu.kube.client import ApiError, Json
from dra_gpu.kube.dry_run import DryRuns
from dra_gpu.kube.features import GROUP, server_version
from dra_gpu.kube.reader import FEW, LIVE_PODS, NAME, PLURALS, ClusterReader

API_VERSIONS = {"RuntimeClass": "node.k8s.io/v1", "StorageClass": "storage.k8s.io/v1"}  # the rest are in v1
VOLUME_CLAIM = "PersistentVolumeClaim"
NEEDED_FOR_ROOM = (
    "Node",
    "Pod",
    "PodDisruptionBudget",
    "ResourceSlice",
    "ResourceClaim",
    "DeviceClass",
    "DeviceTaintRule",
)
# What the user misses without the right to list each kind.
IF_FORBIDDEN = {
    "ResourceSlice": "devices are unknown",
    "DeviceClass": "the chart's classes are assumed",
    "ResourceClaim": "devices that look free may be in use",
    "DeviceTaintRule": "an administrator's device taints are unknown",
    "Node": "node taints, selectors and the reasons for faults are left out",
    "Pod": "legacy pods and what pods take of a node may be missed",
    "Event": "kubelet's errors are unknown",
    "ResourceQuota": "only a dry run can show a full quota",
}


def _depends_on_other_pods(pod: Json) -> bool:
    """For a pod that exists, the scheduler has tested what other pods take, and its message says so."""
    spec = pod["spec"]
    is_special = "podAffinity" in spec.get("affinity", {}) or spec.get("schedulerName") != "default-scheduler"
    return bool("uid" not in pod.get("metadata", {}) or is_special or limits_of(spec))


class SnapshotReader(ClusterReader):
    def for_status(self, namespace: str) -> Snapshot:
        return self._snapshot([namespace], {}, all_pods=False)

    def for_explain(self, subjects: Sequence[Json], namespace: str) -> Snapshot:
        namespaces = sorted({key_of(subject, namespace)[1] for subject in subjects})
        pods = [template.pod for subject in subjects for template in pod_templates(subject)]
        unbound = [pod for pod in pods if not (pod["spec"].get("nodeName") and pod.get("status"))]
        more = {"DeviceClass": self._list("DeviceClass")}
        more["ResourceClaimTemplate"] = self._list("ResourceClaimTemplate", namespaces)
        if unbound or not pods:
            more["ResourceQuota"] = self._list("ResourceQuota", namespaces)
        if any("uid" in subject["metadata"] for subject in subjects):
            is_one_pod = len(subjects) == 1 and subjects[0]["kind"] == "Pod"
            only = f",involvedObject.name={name_of(subjects[0])}" if is_one_pod else ""
            more["Event"] = self._list("Event", namespaces, fieldSelector=f"type=Warning{only}")
        snapshot = self._snapshot(namespaces, more, any(map(_depends_on_other_pods, unbound)), bool(unbound))
        snapshot.now, given = datetime.now(UTC), given_objects(subjects, namespace)
        workloads = [each for each in find_workloads(subjects, snapshot, namespace) if not each.is_bound]
        snapshot.named = self._named(workloads, given)
        dry_runs = DryRuns(self._client, self._discovery, self._version, given)
        snapshot.dry_runs = dry_runs.for_workloads(subjects, workloads, snapshot, namespace)
        # With its gate off, the API server keeps this field although the scheduler refuses it.
        claims = [subject for subject in subjects if subject["kind"] in CLAIM_KINDS]
        if any("distinctAttribute" in rule for claim in claims for rule in devices_of(claim).get("constraints", ())):
            snapshot.consumable_capacity = dry_runs.keeps_capacity(namespaces[0])
        return snapshot

    def for_room(self, pods: Sequence[Json], known: Snapshot | None = None) -> Snapshot:
        """All that a plan for these pods depends on. `known` is from `for_explain`, and saves reading it twice."""
        more = {"PodDisruptionBudget": self._list("PodDisruptionBudget")}
        namespaces = sorted({key_of(pod)[1] for pod in pods})
        if known is None:
            more |= {"DeviceClass": self._list("DeviceClass")}
            more |= {"ResourceClaimTemplate": self._list("ResourceClaimTemplate", namespaces)}
            snapshot = self._snapshot(namespaces, more, all_pods=True)
        else:
            more |= {"Pod": self._list("Pod", fieldSelector=LIVE_PODS)}
            snapshot = replace(known, objects=known.objects | {kind: items or [] for kind, items in more.items()})
        if lacking := [PLURALS[kind] for kind in NEEDED_FOR_ROOM if kind in self._forbidden]:
            raise TemporaryError(
                f"a plan depends on the whole cluster, and you may not list all {', '.join(lacking)}. "
                "Ask an administrator to run this."
            )
        holders = [pod for found in snapshot.pods_by_node.values() for pod in found if wants_devices(pod)]
        if any(owner["kind"] == "Job" for pod in holders for owner in pod["metadata"].get("ownerReferences", ())):
            snapshot.objects["Job"] = self._list("Job") or []
        # The ConfigMaps and Secrets of a pod that runs are there, but its volumes may tie it to a node.
        movable = (Workload(key_of(pod), pod) for pod in holders if has_opted_in(pod))
        volumes = [each.key for workload in movable for each in references(workload) if each.key[0] == VOLUME_CLAIM]
        snapshot.named = self._named([Workload(key_of(pod), pod) for pod in pods], {}, volumes)
        snapshot.now = datetime.now(UTC)
        return snapshot

    def _named(
        self, workloads: Sequence[Workload], given: Mapping[Key, Json], more: Sequence[Key] = ()
    ) -> dict[Key, Json | Unchecked | None]:
        def look_up(keys: Iterable[Key | None]) -> dict[Key, Json | Unchecked | None]:
            wanted = [key for key in dict.fromkeys(keys) if key and key[2]]
            with ThreadPoolExecutor(8) as pool:
                return dict(zip(wanted, pool.map(self._look_up, wanted), strict=True))

        keys = [reference.key for workload in workloads for reference in references(workload)]
        keys += [key for key in given if key[0] == "LimitRange"] + [*more]
        found = look_up(
            keys + [key_in("RuntimeClass", "", each.spec.get("runtimeClassName", "")) for each in workloads]
        )
        claims = (found[key] or given.get(key) for key in found if key[0] == VOLUME_CLAIM)
        return found | look_up(storage_of(claim) for claim in claims if isinstance(claim, dict))

    def _look_up(self, key: Key) -> Json | Unchecked | None:
        kind, namespace, name = key
        resource = self._discovery.of_kind(API_VERSIONS.get(kind, "v1"), kind)
        if resource is None or not re.fullmatch(NAME, name):
            return None
        try:
            return self._get(resource, namespace, name)
        except ApiError as error:
            if error.status != 403:
                raise
            return Unchecked(f"the {kind} {name}", f"Ask for the right to get {resource.plural}.")

    def _snapshot(
        self, namespaces: Sequence[str], more: dict[str, list[Json] | None], all_pods: bool, holders: bool = False
    ) -> Snapshot:
        with ThreadPoolExecutor() as pool:
            lists: dict[str, Future[Any]] = {
                "ResourceSlice": pool.submit(self._list, "ResourceSlice"),
                "Node": pool.submit(self._list, "Node"),
                "ResourceClaim": pool.submit(self._list_visible, "ResourceClaim", namespaces),
                "DeviceTaintRule": pool.submit(self._taint_rules),
            }
            driver_pods = pool.submit(self._driver_pods)
            found = more | {kind: future.result() for kind, future in lists.items()}
        objects = {kind: items for kind, items in found.items() if items is not None}
        snapshot = Snapshot(objects, server_version(self._client), driver_pods=driver_pods.result())
        # Pods are the largest list by far, so read only those that wait, or could hold a GPU without a claim.
        nodes = [
            node
            for node, report in snapshot.reports.items()
            if report.get("waiting") or any(gpu.get("held") for gpu in report.get("gpus", ()))
        ]
        if holders and len(snapshot.reports) <= FEW:  # a claim's holder may be stuck in Terminating
            nodes = list(snapshot.reports)
        filters = [""] if all_pods or len(nodes) > FEW else [f",spec.nodeName={node}" for node in nodes]
        pod_lists = (self._list_visible("Pod", namespaces, fieldSelector=LIVE_PODS + only) for only in filters)
        snapshot.objects["Pod"] = [pod for pods in pod_lists for pod in pods or ()]
        snapshot.forbidden = frozenset(self._forbidden)
        forbidden = [kind for kind in IF_FORBIDDEN if kind in self._forbidden]
        snapshot.gaps = tuple(f"You may not list all {PLURALS[kind]}, so {IF_FORBIDDEN[kind]}." for kind in forbidden)
        return snapshot

    def _taint_rules(self) -> list[Json]:
        for version in self._client.get(GROUP)["versions"]:
            try:
                return self._items("DeviceTaintRule", f"{GROUP}/{version['version']}/devicetaintrules")
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                # The API server refuses a kind before it looks whether it serves it.
                served = self._client.get(f"{GROUP}/{version['version']}")["resources"] if error.status == 403 else ()
                if any(resource["name"] == PLURALS["DeviceTaintRule"] for resource in served):
                    self._forbidden.add("DeviceTaintRule")
        return []
