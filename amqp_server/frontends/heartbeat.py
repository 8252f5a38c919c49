"""Say when a connection needs a heartbeat, and when its client has been silent for too long.

Silence is counted in ticks of half an interval, so a pause of the broker itself counts as one.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from amqp_server.frontends.flow import Flow
from amqp_server.runtime.scheduler import Scheduler, Timer

_MAX_SILENT_TICKS: Final = 5


class Heartbeat:
    def __init__(
        self,
        scheduler: Scheduler,
        flow: Flow,
        on_quiet: Callable[[], None],
        on_silent: Callable[[str], None],
    ) -> None:
        self.interval_s = 0
        self.heard = False
        self.spoke = False
        self._timer = Timer(scheduler, self._tick, real_time=True)
        self.before_tick: Callable[[], None] | None = None
        self._scheduler = scheduler
        self._flow = flow
        self._on_quiet: Callable[[], None] | None = on_quiet
        self._on_silent: Callable[[str], None] | None = on_silent
        self._silent_ticks = 0

    def start(self, interval_s: int) -> None:
        self.interval_s = interval_s
        if interval_s:
            # Ticks fall on a grid, so that many idle connections share one waking of the broker.
            due_ms = self._scheduler.now_ms + interval_s * 500
            self._timer.set(due_ms - due_ms % (interval_s * 25))

    def stop(self) -> None:
        """For good. It lets go of its connection."""
        self._timer.stop()
        self.before_tick = self._on_quiet = self._on_silent = None

    def _tick(self) -> None:
        self.start(self.interval_s)  # first, so that whatever ends the connection cancels it
        if self.before_tick is not None:
            self.before_tick()
        if self._on_quiet is None or self._on_silent is None:
            return
        if self.heard or self._flow.is_blocked or self._flow.is_held_back():
            self._silent_ticks = 0
        else:
            self._silent_ticks += 1
        if self._silent_ticks >= _MAX_SILENT_TICKS:
            self._on_silent(f"missed heartbeats from client, timeout: {self.interval_s} s")
            return
        if not self.spoke:
            self._on_quiet()
        self.heard = self.spoke = False
