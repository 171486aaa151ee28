"""The simulator's child that writes to sysfs, with each write counted as a step of a `Fuse`."""

import sys
from pathlib import Path

from dra_gpu.node.vfio.write import write_all
from dra_gpu.sim.pci import Kernel
from dra_gpu.sim.store import Store
from tests.unit.model.fuse import Fuse

if __name__ == "__main__":
    fuse, kernel = Fuse(Path(sys.argv[1])), Kernel(Store(Path(sys.argv[2])))
    sys.exit(write_all(sys.argv[4:], lambda path, value: fuse.counting(Path(path).name, kernel.write)(path, value)))
