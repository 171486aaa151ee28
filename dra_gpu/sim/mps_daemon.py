"""The simulated MPS control daemon: a real process with a control socket, whose settings `sim show` prints."""

import contextlib
import fcntl
import itertools
import os
import selectors
import signal
import socket
import sys
from pathlib import Path

from dra_gpu.sim.mps_commands import Settings
from dra_gpu.sim.mps_records import Record
from dra_gpu.sim.store import Store

# Assumed: 535 is known to lack the option.
FIRST_MULTI_USER_DRIVER = 570
# How soon a daemon notices that its machine has rebooted or been removed.
POLL_SECONDS = 0.5
LONGEST_COMMAND = 4096
END_OF_ANSWER = b"\0"


def visible_devices(store: Store, setting: str | None) -> list[str]:
    """As in CUDA, the list ends at the first entry that names nothing."""
    gpus = [board.uuid for board in store.node().present]
    if setting is None:
        return gpus
    names = {str(index): uuid for index, uuid in enumerate(gpus)} | {uuid: uuid for uuid in gpus}
    names |= {c.uuid: c.uuid for uuid in gpus for _, c in store.gpu(uuid).mig_devices}
    return [names[name] for name in itertools.takewhile(lambda name: name in names, setting.split(","))]


class Daemon:
    def __init__(self, store: Store, pipe: Path, multi_user: bool) -> None:
        self._store, self._pipe, self._multi_user = store, pipe, multi_user
        self._driver_loads = store.node().driver_loads
        self._settings = Settings(visible_devices(store, os.environ.get("CUDA_VISIBLE_DEVICES")))
        self._settings.set_thread_percentage(os.environ.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", ""))
        self._log = Path(os.environ.get("CUDA_MPS_LOG_DIRECTORY", "/var/log/nvidia-mps")) / "control.log"
        self._pid_file = pipe / "nvidia-cuda-mps-control.pid"
        self._selector = selectors.DefaultSelector()
        self._listener = socket.socket(socket.AF_UNIX)
        pipe.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(pipe / "control_lock", os.O_RDONLY | os.O_CREAT, 0o666)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit("An instance of this daemon is already running")
        self._record = Record(store)

    def listen(self) -> None:
        control = self._pipe / "control"
        control.unlink(missing_ok=True)
        self._listener.bind(str(control))
        control.chmod(0o666)
        self._pid_file.write_text(f"{os.getpid()}\n")
        self._save()
        self._listener.listen()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._note(f"Starting control daemon using socket {control}")

    def serve(self) -> None:
        """The socket stays behind afterwards, as the real one does."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            while self._machine_is_up():
                for key, _ in self._selector.select(POLL_SECONDS):
                    if key.fileobj is self._listener:
                        self._accept()
                        break  # the other events may be of the connection that was dropped
                    if self._handle(*key.data):
                        return
        finally:
            self._record.remove()
            self._pid_file.unlink(missing_ok=True)
            self._listener.close()
            os.close(self._lock)

    def _accept(self) -> None:
        """Like the daemon of driver 550.163.01, it takes commands from the newest connection alone."""
        for key in list(self._selector.get_map().values()):
            if key.fileobj is not self._listener:
                self._selector.unregister(key.fileobj)
                key.data[0].close()
        connection = self._listener.accept()[0]
        self._selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))

    def _machine_is_up(self) -> bool:
        try:
            return self._store.node().driver_loads == self._driver_loads
        except FileNotFoundError:
            return False

    def _handle(self, connection: socket.socket, unread: bytearray) -> bool:
        """Returns whether it was told to quit."""
        try:
            received = connection.recv(LONGEST_COMMAND)
        except OSError:
            received = b""
        *lines, unread[:] = (unread + received).split(b"\n")
        for line in lines:
            command = line.decode(errors="replace").replace("\0", "")
            self._note(f"Cmd:{command}")
            answer = self._settings.execute(command)
            self._save()
            with contextlib.suppress(OSError):
                connection.sendall((f"{answer}\n" if answer else "").encode() + END_OF_ANSWER)
            if command.split()[:1] == ["quit"]:
                return True
        if not received or len(unread) > LONGEST_COMMAND:
            self._selector.unregister(connection)
            connection.close()
        return False

    def _save(self) -> None:
        settings = self._settings
        self._record.write(
            {
                "pid": os.getpid(),
                "devices": settings.devices,
                "activeThreadPercentage": settings.thread_percentage,
                "pinnedMemoryLimitsMiB": settings.memory_limits_mib,
                "multiUser": self._multi_user,
            }
        )

    def _note(self, text: str) -> None:
        with contextlib.suppress(OSError), self._log.open("a") as log:
            log.write(f"[Control {os.getpid()}] {text}\n")


def run(folder: Path, pipe: Path, *, background: bool, multi_user: bool) -> None:
    store = Store(folder)
    try:
        if multi_user and store.node().driver_branch < FIRST_MULTI_USER_DRIVER:
            sys.exit("This driver's nvidia-cuda-mps-control has no option -M.")
        started = _fork() if background else None
        daemon = Daemon(store, pipe, multi_user)
        daemon.listen()
    except OSError as error:
        sys.exit(f"Cannot start the MPS control daemon in {pipe}: {error}")
    if started is not None:
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nothing, stream)
        os.write(started, b"!")
    daemon.serve()


def _fork() -> int:
    """The parent exits, with success, once the child writes to the descriptor that this returns."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os._exit(0 if os.read(reader, 1) else 1)
    os.setsid()
    return writer
