"""The latest value of something: threads set it, and streams follow it."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Feed(Generic[T]):
    def __init__(self, value: T) -> None:
        self._mutex = threading.Lock()
        self._value, self._closed = value, False
        self._wakers: set[Callable[[], object]] = set()

    def send(self, value: T, *, even_if_same: bool = False) -> None:
        with self._mutex:
            if even_if_same or value != self._value:
                self._value = value
                self._wake()

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            self._wake()

    async def follow(self, repeat_seconds: float | None = None) -> AsyncGenerator[T, None]:
        """Yield the value now and after each change, until the feed is closed."""
        changed = asyncio.Event()
        waker = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, changed.set)
        self._wakers.add(waker)
        try:
            while not self._closed:
                changed.clear()
                yield self._value
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(repeat_seconds):
                        await changed.wait()
        finally:
            self._wakers.discard(waker)

    def _wake(self) -> None:
        for waker in self._wakers.copy():
            waker()
