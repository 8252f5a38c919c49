"""Measure the process's memory, and trim it once it has grown or the broker has become idle."""

import mmap
import os

import psutil

from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.loop import Loop
from amqp_server.server.resources.allocator import MIB, trimming

_INTERVAL_MS = 1000
_IDLE_S = 2


def _open_statm() -> int | None:
    """Linux's figures for this process. It stays open, so measuring needs no spare descriptor."""
    try:
        return os.open("/proc/self/statm", os.O_RDONLY)
    except FileNotFoundError:
        return None


class Heap:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._scheduler = loop.scheduler
        self._statm = _open_statm()
        # Now, the least since the last trim, and the most ever.
        self.used_bytes = self.trimmed_bytes = self._peak_bytes = self._resident_bytes()
        self._trimmed = resolved()
        self._next_ms = 0
        self._has_worked = False  # since it was last trimmed when idle

    def _resident_bytes(self) -> int:
        if self._statm is None:
            return psutil.Process().memory_info().rss
        return int(os.pread(self._statm, 256, 0).split()[1]) * mmap.PAGESIZE

    def measure(self) -> None:
        self.used_bytes = self._resident_bytes()
        self.trimmed_bytes = min(self.trimmed_bytes, self.used_bytes)
        self._peak_bytes = max(self._peak_bytes, self.used_bytes)

    def is_due(self) -> bool:
        return self._scheduler.now_ms >= self._next_ms

    def tend(self) -> None:
        """Trim, if that is worth it."""
        if not self.is_due():
            return
        is_idle = self._loop.quiet_s() > _IDLE_S
        has_grown = self.used_bytes > self.trimmed_bytes * 5 // 4 + 16 * MIB
        if has_grown or (is_idle and self._has_worked):
            self.trim()
        self._has_worked = not is_idle

    def trim(self) -> Future:
        """Ready once unused memory is back with the system, and the rest has been measured."""
        if self._trimmed.is_ready:
            self._trimmed = self._scheduler.chores.run(self._trimming(), waits_for_disk=False)
        return self._trimmed

    def _trimming(self) -> Steps:
        yield from trimming(2 * self._peak_bytes)
        self.used_bytes = self.trimmed_bytes = self._resident_bytes()
        self._next_ms = self._scheduler.now_ms + _INTERVAL_MS

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None
