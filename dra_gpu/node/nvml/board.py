"""Reads one GPU in the child, and reports changes to the parent."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from dra_gpu.core.gpu.health import MAX_FAILED_POLLS
from dra_gpu.core.gpu.inventory import Gpu, Mig, MigProfile
from dra_gpu.core.gpu.prerequisites import Prerequisites
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.ledger.device_ref import Partition
from dra_gpu.node.files import HostError
from dra_gpu.node.nvml import describe, mig, processes, sensors
from dra_gpu.node.nvml.calls import UNSUPPORTED, CallError, call, optional, unless
from dra_gpu.node.nvml.layout import Layout
from dra_gpu.node.nvml.protocol import Failure, Report, Target
from dra_gpu.node.pci import is_off_the_bus

Send = Callable[[str, object], None]
ATTEMPTS = 3  # an administrator's change in the middle of a read makes handles stale
REPEAT_SECONDS = 60.0  # an unchanged GPU is still reported now and then, for its energy counter
OFF_THE_BUS = Failure("lost", "the GPU does not answer on the PCI bus")


class Board:
    def __init__(self, uuid: str, target: Target, sys_root: Path, send: Send) -> None:
        self.uuid = uuid
        self.target = replace(target, uuid=uuid)
        self.send = send
        self.lock = threading.RLock()  # keeps a read from seeing half a change
        self.changed_at = -math.inf
        self._sys_root = sys_root
        self._handle: Any = None
        self._gpu: Gpu | None = None
        self._layout = Layout()
        self._described = False
        self._unregistered: str | None = None  # when it was described
        self._confidential = False
        self._last: Report | None = None
        self._repeats = 0  # reports in a row with the same failing queries

    def new_handle(self) -> Any:
        """By address where we know it: a search by UUID opens other GPUs, and fails if any of them is lost."""
        try:
            handle = None
            if self.target.pci_bus_id:
                handle = unless(UNSUPPORTED, "nvmlDeviceGetHandleByPciBusId", self.target.pci_bus_id)
            handle = handle or call("nvmlDeviceGetHandleByUUID", self.uuid)
        except CallError as error:
            if error.code == pynvml.NVML_ERROR_NOT_FOUND:
                raise CallError("lost", "NVML no longer lists the GPU") from None
            raise
        if call("nvmlDeviceGetUUID", handle) != self.uuid:
            raise CallError("lost", "another GPU has taken its address")
        self._handle = handle
        return handle

    def read(self, handle: Any = None) -> Report:
        with self.lock:
            for attempt in range(ATTEMPTS):
                report = self._read(handle if attempt == 0 else None)
                if report.failure is None or report.failure.kind != "error":
                    break
            return report

    def report(self, *, always_send: bool, after_read: Callable[[], None] = lambda: None) -> Report:
        """Read the GPU and tell the parent."""
        with self.lock:
            report = self.read()
            after_read()
            if always_send or self._needs_sending(report):
                self._repeats = self._repeats + 1 if _failing(report) == _failing(self._last) else 1
                self._last = report
                self.send("report", report)
            return report

    def is_unchanged(self, *, thorough: bool) -> bool:
        """Whether the GPU seems to match the last report. Much cheaper than `read`."""
        with self.lock:
            last, handle = self._last, self._handle
            if last is None or last.gpu is None or last.sample is None or time.monotonic() - last.at > REPEAT_SECONDS:
                return False
            if self._owes_repeat():
                return False
            state, sample = last.gpu.mig, last.sample
            try:
                if state and mig.read_mode(handle) != (state.enabled, state.pending):
                    return False
                if sample.recovery_action is None:
                    # Any query that has to reach the board. In MIG mode only its devices have a compute mode.
                    query = "nvmlDeviceGetMemoryInfo" if self.mig_enabled() else "nvmlDeviceGetComputeMode"
                    if optional(query, handle) is None and self._is_off_the_bus():
                        return False
                pending = sample.prerequisites and sample.prerequisites.are_pending
                if (thorough or pending) and self._prerequisites(handle) != sample.prerequisites:
                    return False
                if not thorough:
                    return sample.recovery_action is None or sensors.recovery_action(handle) == sample.recovery_action
                if not self._described:
                    return False
                if state and state.enabled and not self._layout.is_unchanged(handle, state.profiles):
                    return False
                return sensors.read_sample(handle, state, energy_from=sample) == replace(sample, prerequisites=None)
            except CallError:
                return False

    def mig_enabled(self) -> bool:
        return bool(self._gpu and self._gpu.mig and self._gpu.mig.enabled)

    def has_instances(self) -> bool:
        return bool(self._gpu and self._gpu.mig and self._gpu.mig.instances)

    def report_created(self, profile: MigProfile, instance: Any) -> None:
        """Like `current`, but it reads only that GPU instance where it can."""
        with self.lock:
            last, gpu = self._last, self._gpu
            if last and last.sample and gpu and gpu.mig and self._layout.add(self._handle, profile, instance):
                self._gpu = replace(gpu, mig=replace(gpu.mig, instances=self._layout.instances))
                self._last = replace(last, gpu=self._gpu)
                self.send("report", Report(self.uuid, time.monotonic(), self._gpu))
            else:
                self.current()

    def current(self) -> Gpu:
        """Read and report the GPU, and raise if that fails."""
        report = self.report(always_send=True)
        if report.failure:
            raise CallError(report.failure.kind, report.failure.message)
        assert report.gpu is not None
        return report.gpu

    def profile(self, partition: Partition) -> MigProfile | None:
        """The partition's profile, or None while MIG mode is off."""
        mode = mig.read_mode(self.new_handle())
        if not mode or not mode[0]:
            return None
        gpu = self._gpu if self._gpu and self.mig_enabled() else self.current()
        profile = gpu.mig.profile(partition.profile_id) if gpu.mig else None
        if profile is None:
            raise CallError("error", f"the GPU has no MIG profile with ID {partition.profile_id}")
        return profile

    def readings(self, instance_ids: Collection[int] = ()) -> Readings:
        """With the memory of those GPU instances. To read that may subscribe this session to them until it ends."""
        handle = self.new_handle()
        readings = sensors.read_readings(handle)
        if not instance_ids:
            return readings
        # An administrator may be changing the layout, which must not cost the board's own readings.
        with self.lock, contextlib.suppress(CallError):
            devices = {id_: self._layout.device_of(handle, id_) for id_ in instance_ids}
            found = [sensors.read_instance_memory(id_, device) for id_, device in devices.items() if device]
            readings = replace(readings, instances=tuple(filter(None, found)))
        return readings

    def busy(self, partition: Partition | None) -> bool:
        try:
            with self.lock:
                handle = self.new_handle()
                if partition is None:
                    return processes.has_processes(handle)
                profile = self.profile(partition)
                found = mig.find(handle, profile, partition.placement) if profile else None
                return found is not None and processes.has_processes(handle, found[1], partition.compute_instance)
        except CallError as error:
            if self._failure(error).kind == "lost":
                return False
            raise

    def _read(self, handle: Any) -> Report:
        at = time.monotonic()
        try:
            handle = self._handle = handle or self.new_handle()
            gpu = self._read_gpu(handle)
            sample, prerequisites = sensors.read_sample(handle, gpu.mig), self._prerequisites(handle)
            if prerequisites.unregistered != self._unregistered:  # its links and clique follow the registration
                self._described = False
                gpu = self._read_gpu(handle)
        except CallError as error:
            return Report(self.uuid, at, self._gpu, failure=self._failure(error))
        if sample.failing and self._is_off_the_bus():
            return Report(self.uuid, at, gpu, failure=OFF_THE_BUS)
        return Report(self.uuid, at, gpu, replace(sample, prerequisites=prerequisites))

    def _prerequisites(self, handle: Any) -> Prerequisites:
        unregistered = describe.unregistered(handle, self._unregistered)
        return Prerequisites(unregistered, sensors.ready_state() if self._confidential else "off")

    def _failure(self, error: CallError) -> Failure:
        return OFF_THE_BUS if not error.is_fatal and self._is_off_the_bus() else error.failure

    def _is_off_the_bus(self) -> bool:
        return is_off_the_bus(self._sys_root, self.target.pci_bus_id)

    def _owes_repeat(self) -> bool:
        """The parent counts the unknown errors, because only it knows whether the query ever answered."""
        return bool(_failing(self._last)) and self._repeats < MAX_FAILED_POLLS

    def _read_gpu(self, handle: Any) -> Gpu:
        """`_gpu` is kept at each step, so that a GPU which fails half-way can still be named."""
        if self._gpu is None or not self._described:
            just_opened = self._gpu is None
            self._gpu = describe.identify(handle, self.uuid, self.target.index)
            self.target = replace(self.target, pci_bus_id=self._gpu.pci_bus_id)
            if just_opened:
                describe.await_registration(handle)
            self._unregistered = describe.unregistered(handle, self._unregistered)
            self._confidential = sensors.is_confidential()
            self._gpu = describe.describe(handle, self._gpu)
            with contextlib.suppress(HostError):  # the next thorough poll tries again
                self._gpu, self._described = describe.with_sysfs(self._gpu, self._sys_root), True
        gpu, state = self._gpu, None
        if mode := mig.read_mode(handle):
            enabled, pending = mode
            if self.mig_enabled() and not enabled:  # MIG mode hides the NVLinks
                gpu = describe.describe(handle, gpu)
            same_mode = gpu.mig and gpu.mig.enabled == enabled  # some drivers list profiles only in MIG mode
            profiles = gpu.mig.profiles if gpu.mig and same_mode else mig.read_profiles(handle, gpu.memory_bytes)
            instances = self._layout.read(handle, profiles) if enabled else ()
            state = Mig(enabled, pending, mig.is_switchable(gpu), profiles, instances)
        self._gpu = replace(gpu, minor=describe.read_minor(handle), mig=state)
        return self._gpu

    def _needs_sending(self, report: Report) -> bool:
        last = self._last
        if last is None or last.sample is None or report.sample is None or report.at - last.at > REPEAT_SECONDS:
            return True
        if self._owes_repeat() or report.gpu != last.gpu:
            return True
        return replace(report.sample, energy=last.sample.energy) != last.sample


def _failing(report: Report | None) -> tuple[str, ...]:
    return report.sample.failing if report and report.sample else ()
