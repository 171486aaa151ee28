"""Each node's GPUs, with their health and holders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dra_gpu import DRIVER_NAME
from dra_gpu.core.kube.presence import Presence
from dra_gpu.core.withdrawal import GPU_CORDONED
from dra_gpu.explain.device_index import HELD_TAINT, Device, DeviceIndex, Holder
from dra_gpu.explain.gpu_states import OK, UNKNOWN, UNWATCHED, NodeConditions, gpu_states
from dra_gpu.explain.nodes import CORDON, taint_text, untolerated
from dra_gpu.explain.request_trace import is_ours
from dra_gpu.explain.snapshot import Json, Snapshot, amount
from dra_gpu.explain.waiting import WaitingPod, waiting_pods
from dra_gpu.explain.withdrawals import unanswered_cordons

USUAL_SLICES = 8
# By these, the GPU Operator and Node Feature Discovery say that a node has NVIDIA's hardware.
GPU_LABELS = ("nvidia.com/gpu.present", "feature.node.kubernetes.io/pci-10de.present")


@dataclass(frozen=True)
class Part:
    """Something held, or a partition that exists and is free."""

    device: str
    type: str  # gpu, mig or share
    holder: Holder | None
    profile: str | None = None
    start: int | None = None  # of a partition, in memory slices
    size: int | None = None
    fraction: float | None = None  # of a share
    count: int = 1  # how many replicas it stands for


@dataclass(frozen=True)
class GpuUsage:
    name: str
    index: int | None  # nvidia-smi's
    uuid: str | None
    product: str | None
    memory_slices: int
    faults: list[Json]  # each with a kind and a message
    parts: list[Part]
    states: tuple[str, ...]  # see gpu_states
    all_holders_known: bool  # otherwise the rest of it may not be free
    withdrawals: Sequence[Json] = ()  # each with a kind and a message. An idle GPU is not watched meanwhile

    @property
    def healthy(self) -> bool | None:
        return False if self.faults else None if self.withdrawals or {*self.states} & {*UNWATCHED} else True

    def out_of_date(self) -> "GpuUsage":
        states = (UNKNOWN, *(state for state in self.states if state not in (OK, UNKNOWN)))
        return replace(self, states=states, all_holders_known=False)


@dataclass(frozen=True)
class NodeUsage:
    name: str
    presence: Presence
    problems: list[str]
    warnings: list[str]
    gpus: list[GpuUsage]
    gpu_count: int  # including those that a namespace's view leaves out
    waiting: list[WaitingPod]

    def out_of_date(self) -> "NodeUsage":
        presence = replace(self.presence, state="unknown")
        return replace(self, presence=presence, gpus=[gpu.out_of_date() for gpu in self.gpus])


def usage(snapshot: Snapshot, namespace: str | None = None) -> list[NodeUsage]:
    """With a namespace, only the GPUs that it holds some of."""
    device_index = DeviceIndex(snapshot)
    devices: dict[str, dict[str, list[Device]]] = defaultdict(lambda: defaultdict(list))
    unpublished = [
        Device((driver, pool), "", {"name": name}, [pool], holders=holders)
        for (driver, pool, name), holders in device_index.unpublished_holders.items()
    ]
    for device in device_index.devices + unpublished:
        if device.pool[0] == DRIVER_NAME and not device.reasons:  # the report itself tells of those
            devices[device.pool[1]][device.gpu].append(device)
    names = sorted({*devices, *snapshot.reports, *_never_served(snapshot)}, key=_natural)
    nodes = (_node(device_index, name, devices[name], namespace) for name in names)
    return [node for node in nodes if node.gpus or node.waiting or not namespace]


def _never_served(snapshot: Snapshot) -> list[str]:
    """Nodes that may have GPUs which dra-gpu has not come to report."""
    return [
        name
        for name, node in snapshot.nodes.items()
        if name in snapshot.driver_pods_by_node or "true" in map(node["metadata"].get("labels", {}).get, GPU_LABELS)
        if name not in snapshot.reports and snapshot.presence(name).is_down
    ]


def _node(device_index: DeviceIndex, name: str, devices: dict[str, list[Device]], namespace: str | None) -> NodeUsage:
    snapshot = device_index.snapshot
    conditions, report = NodeConditions.of(snapshot, name), snapshot.reports.get(name, {})
    reported = {gpu["name"]: gpu for gpu in report.get("gpus", ())}
    names = sorted({*devices, *reported}, key=_natural)
    gpus = [_gpu(device_index, conditions, gpu, devices[gpu], reported.get(gpu, {})) for gpu in names]
    if namespace:
        gpus = [gpu for gpu in gpus if any(p.holder and p.holder.namespace == namespace for p in gpu.parts)]
    waiting = [pod for pod in waiting_pods(snapshot, name) if not namespace or pod.namespace == namespace]
    cordons = list(unanswered_cordons(name, snapshot.nodes.get(name, {}), report))
    if conditions.presence.state == "gone":  # it will have other things to say when it is back
        report, waiting = {}, []
    problems = _problems(conditions, report, (DRIVER_NAME, name) in device_index.pools.incomplete)
    warnings = [*cordons, *report.get("warnings", ())]
    return NodeUsage(name, conditions.presence, problems, warnings, gpus, len(names), waiting)


def _natural(name: str) -> list[str]:
    return [word.zfill(20) if word.isdigit() else word for word in re.split(r"([0-9]+)", name)]


def _problems(node: NodeConditions, report: Json, is_incomplete: bool) -> list[str]:
    problems = [
        node.presence.state != "serving" and node.presence.reason,
        report.get("problem"),
        node.presence.state == "serving" and not report and "dra-gpu has not reported on its GPUs. See its log.",
        *(f"it offers no {' or '.join(each['withheld'])}: {each['message']}" for each in node.obstacles),
        *(
            "the node is cordoned" if taint["key"] == CORDON["key"] else f"the node has the taint {taint_text(taint)}"
            for taint in node.taints
        ),
        is_incomplete and "only some of its slices are published",
    ]
    return list(dict.fromkeys(problem for problem in problems if problem))


def _gpu(device_index: DeviceIndex, node: NodeConditions, name: str, devices: list[Device], report: Json) -> GpuUsage:
    def first(*attributes: str) -> str | None:
        return next((str(value) for key in attributes for device in devices if (value := device.value(key))), None)

    slices = report.get("memorySlices") or USUAL_SLICES
    parts = [_part(device, holder, devices, slices) for device in devices for holder in device.holders]
    parts += [_part(device, None, devices, slices) for device in devices if _is_free_partition(device)]
    # Nobody takes an ended pod out of the report of a dra-gpu that has gone.
    pods_decide = node.presence.state == "gone" and device_index.snapshot.driver_pods is not None
    for held in report.get("held", ()):
        if pods_decide and device_index.snapshot.pods_by_uid.keys().isdisjoint(held.get("pods", ())):
            continue
        named = re.search(r"mig-([0-9]\S*?gb[\w.+-]*)", held.get("device", ""))
        holder, where = device_index.legacy_holder(held), (held.get("start"), held.get("size"))
        device, count = held.get("device", name), held.get("count", 1)
        parts.append(Part(device, held["type"], holder, named and named[1], *where, count=count))
    parts.sort(key=lambda part: part.start or 0)
    uuid, product = report.get("uuid") or first("parentUUID", "uuid"), report.get("product") or first("productName")
    withdrawals = [{"kind": each["kind"], "message": each["message"]} for each in report.get("withdrawals", ())]
    not_faults = [GPU_CORDONED, *node.obstacle_kinds(name), *(each["kind"] for each in withdrawals)]
    faults = _faults(devices, report, not_faults)
    is_held = any(part.holder and not part.holder.admin for part in parts)
    states = gpu_states(node, name, devices, report, faults, is_held)
    known = node.knows_all_holders(states)
    return GpuUsage(name, report.get("index"), uuid, product, slices, faults, parts, states, known, withdrawals)


def _is_free_partition(device: Device) -> bool:
    """One that dra-gpu would create on demand has no UUID yet."""
    return "-mig-" in device.name and bool(device.value("uuid")) and not (device.users or device.taints)


def _faults(devices: list[Device], report: Json, not_faults: list[str]) -> list[Json]:
    faults = {fault["kind"]: fault["message"] for fault in report.get("faults", ())}
    for taint in untolerated((taint for device in devices for taint in device.taints), []):
        if taint["key"] != HELD_TAINT:
            kind = taint["key"].partition("/")[2] if is_ours(taint) else "tainted"
            faults.setdefault(kind, f"it has the taint {taint_text(taint)}")
    for rule in report.get("taintRules", ()):  # a GPU that is only for legacy pods is in no slice
        faults.setdefault("tainted", f"the DeviceTaintRule {rule} taints it")
    return [{"kind": kind, "message": message} for kind, message in faults.items() if kind not in not_faults]


def _part(device: Device, holder: Holder | None, siblings: list[Device], slices: int) -> Part:
    memory = amount(device.value("memory", "capacity") or 0)
    if place := re.search(r"-mig-.*?-[0-9]+-([0-9]{1,2})(?:-[0-9]+)?$", device.name):
        # A static partition lists its slices. Among on-demand ones, the largest is the whole GPU.
        listed = sum(key.startswith("memorySlice") for key in device.entry.get("capacity", ()))
        whole = max(amount(sibling.value("memory", "capacity") or 0) for sibling in siblings)
        size = listed or (max(1, round(slices * memory / whole)) if whole else 1)
        return Part(device.name, "mig", holder, device.value("profile"), int(place[1]), size)
    if "-share-" in device.name:
        total = re.search(r"-of-([1-9][0-9]*)$", device.name)
        taken = amount(holder.consumed.get("memory", 0)) if holder else 0
        return Part(device.name, "share", holder, fraction=1 / int(total[1]) if total else float(taken / (memory or 1)))
    return Part(device.name, "vfio" if "-vfio-" in device.name else "gpu", holder)
