"""This node's GPUs: their inventory, their health, and the changes that we make to them.

NVML runs in child processes, so a stuck call can be killed and an upgraded library loaded while we keep serving.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from dataclasses import replace
from pathlib import Path
from typing import Any

from dra_gpu.core.codec import decode
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.bus import why_away
from dra_gpu.core.gpu.health import HealthRules
from dra_gpu.core.gpu.inventory import Fault, Gpu
from dra_gpu.core.gpu.processes import GpuProcess
from dra_gpu.core.gpu.readings import Readings
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.node.files import HostError
from dra_gpu.node.gpu import host
from dra_gpu.node.gpu.attachment import Holders, Unneeded
from dra_gpu.node.gpu.child import Child, RequestError
from dra_gpu.node.gpu.discovery import run_discovery
from dra_gpu.node.gpu.instance_memory import InstanceMemories
from dra_gpu.node.gpu.state import GpuState, HardwareState
from dra_gpu.node.gpu.state_store import GpuStateStore
from dra_gpu.node.gpu.supervisor import STOPPING, Supervisor
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Failure, Limits
from dra_gpu.node.vfio.bus import BusReader

__all__ = ["Hardware", "HardwareState", "Limits", "discover"]

DEFAULT_LIMITS = Limits()
SCRAPE_SHARE = 0.3  # of the limit on a query: 3 s, well inside Prometheus's usual 10
REMEDIES = {
    "NVML_ERROR_IN_USE": "A process or a monitoring agent such as DCGM has the GPU open. Stop it, or wait for it.",
    "NVML_ERROR_NO_PERMISSION": "Run dra-gpu's container privileged.",
    "NVML_ERROR_INSUFFICIENT_RESOURCES": "Another MIG instance is in the way; `nvidia-smi mig -lgi` lists them.",
    "NVML_ERROR_NOT_SUPPORTED": "This GPU or the NVIDIA driver does not support that.",
    "NVML_ERROR_RESET_REQUIRED": "Reset the GPU, or reboot the node if it is a virtual machine.",
}


def discover(machine: Machine, *, limits: Limits = DEFAULT_LIMITS) -> HardwareState:
    """Discover the GPUs once, without writing or logging anything."""
    child = Child(machine.nvml_command, limits, lambda child, notification: None)
    try:
        found = run_discovery(machine, child, limits, hurry=True)
    except HostError as error:
        return HardwareState(None, (), str(error), nvidia_present=True, epoch=0)
    finally:
        child.kill()
        child.wait(limits.poll)
    known = GpuState()
    known.apply_discovery(found, driver_changed=False)
    state = known.state()
    assert state is not None
    return state


class Hardware:
    """Thread-safe. Calls on different GPUs run in parallel; each has a time limit and fails with TemporaryError.

    `on_change` is called from any thread after `state()` has changed. It must return quickly and, of this class's
    methods, call only `state`.
    """

    def __init__(
        self, machine: Machine, state_dir: Path, on_change: Callable[[], None], *, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        self._machine = machine
        self._limits = limits
        self._store = GpuStateStore(state_dir, on_change)
        self._supervisor = Supervisor(machine, limits, self._store, BusReader(machine, state_dir))
        self._scraping = threading.Lock()
        self._memories = InstanceMemories()

    def start(self) -> None:
        """Returns at once, while a child discovers the GPUs."""
        self._store.load(host.boot_id(self._machine))
        self._supervisor.start()

    def stop(self) -> None:
        self._supervisor.stop()
        self._store.sync()

    def state(self) -> HardwareState | None:
        """Never blocks. None until the first discovery has answered or timed out."""
        return self._store.state

    def set_rules(self, rules: HealthRules) -> None:
        with self._store.changing() as known:
            known.set_rules(rules, time.monotonic())
        self._supervisor.wake()

    def keep_closed(self, gpu_uuids: frozenset[str], *, cordoned: bool = False) -> None:
        """Set which GPUs to keep closed. It takes effect shortly, and their XIDs are missed while it lasts.

        If the NVIDIA driver opens all GPUs or none, they are closed only under a cordon, or if they are all.
        """
        if (unneeded := Unneeded(gpu_uuids, cordoned)) != self._supervisor.unneeded:
            self._supervisor.unneeded = unneeded
            self._supervisor.wake()

    def keep_nvml_closed(self, reason: str | None) -> None:
        """End every NVML process and start none, so that the kernel module can be unloaded. None undoes it.

        Meanwhile `reason` is the state's problem, and every request fails with it.
        """
        if reason != self._supervisor.closed_because:
            self._supervisor.closed_because = reason
            self._supervisor.wake()

    def require_open(self) -> None:
        """Call this before running a program that opens the NVIDIA driver, such as nvidia-smi."""
        if reason := self._supervisor.closed_because:
            raise TemporaryError(reason)

    def set_holders(self, entries: Iterable[LedgerEntry]) -> None:
        """Say what is in use."""
        if (holders := Holders.of(entries)) != self._supervisor.holders:
            self._supervisor.holders = holders
            self._supervisor.wake()

    def refresh(self, gpu_uuid: str) -> Gpu:
        """Read the GPU again. This and the three changes below update `state()` before they return."""
        return self._change("read", "refresh", gpu_uuid)

    def set_mig_mode(self, gpu_uuid: str, enabled: bool) -> Gpu:
        """Only where no reset is needed. Idempotent, and a failure leaves no pending mode behind."""
        return self._change(f"turn MIG mode {'on' if enabled else 'off'} for", "set_mig_mode", gpu_uuid, enabled)

    def set_pending_mig_mode(self, gpu_uuid: str, enabled: bool) -> Gpu:
        """The mode that the GPU has after its next reset."""
        return self._change("set the pending MIG mode of", "set_mig_mode", gpu_uuid, enabled, True)

    def create_partition(self, gpu_uuid: str, partition: Partition, compute_slices: tuple[int, ...] = ()) -> Gpu:
        """Idempotent: it completes a GPU instance that lacks compute instances. By default one of those fills it."""
        return self._change(f"create {_named(partition)} on", "create_partition", gpu_uuid, partition, compute_slices)

    def destroy_partition(self, gpu_uuid: str, partition: Partition) -> Gpu:
        """Destroy the GPU instance of that profile in that place, if there is one."""
        return self._change(f"destroy {_named(partition)} on", "destroy_partition", gpu_uuid, partition)

    def compute_mode(self, gpu_uuid: str) -> int:
        return int(self._request("read the compute mode of", "compute_mode", gpu_uuid))

    def set_compute_mode(self, gpu_uuid: str, mode: int) -> None:
        self._request("set the compute mode of", "set_compute_mode", gpu_uuid, mode)

    def power_limit(self, gpu_uuid: str) -> int | None:
        """In milliwatts. None: it is the default."""
        limit: int | None = self._request("read the power limit of", "power_limit", gpu_uuid)
        return limit

    def set_power_limit(self, gpu_uuid: str, milliwatts: int) -> None:
        self._request("set the power limit of", "set_power_limit", gpu_uuid, milliwatts)

    def close_for_reset(self, gpu_uuid: str) -> None:
        """Until `reopen`, and for one GPU at a time. If the NVIDIA driver opens all GPUs or none, all are closed."""
        self._supervisor.set_resetting(gpu_uuid)
        with self._store.changing() as known:
            known.note_reset(gpu_uuid, time.monotonic(), done=False)

    def reopen(self, gpu_uuid: str, was_reset: bool) -> None:
        if was_reset:
            with self._store.changing() as known:
                known.note_reset(gpu_uuid, time.monotonic(), done=True)
        self._supervisor.set_resetting(None)

    def follow_bus(self, bus: BusReader) -> None:
        """Replaces the reader that knows only the state folder."""
        self._supervisor.bus.reader = bus

    def offer_vfio(self, offered: bool) -> None:
        """Whether the inventory has each GPU's PCI facts, and the GPUs that others have bound to vfio-pci."""
        self._supervisor.bus.configure(offers_vfio=offered)

    def read_bus(self) -> None:
        """Call this after a change to a binding. A GPU that is being rebound is then closed, as for a reset."""
        self._supervisor.bus.read()

    def wait_until_closed(self, gpu_uuid: str) -> None:
        self._supervisor.wait_until_closed(gpu_uuid)

    def why_away(self, gpu_uuid: str) -> str | None:
        with self._store.reading() as known:
            return why_away(known.away[gpu_uuid]) if gpu_uuid in known.away else None

    def require_usable(self) -> None:
        """Raises unless NVML works and may be used. Single GPUs, or all, may still not answer."""
        self.require_open()
        with self._store.reading() as known:
            problem = known.discovery.problem if known.discovery else "The GPUs are still being discovered."
        if cause := STOPPING.message if self._supervisor.stopped else problem:
            raise TemporaryError(cause)

    def lasting_fault(self, gpu_uuid: str) -> Fault | None:
        """A fault whose cause is still there. The others only wait out `health.recoverySeconds`."""
        with self._store.reading() as known:
            health = known.health(gpu_uuid)
        return health.faults[-1] if health.faults and health.well_since is None else None

    def is_persistent(self, gpu_uuid: str) -> bool:
        """As last seen, like the next."""
        with self._store.reading() as known:
            return bool(known.health(gpu_uuid).sample.persistent)

    def is_confidential(self, gpu_uuid: str) -> bool:
        with self._store.reading() as known:
            return known.is_confidential(gpu_uuid)

    def set_memory_limits(self, gpu_uuid: str, limits: Mapping[str, int | None]) -> Mapping[str, str]:
        """Bytes by the path of a cgroup; None clears one. Each is read back. Returns why any is not confirmed."""
        return dict(self._request("set a memory limit on", "set_memory_limits", gpu_uuid, limits))

    def busy(self, ref: DeviceRef) -> bool:
        """Whether NVML lists a process there. False proves nothing: it hides those of other PID namespaces."""
        with self._store.reading() as known:
            if known.is_gone(ref.gpu_uuid) or ref.gpu_uuid in known.away:
                return False
        return bool(self._request("list the processes on", "busy", ref.gpu_uuid, ref.partition))

    def readings(self) -> Mapping[str, Readings]:
        """By GPU UUID. A GPU that we keep closed, or that is slow, has at most its last XID."""
        readings = self._read_watched()
        with self._store.reading() as known:
            remembered = {uuid: health.xids[-1].number for uuid, health in known.gpu_health.items() if health.xids}
            for uuid, xid in (remembered | known.last_xids).items():
                if uuid in known.gpus:
                    readings[uuid] = replace(readings.get(uuid, Readings()), last_xid=xid)
        return readings

    def processes(self) -> Mapping[str, tuple[GpuProcess, ...]]:
        """By GPU UUID, without the GPUs that we keep closed, that are slow, or whose processes NVML does not list."""
        answers = self._supervisor.ask_processes()
        futures.wait(answers.values(), SCRAPE_SHARE * self._limits.query)
        done = {uuid: answer for uuid, answer in answers.items() if answer.done() and not answer.exception()}
        return {uuid: tuple(map(GpuProcess._make, answer.result())) for uuid, answer in done.items()}

    def xid_counts(self) -> Mapping[tuple[str, int], int]:
        """By GPU UUID and XID, since this process started."""
        with self._store.reading() as known:
            return dict(known.xid_counts)

    def _read_watched(self) -> dict[str, Readings]:
        with self._scraping:
            with self._store.reading() as known:
                gpus = list(known.gpus.values())
            instances = self._memories.to_read(gpus, self._supervisor.holders.partitions, time.monotonic())
            answers = self._supervisor.ask_readings(instances)
            futures.wait(answers.values(), SCRAPE_SHARE * self._limits.query)
            if instances:
                self._supervisor.wake()
            done = {uuid: answer for uuid, answer in answers.items() if answer.done() and not answer.exception()}
            return self._memories.completed({uuid: decode(Readings, answer.result()) for uuid, answer in done.items()})

    def _change(self, action: str, operation: str, gpu_uuid: str, *arguments: object) -> Gpu:
        self._request(action, operation, gpu_uuid, *arguments)
        with self._store.reading() as known:
            if gpu := known.gpus.get(gpu_uuid):
                return gpu
        raise TemporaryError(f"cannot {action} {gpu_uuid}: another board has just taken its place.")

    def _request(self, action: str, operation: str, gpu_uuid: str, *arguments: object) -> Any:
        cannot = f"cannot {action} {gpu_uuid}:"
        self._store.discovered.wait(self._limits.query)
        if cause := self.why_away(gpu_uuid):
            raise TemporaryError(f"{cannot} {cause}")
        with self._store.reading() as known:
            if known.discovery is None:
                raise TemporaryError(f"{cannot} the GPUs are still being discovered. The log names any slow call.")
            if known.discovery.problem:
                raise TemporaryError(f"{cannot} {known.discovery.problem}")
            if gpu_uuid not in known.gpus:
                raise TemporaryError(f"{cannot} this node has no such GPU. `nvidia-smi -L` lists those it has.")
            target, sample = known.target(gpu_uuid), known.health(gpu_uuid).sample
        try:
            if sample.reach == "hung":  # each try could leave another process stuck in the kernel
                raise RequestError(Failure("hung", sample.detail))
            return self._supervisor.request(operation, target, *arguments)
        except RequestError as error:
            raise TemporaryError(f"{cannot} {_explained(error.failure)}") from None


def _named(partition: Partition) -> str:
    return f"the partition of profile {partition.profile_id} at slice {partition.placement.start}"


def _explained(failure: Failure) -> str:
    if failure.has_remedy:
        return failure.message
    remedy = REMEDIES.get(failure.message.rpartition(" ")[2], "If that lasts, see `nvidia-smi -q` on the node.")
    return f"{failure.message}. {remedy}"
