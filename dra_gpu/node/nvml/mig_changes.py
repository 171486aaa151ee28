"""Switches MIG mode, and creates and destroys partitions. Each change can be repeated after a crash at any step."""

import contextlib
import ctypes
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from dra_gpu.core.gpu.inventory import Gpu, MigProfile, Placement
from dra_gpu.node.nvml.calls import CallError, call, error_for
from dra_gpu.node.nvml.mig import compute_instances, compute_profiles, find, is_switchable, read_mode

RETRY_SECONDS = 0.2


def set_mode(get_handle: Callable[[], Any], gpu: Gpu, enabled: bool, timeout: float) -> None:
    """Each step takes a new handle, as a switch can unbind the device."""
    mode = read_mode(get_handle())
    if mode is None:
        raise CallError("error", "the GPU does not support MIG")
    current, pending = mode
    if current == enabled and (pending == enabled or not is_switchable(gpu)):
        return
    if not is_switchable(gpu):
        raise CallError("error", "this GPU needs a reset for that, which is left to its administrator")

    def switch() -> None:
        if status := call("nvmlDeviceSetMigMode", get_handle(), int(enabled)):
            raise error_for("nvmlDeviceSetMigMode", status)

    try:
        _retry_in_use(switch, timeout)
        if read_mode(get_handle()) != (enabled, enabled):
            raise CallError("error", "the NVIDIA driver accepted the mode but did not activate it")
    except CallError:
        # Clear the pending mode, or it would surprise whoever resets the GPU next.
        with contextlib.suppress(CallError):
            if (left := read_mode(get_handle())) and left[0] != left[1]:
                call("nvmlDeviceSetMigMode", get_handle(), int(left[0]))
        raise


def set_pending_mode(get_handle: Callable[[], Any], enabled: bool) -> None:
    """For a GPU that needs a reset. The NVIDIA driver may do that by itself, so whether it did is no error."""
    call("nvmlDeviceSetMigMode", get_handle(), int(enabled))
    if not (mode := read_mode(get_handle())) or mode[1] != enabled:
        raise CallError("error", "the NVIDIA driver accepted the mode but did not keep it")


def create(handle: Any, profile: MigProfile, placement: Placement) -> Any:
    """Returns the GPU instance's handle."""
    if found := find(handle, profile, placement):
        instance = found[0]
        if compute_instances(instance, profile):
            return instance
    else:
        place = pynvml.c_nvmlGpuInstancePlacement_t(placement.start, placement.size)
        instance = call("nvmlDeviceCreateGpuInstanceWithPlacement", handle, profile.id, ctypes.byref(place))
    try:
        filling = [info for info in compute_profiles(instance, profile) if info.sliceCount == profile.compute_slices]
        if not filling:
            raise CallError("error", f"the NVIDIA driver has no compute instance that fills a {profile.name}")
        # Of two with as many slices, one may leave multiprocessors idle, as in a B300's 1g.67gb.
        fullest = max(filling, key=lambda info: info.multiprocessorCount)
        call("nvmlGpuInstanceCreateComputeInstance", instance, fullest.id)
    except CallError:
        with contextlib.suppress(CallError):  # what remains is completed or destroyed by the next attempt
            call("nvmlGpuInstanceDestroy", instance)
        raise
    return instance


def create_split(handle: Any, profile: MigProfile, placement: Placement, compute_slices: Sequence[int]) -> None:
    """A GPU instance with smaller compute instances, of which it makes those that are missing."""
    place = pynvml.c_nvmlGpuInstancePlacement_t(placement.start, placement.size)
    found = find(handle, profile, placement)
    function = "nvmlDeviceCreateGpuInstanceWithPlacement"
    instance = found[0] if found else call(function, handle, profile.id, ctypes.byref(place))
    missing = Counter(compute_slices) - Counter(slices for _, slices in compute_instances(instance, profile) or ())
    for slices in sorted(missing.elements(), reverse=True):
        sized = [info for info in compute_profiles(instance, profile) if info.sliceCount == slices]
        if not sized:
            raise CallError("error", f"the NVIDIA driver has no compute instance {slices}c.{profile.name}")
        # Of two with as many slices, the wider one may leave no room for the others.
        call("nvmlGpuInstanceCreateComputeInstance", instance, max(sized, key=lambda info: info.instanceCount).id)


def destroy(handle: Any, profile: MigProfile, placement: Placement, timeout: float) -> None:
    def attempt() -> None:
        if found := find(handle, profile, placement):
            for compute_instance, _ in compute_instances(found[0], profile) or ():
                call("nvmlComputeInstanceDestroy", compute_instance)
            call("nvmlGpuInstanceDestroy", found[0])

    try:
        _retry_in_use(attempt, timeout)
    except CallError as error:
        if error.code == pynvml.NVML_ERROR_IN_USE:
            raise CallError("in-use", str(error), error.code) from None
        raise


def _retry_in_use(attempt: Callable[[], None], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return attempt()
        except CallError as error:
            if error.code != pynvml.NVML_ERROR_IN_USE or time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_SECONDS)
