"""GPUs in memory, because a state machine takes more steps than the simulator could serve in the time."""

from dataclasses import dataclass, replace

from dra_gpu.core.cdi.edits import ContainerEdits
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.inventory import ComputeInstance, GpuInstance, Inventory
from dra_gpu.node.gpu.hardware import HardwareState
from tests.unit.gpus import gpu


@dataclass(frozen=True)
class Access:
    """What a device node leads to. `instance` is a partition's UUID, which is new each time that it is made."""

    gpu_uuid: str
    instance: str | None


class Boards:
    """Stands for both the hardware and the injector. Unlike real GPUs, it lets a partition in use be destroyed."""

    def __init__(self, models, before_change):
        self.pristine = {board.uuid: board for board in map(gpu, models, range(len(models)))}
        self.gpus, self._before_change, self._made, self._epoch = dict(self.pristine), before_change, 0, 0
        self.refusals = 0  # how many of the next changes fail
        self.faults = ()

    def reboot(self):
        self.gpus, self._epoch = dict(self.pristine), self._epoch + 1

    def open(self, node):
        """None: the node leads nowhere that CUDA could use."""
        uuid, _, number = node.partition("/")
        mig = self.gpus[uuid].mig
        if not number:
            return None if mig and mig.enabled else Access(uuid, None)
        return next((Access(uuid, i.compute_instances[0].uuid) for i in mig.instances if i.id == int(number)), None)

    def state(self):
        inventory = Inventory("580.105.08", 13000, tuple(self.gpus.values()))
        return HardwareState(inventory, self.faults, None, True, self._epoch)

    def follow_bus(self, bus):
        """No GPU here is passed through."""

    def refresh(self, uuid):
        return self.gpus[uuid]

    def busy(self, ref):
        return False  # as for a container that has not opened its GPU yet

    def compute_mode(self, uuid):
        return 0

    def set_mig_mode(self, uuid, enabled):
        if self.gpus[uuid].mig.instances and not enabled:
            raise TemporaryError("it has instances")
        return self._change(uuid, lambda mig: replace(mig, enabled=enabled, pending=enabled))

    def create_partition(self, uuid, partition):
        def create(mig):
            if mig.instance_at(partition.profile_id, partition.placement):
                return mig
            if not mig.enabled or any(i.placement.overlaps(partition.placement) for i in mig.instances):
                raise TemporaryError("there is no room")
            self._made += 1
            number = min(set(range(1, 9)) - {instance.id for instance in mig.instances})  # numbers are reused
            compute = ComputeInstance(0, f"MIG-{self._made}", 0, mig.profile(partition.profile_id).compute_slices, 1)
            made = GpuInstance(number, partition.profile_id, partition.placement, (compute,))
            return replace(mig, instances=(*mig.instances, made))

        return self._change(uuid, create)

    def destroy_partition(self, uuid, partition):
        def destroy(mig):
            doomed = mig.instance_at(partition.profile_id, partition.placement)
            return replace(mig, instances=tuple(instance for instance in mig.instances if instance != doomed))

        return self._change(uuid, destroy)

    def common(self, inventory):
        return ContainerEdits()

    def for_gpus(self, gpus):
        return ContainerEdits()

    def device(self, board, instance_ids):
        return ContainerEdits(env=(f"{board.uuid}/{instance_ids[0] if instance_ids else ''}",))

    def _change(self, uuid, change):
        self._before_change()
        if self.refusals:
            self.refusals -= 1
            raise TemporaryError("NVML refuses")
        self.gpus[uuid] = replace(self.gpus[uuid], mig=change(self.gpus[uuid].mig))
        return self.gpus[uuid]
