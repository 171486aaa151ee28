"""The simulator, seen through pynvml's own functions."""

import contextlib
import ctypes
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pynvml as nvml
import pytest

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.sim import control
from dra_gpu.sim.create import create
from dra_gpu.sim.library import load
from dra_gpu.sim.machine import simulated_machine
from dra_gpu.sim.models import MODELS
from dra_gpu.sim.state import Code
from dra_gpu.sim.store import Store
from tests.waiting import wait_for

NO_ATTACH = nvml.NVML_INIT_FLAG_NO_ATTACH
NONE = 0xFFFFFFFF
gpu = nvml.nvmlDeviceGetHandleByIndex


@pytest.fixture
def start(tmp_path, monkeypatch):
    libraries = []

    def start(gpus, flags=NO_ATTACH, **options):
        create(tmp_path, gpus, **options)
        libraries.append(load(tmp_path))
        monkeypatch.setattr(nvml, "nvmlLib", libraries[-1])
        monkeypatch.setattr(nvml, "_nvmlGetFunctionPointer_cache", {})
        nvml.nvmlInitWithFlags(flags)
        return tmp_path

    yield start
    for library in libraries:
        library.close()


@contextlib.contextmanager
def refused(code):
    with pytest.raises(nvml.NVMLError) as raised:
        yield
    assert raised.value.value == code


@contextlib.contextmanager
def other_client(folder, code="pass"):
    """A process that attaches to every GPU, runs the code and waits. It ends by SIGKILL."""
    script = (
        "import pathlib, sys, pynvml as nvml; from dra_gpu.sim.library import load\n"
        f"nvml.nvmlLib = load(pathlib.Path(sys.argv[1])); nvml.nvmlInit(); print(flush=True)\n{code}\ninput()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout.readline() == b"\n"
            yield
        finally:
            child.kill()


def profiles(handle):
    found = {}
    for index in range(nvml.NVML_GPU_INSTANCE_PROFILE_COUNT):
        with contextlib.suppress(nvml.NVMLError_NotSupported):
            found[index] = nvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, index)
    return found


def placements(handle, profile_id):
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(handle, profile_id, None, ctypes.byref(count))
    array = (nvml.c_nvmlGpuInstancePlacement_t * count.value)()
    nvml.nvmlDeviceGetGpuInstancePossiblePlacements(handle, profile_id, array, ctypes.byref(count))
    return [(placement.start, placement.size) for placement in array]


def place(handle, profile_id, start, size):
    placement = nvml.c_nvmlGpuInstancePlacement_t(start, size)
    return nvml.nvmlDeviceCreateGpuInstanceWithPlacement(handle, profile_id, ctypes.byref(placement))


def in_mig_mode(index=0):
    assert nvml.nvmlDeviceSetMigMode(gpu(index), 1) == Code.SUCCESS
    return gpu(index)


def watch(*handles):
    events = nvml.nvmlEventSetCreate()
    for handle in handles:
        nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
    return events


def recovery_action(handle):
    (field,) = nvml.nvmlDeviceGetFieldValues(handle, [230])
    assert field.nvmlReturn == Code.SUCCESS
    return field.value.uiVal


def test_an_h100_describes_itself(start):
    start("h100:2", reverse_minors=True)
    handle = gpu(0)
    assert (nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion()) == ("580.105.08", 13000)
    assert nvml.nvmlDeviceGetName(handle) == "NVIDIA H100 80GB HBM3"
    assert (nvml.nvmlDeviceGetIndex(handle), nvml.nvmlDeviceGetMinorNumber(handle)) == (0, 1)
    assert (nvml.nvmlDeviceGetBrand(handle), nvml.nvmlDeviceGetArchitecture(handle)) == (14, 9)
    assert nvml.nvmlDeviceGetCudaComputeCapability(handle) == (9, 0)
    assert nvml.nvmlDeviceGetMemoryInfo(handle).total == 85520809984
    assert nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).reserved == 480 * 2**20
    assert (nvml.nvmlDeviceGetAddressingMode(handle), nvml.nvmlDeviceGetModuleId(handle)) == (1, 1)
    pci = nvml.nvmlDeviceGetPciInfo(handle)
    assert (pci.busId, pci.pciDeviceId, pci.pciSubSystemId) == ("00000000:1A:00.0", 0x233010DE, 0x16C110DE)
    uuid = nvml.nvmlDeviceGetUUID(handle)
    others = [
        nvml.nvmlDeviceGetHandleByUUID(uuid),
        *map(nvml.nvmlDeviceGetHandleByPciBusId, (pci.busId, "0000:1a:00.0")),
    ]
    assert list(map(nvml.nvmlDeviceGetUUID, others)) == [uuid] * 3
    with refused(Code.NOT_FOUND):
        nvml.nvmlDeviceGetHandleByUUID("GPU-unknown")
    with refused(Code.INVALID_ARGUMENT):
        gpu(2)


