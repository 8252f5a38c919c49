"""A connection's share of one turn, for work that the size of a read doesn't bound well.

A declare costs many times what a publish of its size does, and so does a publish to thousands
of queues, or one that makes messages die. Channels that pass the share wait for the next turn,
and the socket isn't read. Once the turn's time is up, the share is smaller.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.runtime.scheduler import Job, Scheduler, Timer

# Costs count puts of a message into one queue, which take about a microsecond.
METHOD_COST: Final = 100
SHARE: Final = 100 * METHOD_COST
_SURE_SHARE: Final = SHARE // 4


class TurnBudget:
    def __init__(self, scheduler: Scheduler) -> None:
        self.is_used_up = False
        self._scheduler = scheduler
        self._turn_ms = 0
        self._spent = 0
        self._waiting: list[Job] = []

    def spend(self, cost: int) -> bool:
        """Say whether that has used the share up. Then the caller should `wait`."""
        if self._turn_ms != self._scheduler.now_ms:
            self._turn_ms = self._scheduler.now_ms
            self._spent = 0
        self._spent += cost
        if self._spent <= _SURE_SHARE:
            return False
        return self._spent > SHARE or not self._scheduler.chores.has_time()

    def wait(self, job: Job) -> None:
        """One that has spent far more pauses, since what it has left behind is still to do."""
        if not self.is_used_up:
            self.is_used_up = True
            Timer(self._scheduler, self._renew).set_after(int(self._spent > 2 * SHARE))
        self._waiting.append(job)

    def _renew(self) -> None:
        self.is_used_up = False
        self._spent = 0
        waiting, self._waiting = self._waiting, []
        for job in waiting:
            self._scheduler.wake(job)
