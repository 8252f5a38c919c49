"""The consuming side of a channel: its consumers, its prefetch limits, and settlement."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Final

from pamqp import commands

from amqp_server.broker.queues.backend import ACKNOWLEDGE, DISCARD, FAIL, RETURN, Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import UNLIMITED
from amqp_server.frontends.amqp091.consumer import ChannelConsumer, Stalled
from amqp_server.frontends.amqp091.direct_reply import ReplyConsumer
from amqp_server.frontends.amqp091.refusals import Refusals, settle_share
from amqp_server.frontends.amqp091.unacked import Unacked
from amqp_server.persistence.message import NEVER
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.scheduler import Timer
from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.methods import encode_method

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel

_PRUNE_EVERY: Final = 256


class Deliveries:
    def __init__(self, channel: Channel) -> None:
        self.consumers: dict[str, ChannelConsumer] = {}
        self.reply_consumer: ReplyConsumer | None = None
        self.consumer_prefetch = 0  # for each consumer that starts from now on
        self.shared_prefetch = 0
        self.unacked = Unacked()
        self.stalled = Stalled()  # consumers that wait for the shared limit
        self._untold: list[str] | None = None  # tags, while cancel notices are held back
        self._held_by_consumers = 0
        self._max_held = self._shared_limit = channel.session.broker.max_unacked
        self._channel = channel
        self._is_clustered = channel.session.broker.catalog.is_shared
        self._touched: set[Queue] = set()
        self._refusals: Refusals | None = None
        self._vhost_counters = channel.session.vhost.counters
        self._timeout = Timer(channel.scheduler, self._check_timeouts)

    def is_at_shared_limit(self) -> bool:
        return self._shared_limit <= self._held_by_consumers

    def set_prefetch(self, count: int, shared: bool, reaches_running: bool) -> None:
        self.shared_prefetch = count if shared else 0
        self._shared_limit = self.shared_prefetch or self._max_held
        if not shared:
            self.consumer_prefetch = count
        for consumer in self.consumers.values():
            if reaches_running and not shared and not consumer.no_ack:
                consumer.prefetch = count
            consumer.queue.wake(consumer)

    def start(self, consumer: ChannelConsumer) -> Future:
        future = consumer.queue.subscribe(consumer)
        self.consumers[consumer.tag] = consumer
        self._channel.session.broker.quota.count("consumer", consumer.tag, consumer.arguments, 1)
        return future

    def has_tag(self, tag: str) -> bool:
        reply = self.reply_consumer
        return tag in self.consumers or (reply is not None and reply.tag == tag)

    def cancel(self, tag: str) -> None:
        """What the consumer holds stays with the channel."""
        consumer, reply = self.consumers.get(tag), self.reply_consumer
        if consumer is not None:
            self.forget(consumer)
            consumer.queue.unsubscribe(consumer)
            self._touch(consumer.queue)
        elif reply is not None and reply.tag == tag:
            self.reply_consumer = None
            reply.stop()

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

    def forget(self, consumer: ChannelConsumer) -> None:
        del self.consumers[consumer.tag]
        self._channel.session.broker.quota.count("consumer", consumer.tag, consumer.arguments, -1)
        self.stalled.discard(consumer)
        self._channel.connection.flow.stalled.discard(consumer)

    def tell_cancelled(self, tag: str) -> None:
        if self._untold is None:
            self._channel.send(encode_method(commands.Basic.Cancel, tag, True))
        else:
            self._untold.append(tag)

    def hold_cancels(self) -> None:
        """Until the reply to a delete is out: py-amqp would raise a cancel from that call."""
        self._untold = []

    def send_cancels(self) -> None:
        tags, self._untold = self._untold or [], None
        for tag in tags:
            self.tell_cancelled(tag)

    def cancel_all(self) -> None:
        for tag in list(self.consumers):
            self.cancel(tag)
        if self.reply_consumer is not None:
            self.cancel(self.reply_consumer.tag)

    def release(self) -> None:
        self.cancel_all()
        self.requeue_all(FAIL)
        self._timeout.cancel()

    def track(self, delivery: Delivery, no_ack: bool, timeout_ms: int) -> int:
        """Count a delivery that is about to be sent, and return its tag."""
        queue, consumer = delivery.queue, delivery.consumer
        pulled, redelivered = consumer is None, delivery.redelivered
        queue.counters.count_delivery(pulled, no_ack, redelivered)
        self._channel.counters.count_delivery(pulled, no_ack, redelivered)
        self._vhost_counters.count_delivery(pulled, no_ack, redelivered)
        if no_ack:
            delivery.settle(ACKNOWLEDGE)
            return self.unacked.add(None)
        if consumer is not None:
            consumer.unacked += 1
            self._held_by_consumers += 1
        timeout_ms = min(timeout_ms, queue.settings.consumer_timeout_ms)
        if timeout_ms != UNLIMITED:
            delivery.deadline_ms = delivery.time_ms + timeout_ms
            self._timeout.set_by(delivery.deadline_ms)
        return self.unacked.add(delivery)

    def ack(self, tag: int, multiple: bool) -> None:
        self._settle_tag(tag, multiple, ACKNOWLEDGE)

    def nack(self, tag: int, multiple: bool, requeue: bool) -> None:
        self._settle_tag(tag, multiple, RETURN if requeue else DISCARD)

    def reject(self, tag: int, requeue: bool) -> None:
        self._settle_tag(tag, False, FAIL if requeue else DISCARD)

    def _settle_tag(self, tag: int, multiple: bool, how: int) -> None:
        transaction = self._channel.transaction
        if not multiple and transaction is None and how == ACKNOWLEDGE:
            self.settle(self.unacked.pop(tag), how)
            return
        deliveries = self.unacked.pop_through(tag) if multiple else [self.unacked.pop(tag)]
        if transaction is None and how != ACKNOWLEDGE:
            refusals = self._refuse(deque(deliveries), how)
            if refusals is not None and not self._channel.is_waiting:
                self._channel.reply_after(refusals.done, None)
            return
        for delivery in deliveries:
            if transaction is None:
                self.settle(delivery, how)
            else:
                transaction.settle(delivery, how)

    def requeue_all(self, how: int = RETURN) -> None:
        self._refuse(deque(self.unacked.pop_through(0)), how)

    def _refuse(self, deliveries: deque[Delivery], how: int) -> Refusals | None:
        """None if they are settled now. Otherwise that goes on, also after the channel's end."""
        refusals, scheduler = self._refusals, self._channel.scheduler
        if refusals is None or refusals.done.is_ready:
            if not settle_share(deliveries, how, self.settle, scheduler):
                return None
            refusals = self._refusals = Refusals(self.settle, scheduler)
        refusals.add(deliveries, how)
        return refusals

    def settle(self, delivery: Delivery, how: int) -> None:
        queue, consumer = delivery.queue, delivery.consumer
        self._touch(queue)
        delivery.settle(how)
        if how == ACKNOWLEDGE:
            queue.counters.ack += 1
            self._channel.counters.ack += 1
            self._vhost_counters.ack += 1
        if isinstance(consumer, ChannelConsumer):
            consumer.unacked -= 1
            self._held_by_consumers -= 1
            if self.shared_prefetch or self._held_by_consumers + 1 == self._max_held:
                self.stalled.add(consumer)  # the room is for whichever consumer's turn it is
                self._channel.scheduler.soon(self.stalled)
            else:
                queue.wake(consumer)

    def _check_timeouts(self) -> None:
        first_ms, timeout_ms = NEVER, 0
        for delivery in self.unacked.all():
            if delivery.deadline_ms < first_ms:
                first_ms, timeout_ms = delivery.deadline_ms, delivery.deadline_ms - delivery.time_ms
        channel = self._channel
        if first_ms > channel.scheduler.now_ms:
            self._timeout.set(first_ms)
            return
        detail = (
            f"delivery acknowledgement on channel {channel.number} timed out. "
            f"Timeout value used: {timeout_ms} ms"
        )
        channel.fail(precondition_failed(detail), 0)
