"""Whether one node's devices can serve all of a pod's requests at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dra_gpu.core.slice_limits import DEVICES_PER_CLAIM
from dra_gpu.explain import capacity
from dra_gpu.explain.nodes import untolerated
from dra_gpu.explain.snapshot import Amount
from dra_gpu.explain.stock import CounterKey, Device, Stock
from dra_gpu.explain.workloads import Claim, Constraint, Request

# Devices looked at for one workload, over all nodes: about two seconds. The scheduler gives up after ten on one node.
BUDGET = 500_000


class TooHard(Exception):
    """The budget ran out before the search ended."""


class Aborted(Exception):
    """The scheduler would end its attempt with an error, without trying other alternatives or nodes."""


@dataclass(frozen=True)
class Pick:
    claim: Claim
    request: Request
    device: Device


@dataclass
class Budget:
    left: int = BUDGET

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooHard


class Search:
    """Each successful `place` keeps its devices, so calling it again places another replica.

    With `leaky`, it has the scheduler's fault: a device that a taint or a constraint turns away keeps its counters.
    """

    def __init__(
        self,
        stock: Stock,
        claims: Sequence[Claim],
        candidates: Mapping[Request, Sequence[Device]],
        budget: Budget,
        *,
        leaky: bool = False,
        idle: bool = False,  # as if no claim held anything
    ) -> None:
        self._stock, self._candidates, self._budget, self._leaky, self._idle = stock, candidates, budget, leaky, idle
        self._slots = [(claim, alternatives) for claim in claims for alternatives in claim.requests]
        self._spent: dict[CounterKey, Amount] = defaultdict(int)
        self._on_device: dict[Device, list[Pick]] = defaultdict(list)
        self._picks: list[Pick] = []
        self._dead_ends: set[object] = set()

    def place(self) -> list[Pick] | None:
        self._picks, self._dead_ends = [], set()
        return self._picks if self._enough_devices() and self._serve(0) else None

    def _enough_devices(self) -> bool:
        """Counting settles the commonest refusal, which a search would prove only by trying every order."""
        requests = [alternatives[0] for _, alternatives in self._slots if not alternatives[1:]]
        requests = [request for request in requests if not request.admin]
        devices = {device for request in requests for device in self._candidates[request]}
        free = sum(not self._on_device[device] for device in devices)
        return any(device.shared for device in devices) or sum(request.count or 0 for request in requests) <= free

    def _serve(self, position: int) -> bool:
        if position == len(self._slots):
            return True
        state = (position, frozenset(map(self._effect, self._picks)))
        if state in self._dead_ends and not self._leaky:
            return False
        claim, alternatives = self._slots[position]
        room = DEVICES_PER_CLAIM - sum(pick.claim is claim for pick in self._picks)
        for request in alternatives:
            devices = self._candidates[request]
            count = request.count or len(devices)
            if 0 < count <= room and self._choose(position, request, devices, count):
                return True
        self._dead_ends.add(state)
        return False

    @staticmethod
    def _effect(pick: Pick) -> object:
        """All that a pick means to later requests."""
        bound = tuple(constraint.binds(pick.request) for constraint in pick.claim.constraints)
        return pick.device, pick.claim, bound, pick.request if pick.device.shared or pick.request.admin else None

    def _choose(self, position: int, request: Request, devices: Sequence[Device], count: int) -> bool:
        if count == 0:
            return self._serve(position + 1)
        self._budget.spend(len(devices))
        picks = [Pick(self._slots[position][0], request, device) for device in devices]
        for pick, rest in self._as_scheduler(request, picks) if self._leaky else self._combinations(picks, count):
            self._charge(pick.device, 1)
            self._picks.append(pick)
            self._on_device[pick.device].append(pick)
            if self._choose(position, request, rest, count - 1):
                return True
            self._on_device[pick.device].pop()
            self._picks.pop()
            self._charge(pick.device, -1)
        return False

    def _combinations(self, picks: list[Pick], count: int) -> Iterator[tuple[Pick, list[Device]]]:
        """Each pick worth trying, with the devices that may follow it."""
        picks = [pick for pick in picks if self._is_free(pick) and not self._broken_constraint(pick)]
        for index in range(len(picks) - count + 1):
            yield picks[index], [pick.device for pick in picks[index + 1 :]]

    def _as_scheduler(self, request: Request, picks: list[Pick]) -> Iterator[tuple[Pick, list[Device]]]:
        devices, takes_all = [pick.device for pick in picks], request.count is None
        for pick in picks[:1] if takes_all else picks:
            device = pick.device
            if (device.users and not (request.admin or device.shared)) or not self._is_free(pick):
                continue
            if untolerated(device.taints, request.tolerations):
                self._charge(device, 1)
            elif constraint := self._broken_constraint(pick):
                if takes_all:
                    raise Aborted(f"Request {request.name} takes all devices, and {device.label} breaks {constraint}.")
                self._charge(device, 1)
            else:
                yield pick, devices[1:] if takes_all else devices

    def _pays_counters(self, device: Device) -> bool:
        """A shared device pays once, with its first user."""
        return not (device.shared and (self._on_device[device] or (device.users and not self._idle)))

    def _charge(self, device: Device, sign: int) -> None:
        for key, cost in device.consumes.items() if self._pays_counters(device) else ():
            self._spent[key] += sign * cost

    def _total_spent(self, key: CounterKey) -> Amount:
        return self._spent[key] + (0 if self._idle else self._stock.spent.get(key, 0))

    def _is_free(self, pick: Pick) -> bool:
        device, earlier = pick.device, self._on_device[pick.device]
        if device.shared:
            planned = [capacity.demand(other.request, device) or {} for other in earlier]
            if not capacity.has_room(pick.request, device, planned, idle=self._idle):
                return False
        elif pick.request.admin:
            if any(other.claim is pick.claim and other.device is device for other in self._picks):
                return False
        elif earlier:
            return False
        return not self._pays_counters(device) or self._stock.has_counters_for(device, self._total_spent)

    def _broken_constraint(self, pick: Pick) -> Constraint | None:
        for constraint in pick.claim.constraints:
            if not constraint.binds(pick.request):
                continue
            value = pick.device.value(constraint.attribute)
            others = [
                other.device.value(constraint.attribute)
                for other in self._picks
                if other.claim is pick.claim and constraint.binds(other.request)
            ]
            if constraint.distinct and self._stock.snapshot.ignores_distinct:
                others = []
            if value is None or (others and (value in others) == constraint.distinct):
                return constraint
        return None
