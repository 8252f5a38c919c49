"""One client's connection.

    OPENING --open--> OPEN --its close--> FINISHING --synced, close-ok--> CLOSED
       |               |
       +---------------+--our close--> CLOSING --its close-ok, or timeout--> CLOSED

`abort` leads from anywhere to CLOSED. The transport calls `receive`, and after `on_touch` sends
the `output`, calls `sent`, and looks at `flow.wants_input` and `state`.
"""

# Compiled with mypyc.

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Final

from pamqp import commands

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.auth.users import is_at_limit
from amqp_server.broker.broker import Broker
from amqp_server.broker.session import Session
from amqp_server.frontends.amqp091.channel import Channel
from amqp_server.frontends.amqp091.client_info import ClientInfo
from amqp_server.frontends.amqp091.flow import FULL_BYTES, Flow
from amqp_server.frontends.amqp091.framing import Framing
from amqp_server.frontends.amqp091.handshake import FRAME_MAX, Handshake
from amqp_server.frontends.amqp091.heartbeat import Heartbeat
from amqp_server.frontends.amqp091.turn_budget import METHOD_COST, TurnBudget
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Callback, Timer
from amqp_server.wire.errors import (
    AmqpError,
    FatalError,
    ReplyCode,
    not_allowed,
    unexpected,
)
from amqp_server.wire.frames import HEARTBEAT, METHOD, PROTOCOL_HEADER, read_index
from amqp_server.wire.methods import decode_arguments, encode_close, encode_method, method_name
from amqp_server.wire.output import Output

log: Final = limited_log(__name__)

OPENING: Final = 0
OPEN: Final = 1
FINISHING: Final = 2
CLOSING: Final = 3
CLOSED: Final = 4

HANDSHAKE_TIMEOUT_MS: Final = 10_000
CLOSE_TIMEOUT_MS: Final = 3_000


