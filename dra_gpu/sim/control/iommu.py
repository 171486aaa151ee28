"""Gives a simulated machine what VFIO passthrough needs, or what stands in its way."""

from pathlib import Path

from dra_gpu.core.errors import InputError
from dra_gpu.sim.control.observe import open_gpu, open_store
from dra_gpu.sim.pci import BOOT_DRIVER, NO_MODULE, NVIDIA, VFIO, Kernel
from dra_gpu.sim.state import Board

FIRST_GROUP = 20
BAR_BYTES = 128 * 2**30


def add_iommu(folder: Path) -> None:
    """Each GPU gets an IOMMU group of its own, and its driver can be changed. Calling this again changes nothing."""
    store = open_store(folder)
    kernel = Kernel(store)
    with store.node_lock():
        for board in store.node().present:
            device = kernel.devices / board.bus_id
            if device.exists() and not (device / BOOT_DRIVER).exists():
                kernel.add_function(board.bus_id, str(FIRST_GROUP + board.slot), NVIDIA, BAR_BYTES)


def set_iommu_group(folder: Path, gpu: int | str, group: int | None) -> None:
    """None takes the GPU out of any group, as when the IOMMU is off."""
    kernel, board = _open(folder, gpu)
    kernel.set_group(board.bus_id, None if group is None else str(group))


def add_pci_function(folder: Path, gpu: int | str, driver: str, *, on_board: bool = True) -> str:
    """Adds a function to the GPU's group: the board's own audio, or another card's. Returns its address."""
    kernel, board = _open(folder, gpu)
    address = f"{board.bus_id[:-1]}1" if on_board else f"{board.bus_id[:-4]}1f.0"
    device = (kernel.devices / board.bus_id).resolve().with_name(address)
    device.mkdir()
    (kernel.devices / address).symlink_to((kernel.devices / board.bus_id).readlink().with_name(address))
    (device / "vendor").write_text("0x10de\n" if on_board else "0x8086\n")
    (device / "class").write_text("0x040300\n" if on_board else "0x020000\n")
    kernel.add_function(address, kernel.group(board.bus_id), driver)
    return address


def set_vfio_at_boot(folder: Path, gpu: int | str, enabled: bool = True) -> None:
    """From the next `reboot` on, the GPU belongs to vfio-pci, as the kernel argument vfio-pci.ids has it."""
    kernel, board = _open(folder, gpu)
    (kernel.devices / board.bus_id / BOOT_DRIVER).write_text(VFIO if enabled else NVIDIA)


def remove_vfio_module(folder: Path) -> None:
    """It cannot be loaded from now on."""
    (open_store(folder).state / NO_MODULE).touch()


def pci_driver(folder: Path, gpu: int | str) -> str | None:
    kernel, board = _open(folder, gpu)
    return kernel.driver(board.bus_id)


def _open(folder: Path, gpu: int | str) -> tuple[Kernel, Board]:
    store, board = open_gpu(folder, gpu)
    if not ((kernel := Kernel(store)).devices / board.bus_id / BOOT_DRIVER).exists():
        raise InputError(f"{folder} has no IOMMU. Add one with `dra-gpu sim iommu {folder}`.")
    return kernel, board