def test_odd_boards_leave_queries_unanswered(start):
    folder = start("t4,rtx4090,gb10")
    assert nvml.nvmlDeviceGetPciInfo(gpu(2)).busId == "0000000F:01:00.0"
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceGetMemoryInfo(gpu(2))
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceGetMigMode(gpu(0))
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceGetRemappedRows(gpu(0))
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceRegisterEvents(gpu(1), nvml.nvmlEventTypeDoubleBitEccError, nvml.nvmlEventSetCreate())
    control.set_identity(folder, 1, brand=99, architecture=77)
    assert (nvml.nvmlDeviceGetBrand(gpu(1)), nvml.nvmlDeviceGetArchitecture(gpu(1))) == (99, 77)


def test_eighty_gpus_have_their_own_addresses(start):
    start("h100:80")
    handles = [gpu(index) for index in range(nvml.nvmlDeviceGetCount())]
    assert len({nvml.nvmlDeviceGetPciInfo(handle).busId for handle in handles}) == 80
    assert len(set(map(nvml.nvmlDeviceGetUUID, handles))) == 80


def test_topology_through_a_switch(start):
    start("h100:8", clique="01234567-89ab-cdef-0123-456789abcdef.7")
    assert [nvml.nvmlDeviceGetTopologyCommonAncestor(gpu(0), gpu(n)) for n in range(8)] == [0, 10, 40, 40] + [50] * 4
    assert [nvml.nvmlDeviceGetNvLinkRemoteDeviceType(gpu(5), link) for link in range(18)] == [2] * 18
    assert nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu(5), 0).busId == "00000000:05:00.0"
    with refused(Code.INVALID_ARGUMENT):
        nvml.nvmlDeviceGetNvLinkState(gpu(5), 18)
    fabric = nvml.c_nvmlGpuFabricInfoV_t()
    nvml.nvmlDeviceGetGpuFabricInfoV(gpu(0), ctypes.byref(fabric))
    assert (fabric.state, fabric.cliqueId, bytes(fabric.clusterUuid).hex()) == (3, 7, "0123456789abcdef" * 2)


def test_direct_links_lead_to_the_peers(start):
    start("a100-40gb:4,a30:3", nvlink="direct")
    buses = [nvml.nvmlDeviceGetPciInfo(gpu(index)).busId for index in range(7)]

    def peers(index, links):
        return [buses.index(nvml.nvmlDeviceGetNvLinkRemotePciInfo(gpu(index), link).busId) for link in range(links)]

    assert peers(1, 12) == [0] * 4 + [2] * 4 + [3] * 4
    assert peers(4, 4) == [5] * 4
    assert not nvml.nvmlDeviceGetNvLinkState(gpu(6), 0)


def test_sessions_are_counted_and_handles_end_with_them(start):
    folder = start("l4:2")
    assert not control.attached(folder, 0)
    handle = gpu(0)
    assert (control.attached(folder, 0), control.attached(folder, 1)) == (True, False)
    nvml.nvmlInit()
    nvml.nvmlShutdown()
    assert control.attached(folder, 1)
    assert nvml.nvmlDeviceGetName(handle) == "NVIDIA L4"
    nvml.nvmlShutdown()
    assert not control.attached(folder, 0)
    with refused(Code.UNINITIALIZED):
        nvml.nvmlDeviceGetName(handle)
    nvml.nvmlInit()
    gpu(0)
    with refused(Code.INVALID_ARGUMENT):
        nvml.nvmlDeviceGetName(handle)


