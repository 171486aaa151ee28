"""Tells when a failure may be the fault of the session that met it, so that a new one should try."""

import math
import threading
import time

from dra_gpu.node.gpu.child import Child
from dra_gpu.node.nvml.protocol import Failure, Report

# Once this many sessions in a row find that NVML's lists disagree, no change of layout explains it.
SESSIONS_TO_BELIEVE = 3
# A destroy that a process blocks is tried again and again, and must not cost a new child each time.
IN_USE_SECONDS = 60.0


class Renewals:
    """Thread-safe. Where a method returns True, it has marked the child as outdated."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._disagreeing: dict[str, set[Child]] = {}
        self._in_use_at: dict[str, float] = {}

    def blames_report_on_session(self, child: Child, report: Report) -> bool:
        if report.failure is None:
            with self._lock:
                self._disagreeing.pop(report.uuid, None)
        return bool(report.failure and self.blames_session(child, report.uuid, report.failure))

    def blames_session(self, child: Child, uuid: str, failure: Failure) -> bool:
        with self._lock:
            if failure.kind == "stale":
                sessions = self._disagreeing.setdefault(uuid, set())
                if len(sessions) < SESSIONS_TO_BELIEVE:
                    sessions.add(child)
                blamed = len(sessions) < SESSIONS_TO_BELIEVE
            elif failure.kind == "in-use":
                if blamed := time.monotonic() - self._in_use_at.get(uuid, -math.inf) > IN_USE_SECONDS:
                    self._in_use_at[uuid] = time.monotonic()
            else:
                return False
            child.outdated |= blamed
            return blamed
