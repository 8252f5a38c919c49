"""Keep the process within its memory limit, without needing anything from a client.

Over the limit, in this order:

1. Messages are paged out, and what that frees is given back to the system.
2. If that isn't enough, memory is short and publishers are blocked.
3. If that lasts, the connection that holds the most is closed: an open transaction or half a
   message can't be paged, and a blocked client could never finish either.
"""

import ctypes
import gc
from collections.abc import Callable

import psutil

from amqp_server.broker.broker import MAX_UNACKED, Broker
from amqp_server.protocol.connection import Connection
from amqp_server.server.cgroups import available_memory_bytes
from amqp_server.wire.errors import FatalError, ReplyCode

MIB = 1024 * 1024
_LIMIT_SHARE = 0.6  # of the available memory
_CEILING_SHARE = 0.8  # above this, no one is given time to finish
_RELIEVED_SHARE = 0.9  # of the limit; below this, messages may stay in memory again
_GRACE_MS = 5000
_TIDY_MS = 1000
_MIN_HOARD_BYTES = 16 * MIB
_ORDINARY_BYTES = 2 * MIB  # a connection that holds less is never closed for it
_DELIVERY_BYTES = 200
_MAX_PREFETCH = 0xFFFF

# glibc keeps freed memory for later, unless it is told to trim.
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
    """Exempt what start-up made, keep young collections short, and leave full ones to `Memory`."""
    gc.freeze()
    gc.set_threshold(3000, 10, 1000)


def _has_grown(before_bytes: int, now_bytes: int) -> bool:
    return now_bytes > before_bytes * 5 // 4 + 16 * MIB


def hoarded_bytes(connection: Connection) -> int:
    """What only that client, or closing its connection, can free."""
    unacked = sum(channel.deliveries.unacked.count for channel in connection.channels.values())
    return (
        connection.flow.unfinished_bytes + connection.output.size_bytes + unacked * _DELIVERY_BYTES
    )


class Memory:
    def __init__(
        self, broker: Broker, limit_bytes: int | None, connections: Callable[[], list[Connection]]
    ) -> None:
        available_bytes = available_memory_bytes()
        self.limit_bytes = limit_bytes or int(available_bytes * _LIMIT_SHARE)
        self._ceiling_bytes = max(self.limit_bytes, int(available_bytes * _CEILING_SHARE))
        self._scheduler = broker.scheduler
        self._pager = pager = broker.store.pager
        self._connections = connections
        self._process = psutil.Process()
        self.used_bytes = self._process.memory_info().rss
        self._tidied_bytes = self._collected_bytes = self.used_bytes
        self._next_tidy_ms = 0
        self._short_since_ms: int | None = None
        self._held_bytes = 0
        self._budget_bytes = min(pager.budget_bytes, max(self.limit_bytes // 8, MIB))
        pager.budget_bytes = self._budget_bytes
        broker.quota.fit_into(self.limit_bytes // 2)
        affordable = self.limit_bytes // 16 // _DELIVERY_BYTES
        broker.max_unacked = min(MAX_UNACKED, max(affordable, _MAX_PREFETCH))

    def is_short(self, is_quiet: bool) -> bool:
        """Measure, and do what can be done."""
        now_ms = self._scheduler.now_ms
        self.used_bytes = self._process.memory_info().rss
        self._tidied_bytes = min(self._tidied_bytes, self.used_bytes)
        self._collected_bytes = min(self._collected_bytes, self.used_bytes)
        if self.used_bytes > self.limit_bytes:
            self._relieve()
        elif _has_grown(self._tidied_bytes, self.used_bytes) and now_ms >= self._next_tidy_ms:
            self._tidy(is_quiet or self._may_hold_garbage())
        elif is_quiet and _has_grown(self._collected_bytes, self.used_bytes):
            self._tidy(True)
        elif self.used_bytes < self.limit_bytes * _RELIEVED_SHARE:
            self._pager.budget_bytes = self._budget_bytes
        # The publishes that an alarm holds back must not be what keeps it up.
        if self.used_bytes - self._held_bytes <= self.limit_bytes:
            self._short_since_ms = None
            self._held_bytes = 0
        elif self._short_since_ms is None:
            self._short_since_ms = now_ms
        return self._short_since_ms is not None

    def _may_hold_garbage(self) -> bool:
        """Enough to hold up busy clients for, which takes longer the more queues there are."""
        return self.used_bytes - self._pager.memory_bytes > 2 * self._collected_bytes

    def _relieve(self) -> None:
        now_ms, since_ms = self._scheduler.now_ms, self._short_since_ms
        self._pager.budget_bytes = MIB
        self._pager.relieve()
        is_urgent = self.used_bytes > max(self._ceiling_bytes, self._tidied_bytes + MIB)
        if now_ms < self._next_tidy_ms and not is_urgent:
            return
        self._tidy(True)
        self._held_bytes = sum(connection.flow.held_bytes for connection in self._connections())
        has_lasted = since_ms is not None and now_ms >= since_ms + _GRACE_MS
        if self.used_bytes > (self.limit_bytes if has_lasted else self._ceiling_bytes):
            self._close_hoarders()

    def _tidy(self, collects: bool) -> None:
        """Closed connections and deleted queues are cycles, which only a collection frees."""
        if collects:
            gc.collect()
        _trim(0)
        self.used_bytes = self._tidied_bytes = self._process.memory_info().rss
        if collects:
            self._collected_bytes = self.used_bytes
        self._next_tidy_ms = self._scheduler.now_ms + _TIDY_MS

    def _close_hoarders(self) -> None:
        hoards = {each: hoarded_bytes(each) for each in self._connections()}
        large = [each for each, size_bytes in hoards.items() if size_bytes > _ORDINARY_BYTES]
        if sum(hoards[each] for each in large) < max(_MIN_HOARD_BYTES, self.limit_bytes // 10):
            return
        excess_bytes = self.used_bytes - self.limit_bytes
        for connection in sorted(large, key=hoards.__getitem__, reverse=True):
            detail = (
                f"the broker is out of memory, and this connection holds {hoards[connection]} "
                "bytes in unfinished messages, open transactions and deliveries"
            )
            connection.fail(FatalError(ReplyCode.RESOURCE_ERROR, detail))
            excess_bytes -= hoards[connection]
            if excess_bytes <= 0:
                return
