"""Ask the cluster which API version it serves and which fields of a slice it keeps."""

from typing import Literal

from dra_gpu import DRIVER_NAME
from dra_gpu.core.cdi.runtimes import parse_version
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.view import Features
from dra_gpu.kube.client import ApiError, Client, Json

ApiVersion = Literal["v1", "v1beta2", "v1beta1"]

GROUP = "/apis/resource.k8s.io"
_VERSIONS: tuple[ApiVersion, ...] = ("v1", "v1beta2", "v1beta1")


def api_version(client: Client) -> ApiVersion:
    try:
        served = {entry["version"] for entry in client.get(GROUP)["versions"]}
    except ApiError as error:
        if error.status != 404:
            raise
        served = set()
    for version in _VERSIONS:
        if version in served:
            return version
    raise TemporaryError(
        "the cluster does not serve resource.k8s.io. Use Kubernetes 1.34 or later, or on 1.32 and 1.33 set the feature "
        "gate DynamicResourceAllocation on every component and --runtime-config=resource.k8s.io/v1beta1=true."
    )


def taint_rules_path(client: Client) -> str | None:
    """None if the cluster serves no DeviceTaintRules. Their version differs from that of slices."""
    for version in client.get(GROUP)["versions"]:
        path = f"{GROUP}/{version['version']}"
        if any(resource["name"] == "devicetaintrules" for resource in client.get(path)["resources"]):
            return f"{path}/devicetaintrules"
    return None


def server_version(client: Client) -> tuple[int, int, int]:
    return parse_version(client.get("/version")["gitVersion"]) or (0, 0, 0)


def probe(client: Client, node_name: str) -> Features:
    """The server silently drops the fields of a disabled feature gate, so dry-run a slice and see which remain."""
    version = api_version(client)
    layout: Literal["slice", "pool"] = "slice"
    try:
        kept = _dry_run(client, version, node_name, with_counter_set=True)
    except ApiError as error:
        if error.status != 422:
            raise
        layout = "pool"  # from 1.35 a slice cannot hold both counters and devices
        kept = _dry_run(client, version, node_name, with_counter_set=False)
    return Features(
        api_version=version,
        server_version=server_version(client),
        taints="taints" in kept,
        counters=layout if "consumesCounters" in kept else "none",
        consumable_capacity="allowMultipleAllocations" in kept,
    )


def _dry_run(client: Client, version: ApiVersion, node_name: str, *, with_counter_set: bool) -> Json:
    counters = {"probe": {"value": "1"}}
    fields = {
        "taints": [{"key": f"{DRIVER_NAME}/probe", "effect": "NoSchedule"}],
        "consumesCounters": [{"counterSet": "probe", "counters": counters}],
        "allowMultipleAllocations": True,
    }
    spec: Json = {
        "driver": DRIVER_NAME,
        "nodeName": node_name,
        "pool": {"name": node_name, "generation": 1, "resourceSliceCount": 1},
        "devices": [{"name": "probe", **({"basic": fields} if version == "v1beta1" else fields)}],
    }
    if with_counter_set:
        spec["sharedCounters"] = [{"name": "probe", "counters": counters}]
    body = {"metadata": {"generateName": "probe-"}, "spec": spec}
    query = {"dryRun": "All", "fieldValidation": "Ignore"}
    device: Json = client.request("POST", f"{GROUP}/{version}/resourceslices", body, query)["spec"]["devices"][0]
    return device.get("basic") or device
