"""Watchers that have a poller of their own, so that thousands of them keep no other one waiting.

The loop sees a lane as one descriptor. Its members are served in the order in which they became
ready: a few at once, and the rest as a chore.

When a crowd is waiting, three take turns: the member that has waited longest, so that none starves;
the newest, which is likely no part of the crowd; and one whose client has gone.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any, Final

from amqp_server.runtime.chores import Chore, Chores
from amqp_server.runtime.loop import Line, Loop, Watcher, has_gone
from amqp_server.runtime.poller import READ, make_poller

_CROWD: Final = 64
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
        for descriptor, member_events in self.members.poll(0.0):
            serving.add(watchers[descriptor], member_events)
        if serving.step():
            self.loop.scheduler.chores.start(serving)

    def close(self) -> None:
        self.watch(0)
        self.members.close()


class _Serving(Chore):
    def __init__(self, chores: Chores) -> None:
        super().__init__()
        self.waits_for_disk = False
        self._chores = chores
        self._line = Line()
        self._gone = Line()
        self._served = 0

    def add(self, watcher: Watcher, events: int) -> None:
        if watcher in self._line.waiting or watcher in self._gone.waiting:
            return
        is_crowded = len(self._line.waiting) > _CROWD or len(self._gone.waiting) > 0
        (self._gone if is_crowded and has_gone(events) else self._line).add(watcher, events)

    def step(self) -> bool:
        line, gone = self._line, self._gone
        while line.waiting or gone.waiting:
            self._chores.reserve(_SEND_S)
            self._served += 1
            if gone.waiting and (self._served % 3 == 0 or not line.waiting):
                gone.serve()
            else:
                line.serve(self._served % 3 == 1 and len(line.waiting) > _CROWD)
            if not self._chores.has_time():
                return True
        return False
