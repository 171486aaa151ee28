"""A file's bytes and the environment, made into a `Config`."""

import dataclasses
from collections.abc import Mapping
from typing import get_args, get_type_hints

from dra_gpu.core.cdi.edits import Extras
from dra_gpu.core.config.document import read_document
from dra_gpu.core.config.gpu_rules import (
    check_limited_rules,
    read_default_mig,
    read_default_shares,
    read_default_vfio,
    read_gates,
    read_rules,
)
from dra_gpu.core.config.model import Config
from dra_gpu.core.config.resources import read_renames, read_replications
from dra_gpu.core.config.settings import Settings, by_precedence
from dra_gpu.core.config.values import Report, Value
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.health import HealthRules
from dra_gpu.core.gpu.prerequisites import KINDS
from dra_gpu.core.wording import quoted

MAX_XID = 999
MAX_RECOVERY_SECONDS = 365 * 24 * 3600
MAX_IMEX_CHANNEL = 2047
# The Config fields that take one of the words in their type.
CHOICES = {
    "legacy_mode": "legacy.mode",
    "injection": "legacy.injection",
    "mig_order": "migOrder",
    "mig_strategy": "flags.migStrategy",
    "replica_policy": "flags.plugin.sharedDevicesAllocationPolicy",
}


def parse_config(content: bytes, source: str, environ: Mapping[str, str]) -> Config:
    """`source` names the file in messages. Raises InputError with every fault, one to a line."""
    document = read_document(content, source)
    written = document.content.keys() if isinstance(document.content, dict) else set()
    # Some configs merely begin like a manifest, which NVIDIA's plugin ignores.
    if {"apiVersion", "kind"} <= written and written.isdisjoint(("sharing", "flags")):
        raise InputError(
            f"{source}:{document.line}: this is a Kubernetes manifest. Give the text under one of its data keys."
        )
    report = Report()
    settings = Settings(document, source, environ, report)
    keys = settings.keys
    if not keys["version"].is_word(""):
        keys["version"].choice("v1")
    switches = read_gates(settings.variable("FEATURE_GATES"))
    config = Config(
        **{name: _choice(settings, name, key) for name, key in CHOICES.items()},  # type: ignore[arg-type]
        hooks=_hooks(settings),
        rules=read_rules(keys["gpus"]),
        default_mig=read_default_mig(settings, switches),
        default_vfio=read_default_vfio(settings, switches),
        default_shares=read_default_shares(settings.variable("CONSUMABLE_SHARES")),
        health=_health(settings),
        extras=_extras(settings),
        dev_root=settings.read("flags.nvidiaDevRoot", Value.absolute_path, None),
        wait_seconds=settings.read("waitSeconds", lambda value: value.integer(1, 3600), Config.wait_seconds),
        write_labels=settings.read("writeLabels", Value.boolean, True),
        machine_type_file=settings.read("flags.gfd.machineTypeFile", Value.absolute_path, None),
        replications=read_replications(keys["sharing.timeSlicing"], keys["sharing.mps"]),
        renames=read_renames(keys["resources.gpus"], "gpu") + read_renames(keys["resources.mig"], "mig"),
    )
    check_limited_rules(keys["gpus"], config)
    settings.warn_of_unused()
    if config.legacy_mode != "shim":
        for key in ("sharing.timeSlicing", "sharing.mps", "resources.gpus", "resources.mig"):
            if keys[key].node.content:
                keys[key].warn(f"has no effect: it is for the shim, and legacy.mode is {config.legacy_mode}.")
    return dataclasses.replace(config, warnings=report.finish())


def _choice(settings: Settings, name: str, key: str) -> str:
    words: tuple[str, ...] = get_args(get_type_hints(Config)[name])

    def read(value: Value) -> str | None:
        if key.startswith("flags.") and value.is_word(""):
            return None  # as a template leaves it
        # Helm reads a bare `off` as false, and passes that on.
        return "off" if "off" in words and value.is_word("false") else value.choice(*words)

    return settings.read(key, read, str(getattr(Config, name)))


def _hooks(settings: Settings) -> str:
    own = settings.keys["hooks"]
    if own.is_word("auto", "none", "off", "false"):
        choice: str | None = "auto" if own.is_word("auto") else "none"
    else:
        choice = own.absolute_path("auto, none, or the absolute path of nvidia-cdi-hook")
    *variables, key = [(value, _hook_path(value)) for value in settings.candidates("flags.plugin.nvidiaCTKPath")]
    return by_precedence([*variables, (own, choice), key], "auto")


def _hook_path(value: Value) -> str | None:
    path = value.absolute_path()
    # Many files repeat NVIDIA's default. `auto` looks there too, and keeps working once the toolkit is removed.
    return None if path == "/usr/bin/nvidia-ctk" else path


def _health(settings: Settings) -> HealthRules:
    default = HealthRules()
    ignored, ignore_all = _xids(settings, "health.ignoredXids", "DP_DISABLE_HEALTHCHECKS", "ADDITIONAL_XIDS_TO_IGNORE")
    fatal, all_fatal = _xids(settings, "health.fatalXids", "DP_ENABLE_HEALTHCHECKS")
    kinds = (word.choice(*KINDS) for word in settings.keys["health.ignoredFaults"].words())
    recovery = settings.keys["health.recoverySeconds"].integer(0, MAX_RECOVERY_SECONDS)
    return HealthRules(
        ignored_xids=default.ignored_xids | ignored,
        fatal_xids=default.fatal_xids | fatal,
        ignore_all_xids=ignore_all,
        all_xids_fatal=all_fatal,
        ignored_faults=frozenset(filter(None, kinds)),
        recovery_seconds=default.recovery_seconds if recovery is None else recovery,
        auto_reset=settings.read("health.autoReset", Value.boolean, False),
    )


def _xids(settings: Settings, key: str, *variables: str) -> tuple[frozenset[int], bool]:
    """The XIDs that the key and the variables name between them, and whether one says all."""
    xids: set[int | None] = set()
    everything = False
    for value in (settings.keys[key], *map(settings.variable, variables)):
        for word in value.words():
            text = str(word.node.content)
            if word.is_word("all", "xids"):
                everything = True
            elif word.source is None and not (text.isdecimal() and len(text) <= 3 and int(text)):
                word.warn(f"{quoted(text)} is skipped: it is not an XID.")  # NVIDIA's plugins start despite these
            else:
                xids.add(int(text) if word.source is None else word.integer(1, MAX_XID, ", or all"))
    return frozenset(xid for xid in xids if xid), everything


def _extras(settings: Settings) -> Extras:
    return Extras(
        gdrcopy=settings.read("flags.gdrcopyEnabled", Value.boolean, False),
        gds=settings.read("flags.gdsEnabled", Value.boolean, False),
        mofed=settings.read("flags.mofedEnabled", Value.boolean, False),
        nvswitch=settings.read("flags.nvswitchEnabled", Value.boolean, False),
        imex_channels=settings.read("imex.channelIDs", _channels, ()),
        imex_required=settings.read("imex.required", Value.boolean, False),
    )


def _channels(value: Value) -> tuple[int, ...] | None:
    channels = {word.integer(0, MAX_IMEX_CHANNEL) for word in value.words()}
    return tuple(sorted(channel for channel in channels if channel is not None)) if value.given else None
