"""A queue's consumers: how much each may hold, and whose turn it is to get the next message."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from mypy_extensions import mypyc_attr

from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue

MAX_CONSUMERS: Final = 65_535  # of one queue
MAX_PRIORITIES: Final = 256  # different ones among them


class SharedPrefetch:
    """The limit on all consumers of one channel together."""

    def __init__(self, ceiling: int = UNLIMITED) -> None:
        self.count = 0  # as the client has set it; with 0, the broker's `ceiling` applies
        self.limit = self._ceiling = ceiling
        self.held = 0
        self.members = 0  # counted only where the channel is on another node
        self.stalled = StalledConsumers()

    def is_full(self) -> bool:
        return self.limit <= self.held

    def set(self, count: int) -> None:
        self.count = count
        self.limit = count or self._ceiling


@mypyc_attr(allow_interpreted_subclasses=True)
class Consumer:
    """A subscription to a queue, as the queue sees it."""

    def __init__(
        self,
        queue: Queue,
        tag: str,
        no_ack: bool,
        exclusive: bool,
        arguments: Table,
        shared: SharedPrefetch,
    ) -> None:
        self.queue = queue
        self.tag = tag
        self.no_ack = no_ack
        self.exclusive = exclusive
        self.arguments = arguments
        priority = arguments.values.get("x-priority")
        self.priority = priority if isinstance(priority, int) else 0
        self.prefetch = 0
        self.shared = shared
        self.unacked = 0
        self.served_at = 0  # grows with each delivery, to order it among `StalledConsumers`
        self.is_active = False  # subscribed, and not standing by for a single active consumer
        self.in_line = False
        self.has_ended = False  # its channel may still hold deliveries of it
        self.served_ms = 0  # in a cluster, tells a new leader which one was the single active one

    def has_room(self) -> bool:
        """After saying no, call the queue's `wake` when that may have changed."""
        if 0 < self.prefetch <= self.unacked:
            return False
        if self.shared.is_full():  # as in RabbitMQ, this stops those without acks too
            self.shared.stalled.add(self)
            return False
        return True

    def count_delivered(self) -> None:
        self.unacked += 1
        self.shared.held += 1

    def count_settled(self) -> None:
        shared = self.shared
        self.unacked -= 1
        shared.held -= 1
        if shared.count or shared.held + 1 == shared.limit:
            shared.stalled.add(self)  # the room is for whichever consumer's turn it is
            self.queue.scheduler.soon(shared.stalled)
        else:
            self.queue.wake(self)

    def stop_waiting(self) -> None:
        """It is no longer subscribed."""
        self.has_ended = True
        self.shared.stalled.discard(self)

    def stop_receiving(self) -> None:
        """Its client has gone, and it will be cancelled soon."""

    def deliver(self, delivery: Delivery) -> None:
        raise NotImplementedError

    def cancelled(self) -> None:
        """The queue is gone."""
        raise NotImplementedError


def _served_at(consumer: Consumer) -> int:
    return consumer.served_at


class StalledConsumers(Job):
    """Consumers that wait for something they share. Whoever was served longest ago goes first."""

    def __init__(self) -> None:
        super().__init__()
        self._consumers: dict[Consumer, None] = {}

    def add(self, consumer: Consumer) -> None:
        self._consumers[consumer] = None

    def discard(self, consumer: Consumer) -> None:
        self._consumers.pop(consumer, None)

    def run(self) -> None:
        """Wake them all. Those that still have no room come back."""
        if self._consumers:
            consumers = sorted(self._consumers, key=_served_at)
            self._consumers.clear()
            for consumer in consumers:
                consumer.queue.wake(consumer)


class Line:
    """The consumers of one priority that may have room, served in turn."""

    def __init__(self, priority: int) -> None:
        self.priority = priority
        self.members = 0
        self.waiting: list[Consumer] = []
        self.turn = 0

    def join(self, consumer: Consumer) -> None:
        consumer.in_line = True
        self.waiting.insert(self.turn, consumer)
        self.turn += 1

    def leave(self, at: int) -> None:
        self.waiting.pop(at).in_line = False
        if at < self.turn:
            self.turn -= 1

    def take_turn(self) -> Consumer | None:
        while self.waiting:
            if self.turn >= len(self.waiting):
                self.turn = 0
            consumer = self.waiting[self.turn]
            if consumer.has_room():
                self.turn += 1
                return consumer
            self.leave(self.turn)
        return None


