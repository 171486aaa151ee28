"""Completes NVML's inventory from the PCI bus, because NVML cannot see a GPU that is bound to vfio-pci."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dra_gpu.core.gpu.inventory import Gpu, Inventory, PciDevice


@dataclass(frozen=True)
class BusGpu:
    pci: PciDevice
    # While we have rebound it: the GPU, and every GPU's index by UUID, as they were before.
    before: Gpu | None = None
    indexes: Mapping[str, int] = field(default_factory=dict)


def vfio_uuid(address: str) -> str:
    """As NVIDIA's DRA driver makes it. It also stands in for the UUID of a GPU that NVML has never seen."""
    return str(uuid.uuid5(uuid.NAMESPACE_DNS, address))


def with_bus(inventory: Inventory | None, bus: Sequence[BusGpu]) -> Inventory | None:
    """The indexes stay as they were. NVML's close up around a missing GPU, and rules and layouts select by them."""
    if not bus or (inventory is None and not any(each.pci.is_away for each in bus)):
        return inventory
    inventory = inventory or Inventory("", None, ())
    indexes = {key: index for each in bus for key, index in each.indexes.items()}
    gpus = {gpu.pci_bus_id or gpu.uuid: replace(gpu, index=indexes.get(gpu.uuid, gpu.index)) for gpu in inventory.gpus}
    from_boot = [each.pci.address for each in bus if each.pci.binding == "boot"]
    for each in bus:
        pci, known = each.pci, gpus.get(each.pci.address)
        if pci.binding == "boot":
            index = len((gpus.keys() | {b.pci.address for b in bus if b.before}) - {*from_boot})
            gpus[pci.address] = _from_boot(pci, known, index + from_boot.index(pci.address))
        elif gpu := known or each.before:
            gpus[pci.address] = replace(gpu, pci=pci)
    return replace(inventory, gpus=tuple(gpus[address] for address in sorted(gpus)))


def _from_boot(pci: PciDevice, known: Gpu | None, index: int) -> Gpu:
    """It keeps the UUID, and so the name, that it had under the NVIDIA driver in an earlier boot."""
    if known and known.pci_id in (None, pci.device_id << 16 | pci.vendor_id):
        return replace(known, index=index, minor=None, mig=None, nvlinks={}, nvswitch_links=0, pci=pci)
    place = Gpu(vfio_uuid(pci.address), index, None, pci.name or f"Device {pci.device_id:04x}", pci=pci)
    return replace(place, pci_bus_id=pci.address, pcie_root=pci.pcie_root, numa_node=pci.numa_node)


def why_away(gpu: Gpu) -> str | None:
    """Why nothing that needs the NVIDIA driver can be done with the GPU now."""
    if gpu.pci is None or not gpu.pci.is_away:
        return None
    if trouble := binding_trouble(gpu):
        return trouble
    if gpu.pci.binding == "boot":
        return "It was bound to vfio-pci before dra-gpu came, so only a virtual machine can use it."
    return "It is passed through to a virtual machine, or on its way there or back."


def binding_trouble(gpu: Gpu) -> str | None:
    if gpu.pci and gpu.pci.binding == "unbound":
        return f"The GPU at {gpu.pci.address} has no driver yet. If this lasts, see dra-gpu's log and the kernel's."
    return stuck_message(gpu.pci.address) if gpu.pci and gpu.pci.binding == "stuck" else None


def stuck_message(address: str) -> str:
    return (
        f"The kernel has not finished unbinding the GPU at {address}, and waits until nothing has it open. "
        "End what does, or reboot the node. dra-gpu then goes on by itself."
    )
