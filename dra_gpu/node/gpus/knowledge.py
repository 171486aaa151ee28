"""All that has been learnt about the GPUs. It does no I/O and takes no lock."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dra_gpu.core import health
from dra_gpu.core.gpu import Fault, Gpu, Inventory
from dra_gpu.core.health import HealthRules, Verdict, Xid
from dra_gpu.node.gpus.child import CHECK_THE_DRIVER
from dra_gpu.node.gpus.survey import Survey
from dra_gpu.node.nvml.protocol import Failure, Report, Target, XidEvent

UNIDENTIFIED = "cannot be identified and is not offered"


@dataclass(frozen=True)
class HardwareState:
    inventory: Inventory | None  # the last known; a GPU that was ever seen stays in it, with a Fault
    faults: tuple[Fault, ...]
    problem: str | None  # why NVML is unusable now, with the remedy; then every known GPU has a Fault
    nvidia_present: bool  # False on an ordinary node, where idling is right
    epoch: int  # grows when the driver, the boot or the device nodes may have changed
    warnings: tuple[str, ...] = ()  # worth an operator's attention, but no GPU's fault


class Knowledge:
    def __init__(self) -> None:
        self.rules = HealthRules()
        self.gpus: dict[str, Gpu] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self.last_xids: dict[str, int] = {}
        self.boot_id: str | None = None
        self.survey: Survey | None = None
        self.incomplete = False  # some GPU has never been read in full
        self._versions: tuple[str, int | None] | None = None
        self._read_at: dict[str, float] = {}
        self._epoch = 0

    def remember(self, inventory: Inventory) -> None:
        self._versions = inventory.driver_version, inventory.cuda_version
        self.gpus = {gpu.uuid: gpu for gpu in inventory.gpus}

    def adopt(self, verdicts: Mapping[str, Verdict]) -> None:
        """Take over what an earlier or an overlapping instance decided later than we did."""
        for uuid, verdict in verdicts.items():
            if verdict.changed > self.verdict(uuid).changed:
                self.verdicts[uuid] = verdict

    def verdict(self, uuid: str) -> Verdict:
        return self.verdicts.get(uuid) or Verdict()

    def target(self, uuid: str) -> Target:
        return Target(self.gpus[uuid].index, uuid, self.gpus[uuid].pci_bus_id)

    def set_rules(self, rules: HealthRules, now: float) -> None:
        self.rules = rules
        self.verdicts = {uuid: health.after_rules(uuid, old, rules, now) for uuid, old in self.verdicts.items()}

    def take_survey(self, survey: Survey, *, driver_changed: bool) -> None:
        upgraded = bool(self._versions and survey.driver_version not in (None, self._versions[0]))
        if survey.boot_id != self.boot_id:
            self.boot_id, self.verdicts = survey.boot_id, {}
        elif survey.unloaded or upgraded:
            self.verdicts = {uuid: health.after_driver_reload(old, survey.at) for uuid, old in self.verdicts.items()}
        if driver_changed or upgraded or (self.survey and self.survey.problem and not survey.problem):
            self._epoch += 1
        self.survey = survey
        if survey.problem or survey.driver_version is None:
            return
        self._versions = survey.driver_version, survey.cuda_version
        for report in survey.reports:
            if report.gpu and (report.uuid not in self.gpus or not report.failure):
                self._make_room(report.gpu)
                self.gpus.setdefault(report.uuid, report.gpu)
            self.take_report(report)
        missing = self.gpus.keys() - {report.uuid for report in survey.reports}
        failures = dict(survey.nameless)
        for uuid in missing:
            # Indexes can shift, so with a nameless GPU about, this one's absence is not proven.
            unproven = failures.get(self.gpus[uuid].index) or next(iter(failures.values()), None)
            self.take_report(Report(uuid, survey.at, failure=unproven or Failure("lost", "")))
        failed = [self.gpus.get(report.uuid) for report in survey.reports if report.failure]
        half_read = any(gpu is None or not gpu.pci_distances for gpu in failed)
        self.incomplete = half_read or len(survey.nameless) > len(missing)

    def take_report(self, report: Report) -> None:
        known = self.gpus.get(report.uuid)
        if known is None or report.at < self._read_at.get(report.uuid, 0):
            return
        self._read_at[report.uuid] = report.at
        if report.gpu and not report.failure:
            distances = {**known.pci_distances, **report.gpu.pci_distances}  # only a survey measures them
            self.gpus[report.uuid] = replace(report.gpu, pci_distances=distances)
            if report.gpu.minor != known.minor:
                self._make_room(report.gpu)
                self._epoch += 1
        if signs := report.failure.signs() if report.failure else report.signs:
            verdict = self.verdict(report.uuid)
            self.verdicts[report.uuid] = health.after_signs(report.uuid, verdict, signs, self.rules, report.at)

    def take_xid(self, event: XidEvent) -> None:
        if (gpu := self.gpus.get(event.uuid)) is None:
            return
        self.xid_counts[event.uuid, event.xid] += 1
        self.last_xids[event.uuid] = event.xid
        instances = gpu.mig.instances if gpu.mig else ()
        placement = next((instance.placement for instance in instances if instance.id == event.gpu_instance), None)
        xid = Xid(event.xid, placement)
        self.verdicts[event.uuid] = health.after_xid(event.uuid, self.verdict(event.uuid), xid, self.rules, event.at)

    def may_hold(self, uuid: str) -> bool:
        """An open GPU cannot be reset. Nor can one that has work on it, and there we would rather hear the XIDs."""
        verdict, mig = self.verdict(uuid), self.gpus[uuid].mig
        if any(fault.placement is None for fault in verdict.faults):
            return False
        awaits_reset = verdict.faults or verdict.signs.remap_pending or (mig and mig.pending != mig.enabled)
        return not awaits_reset or (verdict.signs.in_use and verdict.returns_at(self.rules) is None)

    def is_gone(self, uuid: str) -> bool:
        """Lost, or provably not in this node."""
        if self.survey is None or self.survey.problem:
            return False
        return self.verdict(uuid).signs.reach == "lost" if uuid in self.gpus else not self.survey.nameless

    def inventory(self) -> Inventory | None:
        if self._versions is None:
            return None
        gpus = sorted(self.gpus.values(), key=lambda gpu: (gpu.pci_bus_id is None, gpu.pci_bus_id or "", gpu.index))
        return Inventory(*self._versions, tuple(gpus))

    def state(self) -> HardwareState | None:
        if self.survey is None:
            return None
        inventory, problem = self.inventory(), self.survey.problem
        gpus = inventory.gpus if inventory else ()
        faults = [fault for gpu in gpus for fault in self.verdict(gpu.uuid).faults]
        if problem:  # running pods have their own sessions, and may be fine
            faults += [Fault(gpu.uuid, "driver-unavailable", problem, failed=False) for gpu in gpus]
        problem = problem or self._silence()
        return HardwareState(
            inventory, tuple(faults), problem, self.survey.nvidia_present, self._epoch, self._warnings(gpus)
        )

    def _silence(self) -> str | None:
        """A problem of the node's, if no GPU at all answers."""
        assert self.survey is not None
        signs = [self.verdict(uuid).signs for uuid in self.gpus]
        if not all(sign.reach in ("hung", "error") for sign in signs):
            return None
        failures = [failure for _, failure in self.survey.nameless] + [r.failure for r in self.survey.reports]
        details = [sign.detail for sign in signs] + [failure.message for failure in failures if failure]
        return f"No GPU answers. {details[0]}. {CHECK_THE_DRIVER}" if details else None

    def _warnings(self, gpus: tuple[Gpu, ...]) -> tuple[str, ...]:
        assert self.survey is not None
        warnings = [
            f"The GPU at index {index} {UNIDENTIFIED}. {failure.message}. {CHECK_THE_DRIVER}"
            for index, failure in (self.survey.nameless if self.incomplete else ())
        ]
        for gpu in gpus:
            if gpu.mig and gpu.mig.pending != gpu.mig.enabled:
                mode = "on" if gpu.mig.pending else "off"
                warnings.append(f"MIG mode on {gpu.uuid} will be {mode} after its next reset.")
            if self.verdict(gpu.uuid).signs.remap_pending:
                warnings.append(f"{gpu.uuid} has a memory repair pending. Reset it when it is idle.")
        return tuple(warnings)

    def _make_room(self, present: Gpu) -> None:
        """A board at another's address has replaced it. A minor that has moved must not lead to the wrong board."""
        for other in [gpu for gpu in self.gpus.values() if gpu.uuid != present.uuid]:
            if present.pci_bus_id and other.pci_bus_id == present.pci_bus_id:
                del self.gpus[other.uuid]
            elif present.minor is not None and other.minor == present.minor:
                self.gpus[other.uuid] = replace(other, minor=None)
