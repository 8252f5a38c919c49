"""Collect reference cycles among recent objects only, so that no pause grows with what is alive.

Python's own schedule is off: each version has another, and all of them visit every object sooner or
later. A collection here visits what is not frozen. When many objects survive it, they are frozen,
and from then on only reference counting frees them.

So a cycle that is made and dropped soon, as by an exception, is collected. Whatever may live for
long, such as a connection or a queue, must break its cycles when it ends.
"""

import gc
import time
from itertools import repeat

import trio

_LOOK_S = 0.002
_MAX_NEW = 2000  # objects since the last collection
_MAX_AGE_S = 1.0  # of fewer, since a small cycle can hold a large body
_MAX_SURVIVORS = 5000
_MAX_PAUSE_S = 0.001  # a few survivors take that long if they are very long lists

# `gc.get_count` subtracts the old objects that die, so it stays low while clients come and go.
# No bytecode runs while these lists exist: another thread can't finish a tuple that one refers to.
_NEW_COUNTS = map(len, map(gc.get_objects, repeat(0)))
_UNFROZEN_COUNTS = map(len, map(gc.get_objects, repeat(None)))


class Collector(trio.abc.Instrument):
    """Give it to `trio.run`. It collects between the steps of tasks, so never within a turn."""

    def __init__(self) -> None:
        self._looked_s = self._collected_s = time.perf_counter()

    def before_run(self) -> None:
        gc.disable()
        gc.freeze()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        now_s = time.perf_counter()
        if now_s < self._looked_s + _LOOK_S:
            return
        self._looked_s = now_s
        if next(_NEW_COUNTS) > (_MAX_NEW if now_s < self._collected_s + _MAX_AGE_S else 0):
            self._collected_s = now_s
            _collect()


def _collect() -> None:
    started_s = time.thread_time()
    gc.collect()
    if time.thread_time() - started_s > _MAX_PAUSE_S or next(_UNFROZEN_COUNTS) > _MAX_SURVIVORS:
        gc.freeze()
