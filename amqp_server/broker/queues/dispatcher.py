"""Hand a queue's ready messages to its consumers, at the end of the turn."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.queues.backend import Backend, Delivery
from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.length_limit import LengthLimit
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.scheduler import CHORE_MESSAGES, Job
from amqp_server.wire.properties import with_header
from amqp_server.wire.tables import encode_field


class Dispatcher(Job):
    def __init__(
        self, source: Backend, backlog: Backlog, dead_letters: DeadLetters, limit: LengthLimit
    ) -> None:
        super().__init__()
        self._source = source  # each delivery names it, for its settlement
        self._queue = source.queue
        self._backlog = backlog
        self._dead_letters = dead_letters
        self._limit = limit

    def offer(self) -> None:
        """Run at the end of the turn, if there may be something to deliver."""
        if self._queue.consumers.any_in_line and self._backlog.ready:
            self._queue.scheduler.soon(self)

    def run(self) -> None:
        if self._source.is_closed:
            return
        if self._limit.must_trim:
            self._limit.trim(CHORE_MESSAGES)
        consumers, backlog = self._queue.consumers, self._backlog
        while backlog.ready:
            consumer = consumers.take_turn()
            if consumer is None:
                return
            try:
                delivery = self.next_delivery()
            except Unreadable:
                self._queue.context.services.stalls.when_readable(backlog, self.offer)
                return
            if delivery is None:  # a long run of expired messages; their sweep offers again
                return
            delivery.consumer = consumer
            consumer.deliver(delivery)

    def next_delivery(self) -> Delivery | None:
        """Take the first ready message out. None can also mean that too many had expired before it.

        Raises `Unreadable` if it can't be read now.
        """
        backlog, scheduler = self._backlog, self._queue.scheduler
        for _ in range(CHORE_MESSAGES):
            if not backlog.ready:
                break
            seq = backlog.first()
            message = backlog.read(seq)
            if message is None:
                continue
            if message.due_ms < scheduler.now_ms and not self._dead_letters.keeps_expired:
                self._dead_letters.drop_ready(seq, "expired")
                if scheduler.has_moved_enough():
                    break
                continue
            redelivered = backlog.take(seq, len(message.body))
            if redelivered and self._queue.settings.counts_returns:
                message = _with_delivery_count(message, backlog.returns_of(seq))
            return Delivery(self._source, seq, message, redelivered)
        return None


def _with_delivery_count(message: Message, count: int) -> Message:
    header = with_header(message.header, b"x-delivery-count", encode_field(count))
    return Message(
        message.address, header, message.body, message.time_ms, message.notes, message.due_ms
    )
