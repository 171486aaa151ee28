"""The extended resource limits of legacy pods, such as `nvidia.com/gpu: 1`."""

import functools
import json
from collections import Counter, defaultdict
from dataclasses import replace

from dra_gpu import DRIVER_NAME
from dra_gpu.explain.device_index import DeviceIndex
from dra_gpu.explain.findings import some
from dra_gpu.explain.request_trace import RequestTrace, Step, trace_request
from dra_gpu.explain.snapshot import Json, amount, name_of
from dra_gpu.explain.workloads import CLASS_RESOURCE, Claim, Request, Workload, limits_of


class Limits:
    def __init__(self, device_index: DeviceIndex) -> None:
        self.device_index, self.snapshot = device_index, device_index.snapshot
        self.trace = functools.cache(self._trace)

    @functools.cached_property
    def _users(self) -> dict[tuple[str, str], Counter[str]]:
        """By resource and node: how many each pod takes."""
        users: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for pod in self.snapshot.all("Pod"):
            if pod["spec"].get("nodeName") and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
                for name, count in limits_of(pod["spec"]).items():
                    users[name, pod["spec"]["nodeName"]][f"{pod['metadata'].get('namespace')}/{name_of(pod)}"] = count
        return users

    def advertised(self) -> list[str]:
        names = (name for node in self.snapshot.nodes.values() for name in node.get("status", {}).get("capacity", {}))
        return sorted({name for name in names if "nvidia" in name})

    def holders(self, resource: str, nodes: list[str]) -> list[str]:
        pods = [pod for node in nodes for pod in self._users.get((resource, node), ())]
        pools = {(DRIVER_NAME, node) for node in nodes}
        return pods + [
            f"{user} (dra)" for device in self.device_index.devices if device.pool in pools for user in device.users
        ]

    def legacy_gpus(self, node: str, resource: str) -> list[Json]:
        """The GPUs behind a resource. An earlier release does not say which they are."""
        gpus = self.snapshot.reports.get(node, {}).get("gpus", ())
        return [gpu for gpu in gpus if resource in gpu.get("resources", [resource])]

    def excluded(self, node: str) -> list[str]:
        gpus = self.snapshot.reports.get(node, {}).get("gpus", ())
        return [f"{node}/{gpu['name']}" for gpu in gpus if "legacy" not in gpu.get("apis", ["legacy"])]

    def faults(self, node: str, resource: str) -> list[tuple[str, Json]]:
        """For each GPU that is off offer, the first reason. Legacy pods need no CDI."""
        obstacles, found = self.snapshot.reports.get(node, {}).get("obstacles", ()), []
        for gpu in self.legacy_gpus(node, resource):
            faults = [fault for fault in gpu.get("faults", ()) if fault["kind"] != "no-cdi"]
            faults += [each | {"withdrawn": True} for each in gpu.get("withdrawals", ())]
            faults += [{"kind": "tainted", "message": "", "rule": rule} for rule in gpu.get("taintRules", ())]
            faults += [each for each in obstacles if gpu["name"] in each.get("withheld", {}).get(resource, ())]
            found += [(f"{node}/{gpu['name']}", fault) for fault in faults[:1]]
        return found

    def _trace(self, resource: str, count: int) -> RequestTrace:
        listed, healthy, free = {}, {}, {}
        for name, node in self.snapshot.nodes.items():
            status = node.get("status", {})
            total, allocatable = (
                int(amount(status.get(key, {}).get(resource, 0))) for key in ("capacity", "allocatable")
            )
            if not total:
                continue
            # dra-gpu lowers allocatable for claims as well as for faults. Only its report tells them apart.
            gpus = len(self.legacy_gpus(name, resource))
            lost = -(-total * len(self.faults(name, resource)) // gpus) if gpus else total
            listed[name], healthy[name] = total, max(allocatable, total - lost)
            free[name] = max(0, allocatable - self._users.get((resource, name), Counter()).total())
        faults = some(f"{gpu} {fault['kind']}" for name in listed for gpu, fault in self.faults(name, resource))
        holders = some(self.holders(resource, [name for name in listed if free[name] < healthy[name]]))
        steps = [Step("class", resource, listed), Step("health", faults, healthy), Step("in use", holders, free)]
        return RequestTrace(None, Request(resource, resource, count), steps)

    def as_claims(self, workload: Workload) -> Workload:
        """Turn into a claim each limit that a DeviceClass serves, or that only the slices can tell about."""
        requests = {name: found for name, count in workload.limits.items() if (found := self._request(name, count))}
        if not requests:
            return workload
        claim = Claim(("limits", workload.key[1], "limits"), tuple((request,) for request in requests.values()))
        limits = {name: count for name, count in workload.limits.items() if name not in requests}
        return replace(workload, claims=(*workload.claims, claim), limits=limits)

    def _request(self, resource: str, count: int) -> Request | None:
        if resource.startswith(CLASS_RESOURCE):
            return Request(resource, resource.removeprefix(CLASS_RESOURCE), count)
        for name, spec in self.snapshot.classes.items():
            if spec.get("extendedResourceName") == resource:
                return self._through_class(Request(resource, name, count, not_on=self._counted_on(resource)))
        if "Node" in self.snapshot.objects:
            return None
        if (profile := resource.removeprefix("nvidia.com/mig-")) != resource:
            test = f"device.attributes['{DRIVER_NAME}'].profile.replace('+', '.') == {json.dumps(profile)}"
            return Request(resource, "mig.nvidia.com", count, (test,))
        return Request(resource, DRIVER_NAME, count) if resource == "nvidia.com/gpu" else None

    def _counted_on(self, resource: str) -> frozenset[str]:
        """The nodes where the scheduler goes by allocatable and makes no claim. On 1.34 it does so even for 0."""
        zero_counts = self.snapshot.version is not None and not self.snapshot.since(1, 35)
        shown = {name: node.get("status", {}).get("allocatable", {}) for name, node in self.snapshot.nodes.items()}
        return frozenset(
            name for name, has in shown.items() if resource in has and (zero_counts or amount(has[resource]))
        )

    def _through_class(self, request: Request) -> Request | None:
        """None if allocatable tells more: it has room, or no node that would get a claim has enough devices."""
        counted = self.trace(request.name, request.count or 1)
        if counted.nodes_after(counted.steps[-1]):
            return None
        claimed = trace_request(self.device_index, Claim(("limits", "", "limits"), ((request,),)), request)
        return None if request.not_on and not claimed.nodes_after(claimed.suitable) else request
