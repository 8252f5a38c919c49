"""The `x-delayed-message` exchange: hold a message for its `x-delay`, and route it then.

The header is negated, as RabbitMQ's plugin does it. That tells a consumer how long the message
waited, and makes sure that it waits only once, however it is routed or dead-lettered later.
"""

# Compiled with mypyc.

from __future__ import annotations

import re
from decimal import Decimal
from typing import TYPE_CHECKING, Final

from amqp_server.broker.routing.destination import ACCEPTED, FAILED, PENDING, STORED, Destination
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.frames import routing_key_of
from amqp_server.wire.properties import MAX_TTL_MS, Properties, Summary
from amqp_server.wire.tables import decode_field, encode_field

if TYPE_CHECKING:
    from amqp_server.broker.routing.exchange import Exchange

_HEADER: Final = b"x-delay"
_DIGITS: Final = re.compile(r"\+?[0-9]{1,100}")


def delay_of(header: bytes) -> int:
    """The milliseconds that a content header asks for. Anything but a positive number is 0."""
    return _delay_in(Properties(header).header_fields()) if _HEADER in header else 0


def _delay_in(fields: dict[bytes, bytes]) -> int:
    value = decode_field(fields.get(_HEADER, b"V"))
    if isinstance(value, str) and _DIGITS.fullmatch(value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal)):
        return 0
    number = float(value)
    return int(min(number, float(MAX_TTL_MS))) if number > 0 else 0


def _negated_field(delay_ms: int) -> bytes:
    """32 bits wherever they do, as from the plugin: Java consumers cast it to an `Integer`."""
    if delay_ms > 1 << 31:
        return encode_field(-delay_ms)
    return b"I" + (-delay_ms).to_bytes(4, signed=True)


def start_delay(exchange: Exchange, message: Message, summary: Summary) -> tuple[Message, bool]:
    """The message as it waits, and whether it must be stored."""
    properties = Properties(message.header)
    fields = properties.header_fields()
    delay_ms = _delay_in(fields)
    fields[_HEADER] = _negated_field(delay_ms)
    properties.set_header_fields(fields)
    header, due_ms = properties.encode(), exchange.vhost.scheduler.now_ms + delay_ms
    delayed = Message(message.address, header, message.body, message.time_ms, message.notes, due_ms)
    return delayed, exchange.durable and (summary.persistent or _will_be_stored(exchange, delayed))


def _will_be_stored(exchange: Exchange, message: Message) -> bool:
    """Whether, by today's bindings, it is for a queue that keeps transient messages too."""
    found = exchange.vhost.routing.route(exchange, message)
    return any(each.durable and each.stores_all for each in found)


class Delay(Destination):
    """Where a delayed exchange routes the messages that ask to wait."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__("delay", exchange.name, exchange.durable)
        self._exchange = exchange

    def is_down(self) -> bool:
        queue = self._exchange.vhost.catalog.delay_queue(self._exchange)
        return queue is not None and queue.is_down()

    def publish(self, message: Message, summary: Summary) -> int:
        exchange, vhost = self._exchange, self._exchange.vhost
        if vhost.exchanges.get(exchange.name) is not exchange:  # deleted during a transaction
            return ACCEPTED
        if self.durable and vhost.catalog.is_shared:
            queue = vhost.catalog.delay_queue(exchange)
            return FAILED if queue is None else queue.publish(message, summary)
        if exchange.waiting is None:
            exchange.waiting = DelayedMessages(exchange, vhost.store.open_backlog(self.durable))
            exchange.save()
        delayed, stored = start_delay(exchange, message, summary)
        exchange.waiting.add(delayed, stored, delayed.due_ms)
        return STORED if stored else ACCEPTED


class DelayedMessages(WaitingRoom):
    def __init__(self, exchange: Exchange, backlog: Backlog, is_mirrored: bool = False) -> None:
        super().__init__(exchange.vhost.scheduler, exchange.vhost.broker.stalls, backlog)
        self._vhost = exchange.vhost
        self._name = exchange.name
        self._is_mirrored = is_mirrored  # so that no one batch covers a message's move

    def release(self, message: Message, may_repeat: bool) -> Future | None:
        vhost, now_ms = self._vhost, self.scheduler.now_ms
        exchange = vhost.exchanges[self._name]
        message = Message(message.address, message.header, message.body, now_ms, message.notes)
        summary = Summary(message.header)
        summary.may_repeat = may_repeat
        destinations = vhost.routing.route(exchange, message)
        if not vhost.catalog.is_current() or any(each.is_down() for each in destinations):
            return resolved(FAILED)
        vhost.routing.show(exchange, message, destinations, "(after its delay)")
        outcome = vhost.catalog.unless_undone(ACCEPTED)
        for destination in destinations:  # it is too late to tell the publisher of a full queue
            outcome |= destination.insist(message, summary)
        if not destinations:
            vhost.counters.drop_unroutable += 1
            key = routing_key_of(message.address)
            vhost.unroutable.append((now_ms, exchange.name, key, "(after its delay)", False))
        return vhost.catalog.safe(outcome) if outcome & PENDING or self._is_mirrored else None
