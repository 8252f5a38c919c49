"""Notice that this node's disk is slow or hung, so that mirrored queues can do without it.

Time is counted in ticks, so that a pause of the whole process isn't held against the disk.
"""

import logging

from amqp_server.broker.broker import Broker
from amqp_server.cluster.placement import HUNG, SLOW, WELL
from amqp_server.frontends.base import ClientConnection

log = logging.getLogger(__name__)

_SLOW_SYNC_TICKS = 4
_SLOW_TICKS = 14  # spent in slow syncs, with no quick one between
_HUNG_TICKS = 20
_FAILING_READ_TICKS = 12
_RECOVERY_TICKS = 20
_STUCK_TICKS = 12  # for which a client may wait on a disk that is known to hang


class DiskHealth:
    def __init__(self, broker: Broker) -> None:
        self.state = WELL
        self.trouble: str | None = None
        self._broker = broker
        self._journal = broker.store.journal
        self._synced = self._journal.synced
        self._sync_ticks = 0  # for which the batch in hand has been waiting
        self._slow_ticks = 0
        self._failing_read_ticks = 0
        self._quiet_ticks = 0
        self._hung_ticks = 0
        self._stuck_ticks: dict[ClientConnection, int] = {}

    def is_hung(self) -> bool:
        return self.state == HUNG

    def tick(self) -> None:
        journal = self._journal
        self._time_syncs()
        has_stall, hang = bool(self._broker.stalls.backlogs()), self._broker.alarms.hung_disk
        self._failing_read_ticks = self._failing_read_ticks + 1 if has_stall else 0
        is_quiet = self._sync_ticks < _SLOW_SYNC_TICKS and not (has_stall or hang)
        self._quiet_ticks = self._quiet_ticks + 1 if is_quiet else 0
        if self._sync_ticks >= _HUNG_TICKS:
            self._set(HUNG, "this node's disk has not finished a write for 5 s")
        elif hang is not None:
            self._set(HUNG, f"on this node, {hang}")
        elif self._failing_read_ticks >= _FAILING_READ_TICKS:
            self._set(SLOW, "this node's disk keeps failing reads")
        elif self._quiet_ticks >= _RECOVERY_TICKS:
            self._set(WELL, None)
        elif self._slow_ticks >= _SLOW_TICKS:
            self._set(SLOW, "this node's disk takes over a second to sync")
        if self.state != WELL and not (self._sync_ticks or journal.records.size_bytes):
            journal.cut()  # an empty batch, since an idle disk would look well
        self._hung_ticks = self._hung_ticks + 1 if self._sync_ticks >= _HUNG_TICKS else 0
        if self._hung_ticks and self._hung_ticks % _STUCK_TICKS == 0:
            self._broker.scheduler.note_overdue_syncs()  # which nacks the publishes that wait

    def _time_syncs(self) -> None:
        journal = self._journal
        if journal.synced != self._synced:
            if self._sync_ticks < _SLOW_SYNC_TICKS:
                self._slow_ticks = 0
            self._synced, self._sync_ticks = journal.synced, 0
        if journal.synced < journal.records.number - 1:
            self._sync_ticks += 1
            self._slow_ticks += 1

    def _set(self, state: int, trouble: str | None) -> None:
        if trouble is not None and trouble != self.trouble:
            log.warning("%s; its mirrored queues go on without it where they can", trouble)
        elif trouble != self.trouble:
            log.warning("this node's disk is well again")
        self.state, self.trouble = state, trouble

    def close_stuck(self, connections: list[ClientConnection]) -> None:
        """While the disk hangs, send clients that wait for it to try another node."""
        self._stuck_ticks = {
            each: self._stuck_ticks.get(each, 0) + 1
            for each in connections
            if (each.flow.is_held_back() or each.has_waiting_channel()) and not each.flow.is_blocked
        }
        for connection, ticks in self._stuck_ticks.items():
            if ticks == _STUCK_TICKS:
                connection.force_close(str(self.trouble))
