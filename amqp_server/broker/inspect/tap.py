"""Copy what passes through an exchange, for someone to watch.

A tap is told of a message after its routing is decided, and is no destination, so it changes no
return, alternate or confirm. When its reader is behind, it counts messages instead of keeping them.
"""

from typing import NamedTuple

from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.routes import routing_keys
from amqp_server.broker.session import Session
from amqp_server.exchanges.base import Content, Rule
from amqp_server.exchanges.topic import TopicRouter
from amqp_server.persistence.message import Message
from amqp_server.wire.errors import access_refused, not_found
from amqp_server.wire.tables import to_text

_MAX_MESSAGES = 2000
_MAX_BYTES = 4 * 1024 * 1024
_QUEUES_NAMED = 10


class KeyFilter:
    """A topic exchange's binding key, on its own."""

    def __init__(self, pattern: bytes) -> None:
        self._router = TopicRouter()
        self._router.bind(Rule(pattern, {}, self, ""))

    def matches(self, key: bytes) -> bool:
        found: list[object] = []
        self._router.route(key, Content(), found)
        return bool(found)


class Sighting(NamedTuple):
    message: Message  # with its body cut short
    body_bytes: int
    sender: str
    destinations: list[Destination]  # the first few
    destination_count: int


class Tap:
    """It sees nothing until `see` is among the routing's `taps`."""

    def __init__(
        self, session: Session, exchange: Exchange, pattern: bytes, keep_bytes: int
    ) -> None:
        self._session = session
        self._exchange = exchange
        self._pattern = KeyFilter(pattern)
        self._keep_bytes = keep_bytes
        self._seen: list[Sighting] = []
        self._size_bytes = 0
        self._dropped = 0

    def check(self) -> None:
        """Raises `ChannelError` unless the user may watch the exchange, as things are now."""
        session, exchange = self._session, self._exchange
        if session.broker.users.by_name.get(session.user.name) is not session.user:
            raise access_refused(f"user '{session.user.name}' is deleted")
        if session.vhost.exchanges.get(exchange.name) is not exchange:
            raise not_found(f"{exchange.describe()} is deleted")
        session.access.require("read", "exchange", exchange.name)

    def see(self, first: Exchange, message: Message, found: list[Destination], sender: str) -> None:
        """A message that entered at `first`, anywhere in the virtual host, was routed."""
        exchange, routing = self._exchange, self._session.vhost.routing
        if first is not exchange and not routing.passes(first, message, exchange):
            return
        keys = filter(self._pattern.matches, routing_keys(message))
        if not any(self._may_read(to_text(key), found) for key in keys):
            return
        if len(self._seen) >= _MAX_MESSAGES or self._size_bytes >= _MAX_BYTES:
            self._dropped += 1
            return
        body = message.body[: self._keep_bytes]
        cut = Message(message.address, message.header, body, message.time_ms)
        self._size_bytes += cut.memory_bytes
        named = found[:_QUEUES_NAMED]
        self._seen.append(Sighting(cut, len(message.body), sender, named, len(found)))

    def _may_read(self, key: str, found: list[Destination]) -> bool:
        """No one can bind to the default exchange, so there the queue's own rules count."""
        access, exchange = self._session.access, self._exchange
        if not exchange.name:
            is_shared = all(isinstance(each, Queue) and each.owner is None for each in found)
            return is_shared and access.allows("read", key)
        return access.allows_topic("read", exchange.name, key)

    def take(self) -> tuple[list[Sighting], int]:
        """What it has kept since the last time, and how many it dropped after those."""
        taken = self._seen, self._dropped
        self._seen, self._size_bytes, self._dropped = [], 0, 0
        return taken
