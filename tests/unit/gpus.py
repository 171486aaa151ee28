"""Gpu and NodeView values for tests of pure code, built from the simulator's models without going through NVML."""

from dataclasses import replace

from dra_gpu.core.gpu.inventory import ComputeInstance, Gpu, GpuInstance, Inventory, Mig, MigProfile, Placement
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry
from dra_gpu.core.view import GpuPolicy, NodeView
from dra_gpu.node.nvml.describe import ADDRESSING_MODES
from dra_gpu.sim import models
from dra_gpu.sim.create import parse_gpus

ARCHITECTURES = {6: "Turing", 7: "Ampere", 8: "Ada Lovelace", 9: "Hopper", 10: "Blackwell"}
MIG_MODELS = [name for name, model in models.MODELS.items() if model.profiles]
STATIC, DYNAMIC = GpuPolicy(), GpuPolicy(mig="dynamic")


def bus_id(number):
    return f"0000:{0x10 + number:02x}:00.0"


def gpu(model_name="h100", number=0, **changes):
    """Its UUID is GPU-<number>, and MIG mode is off."""
    model = models.MODELS[model_name]
    profiles = tuple(map(_profile, model.profiles))
    described = Gpu(
        uuid=f"GPU-{number}",
        index=number,
        minor=number,
        product_name=model.name,
        brand="GeForce" if model.brand == models.GEFORCE else "Nvidia",
        architecture=ARCHITECTURES[model.architecture],
        compute_capability=model.capability,
        memory_bytes=model.memory_mib and model.memory_mib << 20,
        addressing_mode=ADDRESSING_MODES.get(model.addressing),
        pci_bus_id=bus_id(number),
        pcie_root=f"pci0000:{number // 2:02x}",
        numa_node=number // 4,
        module_id=models.MODULE_IDS[number % 8] if model.sxm else 1,
        nvswitch_links=model.nvlinks if model.sxm else 0,
        mig=Mig(False, False, model.architecture >= models.HOPPER, profiles) if profiles else None,
        pci_id=model.pci_device << 16 | 0x10DE,
        pci_subsystem_id=model.pci_subsystem << 16 | 0x10DE,
    )
    return replace(described, **changes)


def partitioned(parent, *instances):
    """With MIG mode on. An instance is (profile name, start), optionally followed by its compute instances' sizes."""
    made, mig_index = [], 0
    for name, start, *given in instances:
        profile = next(profile for profile in parent.mig.profiles if profile.name == name)
        computes = []
        for compute_id, size in enumerate(given[0] if given else [profile.compute_slices]):
            multiprocessors = profile.multiprocessors * size // profile.compute_slices
            uuid = f"MIG-{parent.index}-{mig_index}"
            computes.append(ComputeInstance(compute_id, uuid, mig_index, size, multiprocessors))
            mig_index += 1
        placement = next(placement for placement in profile.placements if placement.start == start)
        made.append(GpuInstance(start + 1, profile.id, placement, tuple(computes)))
    return replace(parent, mig=replace(parent.mig, enabled=True, pending=True, instances=tuple(made)))


def node(gpus="h100:8", policy=STATIC, *, driver_version="580.105.08", **changes):
    """`gpus` is a list of Gpu values, or text such as "h100:4,l4:2". They all get the same policy."""
    if isinstance(gpus, str):
        gpus = [gpu(name, number) for number, name in enumerate(parse_gpus(gpus))]
    numbers = {each.uuid: each.index for each in gpus}
    view = NodeView(Inventory(driver_version, 13000, tuple(gpus)), numbers, dict.fromkeys(numbers, policy))
    return replace(view, **changes)


def entry(*devices, api="dra", state="active", admin=False):
    """A ledger entry for these devices of `catalog`."""
    grants = tuple(
        GrantedDevice(device.name, device.ref, admin=admin, on_demand=device.on_demand) for device in devices
    )
    return LedgerEntry("+".join(device.name for device in devices), api, state, grants)


def _profile(profile):
    return MigProfile(
        profile.name,
        profile.id,
        profile.compute_slices,
        profile.max_instances,
        profile.memory_mib << 20,
        profile.multiprocessors,
        *profile.engines,
        tuple(Placement(start, profile.size) for start in profile.starts),
    )
