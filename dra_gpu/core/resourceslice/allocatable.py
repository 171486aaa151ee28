"""The devices that one GPU offers to claims, and the counters by which they exclude each other."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from dra_gpu.core.config.model import MAX_SHARES
from dra_gpu.core.gpu.inventory import ComputeInstance, Gpu, Mig, MigProfile, Placement
from dra_gpu.core.gpu.share_sizes import divided_bytes
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.limited import DEVICE_MARK
from dra_gpu.core.ledger.marks import VFIO_PREFIX
from dra_gpu.core.resourceslice import slice_limits
from dra_gpu.core.resourceslice.counters import FreePlacements, free_placements
from dra_gpu.core.view import Consumable, Features, GpuPolicy

LEAST_MEMORY = 2 * MIB  # the API server wants room for the smallest share by memory and one step more


@dataclass(frozen=True)
class Device:
    name: str
    ref: DeviceRef
    on_demand: bool  # we may create the partition, or switch MIG mode, to serve it
    profile: MigProfile | None = None
    instance: ComputeInstance | None = None  # of a partition that the administrator made
    consumes: Mapping[str, int] = field(default_factory=dict, hash=False)  # from its GPU's counters


@dataclass(frozen=True, eq=False)  # hashed by identity, as a key of the cache in `desired_slices`
class AllocatableDevices:
    """A parent GPU with its devices: itself, its partitions and its shares."""

    gpu: Gpu
    name: str  # gpu-N
    policy: GpuPolicy
    devices: tuple[Device, ...] = ()
    counters: Mapping[str, int] = field(default_factory=dict)  # empty if all the devices can be held at once
    free: FreePlacements = field(default_factory=FreePlacements)  # empty unless partitions are made on demand
    warnings: tuple[str, ...] = ()  # what the policy asks for but cannot have, and why
    limits_work: bool = True  # False until a probe has shown that `enforce: cgroup` works on the GPU


# Every prepare looks its devices up. With 1,024 shares (`benchmarks.scale holders`), listing them again adds 5 ms.
@functools.lru_cache(maxsize=256)
def allocatable_devices(
    gpu: Gpu, number: int, policy: GpuPolicy, features: Features, limits_work: bool = True
) -> AllocatableDevices:
    parent = _for_containers(gpu, number, policy, features, limits_work)
    return _with_vfio(parent, f"{VFIO_PREFIX}{number}", features) if policy.vfio else parent


def why_no_vfio(gpu: Gpu) -> str | None:
    if gpu.pci is None:
        return "sysfs does not list it as a PCI device. Narrow the rule with `select`."
    if gpu.vgpu_guest:
        return "this is a vGPU. Narrow the rule with `select`."
    if gpu.mig and gpu.mig.enabled:
        return "MIG mode is on. Turn it off, or set `vfio: false` for this GPU."
    return gpu.pci.obstacle


def _with_vfio(parent: AllocatableDevices, name: str, features: Features) -> AllocatableDevices:
    """It consumes all of the GPU's counters. Where it can have none, `taints` keeps it and the others apart."""
    if reason := why_no_vfio(parent.gpu):
        return replace(parent, warnings=(*parent.warnings, f"`vfio: true` has no effect, because {reason}"))
    twin, counted = Device(name, DeviceRef(parent.gpu.uuid, vfio=True), on_demand=False), parent
    if features.counters != "none" and not parent.counters and [each.ref.type for each in parent.devices] == ["gpu"]:
        counted = replace(parent, devices=(replace(parent.devices[0], consumes={"gpu": 1}),), counters={"gpu": 1})
    counted = replace(counted, devices=(*counted.devices, replace(twin, consumes=counted.counters)))
    if features.counters == "slice" and counted.counters and not fits_one_slice([counted], features):
        reason = "the GPU's other devices fill its ResourceSlice. Use fewer shares, or Kubernetes 1.35."
        return replace(parent, warnings=(*parent.warnings, f"`vfio: true` has no effect, because {reason}"))
    return counted


