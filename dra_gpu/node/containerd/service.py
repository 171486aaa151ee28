"""The running containerd: its config files, what it makes of them, and how it is restarted."""

import contextlib
import os
import posixpath
import re
import socket
import struct
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dra_gpu.core.cdi.containerd_config import NEW_FILE, ConfigFile
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.node.cdi.programs import SYSTEM_PATH, run_program
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.files import disk_errors, read_bytes

DEFAULT_CONFIG = "/etc/containerd/config.toml"
DUMP_SECONDS = 30
# systemd gives a service 90 s to stop, and as long to start.
RESTART_SECONDS = 200
LARGEST_FILE = 2**20
BY_HAND = "Give the command that restarts it with --restart-command (containerd.restartCommand in the chart)."


@dataclass(frozen=True)
class Service:
    """How containerd runs, in the host's paths. It is stored, so that the way back needs no running containerd."""

    socket: str
    program: str
    config: str
    unit: str | None = None  # its systemd service
    restart_command: str | None = None


def process_behind(socket_path: Path) -> Path:
    """The folder in /proc of the process that listens there."""
    with disk_errors("ask who listens at", socket_path), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(socket_path))
        pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if pid == 0:
        raise InputError("containerd's process cannot be seen from here. Run this on the host, or with hostPID.")
    return Path(f"/proc/{pid}")


def service_of(process: Path, socket_on_host: str, restart_command: str | None) -> Service:
    with disk_errors("read", process):
        words = os.fsdecode((process / "cmdline").read_bytes())
        program, folder = (str((process / name).readlink()) for name in ("exe", "cwd"))
        units = re.findall(r"/([^/\n]+\.service)$", (process / "cgroup").read_text(), re.MULTILINE)
    flag = re.search(r"\0--?(?:c|config)[\0=]([^\0]+)", words)
    config = posixpath.join(folder, flag[1]) if flag else DEFAULT_CONFIG
    unit = next((unit for unit in units if "containerd" in unit), None)
    # After an upgrade of its package, the file at that path is the one that a restart runs.
    return Service(socket_on_host, program.removesuffix(" (deleted)"), config, unit, restart_command)


@dataclass(frozen=True)
class Containerd:
    host: Root
    service: Service

    def files(self) -> list[ConfigFile]:
        """In the order in which containerd loads them. A main file that is missing stands as the one we would make."""
        if not posixpath.basename(self.service.program).startswith("containerd"):
            raise InputError(
                f"the socket belongs to {self.service.program}, so containerd's config is unknown. Edit it by hand."
            )
        if (main := self.host.resolve(self.service.config)) is None:
            folder = self.host.resolve(posixpath.dirname(self.service.config)) or posixpath.dirname(self.service.config)
            if self.host.entry(path := posixpath.join(folder, posixpath.basename(self.service.config))):
                raise InputError(f"{self.service.config} is a link that leads nowhere. Remove it, or correct it.")
            return [ConfigFile(path, NEW_FILE)]
        files: dict[str, ConfigFile] = {}
        pending = [(self.service.config, main)]
        for named, path in pending:
            if named not in files:
                files[named] = file = self.read(path)
                for pattern in file.imports:
                    matches = self._matches(posixpath.normpath(posixpath.join(posixpath.dirname(named), pattern)))
                    pending += [(match, found) for match in matches if (found := self.host.file(match))]
        return list(files.values())

    def read(self, path: str) -> ConfigFile:
        content = read_bytes(self.host.here(path), LARGEST_FILE + 1) or b""
        if len(content) > LARGEST_FILE:
            raise InputError(f"{path} has more than 1 MiB, which is too large to be containerd's config.")
        try:
            return ConfigFile(path, content.decode())
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8, as TOML must be. Save it so, and restart containerd.") from None

    def dump(self) -> dict[str, Any]:
        """The settings that it would start with now."""
        config = self.service.config
        words = ["--config", config, "config", "dump"] if self.host.resolve(config) else ["config", "default"]
        status, output = self._run([self.service.program, "--log-level=error", *words], DUMP_SECONDS)
        if status == 0:
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return tomllib.loads(re.sub(r"(?m)^time=.*$", "", output))  # its warnings come before the flag counts
        raise InputError(f"containerd cannot load {self.service.config}: {_summary(output)}.")

    def require_restartable(self) -> None:
        if self.service.restart_command:
            return
        if self.service.unit is None:
            raise InputError(f"containerd is not a systemd service of its own. {BY_HAND}")
        status, mode = self._run(["systemctl", "show", "--property=KillMode", self.service.unit], DUMP_SECONDS)
        if status:
            raise InputError(f"systemctl cannot be asked about {self.service.unit}: {_summary(mode)}. {BY_HAND}")
        if mode.rpartition("=")[2] not in ("process", "none"):
            raise InputError(
                f"{self.service.unit} has {_summary(mode)}, so a restart would end every container. "
                "Set KillMode=process, as containerd's own unit does."
            )

    def restart(self) -> None:
        if self.service.restart_command:
            # A daemon that the command starts must not keep our pipe open.
            command = ["sh", "-c", f"exec >/dev/null 2>&1\n{self.service.restart_command}"]
        else:
            assert self.service.unit
            self._run(
                ["systemctl", "reset-failed", self.service.unit], DUMP_SECONDS
            )  # or its limit on starts could refuse
            command = ["systemctl", "restart", self.service.unit]
        status, output = self._run(command, RESTART_SECONDS)
        if status:
            said = f": {_summary(output)}" if output else ""
            raise TemporaryError(f"the command that restarts containerd exited with {status}{said}.")

    def _run(self, command: Sequence[str], seconds: float) -> tuple[int, str]:
        enter = [] if self.host.here() == Path("/") else ["chroot", str(self.host.here())]
        env = {"PATH": f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}".lstrip(":"), "SYSTEMD_IGNORE_CHROOT": "1"}
        return run_program([*enter, *command], seconds, env)

    def _matches(self, pattern: str) -> list[str]:
        if "*" not in pattern:
            return [pattern]
        found = [""]
        for part in filter(None, pattern.split("/")):
            found = [f"{folder}/{name}" for folder in found for name in self.host.names(folder or "/", part)]
        return found


def _summary(output: str) -> str:
    return " ".join(output.split())[-300:].rstrip(".")
