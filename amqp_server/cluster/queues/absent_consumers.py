"""Account for the consumers on other nodes while their way to the leader is being made again.

A link has broken, or the leader has changed. Those consumers have not left, so the queue must not
be deleted as unused, and if one was the single active consumer, no other may take its place.
"""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Final

from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.cluster.links.messages import ROLL_CALL
from amqp_server.cluster.links.peers import Peer
from amqp_server.runtime.future import Future

if TYPE_CHECKING:
    from amqp_server.cluster.queues.queue import ClusterQueue
    from amqp_server.cluster.queues.roles import Roles

_RETURN_TICKS: Final = 40  # for consumers that were cut off; their own node gives up sooner


class AbsentConsumers:
    def __init__(self, roles: Roles, queue: ClusterQueue) -> None:
        self.nodes: dict[str, int] = {}  # the incarnations that have some, or may have
        self._roles = roles
        self._queue = queue
        self._must_check_use = False
        self._ticks = 0
        self._held_ticks = 0
        self._active: Consumer | None = None  # of those that are here, the last to have been served
        self._active_ms = 0

    def _matters(self) -> bool:
        queue, settings = self._queue, self._queue.settings
        can_expire = queue.definition.auto_delete or settings.expires_ms != UNLIMITED
        return can_expire or settings.single_active_consumer

    def call_roll(self) -> None:
        """This node has begun to lead, and doesn't know who consumes."""
        roles, queue = self._roles, self._queue
        if not self._matters():
            return
        self._hold()
        for consumer in queue.consumers.all:
            self._consider(consumer, consumer.served_ms)
        self._must_check_use = True
        for disk, incarnation in roles.present(queue).items():
            if disk != roles.members.me.disk:
                self.nodes[disk] = incarnation
            if disk in roles.peers.linked:
                call = roles.peers.linked[disk].call([ROLL_CALL, queue.id], [])
                call.when_ready(partial(self._on_roll_call, disk, call))

    def _on_roll_call(self, disk: str, call: Future) -> None:
        if call.value is False:
            self.nodes.pop(disk, None)
            self._roles.review_soon(self._queue)

    def on_cut_off(self, peer: Peer, had_active_one: bool) -> None:
        if self._matters():
            self.nodes[peer.disk], self._ticks, self._must_check_use = peer.incarnation, 0, True
            if had_active_one:
                self._hold()
            self._roles.review_soon(self._queue)

    def _hold(self) -> None:
        if self._queue.settings.single_active_consumer:
            self._queue.consumers.hold_election()
            self._held_ticks = 0

    def _consider(self, consumer: Consumer, served_ms: int) -> None:
        if self._queue.consumers.is_election_held and served_ms > self._active_ms:
            self._active, self._active_ms = consumer, served_ms

    def on_subscribed(self, peer: Peer, consumer: Consumer, served_ms: int) -> None:
        self._consider(consumer, served_ms)
        if self.nodes.pop(peer.disk, None) is not None:
            self._roles.review_soon(self._queue)

    def tick(self) -> None:
        """No time counts while such a node runs and has no link. A restart ends its consumers."""
        live, linked = self._roles.members.incarnations, self._roles.peers.linked
        nodes = {disk: run for disk, run in self.nodes.items() if live.get(disk, run) == run}
        is_cut_off = any(disk in live and disk not in linked for disk in nodes)
        self._ticks = 0 if is_cut_off or not nodes else self._ticks + 1
        self._held_ticks += 1
        self.nodes = nodes if self._ticks <= _RETURN_TICKS else {}

    def review(self, present: dict[str, int]) -> bool:
        """Say whether the last absent consumer has just been accounted for."""
        queue = self._queue
        if queue.consumers.is_election_held:
            may_return = any(present.get(disk) == run for disk, run in self.nodes.items())
            if not may_return or self._held_ticks > _RETURN_TICKS:
                queue.consumers.resume_election(self._active)
                self._active, self._active_ms = None, 0
        is_over = self._must_check_use and not self.nodes
        self._must_check_use = self._must_check_use and not is_over
        return is_over

    def hand_over(self) -> None:
        """This node is ceasing to lead, and may have the consumer that must stay active."""
        consumers = self._queue.consumers
        if consumers.single_active is not None:
            consumers.single_active.served_ms = self._queue.scheduler.now_ms
        if consumers.is_election_held:
            consumers.resume_election(None)
