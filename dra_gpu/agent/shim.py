"""Keep a device plugin registered for each extended resource, and the Node's allocatable in step with its list."""

import threading
from collections.abc import Callable, Mapping

import structlog

from dra_gpu.agent.allocator import Allocator
from dra_gpu.agent.instance import Instance
from dra_gpu.agent.parts import Parts
from dra_gpu.agent.picture import Picture
from dra_gpu.core.allocatable import allocatable_edits, healthy_ids_of, leftover_resources
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.legacy import LegacyResource
from dra_gpu.kubelet.device_plugin import DevicePlugin
from dra_gpu.kubelet.pod_resources import healthy_ids

log = structlog.get_logger()

# How often, and how many times, kubelet is asked whether it has taken a new list in, before it is sent again.
CONFIRM_PAUSE, CONFIRM_TRIES = 0.05, 20
LEFTOVER_PAUSE = 5.0


class Shim:
    def __init__(self, parts: Parts, instance: Instance, specs_in_place: Callable[[], bool]) -> None:
        self._parts, self._instance, self._specs_in_place = parts, instance, specs_in_place
        self._allocator = Allocator(parts)
        self._mutex = threading.Lock()
        self._plugins: dict[str, DevicePlugin] = {}
        self._offered_for: Picture | None = None
        self._listed: Mapping[str, LegacyResource] = {}
        self._unconfirmed = 0

    def serve(self) -> float | None:
        parts = self._parts
        picture = parts.observer.look()
        if picture is None or "other-plugin" in parts.observer.closures:
            self.stop()
            return None
        if not parts.ledger.is_complete():
            return None
        with self._mutex:
            for name, plugin in list(self._plugins.items()):
                if name not in picture.legacy or not plugin.is_serving():
                    self._plugins.pop(name).stop()
                elif picture is not self._offered_for:
                    plugin.offer(picture.legacy[name])
            self._offered_for = picture
            try:
                if missing := picture.legacy.keys() - self._plugins.keys():
                    # After a reboot kubelet replays old answers at once, so their specs must exist first.
                    if not self._specs_in_place():
                        return CONFIRM_PAUSE
                    self._instance.remove_dead_shim_sockets()
                for name in sorted(missing):
                    self._register(picture.legacy[name])
            finally:
                listed = {name: picture.legacy[name] for name in self._plugins}
                if listed != self._listed:
                    self._listed = listed
                    parts.changes.announce()
        return None

    def stop(self) -> None:
        with self._mutex:
            while self._plugins:
                self._plugins.popitem()[1].stop()
            self._listed = {}

    def tell_scheduler(self) -> float | None:
        """Kubelet reports a new list only every 10 s, and a pod scheduled on the old number fails for good."""
        parts, listed = self._parts, self._listed
        node, picture = parts.node.get(), parts.observer.look()
        if node is None or picture is None:
            return None
        if picture.config.legacy_mode == "extendedResource":
            return self._remove_leftovers()
        if allocatable_edits(listed, node, confirmed=listed.keys()) == ({}, {}):
            self._unconfirmed = 0
            return None
        problem = None
        try:
            known = healthy_ids(parts.settings.pod_resources_socket)
            confirmed = {name for name, resource in listed.items() if known[name] == healthy_ids_of(resource)}
        except TemporaryError as error:
            confirmed, problem = set(), error
        capacity, allocatable = allocatable_edits(listed, node, confirmed)
        if allocatable:
            parts.node.patch_resources(capacity, allocatable)
        if problem:
            raise TemporaryError(f"{problem}. Until it answers, freed GPUs take up to 10 s to return to older pods.")
        if confirmed == listed.keys():
            return None
        self._unconfirmed += 1
        if self._unconfirmed % CONFIRM_TRIES == 0:
            self._send_again()
        return CONFIRM_PAUSE if self._unconfirmed < 2 * CONFIRM_TRIES else 1.0

    def _register(self, resource: LegacyResource) -> None:
        folder = self._parts.settings.device_plugin_folder
        try:
            plugin = DevicePlugin(folder, self._instance.tag, resource, self._allocator, self._parts.changes.announce)
        except TemporaryError as error:
            raise TemporaryError(f"cannot offer {resource.name}: {error}. Check that kubelet is running.") from error
        self._plugins[resource.name] = plugin
        log.info("offering an extended resource", resource=resource.name, devices=len(resource.devices))

    def _send_again(self) -> None:
        with self._mutex:
            for name, plugin in self._plugins.items():
                plugin.offer(self._listed[name], even_if_same=True)

    def _remove_leftovers(self) -> float | None:
        """On 1.34 the scheduler does not hand a name to DRA while the Node has it, even at 0."""
        parts = self._parts
        if (node := parts.node.get()) is None or not (leftovers := leftover_resources(node)):
            return None
        # Kubelet would put a key back for as long as it remembers the plugin, which is five minutes.
        if forgotten := dict.fromkeys(leftovers - parts.checkpoint.read().resources):
            parts.node.patch_resources(forgotten, forgotten)
            log.info("removed extended resources from the Node", resources=list(forgotten))
        return LEFTOVER_PAUSE
