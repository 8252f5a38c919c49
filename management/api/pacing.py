"""Let the broker run during the API's long work, which is done on the same thread."""

import heapq
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import trio

Thing = TypeVar("Thing")

_SLICE_S = 0.001
_SORTED_AT_ONCE = 1000


class _Pacer:
    """All tasks share one, so that a series of short loops pauses as one long loop does."""

    def __init__(self) -> None:
        self._pause_at_s = 0.0

    def is_due(self) -> bool:
        return time.perf_counter() > self._pause_at_s

    async def pause(self) -> None:
        await trio.lowlevel.checkpoint()
        self._pause_at_s = time.perf_counter() + _SLICE_S


pacer = _Pacer()


async def for_each(things: Iterable[Thing], work: Callable[[Thing], object]) -> None:
    """The broker runs meanwhile, so pass a copy of any collection that it may change."""
    for thing in things:
        work(thing)
        if pacer.is_due():
            await pacer.pause()


async def those(things: Iterable[Thing], is_wanted: Callable[[Thing], object]) -> list[Thing]:
    wanted: list[Thing] = []
    await for_each(things, lambda thing: wanted.append(thing) if is_wanted(thing) else None)
    return wanted


async def total(things: Iterable[Thing], count: Callable[[Thing], int]) -> int:
    counts: list[int] = []
    await for_each(things, lambda thing: counts.append(count(thing)))
    return sum(counts)


async def sorted_by(things: list[Thing], key: Callable[[Thing], Any]) -> list[Thing]:
    """A stable sort. A thing's key must not change meanwhile."""
    runs: list[list[Thing]] = []
    starts = range(0, len(things), _SORTED_AT_ONCE)
    await for_each(starts, lambda at: runs.append(sorted(things[at : at + starts.step], key=key)))
    merged: list[Thing] = []
    await for_each(heapq.merge(*runs, key=key), merged.append)
    return merged


async def by_name(things: dict[str, Thing]) -> list[Thing]:
    """Those that are there now, and still are when their turn comes."""
    names = await sorted_by(list(things), str)
    return await those(filter(None, map(things.get, names)), bool)
