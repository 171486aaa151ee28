"""What dra-gpu needs to know of a pod, and of its own Node."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.conditions import Condition, own_conditions
from dra_gpu.core.kube.quantity import parse_count

Json = dict[str, Any]  # a Kubernetes object, or a part of one
LEGACY_PREFIX = "nvidia.com/"
# A static pod's copy in the API has a UID of its own; kubelet and the runtime use this one.
_STATIC_UID = "kubernetes.io/config.mirror"
_INDEX_FAILURES = "batch.kubernetes.io/job-index-failure-count"


@dataclass(frozen=True)
class Container:
    name: str
    lasting: bool = True  # False for an init container that is no sidecar
    claims: tuple[tuple[str, str], ...] = ()  # a ResourceClaim's name, and a request's or "" for all


@dataclass(frozen=True)
class Controller:
    kind: str  # with its API group, as in apps/ReplicaSet
    name: str
    uid: str


@dataclass(frozen=True)
class Pod:
    uid: str  # as kubelet knows it
    namespace: str
    name: str
    claims: tuple[str, ...] = ()  # names of ResourceClaims
    legacy_resources: frozenset[str] = frozenset()
    started: bool = False  # some container has been created, so kubelet has prepared its claims
    has_run: bool = False  # it has started, or had before the runtime lost its containers
    finished: bool = False  # kubelet reports a final phase only once every container has stopped
    deleting: bool = False
    extended_claim: str = ""  # the claim through which the scheduler serves its extended resources, if any
    claimed_counts: tuple[tuple[str, int], ...] = ()  # how much of each resource it gets that way
    refused: bool = False  # kubelet could not give it the devices that the scheduler counted on
    legacy_counts: tuple[tuple[str, int], ...] = ()  # how many IDs of each resource kubelet must find for it
    admitted: bool = False
    ending: bool = False  # deleting, finished, or only waiting for kubelet to say so
    endless: bool = False  # its containers restart whenever they exit
    controller: Controller | None = None
    containers: tuple[Container, ...] = ()  # those that ask for some device
    starts_without_gpu: bool = False  # some container can run while it waits for a legacy GPU
    priority: int = 0
    bound_at: float = math.inf  # Unix time
    names_a_claim: bool = False  # rather than a template, so its replacement uses the same claim
    index_failures: int = 0  # earlier tries of its index, in a Job with backoffLimitPerIndex
    mount_paths: frozenset[str] = frozenset()  # where its containers have volumes, normalised
    is_mig_manager: bool = False  # NVIDIA's


def pod_from(pod: Mapping[str, Any]) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    extended = status.get("extendedResourceClaimStatus") or {}
    counts, claimed = _legacy_counts(spec), {each.get("resourceName") for each in extended.get("requestMappings", ())}
    references = [
        *spec.get("resourceClaims", ()),
        *status.get("resourceClaimStatuses", ()),
        extended,
    ]
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    states = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    # Anybody can write the annotation, but a static pod's UID has no dashes, so no pod can pose as another.
    static = re.fullmatch(r"[0-9a-f]{32}", metadata.get("annotations", {}).get(_STATIC_UID, ""))
    return Pod(
        uid=static[0] if static else metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        claims=tuple(dict.fromkeys(r["resourceClaimName"] for r in references if r.get("resourceClaimName"))),
        legacy_resources=frozenset(
            name
            for container in containers
            for name in container.get("resources", {}).get("limits", ())
            if name.startswith(LEGACY_PREFIX)
        ),
        started=any(state.get("containerID") for state in states),
        has_run=any(s.get("containerID") or s.get("restartCount") or s.get("lastState") for s in states),
        finished=status.get("phase") in ("Succeeded", "Failed"),
        deleting="deletionTimestamp" in metadata,
        extended_claim=extended.get("resourceClaimName", ""),
        claimed_counts=tuple((name, count) for name, count in counts if name in claimed),
        refused=status.get("reason") == "UnexpectedAdmissionError",
        legacy_counts=tuple((name, count) for name, count in counts if name not in claimed),
        admitted="startTime" in status,
        ending="deletionTimestamp" in metadata or _will_not_run_again(spec, status),
        endless=spec.get("restartPolicy", "Always") == "Always",
        controller=None if static else controller_of(metadata),
        containers=tuple(_containers(spec, status)),
        starts_without_gpu=_starts_without_gpu(spec),
        priority=spec.get("priority", 0),
        bound_at=_bound_at(status),
        names_a_claim=any(source.get("resourceClaimName") for source in spec.get("resourceClaims", ())),
        index_failures=_count(metadata.get("annotations", {}).get(_INDEX_FAILURES, 0)),
        is_mig_manager=_is_mig_manager(metadata, spec),
        mount_paths=frozenset(
            posixpath.normpath(f"/{mount['mountPath'].lstrip('/')}")
            for container in containers
            for mount in container.get("volumeMounts", ())
        ),
    )


def _starts_without_gpu(spec: Mapping[str, Any]) -> bool:
    """The first init container starts alone. Without one, all containers start together."""
    first = spec.get("initContainers", ())[:1] or spec["containers"]
    return not all(_legacy_counts({"containers": [container]}) for container in first)


def controller_of(metadata: Mapping[str, Any]) -> Controller | None:
    owner = next((owner for owner in metadata.get("ownerReferences", ()) if owner.get("controller")), None)
    return owner and Controller(
        f"{owner['apiVersion'].rpartition('/')[0]}/{owner['kind']}", owner["name"], owner["uid"]
    )


def _bound_at(status: Mapping[str, Any]) -> float:
    for condition in status.get("conditions", ()):
        if (condition["type"], condition["status"]) == ("PodScheduled", "True") and condition.get("lastTransitionTime"):
            return datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()
    return math.inf


def _containers(spec: Mapping[str, Any], status: Mapping[str, Any]) -> Iterator[Container]:
    sources = [*spec.get("resourceClaims", ()), *status.get("resourceClaimStatuses", ())]
    claims = {source.get("name"): source["resourceClaimName"] for source in sources if source.get("resourceClaimName")}
    extended = status.get("extendedResourceClaimStatus") or {}
    for kind in ("initContainers", "containers"):
        for container in spec.get(kind, ()):
            name, resources = container.get("name", ""), container.get("resources", {})
            wanted = [use for use in resources.get("claims", ()) if use["name"] in claims]
            uses = [(claims[use["name"]], use.get("request", "")) for use in wanted]
            mappings = [each for each in extended.get("requestMappings", ()) if each["containerName"] == name]
            uses += [(extended["resourceClaimName"], each["requestName"]) for each in mappings]
            if uses or any(limit.startswith(LEGACY_PREFIX) for limit in resources.get("limits", ())):
                yield Container(name, kind == "containers" or container.get("restartPolicy") == "Always", tuple(uses))


def _is_mig_manager(metadata: Mapping[str, Any], spec: Mapping[str, Any]) -> bool:
    """Any tenant can copy its label or image, but whoever may run a privileged pod has the node anyway."""
    labelled = metadata.get("labels", {}).get("app") == "nvidia-mig-manager"
    privileged = (each for each in spec["containers"] if each.get("securityContext", {}).get("privileged"))
    return any(labelled or "/k8s-mig-manager" in each.get("image", "") for each in privileged)


def _legacy_counts(spec: Mapping[str, Any]) -> tuple[tuple[str, int], ...]:
    """The most that its containers hold at one time. An ordinary init container passes its IDs on."""
    containers = [(each, each.get("restartPolicy") == "Always") for each in spec.get("initContainers", ())]
    kept: dict[str, int] = {}
    most: dict[str, int] = {}
    for container, keeps in [*containers, *((each, True) for each in spec["containers"])]:
        for name, limit in container.get("resources", {}).get("limits", {}).items():
            if name.startswith(LEGACY_PREFIX) and (count := _count(limit)):
                most[name] = max(most.get(name, 0), kept.get(name, 0) + count)
                kept[name] = kept.get(name, 0) + count * keeps
    return tuple(most.items())


def _count(limit: object) -> int:
    """One tenant's absurd number must not keep us from reading the node's pods. Kubelet will refuse that pod."""
    try:
        return parse_count(str(limit))
    except InputError:
        return 0


def _will_not_run_again(spec: Mapping[str, Any], status: Mapping[str, Any]) -> bool:
    exits = [each.get("state", {}).get("terminated") for each in status.get("containerStatuses", ())]
    policy = spec.get("restartPolicy")
    final = [end and (policy == "Never" or (policy == "OnFailure" and end.get("exitCode") == 0)) for end in exits]
    return status.get("phase") in ("Succeeded", "Failed") or (bool(final) and all(final))


@dataclass(frozen=True)
class Node:
    uid: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    capacity: Mapping[str, str]
    allocatable: Mapping[str, str]
    cordoned: bool
    kubelet_version: str
    ready: bool = True
    conditions: Mapping[str, Condition] = field(default_factory=dict)  # only dra-gpu's own


def node_from(node: Mapping[str, Any]) -> Node:
    metadata, status = node["metadata"], node.get("status", {})
    return Node(
        uid=metadata["uid"],
        labels=metadata.get("labels", {}),
        annotations=metadata.get("annotations", {}),
        capacity=status.get("capacity", {}),
        allocatable=status.get("allocatable", {}),
        cordoned=node.get("spec", {}).get("unschedulable", False),
        kubelet_version=status.get("nodeInfo", {}).get("kubeletVersion", ""),
        ready=all(each["status"] == "True" for each in status.get("conditions", ()) if each["type"] == "Ready"),
        conditions=own_conditions(status),
    )
