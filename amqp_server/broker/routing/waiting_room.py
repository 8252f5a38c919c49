"""Messages that wait for a time, in a backlog of their own that pages and survives like a queue's.

A message leaves the room and reaches its next place within one turn, so a crash can't split the
two. Those that are overdue, as after a restart, go in due order and a few at a time.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.scheduler import Timer

_LOOKUP_COST: Final = 4  # in messages moved: it may read an extent to find a single one


class WaitingRoom:
    def __init__(self, services: Services, backlog: Backlog) -> None:
        self.backlog = backlog  # a message's `due_ms` is when it leaves
        self.scheduler = scheduler = services.scheduler
        self._stalls = services.stalls
        self.doubtful_until_ms = scheduler.now_ms  # one that is due later can't have gone before
        self._timer = Timer(scheduler, self._on_timer)
        self._timer.set(backlog.due_ms)

    def release(self, seq: int, message: Message, may_repeat: bool) -> None:
        """Its time has come, and it is out. Remove it once its next place has it."""
        raise NotImplementedError

    def has_room(self) -> bool:
        """Whether more may be released now. After saying no, call `watch` when that changes."""
        return True

    def add(self, message: Message, stored: bool, due_ms: int) -> int:
        seq = self.backlog.put(message, 0, stored, due_ms)
        self._timer.set_by(due_ms)
        return seq

    def watch(self) -> None:
        """Call this when a message has become ready here by any other way than `add`."""
        self._timer.set_by(self.backlog.due_ms)

    def _on_timer(self) -> None:
        if not self._timer.is_stopped:
            try:
                self._release_due()
            except Unreadable:
                self._stalls.when_readable(self.backlog, self._on_timer)

    def _release_due(self) -> None:
        backlog, scheduler = self.backlog, self.scheduler
        spent = 0
        while backlog.due_ms <= scheduler.now_ms and spent < scheduler.chore_budget():
            if not self.has_room():
                return
            spent += _LOOKUP_COST
            for seq in due_messages(backlog, scheduler.now_ms):
                spent += 1
                message = backlog.read(seq)
                if message is not None:
                    scheduler.chore_bytes += len(message.body)
                    self._let_go(seq, message)
        self._timer.set(max(backlog.due_ms, scheduler.next_chore_ms()))

    def _let_go(self, seq: int, message: Message) -> None:
        """If it was due before a crash, it may have gone once already, and been delivered."""
        is_flagged = self.backlog.take(seq, len(message.body))
        self.release(seq, message, is_flagged and message.due_ms <= self.doubtful_until_ms)

    def stop(self) -> None:
        self._timer.stop()
