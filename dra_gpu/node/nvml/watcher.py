"""A thread that waits for one GPU's events and polls it in between. A hang affects only that GPU."""

import contextlib
import math
import os
import threading
import time
import traceback
from typing import Any

import pynvml

from dra_gpu.node.nvml.board import Board
from dra_gpu.node.nvml.calls import CallError, call, optional, work_on
from dra_gpu.node.nvml.processes import NO_INSTANCE
from dra_gpu.node.nvml.protocol import XidEvent

# Any of these triggers a full read. Single-bit errors are left out: they can come in storms, and need no action.
WANTED_EVENTS = (
    pynvml.nvmlEventTypeXidCriticalError
    | pynvml.nvmlEventTypeDoubleBitEccError
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
# A MIG mode change must wait until the wait for events ends. Short waits cost calls, so they follow only a change
# that leaves the GPU without instances.
SHORT_WAIT_SECONDS = 0.1
SHORT_WAITS_FOR_SECONDS = 30.0
EARLY_SECONDS = 0.005  # near enough to the end of a wait
DEBOUNCE_SECONDS = 0.1  # the least time between full reads in a storm of events
MAX_DRAINED_EVENTS = 64
POLLS_PER_THOROUGH_CHECK = 4


class Watcher:
    def __init__(self, board: Board, poll_seconds: float) -> None:
        """Every event after this returns is delivered."""
        self._board = board
        self._poll_seconds = poll_seconds
        self._stopping = threading.Event()
        self._events: Any = None
        self._mig_enabled = False
        self._subscribe()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Returns once the event set is freed."""
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        work_on(self._board.target)
        try:
            self._watch()
        except Exception:  # a GPU that is silently unwatched is worse than a new child
            traceback.print_exc()
            os._exit(1)
        self._drain()
        self._unsubscribe()

    def _watch(self) -> None:
        # The GPUs take turns at the thorough check, because all their calls may queue for one lock.
        polls, had_event, due = self._board.target.index, False, self._next_poll()
        while not self._stopping.is_set():
            now = time.monotonic()
            may_switch = now - self._board.changed_at < SHORT_WAITS_FOR_SECONDS and not self._board.has_instances()
            if self._wait(max(0, min(due - now, SHORT_WAIT_SECONDS if may_switch else math.inf))):
                had_event, due = True, min(due, time.monotonic() + DEBOUNCE_SECONDS)
            if time.monotonic() < due - EARLY_SECONDS:
                continue
            polls += 1
            thorough = polls % POLLS_PER_THOROUGH_CHECK == 0
            if had_event or not self._board.is_unchanged(thorough=thorough):
                had_event = self._report()
            # A switch of MIG mode can unbind the device, and its registration with it.
            if thorough and (self._events is None or self._mig_enabled != self._board.mig_enabled()):
                self._unsubscribe()
                self._subscribe()
            due = time.monotonic() + DEBOUNCE_SECONDS if had_event else self._next_poll()

    def _report(self) -> bool:
        """Whether an event came during the read.

        XIDs go first: the report may make the parent end this child, and ECC errors without their XID are a fault.
        """
        during: list[bool] = []
        self._drain()  # the read may hang
        self._board.report(always_send=False, after_read=lambda: during.append(self._drain()))
        return any(during)

    def _next_poll(self) -> float:
        """All GPUs wake together: most of a poll's cost is that of waking up with cold caches."""
        return ((time.monotonic() + EARLY_SECONDS) // self._poll_seconds + 1) * self._poll_seconds

    def _drain(self) -> bool:
        """Whether something happened."""
        for drained in range(MAX_DRAINED_EVENTS):
            if not self._wait(0):
                return drained > 0
        return True

    def _wait(self, seconds: float) -> bool:
        """Whether something happened."""
        until = time.monotonic() + seconds
        if self._events is not None:
            try:
                self._forward(call("nvmlEventSetWait_v2", self._events, round(seconds * 1000)))
                return True
            except CallError as error:
                if error.code != pynvml.NVML_ERROR_TIMEOUT:
                    self._unsubscribe()
                    return error.is_fatal
        if (left := until - time.monotonic()) > EARLY_SECONDS:  # a wait may end early
            self._stopping.wait(left)
        return False

    def _forward(self, event: Any) -> None:
        if event.eventType & pynvml.nvmlEventTypeXidCriticalError:
            instance = None if event.gpuInstanceId == NO_INSTANCE else event.gpuInstanceId
            self._board.send("xid", XidEvent(self._board.uuid, time.monotonic(), event.eventData, instance))

    def _subscribe(self) -> None:
        """A GPU without events is still polled."""
        try:
            handle = self._board.new_handle()
            mode = optional("nvmlDeviceGetMigMode", handle)
            self._mig_enabled = bool(mode and mode[0])
            if wanted := WANTED_EVENTS & call("nvmlDeviceGetSupportedEventTypes", handle):
                self._events = call("nvmlEventSetCreate")
                call("nvmlDeviceRegisterEvents", handle, wanted, self._events)
        except CallError:
            self._unsubscribe()

    def _unsubscribe(self) -> None:
        events, self._events = self._events, None
        if events is not None:
            with contextlib.suppress(CallError):
                call("nvmlEventSetFree", events)
