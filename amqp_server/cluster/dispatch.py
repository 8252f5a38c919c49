"""Hand each message from a peer to the queue, attachment or session that it is for."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any

from amqp_server.broker.routing.receipts import FAILED
from amqp_server.cluster.links import messages as kinds
from amqp_server.cluster.links.peers import LOST, Handler, Peer
from amqp_server.cluster.placement import Placement
from amqp_server.cluster.queues.host import Host
from amqp_server.cluster.queues.roles import Roles
from amqp_server.cluster.replication.due_times import shifted, shifted_records
from amqp_server.runtime.future import Future, resolved


class Dispatch:
    def __init__(self, roles: Roles) -> None:
        self._roles = roles

    def handlers(self) -> dict[int, Handler]:
        mirrors = self._roles.mirrors
        table: dict[int, Handler] = {
            kinds.PLACEMENT: self._on_placement,
            kinds.START: mirrors.on_start,
            kinds.RECORDS: mirrors.on_records,
            kinds.DISCARD: mirrors.on_discard,
            kinds.COMPARE: mirrors.on_compare,
            kinds.OFFER: self._on_offer,
            kinds.ROLL_CALL: self._on_roll_call,
            kinds.ATTACH: self._on_attach,
            kinds.DETACH: self._to_host,
            kinds.REQUEST: self._on_request,
        }
        for kind in kinds.INVENTORY, kinds.HOLDING, kinds.SPARE:
            table[kind] = self._to_leader
        for kind in kinds.ATTACHED, kinds.DETACHED, kinds.RECEIPT, kinds.DELIVER:
            table[kind] = self._to_remote
        for kind in kinds.PUBLISH, kinds.SETTLE, kinds.PASSED, kinds.LIMITS, kinds.CANCEL:
            table[kind] = self._to_host
        return table

    def _on_placement(self, peer: Peer, message: list[Any]) -> None:
        queue = self._roles.queues.get(message[1])
        if queue is not None:
            self._roles.set_placement(queue, Placement(*message[2]))
            self._roles.review_soon(queue)  # a spare copy can now be offered to its new leader

    def _to_leader(self, peer: Peer, message: list[Any]) -> None:
        queue = self._roles.queues.get(message[1])
        if queue is None or queue.failover.leader is None:
            return
        if message[0] == kinds.HOLDING:
            queue.failover.leader.replicator.on_holding(peer.disk, message)
        elif message[0] == kinds.INVENTORY:
            queue.failover.leader.replicator.on_inventory(peer.disk, message)
        else:
            queue.failover.leader.replicator.on_spare(peer.disk)

    def _on_offer(self, peer: Peer, message: list[Any]) -> None:
        queue = self._roles.queues.get(message[1])
        leading = None if queue is None else queue.failover.leader
        offset_ms = self._roles.peers.clock_offsets.get(peer.disk)
        if leading is None or offset_ms is None:
            future = resolved(FAILED)
        else:
            future = leading.adopt(peer, shifted_records(message[3], -offset_ms))
        peer.answer_when_ready(message[2], future)

    def _on_roll_call(self, peer: Peer, message: list[Any]) -> None:
        queue = self._roles.queues.get(message[1])
        has_consumers = queue is not None and len(queue.consumers.all) > 0
        peer.answer_when_ready(message[2], resolved(has_consumers))

    def _on_attach(self, peer: Peer, message: list[Any]) -> None:
        queue = self._roles.queues.get(message[2])
        if queue is None or queue.failover.leader is None or queue.failover.is_moving():
            peer.send([kinds.DETACHED, message[1], True], 0)
        else:
            Host(queue.failover.leader, peer, message[1])

    def _on_request(self, peer: Peer, message: list[Any]) -> None:
        self._roles.peers.loop.scheduler.settle()  # so that it sees all that came before it
        host, future = peer.hosts.get(message[1]), Future()
        # A request must not overtake bounced publishes. A pause has already dropped deliveries.
        if host is None or (host.has_bounced and message[3] != "pause"):
            future.fail(LOST)
        elif message[3] == "hold" and not self._convert_held(peer, message[4]):
            future.resolve(FAILED)
        else:
            serving = host
            future.follow(lambda: serving.answer(message[3], message[4]))
        peer.answer_when_ready(message[2], future)

    def _convert_held(self, peer: Peer, fields: list[Any]) -> bool:
        """Put a delayed message's two times on this node's clock, if the peer's is known."""
        offset_ms = self._roles.peers.clock_offsets.get(peer.disk)
        if offset_ms is not None:
            fields[3], fields[5] = shifted(fields[3], -offset_ms), shifted(fields[5], -offset_ms)
        return offset_ms is not None

    def _to_remote(self, peer: Peer, message: list[Any]) -> None:
        kind: int = message[0]
        remote = peer.remotes.get(message[1])
        if remote is None:
            return
        if kind == kinds.DELIVER:
            remote.on_deliver(message)
        elif kind == kinds.RECEIPT:
            remote.on_receipt(message[2], message[3])
        elif kind == kinds.ATTACHED:
            self._roles.on_attached(remote)
        else:
            self._roles.on_detached(remote, message[2])

    def _to_host(self, peer: Peer, message: list[Any]) -> None:
        kind: int = message[0]
        host = peer.hosts.get(message[1])
        if host is None:
            return
        if kind == kinds.PUBLISH:
            host.on_publish(message)
        elif kind == kinds.SETTLE:
            host.on_settle(message[2], message[3])
        elif kind == kinds.PASSED:
            host.on_passed(message[2], message[3])
        elif kind == kinds.LIMITS:
            host.on_limits(message[2], message[3], message[5])
        elif kind == kinds.CANCEL:
            host.on_cancel(message[2])
        else:
            host.close()
