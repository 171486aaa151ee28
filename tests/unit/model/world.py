"""The API server, kubelet and the runtime, as far as the driver can see them. Each can lag behind the others."""

import base64
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime

from dra_gpu import DRIVER_NAME
from dra_gpu.core.claims.allocation import ClaimRef
from dra_gpu.core.errors import TemporaryError
from dra_gpu.kube.client import ApiError
from dra_gpu.kubelet.api.device_plugin_pb2 import CDIDevice, ContainerAllocateResponse
from dra_gpu.kubelet.checkpoint import FILE_NAME

NODE, NAMESPACE, RESOURCE = "node", "default", "nvidia.com/gpu"
PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"


@dataclass(frozen=True)
class Claim:
    uid: str
    devices: tuple
    config: tuple = ()

    @property
    def ref(self):
        return ClaimRef(NAMESPACE, self.uid, self.uid)


@dataclass
class Pod:
    uid: str
    claim: Claim | None = None
    ids: tuple = ()  # what kubelet chose for an legacy pod
    endless: bool = False
    priority: int = 0
    controller: str | None = None  # a kind
    owner: str | None = None  # the controller's name and UID, if it has other pods
    job: dict | None = None  # its spec and status
    nominated: bool = False  # and not bound
    static: str | None = None  # "mirrored", or "unlisted" if the API server refuses its mirror pod
    with_init: bool = False  # an init container without GPUs, which starts with the sandbox. Its status lags
    gang: tuple = field(default=(), repr=False, compare=False)  # the pods that must start before it can finish
    deleting: bool = False
    bound_at: int = 0
    cdi_names: list = field(default_factory=list)  # the driver's answer, which kubelet replays
    phase: str | None = "Pending"  # None: deleted
    reason: str = ""  # why it has failed
    has_sandbox: bool = False
    has_ended: bool = False  # kubelet will start nothing more
    devices: list | None = None  # what its running container was given

    @property
    def is_wanted(self):
        return self.phase in ("Pending", "Running")

    @property
    def has_containers(self):
        return bool(self.devices) or (self.with_init and self.has_sandbox)


class World:
    """The driver's client and runtime in one."""

    def __init__(self, folder, plugins_folder=None):
        self.folder, self.plugins_folder = folder, plugins_folder or folder / "plugins"
        self.pods, self.down, self.deleted, self.annotated = [], set(), [], []
        self.before_delete = None  # called with the pod
        self.may_delete = True
        self._count = 0
        for name in "pods", "device-plugins":
            (folder / name).mkdir(parents=True)

    def new_claim(self, *devices, config=()):
        self._count += 1
        return Claim(f"claim-{self._count}", devices, tuple(config))

    def bind(self, **fields):
        self._count += 1
        uid = f"{self._count:032x}" if fields.get("static") else f"pod-{self._count}"
        self.pods.append(Pod(uid, bound_at=self._count, **fields))
        (self.folder / "pods" / self.pods[-1].uid).mkdir()
        return self.pods[-1]

    def stop(self, pod):
        if not pod.has_ended:
            (self.folder / "pods" / pod.uid).rmdir()
        pod.has_sandbox, pod.has_ended, pod.devices = False, True, None

    def write_checkpoint(self):
        """Kubelet forgets a deleted pod even while its container runs."""
        entries = [_checkpoint_entry(pod) for pod in self.pods if pod.ids and pod.cdi_names and pod.phase]
        path = self.folder / "device-plugins" / FILE_NAME
        # The reader goes by size and time, and a test is faster than the filesystem's clock.
        self._count += 1
        path.write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}) + " " * self._count)

    def has_pod(self, uid):
        if "runtime" in self.down:
            raise TemporaryError("the runtime is down")
        return any(pod.uid == uid and pod.has_sandbox for pod in self.pods)

    def running_pods(self):
        if "runtime" in self.down:
            raise TemporaryError("the runtime is down")
        return {pod.uid for pod in self.pods if pod.has_sandbox}

    def has_containers(self, uid):
        return self.has_pod(uid) and any(pod.uid == uid and pod.has_containers for pod in self.pods)

    def request(self, method, path, body=None, query=None, content_type=None):
        if "api" in self.down:
            raise ApiError(503, "the API server is down")
        if path.endswith("/selfsubjectaccessreviews"):
            return {"status": {"allowed": self.may_delete}}
        (pod,) = (pod for pod in self.pods if path == f"{PODS}/{pod.uid}")
        if method == "DELETE" and self.before_delete:
            self.before_delete(pod)
        (self.deleted if method == "DELETE" else self.annotated).append(pod)
        pod.deleting |= method == "DELETE"
        return {}

    def get(self, path, **query):
        if "api" in self.down:
            raise ApiError(503, "the API server is down")
        listed = [pod for pod in self.pods if pod.phase and pod.static != "unlisted"]
        if path == "/api/v1/pods":
            nominated = "nominatedNodeName" in query["fieldSelector"]
            return {"items": [_pod_object(pod) for pod in listed if pod.nominated == nominated]}
        if path == PODS:
            named = [pod for pod in listed if query["fieldSelector"] == f"metadata.name={pod.uid}"]
            return {"items": [_pod_object(pod) for pod in named]}
        name = path.rpartition("/")[2]
        if "/jobs/" in path:
            return {"metadata": {"uid": name}} | next(pod.job for pod in self.pods if pod.uid == name)
        users = [pod for pod in self.pods if pod.claim and pod.claim.uid == name and pod.is_wanted]
        if not users:
            raise ApiError(404, f'resourceclaims "{name}" not found', {"reason": "NotFound", "details": {"name": name}})
        return _claim_object(users[0].claim, users)


