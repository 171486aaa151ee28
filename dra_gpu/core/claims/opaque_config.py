"""How a claim's devices are shared: NVIDIA's opaque `GpuConfig`, `MigDeviceConfig` and `VfioDeviceConfig`."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from dra_gpu import DRIVER_NAME
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.sharing import VOLTA, Iommu, Mps, Sharing, TimeSlice, daemon_name
from dra_gpu.core.kinds import HANDLERS
from dra_gpu.core.kube.quantity import MIB, parse_quantity
from dra_gpu.core.wording import quoted, suggestion

API_VERSION = "resource.nvidia.com/v1beta1"
MAX_LIMIT = 2**63  # bytes; Kubernetes' quantities end here
KIND_FOR = {device_type: handler.config_kind for device_type, handler in HANDLERS.items()}

THREADS = "defaultActiveThreadPercentage"
MEMORY = "defaultPinnedDeviceMemoryLimit"
MEMORY_PER_DEVICE = "defaultPerDevicePinnedMemoryLimit"
# Each kind's fields. None stands for a value, which is checked only in a config that applies.
_MPS = dict.fromkeys((THREADS, MEMORY, MEMORY_PER_DEVICE, "multiUser"))
_HEAD = dict.fromkeys(("apiVersion", "kind"))
FIELDS: Mapping[str, Mapping[str, Any]] = {
    "GpuConfig": {**_HEAD, "sharing": {"strategy": None, "timeSlicingConfig": {"interval": None}, "mpsConfig": _MPS}},
    "MigDeviceConfig": {**_HEAD, "sharing": {"strategy": None, "mpsConfig": _MPS}},
    "VfioDeviceConfig": {**_HEAD, "iommu": dict.fromkeys(("backendPolicy", "enableAPIDevice"))},
}


@dataclass(frozen=True)
class ConfigTarget:
    request: str
    type: str  # as in `DeviceRef.type`
    uuid: str  # of a GPU or a static partition; otherwise the device's name
    admin: bool = False
    compute_capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Opaque:
    path: str
    from_claim: bool
    requests: Sequence[str]
    parameters: Mapping[str, Any]


def sharing_for(
    claim_uid: str, configs: Sequence[Mapping[str, Any]], devices: Sequence[ConfigTarget]
) -> tuple[Sharing, ...]:
    """One value for each device. The last config that applies is used, unmerged. A claim's follow its classes'."""
    candidates = sorted(_ours(configs), key=lambda config: config.from_claim)[::-1]
    winners = [None if device.admin else _winner(candidates, device) for device in devices]
    result: list[Sharing] = []
    for device, winner in zip(devices, winners, strict=True):
        group = [other for other, theirs in zip(devices, winners, strict=True) if theirs is winner]
        if device.type == "vfio":
            result.append(Sharing(iommu=_iommu(winner, device)))
        else:
            result.append(_sharing(claim_uid, winner, device, group) if winner else Sharing())
    return tuple(result)


def _ours(configs: Sequence[Mapping[str, Any]]) -> list[_Opaque]:
    found = []
    for index, config in enumerate(configs):
        opaque = config.get("opaque") or {}
        if opaque.get("driver") != DRIVER_NAME:
            continue
        from_claim = config.get("source") != "FromClass"
        origin = "" if from_claim else "(from the DeviceClass) "
        path = f"{origin}status.allocation.devices.config[{index}].opaque.parameters"
        parameters = _object(opaque.get("parameters"), path)
        _one_of(parameters.get("apiVersion"), [API_VERSION], f"{path}.apiVersion")
        _check_fields(parameters, FIELDS[_one_of(parameters.get("kind"), list(FIELDS), f"{path}.kind")], path)
        found.append(_Opaque(path, from_claim, config.get("requests") or (), parameters))
    return found


def _winner(candidates: list[_Opaque], device: ConfigTarget) -> _Opaque | None:
    wanted = KIND_FOR[device.type]
    for config in candidates:
        named = device.request in config.requests or device.request.partition("/")[0] in config.requests
        if config.parameters["kind"] == wanted and (named or not config.requests):
            return config
        if named:
            raise _expected(
                f"{config.path}.kind",
                f"{wanted}, as request {quoted(device.request)} got a device of type {device.type}",
                config.parameters["kind"],
            )
    return None


def _sharing(claim_uid: str, config: _Opaque, device: ConfigTarget, group: list[ConfigTarget]) -> Sharing:
    sharing, path = config.parameters.get("sharing"), f"{config.path}.sharing"
    if sharing is None:
        return Sharing()
    if not HANDLERS[device.type].config_sets_sharing:
        raise InputError(
            f"{path}: request {quoted(device.request)} got a share of a GPU that other claims use too, so it cannot "
            "change that GPU's settings. Remove the config, limit it to other requests, or ask for a whole GPU."
        )
    strategy = _one_of(sharing.get("strategy"), ["TimeSlicing", "MPS"], f"{path}.strategy")
    other = "timeSlicingConfig" if strategy == "MPS" else "mpsConfig"
    if sharing.get(other) is not None:
        raise InputError(f"{path}.{other}: does not go with strategy {strategy}. Remove it, or change the strategy.")
    if strategy == "MPS":
        return Sharing(mps=_mps(claim_uid, sharing.get("mpsConfig") or {}, f"{path}.mpsConfig", device, group))
    if config.parameters["kind"] == "MigDeviceConfig":
        return Sharing()  # a partition is always time-sliced, and has no interval of its own
    interval = (sharing.get("timeSlicingConfig") or {}).get("interval")
    if interval is None:
        return Sharing(time_slice="Default")
    _one_of(interval, get_args(TimeSlice), f"{path}.timeSlicingConfig.interval")
    return Sharing(time_slice=interval)


def _iommu(config: _Opaque | None, device: ConfigTarget) -> Iommu:
    if device.admin:
        raise InputError(
            f"request {quoted(device.request)} has adminAccess, which a VFIO device cannot give, because only one "
            "process can open it. Remove adminAccess, or ask for the class gpu.nvidia.com."
        )
    if config is None:
        return Iommu()
    fields, path = config.parameters.get("iommu") or {}, f"{config.path}.iommu"
    policy, api_device = fields.get("backendPolicy"), fields.get("enableAPIDevice")
    if policy not in (None, ""):
        _one_of(policy, ["LegacyOnly", "PreferIommuFD"], f"{path}.backendPolicy")
    if api_device is not None and not isinstance(api_device, bool):
        raise _expected(f"{path}.enableAPIDevice", "true or false, without quotes", api_device)
    return Iommu(policy == "PreferIommuFD", bool(api_device))


def _mps(claim_uid: str, fields: Mapping[str, Any], path: str, device: ConfigTarget, group: list[ConfigTarget]) -> Mps:
    uuids = sorted({member.uuid for member in group})
    threads, multi_user = fields.get(THREADS), fields.get("multiUser")
    if threads is not None and (type(threads) is not int or not 0 <= threads <= 100):
        raise _expected(f"{path}.{THREADS}", "a whole number from 0 to 100, without quotes", threads)
    if multi_user is not None and not isinstance(multi_user, bool):
        raise _expected(f"{path}.multiUser", "true or false, without quotes", multi_user)
    if multi_user and device.compute_capability and device.compute_capability < VOLTA:
        raise InputError(f"{path}.multiUser: needs compute capability 7.0, which {device.uuid} lacks. Remove it.")
    default = None if fields.get(MEMORY) is None else _mebibytes(fields[MEMORY], f"{path}.{MEMORY}")
    limits = _limits_by_uuid(fields.get(MEMORY_PER_DEVICE), f"{path}.{MEMORY_PER_DEVICE}", uuids)
    prefix = re.sub(r"[^a-z0-9]", "", claim_uid.lower())[:8] or "claim"
    daemon = daemon_name(prefix, claim_uid, *uuids)
    return Mps(daemon, threads or None, limits.get(device.uuid, default), bool(multi_user))


def _limits_by_uuid(value: object, path: str, uuids: list[str]) -> dict[str, int]:
    names = {uuid: uuid for uuid in uuids} | {str(index): uuid for index, uuid in enumerate(uuids)}
    limits: dict[str, int] = {}
    for key, quantity in ({} if value is None else _object(value, path)).items():
        if key not in names:
            raise _expected(path, f"keys from 0 to {len(uuids) - 1} or out of {', '.join(uuids)}", key)
        if names[key] in limits:
            raise InputError(f"{path}: names {names[key]} both by index and by UUID. Keep one.")
        limits[names[key]] = _mebibytes(quantity, f"{path}[{key}]")
    return limits


def _mebibytes(value: object, path: str) -> int:
    with contextlib.suppress(InputError):
        if type(value) in (str, int, float) and MIB <= (size := parse_quantity(str(value))) < MAX_LIMIT:
            return int(size // MIB)
    raise _expected(path, "a quantity of at least 1Mi, such as 10Gi", value)


def _check_fields(value: Mapping[str, Any], fields: Mapping[str, Any], path: str) -> None:
    for key, item in value.items():
        if key not in fields:
            raise InputError(f"{path}: unknown field {quoted(key)}. {suggestion(key, fields)}")
        if fields[key] is not None and item is not None:
            _check_fields(_object(item, f"{path}.{key}"), fields[key], f"{path}.{key}")


def _object(value: object, path: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise _expected(path, "an object", value)
    return value


def _one_of(value: object, words: Sequence[str], path: str) -> str:
    if not isinstance(value, str) or value not in words:
        raise _expected(path, " or ".join(words), value)
    return value


def _expected(path: str, wanted: str, found: object) -> InputError:
    return InputError(f"{path}: expected {wanted}, found {'nothing' if found is None else quoted(found)}.")
