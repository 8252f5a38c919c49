"""Hand a queue's ready messages to its consumers, at the end of the turn.

Most of what a delivery costs comes later, when its socket is written, so the turn's deliveries are
bounded by an estimate and not by the clock. A queue that has more goes on as a chore.

A message that has expired or is over the length limit may still be waiting to be dropped. It is
dropped here before anything behind it is delivered.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.queues.backend import Backend, Delivery
from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.upkeep import Upkeep
from amqp_server.broker.routing.backlog_chore import ONE_US
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.chores import Chore
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.properties import with_header
from amqp_server.wire.tables import encode_field

NO_SEQ: Final = -1
_TURN_US: Final = 4096  # for all queues together
_LITTLE_US: Final = 16  # for each queue that comes after that, so that a quiet one needn't wait
_LONGEST_TURN_US: Final = _TURN_US + 64 * _LITTLE_US
_STEP_US: Final = 64


class Dispatcher(Job):
    def __init__(
        self, source: Backend, backlog: Backlog, dead_letters: DeadLetters, upkeep: Upkeep
    ) -> None:
        super().__init__()
        self._source = source  # each delivery names it, for its settlement
        self._queue = source.queue
        self._scheduler = source.queue.scheduler
        self._backlog = backlog
        self._dead_letters = dead_letters
        self._upkeep = upkeep
        self._is_behind = False  # so a chore of its is in line

    def offer(self) -> None:
        """Run at the end of the turn, if there may be something to deliver."""
        if self._queue.consumers.any_in_line and self._backlog.ready:
            self._scheduler.soon(self)

    def run(self) -> None:
        until_us = max(_TURN_US, self._scheduler.output_us + _LITTLE_US)
        if self._serve(min(until_us, _LONGEST_TURN_US), 0, NO_SEQ):
            self._go_on_later()

    def serve_now(self, sure_us: int, new_seq: int) -> None:
        """A message is dropped unless consumers take some now. `new_seq` has not yet expired."""
        if self._serve(max(_TURN_US, self._scheduler.output_us + _LITTLE_US), sure_us, new_seq):
            self._go_on_later()

    def _go_on_later(self) -> None:
        if not self._is_behind:
            self._is_behind = True
            self._scheduler.chores.start(_Behind(self))

    def _serve(self, until_us: int, sure_us: int, new_seq: int) -> bool:
        """Say whether it has run out of time."""
        consumers, backlog, scheduler = self._queue.consumers, self._backlog, self._scheduler
        if self._source.is_closed or self._queue.requeued is not None:
            return False
        while backlog.ready:
            if scheduler.output_us >= until_us:
                return consumers.any_in_line
            consumer = consumers.take_turn()
            if consumer is None:
                break
            try:
                delivery = self.next_delivery(sure_us, new_seq)
            except Unreadable:
                self._queue.context.services.stalls.when_readable(backlog, self.offer)
                break
            if delivery is None:
                return backlog.ready > 0
            scheduler.output_us += 1 + (delivery.body_bytes >> 10)
            delivery.consumer = consumer
            consumer.deliver(delivery)
        return False

    def next_delivery(self, sure_us: int, new_seq: int) -> Delivery | None:
        """Take the first ready message out. None and `Unreadable` are as for `clear_head`."""
        backlog = self._backlog
        seq = backlog.first()
        message = backlog.read(seq)
        if message is None or message.due_ms <= self._scheduler.now_ms or self._upkeep.must_trim():
            message = self.clear_head(sure_us, new_seq)
            if message is None:
                return None
            seq = backlog.first()
        redelivered = backlog.take(seq, len(message.body))
        if redelivered and self._queue.settings.counts_returns:
            message = _with_delivery_count(message, backlog.returns_of(seq))
        return Delivery(self._source, seq, message, redelivered)

    def clear_head(self, sure_us: int, new_seq: int) -> Message | None:
        """Drop the first ready messages until one may be delivered, and return that.

        None means that none is left, or that the time is up. Raises `Unreadable`.
        """
        backlog, chores = self._backlog, self._scheduler.chores
        sure_until_us = chores.work_us + sure_us
        while backlog.ready:
            seq = backlog.first()
            message, is_over_limit = backlog.read(seq), self._upkeep.must_trim()
            if message is not None and not is_over_limit:
                is_due = message.due_ms <= self._scheduler.now_ms and seq != new_seq
                if not is_due or self._dead_letters.keeps_expired:
                    return message
            if chores.work_us >= sure_until_us and not chores.may_go_on():
                break
            chores.count(ONE_US)
            if message is not None:
                self._dead_letters.drop_ready(seq, "maxlen" if is_over_limit else "expired")
        return None

    def stop(self, closed: Backend) -> None:
        """Let go of its queue's backend, for one that doesn't lead back here."""
        self._source = closed


class _Behind(Chore):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def step(self) -> bool:
        dispatcher = self._dispatcher
        scheduler = dispatcher._scheduler
        chores, output_us = scheduler.chores, scheduler.output_us
        work_us = chores.work_us
        while True:
            scheduler.output_us = 0
            is_behind = dispatcher._serve(_STEP_US, ONE_US, NO_SEQ)
            chores.reserve(scheduler.output_us / 2e6)  # sending is about half of it
            if not (is_behind and chores.has_time()):
                break
        scheduler.output_us = output_us  # chores have time of their own
        self.waits_for_disk = chores.work_us != work_us  # it has dropped messages
        dispatcher._is_behind = is_behind
        return is_behind


def _with_delivery_count(message: Message, count: int) -> Message:
    header = with_header(message.header, b"x-delivery-count", encode_field(count))
    return Message(
        message.address, header, message.body, message.time_ms, message.notes, message.due_ms
    )
