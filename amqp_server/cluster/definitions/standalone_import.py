"""Bring a data directory into a cluster, with what it holds from its time as a single node.

Its definitions are added to the cluster's, and its backlogs become the copies of those queues.
Every step can be repeated after a crash. Nothing is written until no clash has been found.
"""

from typing import Any

import msgpack

from amqp_server.broker.auth.users import GUEST
from amqp_server.broker.definitions import ExchangeDefinition, QueueDefinition, QueueStorage
from amqp_server.broker.restore import INITIALISED, RESTORERS
from amqp_server.cluster.etcd.backup import KIND
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.delay_queue import delayed_key
from amqp_server.cluster.queues.queue import shared_form
from amqp_server.persistence.store import Store
from amqp_server.server.node import CLUSTER_KEY
from amqp_server.server.settings import StartupError

_SHOWN_CLASHES = 5


def _queue_id(disk: str, saved: dict[str, Any]) -> str:
    return f"{disk}-{saved['backlog']}"


class StandaloneImport:
    """The single node's definitions in a store."""

    def __init__(self, store: Store, disk: str) -> None:
        self._store = store
        self._disk = disk
        self._saved = [
            (k, v) for k, v in store.definitions() if k[0] in RESTORERS or k == INITIALISED
        ]

    def is_empty(self) -> bool:
        return not self._saved

    def _shared_form(self, key: list[Any], saved: Any) -> object:
        if key[0] == "exchange":
            return ExchangeDefinition.decode(key[1], key[2], saved).encode()
        if key[0] != "queue":
            return saved
        home = Placement(0, 0, self._disk, {self._disk: 0})
        definition = QueueDefinition.decode(key[1], key[2], saved)
        return shared_form(definition, _queue_id(self._disk, saved), home)

    def check(self, existing: dict[bytes, bytes]) -> None:
        """Before the first step. An exchange that both have must hold no delayed messages here,
        which could fall due before their bindings have joined."""
        self.additions(existing)
        _refuse(
            [
                key
                for key, saved in self._saved
                if key[0] == "exchange"
                and saved.get("waiting") is not None
                and self._store.backlogs[saved["waiting"]].ready
                and msgpack.packb(key) in existing
            ]
        )

    def additions(self, existing: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """What the cluster lacks. Raises `StartupError` if it has other things of those names."""
        has_users = msgpack.packb(INITIALISED) in existing
        additions, clashes = {}, []
        for key, saved in self._saved:
            if has_users and key == ["user", GUEST]:
                continue
            packed_key, packed = msgpack.packb(key), msgpack.packb(self._shared_form(key, saved))
            if packed_key not in existing:
                additions[packed_key] = packed
            elif not _is_same(key[0], existing[packed_key], packed):
                clashes.append(key)
        _refuse(clashes)
        return additions

    def keep_backlogs(self) -> None:
        for key, saved in self._saved:
            if key[0] == "queue":
                offline_since_ms, *backlogs = QueueStorage.decode(saved)
                copy = {"backlogs": backlogs, "offline_since_ms": offline_since_ms}
                self._store.define(["copy", _queue_id(self._disk, saved)], copy)
            elif key[0] == "exchange" and saved.get("waiting") is not None:
                self._store.define(delayed_key(*key[1:]), saved["waiting"])

    def take_back(self) -> None:
        """Make it a single node's directory again."""
        for key, _ in self._store.definitions():
            if key[0] in ("copy", "delayed", KIND) or key == CLUSTER_KEY:
                self._store.undefine(key)

    def forget(self) -> None:
        """The cluster has them now."""
        for key, _ in self._saved:
            self._store.undefine(key)


def _refuse(clashes: list[list[Any]]) -> None:
    names = [
        f"{key[0]} '{key[-1]}'" + (f" in vhost '{key[1]}'" if len(key) > 2 else "")
        for key in clashes[:_SHOWN_CLASHES]
    ]
    if names:
        more = " and more" if len(clashes) > len(names) else ""
        raise StartupError(
            f"this node's data clashes with the cluster's: both have {', '.join(names)}{more}. "
            "Nothing was changed; delete them on one side, or start with an empty data directory"
        )


def _is_same(kind: str, theirs: bytes, ours: bytes) -> bool:
    if kind == "queue":
        return bool(msgpack.unpackb(theirs)["id"] == msgpack.unpackb(ours)["id"])
    return bool(msgpack.unpackb(theirs) == msgpack.unpackb(ours))
