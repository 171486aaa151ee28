"""How much memory shares and replicas stand for."""

from dataclasses import replace

import pytest

from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import Gpu, Placement
from dra_gpu.core.gpu.share_sizes import memory_limit, require_usable_limits
from dra_gpu.core.gpu.sharing import Mps, Sharing
from dra_gpu.core.kube.quantity import MIB
from dra_gpu.core.ledger.device_ref import DeviceRef, Partition, Share
from dra_gpu.core.ledger.entries import GrantedDevice, LedgerEntry

T4 = Gpu("GPU-a", 0, 0, "Tesla T4", memory_bytes=15360 * MIB, reserved_bytes=448 * MIB)
PLAIN, LIMITED = Sharing(), Sharing(cgroup=True)


def grants(scheme, total, count, sharing, uuid=T4.uuid, partition=None):
    refs = (DeviceRef(uuid, partition, Share(scheme, total, slot)) for slot in range(count))
    return [GrantedDevice("device", ref, sharing=sharing) for ref in refs]


def by_memory(mib):
    return [GrantedDevice("device", DeviceRef(T4.uuid, share=Share("memory", 1 << 34, amount=mib * MIB)))]


def limit_of(held, partition=None):
    return memory_limit(LedgerEntry("holder", "dra", "active", tuple(held)), T4, partition)


@pytest.mark.parametrize(
    ("held", "mib"),
    [
        (grants("slots", 8, 3, PLAIN), 3 * 1920),
        (grants("slots", 8, 3, LIMITED), 3 * 1864),
        (grants("slots", 8, 8, LIMITED), 15360 - 448),
        (grants("slots", 8, 1, PLAIN) + grants("slots", 8, 2, PLAIN, "GPU-b"), 1920),
        (by_memory(1000) + by_memory(24), 1024),
        (grants("replicas", 4, 2, LIMITED), 2 * 3728),
        (grants("replicas", 4, 1, Sharing(mps=Mps("daemon", 25, 3840))), 3840),
        (grants("replicas", 4, 2, PLAIN), None),
        (by_memory(0), None),
        ([GrantedDevice("gpu-0", DeviceRef(T4.uuid))], None),
        ([replace(grant, admin=True) for grant in grants("slots", 8, 1, PLAIN)], None),
    ],
)
def test_the_shares_of_one_gpu_add_up(held, mib):
    assert limit_of(held) == (mib and mib * MIB)


def test_a_replica_of_a_partition_counts_there_alone():
    partition = Partition(19, Placement(0, 1))
    held = grants("replicas", 2, 1, Sharing(mps=Mps("daemon", 50, 2000)), partition=partition)
    assert (limit_of(held, partition), limit_of(held)) == (2000 * MIB, None)


def test_a_limit_that_no_cuda_context_fits_is_refused_but_small_shares_can_add_up():
    with pytest.raises(InputError, match=r"232 MiB on GPU-a is too small.*at least 256 MiB"):
        require_usable_limits(grants("slots", 128, 2, LIMITED), [T4])
    require_usable_limits(grants("slots", 128, 3, LIMITED), [T4])
    require_usable_limits(grants("slots", 128, 1, PLAIN), [T4])
