"""What other tools have left on the node, as far as its files show."""

import errno
import os
import socket
from collections.abc import Collection, Iterator
from pathlib import Path

from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.node.cdi.driver_files import HOST_MPS
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.files import HostError, names_in, raise_unless_absent, status_of
from dra_gpu.node.gpu.host import nvidia_gpus
from dra_gpu.node.machine import Machine

DEVICE_PLUGIN_MPS = "/run/nvidia/mps/nvidia.com"  # has a folder for each resource


def node_leftovers(
    machine: Machine, mps_folder: Path, holder_ids: Collection[str], gpus: Collection[Gpu]
) -> Iterator[str]:
    """Raises HostError."""
    driver = Root(machine.driver_root, machine.host_driver_root)
    if _has_daemon(driver, HOST_MPS):
        yield (
            f"An MPS control daemon that dra-gpu did not start listens in {driver.on_host(HOST_MPS)}. GPU containers "
            "get that folder, so they become its clients, with its GPUs and limits. Unless that is meant, stop it "
            "with `echo quit | nvidia-cuda-mps-control`."
        )
    for root, pipe in _nvidias_pipes(machine, mps_folder, holder_ids):
        if _has_daemon(root, pipe):
            yield (
                f"An MPS control daemon of NVIDIA's still listens in {root.on_host(pipe)}, and its server can keep "
                "new pods off their GPUs. Delete its Deployment or DaemonSet once its clients have ended."
            )
    for address in sorted(set(nvidia_gpus(machine)) - {gpu.pci.address for gpu in gpus if gpu.pci}):
        if status_of(machine.sys / "bus/pci/drivers/vfio-pci" / address):
            yield (
                f"The GPU at {address} is bound to vfio-pci, so it is not offered. To offer it to virtual machines, "
                "set `vfio: true`. Otherwise clear its driver_override in sysfs and bind it to the driver nvidia."
            )


def _nvidias_pipes(machine: Machine, mps_folder: Path, holder_ids: Collection[str]) -> Iterator[tuple[Root, str]]:
    host = Root(machine.host_root, Path("/"))
    yield from ((host, f"{DEVICE_PLUGIN_MPS}/{name}/pipe") for name in host.names(DEVICE_PLUGIN_MPS))
    # NVIDIA's DRA driver names a folder after the claim's UID and a hash. Ours are one level further down.
    unheld = (name for name in sorted(names_in(mps_folder)) if name.rpartition("-")[0] not in holder_ids)
    yield from ((Root(mps_folder), f"/{name}/pipe") for name in unheld)


def _has_daemon(root: Root, pipe: str) -> bool:
    """The daemon notices nothing: the kernel refuses a datagram socket, and its error tells if one listens."""
    if (control := root.resolve(f"{pipe}/control")) is None:
        return False
    path = root.here(control)
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)  # the path may be too long for a socket's address
    except OSError as error:
        raise_unless_absent(path, error)
        return False
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            probe.connect(f"/proc/self/fd/{descriptor}")
    except OSError as error:
        if error.errno not in (errno.EPROTOTYPE, errno.ECONNREFUSED):
            raise HostError("connect to", path, error) from error
        return error.errno == errno.EPROTOTYPE
    finally:
        os.close(descriptor)
    return True
