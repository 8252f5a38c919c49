"""Long work, done a little in each turn so that no client waits for it.

Whatever grows with a backlog, a fan-out or a topology is a *chore*. It goes on while `has_time`
says so, and otherwise stops where it is consistent. Most work is short, so it may begin at once,
inside whatever caused it, and call `start` only for what is left.

A chore that adds to the load of a disk which is behind waits for that disk, and holds up no other.

An *atomic* chore keeps the journal's batch open until it ends, so a crash keeps all of it or none.
Clients are served meanwhile, but their syncs wait, so the chore itself must wait for none. Atomic
chores run one after the other.
"""

# Compiled with mypyc.

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Final

from mypy_extensions import mypyc_attr

from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.errors import AmqpError

# It yields None where it may be interrupted, or a future to wait for, and returns its result.
Steps = Generator[Future | None, None, Any]

_AT_ONCE_S: Final = 0.001  # in one turn, for all the work that begins inside something else
_ORDINARY_US: Final = 1000  # so much counted work in a turn is never put off
_LEAST_SLICE_S: Final = 0.002
_LONGEST_SLICE_S: Final = 0.006


@mypyc_attr(allow_interpreted_subclasses=True)
class Chore:
    def __init__(self) -> None:
        self.is_lined_up = False
        self.waits_for_disk = True  # False for work that adds little, and that consumers need

    def step(self) -> bool:
        """Do a little, and more while there is time. Say whether to go on in a later turn."""
        raise NotImplementedError


