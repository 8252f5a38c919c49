"""An exchange: its definition, its bindings, and the router of its type."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.broker.policies import Policy
from amqp_server.broker.routing.delays import Delay, DelayedMessages
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.exchanges.base import Router, RoutingError
from amqp_server.exchanges.registry import DELAYED, ROUTERS
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.vhost import VirtualHost


def make_router(exchange_type: str, arguments: Table) -> Router:
    """Raises `ChannelError` unless these make a valid exchange."""
    if exchange_type not in ROUTERS:
        raise precondition_failed(f"unknown exchange type '{exchange_type}'")
    if not isinstance(arguments.values.get("alternate-exchange", ""), str):
        raise precondition_failed("invalid arg 'alternate-exchange': expected an exchange name")
    try:
        return ROUTERS[exchange_type](arguments.values)
    except RoutingError as error:
        raise precondition_failed(str(error)) from None


class Exchange(Destination):
    def __init__(
        self,
        vhost: VirtualHost,
        name: str,
        exchange_type: str,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: Table,
    ) -> None:
        super().__init__("exchange", name, durable)
        self.vhost = vhost
        self.type = exchange_type
        self.auto_delete = auto_delete
        self.internal = internal
        self.arguments = arguments
        self.router = make_router(exchange_type, arguments)
        self.routing_type = (
            str(arguments.values["x-delayed-type"]) if exchange_type == DELAYED else exchange_type
        )
        self.bindings: dict[tuple[str, str, bytes], Binding] = {}
        self.policy: Policy | None = None
        self.alternate: str | None = None
        self.publish_in = 0
        self.publish_out = 0
        self.waiting: DelayedMessages | None = None  # from the first delayed message on
        self.delay = Delay(self) if exchange_type == DELAYED else None

    def describe(self) -> str:
        return self.vhost.describe("exchange", self.name)

    def count_delayed(self) -> int:
        """On this node. In a cluster, the one that leads them counts those that are mirrored."""
        queue = self.vhost.catalog.delay_queue(self)
        mirrored = 0 if queue is None else queue.count_delayed()
        return mirrored + (0 if self.waiting is None else self.waiting.backlog.ready)

    def count_damaged(self) -> int:
        queue = self.vhost.catalog.delay_queue(self)
        mirrored = 0 if queue is None else queue.count_damaged()
        return mirrored + (0 if self.waiting is None else self.waiting.backlog.damaged)

    def apply_policy(self, policy: Policy | None) -> None:
        self.policy = policy
        fallback = None if policy is None else policy.definition.get("alternate-exchange")
        alternate = self.arguments.values.get("alternate-exchange", fallback)
        self.alternate = alternate if isinstance(alternate, str) else None

    def storage_key(self) -> list[object]:
        return ["exchange", self.vhost.name, self.name]

    def definition(self) -> dict[str, object]:
        return {
            "type": self.type,
            "durable": self.durable,
            "auto_delete": self.auto_delete,
            "internal": self.internal,
            "arguments": self.arguments.encoded,
            "waiting": None if self.waiting is None else self.waiting.backlog.id,
        }

    def save(self) -> None:
        self.vhost.catalog.define(self.storage_key(), self.definition(), self.durable)
