"""A queue as every node of a cluster has it. One node *leads* it, and holds its messages."""

# Compiled with mypyc.

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from amqp_server.broker.definitions import QueueDefinition, Stored
from amqp_server.broker.policies import Policy
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.types import QUEUE_TYPES
from amqp_server.broker.routing.receipts import ACCEPTED, FAILED, FINAL, Receipt
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster.placement import HUNG, CopyRule, Placement, copies_wanted, copy_rule
from amqp_server.cluster.queues.failover import Failover
from amqp_server.cluster.queues.leader_queue import LeaderQueue
from amqp_server.cluster.replication.copies import Copy
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.scheduler import Callback
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.cluster.queues.roles import Roles


def shared_form(
    definition: QueueDefinition, id: str, home: Placement, owner: list[str] | None = None
) -> Stored:
    """What etcd holds for a queue. An exclusive one's `owner` is a client and its user."""
    return {"id": id, "home": home} | definition.encode() | {"owner": owner}


def _seek_none() -> None:
    """A deleted queue needs no leader."""


class ClusterQueue(Queue):
    def __init__(
        self,
        roles: Roles,
        vhost: VirtualHost,
        definition: QueueDefinition,
        id: str,
        home: Placement,
    ) -> None:
        super().__init__(vhost.queue_context, definition, QUEUE_TYPES[definition.type])
        self.vhost = vhost
        self.id = id  # a queue that is declared again has another
        self.home = home  # its first placement
        self.placement = home
        self.is_new = False  # just declared here, and to be placed once its policy is known
        self.failover = Failover(self, partial(roles.review_soon, self))
        self.backend = self.failover
        self._roles = roles

    def key(self) -> list[object]:
        return self.definition.key()

    def rule(self) -> CopyRule:
        if self.owner is not None:
            return CopyRule()
        policy = {} if self.policy is None else self.policy.definition
        return copy_rule(self.type.is_replicated, self.definition.arguments.values, policy)

    def copies_wanted(self) -> int:
        return copies_wanted(self.rule(), self._roles.members.known)

    def lacks_quorum(self) -> bool:
        """Whether it needs several copies to confirm, and too few of its in-sync ones can write."""
        if not self.type.is_replicated:
            return False
        needed, live = self.rule().min_copies, self._roles.members.live
        here = self.placement.in_sync.keys() & self._roles.present(self).keys()
        able = [disk for disk in here if disk in live and live[disk].disk_state != HUNG]
        return needed > 1 and len(able) < needed

    def make_leader(self, copy: Copy) -> LeaderQueue:
        return LeaderQueue(self._roles, self, copy)

    def apply_policy(self, policy: Policy | None) -> None:
        super().apply_policy(policy)
        if self.is_new:
            self.is_new = False
            self._roles.place_new(self)
        self._roles.review_soon(self)

    def save(self) -> None:
        super().save()
        owner = None if self.owner is None else [self.owner.client, self.owner.user_name]
        self.vhost.catalog.define(
            self.key(), shared_form(self.definition, self.id, self.home, owner)
        )

    def is_down(self) -> bool:
        return self.failover.trouble is not None

    def would_fail(self) -> bool:
        leader = self.failover.leader
        return self.is_down() or (leader is not None and not leader.replicator.can_commit)

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        if not self.is_deleted:
            return self.failover.publish(message, summary, past_limit)
        if self.id in self._roles.queues:  # the deletion was undone, and its successor lacks this
            return FINAL[FAILED]
        return Receipt(ACCEPTED, self.vhost.catalog.undecided)

    def subscribe(self, consumer: Consumer) -> Future:
        if self.is_down() and self.local is None:  # a leader that is stuck still delivers
            raise self.failover.unavailable()
        return super().subscribe(consumer)

    def _drop_messages(self) -> None:
        """The copy goes only once the deletion is in the log."""
        self._roles.on_deleted(self)
        self.failover.on_deleted()
        self.scheduler.soon(Callback(lambda: all_of(self.deletions()).when_ready(self._let_go)))

    def _let_go(self) -> None:
        """End the cycle with its failover, once no barrier has its deletion to wait for."""
        stand_in = Queue(self.context, self.definition, self.type)
        stand_in.on_deleted()
        self.backend = self.failover = Failover(stand_in, _seek_none)
