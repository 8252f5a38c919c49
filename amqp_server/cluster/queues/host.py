"""Serve another node's clients from a queue that this node leads: a `RemoteQueue`'s other end."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any, Final

from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL, UNSENT, Delivery
from amqp_server.broker.queues.consumers import Consumer, SharedPrefetch
from amqp_server.broker.routing.receipts import Receipts
from amqp_server.cluster.links.messages import ATTACHED, DELIVER, DETACHED, RECEIPT
from amqp_server.cluster.links.peers import Peer
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.cluster.queues.leader_queue import LeaderQueue

WINDOW_BYTES: Final = 512 * 1024  # on the way to one consumer


class PeerConsumer(Consumer):
    def __init__(self, host: Host, number: int, terms: list[Any], channel: int) -> None:
        shared = host.peer.shares.get(channel) or SharedPrefetch()
        super().__init__(host.queue, terms[0], terms[1], terms[2], Table(terms[3]), shared)
        self.number = number
        self.channel = channel
        self.under_way: deque[tuple[Delivery, int]] = deque()  # not yet passed to the client
        self.under_way_bytes = 0
        self.is_paused = False
        self._host = host

    def has_room(self) -> bool:
        peer = self._host.peer
        if not peer.takes_deliveries():
            peer.stalled[self] = None
            return False
        return not self.is_paused and self.under_way_bytes < WINDOW_BYTES and super().has_room()

    def deliver(self, delivery: Delivery) -> None:
        host, message = self._host, delivery.hand_over()
        size_bytes = message.memory_bytes
        self.under_way.append((delivery, size_bytes))
        self.under_way_bytes += size_bytes
        if self.shared.count:
            self.served_at = host.peer.next_number()
        if not self.no_ack:
            self.count_delivered()
        fields = host.lend(delivery, message, self.no_ack)
        host.peer.send([DELIVER, host.number, self.number, *fields], size_bytes)

    def cancelled(self) -> None:
        """Its own node learns that the queue is gone, and tells the client."""


class Host(Receipts):
    def __init__(self, leader: LeaderQueue, peer: Peer, number: int) -> None:
        super().__init__(leader.queue.context.services.catalog)
        self.queue = leader.queue
        self.peer: Peer = peer
        self.number = number
        self.has_bounced = False  # publishes, which go to the next leader instead
        self._leader = leader
        self._consumers: dict[int, PeerConsumer] = {}
        self._lent: dict[int, Delivery] = {}
        peer.hosts[number] = self
        leader.hosts[self] = None
        peer.send([ATTACHED, number], 0)

    def on_publish(self, fields: list[Any]) -> None:
        queue = self.queue
        self.has_bounced = self.has_bounced or self._leader.failover.is_moving()
        if not self.has_bounced:
            message = Message(fields[2], fields[3], fields[4], queue.scheduler.now_ms, fields[5])
            summary = Summary(message.header)
            summary.may_repeat = fields[7]
            self.add(queue.publish(message, summary, fields[6]), 0)

    def report(self, verdict: int, count: int, size_bytes: int) -> None:
        self.peer.send([RECEIPT, self.number, verdict, count], 0)

    def answer(self, name: str, arguments: list[Any]) -> Future:
        if name == "subscribe":
            return self._subscribe(arguments[0], arguments[1], arguments[2], arguments[3])
        if name == "pause":
            self._take_back(self._consumers[arguments[0]])
            return resolved()
        if name == "get":
            return self._leader.get().then(self._got)
        return self._leader.request(name, arguments)

    def _got(self, got: tuple[Delivery | None, int]) -> Future:
        delivery, left = got
        if delivery is None:
            if not left:
                self.queue.counters.get_empty += 1
            return resolved([None, left])
        return resolved([self.lend(delivery, delivery.hand_over(), False), left])

    def lend(self, delivery: Delivery, message: Message, no_ack: bool) -> list[Any]:
        self._lent[delivery.seq] = delivery
        self.queue.counters.count_delivery(delivery.consumer is None, no_ack, delivery.redelivered)
        return [delivery.seq, delivery.redelivered, message.address, message.header, message.body]

    def _subscribe(
        self, number: int, terms: list[Any], limits: list[int], served_ms: int
    ) -> Future:
        consumer = PeerConsumer(self, number, terms, limits[1])
        future = self.queue.subscribe(consumer)
        self._consumers[number] = consumer
        self._leader.absent.on_subscribed(self.peer, consumer, served_ms)
        self.peer.shares[consumer.channel] = consumer.shared
        consumer.shared.members += 1
        self.on_limits(number, limits[0], limits[2])
        consumer.is_paused = limits[2] > 0
        return future

    def on_limits(self, number: int, prefetch: int, shared: int) -> None:
        consumer = self._consumers.get(number)
        if consumer is not None:
            consumer.prefetch, consumer.is_paused = prefetch, False
            consumer.shared.set(shared)
            self.queue.wake(consumer)

    def on_passed(self, number: int, count: int) -> None:
        consumer = self._consumers[number]
        for _ in range(count):
            consumer.under_way_bytes -= consumer.under_way.popleft()[1]
        self.queue.wake(consumer)

    def on_cancel(self, number: int) -> None:
        consumer = self._consumers.get(number)
        if consumer is not None:
            self._unsubscribe(consumer)
            self._take_back(consumer)

    def _take_back(self, consumer: PeerConsumer) -> None:
        """What is still on its way will not reach the client, so it goes back unflagged."""
        consumer.is_paused, consumer.under_way_bytes = True, 0
        while consumer.under_way:
            delivery = consumer.under_way.popleft()[0]
            del self._lent[delivery.seq]
            delivery.settle(UNSENT)
            if not consumer.no_ack:
                consumer.count_settled()

    def _unsubscribe(self, consumer: PeerConsumer) -> None:
        del self._consumers[consumer.number]
        consumer.stop_waiting()
        consumer.shared.members -= 1
        self.peer.stalled.pop(consumer, None)
        if not consumer.shared.members:
            del self.peer.shares[consumer.channel]
        self.queue.unsubscribe(consumer)

    def on_settle(self, seq: int, how: int) -> None:
        delivery = self._lent.pop(seq)
        self._leader.settle_for_peer(delivery, how)
        self.queue.counters.ack += how == ACKNOWLEDGE
        consumer = delivery.consumer
        if isinstance(consumer, PeerConsumer) and not consumer.no_ack:
            consumer.count_settled()

    def close(self) -> None:
        self.run()
        self.peer.send([DETACHED, self.number, self.unreported() == 0], 0)
        self.stop()
        del self.peer.hosts[self.number]
        del self._leader.hosts[self]
        if self._consumers and not self._leader.is_closed:
            had_active_one = any(each.is_active for each in self._consumers.values())
            self._leader.absent.on_cut_off(self.peer, had_active_one)
        for consumer in list(self._consumers.values()):
            self._unsubscribe(consumer)
        for seq in list(self._lent):
            self.on_settle(seq, FAIL)
