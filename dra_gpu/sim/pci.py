"""The kernel's PCI drivers, IOMMU groups and VFIO. As a program, this stands in for the child that writes to sysfs.

The files under sys/ are the state. `tests/vfio_trials.py` holds the answers against those of a real kernel.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dra_gpu.node.files import names_in, read_text
from dra_gpu.node.vfio.write import write_all
from dra_gpu.sim import driver_root, xids
from dra_gpu.sim.state import Board, Node
from dra_gpu.sim.store import Store, is_locked

NVIDIA, VFIO = "nvidia", "vfio-pci"
VFIO_MAJOR, MISC_MAJOR, API_MINOR = 243, 10, 196
# Files that no kernel has: the driver that claims a function without an override, and the one that has it after a boot.
OWN_DRIVER, BOOT_DRIVER = "simulated_driver", "simulated_boot_driver"
NO_MODULE = "no-vfio-module"
POLL_SECONDS = 0.02


class Kernel:
    def __init__(self, store: Store) -> None:
        self._store, self._sys = store, store.folder / "sys"
        self.devices, self._drivers = self._sys / "bus/pci/devices", self._sys / "bus/pci/drivers"

    def add_function(self, address: str, group: str | None, driver: str, memory_bytes: int = 16384) -> None:
        """Completes a function's folder. Without a group, the machine has no IOMMU."""
        device = self.devices / address
        for name in OWN_DRIVER, BOOT_DRIVER:
            (device / name).write_text(driver)
        (device / "driver_override").write_text("(null)\n")
        (device / "resource").write_text(f"{1 << 40:#018x} {(1 << 40) + memory_bytes - 1:#018x} {0x14220C:#018x}\n")
        (self._drivers / driver).mkdir(parents=True, exist_ok=True)
        self.set_group(address, group)
        self._attach(address, driver)

    def set_group(self, address: str, group: str | None) -> None:
        link = self.devices / address / "iommu_group"
        (link / "devices" / address).unlink(missing_ok=True)
        link.unlink(missing_ok=True)
        if group is not None:
            members = self._sys / "kernel/iommu_groups" / group / "devices"
            members.mkdir(parents=True, exist_ok=True)
            _link(members / address, self.devices / address)
            _link(link, members.parent)
            self._group_file(group).touch()

    def driver(self, address: str) -> str | None:
        link = self.devices / address / "driver"
        return link.readlink().name if link.is_symlink() else None

    def group(self, address: str) -> str | None:
        link = self.devices / address / "iommu_group"
        return link.readlink().name if link.is_symlink() else None

    def load(self, module: str) -> str | None:
        """Returns what modprobe would complain of."""
        if module.replace("_", "-") != VFIO or (self._store.state / NO_MODULE).exists():
            return f"modprobe: FATAL: Module {module} not found"
        (self._drivers / VFIO).mkdir(parents=True, exist_ok=True)
        _numbers(self._sys / "class/misc/vfio", MISC_MAJOR, API_MINOR)
        return None

    def write(self, path: str, value: str) -> None:
        """Raises OSError. An unbind blocks for as long as anything has the function open."""
        file = Path(path)
        folder = file.parent.resolve(strict=True)
        if file.name == "driver_override":
            file.write_text(f"{value or '(null)'}\n")
        elif not (self.devices / value).exists():
            raise _error(errno.ENODEV)
        elif file.name == "unbind":
            if self.driver(value) != folder.name:
                raise _error(errno.ENODEV)
            self._unbind(value)
        elif file.name == "drivers_probe":
            if self.driver(value) is None and (self._drivers / self._match(value)).exists():
                self._bind(value, self._match(value))
        elif self._match(value) != folder.name:
            raise _error(errno.ENODEV)
        elif self.driver(value):
            raise _error(errno.EBUSY)
        else:
            self._bind(value, folder.name)

    @contextlib.contextmanager
    def open_group(self, group: str) -> Iterator[bool]:
        """As a virtual machine does. Yields whether the group is viable."""
        if not (self._sys / "class/vfio" / group).exists():
            raise _error(errno.ENOENT)
        with self._group_file(group).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _error(errno.EBUSY) from None
            yield all(self.driver(member) in (None, VFIO, "pci-stub", "pcieport") for member in self._members(group))

    def boot(self) -> None:
        """Every function gets its first driver again."""
        for address in sorted(names_in(self.devices)):
            if driver := read_text(self.devices / address / BOOT_DRIVER):
                if driver == VFIO:
                    self.load(VFIO)
                self._detach(address)
                (self.devices / address / "driver_override").write_text(f"{VFIO if driver == VFIO else '(null)'}\n")
                self._attach(address, driver)
                self._tell_nvidia(address, driver == NVIDIA)

    def _match(self, address: str) -> str:
        override = read_text(self.devices / address / "driver_override").strip().replace("(null)", "")
        return override or read_text(self.devices / address / OWN_DRIVER)

    def _bind(self, address: str, driver: str) -> None:
        if driver == VFIO and self.group(address) is None:
            raise _error(errno.EINVAL)
        if driver == NVIDIA:
            self._tell_nvidia(address, True)
        self._attach(address, driver)

    def _unbind(self, address: str) -> None:
        driver, board = self.driver(address), _board_at(self._store.node(), address)
        self._detach(address)  # the link goes before the driver is asked to let go
        while driver == VFIO and is_locked(self._group_file(self.group(address) or "")):
            time.sleep(POLL_SECONDS)
        while driver == NVIDIA and board and self._is_open(board):
            time.sleep(POLL_SECONDS)
        if driver == NVIDIA:
            self._tell_nvidia(address, False)

    def _is_open(self, board: Board) -> bool:
        with self._store.gpu_lock(board.uuid):
            now = _board_at(self._store.node(), board.bus_id) or board
            has_users = now.persistence or bool(self._store.gpu(board.uuid).processes)
            return has_users or is_locked(self._store.clients_file(board.uuid))

    def _attach(self, address: str, driver: str) -> None:
        _link(self.devices / address / "driver", self._drivers / driver)
        _link(self._drivers / driver / address, self.devices / address)
        if driver == VFIO and (group := self.group(address)):
            _numbers(self._sys / "class/vfio" / group, VFIO_MAJOR, int(group))

    def _detach(self, address: str) -> None:
        (self.devices / address / "driver" / address).unlink(missing_ok=True)
        (self.devices / address / "driver").unlink(missing_ok=True)
        if (group := self.group(address)) and VFIO not in map(self.driver, self._members(group)):
            shutil.rmtree(self._sys / "class/vfio" / group, ignore_errors=True)

    def _tell_nvidia(self, address: str, bound: bool) -> None:
        """The NVIDIA driver forgets a GPU that leaves it, with its settings."""
        store = self._store
        with store.node_lock():
            node = store.node()
            if (board := _board_at(node, address)) is None or board.unbound != bound:
                return
            store.clear_settings(board.uuid)
            store.change_gpu(board.uuid, lambda state: xids.after_reset(board.model, state, time.time()))
            changed = replace(board, present=bound, unbound=not bound)
            node = replace(node, boards=tuple(changed if each is board else each for each in node.boards))
            store.write_node(node)
            driver_root.write_kernel_files(store, node)

    def _members(self, group: str) -> list[str]:
        return names_in(self._sys / "kernel/iommu_groups" / group / "devices")

    def _group_file(self, group: str) -> Path:
        return self._store.state / f"iommu-group-{group}"


def _board_at(node: Node, address: str) -> Board | None:
    return next((board for board in node.boards if board.bus_id == address), None)


def _link(path: Path, target: Path) -> None:
    """Relative, because a pod may see the folder at another path."""
    if not path.is_symlink():
        path.symlink_to(os.path.relpath(target.resolve(), path.parent.resolve()))


def _numbers(folder: Path, major: int, minor: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dev").write_text(f"{major}:{minor}\n")


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _write_unkillably(kernel: Kernel, path: str, value: str) -> None:
    """A write that is in the kernel goes on when its process is killed, and keeps that process's files open."""
    if (pid := os.fork()) == 0:
        try:
            kernel.write(path, value)
        except OSError as error:
            os._exit(error.errno or errno.EIO)
        os._exit(0)
    if number := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        raise _error(number)


def main(folder: str, verb: str, *arguments: str) -> str | None:
    kernel = Kernel(Store(Path(folder)))
    if verb == "load":
        return kernel.load(arguments[1])
    return write_all(arguments, lambda path, value: _write_unkillably(kernel, path, value))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
