"""The messages that wait in a delayed exchange, and their way to their queues when they are due.

In a cluster a queue may be unable to take them. They are then *blocked*: they stay where they are
stored, in a line for each set of queues, and hold up no others. Each second the first of a line is
tried again, and the rest follow once it has arrived.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
from functools import partial
from typing import Final

from amqp_server.broker.routing.backlog_chore import BacklogChore
from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.forward_limits import RETRY_MS, count_copies, has_room_under_way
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


class DelayedMessages(WaitingRoom):
    def __init__(
        self, routing: Routing, exchange: str, backlog: Backlog, is_mirrored: bool = False
    ) -> None:
        super().__init__(routing.services, backlog)
        self._routing = routing
        self._exchange = exchange
        self._is_mirrored = is_mirrored  # so no one batch of the journal covers a message's move
        self._lines: dict[Route, list[tuple[int, int, int]]] = {}  # heaps of due_ms, seq and size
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
        return self._routing.route(self._routing.exchanges[self._exchange], message)

    def _send(
        self,
        route: Route,
        destinations: list[Destination],
        seq: int,
        due: Message,
        may_repeat: bool,
    ) -> None:
        routing = self._routing
        message = Message(due.address, due.header, due.body, self.scheduler.now_ms, due.notes)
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
        self._go_on(route)

    def _go_on(self, route: Route) -> None:
        """A line ends only once its last message is known to have arrived."""
        if self._lines.get(route):
            self._moving[route] = True
        else:
            self._lines.pop(route, None)
        self.watch()

    def _block(self, route: Route, seq: int, message: Message, may_repeat: bool) -> None:
        if may_repeat:
            self.backlog.flag_redelivered(seq)
        heapq.heappush(self._lines.setdefault(route, []), (message.due_ms, seq, len(message.body)))
        self._blocked += 1
        self._blocked_bytes += len(message.body)
        if self._unblocking is None:
            self._unblocking = _Unblocking(self)
        self._unblocking.work_by(self.scheduler.now_ms + RETRY_MS)

    def _move_a_line(self) -> None:
        """Send its first message."""
        route = next(iter(self._moving))
        line = self._lines[route]
        _, seq, body_bytes = line[0]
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
