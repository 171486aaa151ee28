"""YAML or JSON as plain values whose mappings and strings remember where they stood."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import yaml

from dra_gpu.core.errors import InputError
from dra_gpu.core.wording import quoted

MAX_BYTES = 128 * 2**20  # a dump of a few thousand nodes
MAX_DEPTH = 64
MAX_ALIASED = 100_000  # values that aliases stand for
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
TYPED = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
RESOLVER: Any = yaml.resolver.Resolver()


class Fields(dict[str, Any]):
    """A mapping from a file. A key whose value is null is left out, as the API server would leave it."""

    place: str
    places: dict[str, str]  # of each key


class Text(str):
    """A string from a file."""

    source: str
    lines: list[str]
    start: tuple[int, int]

    def place(self, line: int, column: int) -> str:
        """Where a position in this string is in the file, whose quotes, folds and indentation are not part of it."""
        before = self.split("\n")[:line]
        before[-1] = before[-1][:column]
        row, offset = found = self.start
        for char in "".join("".join(before).split()):
            while row < len(self.lines) and (offset := self.lines[row].find(char, offset)) < 0:
                row, offset = row + 1, 0
            if row == len(self.lines):
                break
            found, offset = (row, offset), offset + 1
        return f"{self.source}:{found[0] + 1}:{found[1] + 1}"


def read_documents(content: bytes, source: str, *, places: bool = True) -> list[Any]:
    """Without `places`, JSON is read by a much faster parser."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{source}: the file is larger than {MAX_BYTES // 2**20} MiB. Is it the right file?")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.") from None
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if not places:
        with contextlib.suppress(ValueError, RecursionError):
            return [json.loads(text, object_hook=without_nulls)]
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs
    try:
        return _Reader(text, source).documents()
    except yaml.MarkedYAMLError as error:
        cause = f"{error.problem} {error.context or ''}".strip()
        place = _place(source, error.problem_mark)
        raise InputError(f"{place}: not valid YAML: {cause}. Check quotes and indent with spaces.") from None
    except yaml.YAMLError:
        index = next((i for i, char in enumerate(text) if not char.isprintable() and not char.isspace()), 0)
        line, column = text.count("\n", 0, index) + 1, index - text.rfind("\n", 0, index)
        raise InputError(f"{source}:{line}:{column}: remove the control character {quoted(text[index])}.") from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None} if None in fields.values() else fields


def _place(source: str, mark: Any) -> str:
    return f"{source}:{mark.line + 1}:{mark.column + 1}"


class _Reader:
    """Builds from the parser's events, so that depth and aliases are refused before they cost anything."""

    def __init__(self, text: str, source: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, LOADER)
        self._source, self._lines = source, text.split("\n")
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._written = self._aliased = 0

    def documents(self) -> list[Any]:
        found = (self._value(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent))
        return [document for document in found if document is not None]

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{_place(self._source, event.start_mark)}: {problem}")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"no anchor {quoted(event.anchor)} ends above. Quote text that starts with *.")
            value, size = self._anchors[event.anchor]
            self._aliased += size
            if self._aliased > MAX_ALIASED:
                raise self._error(event, f"aliases stand for more than {MAX_ALIASED} values. Write them out.")
            return value
        if depth > MAX_DEPTH:
            raise self._error(event, f"values nest more than {MAX_DEPTH} deep. Is it the right file?")
        if event.tag and event.tag.startswith("!"):
            raise self._error(event, f"YAML reads {quoted(event.tag)} as a tag. Quote text that starts with !.")
        before = self._written + self._aliased
        self._written += 1
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until_end()]
        else:
            value = self._mapping(event, depth)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._written + self._aliased - before)
        return value

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _scalar(self, event: Any) -> Any:
        tag = event.tag or RESOLVER.resolve(yaml.ScalarNode, event.value[:200], event.implicit)
        if tag in TYPED and len(event.value) < 200:
            with contextlib.suppress(ValueError, LookupError):
                return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, event.value))
        text, mark = Text(event.value), event.start_mark
        text.source, text.lines = self._source, self._lines
        text.start = (mark.line + 1, 0) if event.style in ("|", ">") else (mark.line, mark.column + bool(event.style))
        return text

    def _mapping(self, start: Any, depth: int) -> Fields:
        fields = Fields()
        fields.place, fields.places = _place(self._source, start.start_mark), {}
        for event in self._until_end():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a word. Is this a template that was never rendered?")
            if event.value in fields.places:
                raise self._error(event, f"{quoted(event.value)} is set twice. Keep one, or put --- between objects.")
            value = self._value(next(self._events), depth + 1)
            if event.value == "<<":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self._error(event, "<< takes a mapping or a list of mappings.")
                    fields.update(base | fields)
                continue
            fields.places[event.value] = _place(self._source, event.start_mark)
            if value is not None:
                fields[event.value] = value
        return fields
