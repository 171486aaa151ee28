"""How far a plan has got, going by what the cluster shows."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from dra_gpu.core.kube.objects import controller_of, pod_from
from dra_gpu.explain.occupancy import reserved_for, results_on
from dra_gpu.explain.room.plan import Plan
from dra_gpu.explain.room.tenants import Tenant, title
from dra_gpu.explain.snapshot import Json


def awaited(plan: Plan, pods: Sequence[Json], claims: Sequence[Json], holders: Collection[str]) -> Iterator[str]:
    """What keeps the GPUs from being free, each to follow "waiting for". `holders` are the pods in the ledger."""
    present = {pod["metadata"]["uid"] for pod in pods if not pod_from(pod).finished}
    for tenant in plan.victims:
        if ending := [pod for pod in tenant.pods if pod["metadata"]["uid"] in present]:
            yield from (f"pod {title(pod)} to end" for pod in ending)
        elif _holding(plan, claims, _uids(tenant.claims)):
            yield f"Kubernetes to free the claims of pod {tenant}"
        elif not _pods([tenant]).isdisjoint(holders):
            yield f"dra-gpu to take the GPUs back from pod {tenant}"


def intruder(plan: Plan, claims: Sequence[Json]) -> str | None:
    """A new user of the kept GPUs. A claim can tolerate their taint, and a pod can join a victim's claim."""
    staying, going = (_uids(c for tenant in group for c in tenant.claims) for group in (plan.staying, plan.victims))
    own = _uids(claim.source for claim in plan.demand.workload.claims if claim.source)
    victims = _pods(plan.victims)
    for claim in _holding(plan, claims, _uids(claims) - staying - own):
        if claim["metadata"]["uid"] not in going:
            return f"claim {title(claim)}"
        if not victims.issuperset(reserved_for(claim)):
            return f"a new pod of claim {title(claim)}"
    return None


def winners(plan: Plan, pods: Sequence[Json], claims: Sequence[Json], holders: Collection[str]) -> list[str]:
    """The pods that have come to the freed GPUs, other than the plan's own."""
    users = {*holders, *(uid for claim in _holding(plan, claims, _uids(claims)) for uid in reserved_for(claim))}
    new = users - _pods([*plan.staying, *plan.victims]) - _uids([plan.demand.workload.pod])
    return [title(pod) for pod in pods if pod["metadata"]["uid"] in new]


def replacements(pods: Iterable[Json], earlier: Collection[str]) -> list[str]:
    """The UID of the controller of each pod that has one and is not among the `earlier` pods."""
    owners = (controller_of(pod["metadata"]) for pod in pods if pod["metadata"]["uid"] not in earlier)
    return [owner.uid for owner in owners if owner]


def _holding(plan: Plan, claims: Sequence[Json], uids: Collection[str]) -> list[Json]:
    gpus, meant = set(plan.spot.gpus), (claim for claim in claims if claim["metadata"]["uid"] in uids)
    return [c for c in meant if any(not each.get("adminAccess") for each in results_on(c, plan.spot.node, gpus))]


def _pods(tenants: Iterable[Tenant]) -> set[str]:
    return _uids(pod for tenant in tenants for pod in tenant.pods)


def _uids(objects: Iterable[Json]) -> set[str]:
    return {found["metadata"]["uid"] for found in objects}
