"""The turn: read what the sockets have, do the work, hand over one batch, send once a socket.

One Trio task runs all turns. It has a poller of its own, because a task switch for each socket
would cost more than the messages do. While clients keep it busy it waits in that poller, and
lets Trio's other tasks run between slices of a few milliseconds.

A turn reads for a limited time. Sockets that don't fit wait in a line, in order. While that is
long, those that had little to say last time may pass it.
"""

# Compiled with mypyc.

from __future__ import annotations

import os
import select
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Final

from mypy_extensions import mypyc_attr

from amqp_server.runtime.clock import Clock
from amqp_server.runtime.pacing import PERIOD_S
from amqp_server.runtime.poller import HANG_UP, READ, WRITE, make_poller
from amqp_server.runtime.scheduler import Scheduler

_ROUNDS: Final = 4  # of delivering and sending, so that queues drain before more is read
_READING_S: Final = 0.003
_SHORT_LINE: Final = 2  # no one passes it
_POLL_S: Final = 0.00004
_SHORT_WAIT_S: Final = 0.00007  # which includes being woken
_SHORT_WAITS: Final = 8  # in a row, before polling is worth its processor time
_SLICE_S: Final = 0.005  # a wait that ends before the kernel's next tick costs a hardware timer
_SHORT_SLICE_S: Final = 0.001
_SHORT_SLICES_S: Final = 0.02  # after another task has run, since it may well want to again
_FD_SETSIZE: Final = 1024
_NOW_S: Final[Callable[[], float]] = time.perf_counter


@mypyc_attr(allow_interpreted_subclasses=True)
class Watcher:
    """Something with a file descriptor."""

    def __init__(self, loop: Loop, descriptor: int) -> None:
        self.loop = loop
        self._descriptor = descriptor
        self.events = 0
        self.is_heavy = False  # it had much to say last time, so it passes no line
        self._poller: Any = loop.poller

    def watch(self, events: int) -> None:
        """Be told of these events from now on. Watch none before closing the descriptor."""
        if events == self.events:
            return
        loop, polled = self.loop, events | (HANG_UP if events & READ else 0)
        if not events:
            self._poller.unregister(self._descriptor)
            del loop.watchers[self._descriptor]
        elif self.events:
            self._poller.modify(self._descriptor, polled)
        else:
            self._poller.register(self._descriptor, polled)
            loop.watchers[self._descriptor] = self
        self.events = events

    def move_to(self, poller: Any) -> None:
        """Be polled there from now on: by the loop, or in a `Lane`."""
        if poller is not self._poller:
            events = self.events
            self.watch(0)
            self._poller = poller
            self.watch(events)

    def on_ready(self, events: int) -> None:
        raise NotImplementedError

    def on_hang_up(self) -> None:
        """The other end has gone, and this must wait in a long line before it is served."""

    def flush(self) -> None:
        """Called at the end of the turn on those in the loop's `touched`."""


def has_gone(events: int) -> bool:
    return events & ~(READ | WRITE) != 0


def _to_try(watcher: Watcher, events: int) -> int:
    """An error or a hang-up shows in whatever it tries."""
    return watcher.events if has_gone(events) else events


class Line:
    """Watchers that are ready and have yet to be served, in order."""

    def __init__(self) -> None:
        self.waiting: OrderedDict[Watcher, int] = OrderedDict()

    def add(self, watcher: Watcher, events: int) -> None:
        if has_gone(events) and len(self.waiting) > _SHORT_LINE and watcher not in self.waiting:
            watcher.on_hang_up()
        self.waiting[watcher] = events

    def serve(self, newest: bool = False) -> None:
        watcher, events = self.waiting.popitem(newest)
        events = _to_try(watcher, events) & watcher.events
        if events:
            watcher.on_ready(events)


