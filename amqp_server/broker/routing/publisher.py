"""Check a client's publishes and find their queues.

What was checked and found for one message is kept for the next, until the broker's `version`
says that a definition has changed.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from mypy_extensions import mypyc_attr

from amqp_server.broker.auth.access import Access
from amqp_server.broker.counters import Counters
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.receipts import ACCEPTED, NOT_SENT, STORED, Receipt, when_safe
from amqp_server.broker.routing.routes import Routing, routing_keys
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.frames import exchange_of
from amqp_server.wire.properties import Properties, Summary
from amqp_server.wire.tables import decode_field, split_array, to_text

_NO_ADDRESS: Final = b"?"
_MOST_AT_ONCE: Final = 4096  # queues; a message for more reaches them over several turns


@mypyc_attr(allow_interpreted_subclasses=True)
class Publisher:
    def __init__(self, routing: Routing, access: Access, sender: str, counters: Counters) -> None:
        self.reply_address: str | None = None  # where this channel's direct replies go
        self.destinations: list[Destination] = []  # of the last message; must not be changed
        self.unfinished: Future | None = None  # publish no more until this is ready
        self._routing = routing
        self._services = routing.services
        self._access = access
        self._sender = sender
        self._counters = counters
        self._version = -1
        self._exchange: Exchange = routing.exchanges[""]
        self._address_start = _NO_ADDRESS  # the part of an address that names that exchange
        self._checks_topics = False
        self._address = _NO_ADDRESS

    def admit(self, address: bytes, header: bytes, body: bytes, summary: Summary) -> Message:
        """The message as queues will hold it. Raises `ChannelError`."""
        if self._version != self._services.version or not address.startswith(self._address_start):
            self._find_exchange(address)
        if summary.user_id is not None:
            self._access.require_identity(to_text(summary.user_id))
        if summary.wants_direct_reply:
            header = self._with_reply_address(header)
        message = Message(address, header, body, self._services.scheduler.now_ms)
        if summary.has_copies:
            message = with_copies(message)
        if self._checks_topics:
            for key in routing_keys(message):
                self._access.require_topic("write", self._exchange.name, to_text(key))
        return message

    def _find_exchange(self, address: bytes) -> None:
        name = to_text(exchange_of(address))
        access = self._access
        access.require("write", "exchange", name)
        exchange = self._routing.exchange(name)
        if exchange.definition.internal:
            raise access_refused(f"cannot publish to internal {exchange.describe()}")
        self._exchange = exchange
        self._checks_topics = exchange.routing_type == "topic" and access.restricts_topics(name)
        self._version = self._services.version
        self._address_start = address[: 1 + address[0]]
        self._address = _NO_ADDRESS

    def _with_reply_address(self, header: bytes) -> bytes:
        if self.reply_address is None:
            raise precondition_failed("fast reply consumer does not exist")
        properties = Properties(header)
        properties.set("reply_to", self.reply_address)
        return properties.encode()

    def publish(
        self, message: Message, summary: Summary, mandatory: bool, is_awaited: bool
    ) -> Receipt:
        """Route and publish the message that was just admitted. See `Routing.publish`."""
        self._find_destinations(message)
        if len(self.destinations) > _MOST_AT_ONCE and self._services.catalog.is_current():
            receipt = self._publish_widely(message, summary, is_awaited)
        else:
            receipt = self._routing.publish(self.destinations, message, summary, is_awaited)
        if receipt is not NOT_SENT:
            self._count(message, mandatory)
        return receipt

    def _publish_widely(self, message: Message, summary: Summary, is_awaited: bool) -> Receipt:
        """A crash keeps it in all its queues or in none."""
        steps = self._routing.publish_in_steps(self.destinations, message, summary, is_awaited)
        is_stored = any(
            each.durable and (summary.persistent or each.stores_all) for each in self.destinations
        )
        published = self._services.scheduler.chores.run(steps, is_stored)
        self.unfinished = published.then(self._keep_pace)
        return Receipt(ACCEPTED, published.then(self._when_safe))

    def _keep_pace(self, receipt: Receipt) -> Future:
        store = self._services.store
        if store.pager.is_congested or (receipt.outcome & STORED and store.journal.is_congested()):
            return self._services.scheduler.chores.disk_caught_up()
        return resolved()

    def _when_safe(self, receipt: Receipt) -> Future:
        if receipt.outcome & STORED or receipt.pending is not None:
            return when_safe(receipt, self._services.catalog)
        return resolved(receipt.outcome)

    def route(self, message: Message, mandatory: bool) -> list[Destination]:
        """Only route it, for a transaction to publish at its commit."""
        self._find_destinations(message)
        self._count(message, mandatory)
        return self.destinations

    def _find_destinations(self, message: Message) -> None:
        if message.address != self._address or len(message.notes):
            self.destinations = self._routing.route(self._exchange, message)
            self._address = _NO_ADDRESS if self._routing.depended_on_content else message.address

    def _count(self, message: Message, mandatory: bool) -> None:
        exchange, routing = self._exchange, self._routing
        self._counters.publish += 1
        routing.counters.publish += 1
        exchange.publish_in += 1
        exchange.publish_out += len(self.destinations)
        if routing.taps:
            routing.show(exchange, message, self.destinations, self._sender)
        if not self.destinations:
            self._counters.count_unroutable(mandatory)
            routing.note_unroutable(exchange, message, self._sender, mandatory)


def _copy_keys(fields: dict[bytes, bytes], name: bytes) -> list[bytes]:
    """The routing keys in a CC or BCC header."""
    field = fields.get(name)
    if field is None:
        return []
    if not field.startswith(b"A"):
        raise precondition_failed(
            f"invalid message: the {name.decode()} header must be an array of routing keys, "
            f"not {decode_field(field)!r}"
        )
    keys = [item[5:] for item in split_array(field[5:]) if item.startswith(b"S")]
    if any(len(key) > 255 for key in keys):
        raise precondition_failed(f"invalid message: a {name.decode()} key is over 255 bytes long")
    return keys


def with_copies(message: Message) -> Message:
    """Note the keys of the CC and BCC headers, and remove the latter."""
    properties = Properties(message.header)
    fields = properties.header_fields()
    notes = Notes(_copy_keys(fields, b"CC"), _copy_keys(fields, b"BCC"), False).encode()
    if fields.pop(b"BCC", None) is not None:
        properties.set_header_fields(fields)
    return Message(message.address, properties.encode(), message.body, message.time_ms, notes)
