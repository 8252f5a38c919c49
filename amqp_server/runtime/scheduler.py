"""Everything in the broker that happens later: this turn, at a time, after a sync, as a chore.

Whoever drives the turn sets `now_ms` and calls the `run_` methods. No other clock is read.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable
from typing import Final

from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.chores import Chore, Chores

_SURE_TIMERS: Final = 64  # fire in each turn, also if it has no time left
_SURE_WAKINGS: Final = 2
_SEND_S: Final = 0.00001  # for the answer to a client that is woken, at the end of the turn


class Job:
    """Work for the end of the turn. However often it is asked for, it runs once."""

    def __init__(self, handles_input: bool = False) -> None:
        self.is_scheduled = False
        self.handles_input = handles_input  # so it must not run in the midst of other input

    def run(self) -> None:
        raise NotImplementedError

    def on_sync_overdue(self) -> None:
        """It waits in `after_sync`, and the disk hangs. It still runs if that ends."""


def _raise(error: Exception) -> None:
    raise error


def _do_nothing() -> None:
    pass


class Callback(Job):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__(True)
        self._callback = callback

    def run(self) -> None:
        self._callback()


class Timer:
    """With `real_time` it times the network or the machine, so a test's clock jump leaves it be."""

    def __init__(
        self, scheduler: Scheduler, callback: Callable[[], None], real_time: bool = False
    ) -> None:
        self.real_time = real_time
        self.due_ms = NEVER
        self.ticket = 0  # names its entry in the heap; 0 while it has none
        self.callback = callback
        self.is_stopped = False
        self._scheduler = scheduler

    def set(self, due_ms: int) -> None:
        self.cancel()
        if due_ms != NEVER and not self.is_stopped:
            self.due_ms = due_ms
            self.ticket = self._scheduler.add_timer(self)

    def set_after(self, delay_ms: int) -> None:
        self.set(self._scheduler.now_ms + delay_ms)

    def set_by(self, due_ms: int) -> None:
        """Fire then, unless it is already set to fire sooner."""
        if due_ms < self.due_ms:
            self.set(due_ms)

    def cancel(self) -> None:
        if self.ticket:
            self._scheduler.remove_timer(self.ticket)
        self.due_ms = NEVER
        self.ticket = 0

    def stop(self) -> None:
        """Cancel it for good: setting it again does nothing. It lets go of its callback's owner."""
        self.is_stopped = True
        self.callback = _do_nothing
        self.cancel()


