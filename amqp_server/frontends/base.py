"""What the rest of the broker knows of a client's connection, whatever protocol it speaks.

A protocol subclasses `ClientConnection` and `ClientChannel`, and gets a line in `protocols.py`. It
has no socket: the server calls `receive` with what it has read, and after `on_touch` it sends the
`output`, calls `sent`, and looks at `flow.wants_input` and `state`.

    OPENING --open--> OPEN --begin_finishing--> FINISHING --finish--> CLOSED
       |               |
       +---------------+--fail--> CLOSING --finish, or a timeout--> CLOSED

FINISHING means that the client has asked to close, and CLOSING that we have. If both ask at once,
the later request counts. `abort` leads from anywhere to CLOSED. Only this module sets `state`.

A protocol must also:
- call `open` within the handshake's time, at once if it has no login;
- hold each publish while `broker.alarms.is_raised`, and call `flow.block`;
- set `flow.stored_position` after a publish that is `STORED`, so that a slow disk slows the client;
- call `note_taking` before it takes messages from a queue, and `note_unsafe` when a channel ends;
- drop, in `release` and `discard`, what makes a reference cycle with a connection or a channel.
  One that has lived for long is freed by reference counting alone.
"""

# Compiled with mypyc.

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import ClassVar, Final

from amqp_server.broker.broker import Broker
from amqp_server.broker.consuming.deliveries import Deliveries
from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.session import Session
from amqp_server.frontends.client_info import ClientInfo
from amqp_server.frontends.flow import FULL_BYTES, Flow
from amqp_server.frontends.heartbeat import Heartbeat
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future, all_of
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.scheduler import Callback, Job, Scheduler, Timer
from amqp_server.wire.errors import AmqpError, ChannelError, FatalError, ReplyCode
from amqp_server.wire.output import Output

log: Final = limited_log(__name__)

OPENING: Final = 0
OPEN: Final = 1
FINISHING: Final = 2
CLOSING: Final = 3
CLOSED: Final = 4

HANDSHAKE_TIMEOUT_MS: Final = 10_000
CLOSE_TIMEOUT_MS: Final = 3_000
_SEND_US: Final = 8  # to write to a socket at all


class ClientConnection:
    protocol: ClassVar[str] = ""  # its name, as operators see it
    goodbye: ClassVar[str] = ""  # what a client should send before it hangs up, for the log

    def __init__(self, broker: Broker, peer: ClientInfo, on_touch: Callable[[], None]) -> None:
        self.broker = broker
        self.scheduler = broker.scheduler
        self.peer = peer
        self.state = OPENING
        self.connected_ms = broker.scheduler.now_ms
        self.session: Session | None = None  # from `open` until it starts to close
        self.output = Output()
        self.received_bytes = 0
        self.sent_bytes = 0
        self.is_touched = False
        self._on_touch: Callable[[], None] | None = on_touch  # until the socket is closed
        self._unsafe: list[Future] = []  # what its closed channels left under way
        self._unsafe_position = 0  # of the journal, where all that they recorded is safe
        self.flow = Flow(broker, self.output, self.touch, self.on_blocked)
        self.heartbeat = Heartbeat(self.scheduler, self.flow, self.on_quiet, self.abort)
        self._deadline = Timer(self.scheduler, self._on_deadline, real_time=True)
        self._deadline.set_after(HANDSHAKE_TIMEOUT_MS)

    # What a protocol provides

    def on_bytes(self, data: bytes) -> None:
        """Handle what has come, but only keep it while `flow.is_paused`. It may be empty."""
        raise NotImplementedError

    def on_failed(self, error: AmqpError) -> None:
        """Tell the client why its connection ends. Call `finish` once no answer is due."""
        raise NotImplementedError

    def on_blocked(self, reason: str | None) -> None:
        """An alarm holds its publishes back, or with None, they may go on."""
        raise NotImplementedError

    def on_quiet(self) -> None:
        """Nothing has been sent for half a heartbeat interval."""

    def open_channels(self) -> list[ClientChannel]:
        raise NotImplementedError

    def describe(self) -> dict[str, object]:
        """The protocol's own fields in the HTTP API."""
        return {}

    def ignorable_bytes(self) -> int:
        """How many waiting bytes could only be a heartbeat, and need no read before the tick."""
        return 0

    # The socket's side

    def receive(self, data: bytes) -> None:
        if self.state == CLOSED:
            return
        self.received_bytes += len(data)
        self.heartbeat.heard = True
        pager = self.broker.store.pager
        crowding_puts = pager.crowding_puts
        self.on_bytes(data)
        if pager.crowding_puts != crowding_puts:
            self.flow.wait_for_paging()
        if not self.flow.wants_input():
            self.touch()

    def touch(self) -> None:
        """Have the server send the output, and ask again whether to read, at the turn's end."""
        if not self.is_touched:
            self.is_touched = True
            self.scheduler.output_us += _SEND_US
            if self._on_touch is not None:
                self._on_touch()

    def detach(self) -> None:
        """The socket has been closed."""
        self._on_touch = None

    def sent(self, size_bytes: int) -> None:
        self.sent_bytes += size_bytes
        self.heartbeat.spoke = True
        if self.output.size_bytes + size_bytes > FULL_BYTES:  # it is reading, so it is alive
            self.heartbeat.heard = True
        self.flow.on_sent()

    # Opening and waiting

    def open(self, session: Session) -> None:
        """The client has logged in. Raises `FatalError` if it may not use that virtual host."""
        session.connect(self.force_close)
        self.session = session
        self.state = OPEN
        self._deadline.cancel()
        log.debug("connection from %s opened by '%s'", self.peer.describe(), session.user.name)

    def pause(self) -> None:
        self.flow.is_paused = True

    def resume(self) -> None:
        self.flow.is_paused = False
        self.scheduler.wake(Callback(lambda: self.receive(b"")))
        self.touch()

    def has_waiting_channel(self) -> bool:
        return any(channel.is_waiting for channel in self.open_channels())

    def note_unsafe(self, futures: list[Future], position: int = 0) -> None:
        self._unsafe_position = max(self._unsafe_position, position)
        if futures:
            self._unsafe = [each for each in [*self._unsafe, *futures] if not each.is_ready]

    def released(self) -> Future:
        """Ready once all that its closed channels did is safe."""
        return all_of([*self._unsafe, self.broker.catalog.synced(self._unsafe_position)])

    # Closing

    def begin_finishing(self) -> None:
        """The client has asked to close. Answer it after `release`, once `released` is ready."""
        self.state = FINISHING
        self.pause()
        self._deadline.cancel()

    def stop_delivering(self) -> None:
        """The client has gone, but its last input is unread. Others get the messages meanwhile."""
        for channel in self.open_channels():
            for consumer in channel.deliveries.consumers.values():
                consumer.stop_receiving()

    def force_close(self, reason: str) -> None:
        self.fail(FatalError(ReplyCode.CONNECTION_FORCED, reason))

    def fail(self, error: AmqpError) -> None:
        """End the connection, and tell the client why."""
        error.with_traceback(None)  # see `Future.result`
        if self.state == CLOSING or self.state == CLOSED:
            return
        if not self.broker.is_stopping:
            log.warning("closing the connection from %s: %s", self.peer.describe(), error)
        self.state = CLOSING
        self.release()
        self.resume()
        self._deadline.set_after(CLOSE_TIMEOUT_MS)
        self.on_failed(error)

    def abort(self, cause: str) -> None:
        """End the connection without a word to the client."""
        if self.state == OPEN or self.state == OPENING:
            level = logging.WARNING if self.received_bytes or self.peer.uses_tls else logging.DEBUG
            log.log(level, "the connection from %s ended: %s", self.peer.describe(), cause)
        self.finish()

    def _on_deadline(self) -> None:
        if self.state == OPENING:
            cause = f"no handshake within {HANDSHAKE_TIMEOUT_MS // 1000} s"
            log.warning("the connection from %s ended: %s", self.peer.describe(), cause)
        self.finish()

    def finish(self) -> None:
        """The server sends what is left in the output, and then closes the socket."""
        self.state = CLOSED
        self.release()
        self.pause()
        self.flow.close()
        self._deadline.stop()
        self.touch()

    def release(self) -> None:
        """Give back all that the client holds in the broker. It is safe to repeat."""
        self.heartbeat.stop()
        self.flow.stop()
        cancel_consumers([self])
        for channel in self.open_channels():
            channel.discard()
        session, self.session = self.session, None
        if session is not None:
            self.note_unsafe([session.disconnect()])


