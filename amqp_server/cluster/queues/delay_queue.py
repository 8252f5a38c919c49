"""The messages that wait in a durable delayed exchange, kept and mirrored as a queue's are.

Each such exchange has a `DelayQueue`, which no client can name. A publish that asks to wait goes to
its leader, like any other. The leader holds it among the queue's delayed messages, and routes it
when it is due.
"""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from amqp_server.broker.definitions import QueueDefinition
from amqp_server.broker.routing.delayed_messages import DelayedMessages
from amqp_server.broker.routing.delays import Delay
from amqp_server.broker.routing.receipts import FAILED
from amqp_server.broker.routing.waiting_room import WaitingRoom
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster.placement import CopyRule, Placement
from amqp_server.cluster.queues.leader_queue import LeaderQueue
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.replication.copies import Copy
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.properties import Summary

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
        super().__init__(roles, vhost, QueueDefinition(vhost.name, name, "quorum"), id, home)
        self.kind = "delays"

    def describe(self) -> str:
        return self.vhost.describe("delayed exchange", self.name)

    def key(self) -> list[object]:
        return ["delays", self.vhost.name, self.name]

    def rule(self) -> CopyRule:
        """As for a quorum queue, except that a cluster of one node can use it."""
        rule, known = super().rule(), self._roles.members.known.values()
        is_alone = len({member.name for member in known}) < rule.min_copies
        return rule._replace(min_copies=1) if is_alone else rule

    def delay(self) -> Delay:
        delay = self.vhost.exchanges[self.name].delay
        assert isinstance(delay, Delay)
        return delay

    def make_leader(self, copy: Copy) -> LeaderQueue:
        return DelayLeader(self._roles, self, copy)

    # Messages that wait on this node alone

    def has_unmirrored(self) -> bool:
        """Those that are set aside as damaged can't be moved, and don't count."""
        room = self.delay().waiting
        return room is not None and room.backlog.ready + room.backlog.out > room.backlog.damaged

    def take_in_unmirrored(self) -> None:
        """Move some of them. Those that are due are left to go in their order."""
        delay = self.delay()
        room = delay.waiting
        if room is None or self.would_fail():
            return
        backlog = room.backlog
        if not (backlog.ready or backlog.out):
            self.vhost.store.undefine(delayed_key(self.vhost_name, self.name))
            delay.drop_messages()
        while backlog.ready and backlog.due_ms > self.scheduler.now_ms:
            seq = backlog.first()
            try:
                it = backlog.read(seq) if room.has_room() else None
            except Unreadable:
                return
            if it is None:
                return
            backlog.take(seq, len(it.body))
            fields = [it.address, it.header, it.body, it.time_ms, it.notes, it.due_ms]
            fields += [backlog.is_durable(seq), backlog.may_repeat(seq)]
            future = Future()
            future.follow(partial(self._ask_to_hold, fields))
            future.when_ready(partial(_on_moved, delay, room, seq, it, future))
            if future.is_ready:
                return

    def _ask_to_hold(self, fields: list[Any]) -> Future:
        return self.failover.ask(lambda leader: leader.request("hold", fields))


class DelayLeader(LeaderQueue):
    """All its messages are in its waiting room."""

    def __init__(self, roles: Roles, queue: DelayQueue, copy: Copy) -> None:
        super().__init__(roles, queue, copy)
        self._delays = queue

    def _make_waiting_room(self, backlog: Backlog) -> WaitingRoom:
        return DelayedMessages(self._delays.vhost.routing, self.queue.name, backlog, True)

    def enqueue(self, message: Message, summary: Summary) -> bool:
        delayed, stored = self._delays.delay().prepare(message, summary)
        self.hold(delayed, stored, False)
        return stored

    def request(self, name: str, arguments: list[Any]) -> Future:
        if name != "hold":
            return super().request(name, arguments)
        address, header, body, time_ms, notes, due_ms, stored, may_repeat = arguments
        if self.queue.would_fail() or self.machine.is_leaving:
            return resolved(FAILED)
        self.hold(Message(address, header, body, time_ms, notes, due_ms), stored, may_repeat)
        return self.barrier()


def _on_moved(delay: Delay, room: WaitingRoom, seq: int, message: Message, future: Future) -> None:
    if delay.waiting is not room:  # the exchange has been deleted
        return
    if future.error is None and not future.value & FAILED:
        room.backlog.remove(seq, len(message.body), False)
    else:
        room.backlog.give_back(seq, len(message.body), message.due_ms, False)
        room.backlog.flag_redelivered(seq)  # the leader may have it all the same
    room.watch()
