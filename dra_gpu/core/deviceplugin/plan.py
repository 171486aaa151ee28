"""Which GPUs and partitions the shim serves, under which names and with how many replicas. Holders play no part."""

import bisect
import fnmatch
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dra_gpu.core.config.model import RESOURCE_PREFIX, Config, Rename, Replication
from dra_gpu.core.deviceplugin.list_size import MAX_LIST_BYTES, listed_bytes
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import ComputeInstance, Gpu, MigProfile
from dra_gpu.core.gpu.sharing import VOLTA
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition
from dra_gpu.core.resourceslice.allocatable import profile_name
from dra_gpu.core.view import NodeView

GPU_RESOURCE = RESOURCE_PREFIX + "gpu"
MAX_MPS_CLIENTS_BEFORE_VOLTA = 16


@dataclass(frozen=True)
class PlannedDevice:
    """A whole GPU or a partition that the administrator made, before it is expanded into replicas."""

    gpu: Gpu
    ref: DeviceRef
    profile: MigProfile | None = None
    instance: ComputeInstance | None = None
    resource: str = GPU_RESOURCE  # before any renaming of its replicas
    replication: Replication | None = None
    limited: bool = False  # its replicas have `enforce: cgroup`

    @property
    def uuid(self) -> str:
        return self.instance.uuid if self.instance else self.gpu.uuid

    @property
    def profile_name(self) -> str:
        """Such as 1g.10gb+me or 1c.3g.40gb. Empty for a whole GPU."""
        return profile_name(self.profile, self.instance) if self.profile else ""

    @property
    def profile_slug(self) -> str:
        return re.sub(r"[^a-z0-9.-]", ".", self.profile_name.lower())

    @property
    def advertised_as(self) -> str:
        return (self.replication and self.replication.rename) or self.resource

    @property
    def replicas(self) -> int | None:
        return self.replication.replicas if self.replication else None

    def is_named_by(self, reference: str) -> bool:
        """A GPU's index or UUID also names its partitions."""
        names = [str(self.gpu.index), self.gpu.uuid.lower(), self.uuid.lower()]
        return reference in ([*names, f"{self.gpu.index}:{self.instance.mig_index}"] if self.instance else names)


@dataclass(frozen=True)
class Plan:
    devices: tuple[PlannedDevice, ...]
    warnings: tuple[str, ...]
    errors: tuple[str, ...] = ()  # why the configuration must be refused. `devices` then has as many as can be served


def in_mig_mode(gpu: Gpu) -> bool:
    return gpu.mig is not None and gpu.mig.enabled


def mig_devices(gpu: Gpu) -> Iterator[PlannedDevice]:
    if gpu.mig is None or not gpu.mig.enabled:
        return
    for gpu_instance in sorted(gpu.mig.instances, key=lambda instance: instance.placement):
        if profile := gpu.mig.profile(gpu_instance.profile_id):
            for instance in gpu_instance.compute_instances:
                smaller = instance.compute_slices < profile.compute_slices
                partition = Partition(profile.id, gpu_instance.placement, instance.id if smaller else None)
                yield PlannedDevice(gpu, DeviceRef(gpu.uuid, partition), profile, instance)


def plan(view: NodeView, config: Config) -> Plan:
    warnings: list[str] = []
    devices: list[PlannedDevice] = []
    for gpu in view.inventory.gpus:
        if view.policy(gpu.uuid).offers("legacy"):
            devices += _devices_of(view, gpu, config, [] if view.awaits_layout(gpu.uuid) else warnings)
    devices = _renamed(devices, config.renames, warnings)
    if config.mig_strategy == "single":
        devices = _of_one_kind(view, devices, warnings)
    if config.legacy_mode == "shim":
        for replication in config.replications:
            devices = _replicated(devices, replication, warnings)
    devices, errors = _within_lists(list(map(_unshared_if_single, devices)))
    devices = [
        replace(d, limited=True) if d.replication and view.policy(d.gpu.uuid).enforce_cgroup else d for d in devices
    ]
    return Plan(tuple(devices), tuple(dict.fromkeys(warnings)), tuple(errors))


def require_servable(view: NodeView, config: Config) -> None:
    if errors := plan(view, config).errors:
        raise InputError("\n".join(errors))


def offered_when_idle(view: NodeView, config: Config) -> list[PlannedDevice]:
    """What the shim offers, faults apart. A GPU in MIG mode is listed whole only so that it shows as unhealthy."""
    devices = plan(view, config).devices if config.legacy_mode == "shim" else ()
    return [device for device in devices if device.profile or not in_mig_mode(device.gpu)]


def _devices_of(view: NodeView, gpu: Gpu, config: Config, warnings: list[str]) -> list[PlannedDevice]:
    name = f"gpu-{view.numbers[gpu.uuid]}" if gpu.uuid in view.numbers else gpu.uuid
    if not in_mig_mode(gpu):
        return [PlannedDevice(gpu, DeviceRef(gpu.uuid))]
    if config.mig_strategy == "none":
        warnings.append(
            f"{name} is in MIG mode, so only claims can use it. To serve its partitions as extended resources, "
            "set flags.migStrategy to single or mixed. To keep it for claims, give it a rule with apis: [dra]."
        )
        return [PlannedDevice(gpu, DeviceRef(gpu.uuid))]
    devices = list(mig_devices(gpu))
    if not devices:
        warnings.append(f"{name} is in MIG mode but has no MIG device, so it adds no extended resource.")
    if config.mig_strategy == "single":
        return devices
    return [replace(device, resource=f"{RESOURCE_PREFIX}mig-{device.profile_slug}") for device in devices]


