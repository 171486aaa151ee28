"""Keeps the desired MPS control daemons running. Each has its own thread, so one's failure affects no other."""

import contextlib
import fcntl
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import structlog

from dra_gpu.core.errors import DraGpuError, TemporaryError
from dra_gpu.node.driver_root import current_driver_root
from dra_gpu.node.files import replace_file, status_of
from dra_gpu.node.machine import Machine
from dra_gpu.node.mps.mounts import mount_shared_memory, unmount
from dra_gpu.node.mps.process import ControlProcess, remove_old_workspace
from dra_gpu.node.mps.protocol import MpsDaemon, MpsFolder
from dra_gpu.node.mps.selinux import label_for_containers

POLL_SECONDS = 0.1
FIRST_RETRY_SECONDS = 0.2
LAST_RETRY_SECONDS = 4.0  # well inside the time that `MpsControl.ensure` waits for a new attempt

log = structlog.get_logger()


def supervise(machine: Machine, path: Path, stopping: threading.Event) -> None:
    """Run until `stopping` is set. The folders of desired daemons stay, since containers have them mounted."""
    folder = MpsFolder(path)
    threads: dict[str, threading.Thread] = {}
    with _sole_supervisor(folder, stopping):
        problem = None
        while not stopping.is_set():
            threads = {name: thread for name, thread in threads.items() if thread.is_alive()}
            try:
                for name in (folder.desired_names() | folder.existing_names()) - threads.keys():
                    runner = _DaemonRunner(machine, folder, name, stopping)
                    thread = threading.Thread(target=runner.run, name=name)
                    thread.start()
                    threads[name] = thread
            except (TemporaryError, RuntimeError) as error:  # a refused thread must not end the running daemons
                if str(error) != problem:
                    problem = str(error)
                    log.error("cannot start the MPS daemons that are wanted", error=problem)
            stopping.wait(POLL_SECONDS)
        for thread in threads.values():
            thread.join()


@contextlib.contextmanager
def _sole_supervisor(folder: MpsFolder, stopping: threading.Event) -> Iterator[None]:
    try:
        folder.daemons.mkdir(parents=True, exist_ok=True)
        lock = folder.lock.open("a")
    except OSError as error:
        raise TemporaryError(
            f"cannot use {folder.lock.parent}: {error.strerror}. Mount kubelet's plugins folder writable, "
            "and name it with --kubelet-plugins-directory-path."
        ) from error
    with lock:
        tries = 0
        while not stopping.is_set():
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                tries += 1
                if tries == 2:  # the first failure may have been `MpsControl.available` testing the lock
                    log.info("waiting for another MPS supervisor to end")
                stopping.wait(POLL_SECONDS)
            else:
                log.info("supervising MPS daemons", folder=str(folder.lock.parent))
                break
        yield


class _DaemonRunner:
    def __init__(self, machine: Machine, folder: MpsFolder, name: str, stopping: threading.Event) -> None:
        self._machine, self._stopping = machine, stopping
        self._desired_file, self._home = folder.desired_file(name), folder.daemon(name)
        self._log = log.bind(daemon=name)
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._problem: str | None = None

    def run(self) -> None:
        while not self._stopping.is_set():
            daemon = None
            try:
                daemon = self._desired()
                if daemon is None:
                    self._clear()
                    return
                self._serve(daemon)
            except (DraGpuError, OSError) as error:
                self._report(daemon, str(error))
                self._pause(daemon)

    def _desired(self) -> MpsDaemon | None:
        try:
            return MpsDaemon.from_json(self._desired_file.read_bytes())
        except FileNotFoundError:
            return None

    def _is_desired(self, daemon: MpsDaemon | None) -> bool:
        """A file that cannot be read counts as unchanged."""
        try:
            return not self._stopping.is_set() and self._desired() == daemon
        except (DraGpuError, OSError):
            return not self._stopping.is_set()

    def _serve(self, daemon: MpsDaemon) -> None:
        self._make_home()
        # `MpsControl.remove` waits for us only once the folder exists, so check that it has not just run.
        if not self._is_desired(daemon):
            return
        with contextlib.closing(ControlProcess(current_driver_root(self._machine), daemon, self._home)) as process:
            process.start(lambda: self._is_desired(daemon))
            with (self._home / "ready").open("w") as ready:
                ready.write(daemon.digest())
                ready.flush()
                fcntl.flock(ready, fcntl.LOCK_EX)
                (self._home / "error").unlink(missing_ok=True)
                self._log.info("MPS daemon runs", devices=",".join(daemon.devices))
                self._problem, started = None, time.monotonic()
                while self._is_desired(daemon):
                    if problem := process.problem():
                        self._log.warning("restarting the MPS daemon", reason=problem)
                        break
                    self._stopping.wait(POLL_SECONDS)
        if time.monotonic() > started + LAST_RETRY_SECONDS:
            self._retry_seconds = FIRST_RETRY_SECONDS
        self._pause(daemon)

    def _make_home(self) -> None:
        for name, mode in (("pipe", 0o755), ("shm", 0o1777)):
            (self._home / name).mkdir(parents=True, exist_ok=True)
            (self._home / name).chmod(mode)
        if not mount_shared_memory(self._home / "shm") and self._problem is None:
            self._log.warning(
                "MPS shared memory is on disk. Run privileged, and mount the plugins folder with "
                "mountPropagation: Bidirectional."
            )
        for name in "pipe", "shm":  # after the mount, because the tmpfs has a label of its own
            label_for_containers(self._machine, self._home / name)

    def _clear(self) -> None:
        if status_of(self._home):
            remove_old_workspace(self._home)
            unmount(self._home / "shm")
            shutil.rmtree(self._home)
            self._log.info("MPS daemon removed")

    def _report(self, daemon: MpsDaemon | None, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._log.error("MPS daemon failed", error=problem)
        if daemon:
            with contextlib.suppress(OSError):  # the time tells `MpsControl.ensure` that this is a new attempt
                content = f"{daemon.digest()} {time.time_ns()}\n{problem}"
                replace_file(self._home / "error", content.encode(), durable=False)

    def _pause(self, daemon: MpsDaemon | None) -> None:
        deadline = time.monotonic() + self._retry_seconds
        while time.monotonic() < deadline and self._is_desired(daemon):
            self._stopping.wait(POLL_SECONDS)
        self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
