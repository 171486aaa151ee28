"""Reloads the configuration. A bad one stops the daemon only at its start, and only on a node with GPUs."""

from dataclasses import dataclass
from pathlib import Path

import structlog

from dra_gpu.core.config.model import Config
from dra_gpu.core.errors import InputError
from dra_gpu.daemon.events import ProblemReporter
from dra_gpu.daemon.state import NodeState
from dra_gpu.kube.objects import NodeInformer
from dra_gpu.node.cdi.injector import Injector
from dra_gpu.node.config_source import ConfigSource
from dra_gpu.node.gpu.configurator import DeviceConfigurator
from dra_gpu.node.gpu.hardware import Hardware
from dra_gpu.node.machine import Machine
from dra_gpu.reconcile import Notifier

log = structlog.get_logger()


@dataclass
class ConfigReloader:
    _source: ConfigSource
    _state: NodeState
    _node: NodeInformer
    _machine: Machine
    _hardware: Hardware
    _configurator: DeviceConfigurator
    _problems: ProblemReporter
    _notifier: Notifier
    _current: Config | None = None
    _rejected: tuple[Config, str] | None = None  # so that costly bad rules are evaluated only once
    _logged: str | None = None
    fatal: InputError | None = None

    def reload(self) -> Config | None:
        """The configuration in force. None until the Node's labels and the GPUs are known."""
        try:
            config = self._load()
        except InputError as error:
            if (hardware := self._state.hardware) and not hardware.nvidia_present:
                self._log_once(error)
            elif self._current is None:
                self._problems.update({str(error): "InvalidConfig"})
                self.fatal = error
                self._notifier.close()
            else:
                self._problems.update({f"{error} The last good configuration stays in force.": "InvalidConfig"})
            return self._current
        self._problems.update({})
        if config is not None and config is not self._current:
            self._apply(config)
        return self._current

    def _log_once(self, error: InputError) -> None:
        """No Event: it would come from every ordinary node, although the file was never meant for those."""
        if str(error) != self._logged:
            self._logged = str(error)
            log.warning("the configuration is unusable, which does no harm on a node without GPUs", error=str(error))

    def _load(self) -> Config | None:
        node, hardware = self._node.get(), self._hardware.state()
        if node is None or hardware is None:
            return None
        config = self._source.load(node.labels)
        if config.offers_vfio and config is not self._current:
            self._hardware.offer_vfio(True)  # the rules must also suit the GPUs that only the PCI bus shows
            hardware = self._hardware.state() or hardware
        if self._rejected and self._rejected[0] is config:
            raise InputError(self._rejected[1])
        if config is not self._current and hardware.inventory:
            try:
                self._state.check_rules(config, hardware.inventory)
            except InputError as error:
                self._rejected = (config, str(error))
                raise
        return config

    def _apply(self, config: Config) -> None:
        self._hardware.set_rules(config.health)
        self._hardware.offer_vfio(config.offers_vfio)
        dev_root = Path(config.dev_root) if config.dev_root else None
        injector = Injector(self._machine, config.hooks, config.extras, dev_root)
        if self._current is not None:
            injector.describe()  # fills its caches, or an Allocate without CDI would search for files and run hooks
        self._configurator.injector = injector
        if self._current is not None:
            log.info("applied a new configuration")
        self._current = config