def _for_containers(
    gpu: Gpu, number: int, policy: GpuPolicy, features: Features, limits_work: bool
) -> AllocatableDevices:
    if policy.consumable:
        policy = replace(policy, shares=_consumable_as(gpu, policy.consumable, features))
    empty = AllocatableDevices(gpu, f"gpu-{number}", policy, limits_work=limits_work)
    if not policy.offers("dra"):
        return empty
    warnings = []
    dynamic = policy.mig == "dynamic"
    if dynamic and (reason := _why_static(empty, features)):
        warnings.append(f"`mig: dynamic` has no effect, because {reason}")
        dynamic = False
    shares = _shares(gpu, policy)
    if policy.shares is not None and (reason := _why_unshared(gpu, policy, features, dynamic)):
        setting = f"CONSUMABLE_SHARES={policy.consumable}" if policy.consumable else f"`shares: {policy.shares}`"
        warnings.append(f"{setting} has no effect, because {reason}")
        shares = []
    parent = _with_devices(empty, dynamic, shares)
    if shares and policy.consumable:
        parent = _without_whole_gpu(parent)
    if shares and parent.counters and (reason := _why_only_shares(parent, features)):
        # Without counters a shared GPU is expected to have only shares, which needs no warning.
        if dynamic or (features.counters != "none" and policy.shares != "memory"):
            warnings.append(f"only shares are offered, because {reason}")
        kept = [replace(device, consumes={}) for device in parent.devices if device.ref.share]
        parent = replace(empty, devices=tuple(kept))
    return replace(parent, warnings=(*warnings, *_mig_warnings(parent)))


def by_name(parents: Sequence[AllocatableDevices]) -> Mapping[str, Device]:
    return {device.name: device for parent in parents for device in parent.devices}


def profile_name(profile: MigProfile, instance: ComputeInstance | None) -> str:
    smaller = instance is not None and instance.compute_slices < profile.compute_slices
    return f"{instance.compute_slices}c.{profile.name}" if instance and smaller else profile.name


def fits_one_slice(parents: list[AllocatableDevices], features: Features) -> bool:
    """On 1.33 and 1.34 a counter set and all the devices that consume it must be in the same slice."""
    devices = [device for parent in parents for device in parent.devices]
    return (
        len(devices) <= slice_limits.max_devices(features)
        and sum(len(parent.counters) for parent in parents) <= slice_limits.COUNTERS
        and sum(len(device.consumes) for device in devices) <= slice_limits.CONSUMED_COUNTERS
    )


def _consumable_as(gpu: Gpu, wanted: Consumable, features: Features) -> int | Literal["memory"]:
    """One device that many claims share, as NVIDIA has it. Where that is unsafe, a number can be that many devices."""
    if isinstance(wanted, int) and wanted <= MAX_SHARES and _why_not_by_memory(gpu, features):
        return wanted
    return "memory"


def _without_whole_gpu(parent: AllocatableDevices) -> AllocatableDevices:
    """Its DeviceClass would prefer the whole GPU to a share. Only partitions then need counters."""
    devices = [device for device in parent.devices if device.ref.type != "gpu"]
    if parent.free.slots:
        return replace(parent, devices=tuple(devices))
    return replace(parent, devices=tuple(replace(device, consumes={}) for device in devices), counters={})


def _why_static(empty: AllocatableDevices, features: Features) -> str | None:
    mig = empty.gpu.mig
    if mig is None:
        return "this model has no MIG. Narrow the rule with `select`."
    if empty.gpu.vgpu_guest:
        return "this is a vGPU, which only its host can partition."
    if not mig.enabled and not mig.switchable:
        return "MIG mode is off and changing it needs a GPU reset. Drain the node and run `nvidia-smi -mig 1`."
    if not mig.profiles:
        return "the NVIDIA driver lists no MIG profiles. Turn MIG mode on, or upgrade the NVIDIA driver."
    if features.counters == "none":
        return (
            "the cluster drops shared counters. On Kubernetes 1.33 or later, turn on the feature gate "
            "DRAPartitionableDevices in the API server and the scheduler."
        )
    if features.counters == "slice":
        if not fits_one_slice([_with_devices(empty, True, [])], features):
            return "its partitions do not fit one ResourceSlice. Upgrade to Kubernetes 1.35."
    elif len(_with_devices(empty, True, []).counters) > slice_limits.COUNTERS:
        return f"its partitions need more than {slice_limits.COUNTERS} counters. Create them with nvidia-smi."
    return None


def _why_unshared(gpu: Gpu, policy: GpuPolicy, features: Features, dynamic: bool) -> str | None:
    if not _can_be_whole(gpu.mig, dynamic):
        return "the GPU is in MIG mode. Turn that off, or share its partitions through one claim each."
    return _why_not_by_memory(gpu, features) if policy.shares == "memory" else None


def _why_not_by_memory(gpu: Gpu, features: Features) -> str | None:
    if (gpu.memory_bytes or 0) < LEAST_MEMORY:
        return "the GPU reports no memory size. Give a number of shares."
    if features.server_version < (1, 35, 0):
        return (
            "the scheduler miscounts shared devices, and can crash on them, before Kubernetes 1.35. "
            "Give a number of shares, or upgrade."
        )
    if not features.consumable_capacity:
        return (
            "the cluster drops allowMultipleAllocations. Turn on the feature gate DRAConsumableCapacity "
            "in the API server and the scheduler, or give a number of shares."
        )
    return None


