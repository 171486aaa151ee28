"""grpclib's server, mended for connections that last as long as kubelet does.

It uses the library's private parts, which is why pyproject.toml holds grpclib to one minor version.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

import grpclib.server
from grpclib.protocol import H2Protocol, Stream
from h2.connection import H2Connection
from h2.settings import SettingCodes

# With h2's 100, the prepares of a full node could keep out the unprepare that they are waiting for.
MOST_CALLS = 512
# h2 would remember the last 65,536 calls on a connection.
H2Connection.MAX_CLOSED_STREAMS = 256
# asyncio takes this many turns of its loop from accepting a connection to setting it up.
TURNS_TO_CONNECT = 3


class Connections(grpclib.server.Server):
    def __init__(self, methods: Any) -> None:
        super().__init__([methods])
        self._open: weakref.WeakSet[_Connection] = weakref.WeakSet()

    async def hang_up(self) -> None:
        """The library's `close` leaves connections open, and kubelet would go on using them."""
        assert isinstance(self._server, asyncio.Server)
        for listener in self._server.sockets:
            self._loop.remove_reader(listener)
        for _ in range(TURNS_TO_CONNECT):
            await asyncio.sleep(0)
        self.close()
        for connection in list(self._open):
            if hasattr(connection, "processor"):
                connection.processor.close()

    def _protocol_factory(self) -> H2Protocol:
        self.__gc_step__()
        calls = _Calls(self._mapping, self._codec, self._status_details_codec, self.__dispatch__)
        self._handlers.add(calls)
        self._open.add(connection := _Connection(calls, self._config, self._h2_config))
        return connection


class _Connection(H2Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.connection._connection.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: MOST_CALLS})
        self.connection.flush()


class _Calls(grpclib.server.Handler):
    def accept(self, stream: Stream, headers: Any, release_stream: Callable[[], Any]) -> None:
        """The library never releases a call that is cancelled before its task has begun."""
        release_once = functools.cache(release_stream)
        super().accept(stream, headers, release_once)
        self._tasks[stream].add_done_callback(lambda _: release_once())
