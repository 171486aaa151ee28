"""How a ledger entry shows that it has a memory limit. `marks` says why its names must show that too."""

from dataclasses import replace

from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry

# A share with a limit is another device than one without, so that no claim gets the one in place of the other.
DEVICE_MARK = "-limited"
LIMITED_GRANT_PREFIX = "grant-limited-"  # kubelet's checkpoint keeps this ID, even if the ledger is lost


def is_limited(entry: LedgerEntry) -> bool:
    return any(grant.sharing.cgroup for grant in entry.distinct_grants)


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
