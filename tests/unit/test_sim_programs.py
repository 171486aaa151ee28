"""The simulator's driver root, its stand-in programs and its command line."""

import ctypes
import json
import os
import platform
import shutil
import signal
import stat
import subprocess
import tempfile

import pytest
from click.testing import CliRunner

from dra_gpu.cli.sim import command
from dra_gpu.core.errors import InputError
from dra_gpu.sim import control
from dra_gpu.sim.create import UNFINISHED, create
from dra_gpu.sim.machine import simulated_machine
from dra_gpu.sim.store import Store
from tests.waiting import wait_for

LIBRARIES = f"usr/lib/{platform.machine()}-linux-gnu"


@pytest.fixture
def folder(tmp_path):
    create(tmp_path / "a b", "h100:2,l4")
    return tmp_path / "a b"


def smi(root, *arguments):
    done = subprocess.run([root / "usr/bin/nvidia-smi", *arguments], capture_output=True, text=True, env={"PATH": ""})
    assert done.stderr == ""
    return done.returncode, done.stdout


def sim(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).output


def gpu(folder, minor):
    return control.show(folder)["gpus"][minor]


def test_the_outcome_of_a_reset_is_set_for_one_gpu(tmp_path):
    sim("create", tmp_path, "--gpus", "l4:2")
    sim("reset-outcome", tmp_path, "fails", "--gpu", 1)
    assert [board.reset for board in Store(tmp_path).node().boards] == ["works", "fails"]


