"""etcd's v3 JSON gateway. Bytes are base64, 64-bit integers are strings, and zeros are left out."""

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

logging.getLogger("httpx").setLevel(logging.WARNING)  # or it logs each request

_TIMEOUT_S = 4
_PAGE_KEYS = 200


class EtcdError(Exception):
    """It isn't known whether the request took effect."""


class Entry(NamedTuple):
    value: bytes
    revision: int


def _b64(data: bytes | str) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def _after_prefix(prefix: str) -> str:
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


def revision_of(response: Json) -> int:
    return int(response["header"]["revision"])


class Etcd:
    """Keys are relative to `prefix`. A failed request moves later ones to the next endpoint."""

    def __init__(self, urls: list[str], prefix: str, tls: ssl.SSLContext | bool) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self._urls = [url.rstrip("/") for url in urls]
        self._prefix = prefix
        self._http = httpx.AsyncClient(verify=tls, timeout=None, trust_env=False)

    def _key(self, key: str) -> str:
        return _b64(self._prefix + key)

    def read_entry(self, item: Json) -> tuple[str, Entry]:
        key = base64.b64decode(item["key"]).decode().removeprefix(self._prefix)
        return key, Entry(base64.b64decode(item.get("value", "")), int(item["mod_revision"]))

    def _failed(self, url: str, cause: object) -> EtcdError:
        if url == self._urls[0]:
            self._urls.append(self._urls.pop(0))
            self.on_failure()
        return EtcdError(f"etcd at {url}: {cause}")

    async def call(self, path: str, body: Json, timeout_s: float = _TIMEOUT_S) -> Json:
        url = self._urls[0]
        try:
            with trio.fail_after(timeout_s):
                response = await self._http.post(f"{url}/v3/{path}", json=body)
            answer: Json = response.json()
        except (httpx.HTTPError, ssl.SSLError, trio.TooSlowError, ValueError) as error:
            raise self._failed(url, str(error) or "no answer in time") from None
        if response.is_error or "error" in answer:
            raise self._failed(url, answer.get("message") or answer.get("error"))
        return answer

    # Parts of a transaction

    def is_at(self, key: str, revision: int) -> Json:
        """That the key was last changed then; 0 means that it doesn't exist."""
        return {"key": self._key(key), "target": "MOD", "mod_revision": revision}

    def put(self, key: str, value: bytes, lease: int = 0) -> Json:
        return {"request_put": {"key": self._key(key), "value": _b64(value), "lease": lease}}

    def delete(self, key: str, end: str | None = None) -> Json:
        until = {} if end is None else {"range_end": self._key(end)}
        return {"request_delete_range": {"key": self._key(key), **until}}

    def only_if(self, conditions: list[Json], *operations: Json) -> Json:
        return {"request_txn": {"compare": conditions, "success": operations}}

    async def transact(self, conditions: list[Json], *operations: Json) -> tuple[bool, int]:
        """Whether the conditions held, and the revision afterwards."""
        response = await self.call("kv/txn", {"compare": conditions, "success": operations})
        return response.get("succeeded", False), revision_of(response)

    async def read_all(self) -> tuple[dict[str, Entry], int]:
        entries: dict[str, Entry] = {}
        request: Json = {"key": self._key(""), "range_end": _b64(_after_prefix(self._prefix))}
        while True:
            page = await self.call("kv/range", request | {"limit": _PAGE_KEYS}, 10 * _TIMEOUT_S)
            entries.update(self.read_entry(item) for item in page.get("kvs", []))
            request.setdefault("revision", revision_of(page))
            if not page.get("more"):
                return entries, request["revision"]
            request["key"] = self._key(next(reversed(entries)) + "\0")

    @asynccontextmanager
    async def watch(self, first_revision: int) -> AsyncIterator[AsyncIterator[str]]:
        """Lines for `read_events`."""
        url, end = self._urls[0], _b64(_after_prefix(self._prefix))
        request = {"key": self._key(""), "range_end": end, "start_revision": first_revision}
        try:
            async with self._http.stream(
                "POST",
                f"{url}/v3/watch",
                json={"create_request": request},
                headers={"Grpc-Metadata-hasleader": "true"},
            ) as response:
                yield response.aiter_lines()
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise self._failed(url, error) from None

    def read_events(self, line: str) -> list[tuple[str, Entry, bool]] | None:
        """Each key with its entry and whether it was deleted. None: read everything again."""
        try:
            result = json.loads(line).get("result")
        except ValueError:  # a proxy's error page
            result = None
        if result is None:
            raise self._failed(self._urls[0], "the watch was refused")
        if result.get("compact_revision") or result.get("canceled"):
            return None
        events = result.get("events", [])
        return [(*self.read_entry(each["kv"]), each.get("type") == "DELETE") for each in events]

    async def compact(self, revision: int) -> None:
        """etcd keeps every old value until it is told not to. It may have been told already."""
        if revision:
            with suppress(EtcdError):
                await self.call("kv/compaction", {"revision": revision})

    async def grant_lease(self, ttl_s: int) -> int:
        return int((await self.call("lease/grant", {"TTL": ttl_s}))["ID"])

    async def renew_lease(self, lease: int, timeout_s: float) -> bool:
        """False if it has expired."""
        response = await self.call("lease/keepalive", {"ID": lease}, timeout_s)
        return "TTL" in response["result"]

    async def close(self) -> None:
        await self._http.aclose()
