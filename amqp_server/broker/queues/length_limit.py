"""Hold a queue to its maximum length and size, which count ready messages only."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.settings import QueueSettings
from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.routing.forward_limits import RETRY_MS
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog


class LengthLimit(BacklogChore):
    def __init__(
        self, services: Services, backlog: Backlog, settings: QueueSettings, dead: DeadLetters
    ) -> None:
        super().__init__(services, backlog)
        self.must_trim = False  # what is over the limit is as good as dropped, and for no consumer
        self._settings = settings
        self._dead_letters = dead

    def is_exceeded(self, more: int, more_bytes: int) -> bool:
        """Whether it would be, with that many more messages."""
        return (
            self.backlog.ready + more > self._settings.max_length
            or self.backlog.ready_bytes + more_bytes > self._settings.max_bytes
        )

    def trim(self, sure_us: int) -> None:
        """Drop from the head. See `work`."""
        self.must_trim = True
        self.work(sure_us)

    def trim_soon(self) -> None:
        """At the end of this turn."""
        self.must_trim = True
        self.work_soon()

    def trim_later(self) -> None:
        self.must_trim = True
        self.scheduler.chores.start(self)

    def _is_over(self) -> bool:
        is_dropping = self.must_trim and self._settings.overflow == "drop-head"
        return is_dropping and self.is_exceeded(0, 0) and self.backlog.ready > 0

    def has_more(self) -> bool:
        """A node that is cut off may have missed a policy that lifts the limit."""
        is_paused = self._dead_letters.pauses > 0
        return self._is_over() and not is_paused and self.services.catalog.is_current()

    def do_next(self) -> None:
        self._dead_letters.drop_ready(self.backlog.first(), "maxlen")

    def after_work(self) -> None:
        self.must_trim = self._is_over()
        if self.must_trim and not self.services.catalog.is_current():
            self.work_by(self.scheduler.now_ms + RETRY_MS)
