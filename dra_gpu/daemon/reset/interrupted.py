"""Returns the GPUs whose reset or change of layout was cut short, by a crash or by an upgrade of dra-gpu."""

from functools import partial

from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.events import EventRecorder
from dra_gpu.node.gpu.reset import GpuResetter
from dra_gpu.node.ledger.maintenance import Maintenance
from dra_gpu.reconcile import WorkQueue

RETRY_SECONDS = 2.0


def finish_interrupted(
    state: NodeState, maintenance: Maintenance, resetter: GpuResetter, events: EventRecorder, jobs: WorkQueue
) -> float | None:
    def finish(uuid: str) -> bool:
        if cause := resetter.finish(uuid):
            events.on_node("GPUResetFailed", f"The settings that {uuid} had before its reset are lost: {cause}")
        return True

    if not (records := maintenance.records()) or state.complete_snapshot() is None:
        return None
    for uuid in filter(maintenance.is_abandoned, (record.gpu_uuid for record in records)):
        jobs.submit("finish", uuid, partial(finish, uuid), RETRY_SECONDS, uuid)
    return RETRY_SECONDS
