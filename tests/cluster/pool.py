"""Keeps a cluster from one test to the next, because starting one costs more than most tests do."""

from dra_gpu.sim.cluster.cluster import Cluster


class Pool:
    """It holds one cluster at a time: even an idle one takes CPU."""

    def __init__(self):
        self.current = None

    def get(self, options):
        if self.current is None or self.current.options != options:
            self.discard()
            self.current = Cluster(options).start()
        return self.current

    def discard(self):
        cluster, self.current = self.current, None
        if cluster:
            cluster.close()
