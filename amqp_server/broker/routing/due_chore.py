"""Work on each ready message of a backlog when its time has come, in due order."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.page import READY, SLOT_BITS, SLOT_MASK

_FOUND_PER_US: Final = 8


class DueChore(BacklogChore):
    def __init__(self, services: Services, backlog: Backlog) -> None:
        super().__init__(services, backlog)
        self._found: list[int] = []  # the seqs of due messages, the earliest last

    def on_due(self, seq: int) -> None:
        """Take that ready message out, or raise `Unreadable`."""
        raise NotImplementedError

    def watch(self) -> None:
        """Call this when a message with a due time has become ready."""
        self.work_by(self.backlog.due_ms)

    def has_more(self) -> bool:
        return self.backlog.due_ms <= self.scheduler.now_ms

    def do_next(self) -> None:
        if not self._has_found():
            self._found = due_messages(self.backlog, self.scheduler.now_ms)
            self._found.reverse()
            self.scheduler.chores.count(len(self._found) // _FOUND_PER_US)
        if self._found:
            self.on_due(self._found[-1])
            self._found.pop()

    def _has_found(self) -> bool:
        """Forget those that have left by another way since they were found."""
        found = self._found
        while found:
            page = self.backlog.pages.get(found[-1] >> SLOT_BITS)
            if page is not None and page.states[found[-1] & SLOT_MASK] & READY:
                return True
            found.pop()
        return False

    def after_work(self) -> None:
        if self.backlog.due_ms > self.scheduler.now_ms:
            self.watch()
