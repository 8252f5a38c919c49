"""etcd in memory, behind the part of its JSON gateway that the shipped client uses.

It has revisions, transactions, leases and watches, and can go back to an earlier revision.
"""

import json
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager
from typing import NamedTuple

import httpx
import trio

from amqp_server.cluster.etcd.client import Entry

PREFIX = "/simulated/"


class Snapshot(NamedTuple):
    revision: int
    entries: dict  # by key, without the prefix
    leases: dict  # their lengths in seconds, by id


EMPTY = Snapshot(1, {}, {})


def _key(encoded):
    return b64decode(encoded).decode()


def _item(key, entry):
    encoded = b64encode((PREFIX + key).encode()).decode(), b64encode(entry.value).decode()
    return dict(zip(["key", "value", "mod_revision", "lease"], [*encoded, *entry[1:]], strict=True))


def _keys_in(entries, request):
    first = _key(request["key"])
    end = _key(request["range_end"]) if "range_end" in request else first + "\0"
    return sorted(key for key in entries if first <= PREFIX + key < end)


class Response:
    def __init__(self, body):
        self.is_error = "error" in body
        self.json = lambda: body


class Request:
    def __init__(self, connection, path, body):
        self.connection, self.path, self.body = connection, path, body
        self.response = None


class EtcdServer:
    def __init__(self, random, on_change):
        self.history = [EMPTY]  # since it last went back, by revision
        self.requests = []  # that are late
        self.is_stalled = False  # as without its quorum: it answers nothing, and ends no lease
        self.restarts = 0
        self.connections = []
        self._leases, self._ends_s = {}, {}
        self._random, self._on_change = random, on_change

    @property
    def now(self):
        return self.history[-1]

    def entry(self, key):
        """As the nodes see it, with the base that a rebuild adds to every revision."""
        entry = self.now.entries.get(key)
        return entry and entry._replace(revision=entry.revision + self.base())

    def base(self):
        return int(self.now.entries.get("base/", [0])[0])

    def answer(self, request):
        if request in self.requests:
            self.requests.remove(request)
        serve = {
            "kv/txn": self._transact,
            "kv/range": self._range,
            "lease/grant": self._grant,
            "lease/keepalive": self._renew,
        }[request.path]
        request.response = serve(request.body) | self._header()
        request.connection.wake()

    def _header(self):
        return {"header": {"revision": self.now.revision}}

    def _range(self, body):
        entries, keys = self.now.entries, _keys_in(self.now.entries, body)
        since = body.get("min_mod_revision", 0)
        items = [_item(key, entries[key]) for key in keys if entries[key].revision >= since]
        return {"count": len(keys)} | ({"kvs": items} if items else {})

    def _transact(self, body):
        entries = dict(self.now.entries)
        succeeded = self._apply(body, entries)
        if any(entry.lease and entry.lease not in self._leases for entry in entries.values()):
            return {"error": "etcdserver: requested lease not found"}
        self._commit(entries)
        return {"succeeded": succeeded}

    def _holds(self, condition):
        entry = self.now.entries.get(_key(condition["key"]).removeprefix(PREFIX))
        found, given = entry.revision if entry else 0, condition["mod_revision"]
        return found > given if condition.get("result") == "GREATER" else found == given

    def _apply(self, transaction, entries):
        if not all(map(self._holds, transaction["compare"])):
            return False
        for operation in transaction["success"]:
            [(kind, body)] = operation.items()
            if kind == "request_put":
                entry = Entry(b64decode(body["value"]), self.now.revision + 1, body["lease"])
                entries[_key(body["key"]).removeprefix(PREFIX)] = entry
            elif kind == "request_txn":
                self._apply(body, entries)
            else:
                for key in _keys_in(entries, body):
                    del entries[key]
        return True

    def _commit(self, entries):
        if entries != self.now.entries:
            self.history.append(Snapshot(self.now.revision + 1, entries, dict(self._leases)))
            self._on_change()
            self._wake_all()

    def _wake_all(self):
        for connection in self.connections:
            connection.wake()

    def events_at(self, revision):
        at = revision - self.history[0].revision
        before, after = self.history[at - 1].entries, self.history[at].entries
        puts = [{"kv": _item(key, it)} for key, it in after.items() if before.get(key) != it]
        gone = [_item(key, Entry(b"", revision)) for key in before if key not in after]
        return puts + [{"kv": item, "type": "DELETE"} for item in gone]

    # Leases

    def _grant(self, body):
        lease = self._random.getrandbits(62) + 1
        self._leases[lease] = body["TTL"]
        return {"ID": lease} | self._renew({"ID": lease})["result"]

    def _renew(self, body):
        lease = body["ID"]
        if lease not in self._leases:
            return {"result": self._header()}
        self._ends_s[lease] = trio.current_time() + self._leases[lease]
        return {"result": {"TTL": self._leases[lease]} | self._header()}

    def _renew_all(self):
        for lease in self._leases:
            self._renew({"ID": lease})

    def _revoke(self, lease):
        del self._leases[lease]
        self._commit({key: it for key, it in self.now.entries.items() if it.lease != lease})

    def tick(self):
        if self.is_stalled:
            self._renew_all()
        for lease in [each for each in self._leases if self._ends_s[each] < trio.current_time()]:
            self._revoke(lease)

    # Faults

    def expire(self, disk_id):
        """End that node's lease now."""
        if entry := self.now.entries.get(f"live/{disk_id}"):
            self._revoke(entry.lease)

    def go_back(self, snapshot):
        """Start again from a snapshot, which breaks every connection."""
        self.history, self.requests, self._leases = [snapshot], [], dict(snapshot.leases)
        self.restarts += 1
        self._renew_all()
        self._wake_all()


