"""One AMQP connection on a bare socket: blocking while it is set up, and non-blocking under load.

Heartbeats are off, because the load itself notices a broker that has gone silent.
"""

import socket
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from pamqp.base import Frame
from pamqp.commands import Channel, Connection

from amqp_server.management.perf.errors import LoadError, unexpected
from amqp_server.wire.frames import METHOD, OVERHEAD, PAYLOAD_AT, PROTOCOL_HEADER
from amqp_server.wire.methods import decode_arguments, encode_method, method_name
from amqp_server.wire.output import Output
from amqp_server.wire.tables import Table, to_bytes

_FRAME_MAX = 131_072
_READ_BYTES = 256 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}
_CLIENT = Table.of({"connection_name": "amqp-server perf", "capabilities": _CAPABILITIES})
_scratch = memoryview(bytearray(_READ_BYTES))


class Target:
    """A broker's address and login. Raises ValueError for a bad URL or CA file."""

    def __init__(self, url: str, ca_file: Path | None = None) -> None:
        try:
            parts = urlsplit(url)
            self.port = parts.port or {"amqp": 5672, "amqps": 5671}[parts.scheme]
            usable = parts.scheme in ("amqp", "amqps") and not (parts.query or parts.fragment)
        except (ValueError, KeyError):
            usable = False
        if not (usable and parts.hostname) or "@" in parts.path:
            raise ValueError(
                "the URL must be like amqp://USER:PASSWORD@HOST:5672/VHOST, or amqps://, "
                "with any / ? # in the password percent-encoded"
            )
        self.host = parts.hostname
        self.user = unquote(parts.username or "guest")
        self.password = unquote((parts.password or "") if parts.username else "guest")
        self.vhost = unquote(parts.path[1:]) or "/"
        try:
            is_tls = parts.scheme == "amqps"
            self.tls = ssl.create_default_context(cafile=ca_file) if is_tls else None
        except OSError as error:
            raise ValueError(f"cannot use {ca_file} as a CA file: {error}") from None


class Link:
    """Logged in, with channels 1 to `channels` open."""

    def __init__(self, target: Target, timeout_s: float, channels: int = 1) -> None:
        self.output = Output()
        self.unread = b""
        self._is_tls = target.tls is not None
        self.socket = socket.create_connection((target.host, target.port), timeout_s)
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if target.tls:
                self.socket = target.tls.wrap_socket(self.socket, server_hostname=target.host)
            self._log_in(target)
            for channel in range(1, channels + 1):
                self.call(channel, Channel.Open)
        except BaseException:
            self.socket.close()
            raise

    def _log_in(self, target: Target) -> None:
        self.socket.sendall(PROTOCOL_HEADER)
        self._expect([Connection.Start.name])
        login = to_bytes(f"\0{target.user}\0{target.password}")
        self.send(0, Connection.StartOk, _CLIENT, "PLAIN", login, "en_US")
        channel_max, frame_max, _ = self._expect([Connection.Tune.name])
        self.output.frame_max = min(frame_max or _FRAME_MAX, _FRAME_MAX)
        self.send(0, Connection.TuneOk, channel_max, self.output.frame_max, 0)
        self.call(0, Connection.Open, target.vhost)

    def send(self, channel: int, method: type[Frame], *values: Any) -> None:
        self.output.frame(METHOD, channel, encode_method(method, *values))

    def call(self, channel: int, method: type[Frame], *values: Any) -> list[Any]:
        self.send(channel, method, *values)
        return self._expect(method.valid_responses)

    def _expect(self, names: list[str]) -> list[Any]:
        self.flush()
        head = self._take(PAYLOAD_AT)
        size_bytes = int.from_bytes(head[3:])
        if head[0] != METHOD or size_bytes > _FRAME_MAX - OVERHEAD:
            raise LoadError("the answer is not AMQP 0-9-1; is the port right?")
        payload = self._take(size_bytes + 1)[:-1]
        index = int.from_bytes(payload[:4])
        if method_name(index) not in map(str.lower, names):
            raise unexpected(payload)
        return decode_arguments(index, payload[4:])

    def _take(self, size_bytes: int) -> bytes:
        while len(self.unread) < size_bytes:
            self.unread += _scratch[: self._read_into(_scratch)]
        taken, self.unread = self.unread[:size_bytes], self.unread[size_bytes:]
        return taken

    def _read_into(self, room: memoryview) -> int:
        if size_bytes := self.socket.recv_into(room):
            return size_bytes
        raise ConnectionError("the broker hung up")

    def read(self) -> bytes:
        """What was left unread, and what has arrived since."""
        filled = 0
        try:
            filled = self._read_into(_scratch)
            # TLS gives one record at a time. None may be read in part, for the rest wakes nobody.
            while self._is_tls and filled <= _READ_BYTES // 2:
                filled += self._read_into(_scratch[filled:])
        except _WOULD_BLOCK:
            pass
        except ConnectionError:
            if not filled:
                raise
        return self.unread + _scratch[:filled]

    def flush(self) -> bool:
        """Send what the socket will take. Returns whether that was all."""
        output = self.output
        try:
            while output.size_bytes:
                buffers = output.peek()
                sent = (
                    self.socket.send(buffers[0]) if self._is_tls else self.socket.sendmsg(buffers)
                )
                output.consume(sent)
        except _WOULD_BLOCK:
            return False
        return True

    def close(self, wait_s: float) -> None:
        """Say goodbye if the broker still listens, so that it logs no lost connection."""
        with self.socket, suppress(OSError, LoadError):
            self.socket.settimeout(wait_s)
            self.call(0, Connection.Close, 200, "", 0, 0)
