"""A client for the HTTP API, used by the command line and the monitor."""

import ipaddress
import json
import ssl
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from amqp_server.client.address import BadAddress, tls_context

DEFAULT_URL = "http://127.0.0.1:15672"
_CONNECT_TIMEOUT_S = 5


class Unreachable(Exception):
    """No answer came from a management API. The message is one line, without the password."""


class Refused(Exception):
    """The API answered with an error. The message is its reason."""

    def __init__(self, status: int, reason: str, problems: list[str] | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.problems = problems or []


def api_path(*parts: str) -> str:
    """`api_path("queues", "/", "a b")` is `/api/queues/%2F/a%20b`."""
    return "/api/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
        usable = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 65536
    except (httpx.InvalidURL, UnicodeError):
        usable = False
    # An "@" after the host means that a "/", "?" or "#" in the password cut the URL short.
    if not usable or parsed.query or parsed.fragment or "@" in parsed.path:
        raise BadAddress(
            "the URL must be that of the HTTP API, like http://USER:PASSWORD@HOST:15672, "
            "with any / ? # in the password percent-encoded"
        )
    return parsed


class ApiClient:
    """Logs in with the credentials in the URL, or else as guest.

    HTTPS trusts `ca_file`, or else the system's authorities. A proxy named in the environment is
    used for other machines only.
    """

    def __init__(self, url: str, timeout_s: float = 30, ca_file: Path | None = None) -> None:
        parsed = _parse(url)
        self.url = str(parsed.copy_with(userinfo=b"")).rstrip("/")
        self.host = parsed.host
        self.user = parsed.username or "guest"
        self.password = parsed.password if parsed.username else "guest"
        self.tls = tls_context(ca_file) if parsed.scheme == "https" else None
        self._http = httpx.Client(
            base_url=self.url,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_TIMEOUT_S)),
            # Plain HTTP has no use for the authorities, which are slow to load.
            verify=self.tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=not is_loopback(self.host),
        )

    def request(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """The decoded answer, or None if it is empty. A body goes as JSON, unless it is bytes."""
        with self._response(method, path, body, query) as response:
            return self._answer(response)

    def stream(self, path: str, **query: Any) -> Iterator[Any]:
        """GET a response that has one JSON value on each line, and yield each as it arrives."""
        with self._response("GET", path, None, query) as response:
            if not response.is_success:
                self._answer(response)
            yield from map(json.loads, filter(None, response.iter_lines()))

    @contextmanager
    def _response(
        self, method: str, path: str, body: Any, query: dict[str, Any]
    ) -> Iterator[httpx.Response]:
        sent: dict[str, Any] = {"content" if isinstance(body, bytes) else "json": body}
        try:
            with self._http.stream(
                method, path, params=query or None, auth=(self.user, self.password), **sent
            ) as response:
                yield response
        except httpx.RequestError as error:
            raise Unreachable(f"cannot reach the broker at {self.url}: {error}") from None

    def _answer(self, response: httpx.Response) -> Any:
        response.read()
        answer = self._decode(response)
        if response.is_success:
            return answer
        details = answer if isinstance(answer, dict) else {}
        reason = str(details.get("reason") or response.reason_phrase)
        raise Refused(response.status_code, reason, details.get("problems"))

    def get(self, path: str, **query: Any) -> Any:
        return self.request("GET", path, **query)

    def try_get(self, path: str, harmless: Container[int], **query: Any) -> Any:
        """Like `get`, but return None if the request is refused with a `harmless` status."""
        try:
            return self.get(path, **query)
        except Refused as error:
            if error.status not in harmless:
                raise
            return None

    def close(self) -> None:
        self._http.close()

    def _decode(self, response: httpx.Response) -> Any:
        status = response.status_code
        has_no_body = status in (201, 202, 204) or response.is_client_error
        if has_no_body and not response.content:
            return None
        try:
            return response.json()
        except ValueError:
            if status in (401, 403, 500):  # RabbitMQ's own failures come without JSON
                return None
            raise Unreachable(
                f"{self.url} is not a broker's HTTP API: it answered {status} without JSON"
            ) from None
