"""Flow control for one connection: when it isn't read, and when it gets no more messages.

Every buffer that a client can fill has its bound here. Channels keep the counts up to date.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.broker.broker import Broker
from amqp_server.broker.queues.consumers import StalledConsumers
from amqp_server.frontends.turn_budget import TurnBudget
from amqp_server.runtime.scheduler import Callback, Job, Scheduler
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.output import Output

FULL_BYTES: Final = 256 * 1024  # with this much unsent, a client gets no more messages
MAX_REPLY_BYTES: Final = 4 * 1024 * 1024  # with this much unsent besides them, it isn't read
MAX_HELD_BYTES: Final = 1024 * 1024  # nor with this much input waiting on its channels
MAX_PENDING_BYTES: Final = 8 * MAX_HELD_BYTES
MAX_BLOCKED_BYTES: Final = 32 * MAX_HELD_BYTES  # or with its part of this, while it is blocked
MAX_UNFINISHED_BYTES: Final = 512 * 1024 * 1024  # or four of the largest messages, if that is more


def _ignore(_reason: str | None = None) -> None:
    pass


class Flow:
    def __init__(
        self,
        broker: Broker,
        output: Output,
        touch: Callable[[], None],
        on_blocked: Callable[[str | None], None],
    ) -> None:
        self.held_bytes = 0  # of input that waits on its channels
        self.unfinished_bytes = 0  # in the half-sent bodies and open transactions of all channels
        self.pending_bytes = 0  # of its publishes that wait for other nodes
        self.delivered_mark = 0  # the output's size after the last delivery
        self.stored_position = 0  # of its last stored publish
        self.is_blocked = False  # by an alarm
        self.is_told_of_hang = False  # of the disk, which it waits for
        self.is_paused = False  # while a password is checked, and once it is closing
        self.budget = TurnBudget(broker.scheduler)
        self.stalled = StalledConsumers()  # consumers that wait for the output to drain
        self._broker = broker
        self._scheduler: Scheduler = broker.scheduler
        self._output = output
        self._touch = touch
        self._on_blocked = on_blocked
        self._awaited_position = 0
        self._awaits_paging = False
        self._when_drained: list[Job] = []
        self._unblock: Callable[[], None] | None = None  # what the alarms will call

    def on_sent(self) -> None:
        self.delivered_mark = min(self.delivered_mark, self._output.size_bytes)
        if not self.is_full():
            self.stalled.run()
            while self._when_drained:
                self._scheduler.soon(self._when_drained.pop())

    def is_full(self) -> bool:
        return self._output.size_bytes >= FULL_BYTES

    def when_drained(self, job: Job) -> None:
        self._when_drained.append(job)

    def is_held_back(self) -> bool:
        """Whether we have stopped reading for reasons of our own."""
        journal = self._scheduler.journal
        if self._awaited_position > journal.synced or self.pending_bytes > MAX_PENDING_BYTES:
            return True
        if self._awaits_paging:
            return True
        if self.stored_position > journal.synced and journal.is_congested():
            self._awaited_position = self.stored_position
            self._scheduler.after_sync(self.stored_position, Callback(self._touch))
            return True
        if (
            self.is_blocked
            and self.held_bytes * self._broker.alarms.count_blocked() > MAX_BLOCKED_BYTES
        ):
            return True
        return self.held_bytes > MAX_HELD_BYTES or self.is_paused or self.budget.is_used_up

    def wait_for_paging(self) -> None:
        """It has added to a long queue while the disk is behind with paging out."""
        if not self._awaits_paging:
            self._awaits_paging = True
            self._scheduler.after_relief(Callback(self._on_paged))

    def _on_paged(self) -> None:
        self._awaits_paging = False
        self._touch()

    def wants_input(self) -> bool:
        unread_bytes = self._output.size_bytes - self.delivered_mark
        return not self.is_held_back() and unread_bytes <= MAX_REPLY_BYTES

    def add_unfinished(self, size_bytes: int) -> None:
        self.unfinished_bytes += size_bytes
        limit_bytes = max(MAX_UNFINISHED_BYTES, 4 * self._broker.max_message_bytes)
        if self.unfinished_bytes > limit_bytes:
            raise precondition_failed(
                f"this connection's half-sent messages and open transactions have grown past "
                f"{limit_bytes} bytes; finish some before starting more"
            )

    def block(self) -> None:
        """A publish has met an alarm."""
        if not self.is_blocked:
            self.is_blocked = True
            self._await_lifting()
            self.is_told_of_hang = False
            self._on_blocked(" and ".join(self._broker.alarms.reasons.values()))

    def note_hung_disk(self, reason: str | None, is_journal_stuck: bool) -> None:
        """Tell a publisher that waits for a disk which hangs. None means that it no longer does."""
        is_unsynced = self.stored_position > self._scheduler.journal.synced
        waits = reason is not None and (self._awaits_paging or (is_unsynced and is_journal_stuck))
        if waits != self.is_told_of_hang and not self.is_blocked:
            self.is_told_of_hang = waits
            self._on_blocked(reason if waits else None)

    def block_if_unread(self) -> None:
        """Block a publisher that isn't read until the disk catches up, since writes are failing."""
        if self._awaits_paging or self._awaited_position > self._scheduler.journal.synced:
            self.block()

    def _await_lifting(self) -> None:
        self._unblock = partial(self._scheduler.wake, Callback(self._on_lifted))
        self._broker.alarms.when_lifted(self._unblock)

    def _on_lifted(self) -> None:
        """Thousands are unblocked one by one, and the first may raise the alarm again."""
        if self._unblock is None:
            return
        if self._broker.alarms.is_raised:
            self._await_lifting()
        else:
            self.is_blocked, self._unblock = False, None
            self._on_blocked(None)

    def stop(self) -> None:
        """The connection has no more channels."""
        if self._unblock is not None:
            self._broker.alarms.forget(self._unblock)
        self._unblock, self._on_blocked = None, _ignore
        self._when_drained.clear()

    def close(self) -> None:
        """The connection will never be read again."""
        self._touch = _ignore
