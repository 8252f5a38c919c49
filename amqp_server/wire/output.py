"""The frames that wait to be sent on one connection, with direct encoders for the busy ones."""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Final

from librt.strings import BytesWriter, write_u16_be, write_u32_be, write_u64_be

from amqp_server.wire.errors import ReplyCode
from amqp_server.wire.frames import BODY, DELIVER, END, GET_OK, HEADER, METHOD, OVERHEAD, RETURN
from amqp_server.wire.tables import short_string

_COPY_BYTES: Final = 32 * 1024  # a larger body is sent from where it lies
_TAIL_BYTES: Final = 32 * 1024  # growing it further would copy it again and again
_MAX_BUFFERS: Final = 64
_NO_ROUTE: Final = ReplyCode.NO_ROUTE.to_bytes(2) + short_string(b"NO_ROUTE")


class Output:
    def __init__(self) -> None:
        self.frame_max = 4096
        self.size_bytes = 0
        self._tail = BytesWriter()
        self._buffers: deque[bytes | memoryview] = deque()

    def raw(self, data: bytes) -> None:
        self._tail.write(data)
        self.size_bytes += len(data)

    def whole(self, data: bytes) -> None:
        """The same without a copy."""
        self._cut()
        self._buffers.append(data)
        self.size_bytes += len(data)

    def frame(self, kind: int, channel: int, payload: bytes) -> None:
        tail = self._begin(kind, channel, len(payload))
        tail.write(payload)
        tail.append(END)

    def deliver(
        self, channel: int, consumer_tag: bytes, tag: int, redelivered: bool, address: bytes
    ) -> None:
        tail = self._begin(METHOD, channel, 14 + len(consumer_tag) + len(address))
        write_u32_be(tail, DELIVER)
        tail.append(len(consumer_tag))
        tail.write(consumer_tag)
        write_u64_be(tail, tag)
        tail.append(1 if redelivered else 0)
        tail.write(address)
        tail.append(END)

    def get_ok(self, channel: int, tag: int, redelivered: bool, address: bytes, left: int) -> None:
        tail = self._begin(METHOD, channel, 17 + len(address))
        write_u32_be(tail, GET_OK)
        write_u64_be(tail, tag)
        tail.append(1 if redelivered else 0)
        tail.write(address)
        write_u32_be(tail, left)
        tail.append(END)

    def no_route(self, channel: int, address: bytes) -> None:
        self.frame(METHOD, channel, RETURN.to_bytes(4) + _NO_ROUTE + address)

    def confirm(self, channel: int, ack_or_nack: int, tag: int, multiple: bool) -> None:
        tail = self._begin(METHOD, channel, 13)
        write_u32_be(tail, ack_or_nack)
        write_u64_be(tail, tag)
        tail.append(1 if multiple else 0)
        tail.append(END)

    def content(self, channel: int, header: bytes, body: bytes) -> None:
        self.frame(HEADER, channel, header)
        room = self.frame_max - OVERHEAD
        if len(body) <= room and len(body) <= _COPY_BYTES:
            if len(body):
                self.frame(BODY, channel, body)
            if len(self._tail) >= _TAIL_BYTES:
                self._cut()
            return
        view = memoryview(body)
        for at in range(0, len(body), room):
            part = view[at : at + room]
            self._begin(BODY, channel, len(part))
            self._cut()
            self._buffers.append(part)
            self._tail.append(END)

    def _begin(self, kind: int, channel: int, payload_bytes: int) -> BytesWriter:
        tail = self._tail
        tail.append(kind)
        write_u16_be(tail, channel)
        write_u32_be(tail, payload_bytes)
        self.size_bytes += payload_bytes + OVERHEAD
        return tail

    def _cut(self) -> None:
        if len(self._tail):
            self._buffers.append(self._tail.getvalue())
            self._tail.truncate(0)

    def peek(self) -> list[bytes | memoryview]:
        """The first buffers to send. They stay until `consume`."""
        self._cut()
        self._tail = BytesWriter()  # the old one keeps its largest size
        if len(self._buffers) <= _MAX_BUFFERS:
            return list(self._buffers)
        return list(islice(self._buffers, _MAX_BUFFERS))

    def consume(self, sent_bytes: int) -> None:
        self.size_bytes -= sent_bytes
        while sent_bytes:
            first = self._buffers.popleft()
            if len(first) > sent_bytes:
                self._buffers.appendleft(memoryview(first)[sent_bytes:])
                return
            sent_bytes -= len(first)
