"""Send dead messages on to their queue's dead-letter exchange.

They go in a job of the turn in which they died. So a chain of full queues is a loop and not a
recursion, and the removal and the put are in one batch, which a crash can't split. Their
fan-out counts against the turn's time when they die, so only so many are ever under way. A full
queue that gets one when that time is up drops its own head in a later turn.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.definitions import describe
from amqp_server.broker.routing.deaths import cycle_queues
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.forward_limits import count_copies
from amqp_server.broker.routing.notes import MAX_QUEUES_NOTED, Notes
from amqp_server.broker.routing.receipts import NOT_SENT, Receipt
from amqp_server.broker.routing.routes import Routing
from amqp_server.persistence.message import Message
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.frames import exchange_of
from amqp_server.wire.tables import encode_field, to_text

log: Final = limited_log(__name__)
_FEW_QUEUES: Final = 8


class DeadLetterRouter(Job):
    """`queue` is always the name of the queue in which the letter died."""

    def __init__(self, routing: Routing) -> None:
        super().__init__()
        self._routing = routing
        self._pending: list[tuple[str, Message, list[Destination], bool]] = []
        self._last_cycle = ""

    def send_soon(self, queue: str, letter: Message, may_repeat: bool) -> None:
        scheduler, destinations = self._routing.services.scheduler, self.route(queue, letter)
        count_copies(scheduler.chores, letter, len(destinations))
        self._pending.append((queue, letter, destinations, may_repeat))
        scheduler.soon(self)

    def run(self) -> None:
        scheduler = self._routing.services.scheduler
        pending, self._pending = self._pending, []
        scheduler.is_fanning_out = True
        for queue, letter, destinations, may_repeat in pending:
            self.send(queue, letter, destinations, may_repeat)
        scheduler.is_fanning_out = False

    def send(
        self, queue: str, letter: Message, destinations: list[Destination], may_repeat: bool
    ) -> Receipt:
        routing = self._routing
        receipt = routing.forward(destinations, letter, may_repeat, False)
        if routing.taps and receipt is not NOT_SENT:
            exchange = routing.exchanges.get(to_text(exchange_of(letter.address)))
            if exchange is not None:
                routing.show(exchange, letter, destinations, f"(died in {queue})")
        return receipt

    def with_route_noted(self, queue: str, letter: Message) -> Message:
        """For a letter that is sent later, when its exchange or bindings may be gone."""
        notes, found = Notes.of(letter), self.route(queue, letter)
        notes.route = [[each.kind, each.name] for each in found[:MAX_QUEUES_NOTED]]
        return Message(letter.address, letter.header, letter.body, letter.time_ms, notes.encode())

    def noted_route(self, letter: Message) -> list[Destination]:
        """Those of the noted destinations that still exist."""
        routing = self._routing
        found: list[Destination] = []
        for kind, name in Notes.of(letter).route:
            exchange = routing.exchanges.get(name) if kind == "delay" else None
            each = routing.addressable.get(name.encode()) if kind == "queue" else None
            destination = each if exchange is None else exchange.delay
            if destination is not None:
                found.append(destination)
        return found

    def route(self, queue: str, letter: Message) -> list[Destination]:
        exchange = self._routing.exchanges.get(to_text(exchange_of(letter.address)))
        if exchange is None:
            return []
        found = self._routing.route(exchange, letter)
        is_few = len(found) <= _FEW_QUEUES
        if is_few and not any(encode_field(each.name) in letter.header for each in found):
            return found  # its history names none of them, so there is no need to take it apart
        cycle = set(cycle_queues(letter))
        destinations = [each for each in found if each.kind != "queue" or each.name not in cycle]
        if len(destinations) < len(found) and self._last_cycle != queue:
            self._last_cycle = queue
            log.warning(
                "dropping dead letters of %s that would go in a cycle",
                describe("queue", queue, self._routing.vhost_name),
            )
        return destinations
