"""The Node annotation that tells `dra-gpu status` and `explain` what slices and claims cannot."""

import json

from dra_gpu.core.gpu import Gpu
from dra_gpu.core.view import NodeView

ANNOTATION = "gpu.nvidia.com/status"


def status_annotation(view: NodeView, problem: str | None) -> str:
    """Pods appear by UID alone, because whoever can read Nodes may not be allowed their names."""
    status = {"problem": problem, "gpus": [_gpu(gpu, view) for gpu in view.inventory.gpus]}
    return json.dumps(status, separators=(",", ":"))


def _gpu(gpu: Gpu, view: NodeView) -> dict[str, object]:
    placements = [placement for profile in (gpu.mig.profiles if gpu.mig else ()) for placement in profile.placements]
    held = [
        {
            "api": holding.api,
            "type": grant.portion.type,
            "device": grant.device,
            "pods": holding.pods,
            "start": grant.portion.partition and grant.portion.partition.placement.start,
            "size": grant.portion.partition and grant.portion.partition.placement.size,
        }
        for holding in view.holdings
        for grant in holding.grants
        if holding.api == "legacy" and holding.pods and grant.portion.gpu_uuid == gpu.uuid
    ]
    return {
        "name": f"gpu-{view.numbers[gpu.uuid]}",
        "uuid": gpu.uuid,
        "product": gpu.product_name,
        "memorySlices": max((placement.slices.stop for placement in placements), default=None),
        "faults": [
            {"kind": fault.kind, "message": fault.message} for fault in view.faults if fault.gpu_uuid == gpu.uuid
        ],
        "held": held,
    }
