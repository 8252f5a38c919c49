"""Make a message that a consumer gave back wait before its next delivery.

It waits outside its queue's line, with its return count and its expiry in its notes. The time
is fixed when it starts to wait, so a change of policy strands nothing.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.broker.queues.consumers import Delivery
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.future import Future

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue


class Retries(WaitingRoom):
    def __init__(self, queue: Queue, backlog: Backlog) -> None:
        super().__init__(queue.scheduler, queue.vhost.broker.stalls, backlog)
        self.doubtful_until_ms = NEVER  # it may have died before it came here
        self._queue = queue

    def release(self, message: Message, may_repeat: bool) -> Future | None:
        notes = Notes.of(message)
        self._queue.put_back(message, notes.returns, notes.expires_ms, may_repeat)
        return None


def retry_later(queue: Queue, delivery: Delivery, returns: int, delay_ms: int) -> None:
    """One that expires meanwhile goes back just then, for its queue to dead-letter.

    Raises `Unreadable` before it has changed anything.
    """
    backlog = queue.backlog
    message = backlog.read(delivery.seq)
    if message is None:
        backlog.set_aside(delivery.seq, delivery.body_bytes)
        return
    if queue.waiting is None:
        queue.waiting = Retries(queue, queue.vhost.store.open_backlog(queue.durable))
        queue.save()
    notes = Notes.of(message)
    notes.returns, notes.expires_ms = returns, message.due_ms
    due_ms = min(queue.scheduler.now_ms + delay_ms, message.due_ms)
    message = Message(
        message.address, message.header, message.body, message.time_ms, notes.encode(), due_ms
    )
    queue.scheduler.chore_bytes += message.memory_bytes
    seq = queue.waiting.add(message, backlog.is_durable(delivery.seq), due_ms)
    if backlog.may_repeat(delivery.seq):
        queue.waiting.backlog.flag_redelivered(seq)
    backlog.remove(delivery.seq, delivery.body_bytes, False)
