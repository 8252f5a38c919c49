"""The messages that wait in a durable delayed exchange, kept and mirrored as a queue's are.

Each such exchange has a `DelayQueue`, which no client can name. A publish that asks to wait goes to
its leader, like any other. The leader holds it among the queue's delayed messages, and routes it
when it is due.
"""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from amqp_server.broker.routing.delays import DelayedMessages, start_delay
from amqp_server.broker.routing.destination import ACCEPTED, FAILED, STORED
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.routing.forward_limits import has_room_under_way
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster.placement import CopyRule, Placement, copy_rule
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import NO_ARGUMENTS

if TYPE_CHECKING:
    from amqp_server.cluster.queues.roles import Roles


def delayed_key(vhost: object, exchange: object) -> list[object]:
    """Under this, a node keeps the id of delayed messages that have yet to be mirrored.

    It has those from its time as a single node, or from a release that didn't mirror them.
    """
    return ["delayed", vhost, exchange]


class DelayQueue(ClusterQueue):
    def __init__(
        self, roles: Roles, vhost: VirtualHost, name: str, id: str, home: Placement
    ) -> None:
        super().__init__(roles, vhost, name, "quorum", True, False, NO_ARGUMENTS, id, home)
        self.kind = "delays"

    def describe(self) -> str:
        return self.vhost.describe("delayed exchange", self.name)

    def storage_key(self) -> list[object]:
        return ["delays", self.vhost.name, self.name]

    def rule(self) -> CopyRule:
        """As for a quorum queue, except that a cluster of one node can use it."""
        rule, known = copy_rule(self.type, {}, {}), self._roles.members.known.values()
        is_alone = len({member.name for member in known}) < rule.min_copies
        return rule._replace(min_copies=1) if is_alone else rule

    def _exchange(self) -> Exchange:
        return self.vhost.exchanges[self.name]

    def make_waiting_room(self, backlog: Backlog) -> WaitingRoom:
        return DelayedMessages(self._exchange(), backlog, is_mirrored=True)

    def accept(self, message: Message, summary: Summary) -> int:
        delayed, stored = start_delay(self._exchange(), message, summary)
        return self._hold(delayed, stored)

    def _hold(self, message: Message, stored: bool) -> int:
        waiting = self.waiting
        if waiting is None:
            waiting = self.waiting = self.make_waiting_room(self.vhost.store.open_backlog(True))
            self.save()
        waiting.add(message, stored, message.due_ms)
        return STORED if stored else ACCEPTED

    # Messages that wait on this node alone

    def has_unmirrored(self) -> bool:
        return self._exchange().waiting is not None

    def take_in_unmirrored(self) -> None:
        """Move some of them. Those that are due are left to go in their order."""
        exchange = self._exchange()
        room = exchange.waiting
        if room is None or self.is_down():
            return
        backlog = room.backlog
        if not (backlog.ready or backlog.out):
            room.stop()
            exchange.waiting = None
            self.vhost.store.undefine(delayed_key(self.vhost.name, self.name))
            self.vhost.store.drop_backlog(backlog)
        while backlog.ready and backlog.due_ms > self.scheduler.now_ms:
            seq = backlog.first()
            try:
                it = backlog.read(seq) if has_room_under_way(backlog) else None
            except Unreadable:
                return
            if it is None:
                return
            backlog.take(seq, len(it.body))
            fields = [it.address, it.header, it.body, it.time_ms, it.notes, it.due_ms]
            future = Future()
            future.follow(partial(self.ask, "hold", [*fields, backlog.is_durable(seq)]))
            future.when_ready(partial(_on_moved, exchange, room, seq, it, future))
            if future.is_ready:
                return

    def answer_here(self, name: str, arguments: list[Any]) -> Future:
        if name != "hold":
            return super().answer_here(name, arguments)
        address, header, body, time_ms, notes, due_ms, stored = arguments
        self._hold(Message(address, header, body, time_ms, notes, due_ms), stored)
        return self.barrier()


def _on_moved(
    exchange: Exchange, room: WaitingRoom, seq: int, message: Message, future: Future
) -> None:
    if exchange.vhost.exchanges.get(exchange.name) is not exchange:
        return
    if future.error is None and not future.value & FAILED:
        room.backlog.remove(seq, len(message.body), False)
    else:
        room.backlog.give_back(seq, len(message.body), message.due_ms, False)
    room.watch()
