"""Measure the process's memory, and trim it once it has grown, and now and then while idle."""

import mmap
import os
import time

import psutil

from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.server.resources.allocator import MIB, trimming

_INTERVAL_MS = 1000
_IDLE_SHARE = 0.05  # of a core
_REST_MS = 2000  # between two trims while idle
_REST_MS_PER_STEP = 2  # of the last, so that a heap in many pieces costs little


def _open_statm() -> int | None:
    """Linux's figures for this process. It stays open, so measuring needs no spare descriptor."""
    try:
        return os.open("/proc/self/statm", os.O_RDONLY)
    except FileNotFoundError:
        return None


class Heap:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._statm = _open_statm()
        # Now, the least since the last trim, and the most ever.
        self.used_bytes = self.trimmed_bytes = self._peak_bytes = self._resident_bytes()
        self._trimmed = resolved()
        self._next_ms = 0
        self._rested_ms = 0
        self._tended_ms, self._tended_cpu_s = scheduler.now_ms, time.thread_time()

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
        now_ms = self._scheduler.now_ms
        if now_ms < self._tended_ms + _INTERVAL_MS:
            return
        cpu_s = time.thread_time()
        is_idle = cpu_s - self._tended_cpu_s < _IDLE_SHARE * (now_ms - self._tended_ms) / 1000
        self._tended_ms, self._tended_cpu_s = now_ms, cpu_s
        if not is_idle:
            self._rested_ms = 0
        has_grown = self.used_bytes > self.trimmed_bytes * 5 // 4 + 16 * MIB
        if has_grown or (is_idle and now_ms >= self._rested_ms):
            self.trim()

    def trim(self) -> Future:
        """Ready once unused memory is back with the system, and the rest has been measured."""
        if self._trimmed.is_ready:
            self._trimmed = self._scheduler.chores.run(self._trimming(), waits_for_disk=False)
        return self._trimmed

    def _trimming(self) -> Steps:
        rest_ms = _REST_MS
        for _ in trimming(2 * self._peak_bytes):
            rest_ms += _REST_MS_PER_STEP
            yield None
        self.used_bytes = self.trimmed_bytes = self._resident_bytes()
        self._next_ms = self._scheduler.now_ms + _INTERVAL_MS
        self._rested_ms = self._scheduler.now_ms + rest_ms
        self._tended_ms, self._tended_cpu_s = self._scheduler.now_ms, time.thread_time()

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None
