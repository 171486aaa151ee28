import re

import pytest

from dra_gpu.core.claims.opaque_config import ConfigTarget, sharing_for
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.sharing import Sharing
from dra_gpu.core.kinds import handler_for
from dra_gpu.core.ledger.device_ref import DeviceRef, Share
from dra_gpu.core.view import GpuPolicy
from tests.small_nodes import MIB, h100, uuid

UID = "0f6f2f0e-5b1c-4a57-9d55-3f1f0c6f7a10"
GPU = ConfigTarget("a", "gpu", "GPU-2", False, (9, 0))
OTHER = ConfigTarget("b", "gpu", "GPU-1", False, (9, 0))
MIG = ConfigTarget("m", "mig", "MIG-1", False, (9, 0))
SHARE = ConfigTarget("s", "share", "GPU-3", False, (9, 0))


def opaque(sharing, *requests, source="FromClaim", driver="gpu.nvidia.com", **fields):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": sharing, **fields}
    return {"source": source, "requests": list(requests), "opaque": {"driver": driver, "parameters": parameters}}


def sliced(interval, *requests, **fields):
    return opaque({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": interval}}, *requests, **fields)


def mps(*requests, kind="GpuConfig", **limits):
    return opaque({"strategy": "MPS", "mpsConfig": limits}, *requests, kind=kind)


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        ([], [None, None]),
        ([sliced("Long", driver="example.com", kind="Other")], [None, None]),
        ([sliced("Long"), sliced("Short", "b")], ["Long", "Short"]),
        ([sliced("Short", "b"), sliced("Long")], ["Long", "Long"]),
        ([sliced("Short", "a"), sliced("Long", source="FromClass")], ["Short", "Long"]),
        ([sliced("Long", source="FromClass"), opaque(None, "a")], [None, "Long"]),
        ([sliced("only winners are validated"), sliced("Medium")], ["Medium", "Medium"]),
        ([opaque({"strategy": "TimeSlicing"}, "a"), sliced(None, "b")], ["Default", "Default"]),
        ([mps(kind="MigDeviceConfig")], [None, None]),
    ],
)
def test_the_last_config_that_applies_is_used_unmerged(configs, expected):
    assert sharing_for(UID, configs, [GPU, OTHER]) == tuple(Sharing(interval) for interval in expected)


def test_a_request_covers_its_subrequests():
    targets = [ConfigTarget(request, "gpu", request) for request in ("a/big", "a/small", "ab")]
    result = sharing_for(UID, [sliced("Long", "a"), sliced("Short", "a/small")], targets)
    assert [sharing.time_slice for sharing in result] == ["Long", "Short", None]


def test_time_slicing_a_partition_and_admin_access_touch_nothing():
    admin = ConfigTarget("a", "gpu", "GPU-2", admin=True)
    configs = [mps(), opaque({"strategy": "TimeSlicing"}, kind="MigDeviceConfig")]
    assert sharing_for(UID, configs, [admin, MIG]) == (Sharing(), Sharing())


def test_a_group_has_one_daemon_and_its_limits_go_by_sorted_uuid():
    limits = {
        "defaultActiveThreadPercentage": 50,
        "defaultPinnedDeviceMemoryLimit": "10G",
        "defaultPerDevicePinnedMemoryLimit": {"0": 2**30},
        "multiUser": True,
    }
    configs = [mps(**limits), mps(kind="MigDeviceConfig", defaultActiveThreadPercentage=0)]
    first, second, partition = (sharing.mps for sharing in sharing_for(UID, configs, [GPU, OTHER, MIG]))
    assert (first.memory_limit_mib, second.memory_limit_mib, partition.memory_limit_mib) == (9536, 1024, None)
    assert (first.thread_percentage, first.multi_user, partition.thread_percentage) == (50, True, None)
    assert first.daemon == second.daemon != partition.daemon


