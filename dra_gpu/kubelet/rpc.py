"""gRPC over Unix sockets, wired from the services' descriptors."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message_factory import GetMessageClass

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.node.files import disk_error, signature

T = TypeVar("T")
Handlers = Mapping[str, Callable[[Any, grpc.ServicerContext], Any]]
Service = tuple[Any, Handlers]  # with its descriptor

LONGEST_SOCKET_PATH = 107
# Strict servers refuse the socket's path as an authority. A subchannel of its own keeps one failure from
# putting every later channel to that socket into back-off.
_CHANNEL_OPTIONS = [("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1)]


class Server:
    def __init__(self, path: Path, services: Iterable[Service], threads: int) -> None:
        """An open stream occupies one of the threads."""
        if len(bytes(path)) > LONGEST_SOCKET_PATH:
            raise InputError(f"the socket path {path} is over {LONGEST_SOCKET_PATH} bytes. Use a shorter folder.")
        self.path = path
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix=path.stem)
        self._server = grpc.server(self._pool, [_handler(*service) for service in services])
        try:
            path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            self._server.add_insecure_port(f"unix:{path}")
        except OSError as error:
            raise disk_error("create a socket in", path.parent, error) from error
        except RuntimeError as error:
            raise TemporaryError(f"cannot listen on {path}. Check that its folder is writable and not full.") from error
        self._server.start()
        self._signature = signature(path)

    def is_in_place(self) -> bool:
        """False once the socket has been removed or replaced."""
        return signature(self.path) == self._signature

    def stop(self, grace: float = 0) -> None:
        """Let calls in flight finish for `grace` seconds."""
        # gRPC unlinks the path whoever's socket it has become, so another's is moved out of its way.
        theirs = self.path.with_name(f".{self.path.name}") if self.path.exists() and not self.is_in_place() else None
        if theirs:
            self.path.rename(theirs)
        self._server.stop(grace).wait()
        if theirs:
            theirs.rename(self.path)
        self._pool.shutdown(wait=False)


def _handler(descriptor: Any, methods: Handlers) -> Any:
    handlers = {}
    for method in descriptor.methods:
        wrap = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        handlers[method.name] = wrap(
            methods[method.name],
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def call(path: Path, service: Any, name: str, request: Any, seconds: float) -> Any:
    """One call on a connection of its own, because the socket is replaced whenever its server restarts."""
    method = service.methods_by_name[name]
    with grpc.insecure_channel(f"unix:{path}", _CHANNEL_OPTIONS) as channel:
        send = channel.unary_unary(
            f"/{service.full_name}/{name}",
            GetMessageClass(method.input_type).SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        try:
            return send(request, timeout=seconds)
        except grpc.RpcError as error:
            raise TemporaryError(f"{name} on {path} failed: {error.details()}") from error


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


class Feed(Generic[T]):
    """The latest value of something, for streams to follow."""

    def __init__(self, value: T) -> None:
        self._changed = threading.Condition()
        self._value, self._count, self._closed = value, 0, False

    def send(self, value: T, *, even_if_same: bool = False) -> None:
        with self._changed:
            if even_if_same or value != self._value:
                self._value, self._count = value, self._count + 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def follow(self, context: grpc.ServicerContext, repeat_seconds: float | None = None) -> Iterator[T]:
        """Yield the value now and after each change, until the stream or the feed ends."""
        ended, seen = threading.Event(), -1

        def end() -> None:
            with self._changed:
                ended.set()
                self._changed.notify_all()

        if context.add_callback(end) is False:
            return
        while True:
            with self._changed:
                if seen == self._count and not (ended.is_set() or self._closed):
                    self._changed.wait(repeat_seconds)
                if ended.is_set() or self._closed:
                    return
                value, seen = self._value, self._count
            yield value


def remove_if_dead(path: Path) -> None:
    if not is_listening(path):
        with contextlib.suppress(OSError):
            path.unlink()
