"""MpsControl and the supervisor together, with the simulator's control program."""

import contextlib
import errno
import os
import signal
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.node.machine import Machine
from dra_gpu.node.mps import control as mps
from dra_gpu.node.mps.control import MpsControl, client_limits
from dra_gpu.node.mps.protocol import MpsDaemon, MpsFolder
from dra_gpu.node.mps.selinux import label_for_containers
from dra_gpu.sim import control
from dra_gpu.sim.create import create
from tests.mps_node import MpsNode
from tests.waiting import wait_for

UUID = "GPU-11111111-2222-3333-4444-555555555555"
PATIENCE = 90


class Node(MpsNode):
    def __init__(self, folder):
        self.root = folder / "gpus"
        create(self.root, "h100:3")
        self.program = self.root / "usr/bin/nvidia-cuda-mps-control"
        self.uuids = [control.uuid_of(self.root, minor) for minor in range(3)]
        super().__init__(folder, "--simulate", self.root)

    def served(self):
        return [gpu["minor"] for gpu in control.show(self.root)["gpus"] if gpu["mps"]]

    def ensure(self, daemon):
        self.control.ensure(daemon, PATIENCE)

    def threads(self, name):
        return self.ask(self.program, name, "get_default_active_thread_percentage").strip()


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path).start()
    yield node
    node.close()


def test_daemons_run_with_their_limits_until_each_is_removed(node):
    left_by_nvidia = node.folder / "0b1f6c1e-8f0a-4c57-9d0e-5a1c2b3d4e5f-1a2b3/pipe"
    left_by_nvidia.mkdir(parents=True)
    pair = MpsDaemon("pair", (node.uuids[2], node.uuids[0]), 25, {node.uuids[0]: 2048}, multi_user=True)
    node.ensure(pair)
    node.ensure(MpsDaemon("single", (node.uuids[1],), 0))
    assert (node.served(), node.desired()) == ([0, 1, 2], {"pair", "single"})
    assert (node.threads("pair"), node.threads("single")) == ("25.0", "100.0")
    assert node.ask(node.program, "pair", "get_default_device_pinned_mem_limit 1").strip() in ("2G", "2048M")

    # As after a restart of dra-gpu.
    pids, inode = node.daemon_pids(), (node.folder / "wishes/pair.json").stat().st_ino
    MpsControl(node.folder).ensure(pair, timeout=0)
    assert (node.daemon_pids(), (node.folder / "wishes/pair.json").stat().st_ino) == (pids, inode)

    for _ in range(2):
        node.control.remove("pair", PATIENCE)
        assert (node.served(), node.desired()) == ([1], {"single"})
    assert [entry.name for entry in (node.folder / "daemons").iterdir()] == ["single"]
    assert left_by_nvidia.exists()


def test_a_daemon_comes_back_in_the_folders_that_its_clients_have_mounted(node):
    def folders():
        return [os.stat(mount.host_path)[1:3] for mount in node.control.edits("a").mounts]  # noqa: PTH116

    daemon = MpsDaemon("a", (node.uuids[0],), 30)
    node.ensure(daemon)
    before, (first,) = folders(), node.daemon_pids()
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: node.threads("a") == "30.0", "a restart after a crash", every=0.3)

    node.ensure(daemon)
    (node.folder / "daemons/a/pipe/control").unlink()
    wait_for(lambda: node.threads("a") == "30.0", "a restart after a client removed the socket", every=0.3)

    workspace = (node.folder / "daemons/a/workspace").readlink()
    node.process.kill()
    node.process.wait()
    wait_for(lambda: node.served() == [], "the daemon to end with its supervisor")
    with pytest.raises(TemporaryError, match=r"mps\.enabled"):
        node.ensure(daemon)
    node.start().ensure(replace(daemon, thread_percentage=60))
    assert (node.threads("a"), folders()) == ("60.0", before)
    assert not workspace.exists()


def test_a_daemon_that_cannot_start_says_why_and_harms_no_other(node):
    node.ensure(MpsDaemon("sound", (node.uuids[0],)))
    pids, daemon = node.daemon_pids(), MpsDaemon("a", (node.uuids[1],))
    (node.folder / "wishes/damaged.json").write_text("{")
    (node.folder / "wishes/sound.json").write_text("")
    aside = node.program.rename(node.program.with_name("aside"))
    with pytest.raises(TemporaryError, match=r"did not start: MPS needs nvidia-cuda-mps-control.*Install"):
        node.ensure(daemon)
    assert node.daemon_pids() == pids
    aside.rename(node.program)
    wait_for(lambda: node.served() == [0, 1], "a retry")
    node.ensure(daemon)


def test_a_daemon_that_drops_a_limit_is_not_handed_out(node):
    real = node.program.read_text().replace('exec "$python"', '[ $# = 0 ] && { sed "s/^set_.*//" | "$0" -; exit; }\n@')
    node.program.write_text(real.replace("@", '[ "$1" = - ] && shift\nexec "$python"', 1))
    with pytest.raises(TemporaryError, match="did not take the limit of 25% of threads"):
        node.ensure(MpsDaemon("a", (node.uuids[0],), 25))


