"""A client's consumer, in any protocol. Its channel encodes what the client is sent."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.consumers import Consumer
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.queues.settings import ack_timeout_ms
from amqp_server.frontends.base import ClientChannel
from amqp_server.frontends.flow import Flow
from amqp_server.wire.tables import Table


class ClientConsumer(Consumer):
    """Subscribe it with its channel's `deliveries.start`, and `announce` it once that is done."""

    def __init__(
        self,
        channel: ClientChannel,
        queue: Queue,
        tag: str,
        no_ack: bool,
        exclusive: bool,
        arguments: Table,
    ) -> None:
        super().__init__(queue, tag, no_ack, exclusive, arguments, channel.deliveries.shared)
        self.channel = channel
        self.prefetch = 0 if no_ack else channel.deliveries.consumer_prefetch
        self._flow: Flow = channel.connection.flow
        self._timeout_ms = ack_timeout_ms(arguments.values.get("x-consumer-timeout"))
        self._encoded_tag = tag.encode()
        self._is_announced = False
        channel.note_taking(queue)

    def announce(self) -> None:
        """The client has been told that it is subscribed, so deliveries may follow."""
        self._is_announced = True
        self.queue.wake(self)

    def stop_receiving(self) -> None:
        self._is_announced = False

    def has_room(self) -> bool:
        if not (self._is_announced and super().has_room()):
            return False
        if self._flow.is_full():
            self._flow.stalled.add(self)
            return False
        return True

    def deliver(self, delivery: Delivery) -> None:
        channel = self.channel
        connection, message = channel.connection, delivery.hand_over()
        tag = channel.deliveries.track(delivery, self.no_ack, self._timeout_ms)
        channel.deliver(self._encoded_tag, tag, delivery.redelivered, message)
        self._flow.delivered_mark = channel.output.size_bytes
        self.served_at = connection.sent_bytes + channel.output.size_bytes
        connection.touch()

    def cancelled(self) -> None:
        self.channel.deliveries.forget(self)
        if self._is_announced:
            self.channel.tell_cancelled(self.tag)

    def stop_waiting(self) -> None:
        super().stop_waiting()
        self.channel.note_taking(self.queue)  # a policy may have changed since it began
        self._flow.stalled.discard(self)
