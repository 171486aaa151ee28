"""The real broker, fitter and hardware on simulated GPUs, with neither a cluster nor the daemon's loops."""

import itertools
import time

from dra_gpu import DRIVER_NAME
from dra_gpu.core.claims.allocation import Allocation, ClaimRef, entry_for
from dra_gpu.core.ledger.changes import without_our_changes
from dra_gpu.core.resourceslice.devices import catalog
from dra_gpu.core.view import Features, GpuPolicy, NodeView
from dra_gpu.node.cdi.injector import Injector
from dra_gpu.node.cdi.spec_store import CdiSpecStore
from dra_gpu.node.gpu.configurator import DeviceConfigurator
from dra_gpu.node.gpu.hardware import Limits
from dra_gpu.node.ledger.broker import Broker
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.ledger.maintenance import Maintenance
from dra_gpu.node.ledger.store import Ledger
from dra_gpu.node.mps.control import MpsControl
from tests.simulated_hardware import Rig

IMPATIENT = Limits(poll=0.05, probe=0.2, partition_in_use=0, mode_in_use=0)
FEATURES = Features(counters="slice")


class BrokerRig(Rig):
    """Use `create(gpus)`, then `serve()`, and `stop()` at the end."""

    def serve(self, policy=None, mps=None, limits=IMPATIENT):
        """Calling this again is a restart of the driver."""
        self.stop()
        self.start(limits)
        self.policy, self._numbers = policy or GpuPolicy(mig="dynamic"), itertools.count(time.time_ns())
        self.ledger, self.specs = Ledger(self.state_dir / "ledger"), CdiSpecStore(self.state_dir / "cdi")
        injector = Injector(self.machine, hooks="none")
        self.configurator = DeviceConfigurator(
            self.machine, self.hardware, mps or MpsControl(self.state_dir / "mps"), injector
        )
        self.locks, boot_id = Locks(self.state_dir / "locks"), self.machine.boot_id
        self.maintenance = Maintenance(self.state_dir / "maintenance", self.ledger, self.locks, boot_id, lambda: None)
        self.broker = Broker(
            self.ledger, self.locks, self.specs, self.configurator, why_taken=self.maintenance.why_taken
        )
        self.ledger.mark_complete(self.ledger.damage_count)
        return self

    def view(self):
        state, entries = self.hardware.state(), self.ledger.read()
        inventory = without_our_changes(state.inventory, entries, self.machine.boot_id())
        numbers = {uuid: minor for minor, uuid in enumerate(self.uuids)}
        policies = dict.fromkeys(numbers, self.policy)
        return NodeView(inventory, numbers, policies, entries, state.faults, self.configurator.refused_modes())

    def reserve(self, *devices, config=(), admin=False):
        """A claim whose one request the scheduler has given these devices."""
        uid, view = f"claim-{next(self._numbers)}", self.view()
        results = tuple({"request": "gpu", "driver": DRIVER_NAME, "device": d, "adminAccess": admin} for d in devices)
        allocation = Allocation(ClaimRef("default", uid, uid), results, tuple(config), (), None)
        return self.broker.reserve(entry_for(allocation, view, catalog(view, FEATURES), time.time()))

    def prepare(self, *devices, **options):
        return self.broker.activate(self.reserve(*devices, **options))

    def release(self, entry):
        return self.broker.release(entry, may_be_running=lambda entry: False)
