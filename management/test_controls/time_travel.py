"""Move a node's clock forward, stopping at each timer so that chains of them play out in order."""

import time
from itertools import takewhile

import trio

from amqp_server.runtime.clock import Clock
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.server.node import Node


class MovableTime:
    """The machine's time, plus what tests have skipped."""

    def __init__(self, skipped_ms: int) -> None:
        self.skipped_ms = skipped_ms
        self.clock = Clock(
            lambda: time.monotonic() + self.skipped_ms / 1000,
            lambda: time.time() + self.skipped_ms / 1000,
        )

    async def advance(self, node: Node, left_ms: int) -> None:
        scheduler = node.broker.scheduler
        seen_ticket = 0
        while left_ms or node.loop.has_work() or _is_busy(node):
            seen_ticket = _postpone_real_time(scheduler, seen_ticket, left_ms)
            step_ms = min(left_ms, max(scheduler.next_timer_ms() - self.clock.now_ms(), 0))
            if _is_busy(node):  # what fell due at this time isn't done yet
                step_ms = 0
            self.skipped_ms += step_ms
            left_ms -= step_ms
            node.loop.turn(0.0)
            if scheduler.journal.is_congested():  # or what waits for the disk would fall behind
                await node.change(lambda: None)
            elif node.broker.stalls.awaits_reads():
                await trio.lowlevel.checkpoint()


def _is_busy(node: Node) -> bool:
    return not node.broker.scheduler.chores.is_idle() or node.broker.stalls.awaits_reads()


def _postpone_real_time(scheduler: Scheduler, seen_ticket: int, by_ms: int) -> int:
    """Postpone the real-time timers set after `seen_ticket`. Returns the newest ticket."""
    timers = scheduler.timers()
    for ticket in list(takewhile(lambda ticket: ticket > seen_ticket, reversed(timers))):
        if timers[ticket].real_time:
            timers[ticket].set(timers[ticket].due_ms + by_ms)
    return next(reversed(timers), seen_ticket)
