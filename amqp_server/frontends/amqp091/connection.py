"""An AMQP 0-9-1 connection: its channels, and the methods on channel 0."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Final

from pamqp import commands

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.auth.users import is_at_limit
from amqp_server.broker.broker import Broker
from amqp_server.frontends import base
from amqp_server.frontends.amqp091.channel import Channel
from amqp_server.frontends.amqp091.framing import Framing
from amqp_server.frontends.amqp091.handshake import Handshake
from amqp_server.frontends.client_info import ClientInfo
from amqp_server.frontends.turn_budget import METHOD_COST
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Callback
from amqp_server.wire import frames
from amqp_server.wire.errors import AmqpError, FatalError, ReplyCode, not_allowed, unexpected
from amqp_server.wire.methods import decode_arguments, encode_close, encode_method, method_name

log: Final = limited_log(__name__)


class Connection(base.ClientConnection):
    protocol: ClassVar[str] = "AMQP 0-9-1"
    goodbye: ClassVar[str] = "connection.close"

    def __init__(
        self,
        broker: Broker,
        logins: Logins,
        peer: ClientInfo,
        heartbeat_s: int,
        on_touch: Callable[[], None],
    ) -> None:
        super().__init__(broker, peer, on_touch)
        self.channels: dict[int, Channel] = {}
        self.just_closed: set[int] = set()  # channels whose close-ok the client can't have seen
        self.method_index = 0  # of the method in hand, for a close to name
        self._recent: Channel | None = None
        self._channel_max = 0  # until it has been negotiated
        self._framing = Framing(self.flow, frames.FRAME_MAX)
        self._handshake: Handshake | None = Handshake(self, logins, heartbeat_s)  # while OPENING

    def on_bytes(self, data: bytes) -> None:
        try:
            self._framing.feed(self, data)
        except FatalError as error:
            self.method_index = 0
            self.fail(error)
            self.finish()

    def on_failed(self, error: AmqpError) -> None:
        index = 0 if error.code == ReplyCode.CONNECTION_FORCED else self.method_index
        self.send(0, encode_close(commands.Connection.Close, error, index))

    def on_blocked(self, reason: str | None) -> None:
        if reason is None:
            notice = encode_method(commands.Connection.Unblocked)
            for channel in self.channels.values():
                channel.unblock()
        else:
            notice = encode_method(commands.Connection.Blocked, reason)
        if self.peer.supports("connection.blocked"):
            self.send(0, notice)

    def on_quiet(self) -> None:
        if not self.output.size_bytes:
            self.output.frame(frames.HEARTBEAT, 0, b"")
            self.touch()

    def open_channels(self) -> list[base.ClientChannel]:
        return list(self.channels.values())

    def describe(self) -> dict[str, object]:
        return {"channel_max": self._channel_max, "frame_max": self._framing.frame_max}

    def ignorable_bytes(self) -> int:
        is_idle = self.state == base.OPEN and self._framing.is_between_frames()
        return frames.OVERHEAD if is_idle else 0

    def sent(self, size_bytes: int) -> None:
        if self.just_closed and not self.output.size_bytes:
            self.just_closed.clear()
        super().sent(size_bytes)

    # Frames

    def send(self, channel: int, payload: bytes) -> None:
        self.output.frame(frames.METHOD, channel, payload)
        self.touch()

    def on_frame(self, kind: int, number: int, data: bytes, at: int, end: int) -> None:
        channel = self._recent
        if channel is None or channel.number != number:
            channel = self._recent = self.channels.get(number)
        try:
            if channel is not None:
                channel.on_frame(kind, data, at, end)
            else:
                self._on_own_frame(kind, number, data, at, end)
        except FatalError as error:
            self.fail(error)

    def awaits_body(self, number: int, size_bytes: int) -> bool:
        """Whether that channel would take so much more of a body now."""
        channel = self.channels.get(number)
        if channel is None or channel.is_waiting:
            return False
        return size_bytes <= channel.publishing.missing_bytes()

    def _on_own_frame(self, kind: int, number: int, data: bytes, at: int, end: int) -> None:
        index = frames.read_index(data, at, end) if kind == frames.METHOD else 0
        if number in self.just_closed and index != commands.Channel.Open.index:
            if index == commands.Channel.Close.index:
                self.send(number, encode_method(commands.Channel.CloseOk))
            return
        if kind == frames.METHOD:
            self.method_index = index
            if number:
                self._open_channel(number, data[at + 4 : end])
            else:
                self._on_method(index, data[at + 4 : end])
        elif number and kind != frames.HEARTBEAT:
            raise FatalError(ReplyCode.CHANNEL_ERROR, "expected 'channel.open'")
        elif number or kind != frames.HEARTBEAT:
            raise unexpected(f"a frame of type {kind} is not expected on channel {number}")

    def _on_method(self, index: int, data: bytes) -> None:
        methods = commands.Connection
        arguments = decode_arguments(index, data)
        if index == methods.Close.index:
            self.begin_finishing()
            self.finish_if_idle()
        elif self.state == base.CLOSING:
            if index == methods.CloseOk.index:
                self.finish()
        elif self._handshake is not None:
            self._shake_hands(self._handshake, index, arguments)
        elif index == methods.UpdateSecret.index:  # passwords don't expire, so nothing changes
            self.send(0, encode_method(methods.UpdateSecretOk))
        else:
            raise FatalError(
                ReplyCode.CHANNEL_ERROR, f"unexpected method '{method_name(index)}' on channel 0"
            )

    def _open_channel(self, number: int, data: bytes) -> None:
        session, index = self.session, self.method_index
        if self.state == base.CLOSING:
            return
        decode_arguments(index, data)
        if session is None or index != commands.Channel.Open.index:
            raise FatalError(ReplyCode.CHANNEL_ERROR, "expected 'channel.open'")
        user, channel_max = session.user, self._channel_max
        if len(self.channels) >= channel_max:
            raise not_allowed(
                f"number of channels opened ({len(self.channels)}) has reached "
                f"the negotiated channel_max ({channel_max})"
            )
        if is_at_limit(user.limits, "max-channels", user.channel_count):
            raise not_allowed(
                f"number of channels opened for user '{user.name}' has reached "
                f"the maximum allowed user limit of ({user.limits['max-channels']})"
            )
        self.channels[number] = Channel(self, session, number)
        user.channel_count += 1
        self.send(number, encode_method(commands.Channel.OpenOk))
        self.channels[number].spend(METHOD_COST)

    def remove_channel(self, channel: Channel) -> None:
        del self.channels[channel.number]
        self._recent = None
        channel.session.user.channel_count -= 1

    # Opening and closing

    def greet(self) -> None:
        if self._handshake is not None:
            self._handshake.start()

    def _shake_hands(self, handshake: Handshake, index: int, arguments: list[object]) -> None:
        handshake.handle(index, arguments)
        self._framing.frame_max, self._channel_max = handshake.frame_max, handshake.channel_max
        if self.state == base.OPEN:
            self._handshake = None

    def release(self) -> None:
        self._handshake = None
        super().release()

    def refuse_protocol(self, header: bytes) -> None:
        self.output.raw(frames.PROTOCOL_HEADER)
        self.abort(f"expected the AMQP 0-9-1 protocol header, not {header!r}")

    def finish_if_idle(self) -> None:
        """Answer the client's close once its earlier frames are done and their effects safe."""
        if self.state == base.FINISHING and not self.has_waiting_channel():
            self.release()
            self.released().when_ready(lambda: self.scheduler.wake(Callback(self._close_ok)))

    def _close_ok(self) -> None:
        if self.state == base.FINISHING:
            self.send(0, encode_method(commands.Connection.CloseOk))
            log.debug("connection from %s closed", self.peer.describe())
            self.finish()
