"""Container edits for the driver and for each GPU."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dra_gpu.core.edits import ContainerEdits, Extras
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu import Gpu, Inventory
from dra_gpu.node.injection.driver_files import DriverFiles, find_driver_files, ipc_mounts, storage_mounts
from dra_gpu.node.injection.hooks import HookChoice, choose_hook, hook_files
from dra_gpu.node.injection.libraries import installed_version
from dra_gpu.node.injection.nodes import UVM, Nodes
from dra_gpu.node.injection.programs import load_uvm
from dra_gpu.node.injection.root import Root
from dra_gpu.node.injection.search import find_nvml
from dra_gpu.node.machine import Machine

NO_EXTRAS = Extras()
# A file this fresh may have changed while it was being searched for, so the search is not trusted a second time.
SETTLING_NANOSECONDS = 1_000_000_000
# A hook program that did not answer may only have been slow.
HOOK_RETRY_SECONDS = 300

Stamps = tuple[tuple[int, int, int] | None, ...]


@dataclass(frozen=True)
class _Search:
    version: str
    files: DriverFiles
    sources: tuple[Path, ...]
    stamps: Stamps


class Injector:
    """Safe to call from any thread."""

    def __init__(
        self, machine: Machine, hooks: str = "auto", extras: Extras = NO_EXTRAS, dev_root: Path | None = None
    ) -> None:
        if hooks not in ("auto", "none") and not hooks.startswith("/"):
            raise InputError(f"hooks is {hooks!r}. Write auto, none, or the absolute path of nvidia-cdi-hook.")
        self._machine, self._hook_setting, self._extras, self._dev_root = machine, hooks, extras, dev_root
        self._root = Root(machine.driver_root, machine.host_driver_root)
        self._host = Root(machine.host_root, Path("/"))
        self._lock = threading.Lock()
        self._search: _Search | None = None
        self._hook: tuple[object, float, HookChoice] | None = None

    def common(self, inventory: Inventory) -> ContainerEdits:
        """What every GPU container gets. Raises TemporaryError if CUDA could not work with it."""
        files = self._files(inventory.driver_version)
        hook = self._hook_choice().program
        env = [
            # CUDA images say `all`, and NVIDIA's runtime, where it is installed, would obey.
            "NVIDIA_VISIBLE_DEVICES=void",
            f"NVIDIA_CTK_LIBCUDA_DIR={':'.join(files.library_folders)}",
        ]
        if hook is None:
            # Triton otherwise asks the ld cache, which only a hook can update.
            env.append(f"TRITON_LIBCUDA_PATH={files.library_folders[0]}")
        mounts = files.mounts + ipc_mounts(self._root) + (storage_mounts(self._root) if self._extras.gds else ())
        hooks = hook.for_driver(files, inventory.driver_version) if hook else ()
        nodes = self._nodes()
        return ContainerEdits(tuple(env), (), mounts, hooks) + self._control(nodes) + nodes.extras(self._extras)

    def device(self, gpu: Gpu, instance_ids: tuple[int, int] | None) -> ContainerEdits:
        """The nodes of a GPU, or of the partition with these GPU instance and compute instance IDs."""
        return self._nodes().gpu(gpu, instance_ids)

    def for_gpus(self, gpus: Sequence[Gpu]) -> ContainerEdits:
        """The application profile, which shows EGL and Vulkan only the container's GPUs.

        Only a hook sees all the claims of a container. A mounted profile would hide the GPUs of the other claims.
        """
        hook = self._hook_choice().program
        return ContainerEdits(hooks=hook.for_application_profile() if hook and gpus else ())

    def describe(self) -> Mapping[str, str]:
        """Never fails and changes nothing. The key `problem` is there when `common` would fail."""
        nodes = self._nodes()
        facts = {"driver_root": self._root.on_host(), "device_nodes": nodes.root.on_host("/dev")}
        problems = []
        try:
            facts["nvml"] = str(find_nvml(self._machine.driver_root))
            if version := installed_version(self._root):
                files = self._files(version)
                facts["driver_version"] = version
                facts["library_folders"] = ", ".join(files.libraries.folders)
                facts["libraries"] = str(len(set(files.libraries.files.values())))
                facts["mounts"] = str(len(files.mounts))
            nodes.control()
            nodes.extras(self._extras)
        except TemporaryError as error:
            problems.append(str(error))
        try:
            facts["hooks"] = self._hook_choice().reason
        except TemporaryError as error:
            facts["hooks"] = "unusable"
            problems.append(str(error))
        return facts | ({"problem": " ".join(problems)} if problems else {})

    def _nodes(self) -> Nodes:
        return Nodes(self._machine, self._dev_root)

    def _control(self, nodes: Nodes) -> ContainerEdits:
        # Loading it also loads the kernel driver, which an administrator may just have removed.
        if nodes.major(UVM) is None and (self._machine.proc / "driver/nvidia/version").exists():
            load_uvm(self._root)
        return nodes.control()

    def _files(self, version: str) -> DriverFiles:
        with self._lock:
            known = self._search
            if known and known.version == version and known.stamps == _stamps(known.sources):
                return known.files
            started = time.time_ns()
            files = find_driver_files(self._machine, version)
            sources = tuple(map(self._root.here, files.sources))
            stamps = _stamps(sources)
            settled = all(stamp and abs(started - stamp[2]) > SETTLING_NANOSECONDS for stamp in stamps)
            self._search = _Search(version, files, sources, stamps) if settled else None
            return files

    def _hook_choice(self) -> HookChoice:
        found = hook_files(self._host, self._hook_setting)
        key = (found, _stamps(map(self._host.here, found.values())))
        with self._lock:
            if self._hook:
                known_key, made, choice = self._hook
                if known_key == key and (choice.program or time.monotonic() < made + HOOK_RETRY_SECONDS):
                    return choice
            choice = choose_hook(self._host, self._hook_setting)
            self._hook = (key, time.monotonic(), choice)
            return choice


def _stamps(paths: Iterable[Path]) -> Stamps:
    return tuple(map(_stamp, paths))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_mtime_ns
