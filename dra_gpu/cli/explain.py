"""`dra-gpu explain`."""

import contextlib
import dataclasses
import shutil
import sys
import textwrap
from collections.abc import Iterator
from typing import BinaryIO

import click

from dra_gpu.cli.kubectl_options import Target, complete_names, kubectl_options, read_files
from dra_gpu.cli.terminal import Line, columns, printable, show, show_data
from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.core.wording import quoted
from dra_gpu.explain.controllers import SHORT_NAMES, Family, explain_family
from dra_gpu.explain.diagnose import explain
from dra_gpu.explain.findings import FINE, Explanation, Table, counted
from dra_gpu.explain.manifests import CLAIM_KINDS
from dra_gpu.explain.pod_templates import plain_kind
from dra_gpu.explain.room.mentions import may_have_plans, with_plans
from dra_gpu.explain.snapshot import Snapshot, key_of
from dra_gpu.explain.workloads import wants_devices
from dra_gpu.kube.client import Json
from dra_gpu.kube.snapshot_reader import SnapshotReader

WIDEST_TEXT = 110
LONGEST_DETAIL = 100
OFFLINE = "Offline, so admission, the objects that a pod names and whether dra-gpu runs are not checked."
Subjects = tuple[list[Json], list[Family]]  # what is explained as it is, and controllers with their pods


@click.command("explain")
@click.argument("subject", metavar="[POD | TYPE/NAME]", required=False, shell_complete=complete_names("Pod"))
@click.argument("name", metavar="", required=False)
@click.option("-f", "--filename", type=click.File("rb"), multiple=True, help="Manifests to check; - reads stdin.")
@click.option("-o", "--output", type=click.Choice(["table", "json", "yaml"]), default="table")
@kubectl_options
def command(subject: str | None, name: str | None, filename: tuple[BinaryIO, ...], target: Target, output: str) -> None:
    """Say why a pod, or a controller such as deploy/NAME, waits for its GPUs, or whether manifests would get theirs.

    With neither, explain all that waits for a GPU. Nothing is changed. The exit status is 1 if there is a cause to act
    on, or if something could not be checked.

    -f takes YAML, JSON or a List of pods, the built-in controllers, claims, templates and DeviceClasses. It also finds
    the pod templates of Kubeflow, Ray, JobSet and LeaderWorkerSet. Other objects in the files, such as ConfigMaps,
    count as existing.

    For a cluster's real state offline, give --devices the output of:

    \b
    kubectl get resourceslices,deviceclasses,resourceclaims,resourceclaimtemplates,nodes,pods,events -A -o json

    A full answer needs list on those kinds, resourcequotas and devicetaintrules, and get on what the pod names, such
    as Secrets, whose values are never printed. The dry runs are made in your name, and need create on pods, claims and
    the files' controllers. With fewer rights, a note says what is missing.

    -o json gives `items`, each with `fits`, `cause` (`kind`, `summary` and `remedy`) and `requests`. `fits` is true,
    false or null, and says only whether the pod can be given its devices, so a pod can fit and still have a cause. The
    kinds fits, running and no-request mean that all is well.
    """
    if subject and (filename or target.all_namespaces):
        raise click.UsageError("POD and TYPE/NAME go with neither -f nor -A.")
    if subject and name is None:
        subject, _, name = subject.partition("/") if "/" in subject else ("pod", "", subject)
    inputs, families = read_files(filename), list[Family]()
    if target.devices:
        snapshot, namespace = target.offline(), target.namespace or "default"
        snapshot.gaps += (OFFLINE,)
        if not filename:
            inputs, families = _dumped(snapshot, None if target.all_namespaces else namespace, subject, name or "")
    else:
        client = target.connect()
        reader, namespace = SnapshotReader(client), target.namespace or client.namespace
        if not filename:
            inputs, families = _stored(reader, None if target.all_namespaces else namespace, subject, name or "")
        subjects = inputs + [each for family in families for each in family.subjects]
        snapshot = reader.for_explain(subjects, namespace) if subjects else Snapshot({})
    found = explain(inputs, snapshot, namespace)
    for family in families:  # without a subject, their pending pods are among the inputs
        found += [item for item in explain_family(family, snapshot, namespace) if subject or item.kind != "Pod"]
    if not (target.devices or filename):
        found = _with_plans(found, subjects, snapshot, reader)
    if filename and not found:
        raise InputError("-f holds no pod, workload, claim or template. Is it the right file?")
    if output == "table":
        show(_report(found, snapshot, "any namespace" if target.all_namespaces else f"namespace {namespace}"))
    else:
        show_data({"items": [dataclasses.asdict(item) for item in found], "notes": snapshot.gaps}, output)
    sys.exit(0 if all(item.cause.kind in FINE for item in found) else 1)


