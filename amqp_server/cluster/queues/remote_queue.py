"""The way from this node to a queue's leader on another. `hosting` is its other end."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from amqp_server.broker.queues.consumers import Consumer, Delivery
from amqp_server.broker.routing.destination import FAILED
from amqp_server.cluster.links.messages import (
    ATTACH,
    CANCEL,
    DETACH,
    LIMITS,
    PASSED,
    PUBLISH,
    REQUEST,
    SETTLE,
)
from amqp_server.cluster.links.peers import LOST, MAX_DELIVERY_BYTES, Peer
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.cluster.queues.queue import ClusterQueue

SETTLE_BYTES: Final = 16


class RemoteConsumer(Job):
    """The leader keeps to the consumer's prefetch. Deliveries wait here only for its socket.

    A channel's shared prefetch can also be used up by queues on other nodes, and too much can be
    waiting for sockets. The subscription is then *paused*, and the leader takes back what is on
    its way, for other consumers to have.
    """

    def __init__(self, remote: RemoteQueue, number: int, consumer: Consumer) -> None:
        super().__init__()
        self.number = number
        self.consumer = consumer
        self.inbox: deque[Delivery] = deque()
        self.limits = _limits_of(consumer)
        self.is_paused = self.limits[2] > 0
        self.is_pausing = False  # what arrives has been taken back
        self._remote = remote

    def run(self) -> None:
        passed, peer = 0, self._remote.peer
        while self.inbox and self.consumer.has_room():
            delivery = self.inbox.popleft()
            peer.inbox_bytes -= delivery.body_bytes
            self.consumer.deliver(delivery)
            passed += 1
        if passed:
            queue = self._remote.queue
            queue.last_served, queue.last_served_ms = self.consumer, queue.scheduler.now_ms
            self._remote.send([PASSED, self._remote.number, self.number, passed])
        is_limited = self.limits[2] > 0 and self.consumer.is_at_shared_limit()
        if self.inbox and (is_limited or peer.inbox_bytes > MAX_DELIVERY_BYTES):
            self.empty_inbox()
            self.is_paused = self.is_pausing = True
            self._remote.request("pause", [self.number]).when_ready(self._on_paused)

    def empty_inbox(self) -> None:
        while self.inbox:
            self._remote.peer.inbox_bytes -= self.inbox.pop().body_bytes

    def _on_paused(self) -> None:
        self.is_pausing = False
        self._remote.wake(self.consumer)

    def wake(self) -> None:
        limits = _limits_of(self.consumer)
        if self.is_pausing or (self.is_paused and not self.consumer.has_room()):
            return
        if limits != self.limits or self.is_paused:
            self.limits, self.is_paused = limits, False
            self._remote.send([LIMITS, self._remote.number, self.number, *limits])
        if self.inbox:
            self.consumer.queue.scheduler.soon(self)


def _limits_of(consumer: Consumer) -> tuple[int, int, int]:
    channel, shared = consumer.shared_limit()
    return consumer.prefetch, channel, shared


class RemoteQueue:
    def __init__(self, queue: ClusterQueue, peer: Peer) -> None:
        self.queue = queue
        self.peer = peer
        self.number = peer.next_number()
        self.is_attached = False
        self._unanswered: deque[tuple[Message, Summary, bool, Future]] = deque()
        self._subscriptions: dict[Consumer, RemoteConsumer] = {}
        self._by_number: dict[int, RemoteConsumer] = {}
        peer.remotes[self.number] = self
        self.send([ATTACH, self.number, queue.id])

    def send(self, message: list[Any]) -> None:
        self.peer.send(message, SETTLE_BYTES)

    def on_attached(self) -> None:
        self.is_attached = True
        self.queue.trouble = None
        for consumer in self.queue.consumers.all:
            self.subscribe(consumer)
        self.queue.unpark()

    def close(self, can_repeat: bool) -> None:
        """With `can_repeat`, the publishes with no answer yet are known not to have arrived."""
        queue = self.queue
        self.send([DETACH, self.number])
        del self.peer.remotes[self.number]
        queue.remote = None
        for subscription in self._by_number.values():
            subscription.empty_inbox()
        self._subscriptions.clear()
        if can_repeat:
            queue.repark(list(self._unanswered))
        else:
            self.on_receipt(FAILED, len(self._unanswered))
        if self.is_attached:
            queue.begin_term()

    def publish(self, message: Message, summary: Summary, insists: bool) -> Future:
        future = Future()
        self._unanswered.append((message, summary, insists, future))
        address, header, body, notes = message.address, message.header, message.body, message.notes
        fields = [PUBLISH, self.number, address, header, body, notes, insists, summary.may_repeat]
        self.peer.send(fields, message.memory_bytes)
        return future

    def on_receipt(self, verdict: int, count: int) -> None:
        for _ in range(count):
            self._unanswered.popleft()[3].resolve(verdict)

    def request(self, name: str, arguments: list[Any]) -> Future:
        future = self.peer.call([REQUEST, self.number], [name, arguments])
        return future.then(self._pulled) if name == "pull" else future

    def _pulled(self, value: list[Any]) -> Future:
        if self.queue.remote is not self:  # the next leader has that message ready again
            raise LOST
        return resolved((None if value[0] is None else self._delivery(value[0]), value[1]))

    def _delivery(self, fields: list[Any]) -> Delivery:
        """From seq, redelivered, address, header and body."""
        message = Message(fields[2], fields[3], fields[4], 0)
        return Delivery(self.queue, fields[0], message, fields[1])

    def barrier(self) -> Future:
        future, call = Future(), self.request("barrier", [])
        call.when_ready(lambda: future.resolve(call.value if call.error is None else FAILED))
        return future

    def subscribe(self, consumer: Consumer) -> None:
        subscription = RemoteConsumer(self, self.peer.next_number(), consumer)
        self._subscriptions[consumer] = self._by_number[subscription.number] = subscription
        terms = [consumer.tag, consumer.no_ack, consumer.exclusive, consumer.arguments.encoded]
        served_ms = self.queue.last_served_ms if consumer is self.queue.last_served else 0
        arguments = [subscription.number, terms, subscription.limits, served_ms]
        call = self.request("subscribe", arguments)
        call.when_ready(partial(self._on_subscribed, consumer, call))

    def _on_subscribed(self, consumer: Consumer, call: Future) -> None:
        if self.queue.remote is not self:
            return
        if call.error is None:
            self.wake(consumer)
            if consumer in self.queue.joining:
                self.queue.joining.pop(consumer).resolve()
        elif call.error is not LOST:  # else the next leader is asked
            self.unsubscribe(consumer)
            self.queue.refuse(consumer, call.error)

    def unsubscribe(self, consumer: Consumer) -> None:
        subscription = self._subscriptions.pop(consumer, None)
        if subscription is not None:
            del self._by_number[subscription.number]
            subscription.empty_inbox()
            self.send([CANCEL, self.number, subscription.number])

    def wake(self, consumer: Consumer) -> None:
        subscription = self._subscriptions.get(consumer)
        if subscription is not None:
            subscription.wake()

    def on_deliver(self, message: list[Any]) -> None:
        subscription = self._by_number.get(message[2])
        if subscription is not None and not subscription.is_pausing:
            delivery = self._delivery(message[3:])
            delivery.consumer = subscription.consumer
            subscription.inbox.append(delivery)
            self.peer.inbox_bytes += delivery.body_bytes
            self.queue.scheduler.soon(subscription)

    def settle(self, seq: int, how: int) -> None:
        self.send([SETTLE, self.number, seq, how])
