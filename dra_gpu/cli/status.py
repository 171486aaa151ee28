"""`dra-gpu status`."""

import contextlib
import dataclasses
import itertools
import string
import time
from collections import Counter
from collections.abc import Callable, Iterator

import click

from dra_gpu.cli.kubectl_options import Target, kubectl_options
from dra_gpu.cli.terminal import Line, columns, printable, show, show_data
from dra_gpu.core.kube.presence import LAG_SECONDS
from dra_gpu.explain import remarks
from dra_gpu.explain.findings import counted
from dra_gpu.explain.gpu_states import OK
from dra_gpu.explain.snapshot import Snapshot
from dra_gpu.explain.usage import GpuUsage, NodeUsage, Part, usage
from dra_gpu.kube.client import ApiError, Json
from dra_gpu.kube.snapshot_reader import SnapshotReader

HEADINGS = ("NODE", "GPU", "INDEX", "UUID", "PRODUCT", "HEALTH", "USE", "HELD AS", "API", "HOLDER")
WIDE_ONLY = slice(2, 4)
WATCH_SECONDS = 2
WATCH_PAUSE_FACTOR = 5  # times as long as a read took, to spare the API server of a large cluster


@dataclasses.dataclass(frozen=True)
class Reading:
    nodes: list[NodeUsage]
    notes: tuple[str, ...]
    at: str | None = dataclasses.field(compare=False)  # None for a dump, whose age is unknown
    partial: bool = False  # the user's rights may hide GPUs or holders

    @classmethod
    def of(cls, snapshot: Snapshot, namespace: str | None, at: str | None = None) -> "Reading":
        partial = not snapshot.forbidden.isdisjoint({"Node", "ResourceSlice", "ResourceClaim"})
        return cls(usage(snapshot, namespace), snapshot.gaps, at, partial)


@click.command("status")
@click.option("-w", "--watch", is_flag=True, help="Keep looking, and show each change.")
@click.option("-o", "--output", type=click.Choice(["table", "wide", "json", "yaml"]), default="table")
@kubectl_options
def command(watch: bool, target: Target, output: str) -> None:
    """List every GPU with its health and its holders; with -n, those that a namespace holds.

    In the bar, a letter is a holder's part, - a free partition, . free space, and ? space that may not be free.

    -o wide adds each GPU's UUID and nvidia-smi's index. In -o json, `readAt` is the time, and a node's `driver.state`
    is serving, unready, gone or unknown. A GPU has its HEALTH words in `states`, any maintenance in `withdrawals`, and
    `allHoldersKnown`. Its `healthy` is null unless a fault is known or dra-gpu is known to watch it.
    """
    if watch and target.devices:
        raise click.UsageError("--watch needs a cluster, so it does not go with --devices.")
    read_snapshot = _reader(target)

    def read() -> Reading:
        at = None if target.devices else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return Reading.of(read_snapshot(), None if target.all_namespaces else target.namespace, at)

    if not watch:
        _print(read(), output)
        return
    with contextlib.suppress(KeyboardInterrupt):
        for reading in _changes(read):
            if output in ("table", "wide"):
                click.clear()  # does nothing unless the output is a terminal
            _print(reading, output)


def _reader(target: Target) -> Callable[[], Snapshot]:
    if target.devices:
        return target.offline
    client = target.connect()
    return lambda: SnapshotReader(client).for_status(target.namespace or client.namespace)


def _changes(read: Callable[[], Reading]) -> Iterator[Reading]:
    last: Reading | None = None
    while True:
        started = time.monotonic()
        try:
            reading = read()
        except ApiError as error:
            if last is None:
                raise
            nodes = [node.out_of_date() for node in last.nodes]
            reading = dataclasses.replace(last, nodes=nodes, notes=(f"Out of date: {printable(str(error))}",))
        pause = max(WATCH_SECONDS, min(30, WATCH_PAUSE_FACTOR * (time.monotonic() - started)))
        if reading != last:
            yield reading
        last = reading
        time.sleep(pause)


def _print(reading: Reading, output: str) -> None:
    if output in ("table", "wide"):
        show(_lines(reading, wide=output == "wide"))
    else:
        freshness = {"readAt": reading.at, "lagSeconds": LAG_SECONDS if reading.at else None}
        show_data({"nodes": [*map(_node_data, reading.nodes)], "notes": reading.notes, **freshness}, output)


def _node_data(node: NodeUsage) -> Json:
    gpus, waiting = [*map(_gpu_data, node.gpus)], [*map(dataclasses.asdict, node.waiting)]
    fields = {"name": node.name, "driver": vars(node.presence), "problems": node.problems, "warnings": node.warnings}
    return fields | {"gpus": gpus, "waiting": waiting}


