"""Trace the route that a message would take, without publishing it.

Every verdict is the real routers'. This only asks them one exchange at a time.
"""

from dataclasses import dataclass, field

from amqp_server.broker.routing.delay_header import delay_of
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.exchange import Exchange, make_router
from amqp_server.broker.routing.routes import LazyContent, Routing, routing_keys
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import with_header
from amqp_server.wire.tables import encode_field


@dataclass
class Hop:
    """What one exchange does with the message."""

    exchange: Exchange
    message: Message  # as it is after any delay
    delay_ms: int = 0
    matched: list[Destination] = field(default_factory=list)
    alternate: Exchange | None = None  # if it goes there


def _hop(routing: Routing, exchange: Exchange, message: Message) -> Hop:
    hop = Hop(exchange, message)
    if exchange.delay in routing.matches(exchange, message):
        hop.delay_ms = delay_of(message.header)
        header = with_header(message.header, b"x-delay", encode_field(-hop.delay_ms))
        hop.message = Message(message.address, header, b"", message.time_ms, message.notes)
    hop.matched = list(dict.fromkeys(routing.matches(exchange, hop.message)))
    if not hop.matched and exchange.alternate is not None:
        hop.alternate = routing.exchanges.get(exchange.alternate)
    return hop


def trace(routing: Routing, first: Exchange, message: Message) -> list[Hop]:
    """Each exchange on the way once, nearest first."""
    hops, seen = [_hop(routing, first, message)], {first}
    for hop in hops:
        for destination in [*hop.matched, hop.alternate]:
            if isinstance(destination, Exchange) and destination not in seen:
                seen.add(destination)
                hops.append(_hop(routing, destination, hop.message))
    return hops


def queues_reached(routing: Routing, hops: list[Hop]) -> list[str]:
    """By whole routings, as for a publish: one at the start, and one after each delay."""
    starts = [hop for hop in hops if hop is hops[0] or hop.delay_ms]
    found = [each for hop in starts for each in routing.route(hop.exchange, hop.message)]
    return sorted({each.name for each in found if each.kind == "queue"})


def is_match(binding: Binding, message: Message) -> bool:
    """Whether the binding would take the message if it were its exchange's only one."""
    router = make_router(binding.source.definition.type, binding.source.definition.arguments)
    router.bind(binding.rule)
    content = LazyContent()
    content.header = message.header
    found: list[object] = []
    for key in routing_keys(message):
        router.route(key, content, found)
    return bool(found)
