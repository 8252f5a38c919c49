"""Send a consumer's basic.deliver and basic.cancel."""

# Compiled with mypyc.

from __future__ import annotations

from pamqp import commands

from amqp_server.broker.queues.queue import Queue
from amqp_server.frontends.base import ClientChannel, ClientConnection
from amqp_server.frontends.consumer import ClientConsumer
from amqp_server.persistence.message import Message
from amqp_server.wire.frames import METHOD
from amqp_server.wire.methods import encode_method
from amqp_server.wire.tables import Table


class CancelNotices:
    """Tell a client which of one channel's consumers the broker has ended, if it wants to know."""

    def __init__(self, connection: ClientConnection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._held_tags: list[str] | None = None

    def send(self, tag: str) -> None:
        connection = self._connection
        if self._held_tags is not None:
            self._held_tags.append(tag)
        elif connection.peer.supports("consumer_cancel_notify"):
            notice = encode_method(commands.Basic.Cancel, tag, True)
            connection.output.frame(METHOD, self._number, notice)
            connection.touch()

    def hold(self) -> None:
        """Send none until a delete has its reply: py-amqp would raise the cancel from that call."""
        self._held_tags = []

    def send_held(self) -> None:
        tags, self._held_tags = self._held_tags or [], None
        for tag in tags:
            self.send(tag)


class ChannelConsumer(ClientConsumer):
    def __init__(
        self,
        channel: ClientChannel,
        notices: CancelNotices,
        queue: Queue,
        tag: str,
        no_ack: bool,
        exclusive: bool,
        arguments: Table,
    ) -> None:
        super().__init__(channel, queue, tag, no_ack, exclusive, arguments)
        self._notices = notices
        self._encoded_tag = tag.encode()

    def encode(self, tag: int, redelivered: bool, message: Message) -> None:
        output, number = self.channel.output, self.channel.number
        output.deliver(number, self._encoded_tag, tag, redelivered, message.address)
        output.content(number, message.header, message.body)

    def tell_cancelled(self) -> None:
        self._notices.send(self.tag)
