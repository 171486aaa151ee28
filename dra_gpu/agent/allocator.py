"""Answers to the device plugin's calls."""

import secrets
import time
from collections.abc import Sequence

import structlog

from dra_gpu.agent.parts import Parts
from dra_gpu.agent.picture import Picture
from dra_gpu.broker import Conflict
from dra_gpu.core import cdi
from dra_gpu.core.claims import describe_holders
from dra_gpu.core.edits import ContainerEdits
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.holdings import Grant, Holding
from dra_gpu.core.legacy import LegacyResource, check_request
from dra_gpu.core.preference import prefer
from dra_gpu.core.race import awaiting_admission, may_wait_for
from dra_gpu.kubelet.checkpoint import GRANT_PREFIX, GRANT_VARIABLE

log = structlog.get_logger()

# Kubelet admits no pod while Allocate runs.
LOCK_SECONDS = 0.9


class Allocator:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        picture = self._parts.observer.require()
        listed = _listed(picture, resource)
        return prefer(picture.view, listed, available, required, size, picture.config, picture.scheduler_order)

    def allocate(self, resource: str, ids: Sequence[str]) -> str | ContainerEdits:
        """Only records the grant. Its spec is written once we know its pod, and the last holder has gone."""
        parts = self._parts
        with structlog.contextvars.bound_contextvars(resource=resource, devices=ids), parts.metrics.request("allocate"):
            picture = parts.observer.require()
            devices = check_request(_listed(picture, resource), ids)
            for device in devices:
                if fault := next(filter(device.portion.is_hit_by, picture.hardware.faults), None):
                    raise TemporaryError(f"{device.id} is out of service: {fault.message}")
            injection = picture.config.injection
            plain = injection == "plain" or (injection == "auto" and picture.runtime.no_cdi is not None)
            holding = Holding(
                GRANT_PREFIX + secrets.token_hex(10),
                "legacy",
                "active" if plain else "reserved",
                tuple(Grant(device.id, device.portion, resource, sharing=device.sharing) for device in devices),
                created=time.time(),
                injection="plain" if plain else "cdi",
            )
            answer = self._plain_edits(holding) if plain else cdi.device_id(holding, holding.grants[0])
            pods = parts.pods.by_uid or {}
            newcomers = awaiting_admission(picture.view.holdings, pods)
            try:
                parts.broker.reserve(holding, LOCK_SECONDS, lambda claim: may_wait_for(claim, newcomers, pods))
            except Conflict as conflict:
                raise TemporaryError(
                    f"the GPU went to {describe_holders(conflict.holders, None)} while this pod was being scheduled. "
                    "The pod's controller will replace it; create a bare pod again."
                ) from conflict
            log.info("allocated", holder=holding.id)
            return answer

    def _plain_edits(self, holding: Holding) -> ContainerEdits:
        common, devices = self._parts.fitter.edits(holding)
        edits = sum(devices.values(), common) + ContainerEdits(env=(f"{GRANT_VARIABLE}={holding.id}",))
        if missing := [node.path for node in edits.device_nodes if node.host_path is None]:
            raise TemporaryError(
                f"the host has no {', '.join(missing)}, and without CDI the runtime cannot create device nodes. "
                "Turn CDI on in the runtime, or run nvidia-smi on the host to create them."
            )
        return edits


def _listed(picture: Picture, resource: str) -> LegacyResource:
    if resource not in picture.legacy:
        raise InputError(f"this node no longer offers {resource}. Create the pod again.")
    return picture.legacy[resource]
