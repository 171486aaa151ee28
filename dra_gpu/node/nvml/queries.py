"""The NVML functions that a capture calls, with their C signatures. None of them changes anything.

tests/unit/test_capture.py fails when dra-gpu or the simulator has a query that is missing here.
"""

import ctypes
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pynvml

UINT, INT, LONG = ctypes.c_uint, ctypes.c_int, ctypes.c_ulonglong
TEXT = ctypes.c_char * 96  # passed with its length
HANDLE = ctypes.c_void_p
FIELD_VALUES = "nvmlDeviceGetFieldValues"
COMMON_ANCESTOR = "nvmlDeviceGetTopologyCommonAncestor"  # its recorded input is the other GPU's index
FIELDS = (
    pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
    pynvml.NVML_FI_DEV_MEMORY_TEMP,
    pynvml.NVML_FI_DEV_REMAPPED_COR,
    pynvml.NVML_FI_DEV_REMAPPED_UNC,
    pynvml.NVML_FI_DEV_REMAPPED_PENDING,
    pynvml.NVML_FI_DEV_REMAPPED_FAILURE,
)


@dataclass(frozen=True)
class Query:
    """The arguments are a handle if it has one, numbers, and then a pointer to each output."""

    function: str
    outputs: Mapping[str, Any] = field(default_factory=dict)  # the C type of each, by name
    inputs: tuple[tuple[int, ...], ...] = ((),)  # one call is made with each
    version: int | None = None  # of its structure
    items: Any = None  # the C type of the items, where it fills a list
    count_first: bool = False  # the list's length comes before the list
    after: tuple[Any, ...] = ()  # the arguments that follow the list and its length


def _each(values: Iterable[int]) -> tuple[tuple[int, ...], ...]:
    return tuple((value,) for value in values)


def _one(function: str, kind: Any = UINT, **more: Any) -> Query:
    return Query(function, {"text" if kind is TEXT else "value": kind}, **more)


def _numbers(function: str, *names: str, **more: Any) -> Query:
    return Query(function, dict.fromkeys(names, UINT), **more)


_LINKS = _each(range(pynvml.NVML_NVLINK_MAX_LINKS))

