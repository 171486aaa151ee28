"""What the layout that a Node asks for means for each of its GPUs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import Gpu, Mig, MigProfile
from dra_gpu.core.layouts.generated import could_be_generated, generated_layouts
from dra_gpu.core.layouts.mig_parted import Entry, Layouts
from dra_gpu.core.layouts.placement import Instance, devices_in, place
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.core.view import GpuPolicy
from dra_gpu.core.wording import quoted


@dataclass(frozen=True)
class LayoutOrder:
    name: str
    file: Layouts | None = field(default_factory=dict)  # None: there is a file, but it has never been usable


@dataclass(frozen=True)
class LayoutPlan:
    name: str
    changes: Mapping[str, Entry] = field(default_factory=dict)  # by UUID, for the GPUs that do not match yet
    matching: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # the layout says nothing of these
    error: str | None = None  # then no GPU changes


@dataclass(frozen=True)
class Steps:
    """In this order."""

    destroy: tuple[Instance, ...]
    mode: bool | None
    create: tuple[Instance, ...]


def follows_label(gpu: Gpu, policy: GpuPolicy) -> bool:
    return policy.mig == "label" and not policy.exclude and gpu.mig is not None and not gpu.vgpu_guest


def plan_layout(
    order: LayoutOrder, gpus: Sequence[Gpu], policies: Mapping[str, GpuPolicy], numbers: Mapping[str, int]
) -> LayoutPlan | None:
    """None if no GPU follows the label."""
    managed = [gpu for gpu in gpus if follows_label(gpu, policies[gpu.uuid])]
    if not managed:
        return None
    profiles = {gpu.uuid: _profiles(gpu, gpus) for gpu in managed}
    try:
        entries = _entries(order, managed, profiles)
        for gpu in gpus:
            if gpu.uuid in entries or (gpu.mig is None and not policies[gpu.uuid].exclude):
                _check(order, gpu, f"gpu-{numbers[gpu.uuid]}", entries.get(gpu.uuid), profiles.get(gpu.uuid, ()))
    except InputError as error:
        return LayoutPlan(order.name, error=str(error))
    matching = tuple(gpu.uuid for gpu in managed if gpu.uuid in entries and _matches(gpu, entries[gpu.uuid]))
    changes = {uuid: entry for uuid, entry in entries.items() if uuid not in matching}
    return LayoutPlan(order.name, changes, matching, tuple(gpu.uuid for gpu in managed if gpu.uuid not in entries))


def steps_for(mig: Mig, entry: Entry, held: Collection[Partition] = ()) -> Steps:
    """Instances that the layout has too stay where it can. After a reboot, those that pods wait for come back."""
    existing = [Instance.of(instance) for instance in mig.instances]
    awaited = frozenset(Partition(each.profile_id, each.placement) for each in held)
    keep = awaited or frozenset(each.partition for each in existing)
    placed = place(entry.counts, mig.profiles, keep) if entry.enabled and mig.profiles else ()
    # Those come last, or a change that is cut short could find the GPU held before it is complete.
    wanted = sorted(placed, key=lambda instance: instance.partition in awaited)
    return Steps(
        tuple(instance for instance in existing if instance not in wanted),
        None if mig.enabled == mig.pending == entry.enabled else entry.enabled,
        tuple(instance for instance in wanted if instance not in existing),
    )


def _profiles(gpu: Gpu, gpus: Sequence[Gpu]) -> Sequence[MigProfile]:
    """Some NVIDIA drivers list them only in MIG mode. Another board of the same model then speaks for it."""
    alike = (each for each in gpus if (each.product_name, each.memory_bytes) == (gpu.product_name, gpu.memory_bytes))
    return next((each.mig.profiles for each in (gpu, *alike) if each.mig and each.mig.profiles), ())


def _entries(
    order: LayoutOrder, managed: Sequence[Gpu], profiles: Mapping[str, Sequence[MigProfile]]
) -> dict[str, Entry]:
    if order.file is None:
        raise InputError("the mig-parted file is unusable, and may define this layout. Correct the file.")
    found, of_gpu = {}, {gpu: {**generated_layouts(profiles[gpu.uuid]), **order.file} for gpu in managed}
    for gpu, layouts in of_gpu.items():
        if entry := _last_for(gpu, layouts.get(order.name, ())):
            found[gpu.uuid] = entry
        elif order.name not in layouts and _hides_profiles(gpu, profiles[gpu.uuid]) and could_be_generated(order.name):
            found[gpu.uuid] = Entry(True)  # MIG mode comes first, and the next plan knows the rest
    if found:
        return found
    if order.name in order.file:
        boards = ", ".join(f"{gpu.index} is 0x{gpu.pci_id or 0:08X}" for gpu in managed)
        raise InputError(
            f"{order.file[order.name][0].where}: no entry selects a GPU here that has `mig: label`. Compare devices "
            f"and device-filter with their indexes and PCI IDs: {boards}."
        )
    # NVIDIA's own file has more names than an Event can hold, most of them for other boards.
    names = dict.fromkeys(
        name
        for gpu, layouts in of_gpu.items()
        for name, entries in layouts.items()
        if _suits(_last_for(gpu, entries), profiles[gpu.uuid])
    )
    raise InputError(f"there is no layout {quoted(order.name)} for these GPUs. Valid here: {', '.join(names)}.")


def _last_for(gpu: Gpu, entries: Sequence[Entry]) -> Entry | None:
    """mig-parted applies one after another."""
    return next((entry for entry in reversed(entries) if entry.selects(gpu)), None)


def _suits(entry: Entry | None, profiles: Sequence[MigProfile]) -> bool:
    try:
        return entry is not None and (not profiles or devices_in(entry.counts, profiles) is not None)
    except InputError:
        return False


def _hides_profiles(gpu: Gpu, profiles: Sequence[MigProfile]) -> bool:
    return not profiles and gpu.mig is not None and not gpu.mig.enabled


def _check(order: LayoutOrder, gpu: Gpu, name: str, entry: Entry | None, profiles: Sequence[MigProfile]) -> None:
    entry = entry or _last_for(gpu, (order.file or {}).get(order.name, ()))
    if entry is None or not entry.enabled:
        return
    subject = f"{entry.where}{entry.where and ': '}on {name} ({gpu.product_name})"
    if gpu.mig is None and entry.indexes is not None:
        raise InputError(f"{subject}, there is no MIG. Take {gpu.index} out of devices.")
    if gpu.mig is not None and entry.counts and not _hides_profiles(gpu, profiles):
        try:
            place(entry.counts, tuple(profiles))
        except InputError as error:
            raise InputError(f"{subject}, {error}") from None


def _matches(gpu: Gpu, entry: Entry) -> bool:
    """Wherever its instances are. A mode that is pending would end that at the next reset."""
    mig = gpu.mig
    if mig is None or not mig.enabled == mig.pending == entry.enabled:
        return False
    if entry.counts and not mig.profiles:
        return False
    wanted = Counter((profile.id, slices) for profile, slices in devices_in(entry.counts, mig.profiles))
    found = Counter((each.profile_id, slices) for each in mig.instances for slices in Instance.of(each).computes or [0])
    return wanted == found
