"""Rejections and returns that wait, in order, because a message of theirs can't be read now.

Their messages are still out, so a stop, a crash or a change of leader makes them ready again.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.scheduler import Timer


class StalledSettlements:
    def __init__(self, services: Services, backlog: Backlog) -> None:
        self.settlements: deque[Callable[[], None]] = deque()
        self._scheduler = services.scheduler
        self._stalls = services.stalls
        self._backlog = backlog
        self._timer = Timer(services.scheduler, self._run)

    def add(self, settlement: Callable[[], None]) -> None:
        """The first must have just raised `Unreadable`."""
        if not self.settlements:
            self._stalls.when_readable(self._backlog, self._run)
        self.settlements.append(settlement)

    def _run(self) -> None:
        settlements, scheduler = self.settlements, self._scheduler
        for _ in range(min(len(settlements), scheduler.chore_budget())):
            try:
                settlements[0]()
            except Unreadable:
                self._stalls.when_readable(self._backlog, self._run)
                return
            settlements.popleft()
            if scheduler.has_moved_enough():
                break
        if settlements:
            self._timer.set(scheduler.next_chore_ms())

    def stop(self) -> None:
        self.settlements.clear()
        self._timer.cancel()
