"""This node's queues and copies, and the events that can change its role for a queue.

After each such event, `review.py` works the role out anew, whatever it was that changed. Queues
with something under way are *watched*, and get a review at each tick; the others cost nothing.
"""

from __future__ import annotations

import itertools
import logging
import secrets
from collections.abc import Callable
from typing import Final, cast

import msgpack

from amqp_server.broker.broker import Broker
from amqp_server.broker.definitions import QueueDefinition, describe
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.vhost import VirtualHost
from amqp_server.cluster import placement as placing
from amqp_server.cluster.etcd.cluster_state import QUEUE_KINDS, heir_of
from amqp_server.cluster.links.messages import PLACEMENT
from amqp_server.cluster.links.peers import Peer, Peers
from amqp_server.cluster.membership.members import Membership
from amqp_server.cluster.placement import Member, Placement, Suspect
from amqp_server.cluster.queues.delay_queue import DelayQueue
from amqp_server.cluster.queues.mirrors import Mirrors
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.queues.remote_queue import RemoteQueue
from amqp_server.cluster.replication import tombstones
from amqp_server.cluster.replication.copies import Copy
from amqp_server.cluster.replication.proposals import Proposals
from amqp_server.runtime.scheduler import Callback, Timer

log: Final = logging.getLogger(__name__)

TICKS_PER_S: Final = 4
_ROUND_TICKS: Final = 20  # between two looks at every copy


def _describe(key: bytes | None) -> str:
    if key is None:
        return "an unknown queue"
    kind, vhost, name = msgpack.unpackb(key)
    return describe("delayed exchange" if kind == "delays" else kind, name, vhost)


