"""Send dead messages on to their queue's dead-letter exchange.

They go in a job of the turn in which they died. So a chain of full queues is a loop and not a
recursion, and the removal and the put are in one batch, which a crash can't split.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.queues.deaths import cycle_queues, record_death
from amqp_server.broker.queues.outbox import Outbox
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.routes import publish_to
from amqp_server.persistence.message import Message
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.frames import exchange_of
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import encode_field, to_text

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue
    from amqp_server.broker.vhost import VirtualHost

log: Final = limited_log(__name__)


class DeadLetters(Job):
    def __init__(self, vhost: VirtualHost) -> None:
        super().__init__()
        self._vhost = vhost
        self._pending: list[tuple[Queue, Message, bool]] = []
        self._last_cycle = ""

    def add(self, queue: Queue, message: Message, reason: str, may_repeat: bool = False) -> None:
        settings, scheduler = queue.settings, queue.scheduler
        exchange = settings.dead_letter_exchange
        if exchange is None:
            return
        key = settings.dead_letter_key
        letter = record_death(message, queue.name, reason, exchange, key, scheduler)
        if settings.keeps_dead_letters or self._vhost.catalog.is_shared:
            if queue.outbox is None:
                queue.outbox = Outbox(queue, self._vhost.store.open_backlog(queue.durable))
                queue.save()
            queue.outbox.add(letter, may_repeat)
        else:
            self._pending.append((queue, letter, may_repeat))
            scheduler.soon(self)

    def run(self) -> None:
        pending, self._pending = self._pending, []
        for queue, letter, may_repeat in pending:
            self.send(queue, letter, self.route(queue, letter), may_repeat)

    def send(
        self, queue: Queue, letter: Message, destinations: list[Destination], may_repeat: bool
    ) -> int:
        routing = self._vhost.routing
        if routing.taps:
            exchange = self._vhost.exchanges.get(to_text(exchange_of(letter.address)))
            if exchange is not None:
                routing.show(exchange, letter, destinations, f"(died in {queue.name})")
        summary = Summary(letter.header)
        summary.may_repeat = may_repeat
        return publish_to(destinations, letter, summary)

    def route(self, queue: Queue, letter: Message) -> list[Destination]:
        exchange = self._vhost.exchanges.get(to_text(exchange_of(letter.address)))
        if exchange is None:
            return []
        found = self._vhost.routing.route(exchange, letter)
        if not any(encode_field(each.name) in letter.header for each in found):
            return found  # its history names none of them, so there is no need to take it apart
        cycle = cycle_queues(letter)
        destinations = [each for each in found if each.kind != "queue" or each.name not in cycle]
        if len(destinations) < len(found) and self._last_cycle != queue.name:
            self._last_cycle = queue.name
            log.warning("dropping dead letters of %s that would go in a cycle", queue.describe())
        return destinations
