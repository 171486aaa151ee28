"""A plan, what it costs, and how it reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from dra_gpu import DRIVER_NAME
from dra_gpu.explain.findings import counted, some
from dra_gpu.explain.room.demand import Demand
from dra_gpu.explain.room.tenants import Tenant, title
from dra_gpu.explain.room.what_if import Spot
from dra_gpu.explain.snapshot import Json

Cost = tuple[float, ...]
# As in kube-scheduler, it makes every priority positive, so that a further victim never lowers the sum.
PRIORITY_OFFSET = 2**31


def cost_of(moved: Sequence[Tenant], preempted: Sequence[Tenant], leaving: Sequence[Tenant]) -> Cost:
    """Any moves cost less than one preemption. Preemptions rank as the scheduler ranks nodes for them.

    That is by the highest priority, then the sum of priorities, and last by how long the highest victims have run.
    """
    pods = [pod for tenant in preempted for pod in tenant.running]
    priorities = [priority + PRIORITY_OFFSET for tenant in preempted for priority in tenant.priorities]
    highest = max(priorities, default=-1)
    starts = (_started(pod) for pod, priority in zip(pods, priorities, strict=True) if priority == highest)
    size = sum(tenant.size for tenant in moved)
    return highest, sum(priorities), len(pods), len(moved), size, -min(starts, default=0), len(leaving)


def _started(pod: Json) -> float:
    started = pod.get("status", {}).get("startTime")
    return datetime.fromisoformat(started).timestamp() if started else float("inf")


@dataclass(frozen=True)
class Move:
    tenant: Tenant
    demand: Demand
    spot: Spot  # one place for its replacement. The scheduler may choose another


@dataclass(frozen=True)
class Plan:
    demand: Demand
    spot: Spot
    moves: Sequence[Move]
    preempted: Sequence[Tenant]
    leaving: Sequence[Tenant]
    staying: Sequence[Tenant]  # on the same GPUs
    notes: Sequence[str] = ()

    @property
    def cost(self) -> Cost:
        return cost_of([move.tenant for move in self.moves], self.preempted, self.leaving)

    @property
    def victims(self) -> list[Tenant]:
        return [*(move.tenant for move in self.moves), *self.preempted, *self.leaving]

    @property
    def evictions(self) -> int:
        return sum(len(tenant.running) for tenant in self.victims)

    @property
    def summary(self) -> str:
        preempted = sum(len(tenant.running) for tenant in self.preempted)
        counts = {"moving": len(self.moves), "preempting": preempted, "waiting for": len(self.leaving)}
        return " and ".join(f"{verb} {counted(count, 'pod')}" for verb, count in counts.items() if count)

    def lines(self) -> Iterator[str]:
        devices = [*(pick.device.name for pick in self.spot.picks), *(part.gpu for part, _ in self.spot.parts)]
        name = title(self.demand.workload.pod)
        yield f"pod {name} can run on {self.spot.node}, with {some(devices, 8)}, after {self.summary}:"
        for move in self.moves:
            where = f"{move.spot.node}/{some(move.spot.gpus)}" if move.spot.gpus else move.spot.node
            yield f"  move pod {move.tenant} off {_held(move.tenant)}; there is room for it on {where}"
        for tenant in self.preempted:
            for pod, priority in zip(tenant.running, tenant.priorities, strict=True):
                yield f"  preempt pod {title(pod)}, of priority {priority}, which has {_held(tenant)}"
        for tenant in self.leaving:
            yield f"  wait for pod {tenant}, which is terminating and has {_held(tenant)}"
        yield from (f"  note: {note}" for note in self.notes)


def _held(tenant: Tenant) -> str:
    claimed = (device.name for device, _ in tenant.devices if device.pool[0] == DRIVER_NAME)
    return some([*claimed, *(part.gpu for part, _ in tenant.parts)], 8)