@pytest.mark.parametrize("model", [name for name, model in MODELS.items() if model.profiles])
def test_each_profile_has_nvidias_name_and_fits_as_often_as_it_says(start, model):
    control.mig(start(model), 0)
    handle = gpu(0)
    total = nvml.nvmlDeviceGetMemoryInfo(handle).total
    for info in profiles(handle).values():
        gb = math.floor(math.ceil(info.memorySizeMB * 2**20 / total * 8) / 8 * math.ceil(total / 2**30) + 0.5)
        assert info.name.startswith(f"MIG {info.sliceCount}g.{gb}gb")
        assert nvml.nvmlDeviceGetGpuInstanceRemainingCapacity(handle, info.id) == info.instanceCount
        made = [nvml.nvmlDeviceCreateGpuInstance(handle, info.id) for _ in range(info.instanceCount)]
        with refused(Code.INSUFFICIENT_RESOURCES):
            nvml.nvmlDeviceCreateGpuInstance(handle, info.id)
        for instance in made:
            placement = nvml.nvmlGpuInstanceGetInfo(instance).placement
            assert (placement.start, placement.size) in placements(handle, info.id)
            nvml.nvmlGpuInstanceDestroy(instance)


def test_placements_collide_and_ids_come_back(start):
    start("h100")
    assert {index: info.id for index, info in profiles(gpu(0)).items()} == {
        0: 19,
        1: 14,
        2: 9,
        3: 5,
        4: 0,
        7: 20,
        9: 15,
    }
    with refused(Code.NOT_SUPPORTED):
        place(gpu(0), 19, 0, 1)
    handle = in_mig_mode()
    first = place(handle, 20, 5, 1)
    assert nvml.nvmlGpuInstanceGetInfo(first).id == 12
    for colliding in ((9, 4, 4), (20, 5, 1), (20, 0, 1)):
        with refused(Code.INSUFFICIENT_RESOURCES):
            place(handle, *colliding)
    for impossible in ((19, 7, 1), (9, 0, 3), (1, 0, 2)):
        with refused(Code.INVALID_ARGUMENT):
            place(handle, *impossible)
    nvml.nvmlGpuInstanceDestroy(first)
    assert nvml.nvmlGpuInstanceGetInfo(place(handle, 19, 5, 1)).id == 12
    with refused(Code.INVALID_ARGUMENT):
        nvml.nvmlGpuInstanceDestroy(first)


def test_compute_instances_have_handles_and_hold_their_instance(start):
    folder = start("h200")
    handle = in_mig_mode()
    instance = place(handle, 9, 4, 4)
    with refused(Code.NOT_FOUND):
        nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 0)
    computes = [
        nvml.nvmlGpuInstanceCreateComputeInstance(
            instance, nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, index, 0).id
        )
        for index in (1, 0)
    ]
    with refused(Code.INSUFFICIENT_RESOURCES):
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, 0)
    device = nvml.nvmlDeviceGetHandleByUUID(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, 1)))
    assert nvml.nvmlDeviceGetName(device) == "NVIDIA H200 MIG 1c.3g.71gb"
    assert (nvml.nvmlDeviceGetGpuInstanceId(device), nvml.nvmlDeviceGetComputeInstanceId(device)) == (2, 1)
    attributes = nvml.nvmlDeviceGetAttributes(device)
    assert (attributes.memorySizeMB, attributes.computeInstanceSliceCount, attributes.sharedJpegCount) == (71168, 1, 3)
    assert nvml.nvmlDeviceGetUUID(nvml.nvmlComputeInstanceGetInfo(computes[1]).device) == control.uuid_of(folder, 0)
    control.add_process(folder, 0, 4242, memory_mib=100, start=4, compute_instance=1)
    (process,) = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    assert (process.pid, process.gpuInstanceId, process.computeInstanceId) == (4242, 2, 1)
    assert nvml.nvmlDeviceGetMemoryInfo(device).used == process.usedGpuMemory == 100 * 2**20
    assert nvml.nvmlDeviceGetGraphicsRunningProcesses(handle) == []
    nvml.nvmlComputeInstanceDestroy(computes[0])
    with refused(Code.IN_USE):
        nvml.nvmlComputeInstanceDestroy(computes[1])
    control.remove_processes(folder, 0)
    with refused(Code.IN_USE):
        nvml.nvmlGpuInstanceDestroy(instance)
    with refused(Code.IN_USE):
        nvml.nvmlDeviceSetMigMode(handle, 0)
    nvml.nvmlComputeInstanceDestroy(computes[1])
    nvml.nvmlGpuInstanceDestroy(instance)
    with refused(Code.NOT_FOUND):
        nvml.nvmlDeviceGetGpuInstanceById(handle, 2)


