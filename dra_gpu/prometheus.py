"""Instant queries to the HTTP API of Prometheus, or of anything that serves the same, such as Thanos or Mimir."""

import base64
import http.client
import json
import re
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from dra_gpu.core.errors import DraGpuError, InputError, TemporaryError
from dra_gpu.core.wording import quoted

# The first question takes no work, so a server that is slow over it is not there. Prometheus ends a query at 2 min.
FIRST_SECONDS, QUERY_SECONDS = 10, 130
MOST_BYTES = 256 * 2**20
EXAMPLE = "http://localhost:9090"
CHECK_URL = f"Give the address of Prometheus itself with its path prefix, if any, such as {EXAMPLE}/prometheus."

Vector = list[tuple[dict[str, str], float]]


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """The library would send the credentials along, to any host."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Prometheus:
    """`url` has no credentials, and can be shown. `warnings` are the server's, such as that of a partial answer."""

    def __init__(
        self, url: str, headers: Mapping[str, str], ca_file: Path | None = None, cert_file: Path | None = None
    ) -> None:
        self.url, login = _split(url)
        self._headers = {"Accept": "application/json", "User-Agent": "dra-gpu", **login, **headers}
        handler = urllib.request.HTTPSHandler(context=_tls(ca_file, cert_file))
        self._opener = urllib.request.build_opener(_NoRedirects, handler)
        self.warnings: set[str] = set()

    def now(self) -> float:
        """By the server's clock."""
        found = self._query({"query": "vector(time())"}, FIRST_SECONDS)
        if len(found) != 1:
            raise self._not_prometheus()
        return found[0][1]

    def query(self, expression: str, at: float) -> Vector:
        return self._query({"query": expression, "time": f"{at:.3f}"}, QUERY_SECONDS)

    def _query(self, parameters: Mapping[str, str], seconds: float) -> Vector:
        request = urllib.request.Request(f"{self.url}/api/v1/query?{urlencode(parameters)}", headers=self._headers)
        try:
            try:
                with self._opener.open(request, timeout=seconds) as response:
                    body = response.read(MOST_BYTES)
            except urllib.error.HTTPError as error:
                with error:
                    raise self._refusal(error.code, error.headers.get("Location", ""), error.read(4096)) from None
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise self._unreachable(getattr(error, "reason", error)) from error
        try:
            answer: dict[str, Any] = json.loads(body)
            self.warnings.update(map(str, answer.get("warnings") or ()))
            return [(dict(each["metric"]), float(each["value"][1])) for each in answer["data"]["result"]]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._not_prometheus() from None

    def _not_prometheus(self) -> InputError:
        return InputError(f"{self.url} answered, but not as Prometheus does. {CHECK_URL}")

    def _unreachable(self, cause: object) -> DraGpuError:
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "Name its authority with --ca-file, and use a host name that the certificate has."
            return InputError(f"the certificate of {self.url} is not trusted: {cause.verify_message}. {remedy}")
        remedy = "Check the address. From outside the cluster, `kubectl port-forward` gives Prometheus one."
        if isinstance(cause, ssl.SSLError):
            remedy = "Check whether it is http:// or https://, and whether it wants --cert-file."
        elif isinstance(cause, TimeoutError):
            remedy = "Check the address, or ask for a shorter --since."
        return TemporaryError(f"no answer from {self.url}: {cause}. {remedy}")

    def _refusal(self, status: int, location: str, body: bytes) -> DraGpuError:
        try:
            said = str(json.loads(body)["error"])[:300]
        except (ValueError, LookupError, TypeError, RecursionError):
            said = quoted(body.decode(errors="replace").strip())
        if status in (401, 403):
            remedy = "Put user:password@ in the URL, or pass --token-file or --header"
            return InputError(f"{self.url} wants other credentials ({status}: {said}). {remedy}.")
        if status < 400:
            target = quoted(location.partition("?")[0].removesuffix("/api/v1/query"))
            return InputError(f"{self.url} redirects to {target}. Use that address, or credentials if it is a login.")
        if status in (404, 405):
            return InputError(f"{self.url} has no /api/v1/query. {CHECK_URL}")
        remedy = "Try again, or ask for a shorter --since."
        if b"HTTPS" in body:
            remedy = "Begin the URL with https://."
        return TemporaryError(f"{self.url} refused the query ({status}: {said}). {remedy}")


def _split(url: str) -> tuple[str, dict[str, str]]:
    """Returns the URL without its credentials, and those as a header. No error repeats it, as it may have some."""
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    host = parts.netloc.rpartition("@")[2] if is_valid else ""
    if not is_valid or not re.fullmatch(r"[!-~]+", host + parts.path) or "@" in parts.path:
        raise InputError(
            f"--prometheus is not an http:// or https:// URL, such as {EXAMPLE}. "
            "In a password or path, write special characters with % escapes."
        )
    if parts.query or parts.fragment:
        raise InputError(f"--prometheus must end before the ? or #. {CHECK_URL}")
    path = re.sub(r"(/api/v1(/query)?|/graph)?/*$", "", parts.path, count=1)
    login = {}
    if parts.username is not None:
        pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode(errors="surrogateescape")
        login["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    return f"{parts.scheme}://{host}{path}", login


def _tls(ca_file: Path | None, cert_file: Path | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"cannot use --ca-file {ca_file}: {error}. Give a file of PEM certificates.") from error
    try:
        if cert_file:
            context.load_cert_chain(cert_file)
    except OSError as error:
        raise InputError(
            f"cannot use --cert-file {cert_file}: {error}. Give one PEM file with the certificate and its key."
        ) from error
    return context
