"""The messages that wait in a delayed exchange, and their way to their queues when they are due.

In a cluster a queue may be unable to take them. They are then *blocked*: they stay where they are
stored, in a line for each set of queues, and hold up no others. Each second the first of a line is
tried again, and the rest follow once it has arrived. A blocked message is stored once more, with
the names of its queues, so that it reaches them also after an unbind and a change of leader.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
from functools import partial
from typing import Final

from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.forward_limits import RETRY_MS, count_copies, has_room_under_way
from amqp_server.broker.routing.notes import MAX_QUEUES_NOTED, Notes
from amqp_server.broker.routing.receipts import FAILED, NOT_SENT, when_safe
from amqp_server.broker.routing.routes import Routing
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future

_SENDER: Final = "(after its delay)"
_MAX_BLOCKED: Final = 100_000  # with more, no other is released until some have left

Route = tuple[Destination, ...]
_Blocked = tuple[int, int, int, int]  # due_ms, the seq that it came with, its seq now, its size


def _with_due_for(message: Message, names: list[str]) -> bytes:
    notes = Notes.of(message)
    notes.due_for = names
    return notes.encode()


class DelayedMessages(WaitingRoom):
    def __init__(
        self, routing: Routing, exchange: str, backlog: Backlog, is_mirrored: bool = False
    ) -> None:
        super().__init__(routing.services, backlog)
        self._routing = routing
        self._exchange = exchange
        self._is_mirrored = is_mirrored  # so no one batch of the journal covers a message's move
        self._lines: dict[Route, list[_Blocked]] = {}  # heaps
        self._first_seqs: dict[int, int] = {}  # of those that have left a line, by their seq now
        self._moving: dict[Route, bool] = {}  # lines to send from: all of it, or only the first
        self._blocked = self._blocked_bytes = 0
        self._unblocking: _Unblocking | None = None  # from the first blocked message on

    def has_room(self) -> bool:
        return self._blocked < _MAX_BLOCKED and self._can_send()

    def _can_send(self) -> bool:
        return has_room_under_way(self.backlog, self._blocked, self._blocked_bytes)

    def release(self, seq: int, message: Message, may_repeat: bool) -> None:
        destinations = self._route(message)
        route = tuple(destinations)
        if route in self._lines:
            self._block(route, seq, message, may_repeat)
        else:
            self._send(route, destinations, seq, message, may_repeat)

    def _route(self, message: Message) -> list[Destination]:
        routing = self._routing
        found = routing.route(routing.exchanges[self._exchange], message)
        names = Notes.of(message).due_for if message.notes else None
        if not names:
            return found
        noted = [routing.addressable.get(name.encode()) for name in names]
        return list(dict.fromkeys(found + [each for each in noted if each is not None]))

    def _send(
        self,
        route: Route,
        destinations: list[Destination],
        seq: int,
        due: Message,
        may_repeat: bool,
    ) -> None:
        routing = self._routing
        notes = _with_due_for(due, []) if due.notes else due.notes
        message = Message(due.address, due.header, due.body, self.scheduler.now_ms, notes)
        count_copies(self.scheduler.chores, message, len(destinations))
        # It may pass a length limit, because it is too late to tell the publisher of a full queue.
        receipt = routing.forward(destinations, message, may_repeat, True)
        if receipt is NOT_SENT:
            self._moving.pop(route, None)
            self._block(route, seq, due, may_repeat)
            return
        routing.show(routing.exchanges[self._exchange], message, destinations, _SENDER)
        if not destinations:
            routing.note_unroutable(routing.exchanges[self._exchange], message, _SENDER, False)
        if receipt.is_accepted_here() and not self._is_mirrored:
            self._on_arrived(route, seq, due)
        else:
            future = when_safe(receipt, routing.services.catalog)
            future.when_ready(partial(self._on_outcome, route, seq, due, future))

    def _on_outcome(self, route: Route, seq: int, message: Message, future: Future) -> None:
        if self.is_stopped:
            return
        if future.value & FAILED:
            self._moving.pop(route, None)
            self._block(route, seq, message, True)
        else:
            self._on_arrived(route, seq, message)
        self.watch()
        if self._moving and self._unblocking is not None:
            self.scheduler.chores.start(self._unblocking)

    def _on_arrived(self, route: Route, seq: int, message: Message) -> None:
        self.backlog.remove(seq, len(message.body), False)
        self._first_seqs.pop(seq, None)
        self._go_on(route)

    def _go_on(self, route: Route) -> None:
        """A line ends only once its last message is known to have arrived."""
        if self._lines.get(route):
            self._moving[route] = True
        else:
            self._lines.pop(route, None)
        self.watch()

    def _block(self, route: Route, seq: int, message: Message, may_repeat: bool) -> None:
        first_seq = self._first_seqs.pop(seq, seq)
        seq = self._note_route(route, seq, message)
        if may_repeat:
            self.backlog.flag_redelivered(seq)
        blocked = message.due_ms, first_seq, seq, len(message.body)
        heapq.heappush(self._lines.setdefault(route, []), blocked)
        self._blocked += 1
        self._blocked_bytes += len(message.body)
        if self._unblocking is None:
            self._unblocking = _Unblocking(self)
        self._unblocking.work_by(self.scheduler.now_ms + RETRY_MS)

    def _note_route(self, route: Route, seq: int, message: Message) -> int:
        """Return the seq under which it is out from now on."""
        names = [each.name for each in route[:MAX_QUEUES_NOTED] if each.kind == "queue"]
        if not names or Notes.of(message).due_for:
            return seq
        backlog, parts = self.backlog, (message.address, message.header, message.body)
        noted = Message(*parts, message.time_ms, _with_due_for(message, names))
        new_seq = backlog.put(noted, 0, backlog.is_durable(seq), message.due_ms)
        backlog.take(new_seq, len(message.body))
        backlog.remove(seq, len(message.body), False)
        return new_seq

    def _move_a_line(self) -> None:
        """Send its first message."""
        route = next(iter(self._moving))
        line = self._lines[route]
        _, first_seq, seq, body_bytes = line[0]
        try:
            message = self.backlog.read(seq)
        except Unreadable:
            if self.backlog.read_error is None:
                raise
            self._moving.pop(route, None)  # its reads are failing, and the other lines go on
            return
        heapq.heappop(line)
        self._blocked -= 1
        self._blocked_bytes -= body_bytes
        if self._moving.pop(route) and line:
            self._moving[route] = True  # behind the other lines
        if message is None:
            self.backlog.set_aside(seq, body_bytes)
            self._go_on(route)
        else:
            queues = self._routing.addressable  # those it was for when it fell due still get it
            due_for = [each for each in route if queues.get(each.name.encode()) is each]
            destinations = list(dict.fromkeys(self._route(message) + due_for))
            self._first_seqs[seq] = first_seq
            self._send(route, destinations, seq, message, self.backlog.may_repeat(seq))

    def stop(self) -> None:
        super().stop()
        if self._unblocking is not None:
            self._unblocking.stop()
            self._unblocking = None


class _Unblocking(BacklogChore):
    """Sends the blocked messages whose lines move, and tries each line again on its timer."""

    def __init__(self, room: DelayedMessages) -> None:
        super().__init__(room.services, room.backlog)
        self._room = room

    def has_more(self) -> bool:
        return len(self._room._moving) > 0 and self._room._can_send()

    def do_next(self) -> None:
        self._room._move_a_line()

    def on_timer(self) -> None:
        room = self._room
        room._moving = {route: False for route, line in room._lines.items() if line} | room._moving
        self.work()
        if room._lines:
            self.work_by(self.scheduler.now_ms + RETRY_MS)
