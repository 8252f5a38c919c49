"""Follow a message through exchanges, their bindings and their alternates, to its queues."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final, cast

from amqp_server.broker.routing.delays import delay_of
from amqp_server.broker.routing.destination import ACCEPTED, Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.notes import Notes
from amqp_server.exchanges.base import Content
from amqp_server.persistence.message import Message
from amqp_server.wire.frames import routing_key_of
from amqp_server.wire.properties import DIRECT_REPLY_TO, Properties, Summary
from amqp_server.wire.tables import decode_fields

if TYPE_CHECKING:
    from amqp_server.broker.vhost import VirtualHost

REPLY_PREFIX: Final = DIRECT_REPLY_TO + b"."


def routing_keys(message: Message) -> list[bytes]:
    """The key in a message's address, and those of its CC and BCC headers."""
    notes = Notes.of(message)
    return [routing_key_of(message.address), *notes.copies, *notes.blind_copies]


class LazyContent(Content):
    def __init__(self) -> None:
        self.header = b""
        self.was_read = False

    def headers(self) -> dict[str, object]:
        self.was_read = True
        return decode_fields(Properties(self.header).header_fields())

    def property(self, name: str) -> object:
        self.was_read = True
        return Properties(self.header).get(name)


class Nowhere(Destination):
    """Takes direct replies whose requester has gone: they count as routed."""

    def publish(self, message: Message, summary: Summary) -> int:
        return ACCEPTED


class Routing:
    def __init__(self, vhost: VirtualHost) -> None:
        self.addressable: dict[bytes, Destination] = {}  # what the default exchange reaches
        self.depended_on_content = False  # the last route holds for that message only
        self.taps: list[Callable[[Exchange, Message, list[Destination], str], None]] = []
        self._vhost = vhost
        self._content = LazyContent()
        self._nowhere = Nowhere("reply", "", False)
        self._visit = 0

    def route(self, exchange: Exchange, message: Message) -> list[Destination]:
        """Each destination once, with no exchange among them."""
        content = self._content
        content.header = message.header
        content.was_read = len(message.notes) > 0
        found: list[object] = []
        if content.was_read:
            keys = routing_keys(message)
            self._match_all(exchange, keys, found)
            destinations = self._follow(exchange, keys, found)
        else:
            key = routing_key_of(message.address)
            self._match(exchange, key, found)
            if len(found) == 1 and not isinstance(found[0], Exchange):
                destinations = cast(list[Destination], found)
            else:
                self._add_alternate(exchange, 0, found)
                destinations = self._follow(exchange, [key], found)
        self.depended_on_content = content.was_read
        return destinations

    def has_requester(self, key: bytes) -> bool:
        """Whether a direct reply under this key may find someone."""
        elsewhere = self._vhost.catalog.requester_elsewhere(self._vhost, key)
        return key in self.addressable or elsewhere is not None

    def matches(self, exchange: Exchange, message: Message) -> list[Destination]:
        """One step of a route: what this exchange alone chooses, perhaps with repeats."""
        self._content.header = message.header
        found: list[object] = []
        for key in routing_keys(message):
            self._match(exchange, key, found)
        return cast(list[Destination], found)

    def passes(self, first: Exchange, message: Message, other: Exchange) -> bool:
        """Whether the route from `first` leads through `other`."""
        self._visit += 1
        self.route(first, message)
        return other.visit == self._visit

    def show(self, first: Exchange, message: Message, found: list[Destination], who: str) -> None:
        """Tell the taps of a message that has been routed."""
        for tap in self.taps:
            tap(first, message, found, who)

    def _match(self, exchange: Exchange, key: bytes, found: list[object]) -> None:
        if exchange.delay is not None:
            self._content.was_read = True
            if delay_of(self._content.header):
                found.append(exchange.delay)
                return
        if len(exchange.name):
            exchange.router.route(key, self._content, found)
            return
        destination = self.addressable.get(key)
        if destination is not None:
            found.append(destination)
        elif key.startswith(REPLY_PREFIX):
            self._content.was_read = True  # its node may come or go, so don't remember the route
            requester = self._vhost.catalog.requester_elsewhere(self._vhost, key)
            found.append(self._nowhere if requester is None else requester)

    def _match_all(self, exchange: Exchange, keys: list[bytes], found: list[object]) -> None:
        before = len(found)
        for key in keys:
            self._match(exchange, key, found)
        self._add_alternate(exchange, before, found)

    def _add_alternate(self, exchange: Exchange, before: int, found: list[object]) -> None:
        if len(found) == before and exchange.alternate is not None:
            alternate = self._vhost.exchanges.get(exchange.alternate)
            if alternate is not None:
                found.append(alternate)

    def _follow(self, first: Exchange, keys: list[bytes], found: list[object]) -> list[Destination]:
        self._visit += 1
        first.visit = self._visit
        destinations: list[Destination] = []
        at = 0
        while at < len(found):
            destination = cast(Destination, found[at])
            at += 1
            if destination.visit == self._visit:
                continue
            destination.visit = self._visit
            if isinstance(destination, Exchange):
                self._match_all(destination, keys, found)
            else:
                destinations.append(destination)
        return destinations


def publish_to(destinations: list[Destination], message: Message, summary: Summary) -> int:
    """Hand a message to each destination, and return their outcomes combined."""
    outcome = ACCEPTED
    for destination in destinations:
        outcome |= destination.publish(message, summary)
    return outcome
