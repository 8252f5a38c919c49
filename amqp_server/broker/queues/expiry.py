"""Expire a queue's messages when they are due, and the queue itself when it goes unused."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.scheduler import Timer

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue


class MessageExpiry:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.is_stalled = False  # what is due next can't be read now
        self.timer = Timer(queue.scheduler, self._on_timer)

    def watch(self) -> None:
        """Call this when a message with a due time has become ready."""
        self.timer.set_by(self._queue.backlog.due_ms)

    def sweep(self, budget: int) -> None:
        """Expire what is due, but stop at about `budget` messages."""
        queue = self._queue
        scheduler, now_ms = queue.scheduler, queue.scheduler.now_ms
        while queue.backlog.due_ms <= now_ms and budget > 0 and not scheduler.has_moved_enough():
            if self.is_stalled:
                return
            budget -= 1
            try:
                for seq in due_messages(queue.backlog, now_ms):
                    queue.drop(seq, "expired")
                    budget -= 1
            except Unreadable:
                self.is_stalled = True
                queue.when_readable(self._on_readable)

    def _on_readable(self) -> None:
        self.is_stalled = False
        self._on_timer()

    def _on_timer(self) -> None:
        queue = self._queue
        self.sweep(queue.scheduler.chore_budget())
        if not self.is_stalled:
            self.timer.set(max(queue.backlog.due_ms, queue.scheduler.next_chore_ms()))
        queue.consumers.offer()


class QueueExpiry:
    """A queue is in use while it has consumers, or a get waits, and at each declare and get."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.waiting_gets = 0
        self._renewed_ms = 0
        self.timer = Timer(queue.scheduler, self._on_timer)

    def renew(self) -> None:
        self._renewed_ms = self._queue.scheduler.now_ms
        if self._queue.settings.expires_ms != UNLIMITED:
            self.timer.set_by(self._renewed_ms + self._queue.settings.expires_ms)

    def _on_timer(self) -> None:
        queue = self._queue
        if queue.consumers.all or self.waiting_gets or queue.settings.expires_ms == UNLIMITED:
            return
        due_ms = self._renewed_ms + queue.settings.expires_ms
        if due_ms > queue.scheduler.now_ms:
            self.timer.set(due_ms)
        else:
            queue.retire()
