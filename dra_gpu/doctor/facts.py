"""What more than one check needs to know about the node. Each fact is read once."""

import errno
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import DraGpuError, InputError
from dra_gpu.core.gpu.bus import BusGpu
from dra_gpu.core.gpu.naming import assign_numbers
from dra_gpu.core.kube.node_status import ANNOTATION
from dra_gpu.core.kube.objects import Json, Node, node_from
from dra_gpu.core.view import Features
from dra_gpu.daemon.instance import Instance
from dra_gpu.daemon.settings import Settings
from dra_gpu.explain.snapshot import read_report
from dra_gpu.kube.client import ApiError, Client
from dra_gpu.kube.features import probe
from dra_gpu.kubelet.runtime import Runtime
from dra_gpu.node.cdi.injector import Injector
from dra_gpu.node.cdi.nodes import CONTROL, Nodes
from dra_gpu.node.cdi.root import Root
from dra_gpu.node.config_source import ConfigSource
from dra_gpu.node.files import read_text
from dra_gpu.node.gpu.discovery import closed_discovery
from dra_gpu.node.gpu.examination import examine, stored_state, why_closed
from dra_gpu.node.gpu.names import FILE_NAME, read_numbers
from dra_gpu.node.gpu.state import GpuState, HardwareState
from dra_gpu.node.ledger.locks import Locks
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Limits
from dra_gpu.node.vfio.bus import read_bus_once


class NodeFacts:
    """A fact that could not be read holds the error instead."""

    def __init__(self, machine: Machine, settings: Settings, *, node_is_named: bool) -> None:
        self.machine, self.settings = machine, settings
        self.node_is_named = node_is_named  # otherwise its name is guessed from the host's
        self.ledger_folder = settings.state_folder / "ledger"
        self.host = Root(machine.host_root)
        self.runtime = Runtime(machine.host_root, settings.runtime_socket, settings.cdi_root)

    @cached_property
    def client(self) -> Client | DraGpuError:
        try:
            return Client.connect(self.settings.kubeconfig)
        except DraGpuError as error:
            return error

    @cached_property
    def node(self) -> Node | DraGpuError:
        if isinstance(self.client, DraGpuError):
            return self.client
        try:
            return node_from(self.client.get(f"/api/v1/nodes/{self.settings.node_name}"))
        except DraGpuError as error:
            return error

    @cached_property
    def features(self) -> Features | DraGpuError:
        if isinstance(self.client, DraGpuError):
            return self.client
        if isinstance(self.node, ApiError) and self.node.status == 0:
            return self.node  # one wait for a silent server is enough
        try:
            return probe(self.client, self.settings.node_name)
        except DraGpuError as error:
            return error

    @cached_property
    def given_config(self) -> Config | InputError:
        path = self.settings.config
        labels = self.node.labels if path and isinstance(self.node, Node) else {}
        try:
            return ConfigSource(path, os.environ).load(labels)
        except InputError as error:
            return error

    @property
    def config(self) -> Config:
        """The defaults replace a broken one, so that the other layers are still checked."""
        return self.given_config if isinstance(self.given_config, Config) else Config()

    @cached_property
    def daemon_runs(self) -> bool:
        """False too where this user may not look."""
        try:
            return bool(Instance(self.settings, Locks(self.settings.state_folder / "locks")).siblings())
        except OSError:
            return False

    @cached_property
    def kernel_version(self) -> str | None:
        machine = self.machine
        text = read_text(machine.sys / "module/nvidia/version") or read_text(machine.proc / "driver/nvidia/version")
        found = re.search(r"\b\d{3,}\.\d+(\.\d+)?\b", text)
        return found[0] if found else None

    @property
    def dev_root(self) -> Path | None:
        return Path(self.config.dev_root) if self.config.dev_root else None

    @cached_property
    def driver_files(self) -> Mapping[str, str]:
        """Hooks have a check of their own."""
        return Injector(self.machine, "none", self.config.extras, self.dev_root).describe()

    @cached_property
    def device_nodes(self) -> Nodes:
        return Nodes(self.machine, self.dev_root)

    @cached_property
    def gpu_minors(self) -> list[int]:
        """According to the kernel."""
        gpus = Root(self.machine.proc / "driver/nvidia/gpus")
        texts = (read_text(gpus.here(f"/{name}/information")) for name in gpus.names("/"))
        return sorted(int(found[1]) for text in texts if (found := re.search(r"^Device Minor:\s*(\d+)", text, re.M)))

    @cached_property
    def missing_device_nodes(self) -> list[str]:
        """Those that NVML would create. A container with some of the GPUs is told to leave /dev alone."""
        leaves_dev_alone = "ModifyDeviceFiles: 0" in read_text(self.machine.proc / "driver/nvidia/params")
        wanted = [CONTROL, *(f"/dev/nvidia{minor}" for minor in self.gpu_minors if not leaves_dev_alone)]
        return [self.device_nodes.root.on_host(path) for path in wanted if not self.device_nodes.root.resolve(path)]

    @cached_property
    def why_closed(self) -> str | None:
        return why_closed(self.settings.state_folder)

    @cached_property
    def report(self) -> Json:
        """The running daemon's status annotation. Empty if there is none, or the Node cannot be read."""
        text = self.node.annotations.get(ANNOTATION) if self.daemon_runs and isinstance(self.node, Node) else None
        return read_report(text) if text else {}

    @cached_property
    def gpu_state(self) -> GpuState | None:
        """None where NVML would first load the module or create device nodes, has no library, or must stay shut."""
        if self.why_closed:
            return None
        if self.kernel_version is None or self.missing_device_nodes or "nvml" not in self.driver_files:
            return self._without_nvml() if self.only_vfio else None
        known = self.stored_gpu_state()
        examine(self.machine, known, Limits())
        return known

    def _without_nvml(self) -> GpuState:
        known = self.stored_gpu_state()
        known.apply_discovery(closed_discovery(self.machine, "NVML was not asked.", 0), driver_changed=False)
        return known

    def stored_gpu_state(self) -> GpuState:
        return stored_state(self.machine, self.settings.state_folder, self.config.health, self.bus)

    @cached_property
    def bus(self) -> tuple[BusGpu, ...]:
        return read_bus_once(self.machine, self.settings.state_folder, offered=self.config.offers_vfio)

    @property
    def only_vfio(self) -> bool:
        """Then the node needs no NVIDIA driver."""
        return self.config.offers_vfio and {each.pci.binding for each in self.bus} == {"boot"}

    @cached_property
    def hardware(self) -> HardwareState | None:
        return self.gpu_state.state() if self.gpu_state else None

    @cached_property
    def numbers(self) -> Mapping[str, int]:
        gpus = self.hardware.inventory.gpus if self.hardware and self.hardware.inventory else ()
        try:
            stored = read_numbers(self.settings.state_folder / FILE_NAME)
        except (OSError, ValueError):
            stored = {}
        ours = any(gpu.uuid in stored for gpu in gpus)  # and not those of a machine that hosts a simulation
        return {**stored, **assign_numbers(stored if ours else {}, gpus)}


def require_access(*paths: Path) -> None:
    """Raises PermissionError. Without access a socket would look dead, and a folder empty."""
    for path in paths:
        needed = os.W_OK if path.is_socket() else os.R_OK | os.X_OK if path.is_dir() else None
        if needed is not None and not os.access(path, needed):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
