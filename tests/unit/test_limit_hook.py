"""The hook's script under the shells that hosts have, and the simulator's rules for limits."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pynvml
import pytest

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.limits.hook import LimitHook, missing_tool
from dra_gpu.node.nvml import memory_limits
from dra_gpu.sim import control
from dra_gpu.sim.library import load
from tests.memory_limits import CgroupTree, create_limitable, limits_on
from tests.waiting import wait_for

MEMBERSHIP = Path("/proc/self/cgroup").read_text().splitlines() if Path("/proc/self/cgroup").exists() else []
OWN_CGROUP = next((line[3:] for line in MEMBERSHIP if line.startswith("0::")), None)
# Annotations can come from the pod.
STATE = {"ociVersion": "1.2.0", "id": "c", "pid": os.getpid(), "annotations": {"pid": "1", "x": '"pid":1,'}}
needs_v2 = pytest.mark.skipif(OWN_CGROUP is None, reason="this process is in no cgroup v2")


def start_hook(hook, state, shell="sh"):
    (edit,) = hook.edits("holder", "device", ["GPU-b", "GPU-a"]).hooks
    hook.make_folder()
    env, pipe = dict(each.split("=") for each in edit.env), subprocess.PIPE
    process = subprocess.Popen(edit.args, executable=shutil.which(shell), env=env, stdin=pipe, stderr=pipe, text=True)
    process.stdin.write(state)
    process.stdin.close()
    return process


def outcome(process):
    with process:
        return process.stderr.read(), process.wait()


@needs_v2
@pytest.mark.parametrize("shell", [name for name in ("dash", "bash", "busybox") if shutil.which(name)])
@pytest.mark.parametrize(("indent", "problem"), [(None, None), (2, "two\nlines, `id` and $HOME.")])
def test_the_hook_names_its_cgroup_and_ends_as_it_is_told(tmp_path, shell, indent, problem):
    hook, rung = LimitHook(folder := tmp_path / "a folder's name"), threading.Event()
    hook.listen(rung.set)
    process = start_hook(hook, json.dumps(STATE, indent=indent), shell)
    wait_for(rung.is_set, "the bell")
    (request,) = hook.requests()
    assert (request.holder, request.device, request.gpu_uuids) == ("holder", "device", ("GPU-a", "GPU-b"))
    assert request.cgroup == OWN_CGROUP and process.poll() is None
    hook.answer(request, problem)
    printed, status = outcome(process)
    assert (printed.partition(": ")[2], status) == (("two lines, `id` and $HOME.\n", 1) if problem else ("", 0))
    assert [path.name for path in folder.iterdir()] == ["bell"] and folder.stat().st_mode & 0o077 == 0


@needs_v2
@pytest.mark.parametrize(("state", "reason"), [(STATE, "did not answer in 0 s"), ({"id": "c"}, "did not name")])
def test_the_hook_fails_without_an_answer(tmp_path, state, reason):
    printed, status = outcome(start_hook(LimitHook(tmp_path, wait_seconds=0), json.dumps(state)))
    assert status == 1 and reason in printed and not list(tmp_path.iterdir())


def test_a_host_without_a_shell_is_told(tmp_path):
    assert "lacks /bin/sh and sleep and rm" in missing_tool(Root(tmp_path)) and missing_tool(Root("/")) is None


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    cgroups = CgroupTree(folder := create_limitable(tmp_path / "gpus", "l4:1"))
    monkeypatch.setattr(pynvml, "nvmlLib", library := load(folder))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    pynvml.nvmlInit()

    def limit(cgroup, mib):
        handle, path = pynvml.nvmlDeviceGetHandleByIndex(0), str(cgroups.root / cgroup[1:])
        return memory_limits.set_limits(handle, {path: mib and mib << 20}).get(path, "")

    cgroups.limit = limit
    yield cgroups
    library.close()


def refuses(gpu, *allocation):
    try:
        gpu.allocate(*allocation)
    except TemporaryError:
        return True
    return False


@pytest.mark.parametrize("dmem", [False, True], ids=["misc", "dmem"])
def test_limits_nest_only_under_dmem_and_only_dmem_notices_a_missing_controller(gpu, dmem):
    if dmem:
        gpu.use_dmem()
    leaf, bare = gpu.make("/pod/leaf"), gpu.make("/other/bare", enabled="cpu")
    assert gpu.limit("/pod", 100) == gpu.limit(leaf, 200) == ""
    assert refuses(gpu, leaf, 1001, 201) and refuses(gpu, leaf, 1001, 150) is dmem
    assert ("NOT_FOUND" in gpu.limit(bare, 100)) is dmem
    assert not refuses(gpu, bare, 1002, 5000)


def test_the_simulators_refusals(gpu):
    leaf = gpu.make("/leaf")
    assert "NOT_SUPPORTED" in gpu.limit("/", 100) and "OPERATING_SYSTEM" in gpu.limit("/missing", 100)
    assert "INVALID_ARGUMENT" in gpu.limit(leaf, 1 << 20)
    gpu.allocate(leaf, 1001, 500)  # before the limit, so it is never charged
    assert gpu.limit(leaf, 100) == "" and not refuses(gpu, leaf, 1002, 100)
    assert "INVALID_ARGUMENT" in gpu.limit(leaf, 99)
    assert gpu.limit(leaf, None) == "" and limits_on(gpu.folder) == {}


def test_a_limit_that_reads_back_otherwise_is_not_confirmed(gpu, monkeypatch):
    assert gpu.limit(gpu.make("/pod"), 100) == ""
    monkeypatch.setattr(pynvml, "nvmlDeviceSetMemoryLimits_v1", lambda device, limits: None)
    assert "was given 52428800 bytes and reports 104857600" in gpu.limit("/pod", 50)


def test_without_persistence_mode_limits_end_with_the_gpus_last_client(gpu):
    control.set_persistence(gpu.folder, False)
    assert "needs persistence mode" in gpu.limit(gpu.make("/pod"), 100) and limits_on(gpu.folder) == {"/pod": 100}
    pynvml.nvmlShutdown()
    pynvml.nvmlInit()
    assert limits_on(gpu.folder) == {}
