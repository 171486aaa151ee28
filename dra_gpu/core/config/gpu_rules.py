"""The `gpus:` rules, and the variables that give their defaults."""

from collections.abc import Mapping
from typing import Literal

from dra_gpu.core.config.model import MAX_CONSUMABLE_SHARES, MAX_MPS_CLIENTS, MAX_RULES, MAX_SHARES, Config, Rule
from dra_gpu.core.config.settings import Settings, by_precedence
from dra_gpu.core.config.values import Value
from dra_gpu.core.ledger.entries import Api
from dra_gpu.core.view import Consumable, MigMode
from dra_gpu.core.wording import quoted

RULE_KEYS = ("select", "exclude", "apis", "mig", "shares", "enforce", "overuse", "vfio")
APIS: tuple[Api, ...] = ("dra", "legacy")
MIG_MODES: tuple[MigMode, ...] = ("static", "dynamic", "label")
GATES_ALWAYS_ON = ("TimeSlicingSettings", "MPSSupport", "NVMLDeviceHealthCheck", "ConsumableShares", "DeviceMetadata")


def read_rules(value: Value) -> tuple[Rule, ...]:
    entries = value.items()
    if len(entries) > MAX_RULES:
        value.fail(f"there are {len(entries)} rules, and the limit is {MAX_RULES}. One selector can name many GPUs.")
        return ()
    return tuple(map(_rule, entries))


def _rule(entry: Value) -> Rule:
    fields = entry.fields(RULE_KEYS, strict=RULE_KEYS)
    for key in fields.written:
        # A template that rendered nothing would otherwise select every GPU, or exclude none.
        if not fields[key].given:
            fields[key].fail("has no value. Give it one, or remove the key.")
    words = fields["apis"].words()
    if fields["apis"].given and not words:
        fields["apis"].fail("names no API. To keep a GPU from both, write exclude: true.")
    apis = frozenset(api for word in words if (api := word.choice(*APIS)))
    enforce = [word.choice("mps", "cgroup") for word in fields["enforce"].words()]
    if fields["enforce"].given and not enforce:
        fields["enforce"].fail("names nothing. Write mps, cgroup or [mps, cgroup], or remove the key.")
    rule = Rule(
        select=fields["select"].text("a CEL expression"),
        exclude=bool(fields["exclude"].boolean()),
        apis=apis or frozenset(APIS),
        mig=fields["mig"].choice(*MIG_MODES),
        shares=_shares(fields["shares"]),
        evict_overuse=fields["overuse"].choice("report", "evict") == "evict",
        enforce_mps="mps" in enforce,
        enforce_cgroup="cgroup" in enforce,
        vfio=fields["vfio"].boolean(),
        where=entry.where,
    )
    if rule.enforce_mps and not fields["shares"].given:
        fields["enforce"].fail("there are no shares to enforce. Add shares to this rule.")
    if rule.enforce_mps and isinstance(rule.shares, int) and rule.shares > MAX_MPS_CLIENTS:
        fields["shares"].fail(f"MPS serves at most {MAX_MPS_CLIENTS} clients on a GPU. Lower it, or drop enforce.")
    if rule.exclude or "dra" not in rule.apis:
        for key in ("apis", "mig", "shares", "overuse", "vfio") if rule.exclude else ("mig", "shares", "vfio"):
            if fields[key].given and (rule.exclude or not fields[key].is_word("label")):
                fields[key].warn("has no effect: the rule keeps its GPUs from claims.")
    return rule


def check_limited_rules(value: Value, config: Config) -> None:
    """`enforce: cgroup` also applies to replicas, which another section of the file makes."""
    if not any(rule.enforce_cgroup for rule in config.rules):
        return
    has_replicas = bool(config.replications) and config.legacy_mode == "shim"
    for entry, rule in zip(value.items(), config.rules, strict=True):
        replicated = has_replicas and "legacy" in rule.apis
        if rule.enforce_cgroup and not (rule.shares or replicated or rule.enforce_mps):
            entry.fail("`enforce: cgroup` has nothing to limit. Add shares to this rule, or replicas under sharing.")
        elif rule.enforce_cgroup and replicated and config.injection == "plain":
            entry.fail("`enforce: cgroup` needs CDI for replicas. Set legacy.injection to auto.")


def _shares(value: Value) -> int | Literal["memory"] | None:
    return "memory" if value.is_word("memory") else value.integer(1, MAX_SHARES, ", or memory")


def read_default_mig(settings: Settings, switches: Mapping[str, bool]) -> MigMode:
    own, gates = settings.variable("MIG_DEFAULT"), settings.variable("FEATURE_GATES")
    dynamic = switches.get("DynamicMIG")
    by_gate: MigMode | None = None if dynamic is None else "dynamic" if dynamic else "static"
    return by_precedence([(own, own.choice(*MIG_MODES)), (gates, by_gate)], MIG_MODES[0])


def read_default_vfio(settings: Settings, switches: Mapping[str, bool]) -> bool:
    own, gates = settings.variable("VFIO_DEFAULT"), settings.variable("FEATURE_GATES")
    return by_precedence([(own, own.boolean()), (gates, switches.get("PassthroughSupport"))], False)


def read_gates(gates: Value) -> dict[str, bool]:
    """Those of NVIDIA's feature gates that switch something here."""
    switches = {}
    for gate in gates.words():
        name, _, setting = (part.strip() for part in str(gate.node.content).partition("="))
        enabled = {"true": True, "false": False}.get(setting.lower())
        if enabled is None:
            gate.expected("Name=true or Name=false")
        elif name in ("DynamicMIG", "PassthroughSupport"):
            switches[name] = enabled
        elif name not in GATES_ALWAYS_ON:
            gate.warn(f"{quoted(name)} has no effect: dra-gpu has no such gate.")
        elif not enabled:
            gate.warn(f"{name}=false has no effect: the feature has no gate here.")
    return switches


def read_default_shares(value: Value) -> Consumable | None:
    if value.is_word("disabled"):
        return None
    if value.is_word("unlimited"):
        return "unlimited"
    return "memory" if value.is_word("memory") else value.integer(1, MAX_CONSUMABLE_SHARES, ", memory or unlimited")
