"""Settle the deliveries that a channel rejects or gives back, a turn's share at a time.

One that goes back to its place costs little. One that dies, or waits for a retry, is read from disk
and stays in memory until the journal has it, so those count toward the turn's share. Until its turn
comes a delivery is still out, and a crash or a stop returns it to its queue.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from amqp_server.broker.queues.backend import Delivery
from amqp_server.runtime.future import Future
from amqp_server.runtime.scheduler import CHORE_MESSAGES, Scheduler, Timer


def settle_share(
    left: deque[Delivery], how: int, settle: Callable[[Delivery, int], None], scheduler: Scheduler
) -> bool:
    """Take from the front of `left`, and say whether that has used the turn's share up."""
    moved = 0
    while left:
        before_bytes = scheduler.chore_bytes
        settle(left.popleft(), how)
        if scheduler.chore_bytes != before_bytes:
            moved += 1
            if moved == CHORE_MESSAGES or scheduler.has_moved_enough():
                return True
    return False


class Refusals:
    """Those that didn't fit in their turn, in order."""

    def __init__(self, settle: Callable[[Delivery, int], None], scheduler: Scheduler) -> None:
        self.done = Future()
        self._settle = settle
        self._scheduler = scheduler
        self._groups: deque[tuple[deque[Delivery], int]] = deque()
        self._timer = Timer(scheduler, self._on_timer)
        self._timer.set(scheduler.next_chore_ms())

    def add(self, deliveries: deque[Delivery], how: int) -> None:
        self._groups.append((deliveries, how))

    def _on_timer(self) -> None:
        groups, scheduler = self._groups, self._scheduler
        while groups and scheduler.chore_budget():
            left, how = groups[0]
            if settle_share(left, how, self._settle, scheduler):
                break
            groups.popleft()
        if groups:
            self._timer.set(scheduler.next_chore_ms())
        else:
            self.done.resolve()
