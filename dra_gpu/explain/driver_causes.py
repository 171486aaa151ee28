"""What dra-gpu would refuse on a node after the scheduler has chosen it. The rules are the daemon's own."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from dra_gpu import DRIVER_NAME
from dra_gpu.core.claims.mps_reach import require_one_daemon_per_request, unreachable_devices
from dra_gpu.core.claims.opaque_config import KIND_FOR, ConfigTarget, sharing_for
from dra_gpu.core.deviceplugin.plan import GPU_RESOURCE
from dra_gpu.core.deviceplugin.request_size import require_one_daemon, require_one_replica
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.share_sizes import require_usable_limit
from dra_gpu.core.gpu.sharing import Mps, Sharing
from dra_gpu.explain.container_causes import claim_uses
from dra_gpu.explain.device_index import Device
from dra_gpu.explain.findings import Cause, Unchecked, sentence, some
from dra_gpu.explain.limits import Limits
from dra_gpu.explain.request_trace import is_ours
from dra_gpu.explain.search import Pick
from dra_gpu.explain.snapshot import Json, Snapshot, amount
from dra_gpu.explain.workloads import Claim, Workload, container_limits, containers_of, devices_of


def driver_state(snapshot: Snapshot, node: str) -> Iterator[Cause | Unchecked]:
    """Nothing for a node that dra-gpu serves, or on which it has left no trace."""
    if node not in snapshot.reports and node not in snapshot.driver_pods_by_node:
        return
    found = snapshot.presence(node)
    if found.state == "gone":
        yield Cause("no-driver", f"Nothing serves the GPUs of {node}: {found.reason}.", found.remedy)
    elif found.state == "unready" or (found.state == "unknown" and snapshot.now):
        remedy = snapshot.reports.get(node, {}).get("problem") or found.remedy or "Run `dra-gpu doctor` on that node."
        yield Unchecked(f"whether dra-gpu serves {node}, as {found.reason}", sentence(remedy))


def obstacle(snapshot: Snapshot, node: str, kind: str, gpu: str) -> str | None:
    found = snapshot.reports.get(node, {}).get("obstacles", ())
    return next((each["message"] for each in found if each["kind"] == kind and gpu in each.get("gpus", ())), None)


def refusals(limits: Limits, workload: Workload, node: str, picks: Sequence[Pick]) -> Iterator[Cause | Unchecked]:
    snapshot, ours = limits.snapshot, [pick for pick in picks if _is_our_device(pick.device)]
    if ours or workload.limits:
        yield from driver_state(snapshot, node)
    yield from _tolerated_faults(node, ours)
    yield from configured(snapshot, workload, node, ours)
    yield from _legacy_requests(limits, workload, node)
    yield from _both_apis(limits, workload, node, ours)


def _is_our_device(device: Device) -> bool:
    return device.pool[0] == DRIVER_NAME and device.value("type") in KIND_FOR


def _tolerated_faults(node: str, picks: Iterable[Pick]) -> Iterator[Cause]:
    for pick in picks:
        kinds = {taint["key"].partition("/")[2] for taint in pick.device.taints if is_ours(taint)}
        for fault in () if pick.request.admin else pick.device.report.get("faults", ()):
            if fault["kind"] in kinds:
                summary = f"Its tolerations would get it {node}/{pick.device.name}, which is out of service"
                yield Cause("unhealthy", f"{summary}: {fault['message']}", "Remove the toleration from the request.")
        if "held" in kinds and not pick.request.admin:
            summary = f"Its tolerations would get it {node}/{pick.device.name}, which another pod holds."
            yield Cause("in-use", summary, "It would wait on that node. Remove the toleration from the request.")


def configured(snapshot: Snapshot, workload: Workload, node: str, picks: Sequence[Pick]) -> Iterator[Cause]:
    """What follows from the opaque configs, and from shares under MPS."""
    sharing: dict[Pick, Sharing] = {}
    picks = [pick for pick in picks if _is_our_device(pick.device)]
    for claim in dict.fromkeys(pick.claim for pick in picks):
        try:
            sharing |= _sharing(snapshot, claim, [pick for pick in picks if pick.claim is claim])
        except InputError as error:
            problem = str(error).replace("status.allocation.", "")
            yield Cause("bad-config", f"dra-gpu would refuse {claim.key[2]}: {problem}", "Correct the manifest.")
    for container in containers_of(workload.spec):
        uses = {(workload.by_use.get(use["name"]), use.get("request", "")) for use in claim_uses(container)}
        own = [
            each
            for pick, each in sharing.items()
            if not pick.request.admin and {(pick.claim, ""), (pick.claim, pick.request.name.partition("/")[0])} & uses
        ]
        if warning := unreachable_devices(container.get("name", ""), own):
            yield Cause("bad-config", warning, "Correct the manifest.")
    for pick, each in sharing.items():
        if each.mps and (why := obstacle(snapshot, node, "no-mps", pick.device.gpu)):
            yield Cause("no-mps", f"Claim {pick.claim.key[2]} needs MPS, which {node} cannot run.", sentence(why))
        if (
            each.time_slice
            and not workload.is_bound
            and (why := obstacle(snapshot, node, "no-time-slice", pick.device.gpu))
        ):
            summary = f"Claim {pick.claim.key[2]} sets a time slice, which {node} cannot do."
            yield Cause("prepare-failed", summary, sentence(why))


def _sharing(snapshot: Snapshot, claim: Claim, picks: Sequence[Pick]) -> dict[Pick, Sharing]:
    configs = _configs(snapshot, claim, picks)
    targets = [
        ConfigTarget(
            pick.request.name,
            pick.device.value("type"),
            pick.device.value("uuid") or pick.device.name,
            pick.request.admin,
            _compute_capability(pick.device),
        )
        for pick in picks
    ]
    # The daemon reads plain JSON, so we pass that.
    asked = sharing_for(claim.key[2], json.loads(json.dumps(configs)), targets)
    _require_usable_limits(picks)
    found = {}
    for pick, sharing in zip(picks, asked, strict=True):
        is_enforced = "mps" in str(pick.device.value("enforcement")) and not pick.request.admin
        found[pick] = Sharing(mps=Mps(pick.device.gpu, None, None)) if is_enforced else sharing
    require_one_daemon_per_request([(pick.request.name, sharing) for pick, sharing in found.items()])
    return found


def _require_usable_limits(picks: Sequence[Pick]) -> None:
    sizes: Counter[str] = Counter()
    for pick in picks:
        whole = pick.device.entry.get("capacity", {}).get("memory", {}).get("value")
        if whole and "cgroup" in str(pick.device.value("enforcement")) and not pick.request.admin:
            sizes[pick.device.gpu] += int(
                amount(pick.request.capacity.get("memory", whole) if pick.device.shared else whole)
            )
    for gpu, size in sizes.items():
        require_usable_limit(size, gpu)


def _configs(snapshot: Snapshot, claim: Claim, picks: Sequence[Pick]) -> list[Json]:
    """As the scheduler copies them into an allocation, except that the claim's keep their positions."""
    if claim.allocation:
        return list(claim.allocation.get("devices", {}).get("config", ()))
    return [*devices_of(claim.source).get("config", ()), *class_configs(snapshot, picks)]