def _renamed(devices: list[PlannedDevice], renames: tuple[Rename, ...], warnings: list[str]) -> list[PlannedDevice]:
    chosen = [next((rename for rename in renames if _matches(rename, device)), None) for device in devices]
    warnings += [f"{rename.where}: the pattern renames no device here." for rename in renames if rename not in chosen]
    return [replace(device, resource=by.name) if by else device for device, by in zip(devices, chosen, strict=True)]


def _matches(rename: Rename, device: PlannedDevice) -> bool:
    pattern = re.sub(r"[\[?]", r"[\g<0>]", rename.pattern)
    name = device.profile_name or device.gpu.product_name
    return rename.type == device.ref.type and fnmatch.fnmatchcase(name, pattern)


def _of_one_kind(view: NodeView, devices: list[PlannedDevice], warnings: list[str]) -> list[PlannedDevice]:
    """`single` promises pods that every nvidia.com/gpu is alike. The kind found on the most GPUs keeps the name.

    GPUs that await another layout come last, or they would keep those that have it already out of service.
    """
    on_gpus = dict.fromkeys((each.profile_name, each.gpu.uuid) for each in devices if each.resource == GPU_RESOURCE)
    if len(kinds := Counter(kind for kind, _ in on_gpus)) < 2:
        return devices
    lasting = Counter(kind for kind, uuid in on_gpus if not view.awaits_layout(uuid))
    kept, *dropped = (kind for kind, _ in (lasting or kinds).most_common())
    if lasting and dropped:
        warnings.append(
            f"flags.migStrategy is single, but the node has unlike devices. {GPU_RESOURCE} serves "
            f"{kept or 'whole GPUs'}; only claims can use {', '.join(kind or 'whole GPUs' for kind in dropped)}. "
            "Use mixed to serve them all."
        )
    return [device for device in devices if device.resource != GPU_RESOURCE or device.profile_name == kept]


def _replicated(devices: list[PlannedDevice], replication: Replication, warnings: list[str]) -> list[PlannedDevice]:
    """A device is replicated by the first item of the configuration that names it."""
    chosen = [device for device in devices if device.resource == replication.name and device.replication is None]
    if not chosen:
        warnings.append(f"{replication.where}: the node has no {replication.name} left to replicate.")
    elif isinstance(replication.devices, int):
        if len(chosen) < replication.devices:
            warnings.append(f"{replication.where}: devices is {replication.devices}, but only {len(chosen)} are left.")
        chosen = chosen[: replication.devices]
    elif (references := replication.devices) is not None:
        missing = [name for name in references if not any(device.is_named_by(name) for device in chosen)]
        if missing or not references:
            named = ", ".join(missing[:8]) or "[]"
            warnings.append(f"{replication.where}: devices {named} match no {replication.name} on this node.")
        chosen = [device for device in chosen if any(map(device.is_named_by, references))]
    changed = {each.uuid: replace(each, replication=_within_mps(replication, each.gpu, warnings)) for each in chosen}
    return [changed.get(device.uuid, device) for device in devices]


def _within_mps(replication: Replication, gpu: Gpu, warnings: list[str]) -> Replication:
    limit = MAX_MPS_CLIENTS_BEFORE_VOLTA
    if replication.mps and replication.replicas > limit and gpu.compute_capability and gpu.compute_capability < VOLTA:
        warnings.append(f"{replication.where}: MPS serves {limit} clients on a {gpu.product_name}, so it gets {limit}.")
        return replace(replication, replicas=limit)
    return replication


def _unshared_if_single(device: PlannedDevice) -> PlannedDevice:
    """One time slice is the whole device, under the name that replicas would have."""
    if device.replication and device.replication.replicas == 1 and not device.replication.mps:
        return replace(device, resource=device.advertised_as, replication=None)
    return device


def _within_lists(devices: list[PlannedDevice]) -> tuple[list[PlannedDevice], list[str]]:
    """The first devices of each resource that fit kubelet's message, and an error for each resource that has more."""
    kept, too_long, sizes = [], {}, Counter[str]()
    for device in devices:
        sizes[device.advertised_as] += _list_bytes(device)
        if sizes[device.advertised_as] <= MAX_LIST_BYTES:
            kept.append(device)
        else:
            too_long[device.advertised_as] = [each for each in devices if each.advertised_as == device.advertised_as]
    return kept, [_too_long(name, wanted) for name, wanted in too_long.items()]


def _list_bytes(device: PlannedDevice, most: int | None = None) -> int:
    replicas = device.replicas and min(device.replicas, most or device.replicas)
    return listed_bytes(device.uuid, device.gpu.numa_node, replicas)


def _too_long(name: str, devices: list[PlannedDevice]) -> str:
    replications = [device.replication for device in devices if device.replication]
    largest = max(replications, key=lambda replication: replication.replicas)
    counts = range(1, largest.replicas + 1)
    most = bisect.bisect(counts, MAX_LIST_BYTES, key=lambda count: sum(_list_bytes(each, count) for each in devices))
    return (
        f"{largest.where}: {len(replications)} devices with {sum(each.replicas for each in replications):,} replicas "
        f"of {name} are more than kubelet takes in one list (4 MiB). Set replicas to at most {most}, or give some "
        "devices another resource name, with devices and rename."
    )
