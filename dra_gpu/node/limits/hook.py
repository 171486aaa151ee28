"""The CDI hook that holds a container back until its limit is set, and dra-gpu's side of the exchange with it.

The hook is a script for the host's own shell, so nothing is installed there. It names the container's cgroup and the
CDI device, in a folder that only root can reach. The size never passes through it.
"""

import contextlib
import functools
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.core.cdi.edits import ContainerEdits, Hook
from dra_gpu.node.cdi.programs import SYSTEM_PATH
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.files import disk_errors, names_in, read_text, replace_file, status_of

SHELL = "/bin/sh"
# Long enough for dra-gpu to restart, and well inside the two minutes that kubelet gives the runtime.
WAIT_SECONDS = 60
TIMEOUT_SECONDS = 100  # after which the runtime kills the hook
REQUEST, ANSWER, BELL = ".request", ".answer", "bell"


@dataclass(frozen=True)
class Request:
    name: str
    holder: str
    device: str  # its name in the CDI spec
    gpu_uuids: tuple[str, ...]
    cgroup: str  # from the root of the host's hierarchy


def missing_tool(host: Root) -> str | None:
    tools = {SHELL: host.file(SHELL)} | {
        name: host.first_file(SYSTEM_PATH.split(":"), name) for name in ("sleep", "rm")
    }
    if missing := [name for name, found in tools.items() if not found]:
        return f"`enforce: cgroup` runs a hook on the host, which lacks {' and '.join(missing)}. Use `enforce: mps`."
    return None


class LimitHook:
    def __init__(self, folder: Path, wait_seconds: int = WAIT_SECONDS) -> None:
        """`folder` has the same path on the host."""
        self._folder, self._wait_seconds = folder, wait_seconds
        self._bell: int | None = None

    def edits(self, holder: str, device: str, gpu_uuids: Iterable[str]) -> ContainerEdits:
        arguments = (str(self._folder), str(self._wait_seconds), holder, device, ",".join(sorted(gpu_uuids)))
        command = ("sh", "-c", _script(), "dra-gpu-limit", *arguments)
        hook = Hook(SHELL, command, (f"PATH={SYSTEM_PATH}",), "createRuntime", TIMEOUT_SECONDS)
        return ContainerEdits(hooks=(hook,))

    def make_folder(self) -> None:
        with disk_errors("write in", self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def listen(self, on_request: Callable[[], None]) -> None:
        """Idempotent. `on_request` is called from another thread. It only saves the wait for the next look."""
        path = self._folder / BELL
        found = status_of(path)
        if found and self._bell is not None and os.path.samestat(found, os.fstat(self._bell)):
            return
        self.make_folder()
        with disk_errors("write in", self._folder):
            if found and not stat.S_ISFIFO(found.st_mode):
                path.unlink()
            with contextlib.suppress(FileExistsError):
                os.mkfifo(path, 0o600)
            self._bell = bell = os.open(path, os.O_RDWR)

        def relay() -> None:
            while os.read(bell, 4096):
                on_request()

        threading.Thread(target=relay, name="limit hooks", daemon=True).start()

    def requests(self) -> Iterator[Request]:
        """Those that still wait. What a killed hook has left is removed."""
        for file in names_in(self._folder):
            path = self._folder / file
            if file != BELL and (found := status_of(path)) and time.time() - found.st_mtime > 2 * TIMEOUT_SECONDS:
                path.unlink(missing_ok=True)
            elif path.suffix == REQUEST and self.waits(path.stem):
                line, is_whole, _ = read_text(path).partition("\n")
                if is_whole and len(words := line.split(" ", 3)) == 4:
                    yield Request(path.stem, words[0], words[1], tuple(words[2].split(",")), words[3])

    def waits(self, name: str) -> bool:
        return bool(status_of(self._folder / f"{name}{REQUEST}")) and not status_of(self._folder / f"{name}{ANSWER}")

    def answer(self, request: Request, problem: str | None) -> None:
        if self.waits(request.name):  # the other instance may have been faster
            text = "ok" if problem is None else " ".join(problem.split())
            with disk_errors("write in", self._folder):
                replace_file(self._folder / f"{request.name}{ANSWER}", f"{text}\n".encode(), durable=False)


@functools.cache
def _script() -> str:
    """Without its comments, because each device of each spec has a copy."""
    lines = (line.strip() for line in Path(__file__).with_suffix(".sh").read_text().splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))
