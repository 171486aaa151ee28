"""Which pods may be moved or preempted, and what disruption budgets and Jobs allow of them together."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import timedelta

from dra_gpu.core.kube.objects import controller_of, pod_from
from dra_gpu.core.kube.replacement import JOB, why_job_pod_stays
from dra_gpu.explain.findings import counted, some
from dra_gpu.explain.nodes import has_labels
from dra_gpu.explain.room.tenants import Tenant, title
from dra_gpu.explain.snapshot import Json, Snapshot, key_of, name_of

MOVABLE = "gpu.nvidia.com/movable"
STUCK_AFTER = timedelta(minutes=1)  # past its grace period


def has_opted_in(pod: Json) -> bool:
    return bool(pod["metadata"].get("annotations", {}).get(MOVABLE) == "true")


class Rules:
    """Each `why` is a clause to follow a pod's name, or None if nothing speaks against it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._overdue = f"{snapshot.now - STUCK_AFTER:%Y-%m-%dT%H:%M:%SZ}" if snapshot.now else ""
        self._jobs = {job["metadata"]["uid"]: job for job in snapshot.all("Job")}
        self._budgets = defaultdict(list)
        for budget in snapshot.all("PodDisruptionBudget"):
            self._budgets[key_of(budget)[1]].append(budget)
        self._spent = Counter[str]()  # by earlier plans
        self._charges = functools.cache(self._charges_of)

    def why_fixed(self, tenant: Tenant) -> str | None:
        """Why it can be neither moved nor preempted."""
        if not tenant.is_known:
            return "is not settled on the node, or is no ordinary pod"
        if any(pod["metadata"].get("deletionTimestamp", "~") < self._overdue for pod in tenant.pods):
            return "is stuck in Terminating"
        claims = {name_of(claim) for claim in tenant.claims}
        for pod in tenant.running:
            named = (source.get("resourceClaimName") for source in pod["spec"].get("resourceClaims", ()))
            if (kept := claims.intersection(named)) and controller_of(pod["metadata"]):
                return f"names the claim {some(sorted(kept))}, so its replacement would keep the same GPU"
            if len(self._budgets_of(pod)) > 1:
                return "has several disruption budgets, so Kubernetes refuses to evict it"
        return self.why_over_budget([tenant])

    def why_unmoved(self, tenant: Tenant) -> str | None:
        if not all(map(has_opted_in, tenant.running)):
            return "has not opted in to moving"
        if not all(controller_of(pod["metadata"]) for pod in tenant.running):
            return "has no controller to replace it"
        if len(tenant.pods) > 1:
            return "shares a claim"
        return "could fail its Job by moving" if self.failing_jobs([tenant]) else None

    def why_over_budget(self, tenants: Iterable[Tenant]) -> str | None:
        """The API server checks one eviction at a time, and would let a plan stop halfway."""
        if not self._budgets:
            return None
        spent = self._spent.copy()
        for budget in (budget for tenant in tenants for budget in self._charges(tenant)):
            spent[title(budget)] += 1
            if spent[title(budget)] > (allowed := _allowed(budget)):
                evictions = counted(allowed, "eviction")
                return f"is protected by the disruption budget {title(budget)}, which allows {evictions}"
        return None

    def spend(self, tenants: Iterable[Tenant]) -> None:
        self._spent.update(title(budget) for tenant in tenants for budget in self._charges(tenant))

    def failing_jobs(self, tenants: Sequence[Tenant]) -> list[Json]:
        """The pods of Jobs that might not survive losing all of these."""
        lost, found = Counter[str](), []
        for pod in (pod for tenant in tenants for pod in tenant.running):
            if (owner := controller_of(pod["metadata"])) and owner.kind == JOB:
                job = self._jobs.get(owner.uid)
                if not (job and _survives(job, pod, lost[owner.uid])):
                    found.append(pod)
                lost[owner.uid] += 1
        return found

    def _budgets_of(self, pod: Json) -> list[Json]:
        if pod.get("status", {}).get("phase") == "Pending":  # the Eviction API asks no budget about these
            return []
        labels, budgets = pod["metadata"].get("labels", {}), self._budgets.get(key_of(pod)[1], ())
        return [budget for budget in budgets if has_labels(budget["spec"].get("selector"), labels)]

    def _charges_of(self, tenant: Tenant) -> list[Json]:
        return [budget for pod in tenant.running for budget in self._budgets_of(pod) if _is_charged(budget, pod)]


def _allowed(budget: Json) -> int:
    status = budget.get("status", {})
    is_current = status.get("observedGeneration", 0) >= budget["metadata"].get("generation", 0)
    return int(status.get("disruptionsAllowed", 0)) if is_current else 0


def _is_charged(budget: Json, pod: Json) -> bool:
    """A pod that is not ready can go for free while the budget is met, or always if its policy says so."""
    conditions, status = pod.get("status", {}).get("conditions", ()), budget.get("status", {})
    if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
        return True
    is_met = status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
    return not (is_met or budget["spec"].get("unhealthyPodEvictionPolicy") == "AlwaysAllow")


def _survives(job: Json, pod: Json, already_lost: int) -> bool:
    status = job.get("status", {})
    later = job | {"status": status | {"failed": status.get("failed", 0) + already_lost}}
    return _ignores_evictions(job) or not why_job_pod_stays(pod_from(pod), later)


def _ignores_evictions(job: Json) -> bool:
    """The first rule that matches decides, and any earlier one might."""
    for rule in job["spec"].get("podFailurePolicy", {}).get("rules", ()):
        if rule["action"] != "Ignore":
            return False
        conditions = ((each["type"], each.get("status", "True")) for each in rule.get("onPodConditions") or ())
        if ("DisruptionTarget", "True") in conditions:
            return True
    return False
