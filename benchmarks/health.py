"""How soon a faulty GPU leaves both APIs, on a cluster with default gates. Needs root.

python -m benchmarks.health
"""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.outside import milliseconds, print_table
from dra_gpu.sim import control
from dra_gpu.sim.cluster.cluster import Cluster
from dra_gpu.sim.create import create
from tests.cluster.driver import Driver
from tests.cluster.node import Node
from tests.waiting import wait_for

TARGET_MS = 2000
GPUS = 8
FAULTS = {
    "XID 79, off the bus": lambda gpus, minor: control.xid(gpus, minor, 79),
    "XID 119, needs a reset": lambda gpus, minor: control.xid(gpus, minor, 119),
    "Off the bus without an XID": control.lose,
}


def wait_offered(node, count):
    wait_for(lambda: len(node.devices()) == node.allocatable() == count, f"{count} GPUs in both APIs", every=0.02)


def withdrawal_ms(node, gpus, inject):
    """Each GPU fails in turn, at another point of the driver's one-second poll."""
    wait_offered(node, GPUS)
    times = []
    for minor in range(GPUS):
        time.sleep(2 + minor / GPUS)
        inject(gpus, minor)
        times.append(milliseconds(wait_offered, node, GPUS - 1 - minor))
    return times


def main():
    rows = []
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        node = Node(cluster)
        for number, (fault, inject) in enumerate(FAULTS.items()):
            gpus = Path(folder, str(number))
            create(gpus, f"h100:{GPUS}")
            driver = Driver(cluster, gpus).start()
            times = withdrawal_ms(node, gpus, inject)
            read = statistics.median(milliseconds(node.get) for _ in range(20))
            rows.append((fault, statistics.median(times), max(times), f"{max(times) / TARGET_MS:.2f}", read))
            driver.stop()
            node.reset()
    print_table(("Fault", "Median, ms", "Slowest, ms", "Slowest / 2 s", "A read of the Node, ms"), rows)


if __name__ == "__main__":
    main()
