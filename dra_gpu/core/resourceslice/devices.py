"""The devices that claims can be granted on this node."""

from collections.abc import Mapping

from dra_gpu.core.gpu.nvlink import nvlink_domains
from dra_gpu.core.resourceslice.allocatable import AllocatableDevices, Device, allocatable_devices, by_name
from dra_gpu.core.resourceslice.order import ordered_groups
from dra_gpu.core.resourceslice.slice_limits import crashes_on_all
from dra_gpu.core.view import Features, NodeView

_REMEDY = "Stop what has the GPU open, such as DCGM. The other devices return within five minutes."
REFUSED_MODE = {
    True: f"MIG mode could not be turned on, so no partitions are offered. {_REMEDY}",
    False: f"MIG mode could not be turned off, so only partitions are offered. {_REMEDY}",
}
CRASH_RISK = (
    "a claim with `allocationMode: All` crashes this version's scheduler on devices with counters, which "
    "`mig: dynamic` and `shares` bring. Upgrade to Kubernetes 1.35.6 or 1.36.2."
)


def devices_by_gpu(view: NodeView, features: Features) -> list[AllocatableDevices]:
    """In PCI order, except that the GPUs of an NVLink domain are adjacent, so that a `count` gets linked GPUs."""
    return [
        allocatable_devices(
            gpu, view.numbers[gpu.uuid], view.policy(gpu.uuid), features, not view.lacks_limits(gpu.uuid)
        )
        for domain in nvlink_domains(view.inventory.gpus)
        for gpu in domain
    ]


def catalog(view: NodeView, features: Features) -> Mapping[str, Device]:
    """Every device by name, tainted or not. A share by memory has amount 0, as each allocation gives its own."""
    return by_name(devices_by_gpu(view, features))


def warnings(view: NodeView, features: Features) -> tuple[str, ...]:
    """What the policy cannot have, or has at a risk. There is one line for each reason, which names its GPUs."""
    names: dict[str, list[str]] = {}
    for parent in devices_by_gpu(view, features):
        for warning in () if view.awaits_layout(parent.gpu.uuid) else parent.warnings:
            names.setdefault(warning, []).append(parent.name)
        if crashes_on_all(features.server_version) and any(device.consumes for device in parent.devices):
            names.setdefault(CRASH_RISK, []).append(parent.name)
        if (enabled := view.refused_modes.get(parent.gpu.uuid)) is not None:
            names.setdefault(REFUSED_MODE[enabled], []).append(parent.name)
    return tuple(f"{', '.join(gpus)}: {warning}" for warning, gpus in names.items())


def scheduler_order(view: NodeView, features: Features) -> tuple[str, ...]:
    """The UUIDs of all GPUs, starting with the one that the scheduler is most likely to take next."""
    held = {ref.gpu_uuid for entry in view.entries for ref in entry.refs}
    free_before: dict[str, int] = {}  # the fewest free GPUs that any kind of request tries before this one
    for group in ordered_groups(devices_by_gpu(view, features)):
        passed = 0
        for uuid in dict.fromkeys(device.ref.gpu_uuid for device in group):
            free_before[uuid] = min(passed, free_before.get(uuid, passed))
            passed += uuid not in held
    never = [gpu.uuid for gpu in view.inventory.gpus if gpu.uuid not in free_before]
    return (*sorted(free_before, key=free_before.__getitem__), *never)
