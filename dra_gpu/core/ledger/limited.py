"""Keeps a memory limit attached to its holder, also while release 0.1.0 shares the ledger or has taken it back.

That release knows no limits. It would write such a holder's CDI spec without the hook, and it drops the keys that it
does not know when it rewrites an entry. But it writes no spec for an entry whose injection is `plain`, and it keeps
names. So a limited entry is stored as `plain`, and its device names or its ID say that it is limited.
"""

from dataclasses import replace

from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry

# A share with a limit is another device than one without, so that no claim gets the one in place of the other.
DEVICE_MARK = "-limited"
LIMITED_GRANT_PREFIX = "grant-limited-"  # kubelet's checkpoint keeps this ID, even if the ledger is lost


def is_limited(entry: LedgerEntry) -> bool:
    return any(grant.sharing.cgroup for grant in entry.distinct_grants)


def as_stored(entry: LedgerEntry) -> LedgerEntry:
    return replace(entry, injection="plain") if entry.injection == "cdi" and is_limited(entry) else entry


def as_read(entry: LedgerEntry) -> LedgerEntry:
    if entry.injection != "plain":
        return entry
    marked = entry if is_limited(entry) else with_limits_by_name(entry)
    return replace(marked, injection="cdi") if is_limited(marked) else entry


def with_limits_by_name(entry: LedgerEntry) -> LedgerEntry:
    """For an entry that was rebuilt, or rewritten by release 0.1.0."""

    def marked(grant: GrantedDevice) -> GrantedDevice:
        if entry.api == "dra":
            cgroup = DEVICE_MARK in grant.device and not grant.admin
        else:
            cgroup = entry.id.startswith(LIMITED_GRANT_PREFIX) and grant.ref.share is not None
        return (
            grant if cgroup == grant.sharing.cgroup else replace(grant, sharing=replace(grant.sharing, cgroup=cgroup))
        )

    return replace(entry, grants=tuple(map(marked, entry.grants)))
