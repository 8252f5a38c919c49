"""Take a message that has expired, overflowed or been rejected out of its queue.

If the queue has a dead-letter exchange, the message goes there: in this turn, or by way of an
`Outbox` where it must be kept until it has arrived.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.queues.outbox import Outbox
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.deaths import record_death
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message

# No exchange has this name. The outbox readdresses the letter, or drops it, when it can tell.
_UNDECIDED: Final = "amq.undecided"
_DEATH_US: Final = 10  # to rewrite a message's header


class DeadLetters:
    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        self.outbox: Outbox | None = None
        self.keeps_expired = queue.definition.is_recovered()
        # While there is a pause, the expiry's timer and the length limit drop nothing.
        self.pauses = int(self.keeps_expired)
        self._queue = queue
        self._backlog = backlog

    def _exchange(self) -> str | None:
        """A node that is cut off may have missed a policy that gives the queue one."""
        exchange = self._queue.settings.dead_letter_exchange
        if exchange is None and not self._queue.context.services.catalog.is_current():
            return _UNDECIDED
        return exchange

    def has_exchange(self) -> bool:
        return self._exchange() is not None

    def drop_ready(self, seq: int, reason: str) -> None:
        """Raises `Unreadable`, and then the message stays ready."""
        message = self._backlog.read(seq)
        if message is not None:
            self._backlog.take(seq, len(message.body))
            self.drop_out(seq, len(message.body), reason)

    def drop_out(self, seq: int, body_bytes: int, reason: str) -> None:
        """The same for a message that is out."""
        backlog = self._backlog
        if self._exchange() is not None:
            message = backlog.read(seq)
            if message is None:
                backlog.set_aside(seq, body_bytes)
                return
            self.send(message, reason, backlog.may_repeat(seq))
        backlog.remove(seq, body_bytes, False)

    def refuse(self, message: Message) -> None:
        """A publish has found the queue full. Among such queues, one letter can become millions."""
        self.send(message, "maxlen", False, self._queue.scheduler.is_fanning_out)

    def send(self, message: Message, reason: str, may_repeat: bool, may_wait: bool = False) -> None:
        queue, chores = self._queue, self._queue.scheduler.chores
        exchange, key = self._exchange(), queue.settings.dead_letter_key
        if exchange is None:
            return
        chores.count(_DEATH_US)
        letter = record_death(message, queue.name, reason, exchange, key, queue.scheduler)
        router = queue.context.dead_letter_router
        is_kept = queue.settings.keeps_dead_letters or queue.context.services.catalog.is_shared
        if is_kept or self._has_letters_waiting() or (may_wait and not chores.may_go_on()):
            self._open_outbox().add(router.with_route_noted(queue.name, letter), may_repeat)
        else:
            router.send_soon(queue.name, letter, may_repeat)

    def _has_letters_waiting(self) -> bool:
        return self.outbox is not None and self.outbox.count() > 0

    def _open_outbox(self) -> Outbox:
        queue, outbox = self._queue, self.outbox
        if outbox is None:
            backlog = queue.context.services.store.open_backlog(queue.durable)
            outbox = self.outbox = Outbox(queue, backlog)
            queue.save()
        return outbox
