"""One consistent look at the node, shared by everything that is derived from it."""

import math
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dra_gpu.core import devices
from dra_gpu.core.changes import as_administered
from dra_gpu.core.config import Config
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.gpu import Fault, Inventory
from dra_gpu.core.holdings import Holding
from dra_gpu.core.legacy import LegacyResource, legacy_resources, legacy_warnings
from dra_gpu.core.race import Departures
from dra_gpu.core.runtimes import RuntimeSupport
from dra_gpu.core.view import Features, GpuPolicy, NodeView
from dra_gpu.node.hardware import Hardware, HardwareState
from dra_gpu.node.ledger import Ledger
from dra_gpu.node.machine import Machine
from dra_gpu.node.names import Names
from dra_gpu.node.specs import Specs
from dra_gpu.rules import policies

NO_GPUS = Inventory("", None, ())


class NotReady(TemporaryError):
    def __init__(self) -> None:
        super().__init__("the driver is still starting. If this lasts, its readiness probe and log say why.")


@dataclass(frozen=True)
class Picture:
    view: NodeView
    config: Config
    features: Features
    runtime: RuntimeSupport
    hardware: HardwareState
    rule_warnings: tuple[str, ...]
    departed: tuple[Holding, ...] = ()  # just released, and not yet offered to the other API
    cooled_at: float = math.inf  # when the first of them is, on the monotonic clock

    @cached_property
    def slices_view(self) -> NodeView:
        cooling = tuple(holding for holding in self.departed if holding.api == "legacy")
        return replace(self.claims_view, holdings=self.claims_view.holdings + cooling)

    @cached_property
    def claims_view(self) -> NodeView:
        """Claims can only be served through CDI, while the shim can do without."""
        if self.runtime.no_cdi is None:
            return self.view
        return replace(
            self.view, faults=self.view.faults + _closed(self.view.inventory, {"no-cdi": self.runtime.no_cdi})
        )

    @cached_property
    def catalog(self) -> Mapping[str, devices.Device]:
        return devices.catalog(self.view, self.features)

    @cached_property
    def legacy(self) -> Mapping[str, LegacyResource]:
        return {resource.name: resource for resource in legacy_resources(self.view, self.config)}

    @cached_property
    def scheduler_order(self) -> tuple[str, ...]:
        return devices.scheduler_order(self.view, self.features)

    @property
    def warnings(self) -> tuple[str, ...]:
        offer = devices.warnings(self.view, self.features) + legacy_warnings(self.view, self.config)
        return self.config.warnings + self.rule_warnings + offer


class Observer:
    """The loops that learn the config, the features, the runtime and the closures store them here."""

    def __init__(self, machine: Machine, hardware: Hardware, ledger: Ledger, names: Names, specs: Specs) -> None:
        self._specs = specs
        self._machine, self._hardware, self._ledger, self._names = machine, hardware, ledger, names
        self._mutex = threading.Lock()
        self._last: tuple[object, Picture] | None = None
        self._policies: tuple[object, Mapping[str, GpuPolicy], tuple[str, ...]] = (None, {}, ())
        self._departures = Departures()
        self.config: Config | None = None
        self.features: Features | None = None
        self.runtime = RuntimeSupport()
        # Reasons, by kind, why the whole node takes no new pods although its GPUs are fine.
        self.closures: Mapping[str, str] = {}
        self.refused_modes: Mapping[str, bool] = {}

    def look(self) -> Picture | None:
        """None while the driver starts. Calls neither NVML nor the API server."""
        with self._mutex:
            # A partition is recorded before it is made and unmade before its record goes, so the holdings on
            # both sides of the look at the hardware cover every partition of ours that it can show.
            before, hardware, holdings = self._ledger.glance(), self._hardware.state(), self._ledger.glance()
            config, features, runtime, closures = self.config, self.features, self.runtime, self.closures
            if hardware is None or config is None or features is None:
                return None
            refused_modes = self.refused_modes
            departed = self._departures.recent(holdings, time.monotonic()) if config.legacy_mode == "shim" else ()
            inputs = (before, hardware, holdings, departed, config, features, runtime, closures, refused_modes)
            if self._last is None or self._last[0] != inputs:
                copies = () if self._ledger.is_complete() else self._lost_records(holdings)
                inventory = as_administered(
                    hardware.inventory or NO_GPUS, before + holdings + copies, self._machine.boot_id()
                )
                numbers = self._names.numbers(inventory.gpus)
                by_gpu, warnings = self._policies_for(config, inventory, numbers)
                faults = hardware.faults + _closed(inventory, closures)
                view = NodeView(inventory, numbers, by_gpu, holdings, faults, refused_modes)
                cooled_at = self._departures.next_cooled_at if departed else math.inf
                self._last = (inputs, Picture(view, config, features, runtime, hardware, warnings, departed, cooled_at))
            return self._last[1]

    def require(self) -> Picture:
        if (picture := self.look()) is None:
            raise NotReady
        return picture

    def check_rules(self, config: Config, inventory: Inventory) -> None:
        """Raises InputError if a rule cannot be evaluated on these GPUs."""
        with self._mutex:
            policies(config, inventory, self._names.numbers(inventory.gpus))

    def _lost_records(self, holdings: Iterable[Holding]) -> tuple[Holding, ...]:
        return tuple(self._specs.recorded(besides={holding.id for holding in holdings}))

    def _policies_for(
        self, config: Config, inventory: Inventory, numbers: Mapping[str, int]
    ) -> tuple[Mapping[str, GpuPolicy], tuple[str, ...]]:
        if self._policies[0] != (inputs := (config, inventory, numbers)):
            try:
                by_gpu, warnings = policies(config, inventory, numbers)
            except InputError as error:
                # On a GPU that appeared since the rules were checked, which may be one that they mean to exclude.
                by_gpu = {gpu.uuid: self._policies[1].get(gpu.uuid, GpuPolicy(exclude=True)) for gpu in inventory.gpus}
                warnings = (f"new GPUs are left out until the rules are corrected: {error}",)
            self._policies = (inputs, by_gpu, warnings)
        return self._policies[1:]


def _closed(inventory: Inventory, closures: Mapping[str, str]) -> tuple[Fault, ...]:
    return tuple(Fault(gpu.uuid, kind, why, failed=False) for gpu in inventory.gpus for kind, why in closures.items())
