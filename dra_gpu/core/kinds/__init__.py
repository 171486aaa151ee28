"""One handler for each kind of device. Code elsewhere calls the handler instead of asking which kind it has."""

from collections.abc import Mapping

from dra_gpu.core.kinds.handler import DeviceHandler
from dra_gpu.core.kinds.partition import PartitionHandler
from dra_gpu.core.kinds.share import ShareHandler
from dra_gpu.core.kinds.vfio import VfioHandler
from dra_gpu.core.kinds.whole_gpu import WholeGpuHandler
from dra_gpu.core.ledger.device_ref import DeviceRef

# By `DeviceRef.type`, which is also the device's `type` attribute.
HANDLERS: Mapping[str, type[DeviceHandler]] = {
    "gpu": WholeGpuHandler,
    "mig": PartitionHandler,
    "share": ShareHandler,
    "vfio": VfioHandler,
}


def handler_for(ref: DeviceRef) -> DeviceHandler:
    return HANDLERS[ref.type](ref)
