"""Decides when the GPUs are discovered again, and runs each discovery in a thread and a child of its own."""

import threading
import time
from collections.abc import Callable

import structlog

from dra_gpu.node.files import LASTING_SECONDS, HostError
from dra_gpu.node.gpu.child import Child
from dra_gpu.node.gpu.children import Children
from dra_gpu.node.gpu.discovery import Discovery, run_discovery
from dra_gpu.node.gpu.state_store import GpuStateStore
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Limits

# All in polls, of a second each.
LONGEST_BACK_OFF_POLLS = 15
LONGEST_IDLE_BACK_OFF_POLLS = 300  # when a retry is unlikely to help; the fingerprint shows a new NVIDIA driver anyway
QUIET_POLLS = 60  # after which back-off starts again from nothing

MAX_UNKILLABLE = 3  # children stuck in the kernel, past which another discovery would only add one

log = structlog.get_logger()


class Rediscovery:
    """`apply` is called from the discovery's thread, and returns whether it keeps the child."""

    def __init__(
        self,
        machine: Machine,
        limits: Limits,
        store: GpuStateStore,
        children: Children,
        apply: Callable[[Child, Discovery], bool],
        on_end: Callable[[], None],
    ) -> None:
        self.child: Child | None = None  # of the discovery that is under way
        self.interrupted: Child | None = None  # what its discovery found says nothing about the GPUs
        self.needed = False  # the NVIDIA driver may have failed
        self.driver_changed = False  # since the last discovery that was applied
        self._machine, self._limits, self._store, self._children = machine, limits, store, children
        self._apply, self._on_end = apply, on_end
        self._fingerprint: tuple[object, ...] | None = None
        self._repeat = False
        self._is_second_try = False
        self._ended_at = 0.0
        self._back_off = 0.0
        self._host_failing_since: float | None = None

    def reconcile(self, fingerprint: tuple[object, ...], now: float, *, watching: bool) -> None:
        unkillable = sum(child.ended and child.stuck for child in self._children)
        if self.child or self._children.only or unkillable >= MAX_UNKILLABLE:
            return
        with self._store.reading() as known:
            unsettled = self.needed or known.discovery is None or bool(known.discovery.problem)
            expecting = unsettled and known.discovery is not None and known.discovery.nvidia_present
            wanted = unsettled or known.incomplete
        longest = (LONGEST_BACK_OFF_POLLS if expecting else LONGEST_IDLE_BACK_OFF_POLLS) * self._limits.poll
        changed, waited = self._repeat or fingerprint != self._fingerprint, now - self._ended_at
        if changed or (not wanted and waited > QUIET_POLLS * self._limits.poll):
            self._back_off = 0.0
        if (changed or wanted) and waited >= min(self._back_off, longest):
            self._back_off = min(2 * self._back_off or self._limits.poll / 2, longest)
            self.start(fingerprint, watching=watching)

    def interrupt(self) -> None:
        """End the discovery that is under way. The next `reconcile` starts another without a pause."""
        self.needed, self._back_off = True, 0.0
        if child := self.child:
            self.interrupted = child
            child.kill()

    def repeat_if_disturbed(self, found: Discovery) -> bool:
        """A discovery goes by index, so it can miss any GPU if one is rebound meanwhile. Returns whether to drop it.

        The next `reconcile` then starts another without a pause. Unlike with `needed`, watching goes on meanwhile.
        """
        with self._store.reading() as known:
            if found.at >= known.rebound_at:
                # A rebind that is under way can last for ever, but it moves its GPU once, so one repeat is enough.
                self._is_second_try = not self._is_second_try and known.may_have_missed_gpus(found)
                if not self._is_second_try:
                    return False
        self._repeat = True
        return True

    def start(self, fingerprint: tuple[object, ...], *, watching: bool) -> None:
        self.driver_changed |= self._fingerprint not in (None, fingerprint)
        self._fingerprint, self._repeat = fingerprint, False
        hurry = self.driver_changed or self.needed or not watching
        child = self.child = self._children.spawn()
        try:
            threading.Thread(target=self._discover, args=(child, hurry), name="discovery", daemon=True).start()
        except RuntimeError:
            child.kill()
            self.child, self._ended_at, self.needed = None, time.monotonic(), True
            raise

    def _discover(self, child: Child, hurry: bool) -> None:
        kept = False
        try:
            if (found := self._run(child, hurry)) is None:
                self.needed = True
            else:
                kept = self._apply(child, found)
        except Exception:
            log.exception("discovery failed; trying again")
            self.needed = True
        finally:
            if not kept:
                child.kill()
            self.child, self._ended_at = None, time.monotonic()
            self._on_end()

    def _run(self, child: Child, hurry: bool) -> Discovery | None:
        """None: the host has failed us, which says nothing about the GPUs until it lasts."""
        try:
            found = run_discovery(self._machine, child, self._limits, hurry=hurry)
        except HostError as error:
            now = time.monotonic()
            if self._host_failing_since is None:
                self._host_failing_since = now
                log.warning("cannot discover the GPUs; trying again", error=str(error))
            with self._store.reading() as known:
                if known.discovery and now < self._host_failing_since + LASTING_SECONDS:
                    return None
                return Discovery(now, known.boot_id or "", nvidia_present=True, problem=str(error))
        self._host_failing_since = None
        return found