class Mailbox(Watcher):
    """How other threads and tasks get something done within a turn."""

    def __init__(self, loop: Loop) -> None:
        self._reader, self._writer = os.pipe()
        super().__init__(loop, self._reader)
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_rung = False
        self.watch(READ)

    def post(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        self.ring()

    def ring(self) -> None:
        """Make sure that a turn comes soon."""
        if not self._is_rung:
            self._is_rung = True
            os.write(self._writer, b"!")

    def on_ready(self, events: int) -> None:
        os.read(self._reader, 64)
        self._is_rung = False
        while self._callbacks:
            self._callbacks.popleft()()

    def close(self) -> None:
        self.watch(0)
        os.close(self._reader)
        os.close(self._writer)


class Loop:
    def __init__(self, scheduler: Scheduler, clock: Clock) -> None:
        self.scheduler = scheduler
        self.clock = clock
        self.poller = make_poller()
        self.watchers: dict[int, Watcher] = {}
        self.paced: list[Watcher] = []  # read in the next turn, which waits only `PERIOD_S`
        self.can_pace: bool = self.poller.fileno() < _FD_SETSIZE  # `select` must take it
        self.woken_s = 0.0  # real time, which a test's clock doesn't move
        self._poll: Callable[[float], list[tuple[int, int]]] = self.poller.poll
        self._served_s = self._slice_end_s = self._short_until_s = 0.0
        self._short_waits = 0
        self._line = Line()
        self.touched: list[Watcher] = []
        self.before_sending: Callable[[], None] = lambda: None
        self.mailbox = Mailbox(self)

    def has_work(self) -> bool:
        scheduler = self.scheduler
        if scheduler.has_jobs() or self.touched or scheduler.chores.has_work():
            return True
        return len(self._line.waiting) > 0 or scheduler.next_timer_ms() <= scheduler.now_ms

    def _wait(self, wait_s: float) -> list[tuple[int, int]]:
        """Being woken costs about as much as a quick client takes to answer, so poll for those."""
        if not wait_s:
            return self._poll(0.0)
        started_s = _NOW_S()
        ready: list[tuple[int, int]] = []
        journal = self.scheduler.journal
        is_syncing = journal.synced < journal.records.number - 1
        if self._short_waits >= _SHORT_WAITS and not is_syncing:
            while not ready and _NOW_S() - started_s < _POLL_S:
                ready = self._poll(0.0)
            if not ready:
                self._short_waits = 0
        ready = ready or self._sleep(wait_s)
        self._short_waits = self._short_waits + 1 if _NOW_S() - started_s < _SHORT_WAIT_S else 0
        return ready

    def _sleep(self, wait_s: float) -> list[tuple[int, int]]:
        if not self.paced:
            return self._poll(wait_s)
        is_ready = select.select([self.poller], [], [], PERIOD_S)[0]  # epoll counts milliseconds
        return self._poll(0.0) if is_ready else []

    def turn(self, wait_s: float) -> bool:
        """Say whether any descriptor was served."""
        try:
            return self._turn(wait_s)
        except Exception as error:
            self.scheduler.on_bug(error)
            raise

    def _turn(self, wait_s: float) -> bool:
        scheduler = self.scheduler
        ready = self._wait(wait_s)
        scheduler.now_ms = self.clock.now_ms()
        self.woken_s = _NOW_S()
        chores = scheduler.chores
        chores.renew()
        paced, self.paced = self.paced, []
        for each in paced:  # first, since what they have was sent first
            each.on_ready(READ)
        if len(ready) > 1 or self._line.waiting:
            self._serve_in_time(ready)
        elif ready:
            self._serve(ready[0][0], ready[0][1])
        scheduler.run_timers()
        if chores.has_work():
            self._send()  # answers don't wait for the chores
            chores.take_turn(_NOW_S() - self.woken_s)
        for _ in range(_ROUNDS):
            self._send()
            if not scheduler.has_jobs():
                break
        return len(ready) + len(paced) > 0

    def _serve(self, descriptor: int, events: int) -> None:
        watcher = self.watchers.get(descriptor)
        if watcher is not None:
            watcher.on_ready(_to_try(watcher, events))

    def _serve_in_time(self, ready: list[tuple[int, int]]) -> None:
        """A line moves on in each turn, however many pass it."""
        line, until_s = self._line, self.woken_s + _READING_S
        waiting, has_time = len(line.waiting), True
        for descriptor, events in ready:
            watcher = self.watchers.get(descriptor)
            if watcher is None:
                continue
            if has_time and (not waiting or (waiting > _SHORT_LINE and not watcher.is_heavy)):
                if waiting:
                    line.waiting.pop(watcher, None)
                watcher.on_ready(_to_try(watcher, events))
                has_time = _NOW_S() < until_s
            else:
                line.add(watcher, events)
        has_time = waiting > 0
        while has_time and line.waiting:
            line.serve()
            has_time = _NOW_S() < until_s

    def _send(self) -> None:
        self.scheduler.run_jobs()
        self.before_sending()
        touched, self.touched = self.touched, []
        for watcher in touched:
            watcher.flush()

    def make_way(self) -> None:
        """Another task is ready to run."""
        self._slice_end_s = 0.0
        self._short_until_s = _NOW_S() + _SHORT_SLICES_S

    def run_slice(self) -> bool:
        """Run turns for a moment, and say whether it is still busy."""
        scheduler, started_s = self.scheduler, _NOW_S()
        slice_s = _SHORT_SLICE_S if started_s < self._short_until_s else _SLICE_S
        self._slice_end_s = started_s + slice_s
        wait_s = 0.0
        while True:
            has_served, now_s = self.turn(wait_s), _NOW_S()
            if has_served:
                self._served_s = now_s
            if self.has_work():
                wait_s = 0.0
            elif now_s < self._served_s + slice_s:
                wait_s = min(slice_s, (scheduler.next_timer_ms() - scheduler.now_ms) / 1000)
            else:
                return False
            if now_s >= self._slice_end_s:
                return True

    def close(self) -> None:
        self.mailbox.close()
        self.poller.close()
