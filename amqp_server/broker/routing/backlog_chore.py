"""Work that goes through a backlog's messages one by one, for as long as there is time.

It begins inside whatever causes it, and goes on as a chore. It waits by itself for a message that
can't be read now, and for the time at which there is more to do.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.chores import Chore, Steps
from amqp_server.runtime.scheduler import Job, Timer

# How much work is *sure* to be done, also in a turn that has no time left.
ONE_US: Final = 1  # one message
A_FEW_US: Final = 32  # what one request of a client ordinarily causes
_HEAVY_US: Final = 256  # a message that costs more is large, or goes to many queues


class BacklogChore(Chore):
    def __init__(self, services: Services, backlog: Backlog) -> None:
        super().__init__()
        self.backlog = backlog
        self.services = services
        self.scheduler = services.scheduler
        self.is_stopped = False
        self.is_stalled = False  # its next message can't be read now
        self._timer: Timer | None = None
        self._is_asked_for = False  # at the end of this turn
        self._is_heavy = False  # its last message was

    def has_more(self) -> bool:
        """Whether there is something to do now."""
        raise NotImplementedError

    def do_next(self) -> None:
        """Raises `Unreadable`, and is then called again once that read is worth trying."""
        raise NotImplementedError

    def after_work(self) -> None:
        """It has come to a halt, for whatever reason."""

    def is_behind(self) -> bool:
        return not self.is_stopped and self.has_more()

    def work(self, sure_us: int = 0) -> None:
        """Do that much now, more while there is time, and the rest in later turns."""
        if self._is_heavy and self._is_disk_behind():
            self.scheduler.chores.hold_back(self)
        elif self._work(sure_us):
            self.scheduler.chores.start(self)

    def _is_disk_behind(self) -> bool:
        store = self.services.store
        return store.pager.is_congested or (self.backlog.durable and store.journal.is_congested())

    def step(self) -> bool:
        return self._work(ONE_US)

    def _work(self, sure_us: int) -> bool:
        """Say whether it has run out of time."""
        chores, is_interrupted = self.scheduler.chores, False
        sure_until_us = chores.work_us + sure_us
        while not self.is_stalled and self.is_behind():
            if chores.work_us >= sure_until_us and not chores.may_go_on():
                is_interrupted = True
                break
            chores.count(ONE_US)
            before_us = chores.work_us
            try:
                self.do_next()
                if chores.work_us > before_us:
                    self._is_heavy = chores.work_us > before_us + _HEAVY_US
            except Unreadable:
                self.is_stalled = True
                self.services.stalls.when_readable(self.backlog, self._on_readable)
        if not self.is_stopped:
            self.after_work()
        return is_interrupted

    def _on_readable(self) -> None:
        self.is_stalled = False
        self.work(ONE_US)

    def catch_up(self) -> Steps:
        """Help it on a little, for a client that waits. Gives False if its reads are failing."""
        if not self.is_stalled:
            if self.step():
                self.scheduler.chores.start(self)
            yield None
            return True
        if self.backlog.read_error is not None:
            return False
        readable = self.services.stalls.readable(self.backlog)
        yield readable
        return readable.value

    def work_soon(self) -> None:
        """At the end of this turn."""
        if not self._is_asked_for:
            self._is_asked_for = True
            self.scheduler.soon(_Soon(self))

    def work_by(self, due_ms: int) -> None:
        if self._timer is None:
            if due_ms == NEVER or self.is_stopped:
                return
            self._timer = Timer(self.scheduler, self.on_timer)
        self._timer.set_by(due_ms)

    def on_timer(self) -> None:
        if not self.is_lined_up:
            self.work()

    def stop(self) -> None:
        """Leave the backlog alone from now on."""
        self.is_stopped = True
        if self._timer is not None:
            self._timer.stop()


class _Soon(Job):
    def __init__(self, chore: BacklogChore) -> None:
        super().__init__()
        self._chore = chore

    def run(self) -> None:
        self._chore._is_asked_for = False
        self._chore.work()