def test_hopper_changes_mode_only_when_idle(start):
    folder = start("h100")
    handle = gpu(0)
    events = watch(handle)
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == Code.IN_USE
    nvml.nvmlEventSetFree(events)
    with other_client(folder):
        assert nvml.nvmlDeviceSetMigMode(handle, 1) == Code.IN_USE
    assert control.attached(folder, 0)
    control.add_process(folder, 0, 7)
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == Code.IN_USE
    assert nvml.nvmlDeviceGetMigMode(handle) == [0, 1]
    control.remove_processes(folder, 0)
    assert nvml.nvmlDeviceSetMigMode(handle, 1) == Code.SUCCESS
    with refused(Code.INVALID_ARGUMENT):
        nvml.nvmlDeviceGetMigMode(handle)
    assert nvml.nvmlDeviceGetMigMode(gpu(0)) == [1, 1]


def test_ampere_needs_a_reset_which_needs_its_clients_gone(start):
    folder = start("a100-40gb")
    assert nvml.nvmlDeviceSetMigMode(gpu(0), 1) == Code.RESET_REQUIRED
    assert nvml.nvmlDeviceGetMigMode(gpu(0)) == [0, 1]
    with pytest.raises(TemporaryError, match="in use by an NVML client"):
        control.reset(folder, 0, patience=0)
    nvml.nvmlShutdown()
    control.reset(folder, 0, patience=0)
    nvml.nvmlInit()
    assert nvml.nvmlDeviceGetMigMode(gpu(0)) == [1, 1]


def test_an_administrator_waits_for_the_client_to_let_go(start):
    folder = start("a30")
    handle = gpu(0)
    with pytest.raises(TemporaryError, match="MIG mode"):
        control.mig(folder, 0, ["2g.12gb"], patience=0)
    assert nvml.nvmlDeviceGetMigMode(handle) == [0, 0]
    with ThreadPoolExecutor() as pool:
        done = pool.submit(control.mig, folder, 0, ["2g.12gb"], patience=90)
        wait_for(lambda: nvml.nvmlDeviceGetMigMode(handle) == [0, 1])
        nvml.nvmlShutdown()
        done.result()
    assert control.show(folder)["gpus"][0]["migInstances"] == [{"profile": "2g.12gb", "start": 0}]


def test_a_new_layout_spares_the_instances_that_it_keeps(start):
    folder = start("h100")
    control.mig(folder, 0, ["3g.40gb"])
    device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu(0), 0)
    control.add_process(folder, 0, 7, start=0)
    control.mig(folder, 0, ["3g.40gb", "1g.10gb"])
    assert [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(device)] == [7]
    with pytest.raises(TemporaryError, match="process 7"):
        control.mig(folder, 0, ["7g.80gb"])


def test_a_vgpu_guest_can_neither_partition_nor_reset(start):
    folder = start("h100")
    control.set_virtualization(folder, 0, "vgpu")
    assert nvml.nvmlDeviceGetVirtualizationMode(gpu(0)) == 2
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceSetMigMode(gpu(0), 1)
    with pytest.raises(InputError, match="virtual machine"):
        control.reset(folder, 0)


def test_each_event_set_gets_the_later_events_of_its_gpus(start):
    folder = start("h100:2")
    control.mig(folder, 1, ["1g.10gb@2"])
    control.xid(folder, 0, 13)
    both, first = watch(gpu(0), gpu(1)), watch(gpu(0))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(nvml.nvmlEventSetWait, both, 90_000)
        control.xid(folder, 1, 31, start=2)
        event = waiting.result()
    assert (nvml.nvmlDeviceGetIndex(event.device), event.eventData, event.gpuInstanceId) == (1, 31, 9)
    control.xid(folder, 0, 43)
    for events in (both, first):
        event = nvml.nvmlEventSetWait(events, 0)
        assert (event.eventType, event.eventData, event.gpuInstanceId, event.computeInstanceId) == (8, 43, NONE, NONE)
        with refused(Code.TIMEOUT):
            nvml.nvmlEventSetWait(events, 1)


