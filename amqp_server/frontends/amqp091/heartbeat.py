"""Send heartbeats on a quiet connection, and end one whose client has fallen silent.

Silence is counted in ticks of half an interval, so a pause of the broker itself counts as one.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from amqp_server.runtime.scheduler import Timer
from amqp_server.wire.frames import HEARTBEAT

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.connection import Connection

_MAX_SILENT_TICKS: Final = 5


class Heartbeat:
    def __init__(self, connection: Connection) -> None:
        self.interval_s = 0
        self.heard = False
        self.spoke = False
        self.timer = Timer(connection.scheduler, self._tick, real_time=True)
        self.before_tick: Callable[[], None] | None = None
        self._connection = connection
        self._silent_ticks = 0

    def start(self, interval_s: int) -> None:
        self.interval_s = interval_s
        if interval_s:
            # Ticks fall on a grid, so that many idle connections share one waking of the broker.
            due_ms = self._connection.scheduler.now_ms + interval_s * 500
            self.timer.set(due_ms - due_ms % (interval_s * 25))

    def _tick(self) -> None:
        connection = self._connection
        self.start(self.interval_s)  # first, so that whatever ends the connection cancels it
        if self.before_tick is not None:
            self.before_tick()
        if not self.timer.ticket:
            return
        if self.heard or connection.flow.is_blocked or connection.flow.is_held_back():
            self._silent_ticks = 0
        else:
            self._silent_ticks += 1
        if self._silent_ticks >= _MAX_SILENT_TICKS:
            connection.abort(f"missed heartbeats from client, timeout: {self.interval_s} s")
            return
        if not self.spoke and not connection.output.size_bytes:
            connection.output.frame(HEARTBEAT, 0, b"")
            connection.touch()
        self.heard = self.spoke = False
