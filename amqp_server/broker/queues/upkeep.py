"""The chores that take messages out of a queue: expiry, the length limit, stalled settlements.

Most queues need none of them, so each is made when it is first used. Any may fall behind, and
whoever needs the queue as it should be by now waits for `caught_up`.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from amqp_server.broker.queues.dead_letters import DeadLetters
from amqp_server.broker.queues.expiry import MessageExpiry
from amqp_server.broker.queues.length_limit import LengthLimit
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.stalled_settlements import StalledSettlements
from amqp_server.broker.routing.backlog_chore import A_FEW_US, BacklogChore
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future


class Upkeep:
    def __init__(self, queue: Queue, backlog: Backlog, dead_letters: DeadLetters) -> None:
        self._services = queue.context.services
        self._settings = queue.settings
        self._backlog = backlog
        self._dead_letters = dead_letters
        self._is_stopped = False
        self._expiry: MessageExpiry | None = None
        self._limit: LengthLimit | None = None
        self._stalled: StalledSettlements | None = None

    def limit(self) -> LengthLimit:
        if self._limit is None:
            self._limit = LengthLimit(
                self._services, self._backlog, self._settings, self._dead_letters
            )
        return self._limit

    def expiry(self) -> MessageExpiry:
        if self._expiry is None:
            self._expiry = MessageExpiry(self._services, self._backlog, self._dead_letters)
        return self._expiry

    def must_trim(self) -> bool:
        """Whether the first ready message has yet to be dropped for the length limit."""
        limit = self._limit
        return limit is not None and limit.must_trim and limit.has_more()

    def watch_expiry(self) -> None:
        """Call this when a message with a due time has become ready."""
        if self._backlog.due_ms != NEVER and not self._is_stopped:
            self.expiry().watch()

    def watch_all(self) -> None:
        """It trims in a chore, because in an import a later policy may outrank this one."""
        self.watch_expiry()
        if self._settings.is_limited and not self._is_stopped and self.limit().is_exceeded(0, 0):
            self.limit().trim_later()

    def expire(self, sure_us: int) -> None:
        if self._backlog.due_ms <= self._services.scheduler.now_ms and not self._is_stopped:
            self.expiry().work(sure_us)

    def in_order(self, settlement: Callable[[], None], may_wait: bool) -> None:
        """Do what may have to read an out message: now, or else in order once that can be done.

        With `may_wait`, it also waits if the turn has no time left.
        """
        has_time = not may_wait or self._services.scheduler.chores.may_go_on()
        if has_time and not self.count_stalled():
            try:
                settlement()
                return
            except Unreadable:
                pass
        if self._stalled is None:
            self._stalled = StalledSettlements(self._services, self._backlog)
        self._stalled.add(settlement)

    def count_stalled(self) -> int:
        return 0 if self._stalled is None else len(self._stalled.settlements)

    def caught_up(self) -> Future | None:
        """Ready once all that should have left by now has, or can't be read. None if it has."""
        scheduler = self._services.scheduler
        self.expire(A_FEW_US)
        if self._first_behind(scheduler.now_ms) is None:
            return None
        return scheduler.chores.run(self._catch_up(scheduler.now_ms))

    def _catch_up(self, due_ms: int) -> Steps:
        while (part := self._first_behind(due_ms)) is not None:
            if not (yield from part.catch_up()):
                return

    def _first_behind(self, due_ms: int) -> BacklogChore | None:
        expiry = self._expiry if self._backlog.due_ms <= due_ms else None
        parts: list[BacklogChore | None] = [self._stalled, expiry, self._limit]
        for part in parts:
            if part is not None and part.is_behind():
                return part
        return None

    def stop(self) -> None:
        self._is_stopped = True
        parts: list[BacklogChore | None] = [self._stalled, self._expiry, self._limit]
        for part in parts:
            if part is not None:
                part.stop()
