"""This node's own objects in the API server: its Node, the pods bound to it, and their claims."""

import time
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote

import structlog

from dra_gpu.core.kube.objects import Node, Pod, node_from, pod_from
from dra_gpu.kube.client import MERGE_PATCH, STRATEGIC_PATCH, ApiError, Client, Json
from dra_gpu.kube.features import GROUP
from dra_gpu.kube.informer import Informer

log = structlog.get_logger()

RETRY_ANNOTATION = "gpu.nvidia.com/retry"
# How many deleted pods are remembered. Forgetting one only costs a list.
MAX_DELETED_PODS = 1024

Edits = Mapping[str, str | None]  # None removes the key


class NodeInformer:
    def __init__(self, client: Client, name: str, on_change: Callable[[], None]) -> None:
        self._client, self.name = client, name
        self.informer = Informer(client, lambda: "/api/v1/nodes", f"metadata.name={name}", node_from, on_change)

    def get(self) -> Node | None:
        return next(iter((self.informer.objects or {}).values()), None)

    def problem(self) -> str | None:
        if self.informer.objects == {}:
            return f"the cluster has no Node named {self.name!r}. Take --node-name from `kubectl get nodes`."
        return self.informer.problem

    def patch_metadata(self, labels: Edits, annotations: Edits) -> None:
        body = {"metadata": {"labels": labels, "annotations": annotations}}
        self._client.request("PATCH", f"/api/v1/nodes/{self.name}", body, content_type=MERGE_PATCH)

    def patch_metadata_if(self, expected: Edits, labels: Edits, annotations: Edits) -> bool:
        """Only while the Node has the `expected` labels. Returns whether that changed it."""
        for node in self._client.get("/api/v1/nodes", fieldSelector=f"metadata.name={self.name}")["items"]:
            now, version = node_from(node), node["metadata"].get("resourceVersion")
            is_done = labels.items() <= now.labels.items() and annotations.items() <= now.annotations.items()
            if not is_done and all(now.labels.get(key) == value for key, value in expected.items()):
                precondition = {"resourceVersion": version} if expected else {}
                body = {"metadata": {"labels": labels, "annotations": annotations, **precondition}}
                self._client.request("PATCH", f"/api/v1/nodes/{self.name}", body, content_type=MERGE_PATCH)
                return True
        return False

    def patch_resources(self, capacity: Edits, allocatable: Edits) -> None:
        body = {"status": {"capacity": capacity, "allocatable": allocatable}}
        self._client.request("PATCH", f"/api/v1/nodes/{self.name}/status", body, content_type=MERGE_PATCH)

    def patch_conditions(self, conditions: Sequence[Mapping[str, str]]) -> None:
        """A strategic merge goes by their types, and so leaves kubelet's conditions alone."""
        body = {"status": {"conditions": list(conditions)}}
        self._client.request("PATCH", f"/api/v1/nodes/{self.name}/status", body, content_type=STRATEGIC_PATCH)