def _why_only_shares(parent: AllocatableDevices, features: Features) -> str | None:
    if features.counters == "none":
        return "the cluster drops shared counters. Turn on the feature gate DRAPartitionableDevices."
    if parent.policy.shares == "memory" and not slice_limits.counts_shared_devices(features):
        return (
            "before Kubernetes 1.36.2 the scheduler would give out partitions of a GPU that is shared by memory. "
            "Give a number of shares, or upgrade."
        )
    if features.counters == "slice" and not fits_one_slice([parent], features):
        return "so many do not fit one ResourceSlice beside the GPU's other devices. Use fewer, or Kubernetes 1.35."
    return None


def _mig_warnings(parent: AllocatableDevices) -> list[str]:
    mig = parent.gpu.mig
    if mig is None or not mig.enabled:
        return []
    if not mig.instances and not parent.devices:
        return ["MIG mode is on with no instances, so nothing is offered. Create some, or set `mig: dynamic`."]
    reasons = []
    for instance in mig.instances:
        subject = f"the MIG instance at memory slice {instance.placement.start} is not offered, because"
        if mig.profile(instance.profile_id) is None:
            reasons.append(f"{subject} the NVIDIA driver does not list its profile, {instance.profile_id}.")
        elif not instance.compute_instances:
            reasons.append(f"{subject} it has no compute instance. Create one with `nvidia-smi mig -cci`.")
    return reasons


def _can_be_whole(mig: Mig | None, dynamic: bool) -> bool:
    return mig is None or not mig.enabled or (dynamic and mig.switchable and not mig.instances)


def _shares(gpu: Gpu, policy: GpuPolicy) -> list[Share]:
    if policy.shares == "memory":
        return [Share("memory", total=divided_bytes(gpu, limited=policy.enforce_cgroup) // MIB * MIB, amount=0)]
    count = policy.shares or 0
    return [Share("slots", count, slot) for slot in range(1, count + 1)]


def _with_devices(empty: AllocatableDevices, dynamic: bool, shares: list[Share]) -> AllocatableDevices:
    """A share consumes 1 of each memory slice's counter. Any other device consumes all of each that it covers."""
    gpu_name, uuid, mig = empty.name, empty.gpu.uuid, empty.gpu.mig
    free = free_placements(mig) if mig and dynamic else FreePlacements()
    full = max(1, len(shares))
    all_counters = [f"memory-slice-{index}" for index in free.memory_slices] or (["gpu"] if shares else [])
    devices = []
    if _can_be_whole(mig, dynamic):
        devices.append(Device(gpu_name, DeviceRef(uuid), dynamic, consumes=dict.fromkeys(all_counters, full)))
    mark = DEVICE_MARK if empty.policy.enforce_cgroup else ""
    for share in shares:
        name = f"{gpu_name}{mark}-share-" + ("memory" if share.slot is None else f"{share.slot}-of-{share.total}")
        devices.append(Device(name, DeviceRef(uuid, share=share), dynamic, consumes=dict.fromkeys(all_counters, 1)))
    devices += _static_partitions(gpu_name, uuid, mig)
    for profile, placement in free.slots:
        consumes = {f"memory-slice-{index}": full for index in placement.slices if index in free.memory_slices}
        consumes |= {limit.name: limit.cost[profile.id] for limit in free.limits if limit.cost.get(profile.id)}
        name = _partition_name(gpu_name, profile.name, profile.id, placement)
        devices.append(Device(name, DeviceRef(uuid, Partition(profile.id, placement)), True, profile, None, consumes))
    counters = dict.fromkeys(all_counters, full) | {limit.name: limit.value for limit in free.limits}
    return replace(empty, devices=tuple(devices), counters=counters, free=free)


def _static_partitions(gpu_name: str, uuid: str, mig: Mig | None) -> list[Device]:
    if mig is None or not mig.enabled:
        return []
    devices = []
    for instance in mig.instances:
        if (profile := mig.profile(instance.profile_id)) is None:
            continue
        for compute in sorted(instance.compute_instances, key=lambda compute: compute.id):
            name = _partition_name(gpu_name, profile_name(profile, compute), profile.id, instance.placement)
            partition = Partition(profile.id, instance.placement)
            if compute.compute_slices < profile.compute_slices:
                name, partition = f"{name}-{compute.id}", replace(partition, compute_instance=compute.id)
            devices.append(Device(name, DeviceRef(uuid, partition), False, profile, compute))
    return devices


def _partition_name(gpu_name: str, profile: str, profile_id: int, placement: Placement) -> str:
    slug = re.sub("[^a-z0-9-]", "-", profile.replace(".", "").lower())[:30].strip("-")  # names are limited to 63
    return f"{gpu_name}-mig-{slug}-{profile_id}-{placement.start}"