def test_xids_have_side_effects_until_a_reset(start):
    folder = start("h100:4")
    events = watch(gpu(3))
    for minor, xid in enumerate((13, 48, 119, 79)):
        control.xid(folder, minor, xid)
    assert [recovery_action(gpu(index)) for index in range(3)] == [0, 4, 1]
    assert [nvml.nvmlDeviceGetTotalEccErrors(gpu(index), 1, 0) for index in range(3)] == [0, 1, 0]
    assert nvml.nvmlEventSetWait(events, 0).eventData == 79
    with refused(Code.GPU_IS_LOST):
        nvml.nvmlEventSetWait(events, 0)
    with refused(Code.GPU_IS_LOST):
        gpu(3)
    nvml.nvmlShutdown()
    for minor in range(4):
        control.reset(folder, minor, patience=0)
    nvml.nvmlInit()
    assert [recovery_action(gpu(index)) for index in range(4)] == [0] * 4
    assert [nvml.nvmlDeviceGetTotalEccErrors(gpu(1), 1, lifetime) for lifetime in (0, 1)] == [0, 1]


def test_a_reboot_ends_sessions_and_only_ampere_keeps_its_mode(start):
    folder = start("h100,a100-80gb,l4")
    boot = simulated_machine(folder).boot_id()
    for minor in (0, 1):
        control.mig(folder, minor, ["1g.10gb"])
    nvml.nvmlDeviceSetComputeMode(gpu(2), 3)
    assert nvml.nvmlDeviceGetComputeMode(gpu(2)) == 3
    control.fail(folder, "UNKNOWN")
    control.reboot(folder)
    assert simulated_machine(folder).boot_id() != boot
    assert not control.attached(folder, 2)
    with refused(Code.DRIVER_NOT_LOADED):
        nvml.nvmlDeviceGetCount()
    nvml.nvmlInit()
    assert [nvml.nvmlDeviceGetMigMode(gpu(index)) for index in (0, 1)] == [[0, 0], [1, 1]]
    assert nvml.nvmlDeviceGetGpuInstanceRemainingCapacity(gpu(1), 19) == 7
    assert nvml.nvmlDeviceGetComputeMode(gpu(2)) == 0


def test_an_old_library_cannot_use_a_new_driver(start):
    folder = start("l4")
    control.unload_driver(folder)
    with refused(Code.DRIVER_NOT_LOADED):
        nvml.nvmlInit()
    control.upgrade_driver(folder, "590.48.01")
    with refused(Code.LIB_RM_VERSION_MISMATCH):
        nvml.nvmlInit()
    start("l4", if_missing=True)
    assert nvml.nvmlSystemGetDriverVersion() == "590.48.01"


def test_a_removed_gpu_gives_up_its_index(start):
    folder = start("t4,l4")
    removed = gpu(0)
    control.remove(folder, 0)
    assert (nvml.nvmlDeviceGetCount(), nvml.nvmlDeviceGetMinorNumber(gpu(0))) == (1, 1)
    assert not (folder / "dev/nvidia0").exists()
    with refused(Code.GPU_IS_LOST):
        nvml.nvmlDeviceGetName(removed)
    control.restore(folder, 0)
    assert nvml.nvmlDeviceGetName(gpu(0)) == "Tesla T4"


def test_a_failure_keeps_to_its_call_gpu_and_count(start):
    folder = start("l4:2")
    control.fail(folder, "IN_USE", call="nvmlDeviceGetPciInfo", gpu=1, times=2)
    control.missing(folder, "nvmlDeviceGetAddressingMode")
    assert nvml.nvmlDeviceGetPciInfo(gpu(0)).bus == 0x1A
    for _ in range(2):
        with refused(Code.IN_USE):
            nvml.nvmlDeviceGetPciInfo(gpu(1))
    assert nvml.nvmlDeviceGetPciInfo(gpu(1)).bus == 0x1B
    with refused(Code.FUNCTION_NOT_FOUND):
        nvml.nvmlDeviceGetAddressingMode(gpu(0))