class PodInformer:
    def __init__(self, client: Client, node_name: str, on_change: Callable[[], None]) -> None:
        self._client, self._on_change = client, on_change
        self.informer = Informer(client, lambda: "/api/v1/pods", f"spec.nodeName={node_name}", pod_from, self._refresh)
        self.by_uid: Mapping[str, Pod] | None = None  # None until the first list
        self.has_mig_manager = False  # NVIDIA's
        self._deleted: dict[str, None] = {}

    def get(self, uid: str) -> Pod | None:
        return (self.by_uid or {}).get(uid)

    def list_uncached(self) -> dict[str, Pod]:
        return {pod.uid: pod for pod in self.informer.list_uncached().values()}

    def is_deleted(self, uid: str) -> bool:
        """Kubelet can know a pod before our watch does, so an uncached list decides for a pod never seen."""
        if self.by_uid is None or uid in self.by_uid:
            return False
        if uid not in self._deleted and uid not in self.list_uncached():
            self._remember_deleted({uid})
        return uid in self._deleted

    def ask_for_retry(self, pod: Pod) -> None:
        """Any change to a pod's annotations makes kubelet try it again at once."""
        body = {"metadata": {"uid": pod.uid, "annotations": {RETRY_ANNOTATION: f"{time.time():.3f}"}}}
        try:
            self._client.request("PATCH", _path(pod), body, content_type=MERGE_PATCH)
        except ApiError as error:
            log.warning(
                "cannot annotate the pod, so kubelet retries it at its own pace", pod=pod.name, error=str(error)
            )

    def evict(self, pod: Pod) -> None:
        evict(self._client, pod)

    def delete_unless_started(self, pod: Pod) -> bool:
        """The API server refuses if the pod changes after we have seen that it has not started."""
        selector = f"metadata.name={pod.name}"
        for current in self._client.get(f"/api/v1/namespaces/{pod.namespace}/pods", fieldSelector=selector)["items"]:
            if (now := pod_from(current)).uid == pod.uid and not (now.has_run or now.ending):
                preconditions = {key: current["metadata"][key] for key in ("uid", "resourceVersion")}
                # A claim keeps its devices while any pod names it, so this pod must go before its replacement comes.
                grace = {"gracePeriodSeconds": 0} if pod.names_a_claim else {}
                self._client.request("DELETE", _path(pod), {"preconditions": preconditions, **grace})
                return True
        return False

    def may_delete(self) -> bool:
        return self._may(verb="delete")

    def may_evict(self) -> bool:
        return self._may(verb="create", subresource="eviction")

    def _may(self, **attributes: str) -> bool:
        review = {"spec": {"resourceAttributes": {"resource": "pods", **attributes}}}
        reply = self._client.request("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(reply["status"]["allowed"])

    def read_job(self, namespace: str, name: str) -> Json:
        return self._client.get(f"/apis/batch/v1/namespaces/{namespace}/jobs/{quote(name, safe='')}")

    def _refresh(self) -> None:
        pods = {pod.uid: pod for pod in (self.informer.objects or {}).values()}
        self._remember_deleted((self.by_uid or {}).keys() - pods.keys())
        self.has_mig_manager = any(pod.is_mig_manager and not pod.finished for pod in pods.values())
        self.by_uid = pods
        self._on_change()

    def _remember_deleted(self, uids: set[str]) -> None:
        if uids:
            self._deleted = dict.fromkeys([*self._deleted, *uids][-MAX_DELETED_PODS:])


class NominatedPods:
    """The pods for which the scheduler is preempting others on this node."""

    def __init__(self, client: Client, node_name: str, on_change: Callable[[], None]) -> None:
        # The API server indexes its watches by nodeName, so the empty one spares it the changes of all bound pods.
        selector = f"spec.nodeName=,status.nominatedNodeName={node_name}"
        self.informer = Informer(client, lambda: "/api/v1/pods", selector, pod_from, on_change)
        self._started = False

    @property
    def by_uid(self) -> Mapping[str, Pod]:
        return self.informer.objects or {}

    def start(self) -> None:
        if not self._started:
            self._started = True
            self.informer.start()


def evict(client: Client, pod: Pod, *, dry_run: bool = False) -> None:
    body = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    client.request("POST", f"{_path(pod)}/eviction", body, {"dryRun": "All"} if dry_run else None)


def _path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"


def read_claim(client: Client, api_version: str, namespace: str, name: str) -> Json | None:
    """None only when the API server says that there is no such claim."""
    path = f"{GROUP}/{api_version}/namespaces/{quote(namespace, safe='')}/resourceclaims/{quote(name, safe='')}"
    try:
        return client.get(path)
    except ApiError as error:
        # A version that is no longer served is a 404 too, but does not name the claim.
        if error.reason == "NotFound" and error.details.get("name") == name:
            return None
        raise
