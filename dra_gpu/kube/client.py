"""Requests to the API server, with objects as plain dicts. Nothing here retries or sleeps: callers do."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration
from kubernetes.utils import tcp_keepalive_socket_options
from kubernetes.watch.watch import iter_resp_lines

from dra_gpu.core.errors import InputError, TemporaryError
from dra_gpu.kube.configuration import load_configuration
from dra_gpu.node.deadline import within_deadline

Json = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
CONNECT_SECONDS = 5
# Short enough that a prepare can ask twice within kubelet's 45 s.
READ_SECONDS = 15
# What a request gets once its caller's deadline has passed. A healthy server needs milliseconds.
LEAST_SECONDS = 0.5
# The server sends a bookmark about once a minute, so a watch that is quiet for longer is dead.
SILENCE_SECONDS = 90
# Connections kept for reuse: enough for all the pods of a node to be prepared at once. Each is opened when needed.
POOL_SIZE = 512
# A wrong header, from a proxy for example, must not cut a node off for hours.
MAX_RETRY_AFTER = 300
# Paths contain the names of pods and claims, so there is no end to them. Forgetting one costs one early request.
MAX_THROTTLED_PATHS = 256
_REMEDIES = {
    401: "The credentials were not accepted; check the kubeconfig or the service account's token.",
    403: "Grant this right to the account in use; for dra-gpu, apply the chart's RBAC rules again.",
}


class ApiError(TemporaryError):
    """`status` is the HTTP status, or 0 when no answer came. `retry_after` is in seconds, and 0 if none was asked for.

    `reason`, `message` and `details` come from `body`, the server's Status object. Show people `str(error)`.
    """

    def __init__(self, status: int, message: str, body: Json | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.body, self.retry_after = status, body or {}, retry_after
        self.reason: str = self.body.get("reason", "")
        self.message: str = self.body.get("message", message)
        self.details: Json = self.body.get("details") or {}

    @property
    def is_transient(self) -> bool:
        """Whether the same request may succeed later."""
        return not 0 < self.status < 500 or self.status == 429

    def with_retry_after(self, seconds: float) -> "ApiError":
        return ApiError(self.status, str(self), self.body, seconds)


class _Throttle:
    """Fails a request locally while the server's Retry-After for it lasts, so that every caller obeys it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._mutex = clock, threading.Lock()
        self._errors: dict[tuple[str, str], tuple[float, ApiError]] = {}

    @contextmanager
    def guard(self, method: str, path: str) -> Iterator[None]:
        until, last = self._errors.get((method, path), (0.0, None))
        if last and (left := until - self._clock()) > 0:
            raise last.with_retry_after(left)
        try:
            yield
        except ApiError as error:
            if seconds := error.retry_after:
                with self._mutex:
                    # Keep a copy, because the error's traceback holds on to its callers' variables.
                    self._errors[method, path] = (self._clock() + seconds, error.with_retry_after(seconds))
                    if len(self._errors) > MAX_THROTTLED_PATHS:
                        del self._errors[min(self._errors, key=lambda other: self._errors[other][0])]
            raise


class Client:
    """Callers quote the names in a path. The query is quoted here."""

    def __init__(
        self,
        configuration: Configuration,
        namespace: str,
        silence_seconds: float = SILENCE_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.namespace, self._silence_seconds, self._throttle = namespace, silence_seconds, _Throttle(clock)
        configuration.retries = False
        configuration.connection_pool_maxsize = POOL_SIZE
        # These probes find a peer that vanished without a reset in about 25 s. The library's defaults take 165 s.
        configuration.socket_options = tcp_keepalive_socket_options(idle=10, interval=5, count=3)
        try:
            self._api = ApiClient(configuration)
        except (ValueError, ImportError) as error:  # SOCKS needs a package that we do not install
            raise InputError(
                f"cannot use the proxy for {configuration.host}: {error}. "
                "Give an http:// or https:// URL in proxy-url or HTTPS_PROXY, or add the server to NO_PROXY."
            ) from error
        self._api.user_agent = "dra-gpu"

    @classmethod
    def connect(cls, kubeconfig: Path | None, context: str | None = None) -> "Client":
        return cls(*load_configuration(kubeconfig, context))

    def get(self, path: str, **query: str) -> Json:
        return self.request("GET", path, query=query)

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        with self._throttle.guard(method, path), self._network_errors():
            return _parse(self._send(method, path, query, body, content_type, READ_SECONDS).data)

    def watch(self, path: str, **query: str) -> Iterator[Json]:
        """Yield events until the server ends the watch. An ERROR event, such as a 410, is raised."""
        query = {"watch": "true", **query}
        with self._throttle.guard("GET", path), self._network_errors():
            response = self._send("GET", path, query, None, "application/json", self._silence_seconds)
            try:
                for event in map(_parse, filter(None, iter_resp_lines(response))):
                    if event["type"] == "ERROR":
                        raise _watch_error(event["object"])
                    yield event
            finally:
                response.close()
                response.release_conn()

    def _send(
        self, method: str, path: str, query: Mapping[str, str] | None, body: Json | None, media: str, seconds: float
    ) -> urllib3.BaseHTTPResponse:
        headers = {"Accept": "application/json", "Content-Type": media}
        # Unless told, the library sends no token and waits for ever. It raises nothing for a 4xx or 5xx.
        request = self._api.param_serialize(
            method, path, query_params=query, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        timeouts = tuple(min(limit, max(LEAST_SECONDS, within_deadline(limit))) for limit in (CONNECT_SECONDS, seconds))
        reply = self._api.call_api(*request, _request_timeout=timeouts)
        response: urllib3.BaseHTTPResponse = reply.response
        if response.status >= 300:
            raise _http_error(method, path, response)
        return response

    @contextmanager
    def _network_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
            self._api.rest_client.close()  # drops the idle connections, which are likely to be dead too
            cause = error.__context__ if isinstance(error, ApiException) else error.__cause__  # it wraps TLS errors
            raise ApiError(
                0,
                f"cannot reach the API server at {self._api.configuration.host}: {cause or error}. "
                "Check that it is up and that the network lets this machine reach it.",
            ) from error


def _parse(text: str | bytes) -> Json:
    try:
        parsed: Json = json.loads(text)
    except ValueError as error:
        raise ApiError(0, "the API server's address answered with something other than JSON. Check it.") from error
    return parsed


def _http_error(method: str, path: str, response: urllib3.BaseHTTPResponse) -> ApiError:
    try:
        body = json.loads(response.data)
        message = body["message"]
    except (ValueError, KeyError, TypeError):  # not a Status: a proxy's error page, for example
        message = response.data[:200].decode(errors="replace").strip()
        body = {"message": message}
    text = f"{method} {path} got {response.status}: {message}. {_REMEDIES.get(response.status, '')}".strip()
    return ApiError(response.status, text, body, _retry_after(response.headers.get("Retry-After", "0")))


def _watch_error(body: Json) -> ApiError:
    """The headers of a watch are long gone, so the server puts Retry-After in the Status."""
    error = ApiError(body.get("code", 0), body.get("message", "watch failed"), body)
    return error.with_retry_after(_retry_after(str(error.details.get("retryAfterSeconds", 0))))


def _retry_after(value: str) -> float:
    """The value is a number of seconds or an HTTP date. Anything else counts as 0."""
    try:
        return urllib3.Retry(retry_after_max=MAX_RETRY_AFTER).parse_retry_after(value)
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0
