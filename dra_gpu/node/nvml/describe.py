"""What stays the same about a GPU while the NVIDIA driver is loaded."""

import ctypes
import time
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.node.nvml.calls import DENIED, NAMES, UNSUPPORTED, CallError, call, optional, unless
from dra_gpu.node.pci import numa_node_of, number_in, pcie_root_of

# Spelt as NVIDIA's DRA driver publishes them, since selectors compare these strings.
ARCHITECTURES = {
    2: "Kepler",
    3: "Maxwell",
    4: "Pascal",
    5: "Volta",
    6: "Turing",
    7: "Ampere",
    8: "Ada Lovelace",
    9: "Hopper",
    10: "Blackwell",
    13: "Rubin",
}
BRANDS = {
    1: "Quadro",
    2: "Tesla",
    3: "NVS",
    4: "Grid",
    5: "GeForce",
    6: "Titan",
    7: "NvidiaVApps",
    8: "NvidiaVPC",
    9: "NvidiaVCS",
    10: "NvidiaVWS",
    11: "NvidiaCloudGaming",
    12: "QuadroRTX",
    13: "NvidiaRTX",
    14: "Nvidia",
    15: "GeForceRTX",
    16: "TitanRTX",
}
ADDRESSING_MODES = {0: "None", 1: "HMM", 2: "ATS"}
# While a check waits, it blocks a reset. A registration is one message to Fabric Manager and its answer.
REGISTRATION_SECONDS, REGISTRATION_POLL_SECONDS = 2.0, 0.1
UNFINISHED_REGISTRATIONS = {
    pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "has not started",
    pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "is still in progress",
}
DISPLAY_ONLY = ("DGX Display", "NVIDIA DGX Display")


def sysfs_bus_id(nvml_bus_id: str) -> str | None:
    domain, _, rest = nvml_bus_id.lower().partition(":")
    try:
        return f"{int(domain, 16):04x}:{rest}" if rest else None
    except ValueError:
        return None


def read_minor(handle: Any) -> int | None:
    minor: int | None = unless(UNSUPPORTED, "nvmlDeviceGetMinorNumber", handle)
    return minor


def identify(handle: Any, gpu_uuid: str, index: int) -> Gpu:
    pci = unless(UNSUPPORTED, "nvmlDeviceGetPciInfo_v3", handle)
    current_index = optional("nvmlDeviceGetIndex", handle)
    return Gpu(
        uuid=gpu_uuid,
        index=index if current_index is None else current_index,
        minor=read_minor(handle),
        product_name=unless(UNSUPPORTED, "nvmlDeviceGetName", handle) or "Unknown",
        pci_bus_id=sysfs_bus_id(pci.busId) if pci else None,
        pci_id=pci.pciDeviceId if pci else None,
        pci_subsystem_id=pci.pciSubSystemId if pci else None,
    )


def describe(handle: Any, identity: Gpu) -> Gpu:
    """What NVML says, apart from MIG and the distances to other GPUs."""
    memory = unless(UNSUPPORTED | DENIED, "nvmlDeviceGetMemoryInfo", handle)
    with_reserve = optional("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    capability = optional("nvmlDeviceGetCudaComputeCapability", handle)
    nvlinks, nvswitch_links = _links(handle)
    return replace(
        identity,
        brand=BRANDS.get(optional("nvmlDeviceGetBrand", handle), "Unknown"),
        architecture=ARCHITECTURES.get(optional("nvmlDeviceGetArchitecture", handle), "Unknown"),
        compute_capability=(capability[0], capability[1]) if capability else None,
        memory_bytes=memory.total if memory and memory.total else None,
        reserved_bytes=with_reserve.reserved if with_reserve else None,
        addressing_mode=ADDRESSING_MODES.get(optional("nvmlDeviceGetAddressingMode", handle)),
        # pynvml's default buffer is shared between threads.
        module_id=optional("nvmlDeviceGetModuleId", handle, ctypes.c_uint()) or None,
        nvlinks=nvlinks,
        nvswitch_links=nvswitch_links,
        clique=_clique(handle),
        vgpu_guest=optional("nvmlDeviceGetVirtualizationMode", handle) == pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU,
    )


def pci_distance(one: Any, other: Any) -> int | None:
    try:
        return int(call("nvmlDeviceGetTopologyCommonAncestor", one, other))
    except CallError:  # whichever of the two is at fault, its own poll will say so
        return None


def _links(handle: Any) -> tuple[dict[str, int], int]:
    direct: Counter[str] = Counter()
    switched = 0
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if optional("nvmlDeviceGetNvLinkState", handle, link) != pynvml.NVML_FEATURE_ENABLED:
            continue
        far_end = optional("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link)
        if far_end == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            switched += 1
        elif far_end != pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU:
            pci = optional("nvmlDeviceGetNvLinkRemotePciInfo", handle, link)
            if pci and (peer := sysfs_bus_id(pci.busId)):
                direct[peer] += 1
    return dict(direct), switched


def _fabric(handle: Any) -> Any:
    for function, fabric in (
        ("nvmlDeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t()),
        ("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t()),  # the first is deprecated
    ):
        if optional(function, handle, ctypes.byref(fabric)) is not None:
            return fabric
    return None


def unregistered(handle: Any, last_known: str | None) -> str | None:
    """How the registration with the fabric stands, or None if it has succeeded or there is no fabric."""
    if (fabric := _fabric(handle)) is None:
        return last_known
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status != pynvml.NVML_SUCCESS:
        return f"has failed with {NAMES.get(fabric.status, f'error {fabric.status}')}"
    return UNFINISHED_REGISTRATIONS.get(fabric.state)


def await_registration(handle: Any) -> None:
    """Without persistence mode, opening a GPU may have started it, and the kernel then registers it anew."""
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while (fabric := _fabric(handle)) and fabric.state in UNFINISHED_REGISTRATIONS and time.monotonic() < deadline:
        if optional("nvmlDeviceGetPersistenceMode", handle):
            return
        time.sleep(REGISTRATION_POLL_SECONDS)


def _clique(handle: Any) -> str | None:
    if (fabric := _fabric(handle)) is None:
        return None
    cluster = bytes(fabric.clusterUuid)
    joined = fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status == pynvml.NVML_SUCCESS
    return f"{uuid.UUID(bytes=cluster)}.{fabric.cliqueId}" if joined and any(cluster) else None


def with_sysfs(gpu: Gpu, sys_root: Path) -> Gpu:
    """Raises HostError."""
    if not gpu.pci_bus_id:
        return gpu
    folder = sys_root / "bus/pci/devices" / gpu.pci_bus_id
    return replace(
        gpu,
        pci_class=number_in(folder / "class"),
        pcie_root=pcie_root_of(folder),
        numa_node=numa_node_of(folder),
    )
