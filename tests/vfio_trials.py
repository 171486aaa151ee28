"""Trials of sysfs and of our binder that a real kernel and the simulator must answer alike.

As a program it runs them on the real kernel, inside the guest of tests/vm/test_vfio.py.
"""

import contextlib
import errno
import fcntl
import json
import os
import struct
import sys
import tempfile
from pathlib import Path

from dra_gpu.core.gpu.sharing import Iommu
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.machine import Machine
from dra_gpu.node.vfio.binder import Binder, StuckUnbind
from dra_gpu.node.vfio.sysfs import Sysfs
from dra_gpu.node.vfio.write import write_to_kernel

ANSWERS = {
    "the group is fit": None,
    "loading the module": "vfio-pci",
    "a bind without an override": "ENODEV",
    "a bind while another driver is bound": "EBUSY",
    "override, unbind and probe": ["vfio-pci", True],
    "viable with the companion on its driver": False,
    "we see that too": True,
    "viable with a driverless companion": True,
    "a second open of the group": "EBUSY",
    "a probe with the override left set": "vfio-pci",
    "a cleared override": "(null)",
    "restored from there": True,
    "bound by us, and viable": [["vfio-pci", "vfio-pci"], True],
    "device nodes": ["/dev/vfio/GROUP", "/dev/vfio/vfio 10:196"],
    "an unbind under a guest": ["stuck", None, "still writing", "refused"],
    "after the guest has gone": ["done", True],
    "after a kill between unbind and bind": [None, True, True],
}


def _errno_of(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return None


def _ends(action):
    try:
        action()
    except StuckUnbind:
        return False
    return True


def run(machine, kernel, gpu, folder):
    """The GPU has one companion. `kernel` has `write`, `open_group` and `hold`."""
    sysfs, binder, found = Sysfs(machine), Binder(machine, Locks(folder)), {}
    original, group = binder.functions(gpu), sysfs.group(gpu)
    companion = original[1].address

    def write(path, value):
        return _errno_of(lambda: kernel.write(str(sysfs.devices.parent / path), value))

    def is_viable():
        with kernel.open_group(group) as viable:
            return viable

    def is_restored():
        binder.restore(original)
        return binder.functions(gpu) == original

    found["the group is fit"] = sysfs.obstacle(gpu, rebinding=True)
    found["loading the module"] = binder.vfio_driver(gpu)
    found["a bind without an override"] = write("drivers/vfio-pci/bind", gpu)
    write(f"devices/{gpu}/driver_override", "vfio-pci")
    found["a bind while another driver is bound"] = write("drivers/vfio-pci/bind", gpu)
    write(f"devices/{gpu}/driver/unbind", gpu)
    write("drivers_probe", gpu)
    found["override, unbind and probe"] = [sysfs.driver(gpu), (machine.sys / "class/vfio" / group).exists()]
    found["viable with the companion on its driver"] = is_viable()
    found["we see that too"] = companion in sysfs.obstacle(gpu, rebinding=False)
    write(f"devices/{companion}/driver/unbind", companion)
    found["viable with a driverless companion"] = is_viable()
    with kernel.open_group(group):
        found["a second open of the group"] = _errno_of(is_viable)
    write(f"devices/{gpu}/driver/unbind", gpu)
    write("drivers_probe", gpu)
    found["a probe with the override left set"] = sysfs.driver(gpu)
    write(f"devices/{gpu}/driver_override", "")
    found["a cleared override"] = sysfs.text(gpu, "driver_override")
    found["restored from there"] = is_restored()

    binder.bind(original)
    found["bound by us, and viable"] = [[sysfs.driver(gpu), sysfs.driver(companion)], is_viable()]
    own, api = sysfs.device_nodes(gpu, Iommu(api_device=True))
    found["device nodes"] = [own.path.replace(group, "GROUP"), f"{api.path} {api.major}:{api.minor}"]
    with kernel.hold(group, gpu, own):
        hasty = Binder(machine, Locks(folder))
        hasty.seconds = 1
        while sysfs.driver(gpu):  # on a busy machine the child may not have come that far
            ended = _ends(lambda: hasty.restore(original))
            hasty.seconds *= 2
        found["an unbind under a guest"] = [
            "done" if ended else "stuck",
            sysfs.driver(gpu),
            "still writing" if binder.is_writing(gpu) else "done",
            "done" if _ends(lambda: binder.restore(original)) else "refused",
        ]
    found["after the guest has gone"] = ["still writing" if binder.is_writing(gpu, 120) else "done", is_restored()]

    write(f"devices/{gpu}/driver_override", "vfio-pci")
    write(f"devices/{gpu}/driver/unbind", gpu)
    driverless = sysfs.driver(gpu)
    binder.bind(original)
    found["after a kill between unbind and bind"] = [driverless, is_viable(), is_restored()]
    return found


class RealKernel:
    """The requests are those of linux/vfio.h."""

    SET_IOMMU, GET_STATUS, SET_CONTAINER, GET_DEVICE_FD, TYPE_1 = 0x3B66, 0x3B67, 0x3B68, 0x3B6A, 1
    write = staticmethod(write_to_kernel)

    @contextlib.contextmanager
    def open_group(self, group):
        with Path("/dev/vfio", group).open("r+b", buffering=0) as file:
            yield bool(struct.unpack("II", fcntl.ioctl(file, self.GET_STATUS, struct.pack("II", 8, 0)))[1] & 1)

    @contextlib.contextmanager
    def hold(self, group, address, node):
        """As QEMU takes a device, through a node with the numbers that a container would get."""
        os.mknod("/dev/granted", 0o20600, os.makedev(node.major, node.minor))
        with Path("/dev/vfio/vfio").open("r+b", 0) as container, Path("/dev/granted").open("r+b", 0) as file:
            fcntl.ioctl(file, self.SET_CONTAINER, struct.pack("i", container.fileno()))
            fcntl.ioctl(container, self.SET_IOMMU, self.TYPE_1)
            device = fcntl.ioctl(file, self.GET_DEVICE_FD, bytearray(address.encode() + b"\0"))
            try:
                yield
            finally:
                os.close(device)


if __name__ == "__main__":
    host_root, address = sys.argv[1:]
    real = Machine(Path("/"), Path("/"), Path(host_root))
    json.dump(run(real, RealKernel(), address, Path(tempfile.mkdtemp(dir="/dev/shm"))), sys.stdout)
