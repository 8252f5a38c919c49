"""Remove what only made sense while some node ran. The live node with the lowest id does it.

A node that has only stalled looks the same as one that has died. It learns of the sweep from the
definition `["swept", DISK]`, and closes the connections that have lost something by it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import msgpack
import trio

from amqp_server.broker.auth.caller import Caller
from amqp_server.broker.routing.delays import Delay
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.cluster.etcd.client import PER_REQUEST, EtcdError
from amqp_server.cluster.queues.queue import ClusterQueue

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

_INTERVAL_S = 0.5


class Cleanup:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._swept: object = None

    def _is_there(self, disk: str, incarnation: int) -> bool:
        members, peers = self._cluster.members, self._cluster.peers
        return incarnation in (members.incarnations.get(disk), peers.incarnations.get(disk))

    def _lost_queues(self) -> list[ClusterQueue]:
        """Those that aren't durable, and whose copies have all ended with their nodes."""
        return [
            queue
            for queue in self._cluster.roles.queues.values()
            if not queue.durable
            and not any(self._is_there(*copy) for copy in queue.placement.in_sync.items())
        ]

    def _lost_client_ids(self) -> list[tuple[str, str, str]]:
        """Each with its virtual host first, and the disk of its node last."""
        lost, values = [], self._cluster.log.values
        for vhost in self._cluster.broker.vhosts.values():
            for client_id in vhost.client_ids:
                saved = values.get(msgpack.packb(["client", vhost.name, client_id]))
                holder = None if saved is None else msgpack.unpackb(saved)
                if holder and not self._is_there(holder["disk"], holder["incarnation"]):
                    lost.append((vhost.name, client_id, holder["disk"]))
        return lost

    def _queueless_exchanges(self) -> list[Exchange]:
        """Those with no delay queue yet, having come from a single node or an older release."""
        cluster = self._cluster
        return [
            exchange
            for vhost in cluster.broker.vhosts.values()
            for exchange in vhost.exchanges.values()
            if isinstance(exchange.delay, Delay)
            and exchange.durable
            and not exchange.delay.mirrored()
        ]

    def sweep(self) -> None:
        """Under the lock."""
        cluster, disks = self._cluster, set[str]()
        for queue in self._lost_queues():
            disks.update(queue.placement.in_sync)
            queue.vhost.delete_queue(queue)
        for vhost, client_id, disk in self._lost_client_ids():
            disks.add(disk)
            cluster.broker.vhosts[vhost].client_ids[client_id].release_client_id(client_id)
        for disk in disks:
            cluster.catalog.define(["swept", disk], cluster.log.number)
        for exchange in self._queueless_exchanges():
            cluster.roles.add_delays(cluster.broker.vhosts[exchange.vhost_name], exchange.name)

    def sessions_that_lose(self, keys: set[bytes]) -> set[Caller]:
        """This node's clients that lose something, if these changes clean up after this node.

        Any client of a virtual host may have been using a queue that isn't exclusive.
        """
        cluster, me, sessions = self._cluster, self._cluster.members.me, set[Caller]()
        if msgpack.packb(["swept", me.disk]) not in keys:
            return sessions
        for kind, *names in map(msgpack.unpackb, keys):
            vhost = cluster.broker.vhosts.get(names[0]) if kind in ("queue", "client") else None
            if vhost is None:
                continue
            queue = vhost.queues.get(names[1])
            if kind == "client" and names[1] in vhost.client_ids:
                sessions.add(vhost.client_ids[names[1]])
            elif kind == "queue" and isinstance(queue, ClusterQueue) and not queue.durable:
                was_here = queue.placement.in_sync.get(me.disk) == me.incarnation
                users: Iterable[Caller] = vhost.sessions if queue.owner is None else [queue.owner]
                sessions.update(users if was_here else [])
        return sessions

    async def run(self) -> None:
        cluster, members = self._cluster, self._cluster.members
        while True:
            await trio.sleep(_INTERVAL_S)
            state = cluster.view.revision, dict(cluster.peers.incarnations)
            is_mine = members.has_lease() and min(members.live, default="") == cluster.disk
            if is_mine and state != self._swept and cluster.catalog.is_idle():
                self._swept = state
                if self._lost_queues() or self._lost_client_ids() or self._queueless_exchanges():
                    cluster.catalog.tidy(self.sweep)
                with suppress(EtcdError):
                    await self._delete_unused_placements()

    async def _delete_unused_placements(self) -> None:
        cluster = self._cluster
        unused = cluster.view.folder("placements").keys() - cluster.roles.logged_ids()
        deletes = [cluster.etcd.delete(f"placements/{id}") for id in unused]
        for at in range(0, len(deletes), PER_REQUEST):
            await cluster.etcd.transact([], *deletes[at : at + PER_REQUEST])