def class_configs(snapshot: Snapshot, picks: Sequence[Pick]) -> list[Json]:
    return [
        config | {"source": "FromClass", "requests": [request.name]}
        for request in dict.fromkeys(pick.request for pick in picks)
        for config in snapshot.classes.get(request.device_class, {}).get("config", ())
    ]


def _compute_capability(device: Device) -> tuple[int, int] | None:
    major, _, rest = str(device.value("cudaComputeCapability")).partition(".")
    minor = rest.partition(".")[0]
    return (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else None


def _legacy_requests(limits: Limits, workload: Workload, node: str) -> Iterator[Cause | Unchecked]:
    rules = limits.snapshot.reports.get(node, {}).get("replicas", {})
    asked = (each for container in containers_of(workload.spec) for each in container_limits(container).items())
    for resource, count in asked:
        rule = rules.get(resource, {}) if resource in workload.limits else {}
        try:
            if rule.get("onePerRequest"):
                require_one_replica(resource, count)
            if rule.get("perMpsDaemon"):
                require_one_daemon(resource, count, -(-count // rule["perMpsDaemon"]))
        except InputError as error:
            yield Cause("admission-failed", f"dra-gpu on {node} would refuse it: {error}", "Correct the manifest.")
        if count > 1 and rule.get("perMpsDaemon") and limits.holders(resource, [node]):
            what = f"whether one GPU of {node} has {count} {resource} free, as a container under MPS reaches only one"
            yield Unchecked(what, "Ask for 1.")


def _both_apis(limits: Limits, workload: Workload, node: str, picks: Sequence[Pick]) -> Iterator[Cause]:
    """The scheduler counts the two apart, so it can promise one GPU to a pod's claim and to its limit."""
    count = workload.limits.get(GPU_RESOURCE)
    offered = [gpu["name"] for gpu in limits.legacy_gpus(node, GPU_RESOURCE)]
    if not (count and offered and picks):
        return
    claimed = Counter(pick.device.gpu for pick in picks if not pick.request.admin and pick.device.gpu in offered)
    listed, *_, free = (step.left.get(node, 0) for step in limits.trace(GPU_RESOURCE, count).steps)
    is_whole = all(pick.device.value("type") == "gpu" for pick in picks)
    if is_whole and free - len(claimed) * (listed // len(offered)) < count:
        summary = f"Its claims would take {some(claimed, 8)} of {node}, and leave too few for its {GPU_RESOURCE} limit."
        yield Cause("in-use", summary, "It would be given the same GPU twice. Ask for GPUs through one API only.")
