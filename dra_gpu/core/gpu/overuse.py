"""Which pods use more GPU memory than their shares allow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dra_gpu.core.gpu.pod_usage import Place, PodUsage


@dataclass(frozen=True)
class Overuse:
    users: tuple[PodUsage, ...]  # one pod, or those that share a claim and exceed it together; the largest first
    used_bytes: int
    limit_bytes: int

    @property
    def key(self) -> tuple[frozenset[str], Place]:
        """The same for as long as the same pods exceed their limit on the same device."""
        return frozenset(user.pod.uid for user in self.users), (self.users[0].gpu_uuid, self.users[0].gpu_instance)


def overuses(usages: Iterable[PodUsage]) -> Iterator[Overuse]:
    """A pod that is being deleted is left out, or its memory would count against those that share its claim."""
    by_place = defaultdict(list)
    for usage in usages:
        if usage.limits and not usage.pod.deleting:
            by_place[usage.gpu_uuid, usage.gpu_instance].append(usage)
    for neighbours in by_place.values():
        if _is_plainly_within(neighbours):
            continue
        for sharers in _sharing_claims(neighbours):
            alone = [found for usage in sharers if (found := _overuse([usage]))]
            yield from alone
            if not alone and len(sharers) > 1 and (together := _overuse(sharers)):
                yield together


def _is_plainly_within(usages: Sequence[PodUsage]) -> bool:
    """The usual case, which needs no grouping: no claim has two pods, and no pod is over its limit."""
    keys = [key for usage in usages for key in usage.limits]
    return len(keys) == len(set(keys)) and all((each.memory_bytes or 0) <= sum(each.limits.values()) for each in usages)


def _overuse(usages: Sequence[PodUsage]) -> Overuse | None:
    if any(usage.memory_bytes is None for usage in usages):
        return None
    used = sum(usage.memory_bytes or 0 for usage in usages)
    limit = sum({key: limit for usage in usages for key, limit in usage.limits.items()}.values())
    if used <= limit:
        return None
    users = sorted((usage for usage in usages if usage.memory_bytes), key=lambda usage: -(usage.memory_bytes or 0))
    return Overuse(tuple(users), used, limit)


def _sharing_claims(usages: Iterable[PodUsage]) -> Iterable[list[PodUsage]]:
    """Groups of pods, such that no claim is used by two groups."""
    groups: dict[str, list[PodUsage]] = {}  # by each of a group's claims
    for usage in usages:
        joined = {id(group): group for key in usage.limits if (group := groups.get(key))}
        members = [*(member for group in joined.values() for member in group), usage]
        groups |= {key: members for member in members for key in member.limits}
    return {id(group): group for group in groups.values()}.values()
