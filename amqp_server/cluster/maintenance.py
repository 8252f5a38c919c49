"""What an operator does to nodes: drain one, promote its copies, or forget it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

import trio

from amqp_server.broker.definitions import LOST_AND_FOUND
from amqp_server.cluster import placement as placing
from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.etcd.view import RETRY_S
from amqp_server.cluster.membership.members import stopped_disk
from amqp_server.cluster.queues.delay_queue import DelayQueue
from amqp_server.cluster.queues.queue import ClusterQueue
from amqp_server.cluster.queues.review import surroundings
from amqp_server.cluster.replication.tombstones import NO_MESSAGE
from amqp_server.wire.errors import AmqpError, ChannelError, ReplyCode, precondition_failed

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

_POLL_S = 0.02
_PROMOTION_S = 10
_ASKING_S = 5


async def until(condition: Callable[[], bool], timeout_s: float) -> None:
    with trio.move_on_after(timeout_s):
        while not condition():  # noqa: ASYNC110 - no one event says that it holds
            await trio.sleep(_POLL_S)


@contextmanager
def _needing_etcd() -> Iterator[None]:
    try:
        yield
    except EtcdError as error:
        raise ChannelError(ReplyCode.RESOURCE_ERROR, str(error)) from None


class Orphans(NamedTuple):
    """The queues that have no in-sync copy but on nodes that are being forgotten."""

    deleted: list[ClusterQueue]
    kept: list[ClusterQueue]  # another node has a copy, or is away and may have one


class Maintenance:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._members = cluster.members
        self._roles = cluster.roles
        cluster.services["copies"] = self._copies_here

    # Draining

    def leaders_here(self) -> list[ClusterQueue]:
        return [queue for queue in self._roles.queues.values() if queue.failover.leader is not None]

    def queues_that_need_it(self) -> list[ClusterQueue]:
        """Those that should have mirrors, and that would stop if this node did."""
        disk, members = self._cluster.disk, self._members

        def others(placement: placing.Placement) -> set[str]:
            sound = placement.in_sync.keys() - placing.doubted(placement, members.known)
            return sound.intersection(members.live) - {disk}

        return [
            queue
            for queue in self._roles.queues.values()
            if disk in queue.placement.in_sync
            and (rule := queue.rule()).copies > 1
            and len(others(queue.placement)) < rule.min_copies
        ]

    def queues_on_the_move(self) -> list[ClusterQueue]:
        """Those that a drain has yet to wait for."""
        roles = self._roles
        return [
            queue
            for queue in roles.queues.values()
            if ((leading := queue.failover.leader) and surroundings(roles, queue, leading).heirs)
            or (isinstance(queue, DelayQueue) and queue.has_unmirrored())
        ]

    def queues_that_would_stop(self) -> list[ClusterQueue]:
        """With this node. An exclusive queue ends with its connection anyway, and doesn't count."""
        led = [queue for queue in self.leaders_here() if queue.owner is None]
        return list(dict.fromkeys([*led, *self.queues_that_need_it()]))

    async def set_draining(self, is_draining: bool) -> None:
        with _needing_etcd():
            await self._members.set_draining(is_draining)

    def unfinished_offers(self) -> dict[ClusterQueue, str | None]:
        """The queues whose leaders may lack messages that this node holds.

        Each comes with what keeps them from getting there, or None if it only takes time.
        """
        roles, mirrors = self._roles, self._roles.mirrors
        offers: dict[ClusterQueue, str | None] = {}
        for queue_id, copy in roles.copies.items():
            queue, backlogs = roles.queues.get(queue_id), [each for _, each in copy.present()]
            if queue is None or queue.failover.leader is not None:
                continue
            has_messages = any(each.ready + each.out for each in backlogs)
            if queue_id in mirrors.ahead:
                errors = (each.read_error for each in backlogs if each.read_error)
                offers[queue] = queue.failover.trouble or next(errors, None)
            elif has_messages and not (mirrors.is_compared(queue_id) or queue.is_down()):
                offers[queue] = None
        return offers

    async def hand_over(self, timeout_s: float) -> None:
        """Hand over each queue that has a mirror to take it."""
        await self.set_draining(True)
        found = self._cluster.lost_and_found
        await until(lambda: not (self.queues_on_the_move() or found.has_unplaced()), timeout_s)

    async def drain(self, timeout_s: float) -> None:
        """Hand over, and wait for the leaders to get the messages that they have never seen."""
        cluster, deadline_s = self._cluster, trio.current_time() + timeout_s
        await self.hand_over(timeout_s)

        def has_offered() -> bool:
            is_posted = cluster.offer_notices.queues_of(cluster.disk) == self._roles.mirrors.ahead
            return is_posted and None not in self.unfinished_offers().values()

        await until(has_offered, max(0, deadline_s - trio.current_time()))
        if cluster.lost_and_found.has_unplaced():
            detail = f"this node has messages that have yet to get a queue in '{LOST_AND_FOUND}'"
            raise ChannelError(ReplyCode.RESOURCE_ERROR, detail)

    # Promoting

    def queues_to_promote(self) -> list[ClusterQueue]:
        """Those that are down, and of which this node has a copy."""
        return [
            queue
            for queue in self._roles.queues.values()
            if queue.durable and queue.is_down() and queue.failover.leader is None
            if queue.id in self._roles.copies
            or self._cluster.disk in queue.placement.in_sync
            # A delayed exchange's queue can't be deleted, so any node may begin it again.
            or (isinstance(queue, DelayQueue) and self._is_deserted(queue))
        ]

    def _is_deserted(self, queue: ClusterQueue) -> bool:
        """Whether every node with an in-sync copy has been forgotten."""
        return not queue.placement.in_sync.keys() & self._members.known.keys()

    def what_may_be_missing(self, queue: ClusterQueue) -> str:
        placement, members, disk = queue.placement, self._members, self._cluster.disk
        if disk in placing.doubted(placement, members.known):
            lack = "what was lost in the repair or restore of this copy"
        elif disk in placement.in_sync:
            lack = "what its leader has confirmed alone"
        else:
            lack = "what was confirmed after this copy fell behind"
        holders = (placement.in_sync.keys() - {disk}) & members.known.keys()
        others = sorted(map(members.name_of, holders))
        return f"{lack}; it comes back if {' or '.join(others)} does" if others else lack

    async def promote(self) -> list[ClusterQueue]:
        """Lead those queues with what this node has. Other copies then add what they have."""
        cluster, queues = self._cluster, self.queues_to_promote()
        epochs = {queue: queue.placement.epoch for queue in queues}
        with trio.move_on_after(_PROMOTION_S):
            while waiting := [
                queue
                for queue in self.queues_to_promote()
                if epochs.get(queue) == queue.placement.epoch
            ]:
                for queue in waiting:
                    promotion = placing.promotion(queue.placement, cluster.members.me)
                    cluster.proposals.propose(queue.id, promotion)
                await trio.sleep(RETRY_S)
            return [queue for queue in queues if cluster.disk in queue.placement.in_sync]
        cause = cluster.members.trouble or "etcd did not answer in time"
        raise ChannelError(ReplyCode.RESOURCE_ERROR, f"some queues may not be promoted: {cause}")

    # Forgetting

    def _disk_to_forget(self, name: str) -> str:
        """Raises `ChannelError` unless the node of that name is away."""
        cluster, members = self._cluster, self._members
        running = {*members.live, *cluster.peers.linked, cluster.disk}
        return stopped_disk(name, members.known, running)

    async def _copies_here(self, ids: list[str]) -> list[str]:
        return [id for id in ids if id in self._roles.copies]

    def _refuse_if_ahead(self, name: str, disk: str) -> None:
        ids, queues = self._cluster.offer_notices.queues_of(disk), self._roles.queues
        lacking = sorted(queues[id].describe() for id in ids if id in queues)
        if lacking:
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            raise precondition_failed(
                f"node '{name}' holds messages of {lacking[0]}{more} that the leader has never "
                "seen; start it and drain it first, or give them up with --force"
            )

    async def orphans_of(self, name: str, force: bool = False) -> Orphans:
        """What forgetting that node would do. Raises `ChannelError` if it can't be forgotten."""
        cluster = self._cluster
        is_rebuilding = cluster.rebuild.is_under_way()
        disk = cluster.rebuild.disk_to_forget(name) if is_rebuilding else self._disk_to_forget(name)
        if not force:
            self._refuse_if_ahead(name, disk)
        if is_rebuilding:
            return Orphans([], [])
        staying = self._members.known.keys() - {disk}
        everything = self._roles.queues.values()
        queues = [queue for queue in everything if staying.isdisjoint(queue.placement.in_sync)]
        ids = [queue.id for queue in queues]
        held, unheard = set(await self._copies_here(ids)), staying - {cluster.disk}
        for peer in list(cluster.peers.linked.values()):
            with trio.move_on_after(_ASKING_S), suppress(AmqpError):
                held.update(await cluster.ask(peer, "copies", ids))
                unheard.discard(peer.disk)
        orphans = Orphans([], [])
        for queue in queues:
            was_mirrored = queue.rule().copies > 1 or queue.placement.revision > 0
            is_kept = queue.durable and (queue.id in held or (was_mirrored and bool(unheard)))
            (orphans.kept if is_kept else orphans.deleted).append(queue)
        return orphans

    async def forget(self, name: str, force: bool = False) -> Orphans:
        """Remove a node for good, with the queues of which no other node has a copy."""
        cluster, etcd = self._cluster, self._cluster.etcd
        orphans = await self.orphans_of(name, force)
        with _needing_etcd():
            if cluster.rebuild.is_under_way():
                await cluster.rebuild.forget(name)
                return Orphans([], [])
            disk = self._disk_to_forget(name)
            removal = self._members.removal(disk)
            is_away, revision = await etcd.transact([etcd.is_at(f"live/{disk}", 0)], *removal)
        if not is_away:
            raise precondition_failed(f"node '{name}' is running")
        await cluster.view.reach(revision)
        ids = [queue.id for queue in orphans.deleted]
        deletion = cluster.node.now(lambda: cluster.catalog.tidy(lambda: self._delete(ids)))
        await cluster.node.wait_for(deletion)
        return orphans

    def _delete(self, ids: list[str]) -> None:
        """Under the lock. A delayed exchange stays, and starts again with no messages."""
        for queue in [self._roles.queues[id] for id in ids if id in self._roles.queues]:
            if not self._is_deserted(queue):
                continue  # it has been promoted meanwhile
            if isinstance(queue, DelayQueue):
                self._roles.delete_delays(queue.vhost.name, queue.name)
                self._roles.add_delays(queue.vhost, queue.name)
            else:
                queue.vhost.delete_queue(queue)
            if queue.durable:  # it goes in the belief that no other node has a copy
                self._roles.tombstones.record(self._cluster.catalog, queue.id, NO_MESSAGE)
