"""Applies and undoes the hardware changes of a ledger entry, and collects its CDI edits."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import structlog

from dra_gpu.core.cdi.cuda_images import can_have_extra_libcuda, without_extra_libcuda
from dra_gpu.core.cdi.edits import ContainerEdits, uuid_variable
from dra_gpu.core.cdi.spec import cdi_device_name
from dra_gpu.core.claims.mps_shares import summed_limits
from dra_gpu.core.errors import DeviceUnavailable, InputError, TemporaryError
from dra_gpu.core.gpu.inventory import Gpu, Inventory
from dra_gpu.core.gpu.sharing import DEFAULT_COMPUTE_MODE, TimeSlice
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.kube.objects import Pod
from dra_gpu.core.ledger.changes import changes_to_undo, plan_changes, setup_for
from dra_gpu.core.ledger.entries import Change, GrantedDevice, LedgerEntry
from dra_gpu.core.view import Obstacle
from dra_gpu.node.cdi.injector import Injector
from dra_gpu.node.files import HostError
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.gpu.time_slice import get_time_slice, set_time_slice
from dra_gpu.node.limits.hook import LimitHook
from dra_gpu.node.machine import Machine
from dra_gpu.node.mps.control import DaemonFailed, MpsControl, client_limits
from dra_gpu.node.mps.protocol import MpsDaemon
from dra_gpu.node.vfio.passthrough import Passthrough, passed_through

log = structlog.get_logger()

# Only an attempt shows whether a GPU will change its MIG mode, or whether its MPS daemon starts. After a refusal, new
# pods go elsewhere for this long.
REFUSAL_SECONDS = 300.0


class DeviceConfigurator:
    """Every method is idempotent. The caller holds the locks of the entry's GPUs."""

    def __init__(
        self,
        machine: Machine,
        hardware: Hardware,
        mps: MpsControl,
        injector: Injector,
        pods_by_uid: Callable[[], Mapping[str, Pod]] = dict,
        limit_hook: LimitHook | None = None,
        passthrough: Passthrough | None = None,
    ) -> None:
        self._limit_hook, self._passthrough = limit_hook, passthrough
        self._machine, self._hardware, self._mps, self._pods_by_uid = machine, hardware, mps, pods_by_uid
        self.injector = injector  # replaced when the configuration changes
        self.common_edits: ContainerEdits | None = None  # as last found
        self._pods_seen: dict[str, dict[str, Pod]] = {}  # by holder
        self._ended: set[str] = set()  # the holders whose pods have ended, and whose undo has not finished
        self._refusals: dict[str, tuple[bool, float]] = {}  # by GPU: the MIG mode that it refused, and when
        self._obstacles: dict[tuple[str, str], tuple[Obstacle, float]] = {}  # by kind and GPU, each with its end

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

    def obstacles(self) -> tuple[Obstacle, ...]:
        """Those that attempts have shown. Needs no lock."""
        return tuple(obstacle for obstacle, until in self._obstacles.copy().values() if time.monotonic() < until)

    def plan(self, entry: LedgerEntry, others: Sequence[LedgerEntry], *, has_spec: bool) -> tuple[Change, ...]:
        """With a CDI spec its pods may be running, and a compute mode that is set under those is no leftover."""
        for uuid in {g.ref.gpu_uuid for g in entry.distinct_grants if g.on_demand or handler_for(g.ref).needs_mig_mode}:
            self._hardware.refresh(uuid)  # another dra-gpu process, or an administrator, may just have changed it
        found = (lambda uuid: None) if has_spec else self._found_compute_mode
        return plan_changes(entry, others, self._gpus(entry), self.boot_id(), self._read_setting, found)

    def apply(self, entry: LedgerEntry, *, is_new: bool = False) -> None:
        """Call `plan` first: this relies on the state of the GPUs that it has just read."""
        self._ended.discard(entry.id)
        for change in entry.changes:
            uuid = change.gpu_uuid
            gpu = self._gpus(entry)[uuid]
            grant = next(g for g in entry.distinct_grants if g.ref.gpu_uuid == uuid and not g.admin)
            setup = setup_for(entry, grant)
            if change.kind == "mig-mode":
                self._switch_mode(gpu, setup.mig_mode)
            elif change.partition:
                if not change.partition.find_on(gpu):
                    self._hardware.create_partition(uuid, change.partition)
            elif change.kind in setup.settings:
                self._write_setting(uuid, change.kind, setup.settings[change.kind])
            elif change.kind == "compute-mode" and setup.unusable_compute_modes:
                self._write_setting(uuid, change.kind, DEFAULT_COMPUTE_MODE)
        for daemon in self._daemons(entry):
            self._ensure(daemon, entry)
        for ref in entry.refs:
            if ref.vfio and entry.injection != "foreign":  # NVIDIA's DRA driver numbers its VFIO devices otherwise
                self._vfio().take(self._gpus(entry)[ref.gpu_uuid], is_new=is_new)

    def undo(self, entry: LedgerEntry, others: Sequence[LedgerEntry]) -> None:
        """Uses only the recorded changes, which another release or NVIDIA's DRA driver may have made."""
        self._pods_seen.pop(entry.id, None)
        self._ended.add(entry.id)
        # Two holders that only wait for NVML must not keep each other's MPS daemon, which holds the kernel module.
        clients = (o for o in others if o.state == "active" or (o.state == "releasing" and o.id not in self._ended))
        still_needed = {name for other in clients for name in _daemon_names(other)}
        for name in _daemon_names(entry) - still_needed:
            self._mps.remove(name)
        if rebound := {ref.gpu_uuid for ref in entry.refs if ref.vfio}:
            for uuid in sorted(rebound - passed_through(others)):
                self._vfio().give_back(uuid)
        for change in changes_to_undo(entry, others, self.boot_id()):
            uuid = change.gpu_uuid
            if change.partition:
                self._hardware.destroy_partition(uuid, change.partition)
            elif change.kind != "mig-mode":
                self._write_setting(uuid, change.kind, change.before)
            elif (mig := self._hardware.refresh(uuid).mig) and not mig.instances:
                self._hardware.set_mig_mode(uuid, change.before == "on")
        self._ended.discard(entry.id)

    def edits(self, entry: LedgerEntry) -> tuple[ContainerEdits, dict[str, ContainerEdits]]:
        """What every container of the holder gets, and what each CDI device adds. Makes no NVML call."""
        injector, gpus = self.injector, self._gpus(entry)
        devices: dict[str, ContainerEdits] = {}
        for grant in entry.distinct_grants:
            gpu, name = gpus[grant.ref.gpu_uuid], cdi_device_name(entry, grant)
            if grant.ref.vfio:
                devices[name] = self._vfio().edits(gpu, grant)
                continue
            if gpu.pci and gpu.pci.binding != "host":
                if not grant.admin:
                    raise TemporaryError(f"{grant.device} is not back from vfio-pci yet. It will be tried again.")
                devices[name] = uuid_variable(gpu.uuid)  # a monitoring agent starts without it, and must not hold it
                continue
            location = handler_for(grant.ref).locate(gpu)
            # Admin access never creates a partition. Until somebody else does, it gets the whole GPU.
            if location is None and not grant.admin:
                raise DeviceUnavailable(f"the partition {grant.device} has vanished.")
            edits = injector.device(gpu, location.instance_ids if location else None)
            edits += uuid_variable(location.uuid if location else gpu.uuid)
            if mps := grant.sharing.mps:
                edits += self._mps.edits(mps.daemon)
                if mps.per_client:
                    edits += client_limits(*summed_limits(entry, grant, self._pods_of(entry).values()))
            if grant.sharing.cgroup:
                edits += self._limit_edits(entry, name)
            devices[name] = devices.get(name, ContainerEdits()) + edits
        if all(grant.ref.vfio for grant in entry.distinct_grants):
            return ContainerEdits(), devices
        common = self.find_driver_files() + injector.for_gpus(list(gpus.values()))
        return common if can_have_extra_libcuda(entry, self._pods_of(entry)) else without_extra_libcuda(common), devices

    def has_stale_spec(self, entry: LedgerEntry) -> bool:
        """Whether the entry's CDI spec could now lead to another's device, as minors and instance IDs are reused."""
        state = self._hardware.state()
        if state is None or state.inventory is None or state.problem:
            return False
        gpus = {gpu.uuid: gpu for gpu in state.inventory.gpus}
        return any(
            (gpu := gpus.get(ref.gpu_uuid)) is None
            or self._has_lost_its_minor(gpu)
            or handler_for(ref).locate(gpu) is None
            for ref in entry.refs
        )

    def _vfio(self) -> Passthrough:
        if self._passthrough is None:
            raise TemporaryError("only `dra-gpu run` can serve a VFIO device.")
        return self._passthrough

    def _limit_edits(self, entry: LedgerEntry, name: str) -> ContainerEdits:
        if self._limit_hook is None:
            raise TemporaryError("only `dra-gpu run` can serve a share with a memory limit.")
        self._limit_hook.make_folder()
        limited = (g for g in entry.distinct_grants if g.sharing.cgroup and cdi_device_name(entry, g) == name)
        return self._limit_hook.edits(entry.id, name, {grant.ref.gpu_uuid for grant in limited})

    def _switch_mode(self, gpu: Gpu, enabled: bool) -> None:
        if not (gpu.mig and gpu.mig.enabled == gpu.mig.pending == enabled):
            try:
                self._hardware.set_mig_mode(gpu.uuid, enabled)
            except HostError:
                raise  # the GPU was never asked
            except TemporaryError:
                self._refusals[gpu.uuid] = (enabled, time.monotonic())
                raise
        self._refusals.pop(gpu.uuid, None)

    def _ensure(self, daemon: MpsDaemon, entry: LedgerEntry) -> None:
        """The daemon of a share or replica is the same for every pod. That of a claim may fail by its own config."""
        clients = (
            grant for grant in entry.distinct_grants if grant.sharing.mps and grant.sharing.mps.daemon == daemon.name
        )
        shared = {grant.ref.gpu_uuid for grant in clients if grant.ref.share}
        try:
            self._mps.ensure(daemon)
        except DaemonFailed as error:
            for uuid in shared:
                obstacle = Obstacle("no-mps", f"{error} It is tried again within five minutes.", uuid)
                self._obstacles[obstacle.kind, uuid] = (obstacle, time.monotonic() + REFUSAL_SECONDS)
            raise
        for uuid in shared:
            self._obstacles.pop(("no-mps", uuid), None)

    def _inventory(self) -> Inventory:
        state = self._hardware.state()
        if state is None or state.inventory is None or state.problem:
            raise TemporaryError((state and state.problem) or "dra-gpu is still looking for GPUs. Wait a moment.")
        return state.inventory

    def _gpus(self, entry: LedgerEntry) -> Mapping[str, Gpu]:
        gpus = {gpu.uuid: gpu for gpu in self._inventory().gpus if gpu.uuid in entry.gpu_uuids}
        for grant in entry.distinct_grants:
            if (gpu := gpus.get(grant.ref.gpu_uuid)) is None or self._has_lost_its_minor(gpu):
                raise DeviceUnavailable(
                    f"the board of {grant.device}, {grant.ref.gpu_uuid}, is no longer in this node."
                )
        return gpus

    def _has_lost_its_minor(self, gpu: Gpu) -> bool:
        """A lost GPU is remembered with the minor it had, which a working one may have taken since."""
        state = self._hardware.state()
        if state is None or state.inventory is None or all(fault.gpu_uuid != gpu.uuid for fault in state.faults):
            return False
        return any(other.minor == gpu.minor and other.uuid != gpu.uuid for other in state.inventory.gpus)

    def _daemons(self, entry: LedgerEntry) -> list[MpsDaemon]:
        daemons = []
        for name in sorted(_daemon_names(entry)):
            members = {
                self._device_uuid(entry, grant): mps
                for grant in entry.distinct_grants
                if (mps := grant.sharing.mps) and mps.daemon == name
            }
            first = next(iter(members.values()))
            limits = {
                uuid: m.memory_limit_mib for uuid, m in members.items() if m.memory_limit_mib and not m.per_client
            }
            threads = None if first.per_client else first.thread_percentage
            daemons.append(MpsDaemon(name, tuple(sorted(members)), threads, limits, first.multi_user))
        return daemons

    def _device_uuid(self, entry: LedgerEntry, grant: GrantedDevice) -> str:
        gpu = self._gpus(entry)[grant.ref.gpu_uuid]
        location = handler_for(grant.ref).locate(gpu)
        return location.uuid if location else gpu.uuid

    def _pods_of(self, entry: LedgerEntry) -> dict[str, Pod]:
        """A pod's volumes never change, so one that is no longer listed counts as it was last seen."""
        listed, seen = self._pods_by_uid(), self._pods_seen.get(entry.id, {})
        pods = self._pods_seen[entry.id] = {uid: pod for uid in entry.pods if (pod := listed.get(uid) or seen.get(uid))}
        return pods

    def _found_compute_mode(self, gpu_uuid: str) -> str | None:
        """A GPU that does not tell is almost always in DEFAULT, so its pod is not held up."""
        try:
            return self._read_setting(gpu_uuid, "compute-mode")
        except TemporaryError as error:
            log.warning("granting a GPU whose compute mode is unknown", error=str(error))
            return None

    def _read_setting(self, gpu_uuid: str, kind: str) -> str:
        if kind != "time-slice":
            return str(self._hardware.compute_mode(gpu_uuid))
        self._hardware.require_open()
        try:
            return get_time_slice(self._machine, gpu_uuid)
        except InputError:
            return "Default"  # the only interval of a GPU without the setting; asking it for another fails

    def _write_setting(self, gpu_uuid: str, kind: str, value: str) -> None:
        if self._read_setting(gpu_uuid, kind) == value:
            return  # so that undoing a setting that the GPU refused still succeeds
        if kind == "time-slice":
            try:
                set_time_slice(self._machine, gpu_uuid, cast(TimeSlice, value))
            except InputError as error:
                self._obstacles["no-time-slice", gpu_uuid] = (Obstacle("no-time-slice", str(error), gpu_uuid), math.inf)
                raise
        else:
            self._hardware.set_compute_mode(gpu_uuid, int(value))


def _daemon_names(entry: LedgerEntry) -> set[str]:
    return {grant.sharing.mps.daemon for grant in entry.distinct_grants if grant.sharing.mps}
