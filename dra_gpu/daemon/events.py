"""Events on the Node that several parts of the daemon record."""

from collections.abc import Mapping, Sequence

from dra_gpu.core.claims.allocation import describe_holders
from dra_gpu.core.ledger.entries import LedgerEntry
from dra_gpu.kube.events import EventRecorder, EventType


def report_held_twice(events: EventRecorder, found: LedgerEntry, others: Sequence[LedgerEntry]) -> None:
    if others:
        gpus = sorted(found.gpu_uuids & {uuid for other in others for uuid in other.gpu_uuids})
        events.report(
            "GPUHeldTwice",
            f"{', '.join(gpus)} was already in the hands of both {describe_holders([found], None)} and "
            f"{describe_holders(others, None)}. Delete one of them; the GPU is not given out until both have ended.",
        )


class ProblemReporter:
    """Reports a lasting problem once, when it begins."""

    def __init__(self, events: EventRecorder, event_type: EventType = "Warning") -> None:
        self._events, self._event_type = events, event_type
        self._reported: Mapping[str, str] = {}

    def update(self, reasons_by_message: Mapping[str, str]) -> None:
        for message, reason in reasons_by_message.items():
            if message not in self._reported:
                self._events.report(reason, message, self._event_type)
        self._reported = reasons_by_message
