"""What the configuration file and the environment say, checked and merged."""

from dataclasses import dataclass, field
from typing import Literal

from dra_gpu.core.cdi.edits import Extras
from dra_gpu.core.gpu.health import HealthRules
from dra_gpu.core.ledger.entries import Api
from dra_gpu.core.view import Consumable, MigMode

RESOURCE_PREFIX = "nvidia.com/"
MAX_REPLICAS = 61_000  # of one device. So many fill kubelet's message: see `deviceplugin.list_size`
MAX_SHARES = 128  # the most devices that one slice holds
MAX_MPS_CLIENTS = 48
MAX_CONSUMABLE_SHARES = 999_999  # they are a capacity of one device, so they cost nothing
MAX_RULES = 128


@dataclass(frozen=True)
class Rule:
    """One entry of `gpus:`. `None` means that the rule does not set it."""

    select: str | None = None
    exclude: bool = False
    apis: frozenset[Api] = frozenset(("dra", "legacy"))
    mig: MigMode | None = None
    shares: int | Literal["memory"] | None = None
    enforce_mps: bool = False
    evict_overuse: bool = False
    enforce_cgroup: bool = False
    vfio: bool | None = None
    where: str = field(default="gpus", compare=False)  # file, line and path, for messages


@dataclass(frozen=True)
class Replication:
    """One entry of `sharing.timeSlicing.resources` or `sharing.mps.resources`."""

    name: str
    replicas: int
    rename: str | None = None  # already holds what renameByDefault implies
    devices: int | tuple[str, ...] | None = None  # the first N; these indexes, i:j pairs and UUIDs; or all
    mps: bool = False
    one_per_request: bool = False
    where: str = field(default="sharing", compare=False)


@dataclass(frozen=True)
class Rename:
    """One entry of `resources.gpus` or `resources.mig`."""

    type: Literal["gpu", "mig"]
    pattern: str  # for the product's name or the profile's; * is the only wildcard
    name: str
    where: str = field(default="resources", compare=False)


@dataclass(frozen=True)
class Config:
    legacy_mode: Literal["shim", "extendedResource", "off"] = "shim"
    hooks: str = "auto"  # auto, none, or the path of nvidia-cdi-hook on the host
    rules: tuple[Rule, ...] = ()
    default_mig: MigMode = "static"  # for GPUs whose rule does not set it
    default_shares: Consumable | None = None  # likewise
    default_vfio: bool = False  # likewise
    mig_order: Literal["packed", "spread"] = "packed"
    health: HealthRules = field(default_factory=HealthRules)
    extras: Extras = field(default_factory=Extras)
    injection: Literal["auto", "cdi", "plain"] = "auto"
    dev_root: str | None = None
    wait_seconds: int = 30
    write_labels: bool = True
    machine_type_file: str | None = None
    mig_strategy: Literal["none", "single", "mixed"] = "none"
    replications: tuple[Replication, ...] = ()
    renames: tuple[Rename, ...] = ()
    replica_policy: Literal["distributed", "packed"] = "distributed"
    warnings: tuple[str, ...] = ()

    @property
    def offers_vfio(self) -> bool:
        return self.default_vfio or any(rule.vfio for rule in self.rules)