class ClientChannel(Job):
    """Where a client publishes and consumes. A protocol without channels has one a connection.

    As a job, it runs when what it was waiting for has happened.
    """

    def __init__(self, connection: ClientConnection, session: Session, number: int) -> None:
        super().__init__(True)
        self.connection = connection
        self.scheduler: Scheduler = connection.scheduler
        self.output: Output = connection.output
        self.session = session
        self.number = number
        self.counters = Counters()
        self.deliveries = Deliveries(session, self.counters, self.on_ack_timeout)
        self.may_have_stored = False  # by another way than a publish

    @property
    def is_waiting(self) -> bool:
        """Whether its input is held until something else has happened, such as a sync."""
        raise NotImplementedError

    def deliver(self, consumer_tag: bytes, tag: int, redelivered: bool, message: Message) -> None:
        """Write a consumer's delivery to the output. It is settled by that `tag`."""
        raise NotImplementedError

    def tell_cancelled(self, consumer_tag: str) -> None:
        """Tell the client that the broker has ended that consumer."""
        raise NotImplementedError

    def on_ack_timeout(self, timeout_ms: int) -> None:
        """The client has held a delivery for too long. End the channel, which gives it back."""
        raise NotImplementedError

    def note_taking(self, queue: Queue) -> None:
        if queue.stores_settlements():
            self.may_have_stored = True

    def safe_position(self) -> int:
        """Where in the journal all that it has done so far is safe, or 0 if it stored nothing."""
        if self.may_have_stored:
            return self.scheduler.journal.position()
        return self.connection.flow.stored_position if self.counters.publish else 0

    def held(self) -> list[Delivery]:
        """The deliveries that are not settled yet, also those in an open transaction."""
        return self.deliveries.unacked.all()

    def describe(self) -> dict[str, object]:
        """The protocol's own fields in the HTTP API."""
        return {}

    def fail_uncommitted(self, error: ChannelError) -> None:
        """Fail its open transaction, if that holds publishes which are routed already."""

    def discard(self) -> None:
        """The connection is ending: call `deliveries.release`, and leave `open_channels`."""
        raise NotImplementedError


def cancel_consumers(connections: list[ClientConnection]) -> None:
    """Do this before closing them, so that none is sent the messages that another gives back."""
    for connection in connections:
        for channel in connection.open_channels():
            channel.deliveries.cancel_all()
