"""etcd's v3 JSON gateway. Bytes are base64, 64-bit integers are strings, and zeros are left out.

The cluster relies on revisions that never go back, but a new or restored etcd counts from a lower
number. So every revision that passes through here has `base` added, which each rebuild raises.
"""

import base64
import json
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import httpx
import trio

Json = dict[str, Any]

log = logging.getLogger(__name__)
logging.getLogger("httpx").setLevel(logging.WARNING)  # or it logs each request

QUICK_S = 2  # for a request that costs etcd nothing, so that a silent endpoint is soon left
PART_BYTES = 512 * 1024  # of a value that is too large for one request
PER_REQUEST = 60  # operations
_TIMEOUT_S = 4
_PAGE_S = 20
_PAGE_KEYS = 200
_ANSWER_KEYS = {"header", "result", "error", "code"}  # the gateway's answers have one of them
_FULL = (
    "etcd is full; compact and defragment it, or raise its --quota-backend-bytes, and then run "
    "`etcdctl alarm disarm`"
)
_NO_GATEWAY = "it has no JSON gateway at /v3; it must be 3.4 or later, with --enable-grpc-gateway"


class EtcdError(Exception):
    """It isn't known whether the request took effect."""


class Entry(NamedTuple):
    value: bytes
    revision: int
    lease: int = 0


def _b64(data: bytes | str) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _after_prefix(prefix: str) -> str:
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


def in_parts(data: bytes) -> list[bytes]:
    return [data[at : at + PART_BYTES] for at in range(0, len(data), PART_BYTES)]


