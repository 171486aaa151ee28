"""Running the driver root's programs from our own image, with no shell on either side."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.cdi.search import PROGRAM_FOLDERS, find_nvml, find_program, is_elf
from dra_gpu.node.files import PASSING, HostError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A process that is stuck in the kernel driver ignores even SIGKILL, and must not block its caller.
KILL_SECONDS = 1
MODPROBE_SECONDS = 15
# Without persistence mode it first wakes every GPU, at a second or more each. Kubelet waits 45 s for a prepare.
NVIDIA_SMI_SECONDS = 20


def require_program(driver_root: Path, name: str, purpose: str) -> Path:
    root = Root(driver_root)
    if found := find_program(root, name):
        return root.here(found)
    raise TemporaryError(_not_found(driver_root, name, purpose))


def missing_program(driver_root: Path, name: str, purpose: str) -> str | None:
    """The error that `require_program` would raise."""
    return None if find_program(Root(driver_root), name) else _not_found(driver_root, name, purpose)


def _not_found(driver_root: Path, name: str, purpose: str) -> str:
    return (
        f"{purpose} needs {name}, which is not under {driver_root}. Install the NVIDIA driver package that has it. "
        f"Searched {', '.join(PROGRAM_FOLDERS)}."
    )


def run_program(
    command: Sequence[str | Path],
    seconds: float,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    inherit: Sequence[int] = (),
) -> tuple[int, str]:
    """The exit status, and all that was printed. None of this process's environment is passed on.

    Of its file descriptors, the program gets those in `inherit`.
    """
    try:
        process = subprocess.Popen(
            command,
            env={"PATH": SYSTEM_PATH, "LC_ALL": "C", **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            pass_fds=inherit,
        )
    except OSError as error:
        if error.errno in PASSING:
            raise HostError("run", command[0], error) from error
        raise TemporaryError(
            f"cannot run {command[0]}: {error.strerror}. It must be executable, and built for this machine."
        ) from error
    try:
        output = process.communicate(stdin, timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=KILL_SECONDS)
        raise TemporaryError(
            f"{command[0]} did not answer in {seconds:g} s. Look for NVIDIA errors in the node's kernel log."
        ) from None
    return process.returncode, output.strip()


def run_nvidia_smi(
    driver_root: Path, *arguments: str, seconds: float | None = None, inherit: Sequence[int] = ()
) -> tuple[int, str]:
    program = require_program(driver_root, "nvidia-smi", "this setting")
    nvml = find_nvml(driver_root)
    # Only that one library: its folder may also hold the host's libc, which does not go with our loader.
    env = {"LD_PRELOAD": str(nvml)} if is_elf(nvml) and is_elf(program) else {}
    return run_program([program, *arguments], seconds or NVIDIA_SMI_SECONDS, env, inherit=inherit)


def summary(output: str) -> str:
    return " ".join(output.split())[:400].rstrip(".") or "it printed nothing"


def load_uvm(root: Root) -> None:
    """Try to load nvidia-uvm, which on a fresh boot waits for the first CUDA program."""
    program = find_program(root, "nvidia-modprobe")
    if program is None:
        return
    command: list[str | Path] = [root.here(program)]
    if root.here() != Path("/") and find_program(root, "modprobe") and os.geteuid() == 0:
        # It calls modprobe, which needs the modules, and makes the nodes in /dev: all are the driver root's.
        command = ["chroot", root.here(), program]
    run_program([*command, "-u", "-c=0"], MODPROBE_SECONDS)
