"""Another client of the NVIDIA driver, in a process of its own. `Client.ask` calls a function of this file there."""

import contextlib
import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pynvml

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.cdi.search import CUDA, find_nvml, library_files
from dra_gpu.node.cuda.api import Error
from dra_gpu.node.cuda.launch import Cuda
from dra_gpu.node.cuda.usage import in_use
from dra_gpu.sim import control
from dra_gpu.sim.library import load

CLONE_NEWPID, CLONE_NEWUSER = 0x20000000, 0x10000000
DRIVER_ROOT = Path(os.environ.get("NVIDIA_DRIVER_ROOT", "/"))
SIMULATOR = os.environ.get("DRA_GPU_SIMULATE")
_held = []


class Client(contextlib.AbstractContextManager):
    def __init__(self):
        command, pipe = [sys.executable, "-m", "tests.gpu.client"], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2])

    def ask(self, function, *arguments):
        print(json.dumps([function.__name__, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __exit__(self, *_):
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        self._process.stdout.close()


def _answer(function, *arguments):
    """An error is an answer too."""
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        return f"error: {error}"


def _gpu(uuid):
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


def leave_pid_namespace():
    """A new process answers from here on. As in a pod without hostPID, it sees no other."""
    libc = ctypes.CDLL(None)
    if libc.unshare(CLONE_NEWPID) and libc.unshare(CLONE_NEWPID | CLONE_NEWUSER):
        return False
    if os.fork():
        os.wait()
        os._exit(0)
    return True


def start(flags=0):
    pynvml.nvmlLib = load(Path(SIMULATOR)) if SIMULATOR else ctypes.CDLL(str(find_nvml(DRIVER_ROOT)))
    pynvml.nvmlInitWithFlags(flags)
    return pynvml.nvmlDeviceGetCount()


def open_gpu_nodes():
    return sorted(path for path in in_use() if re.fullmatch(r"/dev/nvidia\d+", path))


def query(function, uuid, *arguments):
    return getattr(pynvml, function)(_gpu(uuid), *arguments)


def processes(uuid):
    return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(_gpu(uuid))]


def used_memory(uuid):
    return pynvml.nvmlDeviceGetMemoryInfo(_gpu(uuid), pynvml.nvmlMemory_v2).used


def fabric(uuid):
    info = pynvml.c_nvmlGpuFabricInfo_t()
    pynvml.nvmlDeviceGetGpuFabricInfo(_gpu(uuid), ctypes.byref(info))
    return {"state": info.state, "status": info.status}


def remapped_rows(uuid):
    ids = [getattr(pynvml, f"NVML_FI_DEV_REMAPPED_{name}") for name in ("COR", "UNC", "PENDING", "FAILURE")]
    statuses = [field.nvmlReturn for field in pynvml.nvmlDeviceGetFieldValues(_gpu(uuid), ids)]
    return {"query": _answer(pynvml.nvmlDeviceGetRemappedRows, _gpu(uuid)), "statuses of the fields": statuses}


def mig_devices(uuid):
    """Their UUIDs. It asks about each as a monitor would."""
    found = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(_gpu(uuid))):
        with contextlib.suppress(pynvml.NVMLError):
            device = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(_gpu(uuid), index)
            found.append(pynvml.nvmlDeviceGetUUID(device))
            pynvml.nvmlDeviceGetMemoryInfo(device)
    return found


def keep_a_context(uuid):
    """Returns this process's ID, or None if the kernel's result was wrong."""
    os.environ.update(CUDA_VISIBLE_DEVICES=uuid, CUDA_CACHE_DISABLE="1")
    root = Root(DRIVER_ROOT)
    for name in (CUDA, "libnvidia-ptxjitcompiler.so.1"):
        _held.append(ctypes.CDLL(str(root.here(next(library_files(root, name))))))
    cuda = Cuda(_held[0], lambda call: None)
    (device,) = cuda.devices().values()
    return None if cuda.count_wrong_values(device) else os.getpid()


def join_cgroup(path):
    Path(path, "cgroup.procs").write_text(str(os.getpid()))


def allocate(uuid, mib):
    """In a context of its own. Returns CUDA's code."""
    if SIMULATOR:
        try:
            control.add_process(Path(SIMULATOR), uuid, os.getpid(), memory_mib=mib)
        except TemporaryError:
            return Error.OUT_OF_MEMORY
        control.remove_processes(Path(SIMULATOR), uuid, os.getpid())
        return 0
    assert _held or keep_a_context(uuid)
    return _held[0].cuMemAlloc_v2(ctypes.byref(ctypes.c_ulonglong()), ctypes.c_size_t(mib << 20))


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints must not pass for a reply
    for line in sys.stdin:
        name, *given = json.loads(line)
        print(json.dumps(_answer(globals()[name], *given)), file=replies, flush=True)
