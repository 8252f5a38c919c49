"""Choose which consumer of a queue gets the next message, and deliver."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from mypy_extensions import mypyc_attr

from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import NEVER, Message
from amqp_server.runtime.scheduler import CHORE_MESSAGES, Job
from amqp_server.wire.errors import access_refused, precondition_failed
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.broker.queues.queue import Queue

MAX_CONSUMERS: Final = 65_535  # of one queue
MAX_PRIORITIES: Final = 256  # different ones among them


@mypyc_attr(acyclic=True)
class Delivery:
    """A message that is out of its queue until `ack`, `reject` or `requeue` settles it."""

    def __init__(self, queue: Queue, seq: int, message: Message, redelivered: bool) -> None:
        self.queue = queue
        self.term = queue.term
        self.seq = seq
        self.body_bytes = len(message.body)
        self.due_ms = message.due_ms
        self.redelivered = redelivered
        self.time_ms = queue.scheduler.now_ms
        self.consumer: Consumer | None = None
        self.deadline_ms = NEVER  # for its acknowledgement
        self.tag = 0  # its number on the channel that holds it
        self._message: Message | None = message

    def hand_over(self) -> Message:
        """The message, once. From then on only the queue holds it, and may page it out."""
        message, self._message = self._message, None
        assert message is not None
        return message


class Consumer:
    """A subscription to a queue, as the queue sees it."""

    def __init__(
        self, queue: Queue, tag: str, no_ack: bool, exclusive: bool, arguments: Table
    ) -> None:
        self.queue = queue
        self.tag = tag
        self.no_ack = no_ack
        self.exclusive = exclusive
        self.arguments = arguments
        priority = arguments.values.get("x-priority")
        self.priority = priority if isinstance(priority, int) else 0
        self.prefetch = 0
        self.unacked = 0
        self.is_active = False  # subscribed, and not standing by for a single active consumer
        self.in_line = False

    def has_room(self) -> bool:
        """After saying no, call the queue's `consumers.wake` when that may have changed."""
        raise NotImplementedError

    def shared_limit(self) -> tuple[int, int]:
        """A number for its channel, and how much all consumers there may hold; 0 is no limit."""
        return 0, 0

    def is_at_shared_limit(self) -> bool:
        return False

    def deliver(self, delivery: Delivery) -> None:
        raise NotImplementedError

    def cancelled(self) -> None:
        """The queue is gone."""
        raise NotImplementedError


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

    def next(self) -> Consumer | None:
        while self.waiting:
            if self.turn >= len(self.waiting):
                self.turn = 0
            consumer = self.waiting[self.turn]
            if consumer.has_room():
                self.turn += 1
                return consumer
            self.leave(self.turn)
        return None


class Consumers(Job):
    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self.all: dict[Consumer, None] = {}
        self.any_in_line = False
        self._queue = queue
        self._lines: list[Line] = []  # highest priority first
        self._by_priority: dict[int, dict[Consumer, None]] = {}  # each in order of arrival
        self._sole: Consumer | None = None  # the single active consumer
        self._outranked = False  # it hands over once it has settled what it holds

    def check_room_for(self, exclusive: bool) -> None:
        is_shared = len(self.all) > 0 or self._queue.settings.single_active_consumer
        if (exclusive and is_shared) or (self.all and next(iter(self.all)).exclusive):
            raise access_refused(f"{self._queue.describe()} in exclusive use")

    def check_limits(self, consumer: Consumer) -> None:
        if len(self.all) >= MAX_CONSUMERS:
            raise precondition_failed(
                f"{self._queue.describe()} has {MAX_CONSUMERS} consumers, which is the limit"
            )
        if len(self._by_priority) >= MAX_PRIORITIES and consumer.priority not in self._by_priority:
            raise precondition_failed(
                f"the consumers of {self._queue.describe()} have {MAX_PRIORITIES} different "
                "priorities, which is the limit"
            )

    def add(self, consumer: Consumer) -> None:
        self.all[consumer] = None
        self._by_priority.setdefault(consumer.priority, {})[consumer] = None
        if self._queue.settings.single_active_consumer:
            self._elect()
        else:
            self._activate(consumer)

    def remove(self, consumer: Consumer) -> None:
        del self.all[consumer]
        del self._by_priority[consumer.priority][consumer]
        if not self._by_priority[consumer.priority]:
            del self._by_priority[consumer.priority]
        self._deactivate(consumer)
        if self._queue.settings.single_active_consumer:
            self._elect()

    def _elect(self) -> None:
        """The first consumer is the single active one; in a quorum queue, the first by priority."""
        best = sole = self._sole
        if self.all and self._queue.is_quorum:
            priority = max(self._by_priority)
            if best is None or priority > best.priority:
                best = next(iter(self._by_priority[priority]))
        elif self.all and best is None:
            best = next(iter(self.all))
        self._outranked = sole is not None and best is not sole and sole.unacked > 0
        if best is not None and best is not sole and not self._outranked:
            if sole is not None:
                self._deactivate(sole)
            self._sole = best
            self._activate(best)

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
        self.wake(consumer)

    def _deactivate(self, consumer: Consumer) -> None:
        if not consumer.is_active:
            return
        consumer.is_active = False
        self._sole = None
        line = self._line_of(consumer)
        if consumer.in_line:
            line.leave(line.waiting.index(consumer))
        line.members -= 1
        if not line.members:
            self._lines.remove(line)

    def wake(self, consumer: Consumer) -> None:
        """This consumer may have room again."""
        if self._outranked:
            self._elect()
        if consumer.is_active and not consumer.in_line:
            self._line_of(consumer).join(consumer)
            self.any_in_line = True
        self.offer()

    def offer(self) -> None:
        """Deliver at the end of the turn, if there may be something to deliver."""
        if self.any_in_line and self._queue.backlog.ready:
            self._queue.scheduler.soon(self)

    def _next(self) -> Consumer | None:
        if self._outranked:
            return None
        for line in self._lines:
            consumer = line.next()
            if consumer is not None:
                return consumer
        self.any_in_line = False
        return None

    def run(self) -> None:
        queue = self._queue
        if queue.limit.must_trim:
            queue.limit.trim(CHORE_MESSAGES)
        while queue.backlog.ready:
            consumer = self._next()
            if consumer is None:
                return
            try:
                delivery = queue.take()
            except Unreadable:
                queue.when_readable(self.offer)
                return
            if delivery is None:  # a long run of expired messages; their sweep offers again
                return
            delivery.consumer = consumer
            consumer.deliver(delivery)
