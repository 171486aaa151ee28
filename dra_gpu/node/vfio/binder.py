"""Moves a board's functions between their drivers and vfio-pci. Each method can follow a kill at any step of any."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.bus import stuck_message
from dra_gpu.node.cdi.programs import run_program
from dra_gpu.node.files import HostError, disk_errors, status_of
from dra_gpu.node.gpu.module_users import module_users
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.machine import Machine
from dra_gpu.node.vfio import write
from dra_gpu.node.vfio.records import Function
from dra_gpu.node.vfio.sysfs import Sysfs, is_vfio

# The NVIDIA driver takes a few seconds to stop a GPU. Kubelet waits 45 s for a prepare.
WRITE_SECONDS = 20.0
MOST_USERS_NAMED = 4


class StuckUnbind(TemporaryError):
    pass


def writer_lock(address: str) -> str:
    """The child inherits it, so it is taken for as long as a write is in the kernel, even after we have died."""
    return f"vfio-write-{address}"


class Binder:
    def __init__(self, machine: Machine, locks: Locks) -> None:
        self._machine, self._locks, self._sysfs = machine, locks, Sysfs(machine)
        self._command = machine.sysfs_command or (sys.executable, "-I", "-S", write.__file__)
        self.seconds = WRITE_SECONDS

    def is_writing(self, address: str, patience: float = 0.5) -> bool:
        """It needs some patience, because a look at the lock takes it for an instant."""
        try:
            with self._locks.hold([writer_lock(address)], patience):
                return False
        except HostError:
            raise
        except TemporaryError:
            return True

    def require_not_writing(self, address: str) -> None:
        if self.is_writing(address):
            raise StuckUnbind(stuck_message(address))

    def functions(self, address: str) -> tuple[Function, ...]:
        """As they are now, the GPU first."""
        sysfs = self._sysfs
        return tuple(Function(a, sysfs.driver(a), sysfs.override(a)) for a in (address, *sysfs.companions(address)))

    def vfio_driver(self, address: str) -> str:
        """Loads its module if need be."""
        module = self._sysfs.module_for(address)
        if driver := self._sysfs.driver_of(module):
            return driver
        output = run_program([*self._command, "load", self._machine.host_root, module], self.seconds)[1]
        if driver := self._sysfs.driver_of(module):
            return driver
        raise TemporaryError(
            f"cannot load the kernel module {module}: {output.rstrip('.') or 'it has no PCI driver'}. Install the "
            "package that has it for the node's kernel."
        )

    def is_bound(self, functions: Sequence[Function]) -> bool:
        return all(is_vfio(self._sysfs.driver(function.address)) for function in functions)

    def bind(self, functions: Sequence[Function]) -> None:
        for function in functions:
            if not is_vfio(self._sysfs.driver(function.address)):
                self._write(functions[0].address, self._move(function.address, self.vfio_driver(function.address)))

    def restore(self, functions: Sequence[Function]) -> None:
        """A driver that has been unloaded meanwhile takes its function when it is loaded again."""
        sysfs, gpu = self._sysfs, functions[0].address
        self.require_not_writing(gpu)  # or the reads below could block
        for function in functions:
            address, writes = function.address, []
            if status_of(sysfs.devices / address) is None:
                continue
            driver = function.driver if function.driver and status_of(sysfs.drivers / function.driver) else None
            if sysfs.driver(address) != driver:
                writes = self._move(address, driver)
            if writes or sysfs.override(address) != function.override:
                self._write(gpu, [*writes, sysfs.devices / address / "driver_override", function.override])

    def users(self, paths: Sequence[str]) -> str:
        """The processes that have one of these device nodes open, in words. Without hostPID there are none."""
        pattern = re.compile(rf"({'|'.join(map(re.escape, paths))})( \(deleted\))?$")
        named = [
            f"{user.command!r} (PID {user.pid}{f', in the pod with UID {user.pod_uid}' if user.pod_uid else ''})"
            for user in module_users(self._machine, pattern)
        ]
        more = len(named) - MOST_USERS_NAMED
        return ", ".join(named[:MOST_USERS_NAMED]) + (f" and {more} more" if more > 0 else "")

    def _move(self, address: str, driver: str | None) -> list[Path | str]:
        """The override comes first, so that no other driver takes the function while it has none."""
        device = self._sysfs.devices / address
        writes: list[Path | str] = [device / "driver_override", driver] if driver else []
        if self._sysfs.driver(address):
            writes += [device / "driver/unbind", address]
        return [*writes, self._sysfs.drivers / driver / "bind", address] if driver else writes

    def _write(self, gpu: str, writes: Sequence[Path | str]) -> None:
        self.require_not_writing(gpu)
        with disk_errors("take the lock", Path(writer_lock(gpu))):
            lock = self._locks.take(writer_lock(gpu))  # the GPU's work lock keeps other writers away
        try:
            status, output = run_program([*self._command, "write", *writes], self.seconds, inherit=(lock,))
        except HostError:
            raise
        except TemporaryError as error:
            raise StuckUnbind(stuck_message(gpu)) from error
        finally:
            os.close(lock)
        if status:
            cause = output or f"the process that writes to sysfs ended with {status}"
            raise TemporaryError(f"{cause}. See the node's kernel log; dra-gpu's container must be privileged.")
