"""A claim's allocation as the scheduler would write it. The scheduler binds a pod to wherever its claims are."""

import uuid
from collections.abc import Sequence

from dra_gpu import DRIVER_NAME
from dra_gpu.explain.driver_causes import class_configs
from dra_gpu.explain.planned import allocation_result
from dra_gpu.explain.room.what_if import Spot
from dra_gpu.explain.search import Pick
from dra_gpu.explain.snapshot import Json, Snapshot
from dra_gpu.explain.workloads import Claim, devices_of


def claims_on(spot: Spot) -> list[Claim]:
    """Those with a GPU. Claims for other drivers' devices alone are left to the scheduler."""
    return list(dict.fromkeys(pick.claim for pick in spot.picks if pick.device.pool[0] == DRIVER_NAME))


def can_allocate(spot: Spot) -> bool:
    """False with another driver's device, with admin access, and for a claim that the scheduler has yet to make."""
    claims = claims_on(spot)
    picks = (pick for pick in spot.picks if pick.claim in claims)
    return all(pick.claim.source and pick.device.pool[0] == DRIVER_NAME and not pick.request.admin for pick in picks)


def allocation_for(snapshot: Snapshot, claim: Claim, spot: Spot) -> Json:
    picks = [pick for pick in spot.picks if pick.claim is claim]
    here = {"key": "metadata.name", "operator": "In", "values": [spot.node]}
    devices = {"results": list(map(_result, picks)), "config": class_configs(snapshot, picks) + _configs(claim, picks)}
    return {"devices": devices, "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [here]}]}}


def _result(pick: Pick) -> Json:
    result = allocation_result(pick) | {"request": pick.request.name, "tolerations": pick.request.tolerations}
    result["shareID"] = str(uuid.uuid4()) if pick.device.shared else None
    return {key: value for key, value in result.items() if value}


def _configs(claim: Claim, picks: Sequence[Pick]) -> list[Json]:
    """Without those for alternatives that were not chosen."""
    chosen = {name for pick in picks for name in (pick.request.name, pick.request.name.partition("/")[0])}
    configs = devices_of(claim.source).get("config", ())
    return [each | {"source": "FromClaim"} for each in configs if chosen.intersection(each.get("requests") or chosen)]
