"""Keep the process within its memory limit, without needing anything from a client.

Over the limit, in this order:

1. Messages are paged out, and what that frees is given back to the system.
2. If that isn't enough, memory is short and publishers are blocked.
3. If that lasts, the connection that holds the most is closed: an open transaction or half a
   message can't be paged, and a blocked client could never finish either.
"""

from collections.abc import Callable

from amqp_server.broker.broker import MAX_UNACKED, Broker
from amqp_server.frontends.base import ClientConnection
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import resolved
from amqp_server.server.resources.allocator import MIB
from amqp_server.server.resources.cgroups import available_memory_bytes
from amqp_server.server.resources.heap import Heap
from amqp_server.wire.errors import FatalError, ReplyCode

_LIMIT_SHARE = 0.6  # of the available memory
_CEILING_SHARE = 0.8  # above this, no one is given time to finish
_RELIEVED_SHARE = 0.9  # of the limit; below this, messages may stay in memory again
_OVERDRAWN_SHARE = 1.1  # of the limit; above this, an alarm doesn't wait for a trim to end
_GRACE_MS = 5000
_MIN_HOARD_BYTES = 16 * MIB
_ORDINARY_BYTES = 2 * MIB  # a connection that holds less is never closed for it
_DELIVERY_BYTES = 200
_MAX_PREFETCH = 0xFFFF


def hoarded_bytes(connection: ClientConnection) -> int:
    """What only that client, or closing its connection, can free."""
    unacked = sum(channel.deliveries.unacked.count for channel in connection.open_channels())
    return (
        connection.flow.unfinished_bytes + connection.output.size_bytes + unacked * _DELIVERY_BYTES
    )


class Memory:
    def __init__(
        self,
        broker: Broker,
        heap: Heap,
        limit_bytes: int | None,
        connections: Callable[[], list[ClientConnection]],
    ) -> None:
        available_bytes = available_memory_bytes()
        self.limit_bytes = limit_bytes or int(available_bytes * _LIMIT_SHARE)
        self._ceiling_bytes = max(self.limit_bytes, int(available_bytes * _CEILING_SHARE))
        self._scheduler = broker.scheduler
        self._alarms = broker.alarms
        self._pager = pager = broker.store.pager
        self._connections = connections
        self._heap = heap
        self._short_since_ms: int | None = None
        self._held_bytes = 0
        self._relieved = resolved()
        self._budget_bytes = min(pager.budget_bytes, max(self.limit_bytes // 8, MIB))
        pager.budget_bytes = self._budget_bytes
        pager.reads.budget_bytes = self._budget_bytes // 4
        broker.quota.fit_into(self.limit_bytes // 2)
        affordable = self.limit_bytes // 16 // _DELIVERY_BYTES
        broker.max_unacked = min(MAX_UNACKED, max(affordable, _MAX_PREFETCH))

    @property
    def used_bytes(self) -> int:
        return self._heap.used_bytes

    def is_short(self) -> bool:
        """Measure, and do what can be done."""
        self._heap.measure()
        if self.used_bytes > self.limit_bytes:
            self._relieve()
        else:
            self._heap.tend()
            if self.used_bytes < self.limit_bytes * _RELIEVED_SHARE:
                self._pager.budget_bytes = self._budget_bytes
        # The publishes that an alarm holds back must not be what keeps it up.
        if self.used_bytes - self._held_bytes <= self.limit_bytes:
            self._short_since_ms = None
            if not self._alarms.is_raised:  # or another alarm, such as another node's, holds them
                self._held_bytes = 0
        elif self._short_since_ms is None and not self._may_be_relieved():
            self._short_since_ms = self._scheduler.now_ms
        return self._short_since_ms is not None

    def _may_be_relieved(self) -> bool:
        return not self._relieved.is_ready and self.used_bytes < self.limit_bytes * _OVERDRAWN_SHARE

    def _relieve(self) -> None:
        self._pager.budget_bytes = MIB
        self._pager.relieve()
        is_urgent = self.used_bytes > max(self._ceiling_bytes, self._heap.trimmed_bytes + MIB)
        if self._relieved.is_ready and (self._heap.is_due() or is_urgent):
            self._relieved = self._scheduler.chores.run(self._relieving(), waits_for_disk=False)

    def _relieving(self) -> Steps:
        yield self._heap.trim()
        held_bytes, hoarders = 0, []
        for connection in self._connections():
            held_bytes += connection.flow.held_bytes
            if hoarded_bytes(connection) > _ORDINARY_BYTES:
                hoarders.append(connection)
            yield None
        self._held_bytes = held_bytes
        now_ms, since_ms = self._scheduler.now_ms, self._short_since_ms
        has_lasted = since_ms is not None and now_ms >= since_ms + _GRACE_MS
        if self.used_bytes > (self.limit_bytes if has_lasted else self._ceiling_bytes):
            self._close_hoarders(hoarders)

    def _close_hoarders(self, hoarders: list[ClientConnection]) -> None:
        hoards = {each: hoarded_bytes(each) for each in hoarders if each.session is not None}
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
