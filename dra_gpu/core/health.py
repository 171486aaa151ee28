"""Which signs take a GPU out of service, and which bring it back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HealthRules:
    ignored_xids: frozenset[int] = frozenset()
    fatal_xids: frozenset[int] = frozenset()
    ignore_all_xids: bool = False
    all_xids_fatal: bool = False
    recovery_seconds: float = 3.0