class Consumers:
    def __init__(self, is_single_active: bool, elects_by_priority: bool) -> None:
        self.all: dict[Consumer, None] = {}
        self.any_in_line = False
        self.single_active: Consumer | None = None
        self.is_election_held = False
        self._is_single_active = is_single_active
        self._elects_by_priority = elects_by_priority
        self._lines: list[Line] = []  # highest priority first
        self._by_priority: dict[int, dict[Consumer, None]] = {}  # each in order of arrival
        self._outranked = False  # the single active one hands over once it has settled all

    def check_room_for(self, exclusive: bool, subject: str) -> None:
        is_shared = len(self.all) > 0 or self._is_single_active
        if (exclusive and is_shared) or (self.all and next(iter(self.all)).exclusive):
            raise access_refused(f"{subject} in exclusive use")

    def check_limits(self, consumer: Consumer, subject: str) -> None:
        if len(self.all) >= MAX_CONSUMERS:
            raise precondition_failed(
                f"{subject} has {MAX_CONSUMERS} consumers, which is the limit"
            )
        if len(self._by_priority) >= MAX_PRIORITIES and consumer.priority not in self._by_priority:
            raise precondition_failed(
                f"the consumers of {subject} have {MAX_PRIORITIES} different "
                "priorities, which is the limit"
            )

    def add(self, consumer: Consumer) -> None:
        self.all[consumer] = None
        self._by_priority.setdefault(consumer.priority, {})[consumer] = None
        if self._is_single_active:
            self._elect()
        else:
            self._activate(consumer)

    def remove(self, consumer: Consumer) -> None:
        del self.all[consumer]
        del self._by_priority[consumer.priority][consumer]
        if not self._by_priority[consumer.priority]:
            del self._by_priority[consumer.priority]
        self._deactivate(consumer)
        if self._is_single_active:
            self._elect()

    def clear(self) -> None:
        """Their queue is gone."""
        self.all.clear()
        self._by_priority.clear()
        self._lines.clear()
        self.single_active, self.any_in_line, self._outranked = None, False, False

    def _elect(self) -> None:
        """Choose the single active consumer: the first, or in some types the first by priority."""
        if self.is_election_held:
            return
        best = sole = self.single_active
        if self.all and self._elects_by_priority:
            priority = max(self._by_priority)
            if best is None or priority > best.priority:
                best = next(iter(self._by_priority[priority]))
        elif self.all and best is None:
            best = next(iter(self.all))
        self._outranked = sole is not None and best is not sole and sole.unacked > 0
        if best is not None and best is not sole and not self._outranked:
            if sole is not None:
                self._deactivate(sole)
            self.single_active = best
            self._activate(best)

    def hold_election(self) -> None:
        """Have no single active consumer for now, because the last one may be on its way back."""
        self.is_election_held, self._outranked = True, False
        if self.single_active is not None:
            self._deactivate(self.single_active)

    def resume_election(self, last_active: Consumer | None) -> None:
        self.is_election_held = False
        if last_active is not None and last_active in self.all:
            self.single_active = last_active
            self._activate(last_active)
        self._elect()

    def _line_of(self, consumer: Consumer) -> Line:
        for line in self._lines:
            if line.priority == consumer.priority:
                return line
        line = Line(consumer.priority)
        self._lines.insert(sum([each.priority > line.priority for each in self._lines]), line)
        return line

    def _activate(self, consumer: Consumer) -> None:
        consumer.is_active = True
        self._line_of(consumer).members += 1
        self.line_up(consumer)

    def _deactivate(self, consumer: Consumer) -> None:
        if not consumer.is_active:
            return
        consumer.is_active = False
        self.single_active = None
        line = self._line_of(consumer)
        if consumer.in_line:
            line.leave(line.waiting.index(consumer))
        line.members -= 1
        if not line.members:
            self._lines.remove(line)

    def line_up(self, consumer: Consumer) -> None:
        """This consumer may have room again."""
        if self._outranked:
            self._elect()
        if consumer.is_active and not consumer.in_line:
            self._line_of(consumer).join(consumer)
            self.any_in_line = True

    def take_turn(self) -> Consumer | None:
        """The next consumer that has room. Those that have none leave the line."""
        if self._outranked:
            return None
        for line in self._lines:
            consumer = line.take_turn()
            if consumer is not None:
                return consumer
        self.any_in_line = False
        return None
