"""Watch memory and disk, and raise an alarm while either is short or the disk hangs."""

from collections.abc import Callable

from amqp_server.broker.broker import Broker
from amqp_server.frontends.base import ClientConnection
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.scheduler import Timer
from amqp_server.runtime.worker import Worker
from amqp_server.server.resources.allocator import MIB
from amqp_server.server.resources.disk_space import Space
from amqp_server.server.resources.hangs import HangWatch
from amqp_server.server.resources.heap import Heap
from amqp_server.server.resources.memory import Memory
from amqp_server.server.settings import Settings
from amqp_server.server.storage.storage import Storage

log = limited_log(__name__)

_INTERVAL_MS = 100
_HASTY_INTERVAL_MS = 10  # while either would run out within a few ordinary intervals
_IDLE_INTERVAL_MS = 500  # while nothing changes, and no burst could use up either in that time
_AMPLE_BYTES = 2048 * MIB
_LOOK_AHEAD_MS = 500


class Resources:
    def __init__(
        self,
        broker: Broker,
        loop: Loop,
        storage: Storage,
        settings: Settings,
        connections: Callable[[], list[ClientConnection]],
    ) -> None:
        self._broker = broker
        self._connections = connections
        self._space = Space(broker.store, storage, settings, Worker("space", loop.mailbox))
        self._space.on_measured = lambda: self._set("disk", self._space.is_short)
        self._hangs = HangWatch(broker, connections)
        self._heap = Heap(broker.scheduler)
        self._memory = Memory(broker, self._heap, settings.memory_limit, connections)
        self.memory_limit_bytes = self._memory.limit_bytes
        self.disk_free_limit_bytes = self._space.limit_bytes
        self.memory_bytes = self.disk_free_bytes = 0
        self._interval_ms = _INTERVAL_MS
        self._timer = Timer(broker.scheduler, self._check, real_time=True)
        self._space.on_measured()
        self._check()

    def _check(self) -> None:
        memory, space = self._memory, self._space
        space.measure()
        self._hangs.check(self._interval_ms)
        self._set("memory", memory.is_short())
        if space.has_errors and "disk" in self._broker.alarms.reasons:
            for connection in self._connections():
                connection.flow.block_if_unread()
        self._interval_ms = self._next_interval_ms()
        self.memory_bytes, self.disk_free_bytes = memory.used_bytes, space.free_bytes
        self._timer.set_after(self._interval_ms)

    def _next_interval_ms(self) -> int:
        memory, space = self._memory, self._space
        rooms = memory.limit_bytes - memory.used_bytes, space.free_bytes - space.limit_bytes
        taken = memory.used_bytes - self.memory_bytes, self.disk_free_bytes - space.free_bytes
        if any(map(self._runs_out, rooms, taken)):
            return _HASTY_INTERVAL_MS
        is_idle = max(taken) < MIB and not (self._broker.alarms.is_raised or self._hangs.waits_ms)
        return _IDLE_INTERVAL_MS if is_idle and min(rooms) > _AMPLE_BYTES else _INTERVAL_MS

    def _runs_out(self, room_bytes: int, taken_bytes: int) -> bool:
        expected_bytes = taken_bytes * _LOOK_AHEAD_MS // self._interval_ms
        return expected_bytes > max(room_bytes, MIB)

    def _set(self, resource: str, is_short: bool) -> None:
        alarms = self._broker.alarms
        if is_short and resource not in alarms.reasons:
            log.warning("low on %s: publishers are blocked until that passes", resource)
        elif not is_short and resource in alarms.reasons:
            log.warning("no longer low on %s", resource)
        alarms.set(resource, f"low on {resource}" if is_short else None)

    def stop(self) -> None:
        self._timer.cancel()
        self._space.stop()

    def close(self) -> None:
        self._space.close()
        self._heap.close()
