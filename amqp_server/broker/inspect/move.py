"""Move ready messages to another queue, or dead letters back to the queue that they died in.

A message leaves one queue and joins the other within a turn, so a crash can't split the two.
Where either is on other nodes too, it leaves only once the target has it safe, and may repeat.
One that stays is only read: its place and its `redelivered` flag are untouched.
"""

from collections import Counter
from contextlib import suppress
from functools import partial

from amqp_server.broker.inspect.scan import Scan
from amqp_server.broker.queues.backend import UNSENT, Delivery
from amqp_server.broker.queues.local import LocalQueue
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.deaths import notes_after_move
from amqp_server.broker.routing.forward_limits import count_copies
from amqp_server.broker.routing.receipts import FAILED, REFUSED
from amqp_server.broker.session import Session
from amqp_server.exchanges.headers import comparable, facts_of
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import AmqpError, ChannelError, precondition_failed
from amqp_server.wire.frames import join_address
from amqp_server.wire.properties import Properties, Summary
from amqp_server.wire.tables import decode_field, to_bytes

_LOOK_US = 2


def _last_death(message: Message) -> tuple[str, bytes]:
    """The queue that it last died in, and the address that it had there."""
    match decode_field(Properties(message.header).header_fields().get(b"x-death", b"V")):
        case [{"queue": str(queue), "exchange": str(exchange), "routing-keys": [str(key), *_]}, *_]:
            with suppress(AmqpError):
                return queue, join_address(to_bytes(exchange), to_bytes(key))
    raise precondition_failed("no x-death header says where it died")


class Move:
    """Without `target`, a redrive. Call `step` until `is_over`."""

    def __init__(
        self,
        session: Session,
        source: LocalQueue,
        target: Queue | None,
        scan: Scan,
        headers: dict[str, object],
        limit: int,
        dry_run: bool,
    ) -> None:
        if target is source.queue:
            raise precondition_failed("a queue can't be moved into itself")
        self.examined = 0
        self.moved: Counter[str] = Counter()  # by target
        self.stuck: Counter[str] = Counter()  # dead letters with no way back, by reason
        self.stopped: str | None = None  # why it ended early
        self._session = session
        self._source = source
        self._target = target
        self._scan = scan
        self._wanted = {(name, comparable(value)) for name, value in headers.items()}
        self._limit = limit
        self._dry_run = dry_run
        self._under_way: list[Future] = []

    def is_over(self) -> bool:
        return self.stopped is not None or not self._limit or not self._scan.spans

    def step(self) -> Future:
        """Do one turn's share. The future is ready when no message is between two queues."""
        self._under_way = []
        queue = self._source.queue
        try:
            queue.require_existing()
            if self._source.is_closed:
                raise precondition_failed(f"the leader of {queue.describe()} has changed")
            self._step()
        except ChannelError as error:
            self.stopped = error.detail
        except Unreadable as error:
            readable = self._session.broker.stalls.readable(self._source.backlog)
            self._under_way.append(readable.then(partial(self._after_stall, str(error))))
        return all_of(self._under_way)

    def _after_stall(self, problem: str, is_readable: bool) -> Future:
        if not is_readable:
            self.stopped = problem
        return resolved()

    def _step(self) -> None:
        chores = self._source.queue.scheduler.chores
        for seq, message in self._scan.next_page():
            if self._is_wanted(message):
                self._move(seq, message)
            self.examined += 1
            chores.count(_LOOK_US)
            count_copies(chores, message, 1)
            if self.is_over() or not chores.may_go_on():
                return

    def _is_wanted(self, message: Message) -> bool:
        queue = self._source.queue
        if message.due_ms < queue.scheduler.now_ms and not queue.definition.is_recovered():
            return False  # its expiry is on its way
        if not self._wanted:
            return True
        headers = Properties(message.header).get("headers")
        return isinstance(headers, dict) and self._wanted <= facts_of(headers)

    def _move(self, seq: int, message: Message) -> None:
        try:
            target, address = self._destination(message)
        except ChannelError as error:
            self.stuck[error.detail] += 1
            return
        now_ms, notes = target.scheduler.now_ms, notes_after_move(message)
        moved = Message(address, message.header, message.body, now_ms, notes)
        local = target.local
        if self._dry_run:
            self.moved[target.name] += 1
        elif self._source.is_mirrored() or target.is_spread() or not isinstance(local, LocalQueue):
            self._send(Delivery(self._source, seq, message, False), target, moved)
        else:
            local.require_room(moved)
            local.enqueue(moved, Summary(moved.header))
            self._source.backlog.take(seq, len(moved.body))
            self._source.backlog.remove(seq, len(moved.body), False)
            self.moved[target.name] += 1
        self._limit -= 1

    def _send(self, delivery: Delivery, target: Queue, moved: Message) -> None:
        self._source.backlog.take(delivery.seq, delivery.body_bytes)
        future = Future()
        future.follow(partial(target.backend.move_in, moved))
        future.when_ready(partial(self._on_outcome, delivery, target, future))
        self._under_way.append(future)

    def _on_outcome(self, delivery: Delivery, target: Queue, future: Future) -> None:
        source = self._source
        if future.error is None and not future.value & (FAILED | REFUSED):
            self.moved[target.name] += 1
            if not source.is_closed:
                source.backlog.remove(delivery.seq, delivery.body_bytes, False)
            return
        unsafe = f"{target.describe()} could not make a message safe"
        self.stopped = unsafe if future.error is None else future.error.detail
        delivery.settle(UNSENT)

    def _destination(self, message: Message) -> tuple[Queue, bytes]:
        if self._target is not None:
            return self._target, message.address
        name, address = _last_death(message)
        if name == self._source.queue.name:
            raise precondition_failed("it died in this same queue")
        return self._session.queue(name, "write"), address
