"""The `x-delayed-message` exchange: hold a message for its `x-delay`, and route it then."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.routing.delay_header import as_delayed
from amqp_server.broker.routing.delayed_messages import DelayedMessages
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.receipts import (
    ACCEPTED,
    FAILED,
    FINAL,
    STORED,
    Receipt,
)
from amqp_server.broker.routing.routes import Routing
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary


class Delay(Destination):
    """Where a delayed exchange routes the messages that ask to wait."""

    def __init__(self, routing: Routing, exchange: Exchange, backlog: Backlog | None) -> None:
        super().__init__("delay", exchange.vhost_name, exchange.name, exchange.durable)
        # Those that wait on this node alone. It is opened for the first of them.
        self.waiting = None if backlog is None else DelayedMessages(routing, self.name, backlog)
        self._routing = routing

    def _exchange(self) -> Exchange | None:
        """None once that is deleted. It is looked up, so that the two form no cycle."""
        exchange = self._routing.exchanges.get(self.name)
        return exchange if exchange is not None and exchange.delay is self else None

    def mirrored(self) -> Destination | None:
        """In a cluster, the queue that keeps a durable exchange's delayed messages."""
        return self._routing.other_nodes.delay_queue(self.vhost_name, self.name)

    def would_fail(self) -> bool:
        queue = self.mirrored()
        return queue is not None and queue.would_fail()

    def prepare(self, message: Message, summary: Summary) -> tuple[Message, bool]:
        """The message as it waits, and whether it must be stored."""
        delayed = as_delayed(message, self._routing.services.scheduler.now_ms)
        return delayed, self.durable and (summary.persistent or self._will_be_stored(delayed))

    def _will_be_stored(self, message: Message) -> bool:
        """Whether, by today's bindings, it is for a queue that keeps transient messages too."""
        exchange = self._exchange()
        found = [] if exchange is None else self._routing.route(exchange, message)
        return any(each.durable and each.stores_all for each in found)

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        routing, services, exchange = self._routing, self._routing.services, self._exchange()
        if exchange is None:  # deleted during a transaction
            return FINAL[ACCEPTED]
        if self.durable and services.catalog.is_shared:
            queue = self.mirrored()
            return FINAL[FAILED] if queue is None else queue.publish(message, summary, False)
        if self.waiting is None:
            backlog, definition = services.store.open_backlog(self.durable), exchange.definition
            self.waiting = DelayedMessages(routing, self.name, backlog)
            services.catalog.define(definition.key(), definition.encode(backlog.id), self.durable)
        delayed, stored = self.prepare(message, summary)
        self.waiting.add(delayed, stored, delayed.due_ms)
        return FINAL[STORED if stored else ACCEPTED]

    def drop_messages(self) -> None:
        """Those that wait on this node alone."""
        if self.waiting is not None:
            self.waiting.stop()
            self._routing.services.store.drop_backlog(self.waiting.backlog)
            self.waiting = None