def _gpu_data(gpu: GpuUsage) -> Json:
    holders = [
        {
            **{key: getattr(part, key) for key in ("device", "type", "profile", "start", "size", "fraction", "count")},
            **{key: getattr(part.holder, key) for key in ("api", "namespace", "pods", "admin")},
            "claim": part.holder.claim or None,
        }
        for part in gpu.parts
        if part.holder
    ]
    return {
        **{key: getattr(gpu, key) for key in ("name", "index", "uuid", "product", "healthy", "states", "faults")},
        "withdrawals": gpu.withdrawals,
        "memorySlices": gpu.memory_slices,
        "holders": holders,
        "allHoldersKnown": gpu.all_holders_known,
    }


def _lines(reading: Reading, wide: bool) -> list[Line]:
    nodes = reading.nodes
    rows = [[(heading, "dim") for heading in HEADINGS]]
    rows += [row for node in nodes for gpu in node.gpus for row in _rows(node.name, gpu)]
    for row in () if wide else rows:
        del row[WIDE_ONLY]
    freshness = "Read from a file, whose age is unknown."
    if reading.at:
        freshness = f"Read at {reading.at}. A crash of dra-gpu or of a node can take {LAG_SECONDS} s to show."
    ending = [
        ("As far as you may see, " * reading.partial + _total(nodes), "bold"),
        *((remark, "red") for remark in remarks.problems(nodes)),
        *((remark, "yellow") for remark in remarks.warnings(nodes)),
        *((note, "dim") for note in (*reading.notes, freshness)),
    ]
    return [*(columns(rows) if rows[1:] else []), *([cell] for cell in ending)]


def _total(nodes: list[NodeUsage]) -> str:
    gpus = [gpu for node in nodes for gpu in node.gpus]
    counts = Counter({"in use": sum(bool(_lettered(gpu)) for gpu in gpus), "unhealthy": 0})
    for gpu in gpus:
        kinds = {fault["kind"] for fault in gpu.faults}
        counts.update(["unhealthy"] * bool(kinds) + [state for state in gpu.states if state not in (OK, *kinds)])
    listed = ", ".join(f"{count} {state}" for state, count in counts.items())
    return f"{counted(len(gpus), 'GPU')} on {counted(len(nodes), 'node')}: {listed}."


def _lettered(gpu: GpuUsage) -> list[tuple[str, Part]]:
    held = [part for part in gpu.parts if part.holder and not part.holder.admin]
    return list(zip(itertools.cycle(string.ascii_lowercase), held))


def _rows(node: str, gpu: GpuUsage) -> Iterator[Line]:
    health = (",".join(gpu.states), "red" if gpu.faults else "green" if gpu.states == (OK,) else "yellow")
    lead = [
        (node, ""),
        (gpu.name, ""),
        ("?" if gpu.index is None else str(gpu.index), ""),
        (gpu.uuid or "?", ""),
        ((gpu.product or "").removeprefix("NVIDIA "), ""),
        health,
        (f"[{bar(gpu)}]", "cyan"),
    ]
    admins = [(" ", part) for part in gpu.parts if part.holder and part.holder.admin]
    for letter, part in _lettered(gpu) + admins:
        assert part.holder
        share = f"share {part.fraction:.0%}" if part.fraction else part.type
        share = f"{part.count:,} replicas" if part.count > 1 else share
        kind = "admin" if part.holder.admin else "whole" if part.type == "gpu" else part.profile or share
        yield [*lead, (f"{letter} {kind}", ""), (part.holder.api, ""), (str(part.holder), "")]
        lead = [("", "")] * len(lead)
    if lead[0][0]:
        yield [*lead, *[("", "")] * 3]


def bar(gpu: GpuUsage) -> str:
    """One character for each memory slice. Shares have no placement, so they fill the bar from the left."""
    free, partition = ".-" if gpu.all_holders_known else "??"
    cells = [free] * gpu.memory_slices
    filled = 0.0
    for letter, part in [*((partition, part) for part in gpu.parts if not part.holder), *_lettered(gpu)]:
        start, end = 0, len(cells)
        if part.start is not None:
            start, end = part.start, part.start + (part.size or 1)
        elif part.type == "share":
            start, filled = int(filled), filled + (part.fraction * len(cells) if part.fraction else 1)
            end = max(start + 1, round(filled))
        for index in range(start, min(end, len(cells))):
            cells[index] = letter
    return "".join(cells)
