"""Asks the PCI bus itself about a GPU, because NVML often reports a lost one only as an unknown error."""

from pathlib import Path

from dra_gpu.node.files import HostError, raise_unless_absent, read_bytes, read_text

# The IDs, the status and the class. A virtual function's IDs alone are all ones too.
HEADER_BYTES = 12


def is_off_the_bus(sys_root: Path, bus_id: str | None) -> bool:
    """A read of the configuration space that no device answers gives all ones. False if it cannot be read."""
    if bus_id is None:
        return False
    try:
        return read_bytes(sys_root / "bus/pci/devices" / bus_id / "config", HEADER_BYTES) == b"\xff" * HEADER_BYTES
    except HostError:
        return False


def numa_node_of(folder: Path) -> int | None:
    number = number_in(folder / "numa_node")
    return number if number is not None and number >= 0 else None


def number_in(path: Path) -> int | None:
    try:
        return int(read_text(path), 0)
    except ValueError:
        return None


def pcie_root_of(folder: Path) -> str | None:
    try:
        root = folder.resolve(strict=True).relative_to((folder.parents[3] / "devices").resolve()).parts[0]
    except OSError as error:
        raise_unless_absent(folder, error)
        return None
    except (ValueError, IndexError):
        return None
    return root if root.startswith("pci") else None
