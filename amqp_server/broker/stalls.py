"""Wake the work that waits for a read, and try again the reads that fail.

Work that meets `Unreadable` leaves its message where it is, asks to be called with
`when_readable`, and then simply tries again. Only that backlog waits.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.page_reads import Read
from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Callback, Scheduler, Timer

log: Final = limited_log(__name__)

PATIENCE_MS: Final = 10_000  # of a client that waits for an answer
_FIRST_PAUSE_MS: Final = 10
_LONGEST_PAUSE_MS: Final = 1000


class _Stall:
    def __init__(self, backlog: Backlog, timer: Timer) -> None:
        self.backlog = backlog
        self.reads: dict[Read, None] = {}
        self.waiters: dict[Callable[[], None], None] = {}
        self.pause_ms = _FIRST_PAUSE_MS
        self.timer = timer


class Stalls:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._reads = reads = store.pager.reads
        self._stalls: dict[int, _Stall] = {}  # by backlog id
        self._failing: dict[Backlog, None] = {}
        reads.on_wait, reads.on_arrival = self._on_wait, self._on_arrival

    def backlogs(self) -> list[Backlog]:
        """Those that wait for a read that keeps failing."""
        return [each for each in self._failing if each.read_error]

    def awaits_reads(self) -> bool:
        """Whether any work waits for a read that hasn't failed."""
        return any(each.waiters and not each.backlog.read_error for each in self._stalls.values())

    def when_readable(self, backlog: Backlog, callback: Callable[[], None]) -> None:
        """Call back once, when a read of this backlog is worth trying again."""
        stall = self._stalls.get(backlog.id)
        if stall is None:
            self._scheduler.soon(Callback(callback))
        else:
            stall.waiters[callback] = None

    def when_any_readable(
        self, backlogs: list[Backlog | None], callback: Callable[[], None]
    ) -> None:
        """The same for each of them that waits for a read now, so it may call back again."""
        for backlog in backlogs:
            if backlog is not None and backlog.id in self._stalls:
                self.when_readable(backlog, callback)

    def readable(self, backlog: Backlog) -> Future:
        """For a client: gives True once a read is worth trying again, or False after a timeout."""
        future = Future()
        wake = partial(future.resolve, True)
        self.when_readable(backlog, wake)
        timer = Timer(self._scheduler, partial(self._give_up, backlog, wake, future), True)
        timer.set_after(PATIENCE_MS)
        future.when_ready(timer.cancel)
        return future

    def _give_up(self, backlog: Backlog, wake: Callable[[], None], future: Future) -> None:
        if backlog.id in self._stalls:
            self._stalls[backlog.id].waiters.pop(wake, None)
        future.resolve(False)

    def _on_wait(self, read: Read) -> None:
        id = read.page.backlog_id
        stall = self._stalls.get(id)
        if stall is None:
            timer = Timer(self._scheduler, partial(self._look_again, id), real_time=True)
            stall = self._stalls[id] = _Stall(self._store.backlogs[id], timer)
            timer.set_after(_LONGEST_PAUSE_MS)
        if read not in stall.reads:
            stall.reads[read] = None
            if read.has_failed():
                self._note_failure(stall, read)

    def _on_arrival(self, read: Read) -> None:
        stall = self._stalls.get(read.page.backlog_id)
        if stall is None or read not in stall.reads:
            return
        if read.has_failed():
            is_first = stall.backlog.read_error is None
            self._note_failure(stall, read)
            if is_first:  # some wait for a slow read, but not for a failing one
                _wake(stall)
        else:
            stall.pause_ms = _FIRST_PAUSE_MS
            self._end_wait(stall, read)

    def _note_failure(self, stall: _Stall, read: Read) -> None:
        if not self._failing:
            log.error("%s; those messages wait, and the read is tried again", read.error)
        self._failing[stall.backlog] = None
        stall.backlog.read_error = str(read.error)
        stall.timer.set_by(self._scheduler.now_ms + stall.pause_ms)

    def _look_again(self, id: int) -> None:
        """A bad sector can take seconds to fail, so nothing else tries one again."""
        stall = self._stalls[id]
        stall.pause_ms = min(2 * stall.pause_ms, _LONGEST_PAUSE_MS)
        stall.timer.set_after(_LONGEST_PAUSE_MS)
        for read in list(stall.reads):
            if not read.page.needs(read.extent):
                self._end_wait(stall, read)
            elif read.has_failed() and not read.is_under_way:
                self._reads.retry(read)

    def _end_wait(self, stall: _Stall, read: Read) -> None:
        backlog = stall.backlog
        del stall.reads[read]
        read.is_awaited = False
        if backlog in self._failing and not any(each.has_failed() for each in stall.reads):
            backlog.read_error = None
            del self._failing[backlog]
            if not self._failing:
                log.warning("no messages wait for a failed read any more")
        if not stall.reads:
            stall.timer.stop()
            del self._stalls[backlog.id]
        _wake(stall)


def _wake(stall: _Stall) -> None:
    waiters, stall.waiters = stall.waiters, {}
    for callback in waiters:
        callback()
