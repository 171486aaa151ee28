"""Set the hardware up for a holder, describe it for the runtime, and put it back."""

import time
from collections.abc import Mapping, Sequence
from typing import cast

from dra_gpu.core import cdi
from dra_gpu.core.changes import changes_to_undo, find_partition, plan_changes, wanted_settings
from dra_gpu.core.edits import ContainerEdits
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu import Gpu, Inventory
from dra_gpu.core.holdings import Change, Grant, Holding
from dra_gpu.core.sharing import TimeSlice
from dra_gpu.node.hardware import Hardware
from dra_gpu.node.injection import Injector
from dra_gpu.node.machine import Machine
from dra_gpu.node.mps import MpsControl, MpsDaemon, client_limits
from dra_gpu.node.time_slice import get_time_slice, set_time_slice

# Only a try shows whether a GPU will change its MIG mode. After a refusal, new claims go elsewhere for this long.
REFUSAL_SECONDS = 300.0


class Fitter:
    """Every method can be repeated. The caller holds the locks of the holder's GPUs."""

    def __init__(self, machine: Machine, hardware: Hardware, mps: MpsControl, injector: Injector) -> None:
        self._machine, self._hardware, self._mps = machine, hardware, mps
        self.injector = injector  # replaced when the configuration changes
        self.common_edits: ContainerEdits | None = None  # as last found
        self._refusals: dict[str, tuple[bool, float]] = {}  # by GPU: the MIG mode that it refused, and when

    def find_driver_files(self) -> ContainerEdits:
        """Raises TemporaryError if a container would lack something that it needs."""
        self.common_edits = self.injector.common(self._inventory())
        return self.common_edits

    def boot_id(self) -> str:
        return self._machine.boot_id()

    def refused_modes(self) -> Mapping[str, bool]:
        """By GPU UUID, the MIG mode that it has lately failed to switch to. Needs no lock."""
        since = time.monotonic() - REFUSAL_SECONDS
        return {uuid: enabled for uuid, (enabled, at) in self._refusals.copy().items() if at > since}

    def plan(self, holding: Holding, others: Sequence[Holding]) -> tuple[Change, ...]:
        for uuid in {grant.portion.gpu_uuid for grant in holding.grants if grant.portion.partition or grant.on_demand}:
            self._hardware.refresh(uuid)  # the other instance, or an administrator, may just have changed it
        return plan_changes(holding, others, self._gpus(holding), self.boot_id(), self._read_setting)

    def apply(self, holding: Holding) -> None:
        """Follows `plan`, which has just read the GPUs."""
        for change in holding.changes:
            uuid = change.gpu_uuid
            gpu = self._gpus(holding)[uuid]
            grant = next(g for g in holding.grants if g.portion.gpu_uuid == uuid and not g.admin)
            if change.kind == "mig-mode":
                self._switch_mode(gpu, grant.portion.partition is not None)
            elif change.partition:
                if not find_partition(gpu, change.partition):
                    self._hardware.create_partition(uuid, change.partition)
            elif (wanted := wanted_settings(grant).get(change.kind)) is not None:
                self._write_setting(uuid, change.kind, wanted)
        for daemon in self._daemons(holding):
            self._mps.ensure(daemon)

    def undo(self, holding: Holding, others: Sequence[Holding]) -> None:
        still_needed = {name for other in others if other.state != "reserved" for name in _daemon_names(other)}
        for name in _daemon_names(holding) - still_needed:
            self._mps.remove(name)
        for change in changes_to_undo(holding, others, self.boot_id()):
            uuid = change.gpu_uuid
            if change.partition:
                self._hardware.destroy_partition(uuid, change.partition)
            elif change.kind != "mig-mode":
                self._write_setting(uuid, change.kind, change.before)
            elif (mig := self._hardware.refresh(uuid).mig) and not mig.instances:
                self._hardware.set_mig_mode(uuid, change.before == "on")

    def edits(self, holding: Holding) -> tuple[ContainerEdits, dict[str, ContainerEdits]]:
        """What every container of the holder gets, and what each CDI device adds. Makes no NVML call."""
        injector, gpus = self.injector, self._gpus(holding)
        devices: dict[str, ContainerEdits] = {}
        for grant in holding.grants:
            gpu, name = gpus[grant.portion.gpu_uuid], cdi.device_name(holding, grant)
            edits = injector.device(gpu, self._instance_ids(grant, gpu))
            if mps := grant.sharing.mps:
                edits += self._mps.edits(mps.daemon)
                if mps.per_client:
                    edits += client_limits(mps.thread_percentage, mps.memory_limit_mib)
            devices[name] = devices.get(name, ContainerEdits()) + edits
        return self.find_driver_files() + injector.for_gpus(list(gpus.values())), devices

    def is_astray(self, holding: Holding) -> bool:
        """Whether the holder's old spec could now lead to somebody else's device, because numbers are reused."""
        state = self._hardware.state()
        if state is None or state.inventory is None or state.problem:
            return False
        gpus = {gpu.uuid: gpu for gpu in state.inventory.gpus}
        return any(
            (gpu := gpus.get(portion.gpu_uuid)) is None
            or self._has_lost_its_minor(gpu)
            or (portion.partition is not None and find_partition(gpu, portion.partition) is None)
            for portion in holding.portions
        )

    def _switch_mode(self, gpu: Gpu, enabled: bool) -> None:
        if not (gpu.mig and gpu.mig.enabled == gpu.mig.pending == enabled):
            try:
                self._hardware.set_mig_mode(gpu.uuid, enabled)
            except TemporaryError:
                self._refusals[gpu.uuid] = (enabled, time.monotonic())
                raise
        self._refusals.pop(gpu.uuid, None)

    def _inventory(self) -> Inventory:
        state = self._hardware.state()
        if state is None or state.inventory is None or state.problem:
            raise TemporaryError((state and state.problem) or "the driver is still looking for GPUs. Wait a moment.")
        return state.inventory

    def _gpus(self, holding: Holding) -> Mapping[str, Gpu]:
        gpus = {gpu.uuid: gpu for gpu in self._inventory().gpus if gpu.uuid in holding.gpu_uuids}
        for grant in holding.grants:
            if (gpu := gpus.get(grant.portion.gpu_uuid)) is None or self._has_lost_its_minor(gpu):
                raise TemporaryError(
                    f"the board of {grant.device}, {grant.portion.gpu_uuid}, is no longer in this node. "
                    "Delete the pod to get another device."
                )
        return gpus

    def _has_lost_its_minor(self, gpu: Gpu) -> bool:
        """A lost GPU is remembered with the minor it had, which a working one may have taken since."""
        state = self._hardware.state()
        if state is None or state.inventory is None or all(fault.gpu_uuid != gpu.uuid for fault in state.faults):
            return False
        return any(other.minor == gpu.minor and other.uuid != gpu.uuid for other in state.inventory.gpus)

    @staticmethod
    def _instance_ids(grant: Grant, gpu: Gpu) -> tuple[int, int] | None:
        if grant.portion.partition is None:
            return None
        if found := find_partition(gpu, grant.portion.partition):
            return found[0].id, found[1].id
        if grant.admin:
            return None  # admin access never makes a partition; until somebody does, it sees the board
        raise TemporaryError(f"the partition {grant.device} has vanished. Delete the pod to get another device.")

    def _daemons(self, holding: Holding) -> list[MpsDaemon]:
        daemons = []
        for name in sorted(_daemon_names(holding)):
            members = {
                self._device_uuid(holding, grant): mps
                for grant in holding.grants
                if (mps := grant.sharing.mps) and mps.daemon == name
            }
            first = next(iter(members.values()))
            limits = {
                uuid: m.memory_limit_mib for uuid, m in members.items() if m.memory_limit_mib and not m.per_client
            }
            threads = None if first.per_client else first.thread_percentage
            daemons.append(MpsDaemon(name, tuple(sorted(members)), threads, limits, first.multi_user))
        return daemons

    def _device_uuid(self, holding: Holding, grant: Grant) -> str:
        gpu, partition = self._gpus(holding)[grant.portion.gpu_uuid], grant.portion.partition
        found = partition and find_partition(gpu, partition)
        return found[1].uuid if found else gpu.uuid

    def _read_setting(self, gpu_uuid: str, kind: str) -> str:
        if kind != "time-slice":
            return str(self._hardware.compute_mode(gpu_uuid))
        try:
            return get_time_slice(self._machine, gpu_uuid)
        except InputError:
            return "Default"  # all that a board without the setting can do; asking it for another interval fails

    def _write_setting(self, gpu_uuid: str, kind: str, value: str) -> None:
        if self._read_setting(gpu_uuid, kind) == value:
            return  # so that undoing a setting that the board refused still succeeds
        if kind == "time-slice":
            set_time_slice(self._machine, gpu_uuid, cast(TimeSlice, value))
        else:
            self._hardware.set_compute_mode(gpu_uuid, int(value))


def _daemon_names(holding: Holding) -> set[str]:
    return {grant.sharing.mps.daemon for grant in holding.grants if grant.sharing.mps}
