"""Reads what `explain` and `status` need, as far as the user's rights allow."""

import contextlib
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.kube.presence import POD_SELECTOR, is_driver_pod, status_writers
from dra_gpu.core.wording import quoted, suggestion
from dra_gpu.explain.controllers import Family
from dra_gpu.explain.findings import Unchecked
from dra_gpu.explain.manifests import CLAIM_KINDS
from dra_gpu.explain.planned import given_objects
from dra_gpu.explain.pod_templates import pod_templates
from dra_gpu.explain.references import key_in, references, storage_of
from dra_gpu.explain.room.rules import has_opted_in
from dra_gpu.explain.snapshot import Snapshot, key_of, name_of
from dra_gpu.explain.workloads import Key, Workload, devices_of, find_workloads, limits_of, wants_devices
from dra_gpu.kube.client import ApiError, Client, Json
from dra_gpu.kube.discovery import Discovery, Resource
from dra_gpu.kube.dry_run import DryRuns
from dra_gpu.kube.features import GROUP, api_version, server_version

PAGE_SIZE = "2000"
LIVE_PODS = "status.phase!=Succeeded,status.phase!=Failed"
FAILED = "type=Warning,reason=FailedCreate"
NAME = r"[a-z0-9][a-z0-9.-]{0,252}"
FEW = 20  # up to here, a request for each node or pod is cheaper than one list of all
PLURALS = {
    "ResourceSlice": "resourceslices",
    "DeviceClass": "deviceclasses",
    "ResourceClaim": "resourceclaims",
    "ResourceClaimTemplate": "resourceclaimtemplates",
    "DeviceTaintRule": "devicetaintrules",
    "Node": "nodes",
    "Pod": "pods",
    "Event": "events",
    "Namespace": "namespaces",
    "ResourceQuota": "resourcequotas",
    "PodDisruptionBudget": "poddisruptionbudgets",
    "Job": "jobs",
}
CORE_KINDS = ("Node", "Pod", "Event", "Namespace", "ResourceQuota")
OTHER_ROOTS = {"PodDisruptionBudget": "/apis/policy/v1", "Job": "/apis/batch/v1"}
API_VERSIONS = {"RuntimeClass": "node.k8s.io/v1", "StorageClass": "storage.k8s.io/v1"}  # the rest are in v1
# What stands between a built-in controller and its pods. A custom resource may use any kinds.
MIDDLE_KINDS = {"Deployment": [("apps/v1", "ReplicaSet")], "CronJob": [("batch/v1", "Job")]}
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


def _valid_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"{quoted(name)} is not a Kubernetes name. Use lower-case letters, digits, - and dots.")
    return name


def _depends_on_other_pods(pod: Json) -> bool:
    """For a pod that exists, the scheduler has tested what other pods take, and its message says so."""
    spec = pod["spec"]
    is_special = "podAffinity" in spec.get("affinity", {}) or spec.get("schedulerName") != "default-scheduler"
    return bool("uid" not in pod.get("metadata", {}) or is_special or limits_of(spec))


