"""The files that an installed NVIDIA driver and its kernel module put on a machine, kept in step with the state."""

import contextlib
import os
import shlex
import shutil
import stat
import struct
import sys
from pathlib import Path

from dra_gpu.node.files import read_bytes, replace_file
from dra_gpu.sim.elf import shared_object
from dra_gpu.sim.partitions import device_name, profile_of, uuid_from
from dra_gpu.sim.state import Board, GpuState, Node
from dra_gpu.sim.store import Store

GPU_MAJOR, DRM_MAJOR, UVM_MAJOR, CAPS_MAJOR = 195, 226, 509, 511
CONTROL_NODES = {
    "nvidiactl": (GPU_MAJOR, 255),
    "nvidia-modeset": (GPU_MAJOR, 254),
    "nvidia-uvm": (UVM_MAJOR, 0),
    "nvidia-uvm-tools": (UVM_MAJOR, 1),
}
# Each library and the number that ends its SONAME. Some have none, and go by the NVIDIA driver's version.
LIBRARIES = {
    "libcuda": 1,
    "libnvidia-ml": 1,
    "libnvidia-ptxjitcompiler": 1,
    "libnvidia-nvvm": 4,
    "libnvidia-encode": 1,
    "libnvidia-gpucomp": None,
}
GPU_INSTANCE_IDS, COMPUTE_INSTANCE_IDS = 15, 8
FIRMWARE = "lib/firmware/nvidia"
# What nvidia-smi knows. It passes for firmware, so that it is mounted into every container with a GPU.
SMI_FACTS = "gsp_simulated.bin"


def capability_minor(gpu_minor: int, gpu_instance: int, compute_instance: int | None = None) -> int:
    first = 3 + (gpu_minor * GPU_INSTANCE_IDS + gpu_instance) * (COMPUTE_INSTANCE_IDS + 1)
    return first if compute_instance is None else first + 1 + compute_instance


def _write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content.encode() if isinstance(content, str) else content, durable=False)
    path.chmod(mode)


