"""Hold a queue to its maximum length and size, which count ready messages only."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.scheduler import CHORE_MESSAGES, Timer

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue


class LengthLimit:
    """Consumers are served first: what they have room for never overflows."""

    def __init__(self, queue: Queue) -> None:
        self.must_trim = False  # before the next delivery, since messages have come back
        self._queue = queue
        self.timer = Timer(queue.scheduler, self._on_timer)

    def _is_over(self, more: int, more_bytes: int) -> bool:
        backlog, settings = self._queue.backlog, self._queue.settings
        return (
            backlog.ready + more > settings.max_length
            or backlog.ready_bytes + more_bytes > settings.max_bytes
        )

    def _stays_over(self, more: int, more_bytes: int) -> bool:
        if not self._is_over(more, more_bytes):
            return False
        self._queue.expiry.sweep(1)
        self._queue.consumers.run()
        return self._is_over(more, more_bytes)

    def has_room_for(self, message: Message) -> bool:
        return not self._stays_over(1, len(message.body))

    def is_full_for(self, message: Message) -> bool:
        return self._queue.settings.overflow != "drop-head" and not self.has_room_for(message)

    def make_room(self) -> None:
        """Call this after a publish."""
        if self._stays_over(0, 0):
            self.trim(CHORE_MESSAGES)

    def trim(self, budget: int) -> None:
        """Drop from the head: up to `budget` messages now, and the rest in later turns."""
        queue = self._queue
        self.must_trim = False
        if queue.settings.overflow != "drop-head":
            return
        while queue.backlog.ready and self._is_over(0, 0):
            if not budget or queue.scheduler.has_moved_enough():
                self.timer.set_by(queue.scheduler.next_chore_ms())
                return
            budget -= 1
            try:
                queue.drop(queue.backlog.first(), "maxlen")
            except Unreadable:
                queue.when_readable(self._on_timer)
                return

    def _on_timer(self) -> None:
        self.trim(self._queue.scheduler.chore_budget())
