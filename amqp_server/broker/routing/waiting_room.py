"""Messages that wait for a time, in a backlog of their own that pages and survives like a queue's.

A message leaves the room and reaches its next place within one turn, so a crash can't split the
two. Those that are overdue, as after a restart, go in due order and a few at a time.
"""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.routing.due_chore import DueChore
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import Message


class WaitingRoom(DueChore):
    """A message's `due_ms` is when it leaves."""

    def __init__(self, services: Services, backlog: Backlog) -> None:
        super().__init__(services, backlog)
        self.doubtful_until_ms = self.scheduler.now_ms  # one due later can't have gone before
        self.watch()

    def release(self, seq: int, message: Message, may_repeat: bool) -> None:
        """Its time has come, and it is out. Remove it once its next place has it."""
        raise NotImplementedError

    def has_room(self) -> bool:
        """Whether more may be released now. After saying no, call `watch` when that changes."""
        return True

    def add(self, message: Message, stored: bool, due_ms: int) -> int:
        seq = self.backlog.put(message, 0, stored, due_ms)
        self.work_by(due_ms)
        return seq

    def has_more(self) -> bool:
        return super().has_more() and self.has_room()

    def on_due(self, seq: int) -> None:
        """If it was due before a crash, it may have gone once already, and been delivered."""
        message = self.backlog.read(seq)
        if message is not None:
            is_flagged = self.backlog.take(seq, len(message.body))
            self.release(seq, message, is_flagged and message.due_ms <= self.doubtful_until_ms)
