"""Our binder on a real kernel with an emulated IOMMU. QEMU's `edu` stands for the GPU, and pci-stub for its driver."""

import json
import sys

import pytest

from dra_gpu.sim.cluster.cluster import Cluster
from tests.releases import ROOT
from tests.vfio_trials import ANSWERS
from tests.vm.guest import Guest

GPU = "0000:01:00.0"
DEVICES = (
    *("-machine", "kernel-irqchip=split", "-device", "intel-iommu,intremap=on"),
    *("-device", "pcie-root-port,id=slot1,chassis=1"),
    *("-device", "edu,bus=slot1,addr=0.0,multifunction=on", "-device", "pci-serial,bus=slot1,addr=0.1"),
    # The guest has no Python, so it reads this machine's, with our code.
    *("-virtfs", "local,path=/,mount_tag=outside,security_model=none,readonly=on,multidevs=remap"),
)
SET_UP = """
modprobe pci-stub ids=1234:11e8
mkdir /outside
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 outside /outside
for folder in dev proc sys; do mount --rbind /$folder /outside/$folder; done
mount --bind / /outside/mnt
mount --bind /sys /outside/mnt/sys
mount --bind /proc /outside/mnt/proc
"""


@pytest.fixture
def guest():
    """Not the other tests' guest, which an IOMMU would slow down."""
    with Cluster() as host:
        yield Guest(host)


def test_a_real_kernel_answers_as_the_simulator_does(guest):
    guest.boot(*DEVICES, kernel_arguments=["intel_iommu=on"])
    guest.sh(SET_UP)
    drivers = f"basename -a $(readlink /sys/bus/pci/devices/{GPU[:-1]}?/driver)"
    assert guest.sh(drivers).split() == ["pci-stub", "serial"]
    assert guest.sh("ls /sys/module | grep -c vfio || true") == "0"

    python = ("chroot", "/outside", "env", f"--chdir={ROOT}", sys.executable)
    assert json.loads(guest.run(*python, "-m", "tests.vfio_trials", "/mnt", GPU).stdout) == ANSWERS
    assert guest.sh(drivers).split() == ["pci-stub", "serial"]
