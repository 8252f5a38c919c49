"""Put a publish together from its frames, and hand it to its queues."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from amqp_server.broker.routing.publisher import Publisher
from amqp_server.broker.routing.receipts import NOT_SENT, STORED
from amqp_server.frontends.amqp091.confirms import Confirms
from amqp_server.persistence.message import Message
from amqp_server.wire.errors import FatalError, not_implemented, precondition_failed, unexpected
from amqp_server.wire.frames import read_address
from amqp_server.wire.properties import Summary

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel

_VIEW_BYTES: Final = 16 * 1024
_FEW_QUEUES: Final = 8  # with no more for each message, the size of a read bounds the turn


class PartialBody:
    """A body in several frames, copied as seldom as possible."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._parts: list[memoryview | bytearray] = []

    def add(self, data: bytes, at: int, end: int) -> None:
        part = memoryview(data)[at:end]
        last = self._parts[-1] if self._parts else None
        self.size_bytes += end - at
        if end - at >= max(_VIEW_BYTES, len(data) // 4):  # a view keeps all of `data` alive
            self._parts.append(part)
        elif isinstance(last, bytearray):
            last.extend(part)
        else:
            self._parts.append(bytearray(part))

    def join(self) -> bytes:
        return b"".join(self._parts)


class Publishing:
    def __init__(self, channel: Channel) -> None:
        self.publisher: Publisher = channel.session.open_publisher(channel.counters)
        self.confirms = Confirms(channel)
        self.expects_content = False
        self._channel: Channel | None = channel  # until that ends
        self._flow = channel.connection.flow
        self._max_body_bytes = channel.session.broker.max_message_bytes
        self._address = b""
        self._mandatory = False
        self._header = b""
        self._summary: Summary | None = None  # from the header until the body is whole
        self._partial: PartialBody | None = None

    def on_publish(self, data: bytes, at: int, end: int) -> None:
        self._address = read_address(data, at, end)
        flags = data[end - 1]
        if flags & 2:
            raise not_implemented("immediate=true")
        self._mandatory = flags & 1 != 0
        self.expects_content = True

    def on_header(self, header: bytes) -> None:
        if not self.expects_content or self._summary is not None:
            raise self.interrupted()
        summary = Summary(header)
        if summary.body_bytes > self._max_body_bytes:
            raise precondition_failed(
                f"message size {summary.body_bytes} is larger than configured max size "
                f"{self._max_body_bytes}"
            )
        self._header = summary.readable_by_all(header)
        if summary.body_bytes:
            self._summary = summary
        else:
            self._publish(summary, b"")

    def on_body(self, data: bytes, at: int, end: int) -> None:
        summary, partial = self._summary, self._partial
        if summary is None:
            raise self.interrupted()
        if partial is None:
            if end - at == summary.body_bytes:
                self._publish(summary, data[at:end])
                return
            partial = self._partial = PartialBody()
        partial.add(data, at, end)
        self._flow.add_unfinished(end - at)
        if partial.size_bytes > summary.body_bytes:
            raise unexpected(f"the body is longer than the {summary.body_bytes} bytes announced")
        if partial.size_bytes == summary.body_bytes:
            self._publish(summary, partial.join())

    def missing_bytes(self) -> int:
        """Of the body that has been announced."""
        summary, partial = self._summary, self._partial
        if summary is None:
            return 0
        return summary.body_bytes - (0 if partial is None else partial.size_bytes)

    def interrupted(self) -> FatalError:
        """The error for a frame that is not the one due."""
        if not self.expects_content:
            return unexpected("expected method frame, got non method frame instead")
        if self._summary is None:
            return unexpected(
                "expected content header for class 60, got non content header frame instead"
            )
        return unexpected("expected content body, got non content body frame instead")

    def forget_content(self) -> None:
        self.expects_content = False
        self._summary = None
        if self._partial is not None:
            self._flow.unfinished_bytes -= self._partial.size_bytes
            self._partial = None

    def _publish(self, summary: Summary, body: bytes) -> None:
        self.forget_content()
        channel = self._channel
        assert channel is not None
        message = self.publisher.admit(self._address, self._header, body, summary)
        if channel.transaction is not None:
            destinations = self.publisher.route(message, self._mandatory)
            channel.transaction.publish(message, summary, destinations, self._mandatory)
            return
        chores = channel.scheduler.chores
        work_us = chores.work_us
        receipt = self.publisher.publish(message, summary, self._mandatory, self.confirms.is_on)
        fan_out = len(self.publisher.destinations)
        if self._mandatory and not fan_out and receipt is not NOT_SENT:
            self.send_back(message)
        if fan_out > _FEW_QUEUES or chores.work_us != work_us:  # it may have made messages die
            self._pace(channel, fan_out + chores.work_us - work_us)
        if receipt.outcome & STORED:
            channel.connection.flow.stored_position = channel.scheduler.journal.records.number
        if self.confirms.is_on or receipt.pending is not None:
            self.confirms.note(receipt, message)

    def _pace(self, channel: Channel, cost: int) -> None:
        unfinished, self.publisher.unfinished = self.publisher.unfinished, None
        if unfinished is None or unfinished.is_ready:
            channel.spend(cost)
        else:
            channel.reply_after(unfinished, None)

    def send_back(self, message: Message) -> None:
        channel = self._channel
        if channel is not None:
            channel.output.no_route(channel.number, message.address)
            channel.output.content(channel.number, message.header, message.body)
            channel.connection.touch()

    def close(self) -> None:
        self.confirms.close()
        self._channel = None
