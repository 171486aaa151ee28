"""Container edits, worked out from driver roots laid out as each installer does."""

import os
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dra_gpu.core.edits import READ_ONLY, WRITABLE, DeviceNode, Extras
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu import Gpu, GpuInstance, Inventory, Mig, MigProfile, Placement
from dra_gpu.node.injection import Injector, injector
from dra_gpu.node.injection.root import Root
from dra_gpu.node.injection.search import find_nvml
from dra_gpu.node.machine import Machine
from tests.waiting import wait_for

V = "570.86.015"
INVENTORY = Inventory(V, 12080, ())
GPU = Gpu("GPU-a", 0, 3, "H100", pci_bus_id="0000:3b:00.0")
MULTIARCH = "/usr/lib/x86_64-linux-gnu"
DEVICES = """Character devices:
195 nvidia
234 nvidia-caps-imex-channels
237 nvidia-caps
511 nvidia-uvm

Block devices:
  7 loop
"""


def elf(machine=62, bits=64):
    return b"\x7fELF" + bytes([bits // 32]) + bytes(13) + machine.to_bytes(2, "little")


class Node:
    """A host, whose driver root the runtime knows by another path than we do."""

    def __init__(self, folder):
        self.root, self.host = folder / "root", folder / "host"
        self.machine = Machine(self.root, Path("/driver"), self.host, folder / "sys", folder / "proc")
        self.put("/devices", DEVICES, self.machine.proc)
        self.put("/dev/nvidiactl", under=self.host)
        self.put("/sbin/ldconfig", under=self.host)
        self.root.mkdir()

    def put(self, path, content=b"", under=None):
        file = self._place(path, under)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        file.chmod(0o755)
        return file

    def link(self, path, target, under=None):
        self._place(path, under).symlink_to(target)

    def library(self, folder, stem, *links, version=V, content=None):
        self.put(f"{folder}/{stem}.so.{version}", content or elf())
        for link in links:
            self.link(f"{folder}/{stem}.{link}", f"{stem}.so.{version}")

    def driver(self, folder="/usr/lib64", **options):
        for stem in "libcuda", "libnvidia-ml":
            self.library(folder, stem, "so.1", **options)
        return self

    def hook(self, version, path="/usr/bin/nvidia-cdi-hook"):
        self.put(path, f"#!/bin/sh\necho NVIDIA CDI Hook version {version}; echo commit: abc\n", self.host)

    def age(self):
        """Until a search is worth remembering. Nothing can set a file's change time back."""
        changed = max(path.lstat().st_ctime_ns for path in (self.root, *self.root.rglob("*")))
        wait_for(lambda: time.time_ns() > changed + injector.SETTLING_NANOSECONDS, "the files to settle", every=0.01)

    def common(self, **options):
        return Injector(self.machine, **options).common(INVENTORY)

    def mounts(self, **options):
        return sources(self.common(**options))

    def _place(self, path, under):
        file = (under or self.root) / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        return file


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(injector, "SETTLING_NANOSECONDS", 50_000_000)
    return Node(tmp_path)


@pytest.fixture
def mknod(monkeypatch):
    """Makes plain files look like character devices, which only root could create."""
    nodes, real_stat = {}, os.lstat

    def fake_stat(path, **options):
        if Path(path) not in nodes:
            return real_stat(path, **options)
        major, minor, mode, gid = nodes[Path(path)]
        return os.stat_result((stat.S_IFCHR | mode, 0, 0, 1, 0, gid, 0, 0, 0, 0), {"st_rdev": os.makedev(major, minor)})

    monkeypatch.setattr(os, "lstat", fake_stat)
    return lambda file, major, minor, mode=0o666, gid=0: nodes.update({file: (major, minor, mode, gid)})


def sources(edits):
    found = {mount.container_path: mount.host_path for mount in edits.mounts}
    assert len(found) == len(edits.mounts)
    return found


def numbers(edits):
    return {node.path: (node.major, node.minor) for node in edits.device_nodes}


def hook_names(edits):
    return [hook.args[1] for hook in edits.hooks]


@pytest.mark.parametrize(
    ("libraries", "programs"),
    [
        pytest.param(MULTIARCH, "/usr/bin", id="ubuntu-and-operator"),
        pytest.param("/usr/lib64", "/usr/bin", id="rhel"),
        pytest.param(f"{MULTIARCH}/nvidia/current", "/usr/lib/nvidia/current", id="debian-unpacked"),
        pytest.param("/lib64", "/bin", id="gke"),
        pytest.param("/usr/local/glibc/usr/lib", "/usr/local/bin", id="talos"),
        pytest.param("/usr/local/glibc/lib64", "/usr/local/bin", id="older-talos"),
        pytest.param("/usr/lib", "/usr/bin", id="arch"),
        pytest.param("", "", id="flat"),
    ],
)
def test_every_layout_gives_the_same_container(node, libraries, programs):
    node.driver(libraries).put(f"{programs}/nvidia-smi")
    assert find_nvml(node.root) == Path(f"{node.root}{libraries}/libnvidia-ml.so.{V}")
    mounts = node.mounts()
    mounts.pop("/usr/local/nvidia", None)
    names = {"libcuda.so.1": "libcuda", "libcuda.so": "libcuda", "libnvidia-ml.so.1": "libnvidia-ml"}
    assert mounts == {"/usr/bin/nvidia-smi": f"/driver{programs}/nvidia-smi"} | {
        f"{folder}/{name}": f"/driver{libraries}/{stem}.so.{V}"
        for folder in (MULTIARCH, "/usr/lib64")
        for name, stem in names.items()
    }
    assert {mount.options for mount in node.common().mounts} == {READ_ONLY}


def test_debians_alternatives_resolve_inside_the_root(node):
    real = f"{MULTIARCH}/nvidia/tesla-570"
    node.driver(real).put("/usr/lib/nvidia/tesla-570/nvidia-smi")
    node.link("/lib", "usr/lib")
    for path, target in (
        (f"{MULTIARCH}/libcuda.so.1", "/lib/x86_64-linux-gnu/nvidia/tesla-570/libcuda.so.1"),
        (f"{MULTIARCH}/libnvidia-ml.so.1", f"{real}/libnvidia-ml.so.1"),
        ("/usr/bin/nvidia-smi", "/usr/lib/nvidia/tesla-570/nvidia-smi"),
    ):
        node.link(path, f"/etc/alternatives/nvidia--{Path(path).name}")
        node.link(f"/etc/alternatives/nvidia--{Path(path).name}", target)
    assert find_nvml(node.root) == Path(f"{node.root}{real}/libnvidia-ml.so.{V}")
    assert node.mounts()["/usr/lib64/libcuda.so.1"] == f"/driver{real}/libcuda.so.{V}"
    assert node.mounts()["/usr/bin/nvidia-smi"] == "/driver/usr/lib/nvidia/tesla-570/nvidia-smi"


def test_links_never_lead_out_of_the_root_or_round_for_ever(node):
    node.put("/inside")
    for name, target in ("up", "../../../inside"), ("absolute", sys.executable), ("loop", "loop"):
        node.link(name, target)
    assert [Root(node.root).resolve(name) for name in ("/up", "/absolute", "/loop")] == ["/inside", None, None]


def test_the_ld_cache_finds_a_driver_anywhere(node):
    node.driver("/opt/vendor/lib").put("/opt/cuda/stubs/libnvidia-ml.so.1")
    node.put("/etc/ld.so.cache", b"glibc\0/opt/cuda/stubs/libnvidia-ml.so.1\0/opt/vendor/lib/libnvidia-ml.so.1\0")
    assert node.mounts()["/usr/lib64/libcuda.so.1"] == f"/driver/opt/vendor/lib/libcuda.so.{V}"
    assert find_nvml(node.root).parent == node.root / "opt/vendor/lib"


def test_arm64_libraries_go_where_an_arm64_loader_looks(node):
    edits = node.driver("/usr/lib64", content=elf(machine=183)).common()
    assert "/usr/lib/aarch64-linux-gnu/libcuda.so.1" in sources(edits)
    assert "TRITON_LIBCUDA_PATH=/usr/lib/aarch64-linux-gnu" in edits.env


def test_32_bit_libraries_are_passed_over(node):
    node.driver("/usr/lib64", content=elf(3, 32)).driver("/usr/lib")
    node.library("/usr/lib64", "libnvidia-glcore", content=elf(3, 32))
    assert {Path(source).parent for source in node.mounts().values()} == {Path("/driver/usr/lib")}


def test_libraries_get_the_names_that_programs_ask_for(node):
    node.driver()
    for stem, *links in (
        ("libnvidia-glcore",),
        ("libnvidia-nvvm", "so.4"),
        ("libnvcuvid", "so.1", "so"),
        ("libGLX_nvidia", "so.0"),
        ("libnvidia-allocator", "so.1"),
        ("libnvidia-gtk3",),
    ):
        node.library("/usr/lib64", stem, *links)
    node.link("/usr/lib64/libGLX_indirect.so.0", f"libGLX_nvidia.so.{V}")
    node.library("/usr/lib64/vdpau", "libvdpau_nvidia", "so.1")
    node.library("/usr/lib64", "libnvidia-egl-gbm", version="1.1.0")
    node.library("/usr/lib64", "libnvidia-egl-gbm", "so.1", version="1.1.2")
    node.library("/usr/lib64", "libnvidia-nvvm70", version="4")
    node.library("/usr/lib64", "libnvidia-glcore", version="550.1")
    node.library("/usr/lib64", "libc", version="6")
    mounts = node.mounts()
    assert {path.removeprefix("/usr/lib64/") for path in mounts if path.startswith("/usr/lib64/")} == {
        *("libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", f"libnvidia-glcore.so.{V}", "libnvidia-nvvm.so.4"),
        *("libnvcuvid.so", "libnvcuvid.so.1", "libGLX_nvidia.so.0", "libnvidia-egl-gbm.so.1"),
        *("libnvidia-allocator.so.1", "gbm/nvidia-drm_gbm.so", "vdpau/libvdpau_nvidia.so.1", "libnvidia-nvvm70.so.4"),
    }
    assert mounts["/usr/lib64/libnvidia-egl-gbm.so.1"].endswith(".1.1.2")


def test_firmware_configs_and_x_modules(node):
    node.driver().put("/module/firmware_class/parameters/path", "/driver/opt/fw\n", node.machine.sys)
    extensions = "/usr/lib64/xorg/modules/extensions"
    expected = {
        f"/lib/firmware/nvidia/{V}/gsp_ga10x.bin": f"/opt/fw/nvidia/{V}/gsp_ga10x.bin",
        "/etc/vulkan/icd.d/nvidia_icd.x86_64.json": "/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json",
        "/etc/vulkan/icd.d/nvidia_icd.json": "/vulkan/icd.d/nvidia_icd.json",
        "/etc/OpenCL/vendors/nvidia.icd": "/etc/OpenCL/vendors/nvidia.icd",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": "/etc/glvnd/egl_vendor.d/10_nvidia.json",
        "/usr/lib64/nvidia/xorg/nvidia_drv.so": "/usr/lib64/nvidia/xorg/nvidia_drv.so",
        f"{extensions}/libglxserver_nvidia.so": f"{extensions}/libglxserver_nvidia.so.{V}",
    }
    for path in (*expected.values(), f"/lib/firmware/nvidia/{V}/gsp_ga10x.bin"):
        node.put(path)
    assert {path: f"/driver{source}" for path, source in expected.items()}.items() <= node.mounts().items()


def test_only_gke_gets_its_folder(node):
    assert node.driver("/lib64").mounts()["/usr/local/nvidia"] == "/driver"
    node.put("/usr/bin/sh")
    assert "/usr/local/nvidia" not in node.mounts()


def test_the_images_paths_are_kept_and_its_wish_for_all_gpus_is_not(node):
    env = dict(entry.split("=") for entry in node.driver().common().env)
    assert env.keys() == {"NVIDIA_VISIBLE_DEVICES", "NVIDIA_CTK_LIBCUDA_DIR", "TRITON_LIBCUDA_PATH"}
    assert env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert f"{env['TRITON_LIBCUDA_PATH']}/libcuda.so" in node.mounts()


@pytest.mark.parametrize(
    ("marker", "said"),
    [
        ("/etc/hostname", r"Install the NVIDIA driver.*Searched /usr/lib64.*/usr/local/glibc/lib"),
        ("/usr/lib/wsl/lib/libnvidia-ml.so.1", "WSL"),
        ("/etc/nv_tegra_release", "Jetson"),
    ],
)
def test_a_root_without_nvml_is_explained(node, marker, said):
    node.put(marker)
    with pytest.raises(TemporaryError, match=said):
        find_nvml(node.root)
    assert "libnvidia-ml.so.1 is missing" in Injector(node.machine).describe()["problem"]


def test_a_container_never_goes_without_cuda(node):
    node.library("/usr/lib64", "libnvidia-ml", "so.1")
    with pytest.raises(TemporaryError, match=rf"no 64-bit libcuda.so.{V}. Install .* Searched /usr/lib64"):
        node.common()
    node.library("/usr/lib64", "libcuda", "so.1", version="580.1.2")
    with pytest.raises(TemporaryError, match=r"only libcuda\.so\.580\.1\.2.*reboot"):
        node.common()


def test_the_search_is_repeated_only_after_a_change(node, monkeypatch):
    searches, search = [], injector.find_driver_files
    monkeypatch.setattr(injector, "find_driver_files", lambda *given: searches.append(given) or search(*given))
    node.driver().age()
    ours = Injector(node.machine)
    assert ours.common(INVENTORY) == ours.common(INVENTORY)
    assert len(searches) == 1

    node.library("/usr/lib64", "libnvcuvid", "so.1")
    assert "/usr/lib64/libnvcuvid.so.1" in sources(ours.common(INVENTORY))

    node.age()
    ours.common(INVENTORY)
    node.root.rename(node.root.with_name("old"))
    node.driver(MULTIARCH).age()
    assert sources(ours.common(INVENTORY))["/usr/lib64/libcuda.so.1"] == f"/driver{MULTIARCH}/libcuda.so.{V}"
    with pytest.raises(TemporaryError):
        ours.common(Inventory("580.1.2", None, ()))


def test_sockets_come_and_go(node, monkeypatch):
    node.driver().put("/run/nvidia-persistenced/pid")
    node.age()
    ours, path = Injector(node.machine), "/var/run/nvidia-persistenced/socket"
    assert path not in sources(ours.common(INVENTORY))
    monkeypatch.chdir(node.root / "run/nvidia-persistenced")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    mount = ours.common(INVENTORY).mounts[-1]
    assert (mount.host_path, mount.container_path) == ("/driver/run/nvidia-persistenced/socket", path)
    assert mount.options == WRITABLE
    Path("socket").unlink()
    assert path not in sources(ours.common(INVENTORY))


def test_the_hosts_mps_folder_is_passed_on_unless_it_is_a_link(node):
    node.driver().link("/tmp/nvidia-mps", "/usr")
    assert "/tmp/nvidia-mps" not in node.mounts()
    (node.root / "tmp/nvidia-mps").unlink()
    node.put("/tmp/nvidia-mps/control")
    assert node.mounts()["/tmp/nvidia-mps"] == "/driver/tmp/nvidia-mps"


def test_nodes_come_from_the_named_root_then_the_drivers_then_the_hosts(node, mknod):
    def control(**options):
        return node.common(**options).device_nodes[0].host_path

    mknod(node.driver().host / "dev/nvidiactl", 195, 255)
    assert control() == "/dev/nvidiactl"
    mknod(node.put("/dev/nvidiactl"), 195, 255)
    assert control() == "/driver/dev/nvidiactl"
    mknod(node.put("/other/dev/nvidiactl", under=node.host), 195, 255)
    assert control(dev_root=Path("/other")) == "/other/dev/nvidiactl"
    assert control(dev_root=Path("/")) == "/dev/nvidiactl"
    with pytest.raises(TemporaryError, match="/nowhere/dev/nvidiactl does not exist"):
        control(dev_root=Path("/nowhere"))


def test_a_node_left_from_an_earlier_module_load_is_not_trusted(node, mknod):
    mknod(node.driver().put("/dev/nvidia-uvm", under=node.host), 509, 0)
    assert DeviceNode("/dev/nvidia-uvm", None, 511, 0) in node.common().device_nodes


def test_uvm_is_loaded_or_its_absence_explained(node):
    devices = node.driver().put("/devices", DEVICES.replace("511 nvidia-uvm\n", ""), node.machine.proc)
    with pytest.raises(TemporaryError, match="nvidia-modprobe -u -c=0"):
        node.common()
    node.put("/usr/bin/nvidia-modprobe", f'#!/bin/sh\n[ "$*" = "-u -c=0" ] && echo "508 nvidia-uvm" > {devices}\n')
    assert "nvidia-uvm is not loaded" in Injector(node.machine).describe()["problem"]
    with pytest.raises(TemporaryError, match="nvidia-uvm"):  # not while the kernel driver itself is unloaded
        node.common()
    node.put("/driver/nvidia/version", "NVRM version", node.machine.proc)
    assert numbers(node.common()) == {
        "/dev/nvidiactl": (195, 255),
        "/dev/nvidia-uvm": (508, 0),
        "/dev/nvidia-uvm-tools": (508, 1),
    }


@pytest.mark.parametrize(
    ("extras", "added"),
    [
        (Extras(gdrcopy=True), {"gdrdrv"}),
        (Extras(gds=True), {"nvidia-fs0", "nvidia-fs1"}),
        (Extras(mofed=True), {"infiniband/uverbs0", "infiniband/rdma_cm"}),
        (Extras(nvswitch=True), {"nvidia-nvswitch0", "nvidia-nvswitchctl"}),
        (Extras(imex_channels=(0, 7)), {"nvidia-caps-imex-channels/channel0"}),
    ],
)
def test_extras_are_given_only_when_asked_for(node, mknod, extras, added):
    names = "gdrdrv nvidia-fs0 nvidia-fs1 infiniband/uverbs0 infiniband/rdma_cm infiniband/umad0 nvidia-nvswitch0"
    for name in *names.split(), "nvidia-nvswitchctl", "nvidia-caps-imex-channels/channel0":
        mknod(node.put(f"/dev/{name}", under=node.host), 234, 0)
    node.driver().put("/etc/cufile.json")
    assert numbers(node.common(extras=extras)).keys() - numbers(node.common()).keys() == {f"/dev/{n}" for n in added}
    assert ("/etc/cufile.json" in node.mounts(extras=extras)) == extras.gds


def test_a_required_imex_channel_must_exist(node):
    with pytest.raises(TemporaryError, match="IMEX channel 0 is required"):
        node.driver().common(extras=Extras(imex_channels=(0,), imex_required=True))


@pytest.fixture
def drm(node, mknod):
    for name, minor in ("card1", 1), ("renderD128", 128), ("card2", 2):
        mknod(node.put(f"/dev/dri/{name}", under=node.host), 226, minor, 0o660, 44)
    for name in "card1", "renderD128", "controlD65":
        node.put(f"/bus/pci/devices/{GPU.pci_bus_id}/drm/{name}/dev", under=node.machine.sys)
    node.link(f"/dev/dri/by-path/pci-{GPU.pci_bus_id}-render", "../renderD128", node.host)


def test_a_whole_gpu_has_its_own_nodes_and_their_groups(node, drm):
    edits = Injector(node.machine).device(GPU, None)
    assert numbers(edits) == {
        "/dev/nvidia3": (195, 3),
        "/dev/dri/card1": (226, 1),
        "/dev/dri/renderD128": (226, 128),
        "/dev/dri/by-path/pci-0000:3b:00.0-render": (226, 128),
    }
    assert edits.additional_gids == (44,)


@pytest.mark.parametrize("source", ["own files", "table"])
def test_a_partition_has_exactly_its_two_capabilities(node, drm, source):
    proc = node.machine.proc
    if source == "table":
        rows = "config 1\nmonitor 2\ngpu13/gi1/access 9\ngpu3/gi1/access 417\ngpu3/gi1/ci0/access 418\n"
        node.put("/driver/nvidia-caps/mig-minors", rows + "gpu3/gi11/access 507\ngpu3/gi1/ci1/access 419\n", proc)
    else:
        for part, minor in ("gi1", 417), ("gi1/ci0", 418):
            content = f"DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n"
            node.put(f"/driver/nvidia/capabilities/gpu3/mig/{part}/access", content, proc)
    assert Injector(node.machine).device(GPU, (1, 0)).device_nodes == (
        DeviceNode("/dev/nvidia3", None, 195, 3),
        DeviceNode("/dev/nvidia-caps/nvidia-cap417", None, 237, 417, 0o444),
        DeviceNode("/dev/nvidia-caps/nvidia-cap418", None, 237, 418, 0o444),
    )
    with pytest.raises(TemporaryError, match="no capability device for partition gi1/ci5"):
        Injector(node.machine).device(GPU, (1, 5))


def test_a_partition_that_can_draw_gets_the_drm_nodes(node, drm):
    node.put("/driver/nvidia-caps/mig-minors", "gpu3/gi1/access 417\ngpu3/gi1/ci0/access 418\n", node.machine.proc)
    profile = MigProfile("1g.24gb+gfx", 47, 1, 4, 1, 1, 1, 1, 1, 1, 1, (Placement(0, 3),))
    mig = Mig(True, True, True, (profile,), (GpuInstance(1, 47, Placement(0, 3), ()),))
    gpu = Gpu("GPU-a", 0, 3, "RTX PRO 6000", pci_bus_id=GPU.pci_bus_id, mig=mig)
    assert "/dev/dri/renderD128" in numbers(Injector(node.machine).device(gpu, (1, 0)))


def test_a_minor_that_has_passed_to_another_board_is_not_handed_out(node):
    node.put("/driver/nvidia/gpus/0000:5e:00.0/information", "Device Minor: \t 3\n", node.machine.proc)
    with pytest.raises(TemporaryError, match="no longer lists GPU-a"):
        Injector(node.machine).device(GPU, None)
    node.put(f"/driver/nvidia/gpus/{GPU.pci_bus_id}/information", "IRQ: 9\nDevice Minor: \t 5\n", node.machine.proc)
    assert numbers(Injector(node.machine).device(GPU, None)) == {"/dev/nvidia5": (195, 5)}


def test_a_gpu_without_a_minor_is_refused(node):
    with pytest.raises(TemporaryError, match="no device node for GPU-a"):
        Injector(node.machine).device(Gpu("GPU-a", 0, None, "RTX"), None)


OLDEST = ["enable-cuda-compat", "update-ldcache"]
LATER = [*OLDEST, "disable-device-node-modification"]


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("1.9.10", []),
        ("1.17.7", []),
        ("1.17.8-rc.1", []),
        ("unknown", []),
        ("1.17.8", OLDEST),
        ("1.17.10", OLDEST),
        ("1.19.1", LATER),
        ("1.20.0-rc.1", LATER),
        ("1.20.0", [*LATER, "update-application-profile"]),
    ],
)
def test_a_hook_program_gets_only_what_its_version_knows(node, version, expected):
    node.driver().hook(version)
    ours = Injector(node.machine)
    edits = ours.common(INVENTORY) + ours.for_gpus([GPU])
    assert hook_names(edits) == expected
    assert all(hook.env and hook.path == "/usr/bin/nvidia-cdi-hook" for hook in edits.hooks)
    assert version in ours.describe()["hooks"]
    assert edits.mounts == node.common(hooks="none").mounts
    assert node.common(hooks="none").hooks == ()


