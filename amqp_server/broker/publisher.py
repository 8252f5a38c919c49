"""Check a client's publishes and find their queues.

What was checked and found for one message is kept for the next, until the broker's `version`
says that a definition has changed.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.counters import Counters
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.routes import routing_keys
from amqp_server.persistence.message import Message
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.frames import exchange_of, routing_key_of
from amqp_server.wire.properties import Properties, Summary
from amqp_server.wire.tables import decode_field, split_array, to_text

if TYPE_CHECKING:
    from amqp_server.broker.session import Session

_NO_ADDRESS: Final = b"?"


class Publisher:
    def __init__(self, session: Session, counters: Counters) -> None:
        self.reply_address: str | None = None  # where this channel's direct replies go
        self._session = session
        self._broker = session.broker
        self._vhost = session.vhost
        self._counters = counters
        self._version = -1
        self._exchange: Exchange = session.vhost.exchanges[""]
        self._address_start = _NO_ADDRESS  # the part of an address that names that exchange
        self._checks_topics = False
        self._address = _NO_ADDRESS
        self._destinations: list[Destination] = []

    def admit(self, address: bytes, header: bytes, body: bytes, summary: Summary) -> Message:
        """The message as queues will hold it. Raises `ChannelError`."""
        if self._version != self._broker.version or not address.startswith(self._address_start):
            self._find_exchange(address)
        if summary.user_id is not None:
            self._session.access.require_identity(to_text(summary.user_id))
        if summary.wants_direct_reply:
            header = self._with_reply_address(header)
        message = Message(address, header, body, self._broker.scheduler.now_ms)
        if summary.has_copies:
            message = with_copies(message)
        if self._checks_topics:
            for key in routing_keys(message):
                self._session.access.require_topic("write", self._exchange.name, to_text(key))
        return message

    def _find_exchange(self, address: bytes) -> None:
        name = to_text(exchange_of(address))
        access = self._session.access
        access.require("write", "exchange", name)
        exchange = self._vhost.exchange(name)
        if exchange.internal:
            raise access_refused(f"cannot publish to internal {exchange.describe()}")
        self._exchange = exchange
        self._checks_topics = exchange.routing_type == "topic" and access.restricts_topics(name)
        self._version = self._broker.version
        self._address_start = address[: 1 + address[0]]
        self._address = _NO_ADDRESS

    def _with_reply_address(self, header: bytes) -> bytes:
        if self.reply_address is None:
            raise precondition_failed("fast reply consumer does not exist")
        properties = Properties(header)
        properties.set("reply_to", self.reply_address)
        return properties.encode()

    def route(self, message: Message, mandatory: bool) -> list[Destination]:
        """The queues for the message that was just admitted. The list must not be changed."""
        exchange, routing = self._exchange, self._vhost.routing
        if message.address != self._address or len(message.notes):
            self._destinations = routing.route(exchange, message)
            self._address = _NO_ADDRESS if routing.depended_on_content else message.address
        self._counters.publish += 1
        self._vhost.counters.publish += 1
        exchange.publish_in += 1
        exchange.publish_out += len(self._destinations)
        if routing.taps:
            routing.show(exchange, message, self._destinations, self._session.sender)
        if not self._destinations:
            self._note_unroutable(message, mandatory)
        return self._destinations

    def _note_unroutable(self, message: Message, mandatory: bool) -> None:
        for counters in self._counters, self._vhost.counters:
            if mandatory:
                counters.return_unroutable += 1
            else:
                counters.drop_unroutable += 1
        key = routing_key_of(message.address)
        self._vhost.unroutable.append(
            (message.time_ms, self._exchange.name, key, self._session.sender, mandatory)
        )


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