class ClusterReader:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._version = api_version(client)
        self._forbidden: set[str] = set()
        self._discovery, self._all_of = Discovery(client), functools.cache(self._in_namespace)

    def _path(self, kind: str, namespace: str | None = None) -> str:
        root = "/api/v1" if kind in CORE_KINDS else OTHER_ROOTS.get(kind, f"{GROUP}/{self._version}")
        return root + (f"/namespaces/{_valid_name(namespace)}/" if namespace else "/") + PLURALS[kind]

    def _items(self, kind: str, path: str, **query: str) -> list[Json]:
        items: list[Json] = []
        while True:
            page = self._client.get(path, limit=PAGE_SIZE, **query)
            for item in page["items"] or ():
                item["kind"] = kind
                # The rest is a third of a large list's memory.
                item["metadata"]["managedFields"] = status_writers(item) if kind == "Node" else []
                items.append(item)
            if not (token := page["metadata"].get("continue")):
                return items
            query["continue"] = token

    def _list(self, kind: str, namespaces: Sequence[str | None] = (None,), **query: str) -> list[Json] | None:
        try:
            return [item for name in namespaces for item in self._items(kind, self._path(kind, name), **query)]
        except ApiError as error:
            if error.status != 403:
                raise
            self._forbidden.add(kind)
            return None

    def _list_visible(self, kind: str, namespaces: Sequence[str], **query: str) -> list[Json] | None:
        """List in all namespaces or, if that is forbidden, in the given ones."""
        everywhere = self._list(kind, **query)
        return self._list(kind, namespaces, **query) if everywhere is None else everywhere

    def names(self, kind: str, namespace: str | None) -> list[str]:
        return [name_of(item) for item in self._list(kind, [namespace]) or ()]

    def pod(self, namespace: str, name: str) -> Json:
        try:
            return self._client.get(f"{self._path('Pod', namespace)}/{_valid_name(name)}")
        except ApiError as error:
            if error.status != 404:
                raise
        others = [name_of(pod) for pod in self._list("Pod", [namespace]) or () if wants_devices(pod)]
        hint = suggestion(name, others) if 0 < len(others) <= FEW else "Name its namespace with -n."
        raise InputError(f"there is no pod {name} in namespace {namespace}. {hint}")

    def path_of(self, key: Key) -> str:
        return f"{self._path(key[0], key[1])}/{_valid_name(key[2])}"

    def current(self, key: Key) -> Json | None:
        try:
            return self._client.get(self.path_of(key))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def pods(self, namespace: str) -> list[Json]:
        return self._items("Pod", self._path("Pod", namespace))

    def pending_pods(self, namespace: str | None) -> list[Json]:
        pods = self._items("Pod", self._path("Pod", namespace), fieldSelector="status.phase=Pending")
        return [pod for pod in pods if wants_devices(pod)]

    def pods_and_claims(self, node: str) -> tuple[list[Json], list[Json]]:
        """The node's pods and all claims. A missing right is an error here, because it would hide a holder."""
        claims = self._items("ResourceClaim", self._path("ResourceClaim"))
        return self._items("Pod", self._path("Pod"), fieldSelector=f"spec.nodeName={node}"), claims

    def for_status(self, namespace: str) -> Snapshot:
        return self._snapshot([namespace], {}, all_pods=False)

    def find(self, kind: str, namespace: str, name: str) -> Json:
        """`kind` is any name that kubectl takes for it."""
        resource = self._discovery.named(kind)
        if resource.kind == "Pod":
            return self.pod(namespace, name)
        if found := self._get(resource, _valid_name(namespace), _valid_name(name)):
            return found
        others = []
        with contextlib.suppress(ApiError):
            others = [name_of(other) for other in self._all_of(resource, namespace)]
        hint = suggestion(name, others) if 0 < len(others) <= FEW else "Name its namespace with -n."
        raise InputError(f"there is no {resource.kind} {name} in namespace {namespace}. {hint}")

    def family(self, owner: Json, namespace: str) -> Family:
        objects: list[Json] = []
        for api_version_, kind in [("v1", "Pod"), *MIDDLE_KINDS.get(owner["kind"], ())]:
            resource = self._discovery.of_kind(api_version_, kind)
            objects += self._all_of(resource, namespace) if resource else ()
        seen = {("v1", "Pod"), (owner["apiVersion"], owner["kind"].partition(".")[0])}
        for found in objects if "." in owner["kind"] else ():  # it grows meanwhile
            for reference in found["metadata"].get("ownerReferences", ()):
                if (kind_ := (reference["apiVersion"], reference["kind"])) not in seen:
                    seen.add(kind_)
                    objects += self._owners(*kind_, namespace)
        return Family.of(owner, objects)

    def _owners(self, api_version_: str, kind: str, namespace: str) -> list[Json]:
        resource = self._discovery.of_kind(api_version_, kind)
        try:
            return self._all_of(resource, namespace) if resource and resource.namespaced else []
        except ApiError as error:
            if error.status != 403:
                raise
            return []

    def refused_controllers(self, namespace: str | None) -> list[Family]:
        """Those that fail to create pods for GPUs, and so have no pending pod to show for it."""
        about = (event["involvedObject"] for event in self._list("Event", [namespace], fieldSelector=FAILED) or ())
        families = []
        for version, kind, space, name in sorted(
            {(o["apiVersion"], o["kind"], o["namespace"], o["name"]) for o in about}
        ):
            owner = next((each for each in self._owners(version, kind, space) if name_of(each) == name), None)
            if owner and any(wants_devices(template.pod) for template in pod_templates(owner)):
                families.append(self.family(owner, space))
        return [family for family in families if family.missing]

    def _in_namespace(self, resource: Resource, namespace: str) -> list[Json]:
        return [resource.typed(found) for found in self._items(resource.kind, resource.path(namespace))]

    def _get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        try:
            return resource.typed(self._client.get(f"{resource.path(namespace)}/{quote(name, safe='')}"))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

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

    def _driver_pods(self) -> list[Json] | None:
        try:
            return [*filter(is_driver_pod, self._items("Pod", self._path("Pod"), labelSelector=POD_SELECTOR))]
        except ApiError as error:
            if error.status != 403:
                raise
            return None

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
