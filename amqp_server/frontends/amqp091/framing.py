"""Split a connection's bytes into frames.

A large body frame that a read cuts short is passed on as two, since joining it would be a copy.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from librt.strings import read_u16_be, read_u32_be

from amqp_server.frontends.flow import Flow
from amqp_server.wire import frames
from amqp_server.wire.errors import malformed

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.connection import Connection

_SPLIT_BYTES: Final = 16 * 1024
_HEADERS: Final = (frames.PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")


class Framing:
    """It is told with each call which connection the frames go `to`, so the two form no cycle."""

    def __init__(self, flow: Flow, frame_max: int) -> None:
        self.frame_max = frame_max
        self._flow = flow
        self._has_header = False
        self._unread = b""
        self._body_channel = 0
        self._body_left = 0  # of a body frame that is being passed on in parts

    def feed(self, to: Connection, data: bytes) -> None:
        """Pass on every whole frame. Raises `FatalError` where no next frame can be found."""
        at = self._finish_body(to, data) if self._body_left else self._finish_frame(to, data)
        if len(self._unread):
            data, at, self._unread = self._unread + data[at:], 0, b""
        at = self._read_frames(to, data, at) if self._has_header else self._read_header(to, data)
        if at < len(data):
            self._unread = data[at:]

    def is_between_frames(self) -> bool:
        return not len(self._unread) and not self._body_left

    def _finish_body(self, to: Connection, data: bytes) -> int:
        """Go on with the frame that `_split_body` began, and say where the rest starts."""
        left, self._body_left = self._body_left, 0
        if not self._flow.is_paused:
            if left < len(data):
                return self._pass_on(to, frames.BODY, self._body_channel, data, 0, left)
            if self._split_body(to, self._body_channel, data, 0, left):
                return len(data)
        self._unread = bytes([frames.BODY]) + self._body_channel.to_bytes(2) + left.to_bytes(4)
        return 0

    def _split_body(self, to: Connection, channel: int, data: bytes, at: int, end: int) -> bool:
        """Pass on what there is, if that is much. The last part must come with the end marker."""
        if len(data) - at < _SPLIT_BYTES or end == len(data):
            return False
        if not to.awaits_body(channel, end - at):  # it is judged as a whole
            return False
        self._body_channel, self._body_left = channel, end - len(data)
        to.on_frame(frames.BODY, channel, data, at, len(data))
        return True

    def _finish_frame(self, to: Connection, data: bytes) -> int:
        """Complete a begun frame without copying the rest of `data`, and say where that starts."""
        begun = self._unread
        if len(begun) < frames.PAYLOAD_AT or not self._has_header:
            return 0
        missing = int(read_u32_be(begun, 3)) + frames.OVERHEAD - len(begun)
        if not 0 < missing < len(data):
            return 0
        frame, self._unread = b"".join([begun, memoryview(data)[:missing]]), b""
        if self._read_frames(to, frame, 0) == 0:
            self._unread = frame
        return missing

    def _read_header(self, to: Connection, data: bytes) -> int:
        start = data[: len(frames.PROTOCOL_HEADER)]
        if not any(header.startswith(start) for header in _HEADERS):
            to.refuse_protocol(start)
            return len(data)
        if start not in _HEADERS:
            return 0
        self._has_header = True
        to.greet()
        return self._read_frames(to, data, len(start))

    def _read_frames(self, to: Connection, data: bytes, at: int) -> int:
        while len(data) - at >= frames.PAYLOAD_AT and not self._flow.is_paused:
            kind = data[at]
            size_bytes = int(read_u32_be(data, at + 3))
            if (kind < frames.METHOD or kind > frames.BODY) and kind != frames.HEARTBEAT:
                raise malformed(f"unknown frame type {kind}")
            if size_bytes > self.frame_max:
                raise malformed(
                    f"frame_too_large: {size_bytes} bytes, but frame_max is {self.frame_max}"
                )
            channel, start = int(read_u16_be(data, at + 1)), at + frames.PAYLOAD_AT
            end = start + size_bytes
            if end >= len(data):
                is_split = kind == frames.BODY and self._split_body(to, channel, data, start, end)
                return len(data) if is_split else at
            at = self._pass_on(to, kind, channel, data, start, end)
        return at

    def _pass_on(
        self, to: Connection, kind: int, channel: int, data: bytes, at: int, end: int
    ) -> int:
        if data[end] != frames.END:
            raise malformed(f"invalid frame end marker {data[end]}")
        to.on_frame(kind, channel, data, at, end)
        return end + 1
