"""Asks each dra-gpu pod for its figures, through the API server's proxy, so that no node has to publish any."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from dra_gpu import DRIVER_NAME
from dra_gpu.core.codec import decode
from dra_gpu.core.errors import InputError
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.presence import POD_SELECTOR, is_driver_pod
from dra_gpu.core.usage.top import PATH, NodeFigures
from dra_gpu.explain.snapshot import key_of, name_of
from dra_gpu.explain.top import gpus_by_node, only_of
from dra_gpu.explain.workloads import wants_devices
from dra_gpu.kube.client import ApiError, Client, Json
from dra_gpu.kube.reader import FEW, LIVE_PODS, ClusterReader
from dra_gpu.node.deadline import deadline_at

PARALLEL = 100
# A node gives up on a slow GPU's readings after 3 s, and on its processes after as long again.
NODE_SECONDS = 7.0
ALL_SECONDS = 20.0


@dataclass(frozen=True)
class Top:
    nodes: Mapping[str, NodeFigures]
    namespace: str | None  # the only one that is shown
    notes: Sequence[str]


class TopReader(ClusterReader):
    def __init__(self, client: Client, driver_namespace: str) -> None:
        super().__init__(client)
        self._driver_namespace = driver_namespace
        self._refusal: str | None = None
        self._notes: list[str] = []

    def read(self, namespace: str | None) -> Top:
        """A user who may not list every namespace's pods is shown only those of one that they may list."""
        if (drivers := self._driver_pods()) is None and namespace is None:
            namespace = self._client.namespace
            self._notes.append(f"You may not list pods in all namespaces, so only {namespace} is shown.")
        pods = self._gpu_pods(namespace) if namespace else None
        by_node: dict[str, list[Json]] = defaultdict(list)
        for pod in self._drivers_at_home() if drivers is None else drivers:
            if node := pod["spec"].get("nodeName"):
                by_node[node].append(pod)
        names = {pod["spec"]["nodeName"] for pod in pods} if pods is not None else {*by_node, *self._served_nodes()}
        nodes = self._ask_all({name: by_node[name] for name in sorted(names)})
        if silent := {name for name, node in nodes.items() if node.problem}:
            for name, node in self._without_figures(silent, pods, namespace).items():
                nodes[name] = replace(nodes[name], gpus=node.gpus)
        if namespace:
            nodes = {name: only_of(namespace, node) for name, node in nodes.items()}
        shown = {name: node for name, node in nodes.items() if node.gpus or (node.problem and not namespace)}
        return Top(shown, namespace, self._notes)

    def _gpu_pods(self, namespace: str | None, only: str = "") -> list[Json]:
        if (pods := self._list("Pod", [namespace], fieldSelector=LIVE_PODS + only)) is None:
            raise InputError(f"you may not list pods in namespace {namespace}. Name one of yours with -n.")
        return [pod for pod in pods if pod["spec"].get("nodeName") and wants_devices(pod)]

    def _drivers_at_home(self) -> list[Json]:
        home = self._driver_namespace
        found = self._list("Pod", [home], labelSelector=POD_SELECTOR)
        if not (pods := [*filter(is_driver_pod, found or ())]):
            lacking = (
                f"you may not list pods and get pods/proxy in {home}" if found is None else f"{home} has no dra-gpu"
            )
            self._refusal = f"{lacking}. If dra-gpu runs in another namespace, name it with --driver-namespace."
        return pods

    def _served_nodes(self) -> list[str]:
        if (nodes := self._list("Node")) is None:
            self._notes.append("You may not list nodes, so those without a dra-gpu pod are left out.")
        return [name_of(node) for node in nodes or () if ANNOTATION in node["metadata"].get("annotations", {})]

    def _ask_all(self, drivers: Mapping[str, Sequence[Json]]) -> dict[str, NodeFigures]:
        deadline = time.monotonic() + ALL_SECONDS
        # Kubernetes already knows most of the nodes that will not answer. They go last, and so hold up no other.
        order = sorted(drivers, key=lambda node: not any(map(_is_ready, drivers[node])))
        with ThreadPoolExecutor(PARALLEL) as pool:
            found = dict(zip(order, pool.map(lambda node: self._ask(drivers[node], deadline), order), strict=True))
        return {node: found[node] for node in drivers}

    def _ask(self, pods: Sequence[Json], deadline: float) -> NodeFigures:
        """Of two pods that overlap in an upgrade, the older one leads, and has the idle times."""
        running = [pod for pod in pods if pod.get("status", {}).get("podIP") and _port(pod)]
        running.sort(key=lambda pod: ("deletionTimestamp" in pod["metadata"], pod["metadata"]["creationTimestamp"]))
        problem = "no dra-gpu pod runs there. See `kubectl gpu status`."
        for pod in running:
            if self._refusal or time.monotonic() > deadline:
                problem = f"there was no time to ask within {ALL_SECONDS:g} s, because other nodes did not answer."
                break
            _, namespace, name = key_of(pod)
            try:
                with deadline_at(min(deadline, time.monotonic() + NODE_SECONDS)):
                    answer = self._client.get(f"/api/v1/namespaces/{namespace}/pods/{name}:{_port(pod)}/proxy{PATH}")
                return decode(NodeFigures, answer)
            except ValueError:
                problem = "dra-gpu's answer is unreadable. Use the same release here as in the cluster."
            except ApiError as error:
                problem = _problem(error)
                if error.status == 403:
                    self._refusal = f"you may not get pods/proxy in {namespace}. Ask an administrator for that right."
        return NodeFigures((), self._refusal or problem)

    def _without_figures(
        self, nodes: Collection[str], pods: list[Json] | None, namespace: str | None
    ) -> dict[str, NodeFigures]:
        filters = [f",spec.nodeName={node}" for node in nodes] if len(nodes) <= FEW else [""]
        if pods is None:
            pods = [pod for only in filters for pod in self._gpu_pods(None, only)]
        pods = [pod for pod in pods if pod["spec"]["nodeName"] in nodes]
        claims: list[Json] | None = []
        slices: list[Json] = []
        if pods and (claims := self._list("ResourceClaim", [namespace])) is None:
            self._notes.append("You may not list resourceclaims, so the devices of claims are unknown.")
        for only in filters if claims else ():
            if (found := self._list("ResourceSlice", fieldSelector=f"spec.driver={DRIVER_NAME}{only}")) is None:
                self._notes.append("You may not list resourceslices, so the sizes of devices are unknown.")
                break
            slices += found
        return {node: NodeFigures(gpus) for node, gpus in gpus_by_node(pods, claims, slices, datetime.now(UTC)).items()}


def _is_ready(pod: Json) -> bool:
    return any((c["type"], c["status"]) == ("Ready", "True") for c in pod.get("status", {}).get("conditions", ()))


def _port(pod: Json) -> int | None:
    ports = (port for container in pod["spec"]["containers"] for port in container.get("ports", ()))
    return next((port["containerPort"] for port in ports if port.get("name") == "metrics"), None)


def _problem(error: ApiError) -> str:
    """The same words for every node, so that many make one line."""
    if error.status == 404:
        is_ours = not error.reason  # otherwise it is the API server's, about the pod
        return "dra-gpu is a release without `top`. Upgrade it." if is_ours else "dra-gpu's pod has just gone."
    if error.status in (0, 502, 503, 504):
        return "dra-gpu did not answer. Check the node, and that the API server may reach the pod's port `metrics`."
    return f"asking dra-gpu failed with status {error.status}. See its log."
