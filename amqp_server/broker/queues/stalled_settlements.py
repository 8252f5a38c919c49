"""Rejections and returns that wait, in order, because a message of theirs can't be read now.

Those from another node also wait here for a turn that has time for them. Their messages are
still out, so a stop, a crash or a change of leader makes them ready again.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog


class StalledSettlements(BacklogChore):
    def __init__(self, services: Services, backlog: Backlog) -> None:
        super().__init__(services, backlog)
        self.settlements: deque[Callable[[], None]] = deque()

    def add(self, settlement: Callable[[], None]) -> None:
        self.settlements.append(settlement)
        self.work()

    def has_more(self) -> bool:
        return len(self.settlements) > 0

    def do_next(self) -> None:
        self.settlements[0]()
        self.settlements.popleft()

    def stop(self) -> None:
        super().stop()
        self.settlements.clear()
