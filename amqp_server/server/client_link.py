"""Move bytes between one socket and its `ClientConnection`, without ever blocking.

Once the connection is closed, what it had left to say is sent, and the socket lingers until the
client hangs up: closing it with unread input would reset it, and the client could lose the reason.
"""

# Compiled with mypyc.

from __future__ import annotations

import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Final

from amqp_server.frontends.base import CLOSED, OPEN, ClientConnection
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.pacing import Pace
from amqp_server.runtime.poller import READ, WRITE
from amqp_server.runtime.scheduler import Timer
from amqp_server.server.seating import Guest, Seating
from amqp_server.server.tls import TlsFilter
from amqp_server.server.transport import Transport

_READ_BYTES: Final = 256 * 1024  # a connection's share of one turn
_LIGHT_BYTES: Final = 4096
_FEW_LINKS: Final = 18
_LINGER_MS: Final = 3000


class ClientLink(Guest):
    def __init__(
        self,
        loop: Loop,
        seating: Seating,
        sock: socket.socket,
        tls: TlsFilter | None,
        connect: Callable[[Callable[[], None]], ClientConnection],
        on_close: Callable[[ClientLink], None],
    ) -> None:
        super().__init__(loop, sock.fileno())
        self._seating = seating
        self._is_opening = True
        self._on_close = on_close
        self._socket = sock
        self._recv = sock.recv
        self._tls = tls
        self._is_closed = False
        self._has_said_all = False
        self._ignored_bytes = 0  # while it dozes
        self._pace = Pace()
        self._linger = Timer(loop.scheduler, self.close, real_time=True)
        self.connection = connect(self._on_touch)
        self._transport = Transport(sock, tls, self.connection.output)
        if tls is None:
            self.connection.heartbeat.before_tick = self._doze
        self.move_to(seating.opening.members)
        self.watch(READ)

    def _doze(self) -> None:
        """Until the next tick, only more than a heartbeat makes the socket ready.

        Being woken for each heartbeat would be most of what thousands of idle clients cost.
        """
        connection = self.connection
        if self._ignored_bytes and connection.flow.wants_input():
            self._read()
        self._ignore(connection.ignorable_bytes())

    def _ignore(self, size_bytes: int) -> None:
        if size_bytes != self._ignored_bytes and not self._is_closed:
            self._ignored_bytes = size_bytes
            with contextlib.suppress(OSError):  # macOS refuses once the client has gone
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size_bytes + 1)

    def _on_touch(self) -> None:
        self.loop.touched.append(self)

    def on_ready(self, events: int) -> None:
        if self._is_closed:
            return
        if events & WRITE:
            self.connection.touch()
        if events & READ:
            if not (self.is_seated or self._is_opening):
                self._seating.note_read(self)
            self.read_s = self.loop.woken_s
            if self._ignored_bytes:
                self._ignore(0)
            if self.loop.can_pace:
                self._read_at_pace()
            else:
                self._read()

    def on_hang_up(self) -> None:
        self.connection.stop_delivering()

    def _read_at_pace(self) -> None:
        pace, loop = self._pace, self.loop
        was_paced = pace.is_paced
        if was_paced and not self.connection.flow.wants_input():
            pace.stop(loop.woken_s)
        else:
            pace.note_read(loop.woken_s, self._read())
        if pace.is_paced:
            loop.paced.append(self)
        if pace.is_paced != was_paced:
            self.connection.touch()

    def _read_bytes(self) -> int:
        """Less stays in the processor's cache; more saves calls on large bodies and many links."""
        if self.connection.flow.unfinished_bytes or len(self.loop.watchers) > _FEW_LINKS:
            return _READ_BYTES
        return _READ_BYTES // 2

    def _read(self) -> int:
        """Return how many bytes came."""
        try:
            data: bytes = self._recv(self._read_bytes())
        except BlockingIOError:
            return 0
        except OSError as error:
            self._lose(str(error.strerror))
            return 0
        self.is_heavy = len(data) > _LIGHT_BYTES
        self._receive(data)  # outside the `try`: an `OSError` in the broker is not the socket's
        return len(data)

    def _receive(self, data: bytes) -> None:
        connection, tls = self.connection, self._tls
        if not len(data):
            self._lose(f"the client closed its socket without {connection.goodbye}")
        elif tls is None:
            connection.receive(data)
        elif connection.state != CLOSED:
            was_established = tls.is_established
            connection.touch()
            try:
                plain = tls.decrypt(data)
                if tls.is_established and not was_established:
                    connection.peer.tls_version = tls.version()
                    connection.peer.certificate_name = tls.certificate_name()
            except ssl.SSLError as error:
                connection.abort(f"TLS failed: {error.reason or error}")
                return
            connection.receive(plain)
            if tls.has_ended:
                connection.abort(f"the client ended TLS without {connection.goodbye}")

    def flush(self) -> None:
        connection = self.connection
        connection.is_touched = False
        if self._is_closed:
            return
        try:
            has_more = self._send()
        except OSError as error:
            self._lose(str(error.strerror))
            return
        if connection.state == CLOSED:
            self._linger.set_by(self.loop.scheduler.now_ms + _LINGER_MS)
        elif self._is_opening and connection.state == OPEN:
            self._is_opening = False
            self._seating.admit(self)
        wants_input = connection.state == CLOSED or connection.flow.wants_input()
        wakes = wants_input and not self._pace.is_paced
        self.watch((READ if wakes else 0) | (WRITE if has_more else 0))

    def _send(self) -> bool:
        """Say whether something is left."""
        sent_bytes = self._transport.send()
        if sent_bytes:
            self.connection.sent(sent_bytes)
        if self._transport.has_more():
            return True
        if self.connection.state == CLOSED and not self._has_said_all:
            self._has_said_all = True
            self._transport.end()
        return False

    def _lose(self, cause: str) -> None:
        self.connection.abort(cause)
        self.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._linger.stop()
            self.connection.detach()
            self.watch(0)
            self._seating.remove(self)
            self._socket.close()
            self._on_close(self)