def _explain(error: BaseException) -> str:
    """httpx hides what TLS said at the end of a chain of errors that have no text."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not accepted ({cause.verify_message}); check --etcd-ca"
    reason = str(getattr(cause, "reason", ""))
    if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
        return f"it refuses our client certificate, or wants one ({reason}); check --etcd-cert"
    return str(error) or str(cause or "") or "it closed the connection"


class Etcd:
    """Keys are relative to `prefix`. A failed request moves later ones to the next endpoint."""

    def __init__(self, urls: list[str], prefix: str, tls: ssl.SSLContext | bool) -> None:
        self.base = 0
        self.heard_revision = 0  # in the last answer, which may be from a member that lags
        self.known_revision = 0  # etcd has reached it, unless it has gone back since
        self.refusal: str | None = None  # why it answers, but takes no writes
        self.on_failure: Callable[[str], None] = lambda cause: None
        self._urls = [url.rstrip("/") for url in urls]
        self._prefix = prefix
        self._http = httpx.AsyncClient(verify=tls, timeout=None, trust_env=False)
        self._is_trusted = trio.Event()

    def trust(self) -> None:
        """It has been seen to hold all that it should, so `transact` may write to it."""
        self._is_trusted.set()

    def distrust(self) -> None:
        if self._is_trusted.is_set():
            self._is_trusted = trio.Event()

    def _key(self, key: str) -> str:
        return _b64(self._prefix + key)

    def _folder(self, start: str) -> Json:
        return {"key": self._key(start), "range_end": _b64(_after_prefix(self._prefix + start))}

    def _revision(self, response: Json) -> int:
        return int(response["header"]["revision"]) + self.base

    def _entry(self, item: Json) -> tuple[str, Entry]:
        key = base64.b64decode(item["key"]).decode().removeprefix(self._prefix)
        value, revision = base64.b64decode(item.get("value", "")), int(item["mod_revision"])
        return key, Entry(value, revision + self.base, int(item.get("lease", 0)))

    def _failed(self, url: str, cause: object) -> EtcdError:
        error = EtcdError(f"etcd at {url}: {cause}")
        if url == self._urls[0]:
            self._urls.append(self._urls.pop(0))
            self.on_failure(str(error))
        return error

    async def call(self, path: str, body: Json, timeout_s: float = _TIMEOUT_S) -> Json:
        url = self._urls[0]
        try:
            with trio.fail_after(timeout_s):
                response = await self._http.post(f"{url}/v3/{path}", json=body)
            answer: Json = response.json()
        except trio.TooSlowError:
            raise self._failed(url, "no answer in time") from None
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise self._failed(url, _explain(error)) from None
        except ValueError:
            page = f"HTTP status {response.status_code}: {response.text.strip()[:200]}"
            raise self._failed(url, _NO_GATEWAY if response.status_code == 404 else page) from None
        if not isinstance(answer, dict) or not answer.keys() & _ANSWER_KEYS:
            raise self._failed(url, _NO_GATEWAY)
        if response.is_error or "error" in answer:
            cause = str(answer.get("message") or answer.get("error"))
            if "database space exceeded" not in cause:
                raise self._failed(url, cause)
            if self.refusal is None:
                log.warning("changes to definitions and leaders must wait: %s", _FULL)
            self.refusal = _FULL
            raise EtcdError(_FULL)
        return answer

    # Parts of a transaction

    def is_at(self, key: str, revision: int) -> Json:
        """That the key was last changed then; 0 means that it doesn't exist."""
        own_revision = revision and revision - self.base
        return {"key": self._key(key), "target": "MOD", "mod_revision": own_revision}

    def put(self, key: str, value: bytes, lease: int = 0) -> Json:
        return {"request_put": {"key": self._key(key), "value": _b64(value), "lease": lease}}

    def delete(self, key: str, end: str | None = None) -> Json:
        until = {} if end is None else {"range_end": self._key(end)}
        return {"request_delete_range": {"key": self._key(key), **until}}

    def delete_folder(self, name: str) -> Json:
        return {"request_delete_range": self._folder(f"{name}/")}

    def only_if(self, conditions: list[Json], *operations: Json) -> Json:
        return {"request_txn": {"compare": conditions, "success": operations}}

    # Writing

    async def transact(self, conditions: list[Json], *operations: Json) -> tuple[bool, int]:
        """Whether the conditions held, and the revision afterwards."""
        with trio.move_on_after(_TIMEOUT_S):
            await self._is_trusted.wait()
        if not self._is_trusted.is_set():
            raise EtcdError("etcd's keys can't be followed just now")
        known_revision = self.known_revision
        succeeded, revision = await self.transact_untrusted(conditions, *operations)
        if revision < known_revision:
            raise self._failed(self._urls[0], "it has gone back to an earlier state")
        return succeeded, revision

    async def transact_untrusted(
        self, conditions: list[Json], *operations: Json
    ) -> tuple[bool, int]:
        """For founding a cluster and rebuilding its keys, when etcd doesn't hold them yet."""
        response = await self.call("kv/txn", {"compare": conditions, "success": operations})
        self.refusal, self.heard_revision = None, self._revision(response)
        return response.get("succeeded", False), self.heard_revision

    async def compact(self, revision: int) -> None:
        """etcd keeps every old value until it is told not to. It may have been told already."""
        if revision > self.base:
            with suppress(EtcdError):
                await self.call("kv/compaction", {"revision": revision - self.base})

    # Reading

    async def get(self, key: str) -> tuple[Entry | None, int]:
        """Its entry, and the revision at which that was read."""
        response = await self.call("kv/range", {"key": self._key(key)}, QUICK_S)
        entries = [self._entry(item)[1] for item in response.get("kvs", [])]
        return entries[0] if entries else None, self._revision(response)

    async def read(self, start: str) -> tuple[dict[str, Entry], int]:
        """All keys that start with that, as they were at one revision."""
        entries: dict[str, Entry] = {}
        request = self._folder(start)
        while True:
            page = await self.call("kv/range", request | {"limit": _PAGE_KEYS}, _PAGE_S)
            entries.update(self._entry(item) for item in page.get("kvs", []))
            request.setdefault("revision", int(page["header"]["revision"]))
            if not page.get("more"):
                return entries, request["revision"] + self.base
            request["key"] = self._key(next(reversed(entries)) + "\0")

    async def differs_from(self, revision: int, key_count: int) -> bool:
        """Whether the keys have changed since they were so many, at that revision."""
        later = {"min_mod_revision": revision - self.base + 1, "limit": 1, "keys_only": True}
        response = await self.call("kv/range", self._folder("") | later, QUICK_S)
        has_gone_back = self._revision(response) < revision
        return has_gone_back or "kvs" in response or int(response.get("count", 0)) != key_count

    @asynccontextmanager
    async def watch(self, first_revision: int) -> AsyncIterator[AsyncIterator[str]]:
        """Lines for `read_events`."""
        url = self._urls[0]
        request = self._folder("") | {"start_revision": first_revision - self.base}
        body, headers = {"create_request": request}, {"Grpc-Metadata-hasleader": "true"}
        stream = self._http.stream("POST", f"{url}/v3/watch", json=body, headers=headers)
        try:
            async with stream as response:
                yield response.aiter_lines()
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise self._failed(url, _explain(error)) from None

    def abandon_endpoint(self, cause: str) -> EtcdError:
        return self._failed(self._urls[0], cause)

    def read_events(self, line: str) -> list[tuple[str, Entry, bool]] | None:
        """Each key with its entry and whether it was deleted. None: read everything again."""
        try:
            result = json.loads(line).get("result")
        except ValueError:  # a proxy's error page
            result = None
        if result is None:
            raise self.abandon_endpoint("the watch was refused")
        if result.get("compact_revision") or result.get("canceled"):
            return None
        events = result.get("events", [])
        return [(*self._entry(each["kv"]), each.get("type") == "DELETE") for each in events]

    # Leases

    async def grant_lease(self, seconds: int) -> tuple[int, int]:
        """Its id and its length, which is longer than asked for if etcd's elections are slow."""
        response = await self.call("lease/grant", {"TTL": seconds})
        return int(response["ID"]), int(response["TTL"])

    async def renew_lease(self, lease: int, timeout_s: float) -> bool:
        """False if it has expired."""
        result = (await self.call("lease/keepalive", {"ID": lease}, timeout_s))["result"]
        self.heard_revision = self._revision(result)
        return "TTL" in result

    async def aclose(self) -> None:
        await self._http.aclose()
