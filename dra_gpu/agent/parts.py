"""The parts that the daemon's loops share."""

import threading
from dataclasses import dataclass

from dra_gpu.agent.loops import Changes
from dra_gpu.agent.metrics import Metrics
from dra_gpu.agent.picture import Observer
from dra_gpu.agent.settings import Settings
from dra_gpu.agent.witness import Witness
from dra_gpu.broker import Broker
from dra_gpu.cluster.client import Client
from dra_gpu.cluster.events import Events
from dra_gpu.cluster.node import OwnNode
from dra_gpu.cluster.pods import OwnPods
from dra_gpu.kubelet.checkpoint import CheckpointReader
from dra_gpu.node.fitter import Fitter
from dra_gpu.node.hardware import Hardware
from dra_gpu.node.ledger import Ledger
from dra_gpu.node.locks import Locks
from dra_gpu.node.machine import Machine
from dra_gpu.node.specs import Specs


@dataclass(frozen=True)
class Parts:
    settings: Settings
    changes: Changes
    stopping: threading.Event
    metrics: Metrics
    observer: Observer
    # This machine
    machine: Machine
    hardware: Hardware
    locks: Locks
    ledger: Ledger
    specs: Specs
    fitter: Fitter
    broker: Broker
    checkpoint: CheckpointReader
    witness: Witness
    # The cluster
    client: Client
    node: OwnNode
    pods: OwnPods
    events: Events
