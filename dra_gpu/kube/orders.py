"""How a command finds a node's GPUs and gives orders for them, with the caller's own rights."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.orders import Order, orders
from dra_gpu.core.withdrawal import is_named
from dra_gpu.core.wording import nearest, quoted
from dra_gpu.explain.snapshot import name_of, read_report
from dra_gpu.kube.client import MERGE_PATCH, ApiError, Client, Json
from dra_gpu.kube.reader import NAME

MOST_LISTED = 20


@dataclass(frozen=True)
class NamedGpu:
    name: str
    uuid: str


@dataclass(frozen=True)
class GpuNode:
    """A Node as it was at one moment."""

    node: Json

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def annotations(self) -> Mapping[str, str]:
        found: Mapping[str, str] = self.node["metadata"].get("annotations", {})
        return found

    @property
    def report(self) -> Json:
        """The status annotation. It outlives dra-gpu, so only the echo of an order's ID proves it current."""
        return read_report(self.annotations[ANNOTATION]) if ANNOTATION in self.annotations else {}

    @property
    def gpus(self) -> list[NamedGpu]:
        return [NamedGpu(gpu["name"], gpu["uuid"]) for gpu in self.report.get("gpus", ()) if "uuid" in gpu]

    def require_gpus(self) -> list[NamedGpu]:
        if not (gpus := self.gpus):
            why = self.report.get("problem") or "Check that the node has GPUs, and that dra-gpu runs there."
            raise TemporaryError(f"dra-gpu reports no GPU on {self.name}: {why}")
        return gpus

    def gpu(self, word: str) -> NamedGpu:
        """`word` is a name or a UUID."""
        for gpu in (gpus := self.require_gpus()):
            if is_named(word, gpu.name, gpu.uuid):
                return gpu
        listed = ", ".join(f"{gpu.name} ({gpu.uuid})" for gpu in gpus)
        raise InputError(f"{self.name} has no GPU {quoted(word)}. Its GPUs are {listed}.")

    def report_of(self, gpu: NamedGpu) -> Json:
        return next((each for each in self.report.get("gpus", ()) if each.get("uuid") == gpu.uuid), {})

    def orders_for(self, verb: str, gpu: NamedGpu) -> list[Order]:
        return [order for order in orders(self.annotations, verb) if is_named(order.gpu, gpu.name, gpu.uuid)]


def read_node(client: Client, name: str) -> GpuNode:
    try:
        if re.fullmatch(NAME, name):
            return GpuNode(client.get(f"/api/v1/nodes/{name}"))
    except ApiError as error:
        if error.status != 404:
            raise
    raise InputError(f"the cluster has no node {quoted(name)}. {_valid_nodes(client, name)}")


def write_orders(
    client: Client,
    node: GpuNode,
    give: Iterable[Order] = (),
    remove: Iterable[Order] = (),
    *,
    dry_run: bool = False,
    if_unchanged: bool = False,
) -> GpuNode:
    """All in one patch, which fails if the Node has been replaced since it was read, or with 409 `if_unchanged`."""
    edits = {order.key: None for order in remove} | {order.key: order.value for order in give}
    body = {"metadata": {"uid": node.node["metadata"]["uid"], "annotations": edits}}
    if if_unchanged:
        body["metadata"]["resourceVersion"] = node.node["metadata"]["resourceVersion"]
    query = {"dryRun": "All"} if dry_run else None
    try:
        return GpuNode(client.request("PATCH", f"/api/v1/nodes/{node.name}", body, query, MERGE_PATCH))
    except ApiError as error:
        if error.status != 403:
            raise
        raise TemporaryError(f"{error.message}. Orders for GPUs need the right to patch their Node.") from error


def _valid_nodes(client: Client, word: str) -> str:
    try:
        nodes = map(GpuNode, client.get("/api/v1/nodes")["items"])
    except ApiError:
        return "See `kubectl get nodes`."
    if not (names := sorted(node.name for node in nodes if ANNOTATION in node.annotations)):
        return "dra-gpu reports GPUs on none of its nodes."
    listed = f"The nodes with GPUs are {', '.join(names[:MOST_LISTED])}"
    if len(names) <= MOST_LISTED:
        return f"{listed}."
    guess = f" Did you mean {name}?" if (name := nearest(word, names)) else ""
    return f"{listed} and {len(names) - MOST_LISTED} more.{guess}"
