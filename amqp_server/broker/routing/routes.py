"""Follow a message through exchanges, their bindings and their alternates, to its queues."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final, cast

from mypy_extensions import mypyc_attr

from amqp_server.broker.counters import Counters
from amqp_server.broker.definitions import describe
from amqp_server.broker.routing.delay_header import delay_of
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.receipts import ACCEPTED, FINAL, NOT_SENT, Receipt, combined
from amqp_server.broker.services import Services
from amqp_server.exchanges.base import Content
from amqp_server.persistence.message import Message
from amqp_server.runtime.chores import Steps
from amqp_server.wire.errors import not_found
from amqp_server.wire.frames import routing_key_of
from amqp_server.wire.properties import DIRECT_REPLY_TO, Properties, Summary
from amqp_server.wire.tables import decode_fields

REPLY_PREFIX: Final = DIRECT_REPLY_TO + b"."
MAX_UNSENT_REPLY_BYTES: Final = 64 * 1024 * 1024  # with more, a direct reply is refused
_UNROUTABLE_KEPT: Final = 50
_MANY_QUEUES: Final = 32
_QUEUES_A_STEP: Final = 256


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

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        return FINAL[ACCEPTED]


@mypyc_attr(allow_interpreted_subclasses=True)
class OtherNodes:
    """The destinations that only a cluster has. This class is a single node's, with none."""

    def __init__(self) -> None:
        self.reply_mark = ""  # starts this node's direct reply-to tokens

    def requester(self, vhost: str, key: bytes) -> Destination | None:
        """Where a direct reply goes if its requester is on another node."""
        return None

    def delay_queue(self, vhost: str, exchange: str) -> Destination | None:
        return None


class Routing:
    """One virtual host's exchanges, and the way through them."""

    def __init__(self, vhost_name: str, services: Services, other_nodes: OtherNodes) -> None:
        self.vhost_name = vhost_name
        self.services = services
        self.other_nodes = other_nodes
        self.exchanges: dict[str, Exchange] = {}
        self.counters = Counters()
        # The latest ones: time_ms, exchange, routing key, sender, whether it was returned.
        self.unroutable: deque[tuple[int, str, bytes, str, bool]] = deque(maxlen=_UNROUTABLE_KEPT)
        self.addressable: dict[bytes, Destination] = {}  # what the default exchange reaches
        self.depended_on_content = False  # the last route holds for that message only
        self.taps: list[Callable[[Exchange, Message, list[Destination], str], None]] = []
        self._content = LazyContent()
        self._nowhere = Nowhere("reply", vhost_name, "", False)
        self._visit = 0

    def exchange(self, name: str) -> Exchange:
        exchange = self.exchanges.get(name)
        if exchange is None:
            raise not_found(f"no {describe('exchange', name, self.vhost_name)}")
        return exchange

    def publish(
        self,
        destinations: list[Destination],
        message: Message,
        summary: Summary,
        is_awaited: bool,
        past_limit: bool = False,
    ) -> Receipt:
        """Hand a routed message to its destinations. Every routed publish goes through here.

        `is_awaited` says that someone will rely on the receipt. A node whose definitions may be
        out of date then sends nothing, because the route may have missed a queue. So may a route
        while a deletion has yet to become final, and the receipt waits for that.
        """
        catalog = self.services.catalog
        if is_awaited and not catalog.is_current():
            return NOT_SENT
        if len(destinations) == 1 and catalog.undecided is None:
            return destinations[0].publish(message, summary, past_limit)
        scheduler = self.services.scheduler
        was_fanning_out = scheduler.is_fanning_out
        scheduler.is_fanning_out = was_fanning_out or len(destinations) > _MANY_QUEUES
        receipts = [each.publish(message, summary, past_limit) for each in destinations]
        scheduler.is_fanning_out = was_fanning_out
        if catalog.undecided is not None:
            receipts.append(Receipt(ACCEPTED, catalog.undecided))
        return combined(receipts)

    def publish_in_steps(
        self, destinations: list[Destination], message: Message, summary: Summary, is_awaited: bool
    ) -> Steps:
        """`publish` for more destinations than a turn has time for. Gives the receipt."""
        receipts: list[Receipt] = []
        for at in range(0, len(destinations), _QUEUES_A_STEP):
            some = destinations[at : at + _QUEUES_A_STEP]
            receipts.append(self.publish(some, message, summary, is_awaited))
            yield None
        return combined(receipts)

    def forward(
        self, destinations: list[Destination], message: Message, may_repeat: bool, past_limit: bool
    ) -> Receipt:
        """Publish a dead letter or a delayed message, or send it to none if any would fail."""
        if any(each.would_fail() for each in destinations):
            return NOT_SENT
        summary = Summary(message.header)
        summary.may_repeat = may_repeat
        return self.publish(destinations, message, summary, True, past_limit)

    def note_unroutable(
        self, exchange: Exchange, message: Message, sender: str, is_returned: bool
    ) -> None:
        self.counters.count_unroutable(is_returned)
        key = routing_key_of(message.address)
        self.unroutable.append((message.time_ms, exchange.name, key, sender, is_returned))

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
        elsewhere = self.other_nodes.requester(self.vhost_name, key)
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
            requester = self.other_nodes.requester(self.vhost_name, key)
            found.append(self._nowhere if requester is None else requester)

    def _match_all(self, exchange: Exchange, keys: list[bytes], found: list[object]) -> None:
        before = len(found)
        for key in keys:
            self._match(exchange, key, found)
        self._add_alternate(exchange, before, found)

    def _add_alternate(self, exchange: Exchange, before: int, found: list[object]) -> None:
        if len(found) == before and exchange.alternate is not None:
            alternate = self.exchanges.get(exchange.alternate)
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
