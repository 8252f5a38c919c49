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
            self._queue.scheduler.chore_bytes += message.memory_bytes
            self.send(message, reason, backlog.may_repeat(seq))
        backlog.remove(seq, body_bytes, False)

    def send(self, message: Message, reason: str, may_repeat: bool) -> None:
        queue, services = self._queue, self._queue.context.services
        exchange, key = self._exchange(), queue.settings.dead_letter_key
        if exchange is None:
            return
        letter = record_death(message, queue.name, reason, exchange, key, queue.scheduler)
        if queue.settings.keeps_dead_letters or services.catalog.is_shared:
            if self.outbox is None:
                self.outbox = Outbox(queue, services.store.open_backlog(queue.durable))
                queue.save()
            self.outbox.add(letter, may_repeat)
        else:
            queue.context.dead_letter_router.send_soon(queue.name, letter, may_repeat)
