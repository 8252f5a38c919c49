"""Make sure that no node routes by definitions older than a change that has been answered.

A node with a lease is waited for until it has applied the change. A node without one confirms
publishes only for a moment after all others have told it that there is nothing newer. So it is
waited for until it has heard of the change, or that moment has passed. A change of policies
counts as applied once it is in force on all of the node's queues, and a node that catches up is
not current before that.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import trio

from amqp_server.cluster.etcd.client import EtcdError
from amqp_server.cluster.links.messages import STATUS
from amqp_server.cluster.links.peers import Peer
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Callback

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

_VOUCHED_MS = 1500
_SAFETY_MS = 500
_POST_S = 0.1


class _Word:
    """What a peer last said."""

    def __init__(self) -> None:
        self.applied = 0
        self.seen = 0
        self.clock_ms = 0
        self.echo_ms = 0  # it said so after this time, by our clock
        self.told_ms = 0  # when we last vouched for it that there was nothing newer


class Freshness:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._scheduler = cluster.broker.scheduler
        self._words: defaultdict[str, _Word] = defaultdict(_Word)
        self._seen = 0
        self._applied = 0
        self._policy_update = resolved()  # one that holds `_applied` back
        self._vouched_until_ms: dict[str, int] = {}  # for definitions older than the latest
        self._vouched_number = 0
        self._waiting: dict[int, Future] = {}
        self._telling = Callback(self.tell_all)

    def _others(self) -> set[str]:
        cluster = self._cluster
        return (cluster.members.known.keys() | cluster.peers.linked.keys()) - {cluster.disk}

    def _last_applied(self) -> int:
        """The number of the last change that is wholly in force here."""
        cluster = self._cluster
        if self._applied != cluster.log.number and self._policy_update.is_ready:
            for vhost in cluster.broker.vhosts.values():
                if not (update := vhost.policy_updates.in_force()).is_ready:
                    self._policy_update = update
                    update.when_ready(lambda: self._scheduler.soon(self._telling))
                    break
            else:
                self._applied = cluster.log.number
        return min(self._applied, cluster.log.number)

    def tell(self, peer: Peer) -> None:
        cluster, word = self._cluster, self._words[peer.disk]
        alarms = {k: why for k, why in cluster.broker.alarms.reasons.items() if " on " not in k}
        now_ms, seen = self._scheduler.now_ms, max(cluster.log.number, self._seen)
        peer.send([STATUS, self._last_applied(), seen, now_ms, word.clock_ms, alarms], 0)
        word.told_ms = now_ms

    def tell_all(self) -> None:
        if self._vouched_number != self._cluster.log.number:
            self._vouched_number = self._cluster.log.number
            lasts_ms = _VOUCHED_MS + _SAFETY_MS
            self._vouched_until_ms = {d: word.told_ms + lasts_ms for d, word in self._words.items()}
        for peer in self._cluster.peers.linked.values():
            self.tell(peer)
        self.review()

    def on_status(self, peer: Peer, message: list[Any]) -> None:
        word = self._words[peer.disk]
        _, word.applied, word.seen, word.clock_ms, word.echo_ms, alarms = message
        self.set_alarms(peer, alarms)
        if word.applied > max(self._seen, self._cluster.log.number):
            self._seen = word.applied
            self.tell_all()
        else:
            self.review()

    def set_alarms(self, peer: Peer, alarms: dict[str, str]) -> None:
        """Any node's alarm blocks every node's publishers, since their queues may be there."""
        for resource in "memory", "disk":
            reason = f"{alarms[resource]} on {peer.name}" if resource in alarms else None
            self._cluster.broker.alarms.set(f"{resource} on {peer.disk}", reason)

    def on_link_lost(self, peer: Peer) -> None:
        self.set_alarms(peer, {})
        self._words[peer.disk].clock_ms = 0

    def review(self) -> None:
        cluster = self._cluster
        vouched_ms = min((self._words[disk].echo_ms for disk in self._others()), default=NEVER)
        vouched_ms = 0 if self._seen > cluster.log.number else vouched_ms + _VOUCHED_MS
        if cluster.catalog.is_current() or self._last_applied() == cluster.log.number:
            cluster.catalog.current_until_ms = max(cluster.members.leased_until_ms, vouched_ms)
        for number in [number for number in self._waiting if self.is_everywhere(number)]:
            self._waiting.pop(number).resolve()

    def is_everywhere(self, number: int) -> bool:
        is_here = self._last_applied() >= min(number, self._cluster.log.number)
        return is_here and all(self._has(disk, number) for disk in self._others())

    def _has(self, disk: str, number: int) -> bool:
        cluster, word = self._cluster, self._words[disk]
        posted = cluster.view.folder("applied").get(disk)
        if max(word.applied, int(posted.value) if posted else 0) >= number:
            return True
        has_lapsed = self._scheduler.now_ms > self._vouched_until_ms.get(disk, 0)
        return disk not in cluster.members.live and (word.seen >= number or has_lapsed)

    def when_everywhere(self, number: int) -> Future:
        future = self._waiting.setdefault(number, Future())
        self._scheduler.soon(self._telling)
        return future

    async def run(self) -> None:
        """Tell peers through etcd how far this node is, while some have no link to hear it on."""
        cluster, etcd = self._cluster, self._cluster.etcd
        while True:
            await trio.sleep(_POST_S)
            posted, number = cluster.view.folder("applied").get(cluster.disk), self._last_applied()
            is_unheard = cluster.members.live.keys() - cluster.peers.linked.keys() - {cluster.disk}
            if is_unheard and (posted is None or int(posted.value) != number):
                put = etcd.put(f"applied/{cluster.disk}", b"%d" % number, cluster.members.lease)
                with suppress(EtcdError):
                    await etcd.transact([], put)
