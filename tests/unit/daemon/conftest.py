"""A whole daemon on two simulated L4s, with a fake API server and kubelet. The test runs its steps."""

import socket

import pytest

from dra_gpu.core.config.model import Config
from dra_gpu.kube.informer import Informer
from tests.simulated_hardware import Rig
from tests.unit.daemon.cluster import Cluster
from tests.unit.daemon.kubelet import Kubelet
from tests.unit.model.daemon import FakeClock, ModelDaemon

START_UP = ("runtime", "features", "node", "recovery", "claims", "ledger")


class Node:
    def __init__(self, folder, gpus="l4:2"):
        self.rig, self.cluster, self.clock = Rig(folder).create(gpus), Cluster(folder), FakeClock()
        self.kubelet, self.informers, self.daemons, self._listeners = Kubelet(folder), [], [], []
        self.rig.start()

    def start(self, config=None, *, leads=True, **flags):
        self.daemon = ModelDaemon(
            self.cluster, self.rig.machine, self.rig.hardware, config or Config(), self.clock, **flags
        )
        self.daemons.append(self.daemon)
        self.daemon.built.node.informer.start()
        if leads:
            self.daemon.lead()
        self.run(*START_UP[: None if leads else 3])
        return self.daemon

    def run(self, *steps):
        """Runs steps of the newest daemon, each with its informers up to date. Returns what the last one did."""
        for name in steps:
            for informer in self.informers:
                informer.relist()
            result = self.daemon.steps[name].run()
        return result

    def claim(self, *devices):
        self.daemon.prepare(pod := self.cluster.bind(claim=self.cluster.new_claim(*devices)))
        pod.phase = "Running"
        return pod

    def end(self, pod):
        self.cluster.stop(pod)
        pod.phase = "Succeeded"
        self.daemon.unprepare(pod)

    def listen(self, path):
        """Another program's socket."""
        self._listeners.append(listener := socket.socket(socket.AF_UNIX))
        listener.bind(str(self.cluster.folder / path))
        listener.listen(128)
        return listener

    def stop(self, daemon):
        self.daemons.remove(daemon)
        for step in daemon.built.shutdown:
            step()

    def close(self):
        for daemon in list(self.daemons):
            self.stop(daemon)
        for listener in self._listeners:
            listener.close()
        self.kubelet.stop()
        self.rig.stop()


@pytest.fixture
def node(tmp_path_factory, monkeypatch):
    node = Node(tmp_path_factory.mktemp("n"))  # a short path, for the sockets
    monkeypatch.setattr(Informer, "start", lambda informer: node.informers.append(informer))
    yield node
    node.close()
