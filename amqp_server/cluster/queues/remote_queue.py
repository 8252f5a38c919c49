"""The way from this node to a queue's leader on another. `host` is its other end."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from typing import Any, Final

from amqp_server.broker.queues.backend import FAIL, RELEASE, RETURN, Backend, Delivery
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.receipts import ACCEPTED, FAILED, Receipt
from amqp_server.cluster.links import messages as kinds
from amqp_server.cluster.links.peers import LOST, MAX_DELIVERY_BYTES, Peer
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.properties import Summary

SETTLE_BYTES: Final = 16

Unanswered = tuple[Message, Summary, bool, Future]  # the arguments of a publish, and its outcome


class RemoteConsumer(Job):
    """The leader keeps to the consumer's prefetch. Deliveries wait here only for its socket.

    A channel's shared prefetch can also be used up by queues on other nodes, and too much can be
    waiting for sockets. The consumer is then *paused*, and the leader takes back what is on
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
            self.consumer.served_ms = self._remote.queue.scheduler.now_ms
            self._remote.send([kinds.PASSED, self._remote.number, self.number, passed])
        is_limited = self.limits[2] > 0 and self.consumer.shared.is_full()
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
            self._remote.send([kinds.LIMITS, self._remote.number, self.number, *limits])
        if self.inbox:
            self.consumer.queue.scheduler.soon(self)


def _limits_of(consumer: Consumer) -> tuple[int, int, int]:
    """Its own prefetch, a number for its channel, and the prefetch that it shares there."""
    return consumer.prefetch, id(consumer.shared), consumer.shared.count


class RemoteQueue(Backend):
    def __init__(self, queue: Queue, queue_id: str, peer: Peer) -> None:
        super().__init__(queue)
        self.peer = peer
        self.number = peer.next_number()
        self.is_attached = False
        self._unanswered: deque[Unanswered] = deque()
        self._remote_consumers: dict[Consumer, RemoteConsumer] = {}
        self._by_number: dict[int, RemoteConsumer] = {}
        peer.remotes[self.number] = self
        self.send([kinds.ATTACH, self.number, queue_id])

    def send(self, message: list[Any]) -> None:
        self.peer.send(message, SETTLE_BYTES)

    def close(self) -> list[Unanswered]:
        self.is_closed = True
        self.send([kinds.DETACH, self.number])
        del self.peer.remotes[self.number]
        for remote_consumer in self._by_number.values():
            remote_consumer.empty_inbox()
        self._remote_consumers.clear()
        return list(self._unanswered)

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        future = Future()
        self._unanswered.append((message, summary, past_limit, future))
        address, header, body, notes = message.address, message.header, message.body, message.notes
        number, may_repeat = self.number, summary.may_repeat
        fields = [kinds.PUBLISH, number, address, header, body, notes, past_limit, may_repeat]
        self.peer.send(fields, message.memory_bytes)
        return Receipt(ACCEPTED, future)

    def on_receipt(self, verdict: int, count: int) -> None:
        for _ in range(count):
            self._unanswered.popleft()[3].resolve(verdict)

    def request(self, name: str, arguments: list[Any]) -> Future:
        return self.peer.call([kinds.REQUEST, self.number], [name, arguments])

    def move_in(self, message: Message) -> Future:
        fields = [message.address, message.header, message.body, message.notes]
        return self.request("move_in", fields)

    def redeclare(self) -> Future:
        return self.request("redeclare", [])

    def purge(self) -> Future:
        return self.request("purge", [])

    def delete(self, if_unused: bool, if_empty: bool) -> Future:
        return self.request("delete", [if_unused, if_empty])

    def get(self) -> Future:
        return self.request("get", []).then(self._got)

    def _got(self, value: list[Any]) -> Future:
        if self.is_closed:  # the next leader has that message ready again
            raise LOST
        return resolved((None if value[0] is None else self._delivery(value[0]), value[1]))

    def _delivery(self, fields: list[Any]) -> Delivery:
        """From seq, redelivered, address, header and body."""
        message = Message(fields[2], fields[3], fields[4], 0)
        return Delivery(self, fields[0], message, fields[1])

    def barrier(self) -> Future:
        future, call = Future(), self.request("barrier", [])
        call.when_ready(lambda: future.resolve(call.value if call.error is None else FAILED))
        return future

    def subscribe(self, consumer: Consumer) -> Future:
        remote_consumer = RemoteConsumer(self, self.peer.next_number(), consumer)
        self._remote_consumers[consumer] = self._by_number[remote_consumer.number] = remote_consumer
        terms = [consumer.tag, consumer.no_ack, consumer.exclusive, consumer.arguments.encoded]
        arguments = [remote_consumer.number, terms, remote_consumer.limits, consumer.served_ms]
        return self.request("subscribe", arguments)

    def unsubscribe(self, consumer: Consumer) -> None:
        remote_consumer = self._remote_consumers.pop(consumer, None)
        if remote_consumer is not None:
            del self._by_number[remote_consumer.number]
            remote_consumer.empty_inbox()
            self.send([kinds.CANCEL, self.number, remote_consumer.number])

    def wake(self, consumer: Consumer) -> None:
        remote_consumer = self._remote_consumers.get(consumer)
        if remote_consumer is not None:
            remote_consumer.wake()

    def on_deliver(self, message: list[Any]) -> None:
        remote_consumer = self._by_number.get(message[2])
        if remote_consumer is not None and not remote_consumer.is_pausing:
            delivery = self._delivery(message[3:])
            delivery.consumer = remote_consumer.consumer
            remote_consumer.inbox.append(delivery)
            self.peer.inbox_bytes += delivery.body_bytes
            self.queue.scheduler.soon(remote_consumer)

    def settle(self, delivery: Delivery, how: int) -> None:
        if how in (RETURN, FAIL) and self.queue.context.services.is_stopping:
            how = RELEASE
        self.send([kinds.SETTLE, self.number, delivery.seq, how])
