"""`dra-gpu inspect`: the devices that `run` would publish, without a cluster or root."""

import contextlib
import json
import os
import socket
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import structlog
import yaml

from dra_gpu.cel.gpu_rules import policies
from dra_gpu.cli.machine_options import machine_options
from dra_gpu.cli.terminal import columns, printable
from dra_gpu.core.config.model import Config
from dra_gpu.core.deviceplugin.plan import offered_when_idle, require_servable
from dra_gpu.core.deviceplugin.resources import legacy_warnings
from dra_gpu.core.errors import TemporaryError
from dra_gpu.core.gpu.naming import assign_numbers
from dra_gpu.core.kube.labels import mixed_models
from dra_gpu.core.kube.objects import Json
from dra_gpu.core.obstacles import obstacle_reports
from dra_gpu.core.resourceslice import devices
from dra_gpu.core.resourceslice.desired_slices import desired_slices
from dra_gpu.core.resourceslice.writes import slice_objects
from dra_gpu.core.view import Features, NodeView, Obstacle
from dra_gpu.daemon.settings import Settings
from dra_gpu.node.config_source import ConfigSource, depends_on_labels
from dra_gpu.node.gpu.examination import examine, has_no_records, stored_state, unread_health, why_closed
from dra_gpu.node.gpu.names import FILE_NAME, read_numbers
from dra_gpu.node.machine import Machine
from dra_gpu.node.nvml.protocol import Limits
from dra_gpu.node.vfio.bus import read_bus_once

COLUMNS = ("type", "productName", "profile", "memory", "resource.kubernetes.io/pciBusID", "uuid")
HEADINGS = ("NAME", "TYPE", "PRODUCT", "PROFILE", "MEMORY", "BUS ID", "UUID")
NO_RECORDS = "Earlier XIDs are unknown: NVML does not tell them, and dra-gpu has stored nothing in {}."
OTHER_FILE = "the Node's labels choose among the files in {}, and were not read. Name one with --config."


def features_of(version: str | None, wants_counters: bool) -> Features:
    """Without a version: 1.34 with default gates, and with counters if the configuration needs them."""
    if version is None:
        return Features(counters="slice" if wants_counters else "none")
    minor = int(version.partition(".")[2])
    on_by_default = minor >= 36
    counters = minor >= 33 and (wants_counters or on_by_default)
    return Features(
        api_version="v1" if minor >= 34 else "v1beta2" if minor == 33 else "v1beta1",
        server_version=(1, minor, 99),
        taints=on_by_default,
        counters="none" if not counters else "pool" if minor >= 35 else "slice",
        consumable_capacity=on_by_default,
    )


@click.command("inspect")
@machine_options
@click.option("--config", type=click.Path(path_type=Path), envvar="CONFIG_FILE", help="The node's configuration.")
@click.option("--node-name", envvar="NODE_NAME", help="The name to put in the slices. By default the host's.")
@click.option(
    "--kubernetes",
    type=click.Choice([f"1.{minor}" for minor in range(32, 38)]),
    help="Lay the slices out for this version instead of 1.34.",
)
@click.option(
    "--kubelet-plugins-directory-path",
    "plugins_folder",
    type=click.Path(path_type=Path, readable=False),
    envvar="KUBELET_PLUGINS_DIRECTORY_PATH",
    default=Settings.plugins_folder,
    show_default=True,
    help="Where `run` stores the GPUs' names and faults.",
)
@click.option("-o", "--output", type=click.Choice(["table", "json", "yaml"]), default="table", show_default=True)
def command(
    machine: Machine,
    config: Path | None,
    node_name: str | None,
    kubernetes: str | None,
    plugins_folder: Path,
    output: str,
) -> None:
    """Print the devices and extended resources that `run` would offer on an idle node."""
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # the daemon's parts would log to stdout
    settings = ConfigSource(config, os.environ).load({})
    folder = Settings(node_name="", plugins_folder=plugins_folder).state_folder
    if reason := why_closed(folder):
        raise TemporaryError(reason)
    known = stored_state(machine, folder, settings.health, read_bus_once(machine, folder, offered=settings.offers_vfio))
    examine(machine, known, Limits())
    hardware = known.state()
    assert hardware is not None
    if hardware.problem or hardware.inventory is None:
        raise TemporaryError(hardware.problem)
    stored: dict[str, int] = {}
    with contextlib.suppress(OSError, ValueError):
        stored = read_numbers(folder / FILE_NAME)
    if not any(gpu.uuid in stored for gpu in hardware.inventory.gpus):
        stored = {}  # those are another machine's, such as the one that hosts a simulation
    numbers = assign_numbers(stored, hardware.inventory.gpus)
    by_gpu, rule_warnings = policies(settings, hardware.inventory, numbers)
    view = NodeView(hardware.inventory, numbers, by_gpu, faults=hardware.faults)
    require_servable(view, settings)
    features = features_of(kubernetes, any(policy.mig == "dynamic" for policy in by_gpu.values()))
    specs = desired_slices(view, features, node_name or socket.gethostname().lower(), mig_order=settings.mig_order)

    resources = extended_resources(view, settings)

    unchecked = [unread_health(folder), depends_on_labels(config) and OTHER_FILE.format(config)]
    for warning in (
        *settings.warnings,
        *rule_warnings,
        *_warnings(view, settings, features),
        *hardware.warnings,
        *unchecked,
    ):
        if warning:
            click.echo(f"warning: {printable(warning)}", err=True)
    items = slice_objects(specs, features.api_version, 1, None)
    listing = {"apiVersion": "v1", "kind": "List", "items": items, "extendedResources": resources}
    if output == "table":
        tables = [device_table([device for spec in specs for device in spec.get("devices", ())])]
        tables += [resource_table(resources)] if resources else []
        tables += [NO_RECORDS.format(printable(str(folder)))] if has_no_records(folder) else []
        click.echo("\n\n".join(tables))
    else:
        text = json.dumps(listing, indent=2)
        # Through JSON, so that values which the slices share do not become YAML aliases.
        click.echo(text if output == "json" else yaml.safe_dump(json.loads(text), sort_keys=False).rstrip())


