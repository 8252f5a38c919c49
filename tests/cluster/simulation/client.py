"""A client of one node, which uses the queue as a front end does and tells the ledger."""

import struct
from contextlib import suppress
from functools import partial

from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL
from amqp_server.broker.queues.consumers import Consumer, SharedPrefetch
from amqp_server.broker.routing.receipts import ACCEPTED, FAILED, REFUSED, when_safe
from amqp_server.persistence.message import Message
from amqp_server.wire.errors import AmqpError
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import NO_ARGUMENTS

_ADDRESS = b"\0\5queue"  # the default exchange, and the routing key
_HAS_DELIVERY_MODE = 0x1000


class _Subscription(Consumer):
    def __init__(self, client, queue, prefetch):
        super().__init__(queue, "tag", False, False, NO_ARGUMENTS, SharedPrefetch())
        self.prefetch = prefetch
        self._client = client

    def deliver(self, delivery):
        self.count_delivered()
        self._client.on_delivery(delivery)

    def cancelled(self):
        if self._client.subscription is self:
            self._client.subscription = None


class Client:
    def __init__(self, machine):
        self.subscription = None
        self.unsettled = []  # each delivery, with the number of its message
        self._machine, self._node, self._ledger = machine, machine.node, machine.world.ledger

    def _act(self, action):
        if self._machine.is_ready() and self._machine.queue:
            with suppress(AmqpError):  # the queue is down
                self._node.now(partial(action, self._machine.queue))

    def publish(self, is_persistent=True, size_bytes=0):
        """Return the message's number."""
        number, body = self._ledger.new_message(is_persistent, size_bytes)
        mode = 2 if is_persistent else 1
        header = struct.pack(">HHQHB", 60, 0, len(body), _HAS_DELIVERY_MODE, mode)

        def publish(queue):
            broker = self._node.broker
            if broker.catalog.is_current():
                message = Message(_ADDRESS, header, body, broker.scheduler.now_ms)
                receipt = queue.publish(message, Summary(header), False)
                is_elsewhere = receipt.outcome == ACCEPTED and receipt.pending
                final = receipt.pending if is_elsewhere else when_safe(receipt, broker.catalog)
                final.when_ready(partial(self._on_outcome, number, queue, final))

        self._act(publish)
        return number

    def _on_outcome(self, number, queue, final):
        if not (final.value or 0) & (REFUSED | FAILED) and not queue.is_deleted:
            self._ledger.on_confirmed(number)

    def get(self):
        def on_answer(answer):
            if answer.error is None and answer.value[0] is not None:
                self.on_delivery(answer.value[0])

        def get(queue):
            answer = queue.backend.get()
            answer.when_ready(partial(on_answer, answer))

        self._act(get)

    def subscribe(self, prefetch=0):
        def subscribe(queue):
            subscription = _Subscription(self, queue, prefetch)
            queue.subscribe(subscription)
            self.subscription = subscription

        if self.subscription is None:
            self._act(subscribe)

    def unsubscribe(self):
        subscription, self.subscription = self.subscription, None
        if subscription is not None:
            subscription.stop_waiting()
            self._node.now(partial(subscription.queue.unsubscribe, subscription))

    def on_delivery(self, delivery):
        number = self._ledger.on_delivered(delivery.hand_over().body, delivery.redelivered)
        self.unsettled.append((delivery, number))

    def settle(self, how=ACKNOWLEDGE, at=0):
        self._node.now(partial(self._settle, *self.unsettled.pop(at), how))

    def _settle(self, delivery, number, how):
        delivery.settle(how)
        if delivery.consumer is not None:
            delivery.consumer.count_settled()
        if how == ACKNOWLEDGE:
            self._ledger.on_acknowledged(number)
            if not delivery.source.is_closed:
                barrier = delivery.source.barrier()
                barrier.when_ready(partial(self._on_barrier, delivery.seq, barrier))

    def _on_barrier(self, seq, barrier):
        if not barrier.value:
            self._ledger.on_removal_safe(seq)

    def close(self):
        self.unsubscribe()
        while self.unsettled:
            self.settle(FAIL)
