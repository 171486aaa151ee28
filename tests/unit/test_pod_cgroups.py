"""From a process to its pod."""

import os
import subprocess
import sys

import pytest

from dra_gpu.core.kube.cgroups import pod_uid_of
from dra_gpu.node import processes

UID, OTHER = "3f6c1a2e-0b1c-4d5e-8f90-123456789abc", "77777777-0b1c-4d5e-8f90-123456789abc"
UNIT, OTHER_UNIT, STATIC = UID.replace("-", "_"), OTHER.replace("-", "_"), "0123456789abcdef" * 2
BURSTABLE = f"kubepods-burstable.slice/kubepods-burstable-pod{UNIT}.slice"


@pytest.mark.parametrize(
    ("path", "uid"),
    [
        (f"/kubepods/pod{UID}/c0ffee", UID),
        (f"/kubepods/besteffort/pod{UID}/c0ffee", UID),
        (f"/kubelet/kubepods/burstable/pod{UID}/c0ffee", UID),
        (f"/kubepods/burstable/pod{STATIC}/c0ffee", STATIC),
        (f"/kubepods.slice/kubepods-pod{UNIT}.slice/crio-c0ffee.scope/container", UID),
        (f"/kubepods.slice/{BURSTABLE}/cri-containerd-c0ffee.scope", UID),
        (f"/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{UNIT}.slice/cri-containerd-c0ffee.scope", UID),
        (f"/system.slice/containerd.service/kubepods-burstable-pod{UNIT}.slice:cri-containerd:c0ffee", UID),
        # As seen from another pod's cgroup namespace.
        (f"/../../../{BURSTABLE}/cri-containerd-c0ffee.scope", UID),
        (f"/../../pod{UID}/c0ffee", UID),
        (f"/../../../besteffort/pod{UID}/c0ffee", UID),
        # Groups whose names the pod, a container or a user has chosen.
        (f"/kubepods/pod{UID}/c0ffee/kubepods/pod{OTHER}/c0ffee", UID),
        (f"/kubepods.slice/{BURSTABLE}/crio-c0ffee.scope/kubepods.slice/kubepods-pod{OTHER_UNIT}.slice", UID),
        (f"/kubepods/pod{UID}/c0ffee/a\r1:cpu:/kubepods/pod{OTHER}", UID),
        (f"/system.slice/docker-c0ffee.scope/kubepods/pod{UID}/c0ffee", None),
        (f"/user.slice/user-1000.slice/user@1000.service/kubepods.slice/kubepods-pod{UNIT}.slice", None),
        (f"/batch/pod{UID}", None),
        (f"/kubepods/pod{UID}0", None),
        ("/system.slice/gdm.service", None),
        ("/", None),
    ],
)
def test_the_outermost_group_that_kubelet_named_decides(path, uid):
    assert pod_uid_of(f"0::{path}\n") == uid
    assert pod_uid_of(f"3:rdma:/\n2:cpu,cpuacct:{path}\n1:name=systemd:{path}\n0::/\n") == uid


def test_hierarchies_that_disagree_name_no_pod():
    assert pod_uid_of(f"2:cpu:/kubepods/pod{UID}/a\n1:memory:/kubepods/pod{OTHER}/a\n") is None


def test_a_real_process_has_a_start_and_a_program_until_it_ends(tmp_path):
    (program := tmp_path / "a) b").symlink_to(sys.executable)  # the name in /proc/PID/stat is not quoted
    script = "print(flush=True); input()"
    with subprocess.Popen([program, "-ISc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert int(processes.start_of(child.pid)) >= int(processes.start_of(os.getpid())) > 0
        assert processes.program_of(child.pid) == "a) b"
        child.kill()
    assert [read(child.pid) for read in (processes.start_of, processes.program_of, processes.pod_of)] == [None] * 3


@pytest.mark.parametrize(("status", "shared"), [("NSpid:\t4242\n", True), ("NSpid:\t4242\t7\n", False), (None, False)])
def test_one_pid_in_the_hosts_proc_means_the_hosts_namespace(tmp_path, status, shared):
    (tmp_path / "self").mkdir()
    if status:
        (tmp_path / "self/status").write_text(f"Name:\tpython\n{status}")
    assert processes.shares_pids_with(tmp_path) is shared
