"""The consuming side of one channel: its consumers, what they hold, and how that is settled.

Each delivery gets a *tag*, counting up from 1. A front end sends the delivery under that tag, and
calls `settle_tag` with the client's answer. A transaction instead takes deliveries out with
`unacked.pop_some`, and later calls `settle` for each, or `unacked.restore`.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Final

from amqp_server.broker.consuming.refusals import Refusals, settle_share
from amqp_server.broker.consuming.unacked import Unacked
from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL, RETURN, Delivery
from amqp_server.broker.queues.consumers import Consumer, SharedPrefetch
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.session import Session
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.scheduler import Timer

_PRUNE_EVERY: Final = 256


class Deliveries:
    def __init__(
        self, session: Session, counters: Counters, on_timeout: Callable[[int], None]
    ) -> None:
        """`on_timeout` gets the time allowed, in ms, when a delivery wasn't settled within it."""
        broker = session.broker
        self.consumers: dict[str, Consumer] = {}
        self.consumer_prefetch = 0  # for each consumer that starts from now on
        self.shared = SharedPrefetch(broker.max_unacked)
        self.unacked = Unacked()
        self._scheduler = broker.scheduler
        self._quota = broker.quota
        self._counters = counters
        self._vhost_counters = session.vhost.counters
        self._is_clustered = broker.catalog.is_shared
        self._touched: set[Queue] = set()  # those that the next `barriers` must cover
        self._refusals: Refusals | None = None
        self._on_timeout = on_timeout
        self._timeout = Timer(broker.scheduler, self._check_timeouts)

    def set_prefetch(self, count: int, shared: bool, reaches_running: bool) -> None:
        """With `reaches_running`, a limit for each consumer also applies to those there are."""
        self.shared.set(count if shared else 0)
        if not shared:
            self.consumer_prefetch = count
        for consumer in self.consumers.values():
            if reaches_running and not shared and not consumer.no_ack:
                consumer.prefetch = count
            consumer.queue.wake(consumer)

    def start(self, consumer: Consumer) -> Future:
        future = consumer.queue.subscribe(consumer)
        self.consumers[consumer.tag] = consumer
        self._quota.count("consumer", consumer.tag, consumer.arguments, 1)
        return future

    def cancel(self, tag: str) -> None:
        """What the consumer holds stays with the channel."""
        consumer = self.consumers.get(tag)
        if consumer is not None:
            self.forget(consumer)
            consumer.queue.unsubscribe(consumer)
            self._touch(consumer.queue)

    def _touch(self, queue: Queue) -> None:
        if self._is_clustered and queue not in self._touched:
            if len(self._touched) % _PRUNE_EVERY == 0:
                self._touched = {each for each in self._touched if not each.is_deleted}
            self._touched.add(queue)

    def barriers(self) -> list[Future]:
        """Each is ready once other nodes know of the settlements and cancels so far."""
        touched, self._touched = self._touched, set()
        futures, refusals = [queue.backend.barrier() for queue in touched], self._refusals
        if refusals is not None and not refusals.done.is_ready:
            futures.append(refusals.done.then(lambda _: all_of(self.barriers())))
        return futures

    def forget(self, consumer: Consumer) -> None:
        del self.consumers[consumer.tag]
        self._quota.count("consumer", consumer.tag, consumer.arguments, -1)
        consumer.stop_waiting()

    def cancel_all(self) -> None:
        for tag in list(self.consumers):
            self.cancel(tag)

    def release(self) -> None:
        """The channel is ending, so all that it holds goes back to its queues."""
        self.cancel_all()
        self.requeue_all(FAIL)
        self._timeout.cancel()

    def track(self, delivery: Delivery, no_ack: bool, timeout_ms: int) -> int:
        """Count a delivery that is about to be sent, and return its tag."""
        queue, consumer = delivery.queue, delivery.consumer
        pulled, redelivered = consumer is None, delivery.redelivered
        queue.counters.count_delivery(pulled, no_ack, redelivered)
        self._counters.count_delivery(pulled, no_ack, redelivered)
        self._vhost_counters.count_delivery(pulled, no_ack, redelivered)
        if no_ack:
            delivery.settle(ACKNOWLEDGE)
            return self.unacked.add(None)
        if consumer is not None:
            consumer.count_delivered()
        timeout_ms = min(timeout_ms, queue.settings.consumer_timeout_ms)
        if timeout_ms != UNLIMITED:
            delivery.deadline_ms = delivery.time_ms + timeout_ms
            self._timeout.set_by(delivery.deadline_ms)
        return self.unacked.add(delivery)

    def settle_tag(self, tag: int, multiple: bool, how: int) -> Future | None:
        """Settle that delivery, or all up to it. Raises `ChannelError` if the tag is unknown.

        If that is too much for one turn, hold the client's input until the result is ready.
        """
        if how != ACKNOWLEDGE:
            return self._refuse(deque(self.unacked.pop_some(tag, multiple)), how)
        if multiple:
            for delivery in self.unacked.pop_through(tag):
                self.settle(delivery, how)
        else:
            self.settle(self.unacked.pop(tag), how)
        return None

    def requeue_all(self, how: int = RETURN) -> None:
        self._refuse(deque(self.unacked.pop_through(0)), how)

    def _refuse(self, deliveries: deque[Delivery], how: int) -> Future | None:
        """None if they are settled now. Otherwise that goes on, also after the channel's end."""
        refusals, scheduler = self._refusals, self._scheduler
        if refusals is None or refusals.done.is_ready:
            if not settle_share(deliveries, how, self.settle, scheduler):
                return None
            refusals = self._refusals = Refusals(self.settle, scheduler)
        refusals.add(deliveries, how)
        return refusals.done

    def settle(self, delivery: Delivery, how: int) -> None:
        queue, consumer = delivery.queue, delivery.consumer
        self._touch(queue)
        delivery.settle(how)
        if how == ACKNOWLEDGE:
            queue.counters.ack += 1
            self._counters.ack += 1
            self._vhost_counters.ack += 1
        if consumer is not None:
            consumer.count_settled()

    def _check_timeouts(self) -> None:
        first_ms, timeout_ms = NEVER, 0
        for delivery in self.unacked.all():
            if delivery.deadline_ms < first_ms:
                first_ms, timeout_ms = delivery.deadline_ms, delivery.deadline_ms - delivery.time_ms
        if first_ms > self._scheduler.now_ms:
            self._timeout.set(first_ms)
        else:
            self._on_timeout(timeout_ms)
