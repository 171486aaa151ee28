"""How much of a GPU's memory shares and replicas stand for."""

from collections.abc import Iterable
from fractions import Fraction

from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.ledger.device_ref import Partition, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry

# A CUDA context counts against a cgroup's limit, and takes hundreds of MiB before the first allocation.
LEAST_LIMIT = 256 * MIB


def divided_bytes(gpu: Gpu, *, limited: bool) -> int:
    """What is divided among a GPU's shares. Limits that included its reserved memory could not all be reached."""
    return max(0, (gpu.memory_bytes or 0) - ((gpu.reserved_bytes or 0) if limited else 0))


def share_bytes(share: Share, gpu: Gpu, *, limited: bool) -> int:
    if share.scheme == "memory":
        return share.amount
    each = divided_bytes(gpu, limited=limited) // share.total
    return each if share.scheme == "replicas" else each // MIB * MIB  # a replica can be smaller than a MiB


def part_of_gpu(grants: Iterable[GrantedDevice]) -> Fraction:
    return sum((Fraction(share.amount, share.total) for grant in grants if (share := grant.ref.share)), Fraction())


def granted_bytes(grants: Iterable[GrantedDevice], gpu: Gpu) -> int:
    """The sum of these shares of one GPU. A time-sliced replica without a limit is promised nothing."""
    total = 0
    for grant in grants:
        share, sharing = grant.ref.share, grant.sharing
        if share is None or grant.admin or grant.ref.gpu_uuid != gpu.uuid:
            continue
        if share.scheme != "replicas" or sharing.cgroup:
            total += share_bytes(share, gpu, limited=sharing.cgroup)
        elif sharing.mps:
            total += (sharing.mps.memory_limit_mib or 0) * MIB
    return total


def memory_limit(entry: LedgerEntry, gpu: Gpu, partition: Partition | None = None) -> int | None:
    """The bytes that the entry's holder may use on a GPU, or on a partition of it. None: it was given no size."""
    there = [grant for grant in entry.grants if (grant.ref.gpu_uuid, grant.ref.partition) == (gpu.uuid, partition)]
    return granted_bytes(there, gpu) or None


def require_usable_limits(grants: Iterable[GrantedDevice], gpus: Iterable[Gpu]) -> None:
    limited = [grant for grant in grants if grant.sharing.cgroup]
    uuids = {grant.ref.gpu_uuid for grant in limited}
    for gpu in gpus:
        if gpu.uuid in uuids:
            require_usable_limit(granted_bytes(limited, gpu), gpu.uuid)


def require_usable_limit(size: int, gpu: str) -> None:
    if size < LEAST_LIMIT:
        raise InputError(
            f"a limit of {size // MIB} MiB on {gpu} is too small, because CUDA's own context counts against it. "
            f"Ask for at least {LEAST_LIMIT // MIB} MiB, as a larger share or as several of one GPU."
        )
