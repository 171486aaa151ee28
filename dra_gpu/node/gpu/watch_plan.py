"""Decides which GPUs the monitor watches, and which are only probed now and then. It does no I/O."""

from collections.abc import Set
from dataclasses import dataclass

from dra_gpu.node.gpu.attachment import Holders, Unneeded, gpus_to_watch
from dra_gpu.node.gpu.probes import Probed
from dra_gpu.node.gpu.state import GpuState
from dra_gpu.node.nvml.protocol import Limits, Target

# Times the wait for a GPU whose mode is in use: long enough for an administrator to repeat the command.
YIELD_FACTOR = 4


@dataclass(frozen=True)
class WatchPlan:
    watched: dict[str, Target]
    closing: dict[str, Target]  # sound, but not to be watched
    probed: dict[str, Probed]


class WatchPlanner:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pending_since: dict[str, float] = {}

    def plan(
        self, known: GpuState, holders: Holders, unneeded: Unneeded, now: float, *, shut: Set[str], switching: Set[str]
    ) -> WatchPlan:
        """No child may have the `shut` GPUs open. On the `switching` ones, we are changing the MIG mode."""
        if known.discovery is None or known.discovery.problem:
            return WatchPlan({}, {}, {})
        held = holders.gpus | known.costly_to_close
        present = known.gpus.keys() - known.away.keys()
        sound = {uuid for uuid in present if known.may_keep_open(uuid, held=uuid in held)}
        never_seen = {Target(index).name for index, _ in known.discovery.unidentified if known.incomplete}
        watched = gpus_to_watch(
            present | never_seen,
            sound=sound,
            yielding=self._yielding(known, switching, now),
            held=held,
            unneeded=unneeded,
            opens_all=known.discovery.opens_all,
        )
        if shut and known.discovery.opens_all:
            shut = present
        watched -= shut
        closed = present - watched - shut
        to_read = {uuid for uuid in closed if known.faults(uuid) or uuid not in unneeded.gpus}
        if to_read and known.discovery.opens_all:
            to_read |= closed - sound  # the same child has them open, and their reset may be all that we wait for
        probed = {
            uuid: Probed(known.target(uuid), health.returns_at(known.rules), health.sample.reach == "ok")
            for uuid, health in ((uuid, known.health(uuid)) for uuid in to_read)
        }
        return WatchPlan(
            {uuid: known.target(uuid) for uuid in watched},
            {uuid: known.target(uuid) for uuid in sound - watched},
            probed,
        )

    def _yielding(self, known: GpuState, switching: Set[str], now: float) -> set[str]:
        """The GPUs whose MIG mode another process has lately failed to change, perhaps only because of us."""
        pending = {
            uuid
            for uuid, gpu in known.gpus.items()
            if gpu.mig and gpu.mig.switchable and gpu.mig.pending != gpu.mig.enabled
            if not known.health(uuid).sample.in_use
        }
        self._pending_since = {uuid: self._pending_since.get(uuid, now) for uuid in pending - switching}
        longest = YIELD_FACTOR * self._limits.mode_in_use
        return {uuid for uuid, since in self._pending_since.items() if now - since < longest}