OF_SYSTEM = (
    _one("nvmlSystemGetDriverVersion", TEXT),
    _one("nvmlSystemGetNVMLVersion", TEXT),
    _one("nvmlSystemGetCudaDriverVersion", INT),
    _one("nvmlSystemGetCudaDriverVersion_v2", INT),
    _one("nvmlSystemGetConfComputeState", pynvml.c_nvmlConfComputeSystemState_t),
    _one(
        "nvmlSystemGetConfComputeSettings",
        pynvml.c_nvmlSystemConfComputeSettings_v1_t,
        version=pynvml.nvmlSystemConfComputeSettings_v1,
    ),
    _one("nvmlSystemGetConfComputeGpusReadyState"),
)
# These two sets are asked of a GPU and of each MIG device. The first goes first, in case the GPU fails half-way.
IDENTITY = (_one("nvmlDeviceGetUUID", TEXT), _one("nvmlDeviceGetName", TEXT), _one("nvmlDeviceGetIndex"))
OF_DEVICE = (
    _one("nvmlDeviceGetGpuInstanceId"),
    _one("nvmlDeviceGetComputeInstanceId"),
    _one("nvmlDeviceGetAttributes_v2", pynvml.c_nvmlDeviceAttributes),
    _one("nvmlDeviceGetMemoryInfo", pynvml.c_nvmlMemory_t),
    _one("nvmlDeviceGetMemoryInfo_v2", pynvml.c_nvmlMemory_v2_t, version=pynvml.nvmlMemory_v2),
    _one("nvmlDeviceGetBAR1MemoryInfo", pynvml.c_nvmlBAR1Memory_t),
    _one("nvmlDeviceGetComputeMode"),
    _one("nvmlDeviceGetUtilizationRates", pynvml.c_nvmlUtilization_t),
    _numbers("nvmlDeviceGetEncoderUtilization", "utilization", "samplingPeriodUs"),
    _numbers("nvmlDeviceGetDecoderUtilization", "utilization", "samplingPeriodUs"),
    *(
        Query(f"nvmlDeviceGet{kind}RunningProcesses_v3", items=pynvml.c_nvmlProcessInfo_v3_t, count_first=True)
        for kind in ("Compute", "Graphics", "MPSCompute")
    ),
)
OF_GPU = (
    _one("nvmlDeviceGetPciInfo_v3", pynvml.nvmlPciInfo_t),
    _one("nvmlDeviceGetMinorNumber"),
    _one("nvmlDeviceGetSerial", TEXT),
    _one("nvmlDeviceGetVbiosVersion", TEXT),
    _one("nvmlDeviceGetBrand"),
    _one("nvmlDeviceGetArchitecture"),
    _numbers("nvmlDeviceGetCudaComputeCapability", "major", "minor"),
    _one("nvmlDeviceGetVirtualizationMode"),
    _one("nvmlDeviceGetModuleId"),
    _one(
        "nvmlDeviceGetAddressingMode", pynvml.c_nvmlDeviceAddressingMode_t, version=pynvml.nvmlDeviceAddressingMode_v1
    ),
    _one("nvmlDeviceGetPersistenceMode"),
    _one("nvmlDeviceGetMaxPcieLinkGeneration"),
    _one("nvmlDeviceGetMaxPcieLinkWidth"),
    _one("nvmlDeviceGetPowerManagementDefaultLimit"),
    _one("nvmlDeviceGetPowerManagementLimit"),
    _one("nvmlDeviceGetSupportedEventTypes", LONG),
    _numbers("nvmlDeviceGetMigMode", "current", "pending"),
    _one("nvmlDeviceGetMaxMigDeviceCount"),
    _one("nvmlDeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t),
    _one("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t, version=pynvml.nvmlGpuFabricInfo_v2),
    _one("nvmlDeviceGetNvLinkState", inputs=_LINKS),
    _one("nvmlDeviceGetTemperature", inputs=_each([pynvml.NVML_TEMPERATURE_GPU])),
    _one("nvmlDeviceGetTemperatureV", pynvml.c_nvmlTemperature_v1_t, version=pynvml.nvmlTemperature_v1),
    _one("nvmlDeviceGetPowerUsage"),
    Query("nvmlDeviceGetProcessUtilization", items=pynvml.c_nvmlProcessUtilizationSample_t, after=(LONG(0),)),
    _one("nvmlDeviceGetTotalEnergyConsumption", LONG),
    _one("nvmlDeviceGetClockInfo", inputs=_each(range(pynvml.NVML_CLOCK_COUNT))),
    _numbers("nvmlDeviceGetEccMode", "current", "pending"),
    _one("nvmlDeviceGetTotalEccErrors", LONG, inputs=((0, 0), (0, 1), (1, 0), (1, 1))),
    _numbers("nvmlDeviceGetRemappedRows", "corrRows", "uncRows", "isPending", "failureOccurred"),
    _one("nvmlDeviceGetRetiredPagesPendingStatus"),
    _one(FIELD_VALUES, pynvml.c_nvmlFieldValue_t, inputs=_each(FIELDS)),
)
OF_ACTIVE_LINK = (
    _one("nvmlDeviceGetNvLinkRemoteDeviceType", inputs=_LINKS),
    _one("nvmlDeviceGetNvLinkRemotePciInfo_v2", pynvml.nvmlPciInfo_t, inputs=_LINKS),
)
# The inputs of these come from earlier answers.
_ONE, _TWO = ((0,),), ((0, 0),)
_OTHERS = (
    Query("nvmlInitWithFlags", inputs=_ONE),
    Query("nvmlShutdown"),
    _one("nvmlDeviceGetCount_v2"),
    _one("nvmlDeviceGetHandleByIndex_v2", HANDLE, inputs=_ONE),
    _one("nvmlDeviceGetHandleByPciBusId_v2", HANDLE),
    _one("nvmlDeviceGetHandleByUUID", HANDLE),
    _one(COMMON_ANCESTOR, inputs=_ONE),
    _one("nvmlDeviceGetGpuInstanceProfileInfo", pynvml.c_nvmlGpuInstanceProfileInfo_t, inputs=_ONE),
    _one(
        "nvmlDeviceGetGpuInstanceProfileInfoV",
        pynvml.c_nvmlGpuInstanceProfileInfo_v2_t,
        inputs=_ONE,
        version=pynvml.nvmlGpuInstanceProfileInfo_v2,
    ),
    Query("nvmlDeviceGetGpuInstancePossiblePlacements_v2", inputs=_ONE, items=pynvml.c_nvmlGpuInstancePlacement_t),
    _one("nvmlDeviceGetGpuInstanceRemainingCapacity", inputs=_ONE),
    Query("nvmlDeviceGetGpuInstances", inputs=_ONE, items=HANDLE),
    _one("nvmlDeviceGetGpuInstanceById", HANDLE, inputs=_ONE),
    _one("nvmlGpuInstanceGetInfo", pynvml.c_nvmlGpuInstanceInfo_t),
    _one("nvmlGpuInstanceGetComputeInstanceProfileInfo", pynvml.c_nvmlComputeInstanceProfileInfo_t, inputs=_TWO),
    _one(
        "nvmlGpuInstanceGetComputeInstanceProfileInfoV",
        pynvml.c_nvmlComputeInstanceProfileInfo_v2_t,
        inputs=_TWO,
        version=pynvml.nvmlComputeInstanceProfileInfo_v2,
    ),
    Query("nvmlGpuInstanceGetComputeInstances", inputs=_ONE, items=HANDLE),
    _one("nvmlComputeInstanceGetInfo_v2", pynvml.c_nvmlComputeInstanceInfo_t),
    _one("nvmlDeviceGetMigDeviceHandleByIndex", HANDLE, inputs=_ONE),
)
QUERIES = {query.function: query for query in (*OF_SYSTEM, *IDENTITY, *OF_DEVICE, *OF_GPU, *OF_ACTIVE_LINK, *_OTHERS)}
