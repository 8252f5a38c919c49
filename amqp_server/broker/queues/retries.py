"""Make a message that a consumer gave back wait before its next delivery.

It waits outside its queue's line, with its return count and its expiry in its notes. The time
is fixed when it starts to wait, so a change of policy strands nothing.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable

from amqp_server.broker.routing.forward_limits import count_copies
from amqp_server.broker.routing.notes import Notes
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.broker.services import Services
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.message import NEVER, Message


class Retries(WaitingRoom):
    def __init__(
        self, services: Services, backlog: Backlog, put_back: Callable[[Message, bool], None]
    ) -> None:
        super().__init__(services, backlog)
        # A dead letter may come here flagged as a possible repeat, so a flag always counts.
        self.doubtful_until_ms = NEVER
        self._put_back: Callable[[Message, bool], None] | None = put_back

    def release(self, seq: int, message: Message, may_repeat: bool) -> None:
        assert self._put_back is not None
        count_copies(self.scheduler.chores, message, 1)
        self._put_back(message, may_repeat)
        self.backlog.remove(seq, len(message.body), False)

    def stop(self) -> None:
        super().stop()
        self._put_back = None


def as_retry(message: Message, returns: int, due_ms: int) -> Message:
    """One that expires sooner goes back just then, for its queue to dead-letter."""
    notes = Notes.of(message)
    notes.returns, notes.expires_ms = returns, message.due_ms
    parts = message.address, message.header, message.body
    return Message(*parts, message.time_ms, notes.encode(), min(due_ms, message.due_ms))
