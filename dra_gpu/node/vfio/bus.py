"""Finds out which driver has each NVIDIA GPU, and whether that is our doing."""

import time
from collections.abc import Iterable
from pathlib import Path

from dra_gpu.core.gpu.bus import BusGpu
from dra_gpu.core.gpu.inventory import BindingState, PciDevice
from dra_gpu.node.files import names_in
from dra_gpu.node.gpu import host
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.machine import Machine
from dra_gpu.node.pci import numa_node_of, pcie_root_of
from dra_gpu.node.vfio.binder import writer_lock
from dra_gpu.node.vfio.records import Binding, Bindings
from dra_gpu.node.vfio.sysfs import VFIO_PCI, Sysfs, is_vfio

NVIDIA = "nvidia"
FOLDER, COPIES = "vfio", ".dra-gpu-vfio"  # in the state folder, and in the CDI folder
# A server has hundreds of PCI devices. Between full reads, only a change of drivers or records is noticed.
FULL_READ_SECONDS = 30.0


def moving_lock(address: str) -> str:
    """Whoever holds it is rebinding the GPU, and every instance of dra-gpu keeps the GPU closed meanwhile."""
    return f"vfio-move-{address}"


class BusReader:
    """Not thread-safe."""

    def __init__(self, machine: Machine, state_dir: Path, cdi_root: Path | None = None) -> None:
        self.bindings = Bindings([state_dir / FOLDER, *([cdi_root / COPIES] if cdi_root else [])])
        self._machine, self._sysfs, self._locks = machine, Sysfs(machine), Locks(state_dir / "locks")
        self._last: tuple[object, float, tuple[BusGpu, ...]] = (None, 0.0, ())

    def read(self, *, offered: bool, also_on_vfio: Iterable[str] = ()) -> tuple[BusGpu, ...]:
        """Unless passthrough is `offered`, only the GPUs that we have rebound, and any of `also_on_vfio` on vfio-pci.

        Raises HostError.
        """
        boot_id = host.boot_id(self._machine)
        on_vfio = {address for address in also_on_vfio if is_vfio(self._sysfs.driver(address))}
        while True:
            bindings = self.bindings.read(boot_id)
            wanted = on_vfio | bindings.keys()
            if not (offered or wanted):
                return ()
            states = {address: self._our_state(address) for address in bindings}
            bound = [sorted(names_in(self._sysfs.drivers / name)) for name in (NVIDIA, VFIO_PCI)]
            key = (offered, wanted, states, bound)
            if key == self._last[0] and time.monotonic() < self._last[1] + FULL_READ_SECONDS:
                return self._last[2]
            addresses = (address for address in host.nvidia_gpus(self._machine) if offered or address in wanted)
            found = tuple(self._gpu(address, bindings.get(address), states.get(address)) for address in addresses)
            # A record is written before its GPU moves, and one that came meanwhile would leave that looking foreign.
            if self.bindings.read(boot_id).keys() == bindings.keys():
                self._last = (key, time.monotonic(), found)
                return found

    def _our_state(self, address: str) -> BindingState:
        if self._locks.is_taken(moving_lock(address)):
            return "moving"
        if self._locks.is_taken(writer_lock(address)):
            return "stuck"
        driver = self._sysfs.driver(address)
        return "owed" if driver == NVIDIA else "passed" if is_vfio(driver) else "unbound"

    def _gpu(self, address: str, binding: Binding | None, state: BindingState | None) -> BusGpu:
        sysfs, driver = self._sysfs, self._sysfs.driver(address)
        state = state or ("boot" if is_vfio(driver) else "host")
        vendor_id, device_id = (int(sysfs.text(address, name) or "0", 16) for name in ("vendor", "device"))
        obstacle = None if binding else sysfs.obstacle(address, rebinding=state != "boot")
        if state == "host" and driver != NVIDIA:
            obstacle = obstacle or f"its driver is {driver or 'missing'}. Bind it to nvidia or vfio-pci."
        pci = PciDevice(
            address,
            vendor_id,
            device_id,
            sysfs.product_name(vendor_id, device_id),
            sysfs.addressable_bytes(address),
            sysfs.has_iommufd(),
            pcie_root_of(sysfs.devices / address),
            numa_node_of(sysfs.devices / address),
            state,
            obstacle,
        )
        return BusGpu(pci, binding.gpu, binding.indexes) if binding else BusGpu(pci)


def read_bus_once(machine: Machine, state_dir: Path, *, offered: bool) -> tuple[BusGpu, ...]:
    """For a command, whose user may not be allowed into the state folder."""
    try:
        return BusReader(machine, state_dir).read(offered=offered)
    except OSError:
        return ()
