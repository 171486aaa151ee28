"""What sysfs says about a PCI device and its IOMMU group. Reads raise HostError."""

import fnmatch
import functools
import re
from pathlib import Path

from dra_gpu.core.cdi.edits import DeviceNode
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.sharing import Iommu
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.files import names_in, raise_unless_absent, read_text, status_of
from dra_gpu.node.machine import Machine

VFIO_PCI = "vfio-pci"
BRIDGE_CLASS, DISPLAY_CLASS = "0x0604", "0x03"
HARMLESS_DRIVERS = (None, "pci-stub")  # with these, a neighbour leaves its group viable and out of the guest's reach
MEMORY_REGION, BARS = 0x200, 6  # IORESOURCE_MEM, and the lines of `resource` that are the device's own
PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")


def is_vfio(driver: str | None) -> bool:
    """Variants are named like nvgrace_gpu_vfio_pci."""
    return driver is not None and driver.replace("_", "-").endswith(VFIO_PCI)


class Sysfs:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.devices, self.drivers = machine.sys / "bus/pci/devices", machine.sys / "bus/pci/drivers"

    def text(self, address: str, name: str) -> str:
        return read_text(self.devices / address / name).strip()

    def driver(self, address: str) -> str | None:
        """None from the moment that an unbind begins, although that may then block."""
        return _link_name(self.devices / address / "driver")

    def override(self, address: str) -> str:
        """This read blocks for as long as an unbind of the device does."""
        return self.text(address, "driver_override").replace("(null)", "")

    def group(self, address: str) -> str | None:
        return _link_name(self.devices / address / "iommu_group")

    def companions(self, address: str) -> list[str]:
        """The board's other functions in its group, such as audio. They go to the guest with it."""
        return [other for other in self._neighbours(address) if other.partition(".")[0] == address.partition(".")[0]]

    def obstacle(self, address: str, *, rebinding: bool) -> str | None:
        """Why a guest cannot have the GPU. Without `rebinding`, its companions stay on their drivers."""
        group = self.group(address)
        if group is None or self.text(address, "iommu_group/name") == "vfio-noiommu":
            return (
                "it has no IOMMU group. Turn on VT-d or AMD-Vi in the firmware, and on Intel processors boot with "
                "intel_iommu=on."
            )
        if self.text(address, "sriov_numvfs") not in ("", "0"):
            return "it has SR-IOV virtual functions. Write 0 to its sriov_numvfs in sysfs."
        companions = self.companions(address)
        for other in self._neighbours(address):
            driver, kind = self.driver(other), self.text(other, "class")
            if other in companions:
                if not (rebinding or is_vfio(driver) or driver in HARMLESS_DRIVERS):
                    return f"its function {other} is bound to {driver}. Bind that to vfio-pci too."
            elif kind.startswith(DISPLAY_CLASS) or not (driver in HARMLESS_DRIVERS or _is_port(kind, driver)):
                what = "another GPU" if kind.startswith(DISPLAY_CLASS) else f"a device of the driver {driver}"
                return (
                    f"it shares IOMMU group {group} with {other}, {what}. Turn on ACS in the firmware, or move one of "
                    "them to another slot."
                )
        return None

    def module_for(self, address: str) -> str:
        """The VFIO module whose alias fits the device most closely. Grace systems need such a variant."""
        release = read_text(self._machine.proc / "sys/kernel/osrelease").strip()
        aliases = self._host_file(f"/lib/modules/{release}/modules.alias")
        wanted = self.text(address, "modalias").removeprefix("pci:")
        found = re.findall(r"^alias vfio_pci:(\S+) (\S+)$", read_text(aliases) if aliases else "", re.MULTILINE)
        fitting = [(pattern.count("*"), module) for pattern, module in found if fnmatch.fnmatchcase(wanted, pattern)]
        return str(min(fitting, default=(0, "vfio_pci"))[1])

    def driver_of(self, module: str) -> str | None:
        """None until the module is loaded."""
        return next((name for name in (module, module.replace("_", "-")) if status_of(self.drivers / name)), None)

    def addressable_bytes(self, address: str) -> int:
        regions = [[int(word, 16) for word in line.split()] for line in self.text(address, "resource").splitlines()]
        return sum(end - start + 1 for start, end, flags in regions[:BARS] if flags & MEMORY_REGION)

    def product_name(self, vendor_id: int, device_id: int) -> str | None:
        database = next(filter(None, map(self._host_file, PCI_IDS)), None)
        return _name_in(database, vendor_id, device_id) if database else None

    def has_iommufd(self) -> bool:
        return status_of(self._machine.sys / "class/misc/iommu") is not None

    def files_of(self, address: str) -> list[str]:
        """The paths under /dev through which a guest can have the device."""
        own = (f"/dev/vfio/devices/{name}" for name in names_in(self.devices / address / "vfio-dev"))
        return [f"/dev/vfio/{self.group(address)}", *own]

    def device_nodes(self, address: str, iommu: Iommu) -> tuple[DeviceNode, ...]:
        """The numbers come from sysfs, because udev makes the host's files only a moment after the bind."""
        classes, group = self._machine.sys / "class", self.group(address)
        if iommu.prefer_iommufd and self.has_iommufd():
            name = min(names_in(self.devices / address / "vfio-dev"), default="vfio")
            own = (f"/dev/vfio/devices/{name}", self.devices / address / "vfio-dev" / name)
            api = ("/dev/iommu", classes / "misc/iommu")
        else:
            own = (f"/dev/vfio/{group}", classes / f"vfio/{group}")
            api = ("/dev/vfio/vfio", classes / "misc/vfio")
        return (_node(*own, 0o600), _node(*api, 0o666)) if iommu.api_device else (_node(*own, 0o600),)

    def _neighbours(self, address: str) -> list[str]:
        return sorted(set(names_in(self.devices / address / "iommu_group/devices")) - {address})

    def _host_file(self, path: str) -> Path | None:
        host = Root(self._machine.host_root)
        return host.here(found) if (found := host.file(path)) else None


def _is_port(pci_class: str, driver: str | None) -> bool:
    return pci_class.startswith(BRIDGE_CLASS) and driver == "pcieport"


def _node(path: str, folder: Path, mode: int) -> DeviceNode:
    major, _, minor = read_text(folder / "dev").strip().partition(":")
    if not minor:
        raise TemporaryError(
            f"the kernel offers no {path}. Use the other backendPolicy in the VfioDeviceConfig, or a kernel that has "
            "this VFIO interface."
        )
    return DeviceNode(path, None, int(major), int(minor), mode)


def _link_name(path: Path) -> str | None:
    try:
        return path.readlink().name
    except OSError as error:
        raise_unless_absent(path, error)
        return None


@functools.cache  # the file has 1.4 MB
def _name_in(database: Path, vendor_id: int, device_id: int) -> str | None:
    pattern = rf"^{vendor_id:04x}  .*\n(?:[\t#].*\n)*?\t{device_id:04x}  (.+)"
    found = re.search(pattern, read_text(database), re.MULTILINE)
    return found[1].strip() if found else None
