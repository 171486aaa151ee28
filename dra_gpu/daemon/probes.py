"""The HTTP server for liveness, readiness, metrics and `top`.

Any pod can reach the port, so its use of files, threads, memory and CPU is bounded. A full server closes old
connections rather than refusing new ones, because the next one may be kubelet's probe.
"""

import asyncio
import contextlib
import io
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

import structlog

from dra_gpu.core.errors import InputError
from dra_gpu.core.usage.top import PATH as TOP_PATH

TEXT = "text/plain; version=0.0.4; charset=utf-8"
MOST_CONNECTIONS = 128  # an eighth of the usual limit on open files
# Accepting pauses after each batch, which bounds a flood's CPU and gives every connection time to be answered.
# At this pace a full listen queue empties in 3.2 s, and a probe waits for 5 s.
BATCH, PAUSE_SECONDS, LISTEN_QUEUE = 64, 0.05, 4096
CONNECTION_SECONDS = 10.0  # for request and response together; Prometheus usually waits as long
LONGEST_REQUEST = 32 * 1024  # room for a bearer token
SCRAPE_CPU_SHARE = 0.2

_END_OF_HEADERS = re.compile(rb"\n\r?\n")

Probe = Callable[[], Sequence[str]]  # returns what is wrong, without blocking


def serve_probes(
    address: tuple[str, int],
    liveness: Probe,
    readiness: Probe,
    metrics_path: str,
    metrics: Callable[[], bytes],
    top: Callable[[], bytes] | None = None,
) -> None:
    both = not address[0] and socket.has_dualstack_ipv6()  # a pod may have only an IPv6 address
    family = socket.AF_INET6 if both or ":" in address[0] else socket.AF_INET
    dual_stack = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(address, family=family, backlog=LISTEN_QUEUE, dualstack_ipv6=dual_stack)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {address[0]}:{address[1]}: {cause}. Choose another --http-endpoint."
        ) from error
    listener.setblocking(False)
    pages = {path: _Scrapes(render) for path, render in ((TOP_PATH, top), (metrics_path, metrics)) if render}
    server = _Server({"/healthz": liveness, "/readyz": readiness}, metrics_path, pages)
    threading.Thread(target=asyncio.run, args=[server.serve(listener)], name="http", daemon=True).start()


class _Scrapes:
    """Scrapes that overlap share one rendering. It has its own thread, so a slow GPU delays no probe."""

    def __init__(self, render: Callable[[], bytes]) -> None:
        self._render, self._thread = render, ThreadPoolExecutor(1, "metrics")
        self._current: asyncio.Future[bytes] | None = None
        self._not_before = 0.0

    async def next(self) -> bytes:
        if self._current is None or self._current.done():
            self._current = asyncio.wrap_future(self._thread.submit(self._paced))
        return await asyncio.shield(self._current)

    def _paced(self) -> bytes:
        time.sleep(max(0, self._not_before - time.monotonic()))
        began, used = time.monotonic(), time.thread_time()
        try:
            return self._render()
        finally:
            self._not_before = began + (time.thread_time() - used) / SCRAPE_CPU_SHARE


class _Exchange(BaseHTTPRequestHandler):
    """The standard library's HTTP, on bytes in memory. On a socket it would need a thread for each client."""

    default_request_version = "HTTP/1.0"

    def __init__(self, request: bytes) -> None:
        self.rfile, self.wfile = io.BytesIO(request), io.BytesIO()
        self.raw_requestline, self.request_version = self.rfile.readline(), self.default_request_version
        self.is_valid = self.parse_request() and len(request) <= LONGEST_REQUEST

    def response(self, status: HTTPStatus, body: bytes) -> tuple[bytes, bytes]:
        """In two parts, so that all the clients of one scrape share its body."""
        self.wfile = output = io.BytesIO()
        self.send_response_only(status)
        self.send_header("Content-Type", TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return output.getvalue(), body

    def log_message(self, *arguments: object) -> None:
        pass


@dataclass
class _Connection:
    peer: str
    has_asked: bool = False


class _Server:
    def __init__(self, probes: dict[str, Probe], metrics_path: str, pages: dict[str, _Scrapes]) -> None:
        self._probes, self._metrics_path, self._pages = probes, metrics_path, pages
        self._open: dict[asyncio.Task[None], _Connection] = {}  # oldest first

    async def serve(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):  # without a free file, the client waits in the listen queue
                for _ in range(BATCH):
                    client, address = await asyncio.get_running_loop().sock_accept(listener)
                    connection = _Connection(address[0])
                    task = asyncio.create_task(self._handle(client, connection))
                    self._open[task] = connection
                    task.add_done_callback(self._open.pop)
            await asyncio.sleep(PAUSE_SECONDS)
            await self._make_room()

    async def _make_room(self) -> None:
        """The peer with the most connections loses them first, beginning with its oldest unfinished requests."""
        counts = Counter(connection.peer for connection in self._open.values())
        tasks = sorted(self._open, key=lambda task: (-counts[self._open[task].peer], self._open[task].has_asked))
        if surplus := tasks[: BATCH - MOST_CONNECTIONS]:
            for task in surplus:
                task.cancel()
            await asyncio.wait(surplus)

    async def _handle(self, client: socket.socket, connection: _Connection) -> None:
        loop = asyncio.get_running_loop()
        with client, contextlib.suppress(OSError):  # the client hung up, or its time is over
            async with asyncio.timeout(CONNECTION_SECONDS):
                exchange = _Exchange(await _read_request(client))
                connection.has_asked = True
                for part in exchange.response(*await self._answer(exchange)):
                    await loop.sock_sendall(client, part)

    async def _answer(self, exchange: _Exchange) -> tuple[HTTPStatus, bytes]:
        if not exchange.is_valid:
            return HTTPStatus.BAD_REQUEST, f"Send an HTTP/1 request of at most {LONGEST_REQUEST} bytes.\n".encode()
        method, path = exchange.command, exchange.path.partition("?")[0]
        if method != "GET":
            return HTTPStatus.NOT_IMPLEMENTED, b"Use GET.\n"
        try:
            if path in self._pages:
                return HTTPStatus.OK, await self._pages[path].next()
            if path not in self._probes:
                return HTTPStatus.NOT_FOUND, f"Try /healthz, /readyz or {self._metrics_path}.\n".encode()
            if problems := self._probes[path]():
                return HTTPStatus.SERVICE_UNAVAILABLE, "\n".join([*problems, ""]).encode()
        except Exception:
            structlog.get_logger().exception("cannot answer an HTTP request")
            return HTTPStatus.INTERNAL_SERVER_ERROR, b"dra-gpu's log has the error.\n"
        return HTTPStatus.OK, b"ok\n"


async def _read_request(client: socket.socket) -> bytes:
    request = b""
    while more := await asyncio.get_running_loop().sock_recv(client, LONGEST_REQUEST + 1 - len(request)):
        request += more
        if len(request) > LONGEST_REQUEST or _END_OF_HEADERS.search(request, max(0, len(request) - len(more) - 2)):
            return request
        await asyncio.sleep(PAUSE_SECONDS / 2)  # so that a client which sends single bytes costs little
    raise ConnectionResetError