def test_daemon_names_are_short_labels_that_differ_between_claims():
    names = {sharing_for(uid, [mps()], [GPU])[0].mps.daemon for uid in (UID, UID[:-1] + "1", "../$(x)\n", "")}
    assert len(names) == 4
    assert all(re.fullmatch(r"[a-z0-9]{1,8}-[0-9a-f]{10}", name) for name in names)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (sliced("long"), "timeSlicingConfig.interval: expected Default or Short or Medium or Long, found 'long'"),
        (sliced("x", source="FromClass"), "(from the DeviceClass) status.allocation.devices.config[0]"),
        (sliced("Long", apiVersion="gpu.resource.nvidia.com/v1alpha1"), "expected resource.nvidia.com/v1beta1"),
        (sliced("Long", kind=["GpuConfig"]), ".kind: expected GpuConfig or"),
        (sliced("Long", kind="MigDeviceConfig"), "unknown field 'timeSlicingConfig'"),
        (sliced("Long", "elsewhere", shareing={}), "unknown field 'shareing'. Did you mean sharing?"),
        (mps("a", kind="MigDeviceConfig"), "expected GpuConfig, as request 'a' got a device of type gpu"),
        (opaque({}), "sharing.strategy: expected TimeSlicing or MPS, found nothing"),
        (opaque("MPS"), "sharing: expected an object"),
        (opaque({"strategy": "MPS", "timeSlicingConfig": {}}), "does not go with strategy MPS"),
        ({"opaque": {"driver": "gpu.nvidia.com"}}, "parameters: expected an object"),
        (mps(defaultActiveThreadPercentage=101), "from 0 to 100"),
        (mps(defaultActiveThreadPercentage=True), "from 0 to 100"),
        (mps(defaultActiveThreadPercentage="50\nquit"), r"found '50\nquit'"),
        (mps(defaultPinnedDeviceMemoryLimit="512m"), "at least 1Mi"),
        (mps(defaultPinnedDeviceMemoryLimit="10GB"), "such as 10Gi, found '10GB'"),
        (mps(defaultPinnedDeviceMemoryLimit="1e99"), "such as 10Gi"),
        (mps(defaultPerDevicePinnedMemoryLimit={"1": "1Gi"}), "keys from 0 to 0 or out of GPU-2, found '1'"),
        (mps(defaultPerDevicePinnedMemoryLimit={"0": "1Gi", "GPU-2": "2Gi"}), "both by index and by UUID"),
        (mps(multiUser="true"), "true or false"),
    ],
)
def test_a_bad_config_names_the_field_and_the_valid_values(config, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sharing_for(UID, [config], [GPU])


def test_multi_user_needs_volta():
    with pytest.raises(InputError, match=r"needs compute capability 7\.0"):
        sharing_for(UID, [mps(multiUser=True)], [ConfigTarget("a", "gpu", "GPU-0", False, (6, 1))])


def test_a_claim_cannot_change_a_gpu_that_other_claims_share():
    with pytest.raises(InputError, match="other claims use too"):
        sharing_for(UID, [sliced("Long")], [GPU, SHARE])
    assert sharing_for(UID, [sliced("Long", "a")], [GPU, SHARE]) == (Sharing("Long"), Sharing())


def imposed(ref, gpu, policy, driver_version=""):
    return handler_for(ref).enforced_sharing(gpu, policy, driver_version)


def test_enforced_shares_have_one_daemon_for_each_gpu():
    def enforced(number, share):
        return imposed(DeviceRef(uuid(number), share=share), h100(number), GpuPolicy(enforce_mps=True)).mps

    slot = enforced(0, Share("slots", 4, 1))
    assert (slot.thread_percentage, slot.memory_limit_mib, slot.per_client) == (25, 20389, True)
    assert slot == enforced(0, Share("slots", 4, 2))
    assert slot.daemon != enforced(1, Share("slots", 4, 1)).daemon
    half, tiny = (enforced(0, Share("memory", 80000 * MIB, amount=amount * MIB)) for amount in (40000, 1))
    assert (half.thread_percentage, half.memory_limit_mib, half.per_client) == (50, 40000, True)
    assert (tiny.thread_percentage, tiny.memory_limit_mib, tiny.daemon) == (1, 1, half.daemon)


@pytest.mark.parametrize(
    ("driver", "capability", "expected"),
    [("580.95.05", (9, 0), True), ("535.161.08", (9, 0), False), ("580.95.05", (6, 1), False), ("", (9, 0), False)],
)
def test_shares_of_different_users_run_together_where_mps_can(driver, capability, expected):
    share, gpu = DeviceRef(uuid(0), share=Share("slots", 4, 1)), h100(0, compute_capability=capability)
    assert imposed(share, gpu, GpuPolicy(enforce_mps=True), driver).mps.multi_user is expected


def test_shares_are_only_counted_unless_the_rule_enforces_them():
    assert imposed(DeviceRef(uuid(0), share=Share("slots", 4, 1)), h100(0), GpuPolicy(shares=4)) == Sharing()
    assert imposed(DeviceRef(uuid(0)), h100(0), GpuPolicy(shares=4, enforce_mps=True)) is None
