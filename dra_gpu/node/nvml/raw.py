"""Calls NVML's C functions without pynvml's wrappers, and turns their outputs into plain values and back."""

import contextlib
import ctypes
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pynvml

from dra_gpu.node.nvml.queries import FIELD_VALUES, HANDLE, TEXT, Query

# Addresses and times say nothing about the machine, and the caller sets the version.
NOT_KEPT = ("timestamp", "timeStamp", "latencyUsec", "version")
LIST_LENGTH = 1024  # more processes than a GPU can run
UUID_BYTES = ctypes.c_uint8 * 16


class Reply(NamedTuple):
    code: int
    outputs: dict[str, object]
    handles: list[Any]


def ask(library: object, query: Query, *arguments: Any) -> Reply:
    """`arguments` are all those before the outputs."""
    function = getattr(library, query.function, None)
    if function is None:
        return Reply(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, {}, [])
    if query.items:
        return _ask_for_list(function, query, arguments)
    buffers = {name: kind() for name, kind in query.outputs.items()}
    pointers: list[Any] = [ctypes.byref(buffer) for buffer in buffers.values()]
    if query.version:
        buffers["value"].version = query.version
    if query.function == FIELD_VALUES:
        buffers["value"].fieldId, arguments = arguments[1], (arguments[0], 1)
    if "text" in buffers:
        pointers.append(ctypes.sizeof(TEXT))
    if code := function(*arguments, *pointers):
        return Reply(code, {}, [])
    return Reply(0, read(buffers), [buffer for buffer in buffers.values() if isinstance(buffer, HANDLE)])


def _ask_for_list(function: Any, query: Query, arguments: Sequence[Any]) -> Reply:
    items, count = (query.items * LIST_LENGTH)(), ctypes.c_uint(LIST_LENGTH)
    pointers = (ctypes.byref(count), items) if query.count_first else (items, ctypes.byref(count))
    if code := function(*arguments, *pointers, *query.after):
        return Reply(code, {}, [])
    found = items[: count.value]
    if query.items is HANDLE:
        return Reply(0, {"count": len(found)}, [HANDLE(address) for address in found])
    return Reply(0, {"count": len(found), "items": [read({"value": item}) for item in found]}, [])


def _leaves(name: str, buffer: Any) -> Iterator[tuple[str, Any]]:
    """Each number and text in a buffer, as a ctypes object over the same memory."""
    if isinstance(buffer, ctypes.Structure):
        for member, kind, *_ in buffer._fields_:
            if member not in NOT_KEPT:
                yield from _leaves(member, kind.from_buffer(buffer, getattr(type(buffer), member).offset))
    elif isinstance(buffer, pynvml.c_nvmlValue_t):
        yield name, ctypes.c_ulonglong.from_buffer(buffer)  # all its bits, whichever member is meant
    elif not isinstance(buffer, HANDLE) and not hasattr(type(buffer), "contents"):
        yield name, buffer


def read(buffers: Mapping[str, Any]) -> dict[str, object]:
    """Structures are flattened, and their members keep NVML's names."""
    return {name: _plain(leaf) for output in buffers.items() for name, leaf in _leaves(*output)}


def _plain(leaf: Any) -> object:
    if isinstance(leaf, UUID_BYTES):
        return str(uuid.UUID(bytes=bytes(leaf)))
    return leaf.value.decode(errors="replace") if isinstance(leaf.value, bytes) else leaf.value


def write(buffers: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
    """The reverse of `read`. Raises ValueError for a value that is missing, or that its C type cannot hold."""
    for output in buffers.items():
        for name, leaf in _leaves(*output):
            value = outputs.get(name)
            with contextlib.suppress(TypeError, ValueError, AttributeError):
                if isinstance(leaf, UUID_BYTES):
                    leaf[:] = list(uuid.UUID(value).bytes)
                else:
                    leaf.value = value.encode()[: ctypes.sizeof(leaf) - 1] if isinstance(value, str) else value
            if type(value) not in (int, str) or _plain(leaf) != value:
                raise ValueError(f"its {name} cannot be {value!r:.40}")
