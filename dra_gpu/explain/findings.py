"""The result of an explanation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "fits",
    "running",
    "no-request",
    "missing-claim",
    "claim-unavailable",
    "rejected",
    "missing-gate",
    "missing-class",
    "no-driver",
    "no-mps",
    "no-limit",
    "excluded",
    "no-devices",
    "unknown-attribute",
    "selector-error",
    "selector",
    "capacity",
    "count",
    "pool-incomplete",
    "unhealthy",
    "withdrawn",
    "device-taint",
    "in-use",
    "counters",
    "constraint",
    "replicas",
    "node-taint",
    "node-selector",
    "node-unavailable",
    "bypasses-scheduler",
    "scheduler-fault",
    "bad-config",
    "waiting",
    "prepare-failed",
    "admission-failed",
    "cdi",
    "gpu-unused",
    "terminating",
    "not-gpu",
    "unknown",
]
FINE = ("fits", "running", "no-request")


@dataclass(frozen=True)
class Cause:
    kind: Kind
    summary: str
    remedy: str = ""


@dataclass(frozen=True)
class Unchecked:
    """Something that could keep a pod from running, and that we could not look at. It turns good news into unknown."""

    what: str  # to follow "We could not check"
    remedy: str


Diagnosis = tuple[bool | None, Cause]  # whether it fits, and why


@dataclass(frozen=True)
class Row:
    step: str
    devices: int
    nodes: int  # that still have as many as the request needs
    detail: str


@dataclass(frozen=True)
class Table:
    claim: str | None  # None for a legacy pod's limit
    request: str
    count: int | None  # None: all
    steps: tuple[Row, ...]


@dataclass(frozen=True)
class Explanation:
    kind: str
    namespace: str
    name: str
    fits: bool | None  # whether the scheduler can give it its devices; None if we cannot tell
    cause: Cause
    requests: tuple[Table, ...] = ()
    notes: tuple[str, ...] = ()


def some(items: Iterable[object], shown: int = 3, separator: str = ", ") -> str:
    """The first few different items."""
    texts = list(dict.fromkeys(map(str, items)))
    return separator.join(texts[:shown]) + (f" and {len(texts) - shown} more" if texts[shown:] else "")


def sentence(text: str) -> str:
    return text.strip() if text.strip().endswith((".", "?")) else f"{text.strip()}."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