def _link(path: Path, target: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def _device(path: Path, major: int, minor: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        try:
            os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
        except PermissionError:
            path.touch()
        path.chmod(0o666)


def write_boot_id(folder: Path) -> None:
    _write(folder / "proc/sys/kernel/random/boot_id", uuid_from("", os.urandom(16).hex())[1:] + "\n")


def install_programs(folder: Path) -> None:
    scripts = Path(__file__).with_name("programs")
    for name in "nvidia-smi", "nvidia-cuda-mps-control":
        script = (scripts / f"{name}.sh").read_text().replace("@PYTHON@", shlex.quote(sys.executable))
        _write(folder / "usr/bin" / name, script, 0o755)
    server = "#!/bin/sh\necho 'Simulated GPUs run no CUDA programs, so there is nothing to serve.' >&2\nexit 1\n"
    _write(folder / "usr/bin/nvidia-cuda-mps-server", server, 0o755)
    _write(folder / "sys/class/dmi/id/product_name", "Simulated GPU Server\n")


def install_libraries(folder: Path, node: Node) -> None:
    """Replaces those of any other version."""
    libraries, version = folder / f"usr/lib/{node.processor}-linux-gnu", node.driver_version
    for name, number in LIBRARIES.items():
        file, soname = f"{name}.so.{version}", f"{name}.so.{number or version}"
        _write(libraries / file, shared_object(soname, node.processor), 0o755)
        if number:
            _link(libraries / soname, file)
        for other in libraries.glob(f"{name}.so.*.*"):
            if other.name != file:
                other.unlink()
    _link(libraries / "libcuda.so", "libcuda.so.1")
    shutil.rmtree(folder / FIRMWARE, ignore_errors=True)
    for name in ("gsp_ga10x.bin", "gsp_tu10x.bin"):
        _write(folder / FIRMWARE / version / name, "simulated firmware\n")
    _write(folder / FIRMWARE / version / SMI_FACTS, "")


def write_kernel_files(store: Store, node: Node) -> None:
    """What the kernel shows in /dev, /proc and /sys."""
    folder = store.folder
    devices = _device_numbers(node) if node.driver_loaded else {}
    for path in [*folder.glob("dev/nvidia*"), *folder.glob("dev/dri/*")]:
        if not path.is_dir() and str(path.relative_to(folder / "dev")) not in devices:
            path.unlink()
    for name, numbers in devices.items():
        _device(folder / "dev" / name, *numbers)
    for board in node.boards:
        _write_pci_device(folder, board, node.driver_loaded and board.present)
    majors = [(1, "mem"), (5, "/dev/tty"), (DRM_MAJOR, "drm")]
    if node.driver_loaded:
        majors += [(GPU_MAJOR, name) for name in ("nvidia", "nvidia-modeset", "nvidiactl")]
        majors += [
            (UVM_MAJOR, "nvidia-uvm"),
            (CAPS_MAJOR - 1, "nvidia-caps-imex-channels"),
            (CAPS_MAJOR, "nvidia-caps"),
        ]
        _write_module_files(folder, node)
    else:
        shutil.rmtree(folder / "proc/driver", ignore_errors=True)
        shutil.rmtree(folder / "sys/module/nvidia", ignore_errors=True)
    lines = "".join(f"{major:3} {name}\n" for major, name in sorted(majors))
    _write(folder / "proc/devices", f"Character devices:\n{lines}\nBlock devices:\n  7 loop\n")
    facts = {"driver -": f"{node.driver_version} {node.cuda_version // 1000}.{node.cuda_version % 1000 // 10}"}
    _tell_smi(folder, facts | {f"gpu {b.slot}": f"{b.minor} {b.uuid} {b.bus_id} {b.model.name}" for b in node.boards})
    for board in node.boards:
        with store.gpu_lock(board.uuid):
            _write_pci_config(folder, board, store.gpu(board.uuid))
            _publish_gpu(store, board, store.gpu(board.uuid))


def _drm_nodes(board: Board) -> dict[str, int]:
    """DRM numbers follow neither the index nor the minor, and run out after 64 cards."""
    number = board.slot + 1
    return {f"card{number}": number, f"renderD{127 + number}": 127 + number} if number < 64 else {}


def _device_numbers(node: Node) -> dict[str, tuple[int, int]]:
    devices = dict(CONTROL_NODES)
    for board in node.present:
        devices[f"nvidia{board.minor}"] = (GPU_MAJOR, board.minor)
        devices |= {f"dri/{name}": (DRM_MAJOR, minor) for name, minor in _drm_nodes(board).items()}
    return devices


def _write_pci_device(folder: Path, board: Board, bound: bool) -> None:
    root = f"{board.pci_domain:04x}:{board.pci_root_bus:02x}"
    above, pci_class = f"pci{root}/{root}:01.0", 0x030000 if board.model.display else 0x030200
    if board.captured:
        if board.captured.sysfs_root is None:
            return
        above, pci_class = board.captured.sysfs_root, board.captured.pci_class
    relative = f"devices/{above}/{board.bus_id}"
    device, link = folder / "sys" / relative, folder / "sys/bus/pci/devices" / board.bus_id
    if not (board.present or board.unbound):
        link.unlink(missing_ok=True)
        shutil.rmtree(device, ignore_errors=True)
        return
    if not link.exists():
        _write(device / "numa_node", f"{board.numa_node}\n")
        _write(device / "vendor", "0x10de\n")
        _write(device / "device", f"{board.model.pci_device:#06x}\n")
        _write(device / "class", f"{pci_class:#08x}\n")
        _link(link, f"../../../{relative}")
    if not bound:
        shutil.rmtree(device / "drm", ignore_errors=True)
        return
    for name in _drm_nodes(board):
        (device / "drm" / name).mkdir(parents=True, exist_ok=True)


def _write_pci_config(folder: Path, board: Board, state: GpuState) -> None:
    """The header of the configuration space. Where no device answers, a read gives all ones."""
    path = folder / "sys/bus/pci/devices" / board.bus_id / "config"
    header = b"\xff" * 64 if state.lost else struct.pack("<HH60x", 0x10DE, board.model.pci_device)
    if path.parent.is_dir() and read_bytes(path) != header:
        _write(path, header)


def _write_module_files(folder: Path, node: Node) -> None:
    version, driver = node.driver_version, folder / "proc/driver"
    _write(folder / "sys/module/nvidia/version", f"{version}\n")
    banner = f"NVRM version: NVIDIA UNIX Open Kernel Module for {node.processor}  {version}  Release Build  (simulated)"
    _write(driver / "nvidia/version", f"{banner}\nGCC version:  gcc version 12.2.0\n")
    _write(driver / "nvidia/params", "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n")
    lines = ["config 1", "monitor 2"]
    for minor in sorted(board.minor for board in node.boards):
        for gi in range(GPU_INSTANCE_IDS):
            lines.append(f"gpu{minor}/gi{gi}/access {capability_minor(minor, gi)}")
            lines += (
                f"gpu{minor}/gi{gi}/ci{ci}/access {capability_minor(minor, gi, ci)}"
                for ci in range(COMPUTE_INSTANCE_IDS)
            )
    _write(driver / "nvidia-caps/mig-minors", "\n".join(lines) + "\n")
    for board in node.boards:
        information = driver / "nvidia/gpus" / board.bus_id / "information"
        if board.present:
            facts = {"Model": board.model.name, "GPU UUID": board.uuid, "Bus Location": board.bus_id}
            facts["Device Minor"] = str(board.minor)
            _write(information, "".join(f"{name}: \t {value}\n" for name, value in facts.items()))
        else:
            shutil.rmtree(information.parent, ignore_errors=True)


def save_gpu(store: Store, board: Board, state: GpuState) -> None:
    """The caller holds the GPU's lock."""
    _write_pci_config(store.folder, board, state)
    store.write_gpu(board.uuid, state)
    _publish_gpu(store, board, state)


def _publish_gpu(store: Store, board: Board, state: GpuState) -> None:
    """Say what nvidia-smi needs to know, in forms that a shell can read. The caller holds the GPU's lock."""
    status = "lost" if state.lost else "mig" if state.mig_enabled else "whole"
    devices = {
        capability_minor(board.minor, instance.id, compute.id): (
            f"{capability_minor(board.minor, instance.id)} {board.minor} {compute.uuid} "
            + device_name(profile_of(board.model, instance), compute.slices)
        )
        for instance, compute in state.mig_devices
    }
    _write(store.gpu_folder(board.uuid) / "status", " ".join([status, *map(str, devices)]) + "\n")
    if devices:
        _tell_smi(store.folder, {f"mig {minor}": device for minor, device in devices.items()})


def _tell_smi(folder: Path, facts: dict[str, str]) -> None:
    """Facts are appended, and the last line for a key counts: a new file would not reach running containers."""
    for path in folder.glob(f"{FIRMWARE}/*/{SMI_FACTS}"):
        with contextlib.suppress(FileNotFoundError):  # the NVIDIA driver is being upgraded
            before = path.stat()
            rows = (line.split(" ", 2) for line in path.read_text().split("\n")[:-1])
            known = {f"{kind} {key}": value for kind, key, value in rows}
            if added := "".join(f"{key} {value}\n" for key, value in facts.items() if known.get(key) != value):
                with path.open("a") as file:
                    file.write(added)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # real firmware does not change
