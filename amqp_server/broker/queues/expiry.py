"""Expire a queue's messages when they are due, and the queue itself when it goes unused."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.routing.due_chore import DueChore
from amqp_server.broker.routing.forward_limits import RETRY_MS
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.runtime.scheduler import Timer


class MessageExpiry(DueChore):
    def __init__(self, services: Services, backlog: Backlog, dead_letters: DeadLetters) -> None:
        super().__init__(services, backlog)
        self._dead_letters = dead_letters

    def has_more(self) -> bool:
        return super().has_more() and not self._dead_letters.pauses

    def on_due(self, seq: int) -> None:
        self._dead_letters.drop_ready(seq, "expired")


class QueueExpiry:
    """A queue is in use while it has consumers, or a client waits, and at each declare and get."""

    def __init__(self, queue: Queue, on_expired: Callable[[], None]) -> None:
        self.waiting_clients = 0
        self.is_deserted = False  # it is an auto-delete queue, and has lost its last consumer
        self._queue = queue
        self._on_expired: Callable[[], None] | None = on_expired  # None once it is stopped
        self._renewed_ms = 0
        self._timer: Timer | None = None

    def renew(self) -> None:
        self._renewed_ms = self._queue.scheduler.now_ms
        if self._queue.settings.expires_ms != UNLIMITED:
            self._look_by(self._due_ms())

    def end_wait(self) -> None:
        self.waiting_clients -= 1
        self.renew()

    def look_again_later(self) -> None:
        """It is unused, but couldn't be deleted yet."""
        self._look_by(self._queue.scheduler.now_ms + RETRY_MS)

    def _look_by(self, due_ms: int) -> None:
        if self._timer is None:
            if self._on_expired is None:
                return
            self._timer = Timer(self._queue.scheduler, self._on_timer)
        self._timer.set_by(due_ms)

    def _due_ms(self) -> int:
        return self._renewed_ms + self._queue.settings.expires_ms

    def is_over(self) -> bool:
        """Whether the queue should be deleted now."""
        if self._queue.consumers.all:
            return False
        is_due = not self.waiting_clients and self._due_ms() <= self._queue.scheduler.now_ms
        return self.is_deserted or is_due

    def _on_timer(self) -> None:
        if self.is_over() and self._on_expired is not None:
            self._on_expired()
        elif self._queue.scheduler.now_ms < self._due_ms() < UNLIMITED:
            self._look_by(self._due_ms())

    def stop(self) -> None:
        self._on_expired = None
        if self._timer is not None:
            self._timer.stop()
