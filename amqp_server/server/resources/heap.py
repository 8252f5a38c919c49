"""Give unused memory back to the system, at moments when that holds up few clients.

A *trim* returns what glibc keeps for later, and is quick. A *collection* frees closed connections
and deleted queues, which are cycles, and takes longer the more there are, alive or dead. Those
that lived only briefly are freed by Python's young collections.
"""

import ctypes
import gc
import mmap
import os
from collections.abc import Callable

import psutil

from amqp_server.broker.broker import Broker
from amqp_server.runtime.loop import Loop

MIB = 1024 * 1024
_INTERVAL_MS = 1000
_LULL_S = 0.05
_IDLE_S = 2
_CONNECTION_BYTES = 10_000

_LIBC = ctypes.CDLL(None)
_trim: Callable[[int], object] = getattr(_LIBC, "malloc_trim", int)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def tune_heap() -> None:
    """Call this before any thread starts, so that they all use what the others have freed.

    By default glibc also returns the heap's top after each batch, and faults it in for the next.
    """
    if hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)
        _LIBC.mallopt(_M_TRIM_THRESHOLD, 32 * MIB)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, 16 * MIB)


def tune_garbage_collector() -> None:
    """Exempt what start-up made, keep young collections short, and leave full ones to `Heap`."""
    gc.freeze()
    gc.set_threshold(3000, 10, 1000)


def _open_statm() -> int | None:
    """Linux's figures for this process. It stays open, so measuring needs no spare descriptor."""
    try:
        return os.open("/proc/self/statm", os.O_RDONLY)
    except FileNotFoundError:
        return None


class Heap:
    def __init__(self, broker: Broker, loop: Loop) -> None:
        self._broker = broker
        self._loop = loop
        self._statm = _open_statm()
        # Now, and the least since the last trim and the last collection.
        self.used_bytes = self.trimmed_bytes = self._collected_bytes = self._resident_bytes()
        self._most_objects_bytes = 0  # since the last collection
        self._next_ms = 0
        self._has_worked = False  # since it was last trimmed when idle

    def _resident_bytes(self) -> int:
        if self._statm is None:
            return psutil.Process().memory_info().rss
        return int(os.pread(self._statm, 256, 0).split()[1]) * mmap.PAGESIZE

    def _objects_bytes(self) -> int:
        """An estimate, for connections and all that they declare."""
        return self._broker.quota.used_bytes + _CONNECTION_BYTES * len(self._loop.watchers)

    def measure(self) -> None:
        self.used_bytes = self._resident_bytes()
        self.trimmed_bytes = min(self.trimmed_bytes, self.used_bytes)
        self._collected_bytes = min(self._collected_bytes, self.used_bytes)
        self._most_objects_bytes = max(self._most_objects_bytes, self._objects_bytes())

    def is_due(self) -> bool:
        return self._broker.scheduler.now_ms >= self._next_ms

    def tend(self) -> None:
        """Collect or trim, if that is worth it."""
        if not self.is_due():
            return
        is_idle = self._loop.quiet_s() > _IDLE_S
        if self._is_worth_collecting():
            self.collect()
        elif self._has_outgrown(self.trimmed_bytes) or (is_idle and self._has_worked):
            self._trim()
        self._has_worked = not is_idle

    def _has_outgrown(self, size_bytes: int) -> bool:
        return self.used_bytes > size_bytes * 5 // 4 + 16 * MIB

    def _is_worth_collecting(self) -> bool:
        """In a lull, if many have left or memory has grown. Otherwise, only if it has doubled."""
        if self._loop.quiet_s() > _LULL_S:
            have_left = self._most_objects_bytes > self._objects_bytes() * 5 // 4 + 4 * MIB
            return have_left or self._has_outgrown(self._collected_bytes)
        return self.used_bytes - self._broker.store.pager.memory_bytes > 2 * self._collected_bytes

    def collect(self) -> None:
        gc.collect()
        self._trim()
        self._collected_bytes = self.used_bytes
        self._most_objects_bytes = self._objects_bytes()

    def _trim(self) -> None:
        _trim(0)
        self.used_bytes = self.trimmed_bytes = self._resident_bytes()
        self._next_ms = self._broker.scheduler.now_ms + _INTERVAL_MS

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None