class Chores:
    def __init__(self, store: Store, settle: Callable[[], None]) -> None:
        self.now_s: Callable[[], float] = time.perf_counter  # a simulation counts calls instead
        self.longest_slice_s = _LONGEST_SLICE_S
        self.ordinary_us = _ORDINARY_US
        self.work_us = 0  # all that has been counted; it only grows
        self._earlier_us = 0  # of that, before this turn
        self._store = store
        self._journal = store.journal
        self._settle = settle
        self._line: deque[Chore] = deque()
        self._held_back: list[Chore] = []  # until the disk has caught up
        self._atomic: deque[_Run] = deque()  # the first is under way
        self._is_in_atomic = False
        self._deadline_s = 0.0  # 0 until someone asks in this turn
        self._load = store.load()  # as it was when the work in hand began

    def start(self, chore: Chore) -> None:
        """Have it take a step soon. However often this is called, it is in line once."""
        if not chore.is_lined_up:
            chore.is_lined_up = True
            self._line.append(chore)

    def hold_back(self, chore: Chore) -> None:
        """`start` it once the disk has caught up."""
        if not chore.is_lined_up:
            chore.is_lined_up = True
            self._held_back.append(chore)

    def disk_caught_up(self) -> Future:
        run = _Run(self, _no_steps(), False)
        self.hold_back(run)
        return run.future

    def run(self, steps: Steps, is_atomic: bool = False, waits_for_disk: bool = True) -> Future:
        """The outcome of `steps`. They begin at once, so short ones have ended when this returns.

        An `AmqpError` ends them and becomes the future's. What they have done by then stands.
        """
        run = _Run(self, steps, is_atomic and not self._is_in_atomic)
        run.waits_for_disk = waits_for_disk and not run.is_atomic
        return self._begin(run)

    def run_between_atomic(self, steps: Steps) -> Future:
        """They take a turn among the atomic chores, so that no batch is held open meanwhile."""
        run = _Run(self, steps, True)
        run.waits_for_disk = run.holds_batch = False
        return self._begin(run)

    def _begin(self, run: _Run) -> Future:
        if run.is_atomic:
            self._atomic.append(run)
            if len(self._atomic) > 1:
                return run.future
        if run.step():
            self.start(run)
        return run.future

    def has_time(self) -> bool:
        """Whether long work may go on now. It takes about 50 ns."""
        now_s = self.now_s()
        if not self._deadline_s:
            self._open_slice(now_s + _AT_ONCE_S)
        return now_s < self._deadline_s and not self._has_overloaded_disk()

    def count(self, cost_us: int) -> None:
        """Note about how long a piece of work takes, for `may_go_on`."""
        self.work_us += cost_us

    def may_go_on(self) -> bool:
        """`has_time` for work that is counted. A little of it ends at once on any machine."""
        return self.work_us - self._earlier_us < self.ordinary_us or self.has_time()

    def reserve(self, duration_s: float) -> None:
        """Count time that the work in hand will take later in this turn, in a job."""
        self.has_time()
        self._deadline_s -= duration_s

    def _open_slice(self, deadline_s: float) -> None:
        self._deadline_s, self._load = deadline_s, self._store.load()

    def _has_overloaded_disk(self) -> bool:
        return self._store.has_overloaded(self._load) and not self._is_in_atomic

    def has_work(self) -> bool:
        return bool(self._line) or (bool(self._held_back) and not self._store.is_congested())

    def is_idle(self) -> bool:
        """Whether no chore is left, apart from those that wait for a future."""
        return not (self._line or self._held_back or self._atomic)

    def renew(self) -> None:
        """Another turn begins."""
        self._deadline_s, self._earlier_us = 0.0, self.work_us

    def take_turn(self, clients_s: float) -> None:
        """Chores get about as long as clients have had in this turn, so that they keep up."""
        if not self.has_work():
            return
        self._settle()  # so that no step finds a dead letter between its two queues
        if not self._store.is_congested():
            self._line.extend(self._held_back)
            self._held_back = []
        slice_s = min(max(clients_s, _LEAST_SLICE_S), self.longest_slice_s)
        self._deadline_s = self.now_s() + slice_s
        for _ in range(len(self._line)):
            self._step(self._line.popleft())
            if self.now_s() >= self._deadline_s:
                break
        self.renew()

    def _step(self, chore: Chore) -> None:
        self._open_slice(self._deadline_s)
        chore.is_lined_up = False
        was_held_open = self._journal.is_held_open
        has_more = chore.step()
        self._settle()
        if was_held_open and not self._journal.is_held_open:
            self._journal.cut()  # or the next atomic chore would make the same syncs wait again
        if has_more or chore.is_lined_up:
            if chore.waits_for_disk and self._has_overloaded_disk():
                if chore.is_lined_up and chore in self._line:
                    self._line.remove(chore)
                    chore.is_lined_up = False
                self.hold_back(chore)
            else:
                self.start(chore)

    def _enter_atomic(self) -> None:
        self._is_in_atomic = self._journal.is_held_open = True

    def _leave_atomic(self, has_ended: bool) -> None:
        self._is_in_atomic = False
        if has_ended:
            self._atomic.popleft()
            self._journal.is_held_open = False
            if self._atomic:
                self.start(self._atomic[0])


def _no_steps() -> Steps:
    yield None


class _Run(Chore):
    def __init__(self, chores: Chores, steps: Steps, is_atomic: bool) -> None:
        super().__init__()
        self.future = Future()
        self.is_atomic = self.holds_batch = is_atomic
        self._chores = chores
        self._steps = steps

    def step(self) -> bool:
        if self.holds_batch:
            self._chores._enter_atomic()
        outcome = Future()
        awaited = self._advance(outcome)
        if self.is_atomic:
            self._chores._leave_atomic(outcome.is_ready)
        if outcome.is_ready:
            self.future.follow(lambda: outcome)
        elif awaited.is_ready:
            return True
        else:
            awaited.when_ready(lambda: self._chores.start(self))
        return False

    def _advance(self, outcome: Future) -> Future:
        """Return what it waits for. If it ends, that is told to `outcome`."""
        try:
            while True:
                awaited = next(self._steps)
                if awaited is not None and not awaited.is_ready:
                    return awaited
                if not self._chores.has_time():
                    break
        except StopIteration as end:
            outcome.resolve(end.value)
        except AmqpError as error:
            outcome.fail(error.with_traceback(None))
        return resolved()
