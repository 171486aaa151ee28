"""For pure functions that are called again and again with arguments that seldom change."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def remember_last(function: Callable[P, T]) -> Callable[P, T]:
    """Unlike `lru_cache` it hashes nothing, and comparing an object with itself is free.

    Neither the arguments nor the result may be changed afterwards.
    """
    last: tuple[object, T] | None = None

    @functools.wraps(function)
    def remembering(*arguments: P.args, **named: P.kwargs) -> T:
        nonlocal last
        known, key = last, (arguments, named)
        last = known = (key, known[1] if known and known[0] == key else function(*arguments, **named))
        return known[1]

    return remembering
