"""Gives the freed GPUs to the pod, in ways that the stock scheduler honours.

Merely offering them again would not do: the pod may be in the scheduler's back-off while others are not. So its claims
are allocated while the GPUs are still off offer. For its limits it is nominated for the node, which makes the
scheduler count it there against every pod that is no more important, and then only legacy pods are offered the GPUs.
"""

from dataclasses import dataclass, field

from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.kube.objects import controller_of
from dra_gpu.explain.room.allocation import allocation_for, can_allocate, claims_on
from dra_gpu.explain.room.what_if import Spot
from dra_gpu.explain.snapshot import Snapshot, key_of, name_of
from dra_gpu.explain.workloads import Claim
from dra_gpu.kube.client import MERGE_PATCH, ApiError, Client, Json
from dra_gpu.kube.reader import ClusterReader
from dra_gpu.kube.room.hold import Hold

# Kubernetes frees the devices of a claim that outlives its pods only if it has this finalizer.
FINALIZER = "resource.kubernetes.io/delete-protection"


@dataclass
class Handover:
    _client: Client
    _reader: ClusterReader
    _snapshot: Snapshot
    _spot: Spot
    _hold: Hold
    _allocated: set[Claim] = field(default_factory=set)
    _is_nominated: bool = False
    _is_offered: bool = False

    def __post_init__(self) -> None:
        self._claims = claims_on(self._spot) if can_allocate(self._spot) else []

    def rehearse(self, pod: Json) -> None:
        """Nobody must be evicted for a pod that cannot then be given the GPUs."""
        try:
            for claim in self._claims:
                self._allocate(claim, dry_run=True)
            if self._spot.parts:
                self._patch(pod, "/status", {"status": {"nominatedNodeName": self._spot.node}}, dry_run=True)
        except ApiError as error:
            if error.status != 409:
                raise TemporaryError(f"the pod could not be given its GPUs: {error.message}") from error

    def advance(self, pod: Json) -> None:
        """Call it until the pod is bound, because a failed attempt of the scheduler can undo either step."""
        try:
            if self._spot.parts and pod["status"].get("nominatedNodeName") != self._spot.node:
                self._is_nominated = True
                self._patch(pod, "/status", {"status": {"nominatedNodeName": self._spot.node}})
            if not (self._is_offered or can_allocate(self._spot)):
                self._hold.release()
            elif not self._is_offered and self._spot.parts:
                self._hold.offer_to_legacy_pods({part.gpu for part, _ in self._spot.parts})
            self._is_offered = True
            for claim in self._claims:
                self._allocate(claim)
        except ApiError as error:
            if error.status != 409:
                raise

    def undo(self, pod: Json | None) -> None:
        """For a pod that was not bound. A claim that the scheduler has reserved meanwhile stays as it is."""
        for claim in self._allocated:
            current = self._current(claim)
            if current and current["status"].get("allocation") and not current["status"].get("reservedFor"):
                self._patch(current, "/status", {"status": {"allocation": None}})
        if pod and self._is_nominated and pod["status"].get("nominatedNodeName") == self._spot.node:
            self._patch(pod, "/status", {"status": {"nominatedNodeName": None}})

    def _allocate(self, claim: Claim, dry_run: bool = False) -> None:
        if (current := self._current(claim)) is None or "deletionTimestamp" in current["metadata"]:
            raise TemporaryError(f"the claim {claim.key[2]} has been deleted.")
        if current.get("status", {}).get("allocation"):
            return
        current = self._protected(current, dry_run)
        self._allocated |= set() if dry_run else {claim}
        status = {"allocation": allocation_for(self._snapshot, claim, self._spot)}
        self._patch(current, "/status", {"status": status}, dry_run)

    def _protected(self, claim: Json, dry_run: bool) -> Json:
        """The API server compares opaque parameters byte for byte, and a patch lays them out anew.

        So it can refuse any patch as a change to the spec. A generated claim does without, as it ends with its pod.
        """
        if FINALIZER in (finalizers := claim["metadata"].get("finalizers", [])):
            return claim
        try:
            return self._patch(claim, "", {"metadata": {"finalizers": [*finalizers, FINALIZER]}}, dry_run)
        except ApiError as error:
            if error.status != 422 or all(each.get("field") != "spec" for each in error.details.get("causes", ())):
                raise
            if (owner := controller_of(claim["metadata"])) and owner.kind == "/Pod":
                return claim
            raise TemporaryError(
                f"the API server takes no patch to the claim {name_of(claim)}, because of how its opaque parameters "
                "were written. Create the claim again with kubectl, or use a template."
            ) from error

    def _current(self, claim: Claim) -> Json | None:
        found = self._reader.current(claim.key)
        return found if found and found["metadata"]["uid"] == claim.source["metadata"]["uid"] else None

    def _patch(self, found: Json, subresource: str, changes: Json, dry_run: bool = False) -> Json:
        """Fails with 409 if the object has changed since it was read."""
        metadata = changes.get("metadata", {}) | {"resourceVersion": found["metadata"]["resourceVersion"]}
        path, query = self._reader.path_of(key_of(found)) + subresource, {"dryRun": "All"} if dry_run else None
        return self._client.request("PATCH", path, changes | {"metadata": metadata}, query, MERGE_PATCH)
