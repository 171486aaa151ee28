"""Resets one GPU with nvidia-smi, since NVML has no call for it, and puts back what the reset takes away."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from dra_gpu.core.errors import DraGpuError, TemporaryError
from dra_gpu.core.gpu.bus import why_away
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.repair import cause_of
from dra_gpu.core.gpu.reset import ResetError, SavedSettings, saved_layout, setback_of, why_not_alone
from dra_gpu.core.ledger.changes import without_our_changes
from dra_gpu.node.cdi.programs import missing_program, run_nvidia_smi, summary
from dra_gpu.node.files import HostError, disk_errors
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.gpu.persistence import set_persistence
from dra_gpu.node.gpu.time_slice import get_time_slice, set_time_slice
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.maintenance import Maintenance
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Clock

log = structlog.get_logger()
T = TypeVar("T")

# NVSentinel reports under two minutes for a whole reset with its checks.
RESET_SECONDS = 120.0
# Another instance of dra-gpu, or a monitoring agent that polls, lets go of the GPU within this time.
IN_USE_SECONDS = 15.0
# A GPU may refuse changes while it starts, or while its fabric registers it.
RESTORE_TRIES, PAUSE_SECONDS = 5, 2.0
# nvidia-smi inherits this lock, so that one which outlives us, or is stuck in the kernel, still counts as a reset.
LOCK = "reset"
# A look at the lock takes it for an instant, and any process that we start has a copy of it until its exec.
LOCK_PATIENCE_SECONDS = 0.5
REMEDIES = {
    "in-use": "Stop what has it open, such as DCGM or a process outside Kubernetes.",
    "refused": "Reboot the node instead.",
    "failed": "See the node's kernel log, and reboot the node.",
}


class GpuResetter:
    def __init__(
        self, machine: Machine, hardware: Hardware, maintenance: Maintenance, locks: Locks, clock: Clock
    ) -> None:
        self._machine, self._hardware, self._maintenance = machine, hardware, maintenance
        self._locks, self._clock = locks, clock
        self.seconds = RESET_SECONDS

    def why_not(self, gpu: Gpu) -> str | None:
        """Why no attempt would succeed."""
        if self._hardware.is_confidential(gpu.uuid):
            return "It is in confidential computing mode, and would have to be attested again."
        return why_away(gpu) or why_not_alone(gpu)

    def reset(self, uuid: str, *, keep_layout: bool = True) -> None:
        """Call this inside `Maintenance.take`. Raises ResetError, or another TemporaryError if it is cut short."""
        gpu = self._gpu(uuid)
        if cause := self.why_not(gpu) or missing_program(self._machine.driver_root, "nvidia-smi", "A reset"):
            raise ResetError("refused", cause)
        with self._only_reset(self.seconds) as lock:
            saved = self._save(uuid, keep_layout)
            self._hardware.require_usable()
            self._maintenance.owe(uuid, saved)
            setback = self._run(uuid, saved, lock)
        if setback and setback.outcome == "in-use":  # so it has lost nothing, and it may be too broken to ask
            saved = SavedSettings(saved.persistent)
        try:
            # After a timeout, an nvidia-smi that still runs must be the last.
            with self._only_reset(0) if setback and setback.outcome == "failed" else contextlib.nullcontext():
                self._restore(uuid, saved, check=setback is None)
        except DraGpuError as error:
            if setback is None:
                self._hardware.require_usable()  # then it is not the GPU's fault, and `finish` goes on later
            raise setback or ResetError("failed", f"It was reset, but {error}") from error
        self._maintenance.owe(uuid, None)
        if setback:
            raise setback
        if fault := self._hardware.lasting_fault(uuid):
            raise ResetError("failed", f"It was reset, but still has a fault. {cause_of(fault)}")

    def is_under_way(self) -> bool:
        return self._locks.is_taken(LOCK)

    def finish(self, uuid: str) -> str | None:
        """Ends work on a GPU that was cut short. Returns why its settings are lost, if they are."""
        with self._maintenance.resume(uuid) as owed:
            if owed is None:
                return None
            with self._only_reset(0):
                self._hardware.require_usable()
                if any(entry.state == "active" for entry in self._maintenance.holders(uuid)):  # from release 0.1.0
                    owed = SavedSettings(owed.persistent, owed.power_milliwatts)
                try:
                    self._restore(uuid, owed, check=False)
                except DraGpuError as error:
                    self._hardware.require_usable()  # we may only be shutting down
                    return str(error)
        return None

    def _gpu(self, uuid: str) -> Gpu:
        self._hardware.require_usable()
        state = self._hardware.state()
        assert state and state.inventory
        ours = without_our_changes(state.inventory, self._maintenance.holders(uuid), self._machine.boot_id())
        if gpu := next((gpu for gpu in ours.gpus if gpu.uuid == uuid), None):
            return gpu
        raise ResetError("refused", "It is no longer in this node.")

    @contextlib.contextmanager
    def _only_reset(self, seconds: float) -> Iterator[int]:
        deadline = self._clock.monotonic() + seconds
        with disk_errors("take the lock", Path(LOCK)):
            while (descriptor := self._locks.try_take(LOCK)) is None and self._clock.monotonic() < deadline:
                self._clock.sleep(PAUSE_SECONDS / 10)
            if descriptor is None and (descriptor := self._locks.take_within(LOCK, LOCK_PATIENCE_SECONDS)) is None:
                raise ResetError("in-use", "The reset of a GPU of this node has not ended yet.")
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _save(self, uuid: str, keep_layout: bool) -> SavedSettings:
        """A faulty GPU may not answer. Its layout and persistence mode are then those last seen."""
        if not _if_readable(partial(self._hardware.refresh, uuid)):
            layout = saved_layout(self._gpu(uuid)) if keep_layout else SavedSettings()
            return replace(layout, persistent=self._hardware.is_persistent(uuid))
        gpu = self._gpu(uuid)
        saved = replace(
            saved_layout(gpu) if keep_layout else SavedSettings(),
            persistent=self._hardware.is_persistent(uuid),
            power_milliwatts=_if_readable(partial(self._hardware.power_limit, uuid)),
        )
        if not keep_layout or (gpu.mig and (gpu.mig.enabled or gpu.mig.pending)):  # MIG mode has neither of these
            return saved
        interval = _if_readable(partial(get_time_slice, self._machine, uuid))
        mode = _if_readable(partial(self._hardware.compute_mode, uuid))
        return replace(saved, compute_mode=mode or None, time_slice=None if interval == "Default" else interval)

    def _run(self, uuid: str, saved: SavedSettings, lock: int) -> ResetError | None:
        was_reset = False
        self._hardware.close_for_reset(uuid)
        try:
            if saved.persistent:
                with contextlib.suppress(TemporaryError):  # the reset then says that the GPU is in use
                    set_persistence(self._machine, uuid, False)
            self._run_nvidia_smi(uuid, lock)
            was_reset = True
        except ResetError as error:
            return error
        finally:
            self._hardware.reopen(uuid, was_reset)
        return None

    def _run_nvidia_smi(self, uuid: str, lock: int) -> None:
        patience = self._clock.monotonic() + IN_USE_SECONDS
        while True:
            self._hardware.require_open()  # an upgrade of the NVIDIA driver may have begun since the last try
            try:
                status, output = run_nvidia_smi(
                    self._machine.driver_root, "--gpu-reset", "-i", uuid, seconds=self.seconds, inherit=(lock,)
                )
            except HostError as error:
                raise ResetError("in-use", str(error)) from error
            except TemporaryError as error:
                raise ResetError("failed", str(error)) from error
            if (outcome := setback_of(status, output)) is None:
                return
            if outcome != "in-use" or self._clock.monotonic() >= patience:
                raise ResetError(outcome, f"nvidia-smi exited with {status}: {summary(output)}. {REMEDIES[outcome]}")
            self._clock.sleep(PAUSE_SECONDS)

    def _restore(self, uuid: str, saved: SavedSettings, *, check: bool) -> None:
        """Idempotent."""
        for _ in range(RESTORE_TRIES - 1):
            try:
                return self._put_back(uuid, saved, check)
            except DraGpuError as error:
                log.warning("cannot restore a GPU yet", gpu=uuid, error=str(error))
            self._clock.sleep(PAUSE_SECONDS)
        return self._put_back(uuid, saved, check)

    def _put_back(self, uuid: str, saved: SavedSettings, check: bool) -> None:
        hardware = self._hardware
        if saved.persistent:  # first, or the GPU would forget the others with its last client
            hardware.require_usable()
            set_persistence(self._machine, uuid, True)
        if not check and saved == SavedSettings(saved.persistent):
            return
        gpu = hardware.refresh(uuid)  # before any instance hides whether a row remap has ended
        if saved.power_milliwatts:
            hardware.set_power_limit(uuid, saved.power_milliwatts)
        if saved.compute_mode:
            hardware.set_compute_mode(uuid, saved.compute_mode)
        if saved.time_slice:
            set_time_slice(self._machine, uuid, saved.time_slice)
        if saved.mig_mode and gpu.mig and not gpu.mig.enabled and gpu.mig.switchable:
            hardware.set_mig_mode(uuid, True)
        for instance in saved.instances:
            if instance.compute_slices:  # one without is offered to nobody, and cannot be made through `hardware`
                hardware.create_partition(uuid, instance.partition, instance.compute_slices)


def _if_readable(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except HostError:
        raise
    except DraGpuError as error:
        log.info("a setting is unknown, so it is not restored after the reset", reason=str(error))
        return None
