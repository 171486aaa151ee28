"""A device's attributes and capacities. The names and values are NVIDIA's, plus a few of our own."""

import re

from dra_gpu.core.gpu.inventory import Gpu, Inventory
from dra_gpu.core.gpu.nvlink import nvlink_domains
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.ledger.entries import GrantedDevice
from dra_gpu.core.resourceslice.allocatable import AllocatableDevices, Device, allocatable_devices
from dra_gpu.core.resourceslice.fields import Fields, typed
from dra_gpu.core.resourceslice.slice_limits import ATTRIBUTES_AND_CAPACITIES
from dra_gpu.core.view import Features, NodeView


def nvlink_domain_names(view: NodeView) -> dict[str, str]:
    """By GPU UUID. An unlinked GPU has a name of its own, so that it matches no other and selectors need no guard."""
    return {
        gpu.uuid: f"{'nvlink' if len(domain) > 1 else 'unlinked'}-{min(view.numbers[other.uuid] for other in domain)}"
        for domain in nvlink_domains(view.inventory.gpus)
        for gpu in domain
    }


def describe_device(
    device: Device, parent: AllocatableDevices, inventory: Inventory, nvlink_domain: str
) -> tuple[Fields, Fields]:
    """Its attributes and its capacities."""
    own = handler_for(device.ref).describe(device, parent, nvlink_domain)
    attributes = {"type": {"string": device.ref.type}, **_common_attributes(parent.gpu, inventory), **own.attributes}
    # Only a static partition that covers most of a GPU can reach the limit. Its memory slices are listed last.
    capacity = dict(list(own.capacity.items())[: ATTRIBUTES_AND_CAPACITIES - len(attributes)])
    attributes |= list(own.optional_attributes.items())[: ATTRIBUTES_AND_CAPACITIES - len(attributes) - len(capacity)]
    return attributes, capacity


def granted_attributes(grant: GrantedDevice, published: Device | None, view: NodeView, features: Features) -> Fields:
    """Of a device that is no longer published, only those that every device has."""
    gpu = next((gpu for gpu in view.inventory.gpus if gpu.uuid == grant.ref.gpu_uuid), None)
    if gpu is None or published is None or published.ref.gpu_uuid != gpu.uuid:
        return {"type": {"string": grant.ref.type}, **(_common_attributes(gpu, view.inventory) if gpu else {})}
    limits_work = not view.lacks_limits(gpu.uuid)
    parent = allocatable_devices(gpu, view.numbers[gpu.uuid], view.policy(gpu.uuid), features, limits_work)
    return describe_device(published, parent, view.inventory, nvlink_domain_names(view)[gpu.uuid])[0]


def _common_attributes(gpu: Gpu, inventory: Inventory) -> Fields:
    cuda = inventory.cuda_version
    versions = {
        "cudaComputeCapability": gpu.compute_capability and "{}.{}".format(*gpu.compute_capability),
        "driverVersion": inventory.driver_version,
        "cudaDriverVersion": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",
    }
    standard = typed(
        pciBusID=gpu.pci_bus_id,
        pcieRoot=gpu.pcie_root,
        numaNode=None if gpu.numa_node is None or gpu.numa_node < 0 else gpu.numa_node,
    )
    return {
        **typed(
            productName=gpu.product_name,
            brand=gpu.brand,
            architecture=gpu.architecture,
            addressingMode=gpu.addressing_mode,
        ),
        **{name: {"version": version} for name, text in versions.items() if (version := _semver(text or ""))},
        **{f"resource.kubernetes.io/{name}": value for name, value in standard.items()},
    }


def _semver(text: str) -> str | None:
    """The API takes only three numbers without leading zeros: 570.86.09 is 570.86.9, and 550.120 is 550.120.0."""
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})*", text):
        return None
    return ".".join(str(int(part)) for part in [*text.split("."), "0", "0"][:3])
