"""The consuming side of one channel: its consumers, what they hold, and how that is settled.

Each delivery gets a *tag*, counting up from 1. A front end sends the delivery under that tag, and
calls `settle_tag` with the client's answer. A transaction has them postponed, and later has
`settler` settle them, or calls `restore`.

What is too much for one turn goes on in later ones, also after the channel's end.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.broker.consuming.ack_timeout import AckTimeout
from amqp_server.broker.consuming.pending_settlements import PendingSettlements
from amqp_server.broker.consuming.settler import Settler
from amqp_server.broker.consuming.unacked import Unacked
from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.backend import ACKNOWLEDGE, FAIL, RETURN, Delivery
from amqp_server.broker.queues.consumers import Consumer, SharedPrefetch
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.broker.session import Session
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, all_of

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
        self.settler = Settler(broker)
        self._scheduler = broker.scheduler
        self._catalog = broker.catalog
        self._quota = broker.quota
        self._counters = counters
        self._vhost_counters = session.vhost.counters
        self._is_clustered = broker.catalog.is_shared
        self._touched: set[Queue] = set()  # those that the next `barriers` must cover
        self._strays: dict[Queue, int] = {}  # how many it holds of gets and of ended consumers
        self._on_timeout: Callable[[int], None] | None = on_timeout  # None once it has ended
        self._timeout: AckTimeout | None = None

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
        futures = [queue.backend.barrier() for queue in touched]
        unfinished = self.settler.unfinished()
        if unfinished is not None:
            is_stored = any(queue.stores_settlements() for queue in self.queues())
            futures.append(unfinished.then(partial(self._later_barriers, is_stored)))
        return futures

    def _later_barriers(self, is_stored: bool, _result: object) -> Future:
        """The last dead letters join the batch that is forming, so its sync covers them."""
        return all_of(self.barriers() + ([self._catalog.all_synced()] if is_stored else []))

    def queues(self) -> list[Queue]:
        """Those that it holds deliveries of, perhaps with repeats."""
        return [*self._strays, *[each.queue for each in self.consumers.values() if each.unacked]]

    def _count_strays(self, queue: Queue, more: int) -> None:
        count = self._strays.pop(queue, 0) + more
        if count > 0:
            self._strays[queue] = count

    def forget(self, consumer: Consumer) -> None:
        del self.consumers[consumer.tag]
        self._quota.count("consumer", consumer.tag, consumer.arguments, -1)
        consumer.stop_waiting()
        self._count_strays(consumer.queue, consumer.unacked)

    def cancel_all(self) -> None:
        for tag in list(self.consumers):
            self.cancel(tag)

    def release(self) -> None:
        """The channel is ending, so all that it holds goes back to its queues."""
        self.cancel_all()
        self.requeue_all(FAIL)
        if self._timeout is not None:
            self._timeout.timer.stop()
        self._timeout = self._on_timeout = None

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
        if consumer is None:
            self._count_strays(queue, 1)
        else:
            consumer.count_delivered()
        timeout_ms = min(timeout_ms, queue.settings.consumer_timeout_ms)
        if timeout_ms != UNLIMITED:
            delivery.deadline_ms = delivery.time_ms + timeout_ms
            self._watch(delivery)
        return self.unacked.add(delivery)

    def _watch(self, delivery: Delivery) -> None:
        if self._timeout is None:
            if self._on_timeout is None:
                return
            self._timeout = AckTimeout(
                self._scheduler, self.unacked, self.settler, self._on_timeout
            )
        self._timeout.timer.set_by(delivery.deadline_ms)

    def settle_tag(
        self, tag: int, multiple: bool, how: int, into: PendingSettlements | None = None
    ) -> Future | None:
        """Settle that delivery, or all up to it. Raises `ChannelError` if the tag is unknown.

        If that is too much for one turn, hold the client's input until the result is ready.
        """
        if how == ACKNOWLEDGE and not multiple and into is None:
            self.settle(self.unacked.pop(tag), how)
            return None
        if tag or not multiple:
            self.unacked.require(tag)
        tag = tag or self.unacked.last_tag()
        if self.settler.unfinished() is None and self._take(tag, multiple, how, into) is None:
            return None
        refusals: dict[Queue, bool] = {}
        if how != ACKNOWLEDGE and into is None:
            only = None if multiple else self.unacked.find(tag)
            queues = self.queues() if only is None else [only.queue]
            refusals = dict.fromkeys(queues, how in (RETURN, FAIL))
        return self.settler.run(self._take_all(tag, multiple, how, into), refusals)

    def requeue_all(self, how: int = RETURN) -> Future | None:
        return self.settle_tag(0, True, how)

    def _take(
        self, tag: int, multiple: bool, how: int, into: PendingSettlements | None
    ) -> Future | None:
        """As many as can be now. Returns the next one's obstacle, or None if that was all."""
        unacked, settler = self.unacked, self.settler
        while True:
            delivery = unacked.oldest() if multiple else unacked.find(tag)
            if delivery is None or delivery.tag > tag:
                return None
            obstacle = settler.obstacle(delivery, how if into is None else ACKNOWLEDGE)
            if obstacle is not None:
                return obstacle
            unacked.pop(delivery.tag)
            if into is None:
                self.settle(delivery, how)
            else:
                into.add(delivery, how)

    def _take_all(
        self, tag: int, multiple: bool, how: int, into: PendingSettlements | None
    ) -> Steps:
        while (obstacle := self._take(tag, multiple, how, into)) is not None:
            yield obstacle

    def restore(self, postponed: PendingSettlements) -> Steps:
        """They are unsettled again."""
        while postponed.deliveries:
            obstacle = self.settler.obstacle(postponed.deliveries[0], ACKNOWLEDGE)
            if obstacle is not None:
                yield obstacle
                continue
            delivery = postponed.pop()
            self.unacked.restore(delivery)
            if delivery.deadline_ms != NEVER:
                self._watch(delivery)

    def settle(self, delivery: Delivery, how: int) -> None:
        queue, consumer = delivery.queue, delivery.consumer
        self._touch(queue)
        delivery.settle(how)
        if how == ACKNOWLEDGE:
            queue.counters.ack += 1
            self._counters.ack += 1
            self._vhost_counters.ack += 1
        if consumer is None or consumer.has_ended:
            self._count_strays(queue, -1)
        if consumer is not None:
            consumer.count_settled()