def test_a_foreign_folder_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        create(tmp_path, "h100", if_missing=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
    with pytest.raises(InputError, match="dra-gpu sim create"):
        simulated_machine(tmp_path)


def test_creating_again_needs_if_missing_and_keeps_the_gpus(folder):
    before = control.show(folder)
    with pytest.raises(InputError, match="--if-missing"):
        create(folder, "t4")
    create(folder, "t4", if_missing=True)
    assert control.show(folder) == before


def test_an_interrupted_create_can_be_finished(folder):
    (folder / "simulator/node.json").unlink()
    (folder / UNFINISHED).touch()
    create(folder, "t4")
    assert smi(folder, "--query-gpu=name", "--format=csv,noheader") == (0, "Tesla T4\n")


@pytest.mark.parametrize(
    ("gpus", "message"),
    [("", "no GPU model"), ("h1000", "Choose from"), ("h100:x", "like h100:4"), ("h100:-1", "like"), ("t4:129", "128")],
)
def test_a_bad_list_of_gpus_creates_nothing(tmp_path, gpus, message):
    with pytest.raises(InputError, match=message):
        create(tmp_path / "new", gpus)
    assert not (tmp_path / "new").exists()


def test_the_kernel_files_describe_each_gpu(tmp_path):
    create(tmp_path, "h100:8")
    devices = sorted((tmp_path / "sys/bus/pci/devices").iterdir())
    assert [(device / "numa_node").read_text() for device in devices] == ["0\n"] * 4 + ["1\n"] * 4
    assert devices[0].resolve().parts[-3:] == ("pci0000:18", "0000:18:01.0", "0000:1a:00.0")
    drm_nodes = sorted(node.name for device in devices for node in (device / "drm").iterdir())
    assert (len(drm_nodes), drm_nodes) == (16, sorted(node.name for node in (tmp_path / "dev/dri").iterdir()))
    minors = dict(line.split() for line in (tmp_path / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines())
    assert len(set(minors.values())) == len(minors) == 2 + 8 * 15 * 9
    assert (minors["gpu0/gi0/access"], minors["gpu1/gi0/ci0/access"]) == ("3", "139")
    node = (tmp_path / "dev/nvidia7").stat()
    assert node.st_rdev == (os.makedev(195, 7) if stat.S_ISCHR(node.st_mode) else 0)


def test_the_libraries_load_and_answer_to_their_soname(folder):
    ctypes.CDLL(str(folder / LIBRARIES / "libnvidia-nvvm.so.580.105.08"))
    assert ctypes.CDLL("libnvidia-nvvm.so.4", mode=os.RTLD_NOLOAD)


def test_an_upgrade_renames_the_libraries_and_an_unload_takes_the_nodes(folder):
    sim("upgrade-driver", folder, "590.48.01")
    assert (folder / LIBRARIES / "libcuda.so").resolve().name == "libcuda.so.590.48.01"
    assert not list(folder.rglob("*580.105.08*"))
    assert "DRIVER version      : 590.48.01" in smi(folder, "--version")[1]
    sim("unload-driver", folder)
    assert smi(folder, "-L")[0] == 9
    assert not (folder / "proc/driver/nvidia").exists()
    assert "nvidia" not in (folder / "proc/devices").read_text()
    sim("load-driver", folder)
    assert smi(folder, "-L")[1].count("GPU-") == 3


def container(folder, root, *nodes):
    shutil.copytree(folder / "usr/bin", root / "usr/bin")
    shutil.copytree(folder / "lib", root / "lib")
    (root / "dev/nvidia-caps").mkdir(parents=True)
    for node in ("nvidiactl", *nodes):
        (root / "dev" / node).touch()
    return root


def test_a_container_sees_only_the_devices_whose_nodes_it_has(folder, tmp_path):
    control.mig(folder, 1, ["3g.40gb@4", "1c.4g.40gb", "2c.4g.40gb"])
    device = next(device for device in gpu(folder, 1)["migDevices"] if device["profile"] == "1c.4g.40gb")
    minors = dict(line.split() for line in (folder / "proc/driver/nvidia-caps/mig-minors").read_text().splitlines())
    instance = f"gpu1/gi{device['gpuInstance']}"
    keys = (f"{instance}/access", f"{instance}/ci{device['computeInstance']}/access")
    caps = [f"nvidia-caps/nvidia-cap{minors[key]}" for key in keys]
    parent = f"GPU 0: NVIDIA H100 80GB HBM3 (UUID: {gpu(folder, 1)['uuid']})\n"
    partition = f"  MIG 1c.4g.40gb  Device  0: (UUID: {device['uuid']})\n"
    assert smi(container(folder, tmp_path / "both", "nvidia1", *caps), "-L") == (0, parent + partition)
    assert smi(container(folder, tmp_path / "half", "nvidia1", caps[1]), "-L") == (0, parent)
    assert smi(container(folder, tmp_path / "none"), "-L") == (6, "No devices were found\n")
    assert smi(folder, "-L")[1].count("MIG-") == 3
    control.mig_off(folder, 1)
    assert "MIG-" not in smi(folder, "-L")[1]


def test_a_swapped_minor_leads_to_the_other_board(folder, tmp_path):
    listing, l4 = smi(folder, "-L"), gpu(folder, 2)["uuid"]
    control.swap_minors(folder, 0, 2)
    assert smi(folder, "-L") == listing
    assert smi(container(folder, tmp_path / "pod", "nvidia0"), "-L") == (0, f"GPU 0: NVIDIA L4 (UUID: {l4})\n")


def test_smi_records_settings_for_one_gpu_until_a_reboot(folder):
    uuid = gpu(folder, 2)["uuid"]
    assert smi(folder, "compute-policy", "-i", uuid, "--set-timeslice", "3")[0] == 0
    assert smi(folder, f"--id={uuid}", "-c", "EXCLUSIVE_PROCESS")[0] == 0
    assert "Timeslice      Long" in smi(folder, "compute-policy", "-i", uuid, "-l")[1]
    settings = [(one["timeSlice"], one["computeMode"]) for one in json.loads(sim("show", folder))["gpus"]]
    assert settings == [(0, "DEFAULT"), (0, "DEFAULT"), (3, "EXCLUSIVE_PROCESS")]
    assert control.settings_history(folder, 2) == [("time-slice", 3), ("compute-mode", 3)]
    sim("reboot", folder)
    assert (gpu(folder, 2)["timeSlice"], gpu(folder, 2)["computeMode"]) == (0, "DEFAULT")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("compute-policy -i 0 --set-timeslice 4", 2),
        ("compute-policy -i 0 --set-timeslice", 2),
        ("compute-policy -i 0 -l --set-timeslice 1", 2),
        ("compute-policy -i 0", 2),
        ("-i 0 --set-timeslice 1", 2),
        ("-i 0 -c FAST", 2),
        ("-i GPU-unknown -c 3", 6),
        ("-i * -c 3", 6),
        ("compute-policy -i 0 --set-timeslice 1", 3),
        ("-i 1 -c EXCLUSIVE_PROCESS", 3),
        ("-i 2 -c 3", 15),
    ],
)
def test_smi_refuses_and_changes_nothing(folder, arguments, status):
    control.set_time_slicing_supported(folder, 0, False)
    control.mig(folder, 1)
    control.lose(folder, 2)
    assert smi(folder, *arguments.split())[0] == status
    assert [control.settings_history(folder, minor) for minor in range(3)] == [[], [], []]


