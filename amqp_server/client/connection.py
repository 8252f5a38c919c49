"""The client's side of an AMQP 0-9-1 connection: bytes in, events out.

Nothing here blocks, touches a socket or reads a clock. A driver sends what is in `output`, gives
what arrives to `feed`, and calls `next_event` until that returns None. The connection logs in by
itself; once the event for connection.open-ok has come, channels may be opened.

A close by the broker is answered here, and raised from `next_event` as `ClosedByBroker`, after
every event that came before it. If only a channel was closed, the others go on.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any, Final

from librt.strings import read_u16_be, read_u32_be, read_u64_be
from pamqp import base
from pamqp.commands import Channel, Connection

from amqp_server.client.errors import ClosedByBroker, ProtocolViolation
from amqp_server.client.events import ClientEvent, ConfirmEvent, MessageEvent, MethodEvent
from amqp_server.wire import frames
from amqp_server.wire.errors import AmqpError, malformed, precondition_failed, unexpected
from amqp_server.wire.frames import BODY, HEADER, HEARTBEAT, METHOD, PAYLOAD_AT, read_tag
from amqp_server.wire.methods import decode_arguments, encode_method
from amqp_server.wire.output import Output
from amqp_server.wire.tables import Table, skip_short, to_bytes

_MIN_FRAME_BYTES: Final = 4096
_MAX_FRAME_BYTES: Final = 16 << 20
_MAX_BODY_BYTES: Final = 2 << 30
_MIN_HEADER_BYTES: Final = 14
_PUBLISH_START: Final = frames.PUBLISH.to_bytes(4) + b"\0\0"
_CAPABILITIES: Final = {
    "authentication_failure_close": True,
    "connection.blocked": True,
    "consumer_cancel_notify": True,
}


def _encode(method: type[base.Frame], *values: Any) -> bytes:
    try:
        return encode_method(method, *values)
    except TypeError as error:  # how pamqp refuses a name that is too long
        raise precondition_failed(str(error)) from None


class OutgoingConnection:
    """Channels are known by their numbers, and 0 stands for the connection itself.

    What is sent on a closed channel is dropped. A value that AMQP can't carry raises `AmqpError`,
    and nothing is sent.
    """

    def __init__(self, vhost: str, user: str, password: str, name: str) -> None:
        self.output = Output()
        self.output.raw(frames.PROTOCOL_HEADER)
        client = Table.of({"connection_name": name, "capabilities": _CAPABILITIES})
        login = to_bytes(f"\0{user}\0{password}")
        self._start_ok = _encode(Connection.StartOk, client, "PLAIN", login, "en_US")
        self._open_vhost = _encode(Connection.Open, vhost)
        self._open_channels = {0}
        self._arriving: list[MessageEvent | None] = [None]  # each channel's unfinished message
        self._data = b""
        self._at = 0

    def is_open(self, channel: int) -> bool:
        return channel in self._open_channels

    def open_channel(self) -> int:
        """Returns its number, counting from 1. The broker replies with channel.open-ok."""
        channel = len(self._arriving)
        self._arriving.append(None)
        if self.is_open(0):
            self._open_channels.add(channel)
        self.send(channel, Channel.Open)
        return channel

    def send(self, channel: int, method: type[base.Frame], *values: Any) -> None:
        """`values` are the method's arguments, as `wire.methods` describes them."""
        if self.is_open(channel):
            self.output.frame(METHOD, channel, _encode(method, *values))

    def publish(self, channel: int, address: bytes, header: bytes, body: bytes) -> None:
        """Publish as mandatory. The body size in `header` is replaced with that of `body`."""
        if self.is_open(channel):
            self.output.frame(METHOD, channel, _PUBLISH_START + address + b"\1")
            self.output.content(channel, header[:4] + len(body).to_bytes(8) + header[12:], body)

    def close(self) -> None:
        """The broker replies with connection.close-ok, once it has read all that we sent."""
        self.send(0, Connection.Close, 200, "", 0, 0)
        self.abandon()

    def abandon(self) -> None:
        """Send nothing more, not even a goodbye."""
        self._open_channels.clear()

    def feed(self, data: bytes | memoryview) -> None:
        """`data` is copied, so the driver may use its buffer again."""
        self._data, self._at = b"".join([self._data[self._at :], data]), 0

    def next_event(self) -> ClientEvent | None:
        """None if more bytes are needed. Raises `ClosedByBroker` or `ProtocolViolation`."""
        try:
            return self._read_frames(self._data, self._at)
        except AmqpError as error:
            self.abandon()
            raise ProtocolViolation(error.detail) from None

    def _read_frames(self, data: bytes, at: int) -> ClientEvent | None:
        while len(data) - at >= PAYLOAD_AT:
            kind, channel = data[at], int(read_u16_be(data, at + 1))
            size_bytes = int(read_u32_be(data, at + 3))
            if not (METHOD <= kind <= BODY or kind == HEARTBEAT) or size_bytes > _MAX_FRAME_BYTES:
                raise malformed("the answer is not AMQP 0-9-1; is the port right?")
            end = at + PAYLOAD_AT + size_bytes
            if end >= len(data):
                break
            if data[end] != frames.END:
                raise malformed("the broker sent a frame with a wrong end")
            if channel >= len(self._arriving):
                raise unexpected(f"the broker used channel {channel}, which was never opened")
            self._at = at = end + 1
            event: ClientEvent | None = None
            if kind == METHOD:
                event = self._on_method(channel, data, end - size_bytes, end)
            elif kind != HEARTBEAT:
                event = self._on_content(kind, channel, data, end - size_bytes, end)
            if event is not None:
                return event
        return None

    def _on_method(self, channel: int, data: bytes, at: int, end: int) -> ClientEvent | None:
        if self._arriving[channel] is not None:
            raise unexpected("the broker sent a method in the middle of a message")
        index = frames.read_index(data, at, end)
        at += 4
        if index == frames.DELIVER:
            message = _delivered(channel, index, data, skip_short(data, at, end), end)
        elif index in (frames.ACK, frames.NACK):
            return ConfirmEvent(channel, index, read_tag(data, at, end), data[end - 1] & 1 == 1)
        elif index == frames.GET_OK:
            message = _delivered(channel, index, data, at, end - 4)
        elif index == frames.RETURN:
            message = MessageEvent(channel, index, (data, skip_short(data, at + 2, end), end))
        else:
            return self._on_control(channel, index, data[at:end])
        self._arriving[channel] = message
        return None

    def _on_content(
        self, kind: int, channel: int, data: bytes, at: int, end: int
    ) -> MessageEvent | None:
        message = self._arriving[channel]
        if message is None:
            raise unexpected("the broker sent content that belongs to no message")
        if kind == BODY and end - at <= message.missing_bytes:
            message.add_piece(data, at, end)
        elif kind == HEADER and message.body_bytes < 0 and end - at >= _MIN_HEADER_BYTES:
            message.set_header((data, at, end), int(read_u64_be(data, at + 4)))
            if not 0 <= message.body_bytes <= _MAX_BODY_BYTES:
                raise malformed("the broker sent a message of over 2 GiB")
        else:
            raise unexpected("the broker sent a content frame that doesn't fit its message")
        if message.missing_bytes:
            return None
        self._arriving[channel] = None
        return message

    def _on_control(self, channel: int, index: int, arguments: bytes) -> MethodEvent | None:
        if index in (Connection.Close.index, Channel.Close.index):
            raise self._on_close(channel, arguments)
        values: list[Any] = decode_arguments(index, arguments)
        if index == Connection.Start.index:
            self.output.frame(METHOD, 0, self._start_ok)
        elif index == Connection.Tune.index:
            frame_max = min(max(values[1] or _MAX_FRAME_BYTES, _MIN_FRAME_BYTES), _MAX_FRAME_BYTES)
            self.output.frame_max = frame_max
            self.send(0, Connection.TuneOk, values[0], frame_max, 0)  # no heartbeats
            self.output.frame(METHOD, 0, self._open_vhost)
        else:
            return MethodEvent(channel, index, values)
        return None

    def _on_close(self, channel: int, arguments: bytes) -> ClosedByBroker:
        """The text is read leniently, because a broker may have cut it inside a character."""
        text = arguments[3 : skip_short(arguments, 2, len(arguments))].decode(errors="replace")
        if channel:
            self.send(channel, Channel.CloseOk)
            self._open_channels.discard(channel)
        else:
            self.output.frame(METHOD, 0, _encode(Connection.CloseOk))
            self.abandon()
        return ClosedByBroker(channel, int.from_bytes(arguments[:2]), text)


def _delivered(channel: int, index: int, data: bytes, at: int, end: int) -> MessageEvent:
    """`data[at:end]` holds the delivery tag, the redelivered flag and the address."""
    if skip_short(data, skip_short(data, at + 9, end), end) != end:
        raise malformed("the broker sent a delivery of the wrong size")
    message = MessageEvent(channel, index, (data, at + 9, end))
    message.tag = int(read_u64_be(data, at))
    message.redelivered = data[at + 8] != 0
    return message
