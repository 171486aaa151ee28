"""A YAML or JSON file as a tree of text that remembers its lines.

Scalars stay text until the key that takes them asks for a type. So `off` is a word where a word is wanted, and "4" is
a number where a number is.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from dra_gpu.core.errors import InputError
from dra_gpu.core.wording import quoted

# Far above any real configuration, and low enough that the worst file is refused in about a second.
MAX_BYTES = 128 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000  # an alias counts as all that it stands for

NULLS = ("", "~", "null", "Null", "NULL")
STANDARD_TAG = "tag:yaml.org,2002:"
TAGS = {None, *(STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class Node:
    content: "str | list[Node] | dict[str, Node] | None"
    line: int  # of its key, if it has one


def children(node: Node) -> list[Node]:
    if isinstance(node.content, dict):
        return list(node.content.values())
    return node.content if isinstance(node.content, list) else []


def _height(node: Node) -> int:
    return max((1 + _height(child) for child in children(node)), default=0)


def read_document(content: bytes, source: str) -> Node:
    if len(content) > MAX_BYTES:
        raise InputError(f"{source}: the file is larger than {MAX_BYTES // 1024} KiB. Is it the right file?")
    text = _with_plain_spaces(_decode(content, source))
    try:
        return _Builder(yaml.parse(text, yaml.SafeLoader), source).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = f"{error.problem}"
        if "'\\t'" in cause:
            cause = "YAML does not allow a tab here. Use spaces"
        elif error.context and error.context_mark:
            cause += f", {error.context} that starts on line {error.context_mark.line + 1}"
        raise InputError(f"{source}:{line}: not valid YAML: {cause}.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{source}:{line}: remove the control character {quoted(text[error.position])}.") from error
    except (ValueError, OverflowError) as error:  # the scanner passes on what chr() and int() raise
        raise InputError(f"{source}: not valid YAML: {error}.") from error


def _decode(content: bytes, source: str) -> str:
    encoding = next((name for mark, name in MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and content[:2].count(0) == 1:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}:{line}: the text is not UTF-8 or UTF-16. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _with_plain_spaces(text: str) -> str:
    """Web pages indent with no-break spaces, and PyYAML refuses tabs even where JSON and YAML allow them."""
    is_json = text.lstrip().startswith("{")
    lines = []
    for line in text.replace("\N{NO-BREAK SPACE}", " ").split("\n"):
        body = line.lstrip(" \t")
        indented_by_tabs = "\t" in line[: len(line) - len(body)] and body[:1] not in ("", "#")
        lines.append(line if indented_by_tabs and not is_json else line.replace("\t", " "))
    return "\n".join(lines)


class _Builder:
    """Works from the parser's events, so that a limit stops it before the rest of the file is read."""

    def __init__(self, events: Iterator[yaml.Event], source: str) -> None:
        self._events = events
        self._source = source
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._count = 0

    def document(self) -> Node:
        found = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, depth=1)
                if node.content is None:
                    continue
                if found.content is not None:
                    raise self._error(node.line, "a second YAML document starts here. Remove the --- above it.")
                found = node
        return found

    def _node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        self._check_depth(depth, line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(line, f"no anchor {quoted(event.anchor)} ends above. Quote text that starts with *.")
            node, size = self._anchors[event.anchor]
            self._spend(size, line)
            self._check_depth(depth + _height(node), line)
            return node
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        if event.tag not in TAGS:
            # Dropping the tag would turn the selector `! (a == b)` into its opposite.
            raise self._error(line, f"YAML reads {quoted(event.tag)} as a tag. Quote text that starts with !.")
        before = self._count
        self._spend(1, line)
        if isinstance(event, yaml.ScalarEvent):
            # JSON escapes a character beyond U+FFFF as two halves, which PyYAML leaves apart.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            node = Node(None if event.style is None and text in NULLS else text, line)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self._children(depth)), line)
        else:
            node = Node(self._mapping(depth), line)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._count - before)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        nodes = self._children(depth)
        for key in nodes:
            if not isinstance(key.content, str):
                raise self._error(key.line, "a key must be a word. Is this a template that was never rendered?")
            if first := entries.get(key.content):
                raise self._error(key.line, f"{quoted(key.content)} is already set on line {first.line}. Keep one.")
            entries[key.content] = Node(next(nodes).content, key.line)
        if merged := entries.pop("<<", None):
            for base in merged.content if isinstance(merged.content, list) else [merged]:
                if not isinstance(base.content, dict):
                    raise self._error(merged.line, "<< takes a mapping or a list of mappings.")
                entries = base.content | entries
        return entries

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(line, f"values are nested more than {MAX_DEPTH} deep.")

    def _spend(self, values: int, line: int) -> None:
        self._count += values
        if self._count > MAX_VALUES:
            raise self._error(line, f"the file holds more than {MAX_VALUES} values, counting what aliases stand for.")

    def _error(self, line: int, cause: str) -> InputError:
        return InputError(f"{self._source}:{line}: {cause}")
