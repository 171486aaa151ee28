"""Whether the DeviceClasses exist, and agree with `legacy.mode` on who serves nvidia.com/gpu."""

from http import HTTPStatus

from dra_gpu.core.config.model import Config
from dra_gpu.core.deviceplugin.plan import GPU_RESOURCE
from dra_gpu.core.errors import DraGpuError
from dra_gpu.core.kinds.vfio import VfioHandler
from dra_gpu.core.kube.objects import Json, pod_from
from dra_gpu.core.resourceslice.device_classes import class_specs
from dra_gpu.doctor.facts import NodeFacts
from dra_gpu.doctor.findings import Outcome, Outcomes, Skipped, ok, skipped, warning
from dra_gpu.doctor.state import require_config
from dra_gpu.kube.client import ApiError, Client

FIELD = f"`extendedResourceName: {GPU_RESOURCE}`"


def classes(facts: NodeFacts) -> Outcomes:
    client, features = facts.client, facts.features
    if isinstance(client, DraGpuError) or isinstance(features, DraGpuError):
        raise Skipped("it needs the API server.")
    found = _list(client, f"/apis/resource.k8s.io/{features.api_version}/deviceclasses")
    offers_vfio = isinstance(facts.given_config, Config) and facts.given_config.offers_vfio
    wanted = class_specs().keys() - ([] if offers_vfio else [VfioHandler.device_class])
    if found is not None and (missing := wanted - {each["metadata"]["name"] for each in found}):
        yield warning(
            f"there is no DeviceClass {' or '.join(sorted(missing))}, so claims for it stay pending. Installing or "
            "upgrading the chart creates it, unless nvidiaDeviceClasses is skip."
        )
    yield from extended_resource(client, found, facts.settings.node_name, require_config(facts).legacy_mode)


def extended_resource(client: Client, classes: list[Json] | None, node_name: str, mode: str) -> Outcomes:
    if classes is None:
        yield _by_pods(client, node_name, mode)
        return
    names = [each["metadata"]["name"] for each in classes if each["spec"].get("extendedResourceName") == GPU_RESOURCE]
    if names:
        yield _served(f"the DeviceClass {', '.join(names)} has {FIELD}", mode)
    elif mode == "extendedResource":
        yield warning(
            f"legacy.mode is extendedResource, but no DeviceClass has {FIELD}, so legacy pods stay pending. "
            "Turn on the feature gate DRAExtendedResource, then set that field."
        )
    else:
        yield ok(f"no DeviceClass has {FIELD}.")


def _by_pods(client: Client, node_name: str, mode: str) -> Outcome:
    """dra-gpu's own token may not read DeviceClasses, but the node's pods show what one has done."""
    if (pods := _list(client, "/api/v1/pods", fieldSelector=f"spec.nodeName={node_name}")) is None:
        raise Skipped("this user may list neither DeviceClasses nor pods.")
    if any(GPU_RESOURCE in dict(pod_from(pod).claimed_counts) for pod in pods):
        return _served(f"pods here got their GPUs from a DeviceClass with {FIELD}", mode)
    return skipped(
        f"this user may not list DeviceClasses. No pod here got {GPU_RESOURCE} through one. "
        "For the rest, run the doctor with an administrator's --kubeconfig."
    )


def _served(fact: str, mode: str) -> Outcome:
    if mode == "extendedResource":
        return ok(f"{fact}.")
    effect = "The scheduler can still serve legacy pods, through claims."
    if mode == "shim":
        effect = (
            "While the shim offers no GPU, the scheduler can serve legacy pods through claims. dra-gpu counts them, "
            "but beside them kubelet may reject a legacy pod that loses a race or is bound just as the shim stops."
        )
    remedy = "Remove that field once no other node needs it, or set legacy.mode to extendedResource."
    return warning(f"legacy.mode is {mode}, but {fact}. {effect} {remedy}")


def _list(client: Client, path: str, **query: str) -> list[Json] | None:
    """None if this user may not."""
    try:
        return list(client.get(path, **query)["items"])
    except ApiError as error:
        if error.status == HTTPStatus.FORBIDDEN:
            return None
        raise
