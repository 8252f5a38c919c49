"""Keep this node's copies of queues that others lead."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any

from amqp_server.cluster.links.messages import HOLDING, INVENTORY, PLACEMENT, SPARE
from amqp_server.cluster.links.peers import Peer
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.replication.differences import unseen_messages
from amqp_server.cluster.replication.offers import Offer
from amqp_server.persistence.errors import Unreadable
from amqp_server.runtime.future import Future

if TYPE_CHECKING:
    from amqp_server.cluster.queues.queue import ClusterQueue
    from amqp_server.cluster.queues.roles import Roles


class Mirror:
    """One session, from the mirror's side. It ends with its link, or at a later epoch."""

    def __init__(self, leader: str, number: int, epoch: int) -> None:
        self.leader = leader
        self.number = number
        self.epoch = epoch
        self.batches: deque[list[Any]] = deque()  # that wait, because the first needs a read

    def accepts(self, disk: str, number: int, known_epoch: int) -> bool:
        """Whether to apply a batch, and after the sync again whether to answer it."""
        return disk == self.leader and number == self.number and known_epoch == self.epoch


class Mirrors:
    def __init__(self, roles: Roles) -> None:
        # The queues of which this node holds messages that the leader lacked when it last said.
        self.ahead: set[str] = set()
        self._compared: dict[str, Peer] = {}  # the leader that said so, while it leads over a link
        self._roles = roles
        self._mirrors: dict[str, Mirror] = {}  # by queue id
        self._offers: dict[str, Offer] = {}
        # Sessions for queues that this node has yet to hear of, with all that they have sent.
        self._early: dict[str, tuple[Peer, list[list[Any]]]] = {}

    def on_start(self, peer: Peer, message: list[Any]) -> None:
        queue, placement = self._roles.queues.get(message[1]), Placement(*message[3])
        if queue is None:
            self._early[message[1]] = peer, [message]
            return
        self._roles.set_placement(queue, placement)
        if queue.placement.epoch == placement.epoch:
            self._mirrors[queue.id] = Mirror(peer.disk, message[2], placement.epoch)
            inventory = self._roles.copy_of(queue).inventory()
            peer.send([INVENTORY, queue.id, message[2], inventory], 0)
            self._offer(peer, queue, message[4])
        else:
            _correct(peer, queue)

    def _offer(self, leader: Peer, queue: ClusterQueue, seen: list[Any]) -> bool:
        """Begin to send what the leader hasn't seen, and say whether there is any."""
        self.end_offer(queue.id)
        chunks = unseen_messages(self._roles.copy_of(queue), seen)
        self._compared[queue.id] = leader
        if chunks is None:
            self.ahead.discard(queue.id)
        else:
            self.ahead.add(queue.id)
            on_done = partial(self._on_offered, queue.id)
            offer = Offer(queue.scheduler, leader, queue.id, chunks, on_done)
            self._offers[queue.id] = offer
            offer.send_next()
        return chunks is not None

    def _on_offered(self, queue_id: str) -> None:
        self.ahead.discard(queue_id)
        del self._offers[queue_id]

    def is_compared(self, queue_id: str) -> bool:
        """Whether `ahead` goes by the word of the queue's present leader."""
        return queue_id in self._compared

    def end_offer(self, queue_id: str) -> None:
        self._compared.pop(queue_id, None)
        if queue_id in self._offers:
            self._offers.pop(queue_id).stop()

    def on_records(self, peer: Peer, message: list[Any]) -> None:
        queue, mirror = self._roles.queues.get(message[1]), self._mirrors.get(message[1])
        if queue is None:
            if message[1] in self._early:
                self._early[message[1]][1].append(message)
        elif mirror is not None and mirror.accepts(peer.disk, message[2], queue.placement.epoch):
            mirror.batches.append(message)
            if len(mirror.batches) == 1:
                self._apply(peer, queue, mirror)
        elif queue.placement.leader != peer.disk:
            _correct(peer, queue)

    def _apply(self, peer: Peer, queue: ClusterQueue, mirror: Mirror) -> None:
        """If a read keeps it from answering for long, the leader goes on without this copy."""
        if self._mirrors.get(queue.id) is not mirror or mirror.epoch != queue.placement.epoch:
            return
        copy = self._roles.copy_of(queue)
        while mirror.batches:
            try:
                copy.apply(mirror.batches[0][6])
            except Unreadable:
                readable = Future()
                queue.vhost.broker.stalls.when_any_readable(copy.backlogs, readable.resolve)
                readable.when_ready(partial(self._apply, peer, queue, mirror))
                return
            holding = [HOLDING, queue.id, mirror.number, *mirror.batches.popleft()[3:6]]
            answer = partial(self._answer, peer, queue, mirror, holding)
            queue.vhost.catalog.all_synced().when_ready(answer)

    def _answer(self, peer: Peer, queue: ClusterQueue, mirror: Mirror, holding: list[Any]) -> None:
        if mirror.accepts(peer.disk, mirror.number, queue.placement.epoch):
            peer.send(holding, 0)

    def on_known(self, queue: ClusterQueue) -> None:
        if queue.id in self._early:
            peer, messages = self._early.pop(queue.id)
            self.on_start(peer, messages[0])
            for message in messages[1:]:
                self.on_records(peer, message)

    def _followed(self, queue_id: str, epoch: int) -> ClusterQueue | None:
        """The queue, if another node leads it in that epoch."""
        queue = self._roles.queues.get(queue_id)
        if queue is None or queue.placement.epoch != epoch or queue.failover.leader is not None:
            return None
        return queue

    def on_compare(self, peer: Peer, message: list[Any]) -> None:
        queue = self._followed(message[1], message[2])
        if queue is not None and queue.id in self._roles.copies:
            self._offer(peer, queue, message[3])

    def on_discard(self, peer: Peer, message: list[Any]) -> None:
        queue = self._followed(message[1], message[2])
        self._early.pop(message[1], None)
        if queue is not None:
            self.stop(queue.id)
            if not self._offer(peer, queue, message[3]):  # or else it asks again after that
                self._roles.drop_copy(queue.id)

    def offer_spare(self, queue: ClusterQueue, leader: Peer) -> None:
        is_in_sync = self._roles.members.me.disk in queue.placement.in_sync
        if queue.id in self._roles.copies and not (is_in_sync or queue.id in self._offers):
            leader.send([SPARE, queue.id], 0)

    def stop(self, queue_id: str) -> None:
        self._mirrors.pop(queue_id, None)
        self._early.pop(queue_id, None)
        self.ahead.discard(queue_id)
        self.end_offer(queue_id)

    def on_link_lost(self, peer: Peer) -> None:
        self._mirrors = {id: each for id, each in self._mirrors.items() if each.leader != peer.disk}
        self._early = {id: each for id, each in self._early.items() if each[0] is not peer}
        for queue_id in [id for id, leader in self._compared.items() if leader is peer]:
            self.end_offer(queue_id)


def _correct(peer: Peer, queue: ClusterQueue) -> None:
    """Tell a former leader that it no longer leads this queue."""
    peer.send([PLACEMENT, queue.id, queue.placement], 0)
