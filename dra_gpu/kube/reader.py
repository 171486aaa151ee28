"""Gets and lists objects for the `kubectl gpu` commands, as far as the user's rights allow."""

import contextlib
import functools
import re
from collections.abc import Sequence
from urllib.parse import quote

from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.presence import POD_SELECTOR, is_driver_pod, status_writers
from dra_gpu.core.wording import quoted, suggestion
from dra_gpu.explain.controllers import Family
from dra_gpu.explain.pod_templates import pod_templates
from dra_gpu.explain.snapshot import name_of
from dra_gpu.explain.workloads import Key, wants_devices
from dra_gpu.kube.client import ApiError, Client, Json
from dra_gpu.kube.discovery import Discovery, Resource
from dra_gpu.kube.features import GROUP, api_version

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
# What stands between a built-in controller and its pods. A custom resource may use any kinds.
MIDDLE_KINDS = {"Deployment": [("apps/v1", "ReplicaSet")], "CronJob": [("batch/v1", "Job")]}


def _valid_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"{quoted(name)} is not a Kubernetes name. Use lower-case letters, digits, - and dots.")
    return name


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

    def _driver_pods(self) -> list[Json] | None:
        try:
            return [*filter(is_driver_pod, self._items("Pod", self._path("Pod"), labelSelector=POD_SELECTOR))]
        except ApiError as error:
            if error.status != 403:
                raise
            return None