def test_a_hung_call_holds_up_no_other_and_goes_on_when_released(start):
    folder = start("h100:2")
    stuck, free = in_mig_mode(0), in_mig_mode(1)
    control.hang(folder, gpu=0, times=1)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(place, stuck, 19, 0, 1)
            wait_for(lambda: Store(folder).node().faults[0].times == 0)
            place(free, 19, 0, 1)
            place(stuck, 19, 1, 1)
            assert not waiting.done()
        finally:
            control.clear_faults(folder)
        assert nvml.nvmlGpuInstanceGetInfo(waiting.result()).id == 7


def test_a_slow_call_sleeps_for_its_seconds(start, monkeypatch):
    folder, naps = start("l4:2"), []
    handles = [gpu(0), gpu(1)]
    control.slow(folder, 1.5, gpu=1)
    monkeypatch.setattr("dra_gpu.sim.faults.time.sleep", naps.append)
    assert list(map(nvml.nvmlDeviceGetMinorNumber, handles)) == [0, 1]
    assert naps == [1.5]


def test_of_racing_threads_exactly_one_gets_each_placement(start):
    start("h100")
    handle = in_mig_mode()
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(place, handle, 19, start, 1) for start in range(7) for _ in range(4)]
    assert sorted(nvml.nvmlGpuInstanceGetInfo(one.result()).id for one in tries if not one.exception()) == [
        *range(7, 14)
    ]


def test_a_client_killed_while_it_writes_leaves_a_usable_gpu(start):
    folder = start("h100")
    control.mig(folder, 0)
    churn = (
        "handle = nvml.nvmlDeviceGetHandleByIndex(0)\n"
        "while True: nvml.nvmlGpuInstanceDestroy(nvml.nvmlDeviceCreateGpuInstance(handle, 19))"
    )
    store, uuid = Store(folder), control.uuid_of(folder, 0)
    with other_client(folder, churn):
        wait_for(lambda: store.gpu(uuid).serial > 20, every=0)
    control.reset(folder, 0, patience=0)
    assert nvml.nvmlGpuInstanceGetInfo(place(gpu(0), 0, 0, 8)).id == 0


def test_readings_are_what_was_set(start):
    folder = start("h100")
    handle = gpu(0)
    control.set_readings(folder, 0, utilization=90, memory_utilization=40, temperature=71, watts=650)
    rates = nvml.nvmlDeviceGetUtilizationRates(handle)
    assert (rates.gpu, rates.memory, nvml.nvmlDeviceGetPowerUsage(handle)) == (90, 40, 650_000)
    assert nvml.nvmlDeviceGetTemperature(handle, 0) == nvml.nvmlDeviceGetTemperatureV(handle, 0) == 71
    assert nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM) == 1980
    energy = nvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    wait_for(lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(handle) > energy, every=0.001)
    control.xid(folder, 0, 63)
    assert nvml.nvmlDeviceGetRemappedRows(handle) == (0, 1, 1, 0)
    assert [field.nvmlReturn for field in nvml.nvmlDeviceGetFieldValues(handle, [82, 9999])] == [0, Code.NOT_SUPPORTED]
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceGetUtilizationRates(in_mig_mode())


def test_in_a_virtual_machine_ampere_changes_mode_at_the_next_boot(start):
    folder = start("a100-40gb")
    control.set_virtualization(folder, 0, "passthrough")
    with pytest.raises(InputError, match="Reboot instead"):
        control.mig(folder, 0)
    control.reboot(folder)
    nvml.nvmlInit()
    assert nvml.nvmlDeviceGetMigMode(gpu(0)) == [1, 1]


def test_turing_retires_pages_where_later_boards_remap_rows(start):
    control.xid(start("t4,l4"), 0, 63)
    assert nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu(0)) == 1
    with refused(Code.NOT_SUPPORTED):
        nvml.nvmlDeviceGetRetiredPagesPendingStatus(gpu(1))


def test_only_a_real_process_has_a_name(start):
    start("l4")
    assert nvml.nvmlSystemGetProcessName(os.getpid()) == sys.orig_argv[0]
    with refused(Code.NOT_FOUND):
        nvml.nvmlSystemGetProcessName(2**22 + 1)
