"""How a simulated function declares its C signature and fills its caller's memory."""

import ctypes
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from dra_gpu.sim.session import Session, Target
from dra_gpu.sim.state import Board, Code, Node, Refusal, require

T = TypeVar("T")
Answer = Callable[..., None]
Finder = Callable[[Session, Node, int], Board | None]


class Argument(enum.IntEnum):  # a plain Enum is slow to hash, and every call looks these up
    GPU = enum.auto()  # handles reach the function as a Target
    DEVICE = enum.auto()  # a GPU or a MIG device
    GPU_INSTANCE = enum.auto()
    COMPUTE_INSTANCE = enum.auto()
    POINTER = enum.auto()
    POINTER_OR_NULL = enum.auto()
    UINT = enum.auto()
    INT = enum.auto()
    MASK = enum.auto()


GPU, DEVICE, GPU_INSTANCE, COMPUTE_INSTANCE, POINTER, POINTER_OR_NULL, UINT, INT, MASK = Argument
HANDLE_KINDS = {
    GPU: ("gpu",),
    DEVICE: ("gpu", "mig"),
    GPU_INSTANCE: ("gpu-instance",),
    COMPUTE_INSTANCE: ("compute-instance",),
}


@dataclass(frozen=True)
class Call:
    answer: Answer
    arguments: tuple[Argument, ...]
    needs_session: bool
    finds: Finder | None  # tells which GPU is meant, where the first argument is no handle


CALLS: dict[str, Call] = {}


def call(
    name: str, *arguments: Argument, needs_session: bool = True, finds: Finder | None = None
) -> Callable[[Answer], Answer]:
    def enter(answer: Answer) -> Answer:
        CALLS[name] = Call(answer, arguments, needs_session, finds)
        return answer

    return enter


def number(name: str, handle: Argument, value: Callable[[Target], int | None]) -> None:
    """Enter a query for one unsigned number. None means that it is not supported."""

    @call(name, handle, POINTER)
    def answer(session: Session, target: Target, out: int) -> None:
        put(out, found(value(target), Code.NOT_SUPPORTED))


def found(value: T | None, otherwise: Code) -> T:
    if value is None:
        raise Refusal(otherwise)
    return value


def put(address: int, value: int, kind: Any = ctypes.c_uint) -> None:
    kind.from_address(address).value = value


def put_handle(address: int, handle: int) -> None:
    put(address, handle, ctypes.c_void_p)


def put_text(address: int, size: int, text: str) -> None:
    content = text.encode() + b"\0"
    require(len(content) <= size, Code.INSUFFICIENT_SIZE)
    ctypes.memmove(address, content, len(content))


def fill(kind: Any, address: int, **fields: Any) -> None:
    structure = kind.from_address(address)
    for name, value in fields.items():
        setattr(structure, name, value)


def require_version(address: int, *versions: int, otherwise: Code = Code.ARGUMENT_VERSION_MISMATCH) -> None:
    require(ctypes.c_uint.from_address(address).value in versions, otherwise)
