"""Checks grants by what the containers report, never by what dra-gpu reports."""

import contextlib
import fcntl
import time
from collections import Counter
from pathlib import Path

from dra_gpu.sim import control
from tests.cluster.manifests import with_host_folder

SCRIPT = (Path(__file__).parent / "workload.sh").read_text()
FINDINGS = ("held-twice", "wrong-count", "wrong-hardware", "reset-under-it")


class Verifier:
    def __init__(self, folder, gpus):
        self._folder, self._gpus = folder, gpus
        folder.mkdir()
        (folder / "journal").touch()
        for gpu in control.show(gpus)["gpus"]:
            (folder / f"uuid-{gpu['minor']}").write_text(gpu["uuid"])
        self._journal = (folder / "journal").open()
        self._unread = ""
        self.reported = Counter()  # by pod and report
        self.gpus_of, self.started_at, self.findings = {}, {}, []
        self.created_at, self.reset_at = {}, {}

    def watch(self, pod, kind, count, life, stubborn=False, gang=""):
        name = pod["metadata"]["name"]
        settings = {"NAME": name, "KIND": kind, "COUNT": count, "LIFE": life, "STUBBORN": "yes" if stubborn else ""}
        settings["GANG"] = gang
        (container,) = pod["spec"]["containers"]
        container["command"] = ["sh", "-c", SCRIPT.replace("$", "$$")]  # kubelet would expand $(...)
        container["env"] = [{"name": key, "value": str(value)} for key, value in settings.items()]
        self.created_at[name] = time.monotonic()
        with_host_folder(pod, self._folder, "/verifier")
        return with_host_folder(pod, self._gpus / "simulator/gpus", "/hardware")

    def let_finish(self, gang):
        (self._folder / gang).touch()

    def read(self):
        *lines, self._unread = (self._unread + self._journal.read()).split("\n")
        for name, word, *gpus in map(str.split, lines):
            self.reported[name, word] += 1
            self.gpus_of[name] = list(map(int, gpus))
            if word == "started":
                self.started_at.setdefault(name, time.monotonic())
            if word in FINDINGS and not (word == "wrong-hardware" and self._was_reset_under(name)):
                self.findings.append(f"{name}: {word} on GPUs {' '.join(gpus)}")

    @contextlib.contextmanager
    def keeping_pods_off(self, minor):
        """Yields whether no container has the GPU. If so, none gets past its first lines until the block ends."""
        with (self._folder / f"in-use-{minor}").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True
                self.reset_at[minor] = time.monotonic()

    def _was_reset_under(self, name):
        """A reset takes the partition from a pod that was prepared but had not started."""
        return any(self.reset_at.get(minor, 0) > self.created_at[name] for minor in self.gpus_of[name])
