"""A long-running program on the node."""

import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import IO

from dra_gpu.sim.cluster.host import ClusterError


class Process:
    """It can be started again and again, and all its runs write to one log."""

    def __init__(self, name: str, log_file: Path, spawn: Callable[[IO[bytes]], subprocess.Popen[str]]) -> None:
        self.name = name
        self.log_file = log_file
        self._spawn = spawn
        self._child: subprocess.Popen[str] | None = None
        self._wanted = False

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def crashed(self) -> bool:
        """Whether it has ended without being stopped or killed."""
        return self._wanted and not self.running

    @property
    def exit_status(self) -> int | None:
        return self._started().poll()

    @property
    def pid(self) -> int:
        """As the machine counts, not the node."""
        return self._started().pid

    def start(self) -> None:
        if not self.running:
            with self.log_file.open("ab") as log:
                self._child = self._spawn(log)
            self._wanted = True

    def send(self, number: signal.Signals) -> None:
        self._started().send_signal(number)

    def stop(self, seconds: float = 60) -> int:
        """Send SIGTERM and return the exit status."""
        self._wanted = False
        self.send(signal.SIGTERM)
        self.send(signal.SIGCONT)
        return self._started().wait(seconds)

    def kill(self) -> None:
        self._wanted = False
        if self._child:
            self._child.kill()
            self._child.wait()

    def restart(self) -> None:
        self.kill()
        self.start()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def log_tail(self, lines: int = 20) -> str:
        return "\n".join(line[:600] for line in self.log().splitlines()[-lines:])

    def _started(self) -> subprocess.Popen[str]:
        if self._child is None:
            raise ClusterError(f"{self.name} has not been started")
        return self._child
