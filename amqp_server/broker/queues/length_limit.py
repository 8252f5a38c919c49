"""Hold a queue to its maximum length and size, which count ready messages only."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.settings import QueueSettings
from amqp_server.broker.routing.forward_limits import RETRY_MS
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.scheduler import Timer


class LengthLimit:
    def __init__(
        self, services: Services, backlog: Backlog, settings: QueueSettings, dead: DeadLetters
    ) -> None:
        self.must_trim = False  # before the next delivery, since messages have come back
        self._services = services
        self._backlog = backlog
        self._settings = settings
        self._dead_letters = dead
        self._timer = Timer(services.scheduler, self._on_timer)

    def is_exceeded(self, more: int, more_bytes: int) -> bool:
        """Whether it would be, with that many more messages."""
        return (
            self._backlog.ready + more > self._settings.max_length
            or self._backlog.ready_bytes + more_bytes > self._settings.max_bytes
        )

    def trim_soon(self) -> None:
        self._timer.set_by(self._services.scheduler.next_chore_ms())

    def trim(self, budget: int) -> None:
        """Drop from the head: up to `budget` messages now, and the rest in later turns."""
        self.must_trim = False
        if (
            self._settings.overflow != "drop-head"
            or self._timer.is_stopped
            or self._dead_letters.pauses
        ):
            return
        while self._backlog.ready and self.is_exceeded(0, 0):
            if not self._services.catalog.is_current():  # the limit may have been lifted
                self._timer.set_by(self._services.scheduler.now_ms + RETRY_MS)
                return
            if not budget or self._services.scheduler.has_moved_enough():
                self.trim_soon()
                return
            budget -= 1
            try:
                self._dead_letters.drop_ready(self._backlog.first(), "maxlen")
            except Unreadable:
                self._services.stalls.when_readable(self._backlog, self._on_timer)
                return

    def _on_timer(self) -> None:
        self.trim(self._services.scheduler.chore_budget())

    def stop(self) -> None:
        self._timer.stop()
