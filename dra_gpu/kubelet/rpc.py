"""gRPC over Unix sockets, wired from the services' descriptors.

The library is grpclib, because grpcio needs 13 MiB more and polls ten times a second for each idle server. One thread
runs its event loop, which nothing may block, so each server answers calls in threads of its own.
"""

import asyncio
import contextlib
import functools
import socket
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import grpclib.client
import grpclib.server
import structlog
from google.protobuf.message_factory import GetMessageClass
from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError

from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.kubelet.connections import Connections
from dra_gpu.node.files import disk_error, signature

log = structlog.get_logger()

T = TypeVar("T")
# From a request to its answer, or to an async generator of them. A DraGpuError becomes the call's status.
Handlers = Mapping[str, Callable[[Any], Any]]
Service = tuple[Any, Handlers]  # with its descriptor

LONGEST_SOCKET_PATH = 107

_starting = threading.Lock()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="grpc", daemon=True).start()
    return loop


def _run(work: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(work, loop).result()


class Server:
    def __init__(self, path: Path, services: Iterable[Service], threads: int) -> None:
        self.path = path
        listener = _listen(path)
        self._signature = signature(path)
        self._methods = _Methods(services, ThreadPoolExecutor(threads, thread_name_prefix=path.stem))
        self._server = _run(self._start(listener))

    def is_in_place(self) -> bool:
        """False once the socket has been removed or replaced."""
        return signature(self.path) == self._signature

    def stop(self, grace: float = 0) -> None:
        """Let calls in flight finish for `grace` seconds."""
        with contextlib.suppress(OSError):
            if self.is_in_place():
                self.path.unlink()
        _run(self._stop(grace))

    async def _start(self, listener: socket.socket) -> Connections:
        server = Connections(self._methods)
        await server.start(sock=listener)
        return server

    async def _stop(self, grace: float) -> None:
        await self._methods.finish(grace)
        await self._server.hang_up()


class _Methods:
    def __init__(self, services: Iterable[Service], pool: ThreadPoolExecutor) -> None:
        self._services, self._pool = services, pool
        self._in_flight: set[asyncio.Future[Any]] = set()

    def __mapping__(self) -> dict[str, Handler]:
        return {
            f"/{service.full_name}/{method.name}": Handler(
                functools.partial(self._serve, handlers[method.name], method.server_streaming),
                Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY,
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for service, handlers in self._services
            for method in service.methods
        }

    async def finish(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._in_flight:  # more can come over a connection that is already open
                    await asyncio.wait(self._in_flight)
        self._pool.shutdown(wait=False)

    async def _serve(
        self, handler: Callable[[Any], Any], streams: bool, stream: grpclib.server.Stream[Any, Any]
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._track(task)
        request = await stream.recv_message()
        if streams:
            answers: AsyncGenerator[Any, None] = handler(request)
            async with contextlib.aclosing(answers):
                async for answer in answers:
                    await stream.send_message(answer)
            return
        work = task.get_loop().run_in_executor(self._pool, _answer, handler, request)
        self._track(work)  # its thread goes on even if the caller gives up
        answer = await asyncio.shield(work)
        if isinstance(answer, GRPCError):
            raise answer
        await stream.send_message(answer)

    def _track(self, work: asyncio.Future[Any]) -> None:
        self._in_flight.add(work)
        work.add_done_callback(self._in_flight.discard)


def _answer(handler: Callable[[Any], Any], request: Any) -> Any:
    """A failure is returned, since nobody may be left to catch it."""
    try:
        return handler(request)
    except Exception as error:
        return GRPCError(
            Status.FAILED_PRECONDITION if isinstance(error, DraGpuError) else Status.UNKNOWN, message_for(error)
        )


def message_for(error: Exception) -> str:
    """What kubelet puts in the pod's Event."""
    if isinstance(error, DraGpuError):
        return str(error)
    log.error("unexpected error", exc_info=error)
    return f"unexpected error in the GPU driver: {error!r}. Its log has the details; please report it."


def _listen(path: Path) -> socket.socket:
    if len(bytes(path)) > LONGEST_SOCKET_PATH:
        raise InputError(f"the socket path {path} is over {LONGEST_SOCKET_PATH} bytes. Use a shorter folder.")
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        listener.listen()
    except OSError as error:
        listener.close()
        raise disk_error("create a socket in", path.parent, error) from error
    return listener


def call(path: Path, service: Any, name: str, request: Any, seconds: float) -> Any:
    """One call on a connection of its own, because the socket is replaced whenever its server restarts."""
    method = service.methods_by_name[name]
    types = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

    async def ask() -> Any:
        async with grpclib.client.Channel(path=str(path)) as channel:
            send: Any = grpclib.client.UnaryUnaryMethod(channel, f"/{service.full_name}/{name}", *types)
            return await send(request, timeout=seconds)

    try:
        return _run(ask())
    except Exception as error:  # the library lets those of sockets, h2 and protobuf through
        raise TemporaryError(f"{name} on {path} failed: {_cause(error, seconds)}") from error


def _cause(error: Exception, seconds: float) -> str:
    status = error.status if isinstance(error, GRPCError) else None
    if isinstance(error, TimeoutError) or status is Status.DEADLINE_EXCEEDED:
        return f"no answer within {seconds:g} s"
    if isinstance(error, GRPCError):
        return error.message or error.status.name
    return getattr(error, "strerror", None) or str(error) or repr(error)


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (TimeoutError, BlockingIOError):
            return True  # somebody is there, with a full backlog
        except OSError:
            return False
    return True


def remove_if_dead(path: Path) -> None:
    if not is_listening(path):
        with contextlib.suppress(OSError):
            path.unlink()
