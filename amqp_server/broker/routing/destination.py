"""Where a message can be routed, and the bindings that lead there."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.broker.definitions import describe
from amqp_server.broker.routing.receipts import Receipt
from amqp_server.exchanges.base import Rule
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.routing.exchange import Exchange


class Destination:
    def __init__(self, kind: str, vhost_name: str, name: str, durable: bool) -> None:
        self.kind = kind
        self.vhost_name = vhost_name
        self.name = name
        self.durable = durable
        self.stores_all = False  # messages, whatever their delivery mode
        self.inbound: dict[Binding, None] = {}
        self.topic_bindings = 0  # how many of those are from topic exchanges
        self.visit = 0  # the last routing that came by, so that each makes one copy

    def describe(self) -> str:
        return describe(self.kind, self.name, self.vhost_name)

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        """With `past_limit`, a length limit is exceeded if the message would otherwise be lost."""
        raise NotImplementedError

    def make_room(self, message: Message) -> bool:
        """Pass on what can leave now, and say whether a publish would then be accepted."""
        return True

    def is_down(self) -> bool:
        return False

    def would_fail(self) -> bool:
        """Whether it is known that a publish would be `FAILED` now."""
        return self.is_down()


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
        ends: list[object] = [source.vhost_name, source.name, destination.kind, destination.name]
        return ["binding", *ends, self.routing_key, self.arguments.encoded]
