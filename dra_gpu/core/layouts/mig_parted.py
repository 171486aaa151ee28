"""NVIDIA's mig-parted file: named layouts, each a list of entries that say which GPUs get which MIG devices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from dra_gpu.core.config.document import read_document
from dra_gpu.core.config.values import Report, Value
from dra_gpu.core.errors import InputError
from dra_gpu.core.gpu.inventory import Gpu
from dra_gpu.core.wording import quoted

ENTRY_KEYS = ("devices", "device-filter", "mig-enabled", "mig-devices")
MAX_INDEX = 1023
MAX_COUNT = 64  # no GPU has more than seven MIG devices, which `placement` says in its own words
PROFILE = re.compile(r"(?:([1-9])c\.)?([1-9]g\.[0-9]{1,4}gb(?:[+-][a-z][a-z0-9.,+-]{0,30})?)")
_PCI_IDS = re.compile(r"(0x[0-9a-f]{8}|[1-9][0-9]{5,9})(?::(0x[0-9a-f]{1,8}|[1-9][0-9]{0,9}))?")

Counts = tuple[tuple[str, int], ...]  # how many MIG devices of each name


@dataclass(frozen=True)
class Entry:
    enabled: bool
    counts: Counts = ()
    indexes: frozenset[int] | None = None  # None: all
    boards: tuple[tuple[int, int | None], ...] = ()  # PCI IDs, each perhaps with a subsystem's. Empty: any
    where: str = field(default="", compare=False)

    def selects(self, gpu: Gpu) -> bool:
        is_board = any(pci_id == gpu.pci_id and sub in (None, gpu.pci_subsystem_id) for pci_id, sub in self.boards)
        return (is_board or not self.boards) and (self.indexes is None or gpu.index in self.indexes)


Layouts = Mapping[str, tuple[Entry, ...]]


def parse_layouts(content: bytes, source: str) -> Layouts:
    """`source` names the file in messages. Raises InputError with every fault, one to a line."""
    document, report = read_document(content, source), Report()
    if document.content is None:
        raise InputError(f"{source}:1: the file is empty. It needs version and mig-configs.")
    if isinstance(document.content, dict) and {"apiVersion", "kind"} <= document.content.keys():
        raise InputError(f"{source}:{document.line}: this is a Kubernetes manifest. Give the text under config.yaml.")
    keys = ("version", "mig-configs")
    fields = Value(document, "", source, report).fields(keys, strict=keys, required=keys)
    fields["version"].choice("v1")
    layouts = {name: _entries(value) for name, value in _named(fields["mig-configs"], "layouts' names").items()}
    if fields["mig-configs"].node.content == {}:
        fields["mig-configs"].fail("there is no layout. Add one.")
    report.finish()
    return layouts


def _named(value: Value, what: str) -> dict[str, Value]:
    """A mapping whose keys the user chooses."""
    if not isinstance(value.node.content, dict):
        value.expected(f"a mapping of {what}")
        return {}
    found: dict[str, Value] = {}
    for key, node in value.node.content.items():
        name = key.strip()
        shown = name if name.isprintable() and len(name) <= 63 else quoted(name)
        child = Value(node, f"{value.path}.{shown}", value.source, value.report)
        if name in found:
            child.fail(f"already set on line {found[name].node.line}. Keep one.")
        found[name] = child
    return found


def _entries(layout: Value) -> tuple[Entry, ...]:
    if layout.node.content in (None, []):
        layout.fail("the layout has no entry. Add one, with devices and mig-enabled.")
    return tuple(map(_entry, layout.items()))


def _entry(value: Value) -> Entry:
    fields = value.fields(ENTRY_KEYS, strict=ENTRY_KEYS, required=("devices", "mig-enabled"))
    enabled, counts = fields["mig-enabled"].boolean(), _counts(fields["mig-devices"])
    if enabled and not fields["mig-devices"].given:
        value.fail("mig-devices is missing. For MIG mode without instances, write mig-devices: {}.")
    if enabled is False and counts:
        fields["mig-devices"].fail("there are MIG devices, but mig-enabled is false. Change one of the two.")
    boards = tuple(filter(None, map(_board, fields["device-filter"].words())))
    return Entry(bool(enabled), counts, _indexes(fields["devices"]), boards, value.where)


def _indexes(value: Value) -> frozenset[int] | None:
    if value.is_word("all"):
        return None
    if not isinstance(value.node.content, list):
        value.expected("all, or a list of indexes such as [0, 1]")
        return frozenset()
    indexes = (item.integer(0, MAX_INDEX) for item in value.items())
    return frozenset(index for index in indexes if index is not None)


def _board(value: Value) -> tuple[int, int | None] | None:
    content = value.node.content
    if not (match := isinstance(content, str) and _PCI_IDS.fullmatch(content.strip().lower())):
        value.expected("a PCI device ID followed by its vendor's, such as 0x233010DE")
        return None
    return int(match[1], 0), int(match[2], 0) if match[2] else None


def _counts(value: Value) -> Counts:
    counts = {}
    for name, count in _named(value, "MIG profiles to numbers").items():
        if not PROFILE.fullmatch(name.lower()):
            count.fail("this is no MIG profile. They look like 1g.10gb, 1g.10gb+me and 1c.3g.40gb.")
        elif name.lower() in counts:
            count.fail("this profile is already listed. Keep one.")
        elif not count.given:
            count.fail("has no value. Say how many.")
        else:
            counts[name.lower()] = count.integer(0, MAX_COUNT)
    if set(counts.values()) == {0}:
        value.fail("every number is 0. For MIG mode without instances, write mig-devices: {}.")
    return tuple((name, count) for name, count in counts.items() if count)
