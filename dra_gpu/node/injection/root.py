"""Another system's file tree, in which an absolute link means a place in that tree."""

import fnmatch
import os
import stat
from collections.abc import Iterable
from pathlib import Path

MAX_LINKS = 40  # the kernel's limit


class Root:
    """Takes and returns paths as the tree's own system spells them, such as `/usr/bin/nvidia-smi`."""

    def __init__(self, here: Path, on_host: Path | None = None) -> None:
        self._here = here
        self._on_host = on_host or here

    def here(self, path: str = "/") -> Path:
        """Where this process finds a resolved path."""
        return self._here / path.lstrip("/")

    def on_host(self, path: str = "/") -> str:
        """Where the container runtime finds a resolved path."""
        return str(self._on_host / path.lstrip("/"))

    def resolve(self, path: str) -> str | None:
        """The path without links, or None if it leads nowhere."""
        done, links = "", 0
        ahead = path.split("/")[::-1]
        while ahead:
            part = ahead.pop()
            if part == "..":
                done = done.rpartition("/")[0]
            elif part not in ("", "."):
                candidate = f"{self._here}{done}/{part}"
                try:
                    target = str(Path(candidate).readlink()) if stat.S_ISLNK(os.lstat(candidate).st_mode) else None
                except (OSError, ValueError):
                    return None
                if target is None:
                    done += f"/{part}"
                elif (links := links + 1) > MAX_LINKS:
                    return None
                else:
                    done = "" if target.startswith("/") else done
                    ahead += target.split("/")[::-1]
        return done or "/"

    def file(self, path: str) -> str | None:
        resolved = self.resolve(path)
        return resolved if resolved and self.here(resolved).is_file() else None

    def folder(self, path: str) -> str | None:
        resolved = self.resolve(path)
        return resolved if resolved and self.here(resolved).is_dir() else None

    def first_file(self, folders: Iterable[str], name: str) -> str | None:
        return next(filter(None, (self.file(f"{folder}/{name}") for folder in folders)), None)

    def names(self, folder: str, pattern: str = "*") -> list[str]:
        resolved = self.resolve(folder)
        try:
            found = os.listdir(self.here(resolved)) if resolved else []  # noqa: PTH208
        except OSError:
            return []
        return sorted(fnmatch.filter(found, pattern))


def read_text(path: Path) -> str:
    """The content of a kernel file, or nothing if this kernel has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