def test_sim_mig_finds_a_placement_for_any_order_of_profiles(folder):
    sim("mig", folder, 0, "1g.10gb", "2g.20gb", "4g.40gb")
    layout = [("4g.40gb", 0), ("2g.20gb", 4), ("1g.10gb", 6)]
    assert gpu(folder, 0)["migInstances"] == [{"profile": profile, "start": start} for profile, start in layout]
    sim("mig", folder, 0, "--off")
    assert (gpu(folder, 0)["migMode"], gpu(folder, 0)["migInstances"]) == (False, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mig 0 4g.40gb 4g.40gb", "do not fit"),
        ("mig 0 1g.10gb+me 1g.10gb+me", "do not fit"),
        ("mig 0 1g.5gb", "Choose from 1g.10gb"),
        ("mig 0 3g.40gb@1", "cannot start"),
        ("mig 0 4c.3g.40gb", "no compute instance"),
        ("mig 0 --off 1g.10gb", "Leave out"),
        ("mig 2 1g.10gb", "has no MIG"),
        ("xid 3 79", "from 0 to 2"),
        ("xid 0 0", "from 1 to 999"),
        ("xid 0 31 --start 0", "no instance"),
        ("fail BUSY", "IN_USE"),
        ("hang --call nvmlDeviceGetNmae", "nearest is nvmlDeviceGetName"),
        ("slow nan", "from 0 to"),
        ("readings 0 --utilization 101", "from 0 to 100"),
        ("upgrade-driver ../590", "no driver version"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(folder, arguments, message):
    before = control.show(folder)
    verb, *rest = arguments.split()
    with pytest.raises(InputError, match=message):
        sim(verb, folder, *rest)
    assert control.show(folder) == before


@pytest.fixture
def mps(folder):
    with tempfile.TemporaryDirectory(dir="/tmp") as pipe:  # a socket's path must be short
        devices = f"{gpu(folder, 2)['uuid']},0"
        env = {"CUDA_MPS_PIPE_DIRECTORY": pipe, "CUDA_MPS_LOG_DIRECTORY": pipe, "CUDA_VISIBLE_DEVICES": devices}

        def run(*options, commands=""):
            program = [folder / "usr/bin/nvidia-cuda-mps-control", *options]
            done = subprocess.run(program, input=commands, capture_output=True, text=True, env=env)
            return done.returncode, done.stdout + done.stderr

        yield run
        if daemon := gpu(folder, 2)["mps"]:
            os.kill(daemon["pid"], signal.SIGKILL)


def test_the_mps_daemon_keeps_good_settings_and_drops_bad_ones(folder, mps):
    assert mps(commands="get_server_list\n") == (1, "Cannot find MPS control daemon process\n")
    assert mps("-d", "-M") == (0, "")
    assert mps("-d") == (1, "An instance of this daemon is already running\n")
    dialogue = {
        "set_default_active_thread_percentage 50": "50.0\n",
        "set_default_active_thread_percentage 101": "50.0\n",
        "set_default_device_pinned_mem_limit 0 2048M": "",
        "set_default_device_pinned_mem_limit 1 12": "",
        "set_default_device_pinned_mem_limit 2 1G": "",
        "get_default_device_pinned_mem_limit 0": "2G\n",
        "bogus": 'Unknown command "bogus"\n',
    }
    assert mps(commands="\n".join(dialogue)) == (0, "".join(dialogue.values()))
    daemon = gpu(folder, 2)["mps"]
    assert (daemon["activeThreadPercentage"], daemon["multiUser"]) == (50, True)
    assert daemon["pinnedMemoryLimitsMiB"] == {gpu(folder, 2)["uuid"]: 2048}
    assert (gpu(folder, 0)["mps"], gpu(folder, 1)["mps"]) == (daemon, None)
    assert mps(commands="quit -t 1\n") == (0, "")
    assert gpu(folder, 2)["mps"] is None


def test_a_killed_or_rebooted_mps_daemon_is_gone_and_can_start_again(folder, mps):
    assert mps("-d") == (0, "")
    os.kill(gpu(folder, 2)["mps"]["pid"], signal.SIGKILL)
    wait_for(lambda: gpu(folder, 2)["mps"] is None)
    wait_for(lambda: mps("-d") == (0, ""))
    control.reboot(folder)
    assert gpu(folder, 2)["mps"] is None
    wait_for(lambda: mps(commands="get_server_list\n")[0] == 1)
