"""An exchange: its definition, its bindings, and the router of its type."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.definitions import ExchangeDefinition
from amqp_server.broker.policies import Policy
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.exchanges.base import Router, RoutingError
from amqp_server.exchanges.registry import DELAYED, ROUTERS
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import Table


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
    def __init__(self, definition: ExchangeDefinition) -> None:
        super().__init__("exchange", definition.vhost, definition.name, definition.durable)
        self.definition = definition
        exchange_type, arguments = definition.type, definition.arguments
        self.router = make_router(exchange_type, arguments)
        self.routing_type = (
            str(arguments.values["x-delayed-type"]) if exchange_type == DELAYED else exchange_type
        )
        self.bindings: dict[tuple[str, str, bytes], Binding] = {}
        self.policy: Policy | None = None
        self.alternate: str | None = None
        self.publish_in = 0
        self.publish_out = 0
        self.delay: Destination | None = None  # takes the messages that ask to wait

    def apply_policy(self, policy: Policy | None) -> None:
        self.policy = policy
        fallback = None if policy is None else policy.definition.get("alternate-exchange")
        alternate = self.definition.arguments.values.get("alternate-exchange", fallback)
        self.alternate = alternate if isinstance(alternate, str) else None