class Connection:
    def __init__(
        self,
        broker: Broker,
        logins: Logins,
        peer: ClientInfo,
        heartbeat_s: int,
        on_touch: Callable[[], None],
    ) -> None:
        self.broker = broker
        self.scheduler = broker.scheduler
        self.peer = peer
        self.state = OPENING
        self.connected_ms = broker.scheduler.now_ms
        self.session: Session | None = None
        self.channels: dict[int, Channel] = {}
        self.just_closed: set[int] = set()  # channels whose close-ok the client can't have seen
        self.channel_max = 0
        self.output = Output()
        self.received_bytes = 0
        self.sent_bytes = 0
        self._unsafe: list[Future] = []  # what its closed channels left under way
        self.share = TurnBudget(broker.scheduler)
        self.method_index = 0  # of the method in hand, for a close to name
        self.is_touched = False
        self._on_touch = on_touch
        self._recent: Channel | None = None
        self.flow = Flow(self)
        self.framing = Framing(self, FRAME_MAX)
        self.heartbeat = Heartbeat(self)
        self._handshake = Handshake(self, logins, heartbeat_s)
        self._deadline = Timer(self.scheduler, self._on_deadline, real_time=True)
        self._deadline.set_after(HANDSHAKE_TIMEOUT_MS)

    # The transport's side

    def receive(self, data: bytes) -> None:
        if self.state == CLOSED:
            return
        self.received_bytes += len(data)
        self.heartbeat.heard = True
        try:
            self.framing.feed(data)
        except FatalError as error:
            self.method_index = 0
            self.fail(error)
            self._finish()
        if not self.flow.wants_input():
            self.touch()

    def touch(self) -> None:
        if not self.is_touched:
            self.is_touched = True
            self._on_touch()

    def sent(self, size_bytes: int) -> None:
        self.sent_bytes += size_bytes
        self.heartbeat.spoke = True
        if self.just_closed and not self.output.size_bytes:
            self.just_closed.clear()
        if self.output.size_bytes + size_bytes > FULL_BYTES:  # it is reading, so it is alive
            self.heartbeat.heard = True
        self.flow.on_sent()

    # Frames

    def send(self, channel: int, payload: bytes) -> None:
        self.output.frame(METHOD, channel, payload)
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
        index = read_index(data, at, end) if kind == METHOD else 0
        if number in self.just_closed and index != commands.Channel.Open.index:
            if index == commands.Channel.Close.index:
                self.send(number, encode_method(commands.Channel.CloseOk))
            return
        if kind == METHOD:
            self.method_index = index
            if number:
                self._open_channel(number, data[at + 4 : end])
            else:
                self._on_method(index, data[at + 4 : end])
        elif number and kind != HEARTBEAT:
            raise FatalError(ReplyCode.CHANNEL_ERROR, "expected 'channel.open'")
        elif number or kind != HEARTBEAT:
            raise unexpected(f"a frame of type {kind} is not expected on channel {number}")

    def _on_method(self, index: int, data: bytes) -> None:
        methods = commands.Connection
        arguments = decode_arguments(index, data)
        if index == methods.Close.index:
            self._on_close()
        elif self.state == CLOSING:
            if index == methods.CloseOk.index:
                self._finish()
        elif self.state == OPENING:
            self._handshake.handle(index, arguments)
        elif index == methods.UpdateSecret.index:  # passwords don't expire, so nothing changes
            self.send(0, encode_method(methods.UpdateSecretOk))
        else:
            raise FatalError(
                ReplyCode.CHANNEL_ERROR, f"unexpected method '{method_name(index)}' on channel 0"
            )

    def _open_channel(self, number: int, data: bytes) -> None:
        session, index = self.session, self.method_index
        if self.state == CLOSING:
            return
        decode_arguments(index, data)
        if session is None or index != commands.Channel.Open.index:
            raise FatalError(ReplyCode.CHANNEL_ERROR, "expected 'channel.open'")
        user = session.user
        if len(self.channels) >= self.channel_max:
            raise not_allowed(
                f"number of channels opened ({len(self.channels)}) has reached "
                f"the negotiated channel_max ({self.channel_max})"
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

    # Opening

    def is_opening(self) -> bool:
        return self.state == OPENING

    def greet(self) -> None:
        self._handshake.start()

    def refuse_protocol(self, header: bytes) -> None:
        self.output.raw(PROTOCOL_HEADER)
        self.abort(f"expected the AMQP 0-9-1 protocol header, not {header!r}")

    def pause(self) -> None:
        self.framing.is_paused = True

    def resume(self) -> None:
        self.framing.is_paused = False
        self.scheduler.soon(Callback(lambda: self.receive(b"")))
        self.touch()

    def tune(self, channel_max: int, frame_max: int, heartbeat_s: int) -> None:
        self.channel_max = channel_max
        self.framing.frame_max = self.output.frame_max = frame_max
        self.heartbeat.start(heartbeat_s)

    def open(self, session: Session) -> None:
        session.connect(self.force_close)
        self.session = session
        self.state = OPEN
        self._deadline.cancel()
        log.debug("connection from %s opened by '%s'", self.peer.describe(), session.user.name)

    # Closing

    def _on_close(self) -> None:
        self.pause()
        self._deadline.cancel()
        self.state = FINISHING
        self.finish_if_idle()

    def finish_if_idle(self) -> None:
        """Answer the client's close once its earlier frames are done and their effects safe."""
        if self.state == FINISHING and not any(c.is_waiting for c in self.channels.values()):
            self._release()
            self.released().when_ready(lambda: self.scheduler.soon(Callback(self._close_ok)))

    def note_unsafe(self, futures: list[Future]) -> None:
        if futures:
            self._unsafe = [each for each in [*self._unsafe, *futures] if not each.is_ready]

    def released(self) -> Future:
        """Ready once all that its closed channels did is safe."""
        return all_of([*self._unsafe, self.broker.catalog.all_synced()])

    def _close_ok(self) -> None:
        if self.state == FINISHING:
            self.send(0, encode_method(commands.Connection.CloseOk))
            log.debug("connection from %s closed", self.peer.describe())
            self._finish()

    def force_close(self, reason: str) -> None:
        self.method_index = 0
        self.fail(FatalError(ReplyCode.CONNECTION_FORCED, reason))

    def fail(self, error: AmqpError) -> None:
        """Tell the client why the connection ends."""
        if self.state == CLOSING or self.state == CLOSED:
            return
        if not self.broker.is_stopping:
            log.warning("closing the connection from %s: %s", self.peer.describe(), error)
        self.state = CLOSING
        self._release()
        self.resume()
        self.send(0, encode_close(commands.Connection.Close, error, self.method_index))
        self._deadline.set_after(CLOSE_TIMEOUT_MS)

    def abort(self, cause: str) -> None:
        """End the connection without a word to the client."""
        if self.state == OPEN or self.state == OPENING:
            level = logging.WARNING if self.received_bytes or self.peer.uses_tls else logging.DEBUG
            log.log(level, "the connection from %s ended: %s", self.peer.describe(), cause)
        self._finish()

    def _on_deadline(self) -> None:
        if self.state == OPENING:
            cause = f"no handshake within {HANDSHAKE_TIMEOUT_MS // 1000} s"
            log.warning("the connection from %s ended: %s", self.peer.describe(), cause)
        self._finish()

    def _finish(self) -> None:
        self.state = CLOSED
        self._release()
        self.pause()
        self._deadline.cancel()
        self.touch()

    def _release(self) -> None:
        self.heartbeat.timer.cancel()
        self.flow.stop()
        channels = list(self.channels.values())
        for channel in channels:  # first, so that none of them is sent what another gives back
            channel.deliveries.cancel_all()
        for channel in channels:
            channel.discard()
        session, self.session = self.session, None
        if session is not None:
            self.note_unsafe([session.disconnect()])
