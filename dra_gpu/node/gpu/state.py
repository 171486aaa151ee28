"""The GPUs' inventory and health, built from the child's reports. It does no I/O and takes no lock."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dra_gpu.core.gpu.bus import BusGpu, binding_trouble, with_bus
from dra_gpu.core.gpu.health import (
    GpuHealth,
    HealthRules,
    Xid,
    after_driver_reload,
    after_merge,
    after_own_reset,
    after_rules,
    after_sample,
    after_xid,
    before_own_reset,
)
from dra_gpu.core.gpu.inventory import Fault, Gpu, Inventory
from dra_gpu.core.gpu.prerequisites import KINDS, Prerequisites, unmet
from dra_gpu.node.gpu.child import CHECK_THE_DRIVER
from dra_gpu.node.gpu.discovery import Discovery
from dra_gpu.node.nvml.protocol import Failure, Report, Target, XidEvent

UNIDENTIFIED = "cannot be identified and is not offered"
UNCONFIGURED = HealthRules(recovery_seconds=math.inf)  # until the configuration is known, no fault ends


@dataclass(frozen=True)
class HardwareState:
    inventory: Inventory | None  # the last known; a GPU that was ever seen stays in it, with a Fault
    faults: tuple[Fault, ...]
    problem: str | None  # why NVML is unusable now, with the remedy; then every known GPU has a Fault
    nvidia_present: bool  # False on an ordinary node, where idling is right
    epoch: int  # grows when the NVIDIA driver, the boot or the device nodes may have changed
    warnings: tuple[str, ...] = ()  # worth an operator's attention, but no GPU's fault
    boot_id: str = ""  # of the boot that the faults belong to


def _effective(binding: str, before: str | None) -> str:
    """A failed return to the NVIDIA driver is no change. It is tried twice a second, and would void every discovery."""
    is_still_off = binding == "moving" and before == "off"
    return "off" if is_still_off or binding in ("boot", "passed", "unbound") else binding


class GpuState:
    def __init__(self) -> None:
        self.rules = UNCONFIGURED
        self.gpus: dict[str, Gpu] = {}
        self.gpu_health: dict[str, GpuHealth] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self.last_xids: dict[str, int] = {}
        self.boot_id: str | None = None
        self.discovery: Discovery | None = None
        self.incomplete = False  # some GPU has never been read in full
        # Seen to lack a prerequisite, without persistence mode. Each close would take it away again.
        self.costly_to_close: set[str] = set()
        self.bus: tuple[BusGpu, ...] = ()  # empty unless VFIO passthrough is in use
        self.away: dict[str, Gpu] = {}  # by UUID: those that NVML cannot see, or must keep off
        self.returning: dict[str, tuple[BusGpu, float]] = {}  # by address, with when each was seen to be back
        self.back_at: dict[str, float] = {}  # by UUID; no older session can see the GPU
        self.rebound_at = -math.inf  # when a GPU was last seen to change its driver
        self._bindings: dict[str, str] = {}  # by address, of the GPUs that are away
        self._versions: tuple[str, int | None] | None = None
        self._read_at: dict[str, float] = {}
        self._epoch = 0
        self._prerequisites: dict[str, Prerequisites] = {}
        self._early_xids: dict[tuple[str, Xid], None] = {}  # heard before the configuration, which may make them fatal

    def restore(self, inventory: Inventory) -> None:
        self._versions = inventory.driver_version, inventory.cuda_version
        self.gpus = {gpu.uuid: gpu for gpu in inventory.gpus}

    def set_bus(self, bus: tuple[BusGpu, ...], now: float) -> None:
        """A GPU that comes back stays away until a discovery has looked for it, since no older session can see it."""
        was_away = {each.pci.address: each for each in self.bus if each.pci.is_away}
        self.bus, is_away = bus, {each.pci.address: each.pci.binding for each in bus if each.pci.is_away}
        bindings = {address: _effective(binding, self._bindings.get(address)) for address, binding in is_away.items()}
        if bindings != self._bindings:
            self._bindings, self.rebound_at = bindings, now
        self.returning |= {address: (each, now) for address, each in was_away.items()}
        self.returning = {address: since for address, since in self.returning.items() if address not in is_away}
        self._find_away(now)

    def _find_away(self, now: float) -> None:
        inventory, before = self.full_inventory(), self.away
        self.away = {gpu.uuid: gpu for gpu in (inventory.gpus if inventory else ()) if gpu.pci and gpu.pci.is_away}
        for uuid in (self.away.keys() - before.keys()) & self.gpu_health.keys():
            self.note_reset(uuid, now, done=False)
        for uuid in before.keys() - self.away.keys():
            self.back_at[uuid] = now
            if self.health(uuid).sample.reach != "ok":  # release 0.1.0 has taken it for lost
                self._set_health(uuid, GpuHealth(changed=now))

    def may_have_missed_gpus(self, discovery: Discovery) -> bool:
        """Whether a rebind that is still under way could explain the GPUs that it did not find."""
        is_rebinding = any(each.pci.binding in ("moving", "stuck") for each in self.bus)
        return is_rebinding and bool(self._missing(discovery) or discovery.unidentified)

    def _missing(self, discovery: Discovery) -> set[str]:
        return self.gpus.keys() - {report.uuid for report in discovery.reports} - self.away.keys()

    def merge_health(self, gpu_health: Mapping[str, GpuHealth], now: float) -> None:
        """Take the health that another instance saved, where it is newer than ours."""
        for uuid, theirs in gpu_health.items():
            if theirs.changed > self.health(uuid).changed:
                health = after_merge(self.health(uuid), theirs, now)
                if self.rules is not UNCONFIGURED:
                    # Not marked as a change, so that our overrides lift no fault in the other instance.
                    health = replace(after_rules(uuid, health, self.rules, now), changed=health.changed)
                self._set_health(uuid, health)

    def health(self, uuid: str) -> GpuHealth:
        return self.gpu_health.get(uuid) or GpuHealth()

    def faults(self, uuid: str) -> tuple[Fault, ...]:
        health, prerequisites = self.health(uuid), self._prerequisites.get(uuid, Prerequisites())
        found = unmet(self.gpus[uuid], prerequisites, health.sample.persistent)
        return health.faults + tuple(fault for fault in found if not self.rules.ignores(fault))

    def target(self, uuid: str) -> Target:
        return Target(self.gpus[uuid].index, uuid, self.gpus[uuid].pci_bus_id)

    def set_rules(self, rules: HealthRules, now: float) -> None:
        self.rules = rules
        for uuid, old in self.gpu_health.items():
            self._set_health(uuid, after_rules(uuid, old, rules, now))
        for uuid, xid in self._early_xids:
            if rules.is_fatal(xid.number):
                self._set_health(uuid, after_xid(uuid, self.health(uuid), xid, rules, now))
        self._early_xids = {}

    def apply_discovery(self, discovery: Discovery, *, driver_changed: bool) -> None:
        upgraded = bool(self._versions and discovery.driver_version not in (None, self._versions[0]))
        if discovery.boot_id != self.boot_id:
            self.boot_id, self.gpu_health, self.last_xids, self._early_xids = discovery.boot_id, {}, {}, {}
        elif discovery.unloaded or upgraded:
            self.last_xids, self._early_xids = {}, {}
            self.gpu_health = {uuid: after_driver_reload(old, discovery.at) for uuid, old in self.gpu_health.items()}
        if driver_changed or upgraded or (self.discovery and self.discovery.problem and not discovery.problem):
            self._epoch += 1
        self.discovery = discovery
        if self.returning:
            self.returning = {address: since for address, since in self.returning.items() if since[1] > discovery.at}
            self._find_away(discovery.at)
        if discovery.problem or discovery.driver_version is None:
            return
        self._versions = discovery.driver_version, discovery.cuda_version
        for report in discovery.reports:
            if report.gpu and (report.uuid not in self.gpus or not report.failure):
                self._remove_stale_addresses(report.gpu)
                self.gpus.setdefault(report.uuid, report.gpu)
            self.apply_report(report)
        missing, failures = self._missing(discovery), dict(discovery.unidentified)
        for uuid in missing:
            # Indexes can shift, so while any GPU is unidentified, this one's absence is not proven.
            unproven = failures.get(self.gpus[uuid].index) or next(iter(failures.values()), None)
            self.apply_report(Report(uuid, discovery.at, failure=unproven or Failure("lost", "")))
        failed = [self.gpus.get(report.uuid) for report in discovery.reports if report.failure]
        half_read = any(gpu is None or not gpu.pci_distances for gpu in failed)
        self.incomplete = half_read or len(discovery.unidentified) > len(missing)

    def apply_report(self, report: Report) -> None:
        known = self.gpus.get(report.uuid)
        if (
            known is None
            or (report.failure and report.uuid in self.away)
            or report.at < self._read_at.get(report.uuid, 0)
        ):
            return
        self._read_at[report.uuid] = report.at
        if report.gpu and not report.failure:
            distances = {**known.pci_distances, **report.gpu.pci_distances}  # only discovery measures them
            gpu = replace(report.gpu, pci_distances=distances)
            if gpu.mig and gpu.mig.enabled and not (gpu.nvlinks or gpu.nvswitch_links):  # MIG mode hides the links
                gpu = replace(gpu, nvlinks=known.nvlinks, nvswitch_links=known.nvswitch_links)
            self.gpus[report.uuid] = gpu
            if report.gpu.minor != known.minor:
                self._remove_stale_addresses(report.gpu)
                self._epoch += 1
        if sample := report.failure.sample() if report.failure else report.sample:
            if sample.prerequisites:
                self._prerequisites[report.uuid] = sample.prerequisites
            health = self.health(report.uuid)
            self._set_health(report.uuid, after_sample(report.uuid, health, sample, self.rules, report.at))
            if self.health(report.uuid).sample.persistent:
                self.costly_to_close.discard(report.uuid)
            elif any(fault.kind in KINDS for fault in self.faults(report.uuid)):
                self.costly_to_close.add(report.uuid)

    def apply_xid(self, event: XidEvent) -> None:
        if (gpu := self.gpus.get(event.uuid)) is None:
            return
        self.xid_counts[event.uuid, event.xid] += 1
        self.last_xids[event.uuid] = event.xid
        instances = gpu.mig.instances if gpu.mig else ()
        placement = next((instance.placement for instance in instances if instance.id == event.gpu_instance), None)
        xid = Xid(event.xid, placement)
        self.gpu_health[event.uuid] = after_xid(event.uuid, self.health(event.uuid), xid, self.rules, event.at)
        if self.rules is UNCONFIGURED and not self.rules.is_fatal(xid.number):
            self._early_xids[event.uuid, xid] = None

    def note_reset(self, uuid: str, now: float, *, done: bool) -> None:
        self._set_health(uuid, (after_own_reset if done else before_own_reset)(self.health(uuid), now))

    def is_confidential(self, uuid: str) -> bool:
        return self._prerequisites.get(uuid, Prerequisites()).confidential != "off"

    def may_keep_open(self, uuid: str, *, held: bool) -> bool:
        """A GPU that awaits a reset is closed, unless a pod holds it or NVML lists a process: then we want its XIDs."""
        health, mig = self.health(uuid), self.gpus[uuid].mig
        if any(fault.placement is None for fault in health.faults):
            return False
        awaits_reset = health.faults or health.remap_pending or (mig and mig.pending != mig.enabled)
        return not awaits_reset or ((held or health.sample.in_use) and health.returns_at(self.rules) is None)

    def is_gone(self, uuid: str) -> bool:
        """Lost, or provably not in this node."""
        if self.discovery is None or self.discovery.problem:
            return False
        return self.health(uuid).sample.reach == "lost" if uuid in self.gpus else not self.discovery.unidentified

    def inventory(self) -> Inventory | None:
        if self._versions is None:
            return None
        gpus = sorted(self.gpus.values(), key=lambda gpu: (gpu.pci_bus_id is None, gpu.pci_bus_id or "", gpu.index))
        return Inventory(*self._versions, tuple(gpus))

    def full_inventory(self) -> Inventory | None:
        """With what the PCI bus adds to NVML's."""
        bus = {each.pci.address: each for each in self.bus}
        for address, (each, _) in self.returning.items():
            bus[address] = replace(each, pci=replace(each.pci, binding="returning" if each.before else "boot"))
        return with_bus(self.inventory(), tuple(bus.values()))

    def state(self) -> HardwareState | None:
        if self.discovery is None:
            return None
        inventory, problem = self.full_inventory(), self.discovery.problem
        gpus = inventory.gpus if inventory else ()
        faults = [fault for gpu in gpus if gpu.uuid not in self.away for fault in self.faults(gpu.uuid)]
        if self.away and len(self.away) >= max(len(gpus), len(self.bus)):
            problem = None  # NVML has no GPU to find, and the node may not even have the NVIDIA driver
        if problem:  # running pods have their own sessions, and may be fine
            faults += [Fault(gpu.uuid, "driver-unavailable", problem, failed=False) for gpu in gpus]
        problem = problem or self._no_answer_problem(self.discovery)
        warnings = self._warnings(self.discovery, gpus)
        present, boot_id = self.discovery.nvidia_present, self.discovery.boot_id
        return HardwareState(inventory, tuple(faults), problem, present, self._epoch, warnings, boot_id)

    def _set_health(self, uuid: str, health: GpuHealth) -> None:
        if self.health(uuid).xids and not health.xids:
            self.last_xids.pop(uuid, None)
        self.gpu_health[uuid] = health

    def _no_answer_problem(self, discovery: Discovery) -> str | None:
        """If no GPU at all answers, the problem is the node's."""
        samples = [self.health(uuid).sample for uuid in self.gpus if uuid not in self.away]
        if not all(sample.reach in ("hung", "error") for sample in samples):
            return None
        failures = [failure for _, failure in discovery.unidentified] + [r.failure for r in discovery.reports]
        details = [sample.detail for sample in samples] + [failure.message for failure in failures if failure]
        return f"No GPU answers. {details[0]}. {CHECK_THE_DRIVER}" if details else None

    def _warnings(self, discovery: Discovery, gpus: tuple[Gpu, ...]) -> tuple[str, ...]:
        warnings = [
            f"The GPU at index {index} {UNIDENTIFIED}. {failure.message}. {CHECK_THE_DRIVER}"
            for index, failure in (discovery.unidentified if self.incomplete else ())
        ]
        for gpu in gpus:
            if trouble := binding_trouble(gpu):
                warnings.append(trouble)
            if gpu.mig and gpu.mig.pending != gpu.mig.enabled:
                mode = "on" if gpu.mig.pending else "off"
                warnings.append(f"MIG mode on {gpu.uuid} will be {mode} after its next reset.")
            if self.health(gpu.uuid).remap_pending:
                warnings.append(f"{gpu.uuid} has a memory repair pending. Reset it when it is idle.")
        return tuple(warnings)

    def _remove_stale_addresses(self, present: Gpu) -> None:
        """Forget a GPU whose PCI address this one has taken, and clear the minor of one whose minor it has taken."""
        for other in [gpu for gpu in self.gpus.values() if gpu.uuid != present.uuid]:
            if present.pci_bus_id and other.pci_bus_id == present.pci_bus_id:
                del self.gpus[other.uuid]
            elif present.minor is not None and other.minor == present.minor:
                self.gpus[other.uuid] = replace(other, minor=None)