def _warnings(view: NodeView, config: Config, features: Features) -> Iterator[str]:
    yield from (*devices.warnings(view, features), *legacy_warnings(view, config), *mixed_models(view, config))
    if excluded := [f"gpu-{number}" for uuid, number in view.numbers.items() if view.policy(uuid).exclude]:
        yield f"a rule excludes {', '.join(excluded)}."
    for fault in view.faults:
        yield f"gpu-{view.numbers.get(fault.gpu_uuid, '?')} is out of service: {fault.message}"
    for report in obstacle_reports(replace(view, obstacles=(Obstacle("no-mps", ""),)), config, features):
        if names := " and ".join(report.withheld):
            yield f"{names} will be offered only while MPS can run, which `dra-gpu doctor` checks."
    for report in obstacle_reports(replace(view, obstacles=(Obstacle("no-limit", ""),)), config, features):
        if names := " and ".join(report.withheld):
            yield f"{names} will be offered only once `dra-gpu run` has tried `enforce: cgroup`, which this does not."


def extended_resources(view: NodeView, config: Config) -> list[Json]:
    """What the shim would count in the Node's allocatable, with one item for each GPU or partition."""
    by_name = defaultdict(list)
    for planned in offered_when_idle(view, config):
        if not any(map(planned.ref.is_hit_by, view.faults)):
            shared = planned.replication
            by_name[planned.advertised_as].append(
                {
                    "gpu": f"gpu-{view.numbers[planned.gpu.uuid]}",
                    "profile": planned.profile_name or None,
                    "replicas": shared.replicas if shared else 1,
                    "sharing": "none" if shared is None else "mps" if shared.mps else "time-slicing",
                    "uuid": planned.uuid,
                }
            )
    return [
        {"name": name, "allocatable": sum(item["replicas"] for item in items), "devices": items}
        for name, items in sorted(by_name.items())
    ]


def device_table(entries: list[Json]) -> str:
    rows = [[*HEADINGS, "TAINTS"]]
    for entry in entries:
        fields = entry.get("basic", entry)
        values = fields.get("attributes", {}) | fields.get("capacity", {})
        cells = (str(next(iter(values.get(column, {"": "-"}).values()))) for column in COLUMNS)
        taints = ",".join(taint["key"].partition("/")[2] for taint in fields.get("taints", ()))
        rows.append([entry["name"], *cells, taints or "-"])
    return _aligned(rows if any(row[-1] != "-" for row in rows[1:]) else [row[:-1] for row in rows])


def resource_table(resources: list[Json]) -> str:
    rows = [["RESOURCE", "ALLOCATABLE", "GPU", "PROFILE", "REPLICAS", "SHARING", "UUID"]]
    for resource in resources:
        lead = [resource["name"], str(resource["allocatable"])]
        for device in resource["devices"]:
            rows.append([*lead, *(str(value or "-") for value in device.values())])
            lead = ["", ""]
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> str:
    lines = columns([[(text, "") for text in row] for row in rows])
    return "\n".join("".join(text for text, _ in line) for line in lines)
