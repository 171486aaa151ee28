"""The devices that claims can be granted on this node."""

from collections.abc import Mapping

from dra_gpu.core.device_order import ordered_runs
from dra_gpu.core.memo import remember_last
from dra_gpu.core.menu import Device, Menu, by_name, menu_for
from dra_gpu.core.nvlink import nvlink_domains
from dra_gpu.core.slice_limits import crashes_on_all
from dra_gpu.core.view import Features, NodeView

__all__ = ["Device", "catalog", "menus", "scheduler_order", "warnings"]

_REMEDY = "Stop what has the GPU open, such as DCGM. The offer returns within five minutes."
REFUSED_MODE = {
    True: f"MIG mode could not be turned on, so no partitions are offered. {_REMEDY}",
    False: f"MIG mode could not be turned off, so only partitions are offered. {_REMEDY}",
}
CRASH_RISK = (
    "a claim with `allocationMode: All` crashes this version's scheduler on devices with counters, which "
    "`mig: dynamic` and `shares` bring. Upgrade to Kubernetes 1.35.6 or 1.36.2."
)


def menus(view: NodeView, features: Features) -> list[Menu]:
    """One for each GPU, in PCI order, except that linked GPUs stand together so that a `count` gets neighbours."""
    return _menus(view.at_rest, features)


@remember_last
def _menus(view: NodeView, features: Features) -> list[Menu]:
    return [
        menu_for(gpu, view.numbers[gpu.uuid], view.policy(gpu.uuid), features)
        for domain in nvlink_domains(view.inventory.gpus)
        for gpu in domain
    ]


def catalog(view: NodeView, features: Features) -> Mapping[str, Device]:
    """Every device by name, hidden or not. A share by memory has amount 0: each allocation says its own."""
    return by_name(menus(view, features))


def warnings(view: NodeView, features: Features) -> tuple[str, ...]:
    """What the policy asks for in vain, or at a risk: a line for each reason, naming all its GPUs."""
    names: dict[str, list[str]] = {}
    for menu in menus(view, features):
        for refusal in menu.refusals:
            names.setdefault(refusal, []).append(menu.name)
        if crashes_on_all(features.server_version) and any(device.consumes for device in menu.devices):
            names.setdefault(CRASH_RISK, []).append(menu.name)
        if (enabled := view.refused_modes.get(menu.gpu.uuid)) is not None:
            names.setdefault(REFUSED_MODE[enabled], []).append(menu.name)
    return tuple(f"{', '.join(gpus)}: {refusal}" for refusal, gpus in names.items())


def scheduler_order(view: NodeView, features: Features) -> tuple[str, ...]:
    """The UUIDs of all GPUs, starting with the one that the scheduler is most likely to take next."""
    held = {portion.gpu_uuid for holding in view.holdings for portion in holding.portions}
    free_before: dict[str, int] = {}  # the fewest free GPUs that any kind of request tries before this one
    for run in ordered_runs(menus(view, features)):
        passed = 0
        for uuid in dict.fromkeys(device.portion.gpu_uuid for device in run):
            free_before[uuid] = min(passed, free_before.get(uuid, passed))
            passed += uuid not in held
    never = [gpu.uuid for gpu in view.inventory.gpus if gpu.uuid not in free_before]
    return (*sorted(free_before, key=free_before.__getitem__), *never)
