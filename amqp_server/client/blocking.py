"""Drive an `OutgoingConnection` over TCP or TLS, for a program that can afford to wait.

The socket itself never blocks. Whenever we wait, we both send and read, so a broker that is busy
sending to us can't deadlock with us. A program with a selector of its own calls `read` and `flush`.

Heartbeats are off, since a command may wait on its pipe for any length of time. TCP keepalives
notice a vanished broker instead.
"""

import mmap
import select
import socket
import ssl
from collections import deque
from contextlib import suppress
from typing import Any

from pamqp.base import Frame
from pamqp.commands import Channel, Connection

from amqp_server.client.address import BrokerAddress
from amqp_server.client.connection import OutgoingConnection
from amqp_server.client.errors import ClientError, ConnectionLost
from amqp_server.client.events import ClientEvent, MethodEvent
from amqp_server.wire.methods import method_name

_READ_BYTES = 256 * 1024
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


def _connect(address: BrokerAddress, timeout_s: float) -> socket.socket:
    stream = socket.create_connection((address.host, address.port), timeout_s)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if address.tls:
        stream = address.tls.wrap_socket(stream, server_hostname=address.host)
    stream.setblocking(False)
    return stream


class BlockingClient:
    """Logged in, with channels 1 to `channels` open. Whatever goes wrong is a `ClientError`.

    `timeout_s` is how long the broker may be silent when it owes an answer. It can be changed
    later, also to None for no limit.
    """

    def __init__(
        self, address: BrokerAddress, name: str, timeout_s: float, channels: int = 1
    ) -> None:
        self.connection = OutgoingConnection(address.vhost, address.user, address.password, name)
        self.timeout_s: float | None = timeout_s
        self._is_tls = address.tls is not None
        self._buffer = memoryview(mmap.mmap(-1, _READ_BYTES))  # takes memory only as it is used
        self._set_aside: deque[ClientEvent] = deque()  # what came while a call awaited its reply
        try:
            self.socket = _connect(address, timeout_s)
        except (OSError, UnicodeError) as error:
            raise self._lose(error) from None
        try:
            self._await_reply(0, Connection.OpenOk.name)
            for _ in range(channels):
                self._await_reply(self.connection.open_channel(), Channel.OpenOk.name)
        except BaseException:
            self.close(0)
            raise

    def send(self, channel: int, method: type[Frame], *values: Any) -> None:
        self.connection.send(channel, method, *values)
        self.flush()

    def call(self, channel: int, method: type[Frame], *values: Any) -> list[Any]:
        """Send a method, and return the arguments of its `-ok`."""
        self.send(channel, method, *values)
        return self._await_reply(channel, method.valid_responses[0])

    def receive(self) -> ClientEvent:
        """The next event. Raises `ConnectionLost` if the broker is silent for `timeout_s`."""
        return self._set_aside.popleft() if self._set_aside else self._await_event()

    def poll(self, wait_s: float | None) -> ClientEvent | None:
        """The next event, or None once the broker has been silent for `wait_s`."""
        return self._set_aside.popleft() if self._set_aside else self._next_event(wait_s)

    def _await_reply(self, channel: int, name: str) -> list[Any]:
        while True:
            event = self._await_event()
            is_reply = event.channel == channel and method_name(event.index) == name.lower()
            if is_reply and isinstance(event, MethodEvent):
                return event.values
            self._set_aside.append(event)

    def _await_event(self) -> ClientEvent:
        if event := self._next_event(self.timeout_s):
            return event
        raise self._lose("timed out")

    def _next_event(self, wait_s: float | None) -> ClientEvent | None:
        while not (event := self.connection.next_event()):
            poller = select.poll()
            poller.register(self.socket, select.POLLIN | (0 if self.flush() else select.POLLOUT))
            if not poller.poll(None if wait_s is None else min(wait_s * 1000, 2**31 - 1)):
                return None
            self.read()
        return event

    def read(self) -> None:
        """Feed the connection what has arrived, without waiting."""
        filled = 0
        try:
            filled = self._read_into(self._buffer)
            # TLS gives one record at a time. Always leave room for a whole one, because the
            # rest of a record that was read in part would not make the socket readable again.
            while self._is_tls and filled <= _READ_BYTES // 2:
                filled += self._read_into(self._buffer[filled:])
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            if not filled:  # otherwise handle what did arrive; the next read fails
                raise self._lose(error) from None
        self.connection.feed(self._buffer[:filled])

    def _read_into(self, room: memoryview) -> int:
        if size_bytes := self.socket.recv_into(room):
            return size_bytes
        raise ConnectionError("the broker hung up")

    def flush(self) -> bool:
        """Send what the socket will take, without waiting. Returns whether that was all."""
        output, stream = self.connection.output, self.socket
        try:
            while output.size_bytes:
                buffers = output.peek()
                output.consume(stream.send(buffers[0]) if self._is_tls else stream.sendmsg(buffers))
        except _WOULD_BLOCK:
            return False
        except OSError as error:
            raise self._lose(error) from None
        return True

    def _lose(self, cause: object) -> ConnectionLost:
        self.connection.abandon()
        return ConnectionLost(str(cause))

    def finish(self) -> None:
        """Close the connection, and return once the broker has read all that we sent."""
        if self.connection.is_open(0):
            self.connection.close()
            while self.receive().index != Connection.CloseOk.index:
                pass
        self.flush()  # perhaps our answer to the broker's own close

    def close(self, wait_s: float = 30) -> None:
        """Close the socket, after an AMQP close if possible, so the broker logs no warning."""
        self.timeout_s = wait_s
        with self.socket, suppress(ClientError):
            self.finish()
