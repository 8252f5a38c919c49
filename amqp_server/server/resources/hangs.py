"""Raise an alarm while a call to the disk hangs, and tell the publishers that wait for it.

Time is counted in checks, so that a pause of the whole process isn't held against the disk.
"""

import logging
from collections.abc import Callable

from amqp_server.broker.broker import Broker
from amqp_server.frontends.base import ClientConnection
from amqp_server.persistence.disk import DiskCall

log = logging.getLogger(__name__)

HUNG_MS = 5000


class HangWatch:
    def __init__(self, broker: Broker, connections: Callable[[], list[ClientConnection]]) -> None:
        self.waits_ms: dict[
            DiskCall, int
        ] = {}  # of the calls that were under way at the last check
        self._alarms = broker.alarms
        self._journal = broker.store.journal
        self._connections = connections
        self._last_batch = 0  # that was cut or held open at the last check

    def check(self, interval_ms: int) -> None:
        calls = DiskCall.under_way.copy()
        self.waits_ms = {
            call: self.waits_ms.get(call, -interval_ms) + interval_ms for call in calls
        }
        hung = [call for call, wait_ms in self.waits_ms.items() if wait_ms >= HUNG_MS]
        before = self._alarms.hung_disk
        if hung and before is None:
            what = f"cannot {hung[0].action} {hung[0].path.name} within {HUNG_MS // 1000} s"
            self._alarms.hung_disk = f"the disk hangs: {what}"
            log.error("%s; whatever needs it waits", self._alarms.hung_disk)
        elif not hung and before is not None:
            self._alarms.hung_disk = None
            log.warning("the disk no longer hangs")
        if hung or before is not None:
            is_journal_stuck = self._journal.synced < self._last_batch
            for connection in self._connections():
                connection.flow.note_hung_disk(self._alarms.hung_disk, is_journal_stuck)
        forming = self._journal.records.number
        self._last_batch = forming if self._journal.is_held_open else forming - 1
