"""One run of the driver root's nvidia-cuda-mps-control."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from dra_gpu.core.errors import TemporaryError
from dra_gpu.node.cdi.libraries import find_libraries, installed_version
from dra_gpu.node.cdi.programs import MODPROBE_SECONDS, SYSTEM_PATH, require_program, run_nvidia_smi, run_program
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.cdi.search import find_nvml, find_program
from dra_gpu.node.files import HostError, status_of
from dra_gpu.node.mps import mounts
from dra_gpu.node.mps.control import POLL_SECONDS
from dra_gpu.node.mps.protocol import MpsDaemon

CONTROL = "nvidia-cuda-mps-control"
SERVER = "nvidia-cuda-mps-server"
GET_THREADS = "get_default_active_thread_percentage"
WORKSPACE_PREFIX = "dra-gpu-mps-"
START_SECONDS = 30
COMMAND_SECONDS = 10
# How long clients get to finish. When a daemon is stopped, its clients' containers have normally ended.
QUIT_SECONDS = 3


class ControlProcess:
    """After `close`, nothing of the daemon is left but its folder."""

    def __init__(self, driver_root: Path, daemon: MpsDaemon, home: Path) -> None:
        self._driver_root, self._daemon, self._home = driver_root, daemon, home
        self._program = require_program(driver_root, CONTROL, "MPS")
        self._process: subprocess.Popen[bytes] | None = None
        # Directly in /tmp, because a socket's path may have 108 bytes at most.
        self._workspace = Path(tempfile.mkdtemp(prefix=WORKSPACE_PREFIX, dir="/tmp"))
        self._env = {
            "PATH": f"{self._workspace / 'driver'}:{SYSTEM_PATH}",
            "LD_LIBRARY_PATH": str(self._workspace / "driver"),
            "CUDA_VISIBLE_DEVICES": ",".join(daemon.devices),
            "CUDA_MPS_PIPE_DIRECTORY": str(self._workspace / "link"),
            "CUDA_MPS_LOG_DIRECTORY": str(self._workspace / "log"),
        }

    def close(self) -> None:
        try:
            if self._process:
                self._stop(self._process)
        finally:
            shutil.rmtree(self._workspace, ignore_errors=True)

    def start(self, wanted: Callable[[], bool]) -> None:
        """Return once the daemon listens and has confirmed its limits."""
        remove_old_workspace(self._home)
        (self._home / "workspace").symlink_to(self._workspace)
        self._fill_workspace()
        self._make_device_nodes()
        _empty(self._home / "pipe")
        launcher = [sys.executable, "-I", "-S", mounts.__file__, str(os.getpid()), self._home, self._workspace]
        options = ["-f", "-M"] if self._daemon.multi_user else ["-f"]
        command = [*map(str, launcher), str(self._program), *options]
        self._process = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True)
        deadline = time.monotonic() + START_SECONDS
        while self.problem() or self._send(GET_THREADS)[0]:
            if self._ended():
                hint = " This NVIDIA driver may be too old for multiUser." if self._daemon.multi_user else ""
                raise TemporaryError(f"{CONTROL} ended at once.{hint} Its message is in the log of the MPS pod.")
            if time.monotonic() > deadline or not wanted():
                raise TemporaryError(f"{CONTROL} did not come up. See the log of the MPS pod.")
            time.sleep(POLL_SECONDS)
        self._apply_limits()

    def problem(self) -> str | None:
        if self._ended():
            return f"{CONTROL} has ended"
        try:
            return None if status_of(self._home / "pipe/control") else f"{CONTROL} has lost its socket"
        except HostError:
            return None  # a restart would end its clients' work

    def _ended(self) -> bool:
        """Leaves the process unreaped, so that its ID still names its group when `_stop` signals that."""
        flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
        return self._process is None or os.waitid(os.P_PID, self._process.pid, flags) is not None

    def _fill_workspace(self) -> None:
        """Link only NVIDIA's files: the driver root's library folder may hold a libc that does not suit our loader."""
        root = Root(self._driver_root)
        version = installed_version(root)
        if version is None:
            raise TemporaryError(
                f"{find_nvml(self._driver_root)} has no version in its name. Reinstall the NVIDIA driver."
            )
        libraries = find_libraries(root, version).files
        links = {f"driver/{name}": root.here(file) for name, file in libraries.items() if "/" not in name}
        if server := find_program(root, SERVER):
            links[f"driver/{SERVER}"] = root.here(server)
        links["link"] = self._home / "pipe"
        for folder in ("", "driver", "log", "pipe"):
            (self._workspace / folder).mkdir(exist_ok=True)
            (self._workspace / folder).chmod(0o755)
        for name, target in links.items():
            (self._workspace / name).symlink_to(target)

    def _make_device_nodes(self) -> None:
        """Our pod's /dev lacks newer nodes, which a server that is not root cannot create. These programs do."""
        root = Root(self._driver_root)
        with contextlib.suppress(TemporaryError):
            run_nvidia_smi(self._driver_root, "-L")
        if not Path("/dev/nvidia-uvm").exists() and (modprobe := find_program(root, "nvidia-modprobe")):
            with contextlib.suppress(TemporaryError):
                run_program([root.here(modprobe), "-u", "-c=0"], MODPROBE_SECONDS)

    def _apply_limits(self) -> None:
        """Each limit is read back, because the daemon silently ignores a bad value."""
        daemon = self._daemon
        if percentage := daemon.thread_percentage:
            self._ask(f"set_default_active_thread_percentage {percentage}")
            answer = self._ask(GET_THREADS)
            _confirm(re.search(rf"^{percentage}(\.0*)?$", answer, re.MULTILINE), f"{percentage}% of threads", answer)
        # By position in CUDA_VISIBLE_DEVICES: driver 535 ignores a limit that names a UUID.
        for position, device in enumerate(daemon.devices):
            if mib := daemon.memory_limits_mib.get(device):
                self._ask(f"set_default_device_pinned_mem_limit {position} {mib}M")
                answer = self._ask(f"get_default_device_pinned_mem_limit {position}")
                _confirm(_shows_mebibytes(answer, mib), f"{mib} MiB on {device}", answer)
        if percentage or daemon.memory_limits_mib:
            # After a restart, a client may have been quick enough to get a server without the limits.
            for server in re.findall(r"^\d+$", self._ask("get_server_list"), re.MULTILINE):
                self._ask(f"shutdown_server {server} -f")

    def _ask(self, command: str) -> str:
        """The answer, followed by the thread percentage. `command` must be safe to repeat.

        The daemon drops a connection for a newer one, which any client can open, and the program may then succeed
        and print nothing. Some commands have no answer, so a second one shows that the first was carried out.
        """
        deadline = time.monotonic() + COMMAND_SECONDS
        while True:
            status, answer = self._send(f"{command}\n{GET_THREADS}")
            if not status and re.search(r"^\d+(\.\d*)?$", answer, re.MULTILINE):
                return answer
            if self._ended() or time.monotonic() > deadline:
                raise TemporaryError(f"{CONTROL} failed at `{command}`: {answer[:200]!r}. See the log of the MPS pod.")
            time.sleep(POLL_SECONDS)

    def _send(self, command: str) -> tuple[int, str]:
        return run_program([self._program], COMMAND_SECONDS, self._env, f"{command}\n")

    def _stop(self, process: subprocess.Popen[bytes]) -> None:
        if not self.problem():
            with contextlib.suppress(TemporaryError):
                self._send(f"quit -t {QUIT_SECONDS}")
        elif not self._ended():
            os.kill(process.pid, signal.SIGTERM)
        deadline = time.monotonic() + QUIT_SECONDS
        while not self._ended() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group includes its servers
        process.wait()


def remove_old_workspace(home: Path) -> None:
    """Remove the workspace that a killed supervisor left behind."""
    link = home / "workspace"
    if link.is_symlink():
        if link.readlink().name.startswith(WORKSPACE_PREFIX):
            shutil.rmtree(link.readlink(), ignore_errors=True)
        link.unlink()


def _confirm(accepted: object, limit: str, answer: str) -> None:
    if not accepted:
        reported = answer.splitlines()[0][:200]
        raise TemporaryError(
            f"{CONTROL} did not take the limit of {limit}; it reports {reported!r}. Update the NVIDIA driver, "
            "or leave this limit out."
        )


def _shows_mebibytes(answer: str, mib: int) -> bool:
    """The daemon answers in whole units, rounded down: 1500M reads back as 1G."""
    forms = [f"{mib}M", *([f"{mib // 1024}G"] if mib >= 1024 else [])]
    return any(line.removesuffix("B") in forms for line in answer.splitlines())


def _empty(folder: Path) -> None:
    """Clients can write here, and the daemon would follow a link of theirs. The folder stays: they have it mounted."""
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
