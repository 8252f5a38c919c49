"""What has been declared, as plain records.

The journal, etcd and an imported file all go through these, so a new field is added here once.
A record is stored as `encode()` under `key()`. A field that was added later is decoded with `get`,
because older data directories lack it. `Policy` and `User` are their own records.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from amqp_server.wire.tables import NO_ARGUMENTS, Table

Stored = dict[str, Any]

LOST_AND_FOUND = "lost+found"  # the virtual host for messages whose queue is unknown or gone


def describe(kind: str, name: str, vhost: str) -> str:
    """As RabbitMQ names things in its errors."""
    return f"{kind} '{name}' in vhost '{vhost}'"


def vhost_key(name: str) -> list[object]:
    return ["vhost", name]


def encode_vhost(
    description: str, tags: list[str], default_queue_type: str, limits: dict[str, int]
) -> Stored:
    return {
        "description": description,
        "tags": tags,
        "default_queue_type": default_queue_type,
        "limits": limits,
    }


class ExchangeDefinition(NamedTuple):
    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: Table = NO_ARGUMENTS

    def key(self) -> list[object]:
        return ["exchange", self.vhost, self.name]

    def encode(self, waiting: int | None = None) -> Stored:
        """`waiting` is the id of the backlog that holds its delayed messages on this node."""
        return _fields(self) | {"waiting": waiting}

    @staticmethod
    def decode(vhost: str, name: str, stored: Stored) -> ExchangeDefinition:
        flags = stored.get("durable", True), stored["auto_delete"], stored["internal"]
        return ExchangeDefinition(vhost, name, stored["type"], *flags, Table(stored["arguments"]))


class Terms(NamedTuple):
    """What a one-call subscription was last opened with."""

    client_id: str
    name: str
    exchange: str
    topic: str


class QueueDefinition(NamedTuple):
    vhost: str
    name: str
    type: str
    durable: bool = True
    auto_delete: bool = False
    arguments: Table = NO_ARGUMENTS
    creator: str = ""  # the user whose limit it counts toward
    terms: Terms | None = None

    def key(self) -> list[object]:
        return ["queue", self.vhost, self.name]

    def is_recovered(self) -> bool:
        """Whether the broker made it, for messages that must not expire before someone looks."""
        return self.vhost == LOST_AND_FOUND and not self.creator

    def encode(self) -> Stored:
        return _fields(self)

    @staticmethod
    def decode(vhost: str, name: str, stored: Stored) -> QueueDefinition:
        flags = stored.get("durable", True), stored["auto_delete"]
        terms = None if stored["terms"] is None else Terms(*stored["terms"])
        arguments, creator = Table(stored["arguments"]), stored["creator"]
        return QueueDefinition(vhost, name, stored["type"], *flags, arguments, creator, terms)


class QueueStorage(NamedTuple):
    """What a single node stores beside a queue's definition: the ids of its backlogs."""

    offline_since_ms: int | None
    backlog: int
    outbox: int | None = None
    waiting: int | None = None

    def encode(self, definition: QueueDefinition) -> Stored:
        stored = definition.encode() | self._asdict()
        del stored["durable"]  # only durable queues are stored
        return stored

    @staticmethod
    def decode(stored: Stored) -> QueueStorage:
        ids = stored["backlog"], stored["outbox"], stored.get("waiting")
        return QueueStorage(stored["offline_since_ms"], *ids)


def _fields(definition: ExchangeDefinition | QueueDefinition) -> Stored:
    fields = definition._asdict() | {"arguments": definition.arguments.encoded}
    del fields["vhost"], fields["name"]  # they are in the key
    return fields
