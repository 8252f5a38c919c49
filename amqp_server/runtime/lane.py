"""Watchers that have a poller of their own, so that thousands of them keep no other one waiting.

The loop sees a lane as one descriptor. Its members are served in the order in which they became
ready: a few at once, and the rest as a chore.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any, Final

from amqp_server.runtime.chores import Chore, Chores
from amqp_server.runtime.loop import Line, Loop, Watcher
from amqp_server.runtime.poller import READ, make_poller

_SEND_S: Final = 0.00001  # for a member's answer, at the end of the turn


class Lane(Watcher):
    def __init__(self, loop: Loop) -> None:
        self.members: Any = make_poller()  # to join, `move_to` this
        super().__init__(loop, self.members.fileno())
        self._serving = _Serving(loop.scheduler.chores)
        self.watch(READ)

    def on_ready(self, events: int) -> None:
        """Polling only here means that each member's flush comes between two of its reads."""
        serving, watchers = self._serving, self.loop.watchers
        if not serving.line.waiting:
            for descriptor, member_events in self.members.poll(0.0):
                serving.line.add(watchers[descriptor], member_events)
        if serving.step():
            self.loop.scheduler.chores.start(serving)

    def close(self) -> None:
        self.watch(0)
        self.members.close()


class _Serving(Chore):
    def __init__(self, chores: Chores) -> None:
        super().__init__()
        self.waits_for_disk = False
        self.line = Line()
        self._chores = chores

    def step(self) -> bool:
        while self.line.waiting:
            self._chores.reserve(_SEND_S)
            self.line.serve_first()
            if not self._chores.has_time():
                break
        return len(self.line.waiting) > 0