def _with_plans(
    found: list[Explanation], subjects: list[Json], snapshot: Snapshot, reader: SnapshotReader
) -> list[Explanation]:
    """Without the rights for a plan, none is mentioned."""
    pods = may_have_plans(found, subjects)
    if pods and not snapshot.forbidden:
        with contextlib.suppress(TemporaryError):
            return with_plans(found, pods, reader.for_room(pods, snapshot))
    return found


def _stored(reader: SnapshotReader, namespace: str | None, kind: str | None, name: str) -> Subjects:
    if kind is None or namespace is None:
        return reader.pending_pods(namespace), reader.refused_controllers(namespace)
    found = reader.pod(namespace, name) if kind == "pod" else reader.find(kind, namespace, name)
    return ([found], []) if found["kind"] in ("Pod", *CLAIM_KINDS) else ([], [reader.family(found, namespace)])


def _dumped(snapshot: Snapshot, namespace: str | None, kind: str | None, name: str) -> Subjects:
    objects = [each for listed in snapshot.objects.values() for each in listed if namespace in (None, key_of(each)[1])]
    if kind is None:
        pods = (each for each in objects if each["kind"] == "Pod" and each.get("status", {}).get("phase") == "Pending")
        return list(filter(wants_devices, pods)), []
    word = kind.lower().partition(".")[0]
    word = SHORT_NAMES.get(word, word)
    for found in objects:
        if key_of(found)[2] == name and plain_kind(found).lower() in (word, word.removesuffix("s")):
            return ([found], []) if found["kind"] in ("Pod", *CLAIM_KINDS) else ([], [Family.of(found, objects)])
    raise InputError(f"--devices holds no {kind} {quoted(name)} in namespace {namespace}. Pass its manifest with -f.")


def _report(found: list[Explanation], snapshot: Snapshot, where: str) -> Iterator[Line]:
    if not found:
        yield [(f"No pod in {where} is waiting for a GPU.", "")]
    for index, item in enumerate(found):
        if index:
            yield []
        yield [(f"{item.kind} {item.namespace}/{item.name}", "bold")]
        for table in item.requests:
            yield from _table(table)
        for note in (*item.notes, *(snapshot.gaps if index + 1 == len(found) else ())):
            yield from _paragraph("Note", note, "dim")
        if item.cause.kind in FINE:
            yield from _paragraph("Fits" if item.cause.kind == "fits" else "Fine", item.cause.summary, "bold green")
        else:
            title = "Unknown" if item.cause.kind == "unknown" else "Cause"
            yield from _paragraph(title, item.cause.summary, "bold yellow" if item.fits is None else "bold red")
            yield from _paragraph("Remedy", item.cause.remedy, "bold")


def _table(table: Table) -> Iterator[Line]:
    asked = counted(table.count, "device") if table.count else "all devices of a node"
    owner = f"Claim {table.claim}, request" if table.claim else "Limit"
    yield [(f"  {owner} {table.request}: {asked}", "")]
    rows = [[(title, "dim") for title in ("STEP", "DEVICES", "NODES", "")]]
    for row in table.steps:
        detail = row.detail if len(row.detail) <= LONGEST_DETAIL else row.detail[: LONGEST_DETAIL - 3] + "..."
        rows.append(
            [(text, "" if row.nodes else "red") for text in (row.step, str(row.devices), str(row.nodes), detail)]
        )
        if not row.devices:
            break
    yield from columns(rows, right=(1, 2), indent="    ")


def _paragraph(title: str, text: str, style: str) -> Iterator[Line]:
    width = max(40, min(WIDEST_TEXT, shutil.get_terminal_size((WIDEST_TEXT, 0)).columns))
    parts = textwrap.wrap(printable(text), width - 10, break_long_words=False, break_on_hyphens=False)
    for index, part in enumerate(parts):
        yield [(f"  {'' if index else title + ':':7} ", style), (part, "")]
