"""One extended resource, served through the device plugin API."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import structlog

from dra_gpu.core.cdi.edits import ContainerEdits
from dra_gpu.core.deviceplugin.resources import LegacyResource
from dra_gpu.core.errors import DraGpuError
from dra_gpu.kubelet.api import device_plugin_pb2 as api
from dra_gpu.kubelet.feed import Feed, Stream
from dra_gpu.kubelet.rpc import Server, call
from dra_gpu.node.files import signature

log = structlog.get_logger()

SOCKET_PREFIX = "dra-gpu-"
KUBELET_SOCKET = "kubelet.sock"
# Kubelet calls ListAndWatch right after Register, unless an older plugin's exit has just made it drop this one.
STREAM_SECONDS = 5.0
OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)


class Allocator(Protocol):
    """Kubelet admits no pod during these calls, so they must not use NVML or the API server."""

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]: ...

    def allocate(self, resource: str, ids: Sequence[str]) -> str | ContainerEdits:
        """A CDI device's name or, for a runtime without CDI, the edits themselves."""


class DevicePlugin:
    """Serves until its ListAndWatch stream ends or kubelet restarts. The caller then creates a new one."""

    def __init__(
        self, folder: Path, instance: str, resource: LegacyResource, allocator: Allocator, on_end: Callable[[], None]
    ) -> None:
        self._name, self._allocator, self._on_end = resource.name, allocator, on_end
        self._kubelet = folder / KUBELET_SOCKET
        self._kubelet_signature = signature(self._kubelet)
        self._resource, self._list = resource, _device_list(resource)
        self._feed = Feed(self._list)
        self._streaming, self._ended, self._unhealthy, self._mutex = False, False, False, threading.Lock()
        methods = {
            "GetDevicePluginOptions": lambda request: OPTIONS,
            "ListAndWatch": self._list_and_watch,
            "GetPreferredAllocation": self._prefer,
            "Allocate": self._allocate,
        }
        digest = hashlib.sha256(f"{instance}/{resource.name}".encode()).hexdigest()[:12]
        socket = folder / f"{SOCKET_PREFIX}{digest}.sock"
        self._server = Server(socket, [(api.DESCRIPTOR.services_by_name["DevicePlugin"], methods)])
        request = api.RegisterRequest(
            version="v1beta1", endpoint=socket.name, resource_name=self._name, options=OPTIONS
        )
        try:
            call(self._kubelet, api.DESCRIPTOR.services_by_name["Registration"], "Register", request, seconds=15)
        except DraGpuError:
            self._server.stop()
            raise
        self._stream_due = time.monotonic() + STREAM_SECONDS

    def is_serving(self) -> bool:
        if not self._streaming and time.monotonic() > self._stream_due:
            return False
        return not self._ended and self._server.is_in_place() and signature(self._kubelet) == self._kubelet_signature

    def offer(self, resource: LegacyResource) -> None:
        with self._mutex:
            if resource != self._resource:
                self._list = _device_list(resource, self._unhealthy)
                self._feed.send(self._list)
            self._resource = resource

    def mark_unhealthy(self, unhealthy: bool) -> None:
        """Lists every ID as Unhealthy, or again as it was offered."""
        with self._mutex:
            if unhealthy != self._unhealthy:
                self._unhealthy, self._list = unhealthy, _device_list(self._resource, unhealthy)
                self._feed.send(self._list)

    def repeat(self) -> None:
        """Send the list again. Kubelet marks every ID unhealthy when an earlier plugin's stream ends, however late."""
        with self._mutex:
            self._feed.send(self._list, even_if_same=True)

    def stop(self) -> None:
        self._feed.close()
        self._server.stop(grace=2)

    def _list_and_watch(self, request: api.Empty) -> Stream[api.ListAndWatchResponse]:
        lists = self._feed.follow()

        def messages() -> Iterator[api.ListAndWatchResponse]:
            self._streaming = True
            try:
                yield from lists.messages
            finally:
                self._ended = True  # kubelet never opens a second stream
                self._on_end()

        return Stream(messages(), lists.cancel)

    def _prefer(self, request: api.PreferredAllocationRequest) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for container in request.container_requests:
            available, required = list(container.available_deviceIDs), list(container.must_include_deviceIDs)
            try:
                ids = self._allocator.prefer(self._name, available, required, container.allocation_size)
            except Exception:  # an error here would fail the pod permanently; without IDs kubelet chooses
                log.exception("cannot rank devices", resource=self._name)
                ids = []
            response.container_responses.add(deviceIDs=ids)
        return response

    def _allocate(self, request: api.AllocateRequest) -> api.AllocateResponse:
        answers = [self._allocator.allocate(self._name, list(c.devices_ids)) for c in request.container_requests]
        return api.AllocateResponse(container_responses=map(_container_response, answers))


def _device_list(resource: LegacyResource, unhealthy: bool = False) -> api.ListAndWatchResponse:
    response = api.ListAndWatchResponse()
    for device in resource.devices:
        entry = response.devices.add(
            ID=device.id, health="Healthy" if device.healthy and not unhealthy else "Unhealthy"
        )
        if device.numa_node is not None:
            entry.topology.nodes.add(ID=device.numa_node)
    return response


def _container_response(answer: str | ContainerEdits) -> api.ContainerAllocateResponse:
    if isinstance(answer, str):
        return api.ContainerAllocateResponse(cdi_devices=[api.CDIDevice(name=answer)])
    return api.ContainerAllocateResponse(
        envs=dict(setting.split("=", 1) for setting in answer.env),
        mounts=[
            api.Mount(container_path=mount.container_path, host_path=mount.host_path, read_only="ro" in mount.options)
            for mount in answer.mounts
        ],
        devices=[
            api.DeviceSpec(container_path=node.path, host_path=node.host_path, permissions="rw")
            for node in answer.device_nodes
        ],
    )
