"""Publishes and settlements that take effect together, or not at all.

A commit applies them all to one batch of the journal: a small one at once, and any other as an
atomic chore, while its channel waits. Once begun, it goes on to its end even if the channel ends.

Where other nodes are involved, the settlements wait until the publishes are safe: a failure in
between can then repeat a message, but not lose one.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Final

from amqp_server.broker.consuming.pending_settlements import PendingSettlements
from amqp_server.broker.queues.backend import ACKNOWLEDGE, Delivery
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.receipts import FAILED, NOT_SENT, REFUSED, STORED
from amqp_server.persistence.message import Message
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel

MAX_TRANSACTION_BYTES: Final = 256 * 1024 * 1024  # or twice the largest message, if that is more
_PUBLISH_BYTES: Final = 256  # what it takes to remember one, besides the message
_DESTINATION_BYTES: Final = 64  # what its commit takes for each queue
_SMALL_US: Final = 2000  # a put or a settlement counts as 1
_MOVE_US: Final = 500  # a message that moves on may reach any number of queues
_FEW_PUBLISHES: Final = 8
_STEP: Final = 256  # items that cost next to nothing

_Publish = tuple[Message, Summary, list[Destination], bool]


class Transaction:
    def __init__(self, channel: Channel) -> None:
        self.publishes: deque[_Publish] = deque()
        self.postponed = PendingSettlements()
        self._puts = 0
        self._is_stored = False  # one of the publishes may be
        self._outcome = 0  # of the publishes on this node
        self._pending: deque[Future] = deque()  # and on others
        self._size_bytes = 0
        self._max_bytes = max(MAX_TRANSACTION_BYTES, 2 * channel.session.broker.max_message_bytes)
        self._channel = channel

    def publish(
        self, message: Message, summary: Summary, destinations: list[Destination], mandatory: bool
    ) -> None:
        size_bytes = message.memory_bytes + _PUBLISH_BYTES
        size_bytes += _DESTINATION_BYTES * len(destinations)
        self._size_bytes += size_bytes
        self._channel.connection.flow.add_unfinished(size_bytes)
        if self._size_bytes > self._max_bytes:
            raise precondition_failed(
                f"the transaction has grown past {self._max_bytes} bytes; commit more often"
            )
        self.publishes.append((message, summary, destinations, mandatory))
        self._puts += max(1, len(destinations))
        self._is_stored = self._is_stored or any(each.durable for each in destinations)

    def uncommitted(self) -> list[Delivery]:
        return list(self.postponed.deliveries)

    def commit(self, then: Callable[[object], None]) -> None:
        """A queue that refuses a publish fails it: other publishes stand, settlements don't."""
        _check(FAILED if self.postponed.is_stale() else 0)
        self._outcome = 0
        self._channel.wait_for(self._apply(), partial(self._after_applying, then))

    def _apply(self) -> Future:
        """Publish, and settle unless that must wait for other nodes. Gives whether it must."""
        channel = self._channel
        if not self._is_small():
            return self._run(self._apply_in_steps())
        channel.connection.flow.budget.spend(self._puts)
        channel.scheduler.is_fanning_out = len(self.publishes) > _FEW_PUBLISHES
        while self.publishes:
            self._publish_next()
        channel.scheduler.is_fanning_out = False
        return resolved(True) if self._must_wait() else self._settle(True).returning(False)

    def _apply_in_steps(self) -> Steps:
        chores = self._channel.scheduler.chores
        while self.publishes:
            chores.count(self._publish_next())
            if not chores.may_go_on():
                yield None
        if self._must_wait():
            return True
        yield from self._settle_in_steps()
        return False

    def _is_small(self) -> bool:
        """Whether all that is left of it can be done at once."""
        postponed, cost_us = self.postponed, self._puts + len(self.postponed.hows)
        if cost_us > _SMALL_US or self._channel.deliveries.settler.unfinished() is not None:
            return False
        for delivery, how in zip(postponed.deliveries, postponed.hows, strict=True):
            if how != ACKNOWLEDGE and delivery.source.moves_on(delivery, how):
                cost_us += _MOVE_US
                if cost_us > _SMALL_US or delivery.source.fetch(delivery) is not None:
                    return False
        return True

    def _run(self, steps: Steps) -> Future:
        """One that stores nothing needs no batch to itself, and so delays no one's sync."""
        is_atomic = self._is_stored or self._settles_stored()
        return self._channel.deliveries.settler.run(steps, self.postponed.refusals, is_atomic)

    def _settles_stored(self) -> bool:
        return any(each.queue.stores_settlements() for each in self.postponed.sources)

    def _publish_next(self) -> int:
        """Returns what that has cost."""
        channel = self._channel
        message, summary, destinations, mandatory = self.publishes.popleft()
        receipt = channel.session.vhost.routing.publish(destinations, message, summary, True)
        if mandatory and not destinations and receipt is not NOT_SENT and not channel.is_closing:
            channel.publishing.send_back(message)
        self._outcome |= receipt.outcome
        pending = receipt.pending
        if pending is not None and not (self._pending and self._pending[-1] is pending):
            self._pending.append(pending)
        puts = max(1, len(destinations))
        self._puts -= puts
        return puts

    def _must_wait(self) -> bool:
        is_spread = any(each.queue.is_spread() for each in self.postponed.sources)
        return is_spread or len(self._pending) > 0 or self._outcome & (FAILED | REFUSED) != 0

    def _settle(self, is_small: bool) -> Future:
        if not is_small:
            return self._run(self._settle_in_steps())
        postponed = self.postponed
        while postponed.hows:
            how = postponed.hows[0]
            self._channel.deliveries.settle(postponed.pop(), how)
        return resolved()

    def _settle_in_steps(self) -> Steps:
        deliveries = self._channel.deliveries
        return deliveries.settler.settle_all(self.postponed, deliveries.settle, is_atomic=True)

    def _after_applying(self, then: Callable[[object], None], must_wait: bool) -> None:
        if not must_wait:
            self._finish(then, None)
            return
        channel, pending, self._pending = self._channel, self._pending, deque()
        elsewhere = channel.scheduler.chores.run(_outcome_of(pending), waits_for_disk=False)
        safe = all_of([channel.session.broker.catalog.all_synced(self._outcome), elsewhere])
        channel.wait_for(safe, partial(self._after_publishes, then))

    def _after_publishes(self, then: Callable[[object], None], outcome: int) -> None:
        _check(FAILED if self.postponed.is_stale() else outcome)
        self._outcome = outcome
        self._channel.wait_for(self._settle(self._is_small()), partial(self._finish, then))

    def _finish(self, then: Callable[[object], None], _result: object) -> None:
        channel = self._channel
        outcome = self._outcome | (FAILED if self.postponed.is_stale() else 0)
        is_stored = outcome & STORED != 0 or self._settles_stored()
        self._reset()
        _check(outcome)
        synced = channel.session.broker.catalog.all_synced() if is_stored else resolved()
        safe = all_of([*channel.deliveries.barriers(), synced])
        channel.wait_for(safe, lambda final: then(_check(final)))

    def rollback(self) -> Future:
        """If a commit is under way, that ends first, and this undoes what it has left."""
        return self._channel.deliveries.settler.run(self._undo(), {})

    def _undo(self) -> Steps:
        while self.publishes:
            self.publishes.pop()
            if len(self.publishes) % _STEP == _STEP - 1:
                yield None
        yield from self._channel.deliveries.restore(self.postponed)
        self._reset()

    def _reset(self) -> None:
        self.postponed.reset()
        self._puts, self._is_stored = 0, False
        self._channel.connection.flow.unfinished_bytes -= self._size_bytes
        self._size_bytes = 0


def _outcome_of(pending: deque[Future]) -> Steps:
    outcome = 0
    while pending:
        future = pending.popleft()
        if not future.is_ready or len(pending) % _STEP == _STEP - 1:
            yield future
        outcome |= future.value or 0
    return outcome


def _check(outcome: int) -> object:
    if outcome & FAILED:
        raise precondition_failed("partial tx completion: a queue's node could not be reached")
    if outcome & REFUSED:
        raise precondition_failed("partial tx completion: a full queue refused a message")
    return outcome
