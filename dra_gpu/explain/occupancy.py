"""Who still has some of a node's GPUs, and which of those pods a drain may evict."""

from collections.abc import Sequence
from dataclasses import dataclass

from dra_gpu import DRIVER_NAME
from dra_gpu.core.kube.objects import Pod, pod_from
from dra_gpu.explain.findings import some
from dra_gpu.explain.snapshot import Json, name_of


@dataclass(frozen=True)
class User:
    pod: Pod  # with the API server's UID, unless it is static
    is_static: bool
    named_claims: tuple[str, ...]  # those on the GPUs that it names itself, so that its replacement would too

    def __str__(self) -> str:
        return f"pod {self.pod.namespace}/{self.pod.name}"

    @property
    def is_leaving(self) -> bool:
        return self.pod.finished or (self.pod.deleting and not self.is_static)

    def objection(self, force: bool) -> str | None:
        """Why a drain must not evict it."""
        if self.is_leaving:
            return None
        if self.is_static:
            return f"{self} is a static pod, which cannot be evicted. Remove its manifest from the node."
        if force:
            return None
        if not self.pod.controller:
            return f"{self} has no controller, so nothing would replace it. Use --force to evict it all the same."
        if self.named_claims:
            return (
                f"{self} names the claim {some(self.named_claims)}, which keeps its GPU as long as any pod uses it, so "
                "a replacement could get the same GPU. Stop the claim's pods until the drain is over, or try --force."
            )
        return None


@dataclass(frozen=True)
class Occupancy:
    users: tuple[User, ...]
    unexplained: tuple[str, ...]  # holders without a pod that could be evicted, each to follow "waiting for"
    admins: tuple[str, ...]  # claims with admin access, which hold nothing

    @property
    def is_empty(self) -> bool:
        return not (self.users or self.unexplained)


def occupancy(node: str, gpus: Sequence[Json], pods: Sequence[Json], claims: Sequence[Json]) -> Occupancy:
    """`gpus` are from the status annotation, and `pods` are those bound to the node.

    The ledger knows pods that the API server has forgotten, and claims know pods that have not reached the node.
    """
    names = {gpu["name"] for gpu in gpus}
    ours = [(claim, results) for claim in claims if (results := results_on(claim, node, names))]
    holding = [claim for claim, results in ours if not all(result.get("adminAccess") for result in results)]
    recorded = {uid for gpu in gpus for each in (*gpu.get("held", ()), gpu.get("holders", {})) for uid in _pods(each)}
    uids = recorded | {uid for claim in holding for uid in reserved_for(claim)}
    users = [user for pod in pods if (user := _user(pod, uids, holding))]
    present = {user.pod.uid for user in users}
    unexplained = [
        f"claim {_label(claim)}, which is allocated but has no pod on the node; delete it if this lasts"
        for claim in holding
        if present.isdisjoint(reserved_for(claim))
    ]
    for gpu in gpus:
        holders = gpu.get("holders", {})
        if holders.get("count") and present.isdisjoint(_pods(holders)):
            whose = f" from the pod with UID {some(_pods(holders))}" if _pods(holders) else ""
            unexplained.append(f"dra-gpu to take {gpu['name']} back{whose}")
    admins = [f"claim {_label(claim)}" for claim, _ in ours if claim not in holding]
    return Occupancy(tuple(users), tuple(unexplained), tuple(admins))


def _user(found: Json, uids: set[str], claims: Sequence[Json]) -> User | None:
    # A tenant can copy a static pod's annotation, but then holds its GPU under the UID that the API server gave it.
    is_ordinary = found["metadata"]["uid"] in uids
    pod = pod_from(found | {"metadata": found["metadata"] | {"annotations": {}}} if is_ordinary else found)
    if pod.uid not in uids:
        return None
    named = {source.get("resourceClaimName") for source in found["spec"].get("resourceClaims", ())}
    own = (name_of(claim) for claim in claims if claim["metadata"].get("namespace") == pod.namespace)
    return User(pod, not is_ordinary, tuple(name for name in own if name in named))


def results_on(claim: Json, node: str, gpu_names: set[str]) -> list[Json]:
    results = claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
    ours = (result for result in results if (result["driver"], result["pool"]) == (DRIVER_NAME, node))
    return [result for result in ours if "-".join(result["device"].split("-")[:2]) in gpu_names]


def _pods(holders: Json) -> list[str]:
    return list(holders.get("pods", ()))


def reserved_for(claim: Json) -> list[str]:
    return [user.get("uid", "") for user in claim["status"].get("reservedFor", ())]


def _label(claim: Json) -> str:
    return f"{claim['metadata'].get('namespace')}/{name_of(claim)}"
