"""Expire a queue's messages when they are due, and the queue itself when it goes unused."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.dispatcher import Dispatcher
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.routing.forward_limits import RETRY_MS
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.scheduler import Timer


class MessageExpiry:
    def __init__(
        self, services: Services, backlog: Backlog, dead: DeadLetters, dispatcher: Dispatcher
    ) -> None:
        self._services = services
        self._backlog = backlog
        self._dead_letters = dead
        self._dispatcher = dispatcher
        self._is_stalled = False  # what is due next can't be read now
        self._timer = Timer(services.scheduler, self._on_timer)

    def watch(self) -> None:
        """Call this when a message with a due time has become ready."""
        self._timer.set_by(self._backlog.due_ms)

    def sweep(self, budget: int) -> None:
        """Expire what is due, but stop at about `budget` messages."""
        backlog, scheduler = self._backlog, self._services.scheduler
        while backlog.due_ms <= scheduler.now_ms and budget > 0:
            if self._is_stalled or self._dead_letters.pauses or scheduler.has_moved_enough():
                return
            budget -= 1
            try:
                for seq in due_messages(backlog, scheduler.now_ms):
                    self._dead_letters.drop_ready(seq, "expired")
                    budget -= 1
            except Unreadable:
                self._is_stalled = True
                self._services.stalls.when_readable(backlog, self._on_readable)

    def _on_readable(self) -> None:
        if not self._timer.is_stopped:
            self._is_stalled = False
            self._on_timer()

    def _on_timer(self) -> None:
        scheduler = self._services.scheduler
        self.sweep(scheduler.chore_budget())
        if not (self._is_stalled or self._dead_letters.pauses):
            self._timer.set(max(self._backlog.due_ms, scheduler.next_chore_ms()))
        self._dispatcher.offer()

    def stop(self) -> None:
        self._timer.stop()


class QueueExpiry:
    """A queue is in use while it has consumers, or a get waits, and at each declare and get."""

    def __init__(self, queue: Queue, on_expired: Callable[[], None]) -> None:
        self.waiting_gets = 0
        self.is_deserted = False  # it is an auto-delete queue, and has lost its last consumer
        self._queue = queue
        self._on_expired = on_expired
        self._renewed_ms = 0
        self._timer = Timer(queue.scheduler, self._on_timer)

    def renew(self) -> None:
        self._renewed_ms = self._queue.scheduler.now_ms
        if self._queue.settings.expires_ms != UNLIMITED:
            self._timer.set_by(self._renewed_ms + self._queue.settings.expires_ms)

    def look_again_later(self) -> None:
        """It is unused, but couldn't be deleted yet."""
        self._timer.set_by(self._queue.scheduler.now_ms + RETRY_MS)

    def _due_ms(self) -> int:
        return self._renewed_ms + self._queue.settings.expires_ms

    def is_over(self) -> bool:
        """Whether the queue should be deleted now."""
        if self._queue.consumers.all:
            return False
        is_due = not self.waiting_gets and self._due_ms() <= self._queue.scheduler.now_ms
        return self.is_deserted or is_due

    def _on_timer(self) -> None:
        if self.is_over():
            self._on_expired()
        elif self._queue.scheduler.now_ms < self._due_ms() < UNLIMITED:
            self._timer.set(self._due_ms())

    def stop(self) -> None:
        self._timer.stop()