class Scheduler:
    def __init__(self, store: Store, now_ms: int) -> None:
        self.now_ms = now_ms
        self.output_us = 0  # about how long this turn's deliveries take to make and to send
        self.is_fanning_out = False  # so the queue in hand is one of many, and may put off its work
        self.lead_ms = 0  # over the wall clock, once that has been stepped
        self.journal = journal = store.journal
        self.chores = Chores(store, self.settle)
        self.on_bug: Callable[[Exception], None] = _raise  # a server ends its process instead
        self._jobs: list[Job] = []
        self._input_jobs: list[Job] = []
        self._wakings = _Wakings(self)
        self._timers: dict[int, Timer] = {}
        self._heap: list[tuple[int, int]] = []  # (due_ms, ticket), also of cancelled timers
        self._next_ms = NEVER
        self._tickets = 0
        self._has_late_timers = False
        self._after_sync: dict[int, list[Job]] = {}
        self._synced = journal.synced
        self._pager = store.pager
        self._after_relief: list[Job] = []

    def soon(self, job: Job) -> None:
        if not job.is_scheduled:
            job.is_scheduled = True
            (self._input_jobs if job.handles_input else self._jobs).append(job)

    def wake(self, job: Job) -> None:
        """`soon` for a client that has waited. If many are woken at once, some run later."""
        if not job.is_scheduled:
            job.is_scheduled = True
            self._wakings.add(job)

    def has_jobs(self) -> bool:
        return len(self._jobs) + len(self._input_jobs) > 0

    def settle(self) -> None:
        """Finish what the input so far has set off: deliveries, dead letters, confirms."""
        while self._jobs:
            jobs, self._jobs = self._jobs, []
            self._run(jobs)

    def run_jobs(self) -> None:
        self.settle()
        while self._input_jobs:
            jobs, self._input_jobs = self._input_jobs, []
            self._run(jobs)
            self.settle()

    def _run(self, jobs: list[Job]) -> None:
        """A job's error, of whatever kind, must not pass for one of the caller's own."""
        try:
            for job in jobs:
                job.is_scheduled = False
                job.run()
        except Exception as error:
            self.on_bug(error)

    def after_sync(self, position: int, job: Job) -> None:
        """Schedule `job` once the journal is safe up to `position`."""
        if position <= self.journal.synced:
            self.soon(job)
        else:
            self.journal.hurry(position)
            self._after_sync.setdefault(position, []).append(job)

    def note_overdue_syncs(self) -> None:
        for job in dict.fromkeys([job for jobs in self._after_sync.values() for job in jobs]):
            job.on_sync_overdue()

    def note_syncs(self) -> None:
        while self._synced < self.journal.synced:
            self._synced += 1
            for job in self._after_sync.pop(self._synced, []):
                self.soon(job)

    def after_relief(self, job: Job) -> None:
        """Schedule `job` once paging out is no longer behind."""
        self._after_relief.append(job)

    def note_relief(self) -> None:
        while self._after_relief and not self._pager.is_congested:
            self.soon(self._after_relief.pop())

    def add_timer(self, timer: Timer) -> int:
        self._tickets += 1
        self._timers[self._tickets] = timer
        heapq.heappush(self._heap, (timer.due_ms, self._tickets))
        self._next_ms = min(self._next_ms, timer.due_ms)
        return self._tickets

    def remove_timer(self, ticket: int) -> None:
        del self._timers[ticket]
        if len(self._heap) > 2 * len(self._timers) + 64:
            self._heap = [entry for entry in self._heap if entry[1] in self._timers]
            heapq.heapify(self._heap)

    def timers(self) -> dict[int, Timer]:
        """Those that are set, by rising ticket."""
        return self._timers

    def next_timer_ms(self) -> int:
        """No timer is due sooner."""
        return self._next_ms

    def run_timers(self) -> None:
        """Fire what is due. If that takes long, the rest is a chore."""
        self.output_us = 0
        if self._next_ms <= self.now_ms and self._fire_timers():
            self.chores.start(_LateTimers(self))

    def _fire_timers(self) -> bool:
        """Say whether to go on as a chore. One set again for now waits for the next call."""
        last_ticket, fired = self._tickets, 0
        newer: list[tuple[int, int]] = []
        while self._heap and self._heap[0][0] <= self.now_ms:
            if fired >= _SURE_TIMERS and not self.chores.has_time():
                break
            fired += 1
            entry = heapq.heappop(self._heap)
            timer = self._timers.get(entry[1])
            if entry[1] > last_ticket:
                newer.append(entry)
            elif timer is not None:
                timer.cancel()
                timer.callback()
        is_late = len(self._heap) > 0 and self._heap[0][0] <= self.now_ms
        for entry in newer:
            heapq.heappush(self._heap, entry)
        self._next_ms = self._heap[0][0] if self._heap else NEVER
        return is_late and not self._has_late_timers


class _Wakings(Chore):
    """Those that don't fit in their turn are *late*. Clients woken afterwards may pass them."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.waits_for_disk = False
        self._scheduler = scheduler
        self._job = Callback(self._run_new)
        self._new: deque[Job] = deque()
        self._late: deque[Job] = deque()
        self._is_stepping = False

    def add(self, job: Job) -> None:
        if self._is_stepping:
            self._late.append(job)
        else:
            self._new.append(job)
            self._scheduler.soon(self._job)

    def _run_new(self) -> None:
        jobs, self._new = self._new, deque()
        self._run(jobs, _SURE_WAKINGS)
        if jobs:
            self._late.extend(jobs)
            self._scheduler.chores.start(self)

    def step(self) -> bool:
        self._is_stepping = True
        self._run(self._late, 1)
        self._is_stepping = False
        return len(self._late) > 0

    def _run(self, jobs: deque[Job], sure: int) -> None:
        chores = self._scheduler.chores
        while jobs:
            if sure > 0:
                sure -= 1
            elif chores.has_time():
                chores.reserve(_SEND_S)
            else:
                return
            job = jobs.popleft()
            job.is_scheduled = False
            job.run()


class _LateTimers(Chore):
    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self.waits_for_disk = False
        self._scheduler = scheduler
        scheduler._has_late_timers = True

    def step(self) -> bool:
        self._scheduler._fire_timers()
        self._scheduler._has_late_timers = False
        return False