def _checkpoint_entry(pod):
    answer = ContainerAllocateResponse(cdi_devices=[CDIDevice(name=name) for name in pod.cdi_names[:1]])
    return {
        "PodUID": pod.uid,
        "ContainerName": "main",
        "ResourceName": RESOURCE,
        "DeviceIDs": {"0": pod.ids},
        "AllocResp": base64.b64encode(answer.SerializeToString()).decode(),
    }


def _pod_object(pod):
    started = [{"containerID": "containerd://1"}] if pod.phase == "Running" else []
    metadata = {"uid": pod.uid, "name": pod.uid, "namespace": NAMESPACE, "resourceVersion": "1"}
    if pod.controller:
        version, name = "batch/v1" if pod.controller == "Job" else "apps/v1", pod.owner or pod.uid
        owner = {"apiVersion": version, "kind": pod.controller, "name": name, "uid": name, "controller": True}
        metadata["ownerReferences"] = [owner]
    if pod.static:
        metadata |= {"uid": f"mirror-{pod.uid}", "annotations": {"kubernetes.io/config.mirror": pod.uid}}
    if pod.deleting:
        metadata["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    bound_at = datetime.fromtimestamp(pod.bound_at, UTC).isoformat()
    scheduled = {"type": "PodScheduled", "status": str(not pod.nominated), "lastTransitionTime": bound_at}
    return {
        "metadata": metadata,
        "spec": {
            "priority": pod.priority,
            "containers": [{"resources": {"limits": {RESOURCE: len(pod.ids)} if pod.ids else {}}}],
            "resourceClaims": [{"resourceClaimName": pod.claim.uid}] if pod.claim else [],
            "restartPolicy": "Always" if pod.endless else "OnFailure",
        },
        "status": {"phase": pod.phase, "reason": pod.reason, "containerStatuses": started, "conditions": [scheduled]},
    }


def _claim_object(claim, users):
    results = [
        {"request": f"request-{number}", "driver": DRIVER_NAME, "pool": NODE, "device": device}
        for number, device in enumerate(claim.devices)
    ]
    return {
        "metadata": {"uid": claim.uid, "name": claim.uid, "namespace": NAMESPACE},
        "status": {
            "allocation": {"devices": {"results": results, "config": list(claim.config)}},
            "reservedFor": [{"resource": "pods", "uid": pod.uid} for pod in users],
        },
    }
