"""The broker's one source of time."""

# Compiled with mypyc.

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.message import NEVER
from amqp_server.persistence.store import Store
from amqp_server.runtime.scheduler import Scheduler, Timer

# Unlike `time.monotonic`, these go on while the machine sleeps: on Linux, and on macOS.
_STEADY: Final[int] = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_STEADY_S: Final[Callable[[], float]] = partial(time.clock_gettime, _STEADY)
_LEAD_KEY: Final[list[object]] = ["clock"]
_MIN_STEP_MS: Final = 1000
_CHECK_MS: Final = 1000
_LONG_AGO_MS: Final = 24 * 3_600_000


def has_due_times(store: Store) -> bool:
    return any(backlog.due_ms != NEVER for backlog in store.backlogs.values())


class Clock:
    """Milliseconds since the epoch, read off the wall once and counted steadily from there.

    A step of the wall clock therefore moves no timer, while due times that were stored still
    mean the same after a restart.
    """

    def __init__(
        self, steady_s: Callable[[], float] = _STEADY_S, wall_s: Callable[[], float] = time.time
    ) -> None:
        self._steady_s = steady_s
        self._wall_s = wall_s
        self._offset_s = wall_s() - steady_s()
        self.held_ms = 0  # by how much it is held back

    def now_ms(self) -> int:
        return int((self._steady_s() + self._offset_s) * 1000)

    def lead_ms(self) -> int:
        """How far it is ahead of the wall clock."""
        return self.now_ms() + self.held_ms - int(self._wall_s() * 1000)

    def resume(self, store: Store) -> None:
        """Count on from the last run's clock, if stored messages are due by it."""
        lead_ms = store.definition(_LEAD_KEY)
        if lead_ms is not None and has_due_times(store):
            self._offset_s += lead_ms / 1000

    def hold_back(self) -> None:
        """Count from long ago, until the time is known. Call this before any timer is set.

        Nothing stored falls due meanwhile, and whatever the time turns out to be, the step to it
        is forward. All who read the clock can bear that, as they bear the machine's sleep.
        """
        self.held_ms = max(0, self.now_ms() - _LONG_AGO_MS)
        self._offset_s -= self.held_ms / 1000

    def release(self, error_ms: int) -> int:
        """It would have been ahead by `error_ms`. Returns the step that it makes."""
        step_ms, self.held_ms = max(0, self.held_ms - error_ms), 0
        self._offset_s += step_ms / 1000
        return step_ms


class StepWatch:
    """Store the clock's lead when the wall clock steps, or a restart would move all due times."""

    def __init__(self, clock: Clock, store: Store, scheduler: Scheduler) -> None:
        self._clock = clock
        self._store = store
        self._scheduler = scheduler
        self._timer = Timer(scheduler, self.check, real_time=True)
        scheduler.lead_ms = store.definition(_LEAD_KEY) or 0
        self.check()

    def check(self) -> None:
        lead_ms = self._clock.lead_ms()
        if abs(lead_ms - self._scheduler.lead_ms) >= _MIN_STEP_MS:
            self._scheduler.lead_ms = lead_ms
            self._store.define(_LEAD_KEY, lead_ms)
        self._timer.set_after(_CHECK_MS)
