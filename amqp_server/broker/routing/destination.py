"""Where a message can be routed, and the bindings that lead there."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.exchanges.base import Rule
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.routing.exchange import Exchange

# What became of a publish. Several outcomes combine with `|`.
ACCEPTED: Final = 0
STORED: Final = 1  # accepted, and safe once the batch that is forming is synced
REFUSED: Final = 2
PENDING: Final = 4  # other nodes have a say; the catalog's `take_pending` gives the answer
FAILED: Final = 8  # its queue couldn't be reached, and may or may not have it


class Destination:
    def __init__(self, kind: str, name: str, durable: bool) -> None:
        self.kind = kind
        self.name = name
        self.durable = durable
        self.stores_all = False  # messages, whatever their delivery mode
        self.inbound: dict[Binding, None] = {}
        self.topic_bindings = 0  # how many of those are from topic exchanges
        self.visit = 0  # the last routing that came by, so that each makes one copy

    def publish(self, message: Message, summary: Summary) -> int:
        raise NotImplementedError

    def insist(self, message: Message, summary: Summary) -> int:
        """Publish, and go past a limit if the message would otherwise be lost."""
        return self.publish(message, summary)

    def would_refuse(self, message: Message) -> bool:
        return False

    def is_down(self) -> bool:
        return False


class Binding:
    def __init__(
        self, source: Exchange, destination: Destination, routing_key: str, arguments: Table
    ) -> None:
        self.source = source
        self.destination = destination
        self.routing_key = routing_key
        self.arguments = arguments
        name = f"{destination.kind} {destination.name}"
        self.rule = Rule(routing_key.encode(), arguments.values, destination, name)

    def identity(self) -> tuple[str, str, bytes]:
        """What tells it from the source's other bindings."""
        return self.rule.name, self.routing_key, self.arguments.encoded

    def is_durable(self) -> bool:
        return self.source.durable and self.destination.durable

    def storage_key(self) -> list[object]:
        source, destination = self.source, self.destination
        ends: list[object] = [source.vhost.name, source.name, destination.kind, destination.name]
        return ["binding", *ends, self.routing_key, self.arguments.encoded]
