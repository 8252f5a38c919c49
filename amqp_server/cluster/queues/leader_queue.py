"""A queue while this node leads it: a `LocalQueue` on its copy, whose mirrors confirm with it."""

# Compiled with mypyc.

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.local import LocalQueue
from amqp_server.broker.routing.receipts import FAILED, FINAL, Receipt
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.queues.absent_consumers import AbsentConsumers
from amqp_server.cluster.queues.replicator import Replicator
from amqp_server.cluster.replication.copies import MESSAGES, OUTBOX, PUT, WAITING, Copy
from amqp_server.cluster.replication.replication import Records, Surroundings
from amqp_server.persistence.copying import flag_redelivered, reclaim
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of, resolved
from amqp_server.wire.errors import not_found
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.cluster.queues.host import Host
    from amqp_server.cluster.queues.queue import ClusterQueue
    from amqp_server.cluster.queues.roles import Roles

log: Final = logging.getLogger(__name__)


class LeaderQueue(LocalQueue):
    def __init__(self, roles: Roles, queue: ClusterQueue, copy: Copy) -> None:
        super().__init__(queue, copy.backlog(MESSAGES))
        self.failover = queue.failover
        self.hosts: dict[Host, None] = {}
        self.absent = AbsentConsumers(roles, queue)
        self.replicator = Replicator(roles, queue, copy)
        self.machine = self.replicator.machine
        self._copy = copy

    # Its time as the leader

    def start(self, is_taking_over: bool) -> None:
        queue, copy = self.queue, self._copy
        self._take_up_backlogs()
        if is_taking_over:
            for _, backlog in copy.present():
                flag_redelivered(backlog)
        elif copy.offline_since_ms is not None:
            queue.since_ms = copy.offline_since_ms
        queue.local, self.failover.leader, self.failover.trouble = self, self, None
        if is_taking_over:
            self.absent.call_roll()
        if queue.consumers.all:
            self._note_consumer()
        self.replicator.follow_machine()

    def _take_up_backlogs(self) -> None:
        self.take_up(self._copy.backlogs[OUTBOX], self._copy.backlogs[WAITING])
        self.replicator.set_taps()

    def serve(self) -> None:
        """Call this after the first review, which starts the mirrors' sessions."""
        self.queue.apply_policy(self.queue.policy)  # sets its timers
        self.failover.on_leading()
        self._dispatcher.offer()

    def review(self, around: Surroundings) -> None:
        self.replicator.review(around)
        if self.absent.review(around.live) and not self.queue.consumers.all:
            self._queue_expiry.renew()
            if self.queue.definition.auto_delete and self._copy.has_had_consumer:
                self._on_deserted()
        self._dispatcher.offer()
        if not self.failover.is_moving():
            for host in [each for each in self.hosts if each.has_bounced]:
                host.close()
            self.failover.unpark()

    def tick(self) -> None:
        self.absent.tick()
        self.replicator.tick()

    def close(self) -> None:
        super().close()
        self.queue.local = self.failover.leader = None
        self.absent.hand_over()
        self._copy.stop_numbering()
        for _, backlog in self._copy.present():
            backlog.tap = None
            reclaim(backlog)
        self.replicator.stop()
        for host in list(self.hosts):
            host.close()
        self.failover.on_leader_gone()

    def save(self) -> None:
        """The queue may have opened another backlog."""
        self._copy.backlogs = self.backlogs()
        self._copy.offline_since_ms = self.offline_since_ms()
        self._copy.save()
        self.replicator.set_taps()

    # What differs from a queue without mirrors

    def is_mirrored(self) -> bool:
        return self.replicator.is_recording

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        replicator = self.replicator
        if not replicator.is_recording:
            return super().publish(message, summary, past_limit)
        if not replicator.can_commit:
            return FINAL[FAILED]
        return Receipt(super().publish(message, summary, past_limit).outcome, replicator.safe())

    def barrier(self) -> Future:
        if self._upkeep.count_stalled():
            return self._when_caught_up(self._barrier_if_leading, False)
        return self._barrier()

    def _barrier_if_leading(self) -> Future:
        return resolved(FAILED) if self.is_closed else self._barrier()

    def _barrier(self) -> Future:
        return all_of([*self.queue.deletions(), self.replicator.safe()])

    def _after_purge(self, count: int) -> Future:
        return self.barrier().then(partial(self._purged, count))

    def _purged(self, count: int, outcome: int) -> Future:
        if outcome:
            raise not_found(f"the purge of {self.queue.describe()} has not reached all its copies")
        return resolved(count)

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        return self.barrier().then(partial(self._delete, if_unused, if_empty))

    def _delete(self, if_unused: bool, if_empty: bool, _outcome: int) -> Future:
        return super().delete(if_unused, if_empty)

    def _on_unused(self) -> None:
        if not self.absent.nodes:
            super()._on_unused()

    def subscribe(self, consumer: Consumer) -> Future:
        self._note_consumer()
        return super().subscribe(consumer)

    def _note_consumer(self) -> None:
        """The next leader must know whether an auto-delete queue with none is new or deserted."""
        if self.queue.definition.auto_delete and not self._copy.has_had_consumer:
            self._copy.has_had_consumer = True
            self.replicator.record_consumer()

    # What other nodes ask

    def settle_for_peer(self, delivery: Delivery, how: int) -> None:
        """That node can't tell what a rejection costs here, so it may send any number at once."""
        if not self.is_closed:
            self._settle(delivery, how, True)

    def request(self, name: str, arguments: list[Any]) -> Future:
        """Do what `RemoteQueue.request` asks for on another node."""
        if name == "move_in":
            address, header, body, notes = arguments
            return self.move_in(Message(address, header, body, self.queue.scheduler.now_ms, notes))
        if name == "delete":
            return self.delete(arguments[0], arguments[1])
        if name == "purge":
            return self.purge()
        if name == "redeclare":
            return self.redeclare()
        assert name == "barrier"
        return self.barrier()

    def adopt(self, peer: Peer, records: Records) -> Future:
        """Take in the messages that another copy offers. `ACCEPTED` once they are safe."""
        if self.is_closed:
            return resolved(FAILED)
        for record in records:
            self._copy.backlog(record[1])
        self._take_up_backlogs()
        taken: Records = []
        try:
            self._copy.adopt(records, taken)
        except Unreadable:
            readable = Future()
            self._services.stalls.when_any_readable(self._copy.backlogs, readable.resolve)
            return readable.then(lambda _: self.adopt(peer, records))
        finally:
            self._pass_on(taken, peer)
        return self.replicator.safe()

    def _pass_on(self, adopted: Records, peer: Peer) -> None:
        puts = [record for record in adopted if record[0] == PUT]
        if puts:
            what = "%s gets back %d messages that it lacked or couldn't read from node %s"
            log.warning(what, self.queue.describe(), len(puts), peer.name)
            self.replicator.send_adopted(adopted, sum([len(record[8]) for record in puts]))
            self.on_messages_added()
