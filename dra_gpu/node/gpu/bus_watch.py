"""Keeps the GPUs' state up to date with the driver that each GPU is bound to."""

import contextlib
import threading
import time
from collections.abc import Callable

from dra_gpu.node.files import HostError
from dra_gpu.node.gpu.state_store import GpuStateStore
from dra_gpu.node.vfio.bus import BusReader


class BusWatch:
    """Thread-safe."""

    def __init__(self, reader: BusReader, store: GpuStateStore, on_change: Callable[[], None]) -> None:
        self.reader = reader
        self.is_needed = False  # passthrough is offered or in use, so the bus must be polled
        self.rebinding: frozenset[str] = frozenset()  # the UUIDs of the GPUs that any instance is rebinding
        self._store, self._on_change = store, on_change
        self._is_configured = self._offers_vfio = False
        self._lock = threading.Lock()  # taken before the store's lock, and after the supervisor's

    def configure(self, *, offers_vfio: bool) -> None:
        """Raises HostError."""
        self._offers_vfio, self._is_configured = offers_vfio, True
        if offers_vfio or self.is_needed:
            self.read()

    def read(self) -> None:
        """Raises HostError."""
        with self._lock:
            # The configuration may yet offer passthrough, and then a known GPU on vfio-pci is not lost.
            also = [] if self._is_configured else self._known_addresses()
            bus = self.reader.read(offered=self._offers_vfio, also_on_vfio=also)
            self.is_needed = bool(bus) or self._offers_vfio
            with self._store.reading() as known:
                if bus == known.bus:
                    return
            with self._store.changing() as known:
                known.set_bus(bus, time.monotonic())
                self.rebinding = frozenset(
                    uuid for uuid, gpu in known.away.items() if gpu.pci and gpu.pci.binding == "moving"
                )
        self._on_change()

    def read_if_possible(self) -> None:
        with contextlib.suppress(HostError):
            self.read()

    def _known_addresses(self) -> list[str]:
        with self._store.reading() as known:
            return [gpu.pci_bus_id for gpu in known.gpus.values() if gpu.pci_bus_id]