@pytest.mark.parametrize("status", [0, 1])
def test_commands_that_are_dropped_for_those_of_a_client_are_repeated(node, tmp_path, status):
    """Both ends were seen with the program of driver 550.163.01."""
    script = node.program.read_text()
    drop_each_once = f"""[ $# = 0 ] && {{
        commands=$(cat)
        mkdir "{tmp_path}/$(echo "$commands" | cksum)" 2>/dev/null && exit {status}
        echo "$commands" | "$0" -
        exit
    }}
    [ "$1" = - ] && shift
    exec "$python\""""
    node.program.write_text(script.replace('exec "$python"', drop_each_once, 1))
    node.ensure(MpsDaemon("a", (node.uuids[0],), 25, {node.uuids[0]: 900}))
    served = control.show(node.root)["gpus"][0]["mps"]
    assert (served["activeThreadPercentage"], list(served["pinnedMemoryLimitsMiB"].values())) == (25, [900])


def test_the_simulated_daemon_drops_a_connection_for_a_newer_one(node, monkeypatch):
    node.ensure(MpsDaemon("a", (node.uuids[0],)))
    monkeypatch.chdir(node.folder / "daemons/a/pipe")  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as older:
        older.settimeout(PATIENCE)
        older.connect("control")
        assert node.threads("a") == "100.0"
        assert older.recv(1) == b""


def test_removal_needs_neither_a_supervisor_nor_disk_space(node, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    node.ensure(MpsDaemon("a", (node.uuids[0],)))
    monkeypatch.setattr(mps, "replace_file", disk_full)
    with pytest.raises(TemporaryError, match="No space left"):
        node.ensure(MpsDaemon("b", (node.uuids[1],)))
    assert node.stop() == 0
    assert (node.served(), node.control.available(), node.desired()) == ([], False, {"a"})
    node.control.remove("a", timeout=0)
    assert node.desired() == set()


def test_without_a_supervisor_nothing_is_written(tmp_path):
    unserved = MpsControl(tmp_path / "mps")
    with pytest.raises(TemporaryError, match=r"mps\.enabled=true"):
        unserved.ensure(MpsDaemon("a", (UUID,)))
    unserved.remove("a")
    assert (MpsFolder(tmp_path / "mps").desired_names(), list(tmp_path.iterdir())) == (set(), [])


@pytest.mark.parametrize(
    "change",
    [
        {"name": "../a"},
        {"name": "a\n"},
        {"devices": ()},
        {"devices": (UUID, UUID)},
        {"devices": (f"{UUID}\nquit",)},
        {"devices": (f"{UUID},0",)},
        {"thread_percentage": 101},
        {"thread_percentage": "50\nquit"},
        {"thread_percentage": True},
        {"memory_limits_mib": {UUID: 0}},
        {"memory_limits_mib": {UUID: "1M\nquit"}},
        {"memory_limits_mib": {"0": 1}},
    ],
    ids=repr,
)
def test_bad_settings_are_refused_on_both_sides(tmp_path, change):
    daemon = replace(MpsDaemon("a", (UUID,)), **change)
    with pytest.raises(InputError):
        MpsControl(tmp_path).ensure(daemon)
    with pytest.raises(InputError):
        MpsDaemon.from_json(daemon.to_json())


def test_what_a_client_gets(tmp_path):
    edits = MpsControl(tmp_path).edits("a") + client_limits(25, 1024)
    assert edits.env == (
        "CUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps",
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=25",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=1024M",
    )
    assert [mount.container_path for mount in edits.mounts if "rw" in mount.options] == ["/tmp/nvidia-mps", "/dev/shm"]
    assert client_limits(None, None).env == client_limits(0, None).env == ()


def label_of(path):
    return os.getxattr(path, "security.selinux").rstrip(b"\0") if "security.selinux" in os.listxattr(path) else None


@pytest.mark.skipif(os.geteuid() != 0 or Path("/sys/fs/selinux").exists(), reason="it needs root, and no real policy")
def test_with_selinux_the_folders_of_clients_get_the_label_of_containers(node):
    def labels(name):
        node.ensure(MpsDaemon(name, (node.uuids[len(node.served())],)))
        return [label_of(mount.host_path) for mount in node.control.edits(name).mounts]

    assert labels("without") == [None, None]
    (node.root / "sys/fs/selinux").mkdir(parents=True)
    assert labels("with") == [b"system_u:object_r:container_file_t:s0"] * 2


@pytest.mark.parametrize(
    ("enforce", "code", "stops"), [("1", errno.EACCES, True), ("0", errno.EACCES, False), ("1", errno.EINVAL, False)]
)
def test_a_refused_label_stops_a_daemon_only_if_its_clients_would_be_denied(
    tmp_path, monkeypatch, enforce, code, stops
):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "setxattr", refuse)
    (tmp_path / "host/sys/fs/selinux").mkdir(parents=True)
    (tmp_path / "host/sys/fs/selinux/enforce").write_text(enforce)
    machine = Machine(tmp_path, tmp_path, tmp_path / "host", sys=tmp_path / "host/sys")
    with pytest.raises(TemporaryError, match=r"SELinux.*privileged") if stops else contextlib.nullcontext():
        label_for_containers(machine, tmp_path)
