"""Edits containerd's config and restarts it. Any step may be cut short, and the next run finishes or undoes it."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

from dra_gpu.core.cdi.containerd_config import (
    KEY,
    NEW_FILE,
    ConfigFile,
    differences,
    file_to_edit,
    refuse_generated,
    with_cdi,
)
from dra_gpu.core.cdi.runtimes import RuntimeSettings
from dra_gpu.core.codec import decode, encode
from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.containerd.service import Containerd, Service
from dra_gpu.node.files import disk_errors, read_bytes, replace_file, sync_folder
from dra_gpu.reconcile import Clock

# On the host. A copy beside the config could match one of its imports.
FOLDER = "/var/lib/dra-gpu/containerd"
BACKUP, RECORD = "config.toml.backup", "edit.json"
POLL_SECONDS = 0.2


class Cri(Protocol):
    """Each method raises TemporaryError while containerd does not answer."""

    def settings(self) -> RuntimeSettings: ...

    def running_pods(self) -> set[str]: ...

    def socket(self) -> Path: ...


@dataclass(frozen=True)
class Edit:
    """Recorded before the file is touched."""

    service: Service
    path: str
    table: str
    before: str | None  # None: there was no file
    after: str
    modified_ns: int  # the file's time before
    state: Literal["begun", "done", "failed"] = "begun"
    failure: str = ""


def last_edit(host: Root) -> Edit | None:
    content = read_bytes(host.here(f"{FOLDER}/{RECORD}"))
    try:
        return None if content is None else decode(Edit, json.loads(content))
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{FOLDER}/{RECORD} is damaged. Remove it. The original config is in {BACKUP}.") from None


@dataclass
class CdiSwitch:
    _containerd: Containerd
    _cri: Cri
    _clock: Clock
    _seconds: float  # for containerd to answer after a restart
    _say: Callable[[str], None]

    def enable(self, *, dry_run: bool = False, retry: bool = True) -> None:
        """Without `retry`, an edit that has failed is not tried again on the same file."""
        containerd = self._containerd
        with contextlib.nullcontext() if dry_run else self._locked():
            last = last_edit(self._containerd.host)
            if self._cri.settings().enable_cdi is not False:
                if last and last.state == "begun" and not dry_run:
                    self._record(replace(last, state="done"))
                self._say("CDI is on already. Nothing was changed.")
                return
            if last and last.state == "begun" and self._text(last.path) == last.after and not dry_run:
                self._put_back(last)
            edit = self._plan()
            if last and last.state == "failed" and last.before == edit.before and not retry:
                raise InputError(
                    f"this edit has failed here before, and is not tried again until {edit.path} changes: "
                    f"{last.failure}"
                )
            containerd.require_restartable()
            settings = containerd.dump()
            if dry_run:
                self._say(f'Would set {KEY} under [plugins."{edit.table}"] in {edit.path}, and restart containerd.')
                return
            self._apply(edit, settings)

    def restore(self, edit: Edit) -> None:
        with self._locked():
            if edit.state != "failed" or not self._answers():
                self._containerd.require_restartable()
                self._undo(edit)
            with disk_errors("remove", self._folder / RECORD):
                (self._folder / RECORD).unlink()
            self._say(f"dra-gpu's edit of {edit.path} is undone.")

    def _plan(self) -> Edit:
        refuse_generated(self._containerd.service.config, str(self._cri.socket()))
        files, started = self._containerd.files(), self._cri.socket().stat().st_mtime_ns
        file, table = file_to_edit(files)
        for each in files:
            if self._modified_ns(each.path) > started:
                # A restart would apply those changes too, and if they are bad, so would the way back.
                raise InputError(f"{each.path} has changed since containerd started. Restart containerd first.")
        after = with_cdi(file, table, True)
        return Edit(
            self._containerd.service, file.path, table, self._text(file.path), after, self._modified_ns(file.path)
        )

    def _apply(self, edit: Edit, settings: object) -> None:
        pods, restarted = self._cri.running_pods(), False
        if edit.before is not None:
            with disk_errors("write", self._folder / BACKUP):
                replace_file(self._folder / BACKUP, edit.before.encode(), durable=True, mode=0o600)
            self._say(f"Saved {edit.path} as {FOLDER}/{BACKUP}.")
        self._record(edit)
        try:
            self._write(edit.path, edit.after)
            changed = differences(settings, self._containerd.dump())
            if [key.rpartition(".")[2] for key in changed] != [KEY]:
                effect = f"would change {', '.join(changed[:5])}" if changed else "would have no effect"
                raise InputError(f"the edit {effect}, as `containerd config dump` shows.")
            self._say(f"Set {KEY} = true in {edit.path}. Restarting containerd.")
            restarted = True
            self._restart(cdi_on=True)
            left = self._cri.running_pods() & pods
            if pods and not left:
                raise TemporaryError("containerd came back without any of the pods that it was running.")
        except DraGpuError as error:
            raise type(error)(f"{error} {self._roll_back(edit, str(error), restarted)}") from error
        self._record(replace(edit, state="done"))
        self._say(f"containerd has CDI on. Of the {len(pods)} pods that it ran before, {len(left)} still run.")

    def _roll_back(self, edit: Edit, failure: str, restarted: bool) -> str:
        try:
            self._put_back(edit)
            with contextlib.suppress(TemporaryError):  # containerd matters more than a full disk
                self._record(replace(edit, state="failed", failure=failure))
            if restarted:
                self._restart()
        except DraGpuError as error:
            remedy = f"Remove {edit.path}" if edit.before is None else f"Check {edit.path} against {FOLDER}/{BACKUP}"
            return f"The way back has failed too: {error} {remedy}, and restart containerd by hand."
        return f"{edit.path} is as it was, and containerd {'runs with it again' if restarted else 'was not restarted'}."

    def _undo(self, edit: Edit) -> None:
        """What others have changed in the file since then stays."""
        text = self._text(edit.path)
        if text == edit.after:
            self._put_back(edit)
        elif text is not None and text != edit.before:
            old = ConfigFile(edit.path, edit.before or NEW_FILE).table(edit.table) or {}
            self._write(edit.path, with_cdi(ConfigFile(edit.path, text), edit.table, old.get(KEY)))
        try:
            self._containerd.dump()
        except InputError as error:
            raise InputError(f"{error} It was not restarted. Correct that, and run this again.") from error
        self._restart()

    def _restart(self, *, cdi_on: bool = False) -> None:
        self._containerd.restart()
        deadline = self._clock.monotonic() + self._seconds
        while True:
            problem = "containerd does not answer"
            with contextlib.suppress(TemporaryError):
                if self._answers():
                    if not cdi_on or self._cri.settings().enable_cdi:
                        return
                    problem = "containerd still has CDI off"
            if self._clock.monotonic() >= deadline:
                raise TemporaryError(f"{problem} {self._seconds:g} s after its restart. See its log on the node.")
            self._clock.sleep(POLL_SECONDS)

    def _answers(self) -> bool:
        with contextlib.suppress(TemporaryError):
            self._cri.running_pods()
            return True
        return False

    def _put_back(self, edit: Edit) -> None:
        here = self._containerd.host.here(edit.path)
        if self._text(edit.path) == edit.before:
            return
        with disk_errors("restore", here):
            if edit.before is None:
                here.unlink()
            else:
                self._write(edit.path, edit.before)
                os.utime(here, ns=(edit.modified_ns, edit.modified_ns))

    def _write(self, path: str, text: str) -> None:
        """Keeps the file's owner, mode and SELinux label."""
        here = self._containerd.host.here(path)
        draft = here.with_name(f".{here.name}.dra-gpu")
        try:
            here.parent.mkdir(parents=True, exist_ok=True)
            with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                if here.exists():
                    shutil.copystat(here, draft)
                    os.chown(draft, here.stat().st_uid, here.stat().st_gid)
                else:
                    draft.chmod(0o644)
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(here)
            sync_folder(here.parent)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise TemporaryError(
                f"cannot write {path}: {error.strerror}. If it comes with the node's image, turn CDI on there."
            ) from error

    def _text(self, path: str) -> str | None:
        return self._containerd.read(path).text if self._containerd.host.entry(path) else None

    def _modified_ns(self, path: str) -> int:
        host = self._containerd.host
        return host.here(path).stat().st_mtime_ns if host.entry(path) else 0

    @property
    def _folder(self) -> Path:
        return self._containerd.host.here(FOLDER)

    def _record(self, edit: Edit) -> None:
        with disk_errors("write", self._folder / RECORD):  # a config may hold a registry's password
            replace_file(self._folder / RECORD, json.dumps(encode(edit)).encode(), durable=True, mode=0o600)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with disk_errors("write in", self._folder):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("a")
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TemporaryError("another dra-gpu is editing containerd's config. Wait for it to end.") from None
            yield
