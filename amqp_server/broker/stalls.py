"""Read again what a backlog couldn't, and wake the work that waits for it.

Work that meets `Unreadable` leaves its message where it is, asks to be called with
`when_readable`, and then simply tries again. Only that backlog waits.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Scheduler, Timer

log: Final = limited_log(__name__)

PATIENCE_MS: Final = 10_000  # of a client that waits for an answer
_FIRST_PAUSE_MS: Final = 10
_LONGEST_PAUSE_MS: Final = 1000


class _Stall:
    def __init__(self, scheduler: Scheduler, backlog: Backlog, retry: Callable[[], None]) -> None:
        self.backlog = backlog
        self.waiters: dict[Callable[[], None], None] = {}
        self.pause_ms = _FIRST_PAUSE_MS
        self.timer = Timer(scheduler, retry, real_time=True)
        self.timer.set_after(self.pause_ms)


class Stalls:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._stalls: dict[int, _Stall] = {}  # by backlog id
        store.pager.on_stall = self._on_stall

    def backlogs(self) -> list[Backlog]:
        """Those that are stalled."""
        return [each.backlog for each in self._stalls.values() if each.backlog.read_error]

    def when_readable(self, backlog: Backlog, callback: Callable[[], None]) -> None:
        """Call back once, when a read of this stalled backlog is worth trying again."""
        self._stalls[backlog.id].waiters[callback] = None

    def readable(self, backlog: Backlog) -> Future:
        """For a client: gives True once a read is worth trying again, or False after a timeout."""
        future, waiters = Future(), self._stalls[backlog.id].waiters
        wake = partial(future.resolve, True)
        waiters[wake] = None
        timer = Timer(self._scheduler, partial(future.resolve, False), real_time=True)
        timer.set_after(PATIENCE_MS)
        future.when_ready(timer.cancel)
        future.when_ready(partial(_forget, waiters, wake))
        return future

    def _on_stall(self, id: int) -> None:
        if id in self._stalls:
            return
        backlog = self._store.backlogs[id]
        if not self._stalls:
            log.error("%s; those messages wait, and the read is tried again", backlog.read_error)
        backlog.unreadable_since_ms = self._scheduler.now_ms
        self._stalls[id] = _Stall(self._scheduler, backlog, partial(self._retry, id))

    def _retry(self, id: int) -> None:
        stall = self._stalls[id]
        backlog = stall.backlog
        if not backlog.retry_read():
            stall.pause_ms = min(2 * stall.pause_ms, _LONGEST_PAUSE_MS)
            stall.timer.set_after(stall.pause_ms)
            return
        for callback in list(stall.waiters):
            _forget(stall.waiters, callback)
            callback()
        if backlog.read_error is not None:
            stall.pause_ms = _FIRST_PAUSE_MS
            stall.timer.set_after(0)
            return
        backlog.unreadable_since_ms = NEVER
        del self._stalls[id]
        if not self._stalls:
            log.warning("no messages wait for a failed read any more")


def _forget(waiters: dict[Callable[[], None], None], callback: Callable[[], None]) -> None:
    waiters.pop(callback, None)
