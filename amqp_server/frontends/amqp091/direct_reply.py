"""Direct reply-to: replies go straight to the requester's channel, through no queue."""

# Compiled with mypyc.

from __future__ import annotations

from amqp_server.broker.routing.destination import Destination
from amqp_server.broker.routing.publisher import Publisher
from amqp_server.broker.routing.receipts import ACCEPTED, FINAL, REFUSED, Receipt
from amqp_server.broker.routing.routes import MAX_UNSENT_REPLY_BYTES, REPLY_PREFIX
from amqp_server.broker.topology import random_name
from amqp_server.frontends.base import ClientChannel
from amqp_server.persistence.message import Message
from amqp_server.wire.properties import Summary


class ReplyConsumer(Destination):
    def __init__(self, channel: ClientChannel, publisher: Publisher, tag: str) -> None:
        prefix = REPLY_PREFIX.decode() + channel.session.broker.other_nodes.reply_mark
        super().__init__("reply", channel.session.vhost.name, random_name(prefix), False)
        self.tag = tag
        self._channel = channel
        self._is_stopped = False
        self._publisher = publisher
        publisher.reply_address = self.name
        channel.session.vhost.routing.addressable[self.name.encode()] = self

    def stop(self) -> None:
        self._is_stopped = True
        self._publisher.reply_address = None
        del self._channel.session.vhost.routing.addressable[self.name.encode()]
        self._channel.session.broker.version += 1

    def make_room(self, message: Message) -> bool:
        """A requester that doesn't read has no queue in which replies could wait."""
        return self._channel.output.size_bytes <= MAX_UNSENT_REPLY_BYTES

    def publish(self, message: Message, summary: Summary, past_limit: bool) -> Receipt:
        if self._is_stopped:
            return FINAL[ACCEPTED]
        if not self.make_room(message):
            return FINAL[REFUSED]
        channel = self._channel
        tag = channel.deliveries.unacked.add(None)
        channel.deliver(self.tag.encode(), tag, False, message)
        channel.connection.flow.delivered_mark = channel.output.size_bytes
        channel.connection.touch()
        channel.counters.count_delivery(False, True, False)
        channel.session.vhost.counters.count_delivery(False, True, False)
        return FINAL[ACCEPTED]