class Roles:
    def __init__(
        self,
        broker: Broker,
        members: Membership,
        peers: Peers,
        definitions: dict[bytes, bytes],
        proposals: Proposals,
        review: Callable[[Roles, ClusterQueue], None],
    ) -> None:
        self.members = members
        self.peers = peers
        self.proposals = proposals
        self.queues: dict[str, ClusterQueue] = {}  # by id; only those that are in the log
        self.delays: dict[tuple[str, str], DelayQueue] = {}  # by virtual host and exchange
        self.copies: dict[str, Copy] = {}
        self.watched: dict[ClusterQueue, None] = {}
        self.mirrors = Mirrors(self)
        self.tombstones = tombstones.Tombstones(definitions)
        # Takes over a copy whose queue has ended, given its deleted messages and what it was of.
        self.on_orphan: Callable[[Copy, tombstones.SeenSpans, str], None] = lambda *_: None
        self.is_open = False  # this node has joined, and has not begun to stop
        self.gone: Suspect | None = None  # a node that has evidently died, and still has its lease
        self.session_numbers = itertools.count(1)  # shared by all the queues that it leads
        # Proposals for queues whose deletion may yet be undone. They may still take effect.
        self.unsettled: dict[str, Placement] = {}
        self._broker = broker
        self._definitions = definitions
        self._review = review
        self._ids: dict[bytes, str] = {}  # by the key of the definition
        self._due: dict[ClusterQueue, None] = {}
        self._reviewing = Callback(self._review_due)
        self._ticks = 0

    # Queues and copies

    def new_queue(self, vhost: VirtualHost, definition: QueueDefinition) -> ClusterQueue:
        queue = ClusterQueue(self, vhost, definition, *self._new_identity())
        queue.is_new = True
        return queue

    def _new_identity(self) -> tuple[str, Placement]:
        me = self.members.me
        return secrets.token_hex(12), Placement(0, 0, me.disk, {me.disk: me.incarnation})

    def add_delays(self, vhost: VirtualHost, name: str) -> None:
        """Under the lock: give a delayed exchange its queue, unless it has one."""
        if (vhost.name, name) not in self.delays:
            queue = DelayQueue(self, vhost, name, *self._new_identity())
            self.delays[vhost.name, name] = queue
            self.place_new(queue)
            queue.save()

    def delete_delays(self, vhost: str, name: str) -> None:
        queue = self.delays.pop((vhost, name), None)
        if queue is not None:
            self._broker.catalog.undefine(queue.key())
            queue.on_deleted()

    def has_exchange(self, vhost: str, name: str) -> bool:
        return vhost in self._broker.vhosts and name in self._broker.vhosts[vhost].exchanges

    def place_new(self, queue: ClusterQueue) -> None:
        """A new queue is empty, so its mirrors are in sync from the start."""
        me, usable, rule = self.members.me, self.usable(), queue.rule()
        home = me if queue.owner else placing.home_for(rule, queue.id, me, usable)
        wanted = placing.wanted_disks(rule, queue.id, home.disk, [], usable)
        in_sync = {each.disk: each.incarnation for each in usable if each.disk in wanted}
        in_sync[home.disk] = home.incarnation
        queue.home = queue.placement = Placement(0, 0, home.disk, in_sync)

    def on_definitions(self, keys: set[bytes]) -> None:
        """The broker now matches the log under these keys."""
        self.tombstones.on_definitions(keys)
        ended: dict[str, bytes] = {}
        defined: list[ClusterQueue] = []
        for key in keys:
            kind, *names = msgpack.unpackb(key)
            if kind not in QUEUE_KINDS:
                continue
            queue = self._defined_queue(kind, *names) if key in self._definitions else None
            old_id = self._ids.pop(key, None)
            if old_id is not None and not (isinstance(queue, ClusterQueue) and queue.id == old_id):
                ended[old_id] = key
            if isinstance(queue, ClusterQueue):
                self._ids[key] = queue.id
                defined.append(queue)
        # These come first, since a merged queue's copy can't take the place of one that is begun.
        for queue_id, key in ended.items():
            self.release_copy(queue_id, key)
        for queue in defined:
            self.queues[queue.id] = queue
            self.set_placement(queue, self.proposals.placement_of(queue.id) or queue.placement)
            self.mirrors.on_known(queue)
            self.review_soon(queue)

    def _defined_queue(self, kind: str, vhost: str, name: str) -> Queue:
        if kind == "delays":
            return self.delays[vhost, name]
        return self._broker.vhosts[vhost].queues[name]

    def on_deleted(self, queue: ClusterQueue) -> None:
        self.queues.pop(queue.id, None)
        self.mirrors.stop(queue.id)
        leader = queue.failover.leader
        if leader is not None and leader.machine.proposal is not None:
            self.unsettled[queue.id] = leader.machine.proposal
        self.step_back(queue)
        catalog = self._broker.catalog
        if queue.durable and not catalog.is_following:
            if leader is None and queue.auto_deletion is None:
                seen = tombstones.EVERY_MESSAGE
            else:  # a queue may delete itself just after this node has ceased to lead it
                copy = self.copies.get(queue.id)
                seen = tombstones.NO_MESSAGE if copy is None else tombstones.known_to(copy)
            self.tombstones.record(catalog, queue.id, seen)

    def step_back(self, queue: ClusterQueue) -> None:
        if queue.failover.leader is not None:
            queue.failover.leader.close()
        queue.failover.detach(queue.is_deleted)

    def copy_of(self, queue: ClusterQueue) -> Copy:
        copy = self.copies.get(queue.id)
        if copy is None:
            copy = self.copies[queue.id] = Copy(self._broker.store, queue.id, queue.durable)
        return copy

    def restore_copies(self, has_lost_messages: bool) -> None:
        store = self._broker.store
        for key, saved in store.definitions():
            if key[0] == "copy":
                copy = self.copies[key[1]] = Copy(store, key[1], True)
                copy.restore(saved)
        if has_lost_messages:
            self.forget_seen()

    def forget_seen(self) -> None:
        """No other copy is to drop a message because this node has settled it so far."""
        for queue in self.queues.values():
            if queue.failover.leader is not None:
                self.step_back(queue)
                self.review_soon(queue)
        for copy in self.copies.values():
            copy.forget_seen()

    def release_copy(self, queue_id: str, key: bytes | None) -> None:
        """Its queue is no longer defined. `key` is that of its definition, if that is known.

        If the queue was merged into another, the copy becomes that one's.
        """
        self.unsettled.pop(queue_id, None)
        self.mirrors.stop(queue_id)
        origin, heir_id = _describe(key), heir_of(queue_id, self._definitions)
        if heir_id != queue_id:
            log.warning("%s was declared in two histories, and they are merged into one", origin)
        copy = self.copies.pop(queue_id, None)
        if copy is None:
            return
        is_durable = all(backlog.durable for _, backlog in copy.present())
        if heir_id == queue_id and not is_durable:
            copy.drop()
        elif not self._can_inherit(heir_id, key, is_durable):
            self.on_orphan(copy, self.tombstones.deleted_messages(heir_id), origin)
        elif copy.present():
            self.copies[heir_id] = copy
            copy.rename(heir_id)
        else:
            copy.drop()

    def _can_inherit(self, heir_id: str, key: bytes | None, is_durable: bool) -> bool:
        """A copy that isn't durable would not store what a durable queue confirms."""
        if key is None or self._ids.get(key) != heir_id or heir_id in self.copies:
            return False
        return is_durable or not self._defined_queue(*msgpack.unpackb(key)).durable

    def drop_copy(self, queue_id: str) -> None:
        self.unsettled.pop(queue_id, None)
        self.mirrors.stop(queue_id)
        if queue_id in self.copies:
            self.copies.pop(queue_id).drop()

    def logged_ids(self) -> set[str]:
        return set(self._ids.values())

    # What changes a role

    def set_placement(self, queue: ClusterQueue, placement: Placement) -> None:
        """From etcd or from a peer; the revision says whether it is news."""
        before = queue.placement
        if placement.revision <= before.revision:
            return
        queue.placement = placement
        if queue.id in self.copies:  # a copy that leaves the set will be held against this one
            self.copies[queue.id].save_seen()
        if placement.epoch != before.epoch:
            self.mirrors.end_offer(queue.id)  # the next leader says what it has seen
        leader, remote = queue.failover.leader, queue.failover.remote
        if leader is not None and placement.epoch == before.epoch:
            leader.machine.on_placement(placement)
        elif leader is not None:
            leader.close()
        elif remote is not None and placement.epoch != before.epoch:
            # An old leader that is still there says what became of our publishes, once it knows.
            remote.peer.send([PLACEMENT, queue.id, placement], 0)
            if remote.peer.disk not in self.members.live:
                queue.failover.detach(False)
        self.review_soon(queue)

    def on_attached(self, remote: RemoteQueue) -> None:
        cast(ClusterQueue, remote.queue).failover.on_attached(remote)

    def on_detached(self, remote: RemoteQueue, can_repeat: bool) -> None:
        queue = cast(ClusterQueue, remote.queue)
        queue.failover.detach(can_repeat)
        if remote.is_attached:
            self.review_soon(queue)
        else:  # that node doesn't know yet that it leads
            Timer(self._broker.scheduler, lambda: self.review_soon(queue)).set_after(10)

    def on_link_lost(self, peer: Peer) -> None:
        for remote in list(peer.remotes.values()):
            cast(ClusterQueue, remote.queue).failover.detach(False)
        for host in list(peer.hosts.values()):
            host.close()
        self.mirrors.on_link_lost(peer)
        for queue in self.queues.values():
            if queue.failover.leader is not None:
                queue.failover.leader.machine.on_link_lost(peer.disk)
        self.review_all()

    def review_all(self) -> None:
        for queue in self.queues.values():
            self.review_soon(queue)

    def review_soon(self, queue: ClusterQueue) -> None:
        self._due[queue] = None
        self._broker.scheduler.soon(self._reviewing)

    def _review_due(self) -> None:
        due, self._due = self._due, {}
        for queue in due:
            if self.is_open and self.queues.get(queue.id) is queue:
                self._review(self, queue)

    def tick(self) -> None:
        watched, self.watched = self.watched, {}
        for queue in watched:
            queue.failover.waited_ticks += 1
            if queue.failover.leader is not None:
                queue.failover.leader.tick()
            self.review_soon(queue)
        self._ticks += 1
        if self.is_open:
            for delays in self.delays.values():
                delays.take_in_unmirrored()
            if self._ticks % _ROUND_TICKS == 0:
                self._look_at_copies()

    def _look_at_copies(self) -> None:
        for queue_id, copy in self.copies.items():
            copy.save_seen()
            queue = self.queues.get(queue_id)
            if queue is not None and queue.placement.leader in self.peers.linked:
                self.mirrors.offer_spare(queue, self.peers.linked[queue.placement.leader])

    def open(self) -> None:
        """Take up this node's roles."""
        me = self.members.me
        for queue_id, copy in self.copies.items():
            if not copy.has_seen_record:
                since = self.queues[queue_id].placement.in_sync.get(me.disk, -1)
                copy.begin_seen(was_in_sync=since >= me.sound_since)
        self.is_open = True
        self.review_all()

    def close(self) -> None:
        self.is_open = False
        for queue in self.queues.values():
            self.step_back(queue)
        for copy in self.copies.values():
            copy.save_seen()

    # Other nodes

    def usable(self) -> list[Member]:
        me, linked = self.members.me, self.peers.incarnations
        live = self.members.live.values()
        return [me, *[each for each in live if linked.get(each.disk) == each.incarnation]]

    def present(self, queue: ClusterQueue) -> dict[str, int]:
        return placing.present(queue.placement, self.members.incarnations, self.gone)
