"""A whole GPU for a virtual machine, bound to vfio-pci instead of the NVIDIA driver."""

from dra_gpu.core.gpu.bus import vfio_uuid
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.gpu.sharing import Sharing
from dra_gpu.core.kinds.handler import Description, DeviceHandler, GpuSetup, Location
from dra_gpu.core.kube.quantity import format_bytes
from dra_gpu.core.resourceslice import fields
from dra_gpu.core.resourceslice.allocatable import AllocatableDevices, Device


class VfioHandler(DeviceHandler):
    device_class = "vfio.gpu.nvidia.com"
    config_kind = "VfioDeviceConfig"

    def describe(self, device: Device, parent: AllocatableDevices, nvlink_domain: str) -> Description:
        gpu, pci = parent.gpu, parent.gpu.pci
        assert pci
        own_uuid = vfio_uuid(pci.address)
        attributes = fields.typed(
            uuid=own_uuid,
            parentUUID=None if gpu.uuid == own_uuid else gpu.uuid,
            vendorID=f"{pci.vendor_id:#06x}",
            deviceID=f"{pci.device_id:#06x}",
            productName=pci.name,
            iommuFDEnabled=pci.has_iommufd,
        )
        return Description(attributes, {"addressableMemory": {"value": format_bytes(pci.addressable_bytes)}})

    def setup(self, sharing: Sharing) -> GpuSetup:
        """The binding is no `Change`: release 0.1.0 would call an entry with a new kind of change damaged."""
        return GpuSetup(mig_mode=False)

    def locate(self, gpu: Gpu) -> Location | None:
        return Location(gpu.uuid) if gpu.pci and gpu.pci.binding in ("passed", "boot") else None