class EtcdConnection:
    """One machine's way to etcd, in place of an `httpx.AsyncClient`."""

    def __init__(self, server):
        self.is_late = False  # its requests and events wait until they are let through
        self.is_paused = False  # its process
        self._server = server
        self._allowed_revision = 0
        self._woken = trio.Event()
        server.connections.append(self)

    def wake(self):
        self._woken.set()
        self._woken = trio.Event()

    def _is_held(self):
        return self.is_late or self._server.is_stalled

    def allow_events(self, revision):
        self._allowed_revision = revision
        self.wake()

    async def _until(self, condition, restarts):
        await trio.lowlevel.checkpoint_if_cancelled()
        while self.is_paused or not (restarts != self._server.restarts or condition()):
            await self._woken.wait()
        if restarts != self._server.restarts:
            raise httpx.ReadError("etcd has restarted")

    async def post(self, url, json):
        server, request = self._server, Request(self, url.partition("/v3/")[2], json)
        restarts = server.restarts
        await self._until(lambda: True, restarts)
        server.requests.append(request) if self._is_held() else server.answer(request)
        await trio.lowlevel.checkpoint()
        await self._until(lambda: request.response is not None, restarts)
        return Response(request.response)

    @asynccontextmanager
    async def stream(self, _method, _url, json, headers):
        server, self._allowed_revision = self._server, 0
        restarts = server.restarts

        def has_reached(revision):
            is_allowed = not self._is_held() or max(1, revision) <= self._allowed_revision
            return is_allowed and revision <= server.now.revision

        async def events_at(revision):
            await self._until(lambda: has_reached(revision), restarts)
            return server.events_at(revision) if revision else []

        first_revision = json["create_request"]["start_revision"]
        yield _Watch(events_at, first_revision, first_revision <= server.history[0].revision)


class _Watch:
    """Its first line has no events, and says that it has started."""

    def __init__(self, events_at, first_revision, is_compacted):
        self._events_at, self._is_compacted = events_at, is_compacted
        self._revision, self._next_revision = 0, first_revision

    def aiter_lines(self):
        return self

    def __aiter__(self):
        return self

    async def __anext__(self):
        events = await self._events_at(self._revision)
        self._revision, self._next_revision = self._next_revision, self._next_revision + 1
        return json.dumps({"result": {"events": events, "canceled": self._is_compacted}})
