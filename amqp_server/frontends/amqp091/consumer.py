"""A consumer on a channel: when it has room, and how a message reaches it."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import ack_timeout_ms
from amqp_server.runtime.scheduler import Job
from amqp_server.wire.tables import Table

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel


class ChannelConsumer(Consumer):
    def __init__(
        self,
        channel: Channel,
        queue: Queue,
        tag: str,
        no_ack: bool,
        exclusive: bool,
        arguments: Table,
    ) -> None:
        super().__init__(queue, tag, no_ack, exclusive, arguments)
        self.channel = channel
        self.prefetch = 0 if no_ack else channel.deliveries.consumer_prefetch
        self.timeout_ms = ack_timeout_ms(arguments.values.get("x-consumer-timeout"))
        self.served_at = 0  # in bytes of the connection's output
        self.is_announced = False  # its consume-ok is out
        self._encoded_tag = tag.encode()

    def has_room(self) -> bool:
        channel = self.channel
        if 0 < self.prefetch <= self.unacked or not self.is_announced:
            return False
        if channel.deliveries.is_at_shared_limit():  # as in RabbitMQ, also without acks
            channel.deliveries.stalled.add(self)
            return False
        if channel.connection.flow.is_full():
            channel.connection.flow.stalled.add(self)
            return False
        return True

    def shared_limit(self) -> tuple[int, int]:
        return id(self.channel), self.channel.deliveries.shared_prefetch

    def is_at_shared_limit(self) -> bool:
        return self.channel.deliveries.is_at_shared_limit()

    def deliver(self, delivery: Delivery) -> None:
        channel = self.channel
        connection, output = channel.connection, channel.output
        message = delivery.hand_over()
        tag = channel.deliveries.track(delivery, self.no_ack, self.timeout_ms)
        output.deliver(
            channel.number, self._encoded_tag, tag, delivery.redelivered, message.address
        )
        output.content(channel.number, message.header, message.body)
        connection.flow.delivered_mark = output.size_bytes
        self.served_at = connection.sent_bytes + output.size_bytes
        connection.touch()

    def cancelled(self) -> None:
        channel = self.channel
        channel.deliveries.forget(self)
        if self.is_announced and channel.connection.peer.supports("consumer_cancel_notify"):
            channel.deliveries.tell_cancelled(self.tag)


def _served_at(consumer: ChannelConsumer) -> int:
    return consumer.served_at


class Stalled(Job):
    """Consumers that wait for something they share. Whoever was served longest ago goes first."""

    def __init__(self) -> None:
        super().__init__()
        self._consumers: dict[ChannelConsumer, None] = {}

    def add(self, consumer: ChannelConsumer) -> None:
        self._consumers[consumer] = None

    def discard(self, consumer: ChannelConsumer) -> None:
        self._consumers.pop(consumer, None)

    def run(self) -> None:
        self.wake()

    def wake(self) -> None:
        if self._consumers:
            consumers = sorted(self._consumers, key=_served_at)
            self._consumers.clear()
            for consumer in consumers:
                consumer.queue.wake(consumer)
