"""The Trio task that runs the turns, and shares the thread with the other tasks."""

import time
from collections.abc import Callable

import trio

from amqp_server.runtime.loop import Loop

_LONG_SLICE_S = 0.015
_MAX_SLEEP_MS = 60_000


class _Others(trio.abc.Instrument):
    """Tells the loop when another task is ready, also if a turn has made it so."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._own = trio.lowlevel.current_task()

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        if task is not self._own:
            self._loop.make_way()


async def turn_until(loop: Loop, is_done: Callable[[], bool]) -> None:
    others = _Others(loop)
    trio.lowlevel.add_instrument(others)
    loop.make_way()
    try:
        while True:
            started_s = time.perf_counter()
            is_busy = loop.run_slice()
            if is_done():
                return
            if (took_s := time.perf_counter() - started_s) > _LONG_SLICE_S:
                await _let_other_tasks_run(took_s)
            elif is_busy:
                await trio.lowlevel.checkpoint()
            else:
                await _sleep(loop)
    finally:
        trio.lowlevel.remove_instrument(others)


async def _sleep(loop: Loop) -> None:
    scheduler = loop.scheduler
    sleep_ms = min(scheduler.next_timer_ms() - scheduler.now_ms, _MAX_SLEEP_MS)
    with trio.move_on_after(sleep_ms / 1000):
        await trio.lowlevel.wait_readable(loop.poller)


async def _let_other_tasks_run(most_s: float) -> None:
    """Until they all wait. An HTTP request takes dozens of passes, too many for one a long turn."""
    until_s, quiet_passes = time.perf_counter() + most_s, 0
    while quiet_passes < 3 and time.perf_counter() < until_s:  # a task can be in the same pass
        await trio.lowlevel.checkpoint()
        quiet_passes = 0 if trio.lowlevel.current_statistics().tasks_runnable else quiet_passes + 1