def test_hooks_follow_the_toolkit_as_it_comes_and_goes(node):
    ours, toolkit = Injector(node.driver().machine), "/usr/local/nvidia/toolkit/nvidia-cdi-hook"
    node.hook("1.16.2", "/usr/bin/nvidia-cdi-hook")
    assert ours.common(INVENTORY).hooks == ()
    node.put(toolkit, f'#!/bin/sh\n{toolkit}.real "$@"\n', node.host)
    node.hook("1.17.8", f"{toolkit}.real")
    assert {hook.path for hook in ours.common(INVENTORY).hooks} == {f"{toolkit}.real"}
    (node.host / toolkit[1:]).unlink()
    assert ours.common(INVENTORY).hooks == ()


def test_hooks_need_the_hosts_ldconfig(node):
    node.driver().hook("1.18.0")
    (node.host / "sbin/ldconfig").unlink()
    assert node.common().hooks == ()
    node.put("/usr/local/glibc/sbin/ldconfig", under=node.host)
    assert "--ldconfig-path=/usr/local/glibc/sbin/ldconfig" in node.common().hooks[1].args


def test_a_named_hook_program_is_used_or_is_an_error(node):
    path = "/opt/tools/nvidia-ctk"
    ours = Injector(node.driver().machine, hooks=path)
    with pytest.raises(TemporaryError, match=f"{path} does not exist"):
        ours.common(INVENTORY)
    node.hook("1.17.3", path)
    with pytest.raises(TemporaryError, match=r"is version 1\.17\.3"):
        ours.common(INVENTORY)
    assert "1.17.3" in ours.describe()["problem"]
    node.hook("1.17.8", path)
    assert ours.common(INVENTORY).hooks[0].args == ("nvidia-ctk", "hook", OLDEST[0], f"--host-driver-version={V}")
    with pytest.raises(InputError, match="absolute path"):
        Injector(node.machine, hooks="nvidia-ctk")


def test_the_search_for_nvml_loads_none_of_the_rest():
    code = "import sys, dra_gpu.node.injection.search; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.rpartition(".")[2] for name in loaded if ".injection." in name} == {"search", "root"}
