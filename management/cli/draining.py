"""Take messages from another broker as the bytes that it sends.

Client libraries decode properties, and encoding them again changes integer widths, floats and odd
strings. So this speaks the little AMQP that it needs with the broker's own codec.
"""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pamqp import base
from pamqp.commands import Basic, Channel, Connection, Queue

from amqp_server.management.cli.connecting import Exit, Failure
from amqp_server.management.client import ApiClient
from amqp_server.wire import frames
from amqp_server.wire.methods import decode_arguments, encode_method, method_name
from amqp_server.wire.tables import NO_ARGUMENTS, Table

_FRAME_START = struct.Struct(">BHI")
_TIMEOUT_S = 60
_READ_BYTES = 256 * 1024
_CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}


class Taken(NamedTuple):
    tag: int
    parts: tuple[bytes, bytes, bytes, bytes]  # exchange, routing key, content header, body


class Source:
    """A connection with one channel. Closing it, however that happens, requeues what is unacked."""

    def __init__(self, api: ApiClient, host: str, port: int) -> None:
        self._socket = socket.create_connection((host, port), _TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if api.tls:
            self._socket = api.tls.wrap_socket(self._socket, server_hostname=host)
        self._buffer = bytearray()

    def open(self, api: ApiClient, vhost: str) -> None:
        self._socket.sendall(frames.PROTOCOL_HEADER)
        self.expect(Connection.Start)
        client = Table.of({"connection_name": "amqp-server migrate", "capabilities": _CAPABILITIES})
        login = f"\0{api.user}\0{api.password}".encode()
        self.send(Connection.StartOk, client, "PLAIN", login, "en_US")
        channel_max, frame_max, _ = self.expect(Connection.Tune)
        self.send(Connection.TuneOk, channel_max, frame_max, 0)
        self.send(Connection.Open, vhost)
        self.expect(Connection.OpenOk)
        self.send(Channel.Open)
        self.expect(Channel.OpenOk)

    def send(self, method: type[base.Frame], *values: Any) -> None:
        payload = encode_method(method, *values)
        channel = 0 if method.name.startswith("Connection.") else 1
        start = _FRAME_START.pack(frames.METHOD, channel, len(payload))
        self._socket.sendall(start + payload + bytes([frames.END]))

    def has_input(self, wait_s: float) -> bool:
        self._socket.settimeout(wait_s)
        with suppress(TimeoutError):
            self._fill(1)
        self._socket.settimeout(_TIMEOUT_S)
        return bool(self._buffer)

    def _fill(self, size_bytes: int) -> None:
        while len(self._buffer) < size_bytes:
            data = self._socket.recv(_READ_BYTES)
            if not data:
                raise ConnectionError("it closed the connection")
            self._buffer += data

    def _payload(self) -> bytes:
        kind = frames.HEARTBEAT
        while kind == frames.HEARTBEAT:
            self._fill(frames.PAYLOAD_AT)
            kind, _, size_bytes = _FRAME_START.unpack_from(self._buffer)
            if kind not in (frames.METHOD, frames.HEADER, frames.BODY, frames.HEARTBEAT):
                raise ConnectionError("it doesn't speak AMQP 0-9-1")
            self._fill(size_bytes + frames.OVERHEAD)
            payload = bytes(self._buffer[frames.PAYLOAD_AT : frames.PAYLOAD_AT + size_bytes])
            del self._buffer[: size_bytes + frames.OVERHEAD]
        return payload

    def receive(self) -> Taken | tuple[int, bytes]:
        """A message, or else a method's index and its encoded arguments."""
        payload = self._payload()
        index = frames.read_index(payload, 0, len(payload))
        if index in (Connection.Close.index, Channel.Close.index):
            code, text, *_ = decode_arguments(index, payload[4:])
            raise Failure(
                f"the source says: {text}", Exit.DENIED if code in (403, 530) else Exit.FAILED
            )
        if index == Basic.Cancel.index:
            raise Failure("the source's queue was deleted", Exit.NOT_FOUND)
        if index == frames.DELIVER:
            return self._content(payload[5 + payload[4] :])
        return self._content(payload[4:-4]) if index == frames.GET_OK else (index, payload[4:])

    def _content(self, arguments: bytes) -> Taken:
        """`arguments` are the delivery tag, the redelivered flag and the address."""
        header, address = self._payload(), arguments[9:]
        parts, missing_bytes = [], int.from_bytes(header[4:12])
        while missing_bytes > 0:
            parts.append(self._payload())
            missing_bytes -= len(parts[-1])
        exchange, key = frames.exchange_of(address), frames.routing_key_of(address)
        return Taken(int.from_bytes(arguments[:8]), (exchange, key, header, b"".join(parts)))

    def expect(self, method: type[base.Frame]) -> list[Any]:
        answer = self.receive()
        if isinstance(answer, Taken) or answer[0] != method.index:
            raise Failure(f"the source did not answer with {method_name(method.index)}")
        return decode_arguments(*answer)

    def count(self, queue: str) -> tuple[int, int]:
        """Its ready messages and its consumers."""
        self.send(Queue.Declare, queue, True, False, False, False, False, NO_ARGUMENTS)
        _, messages, consumers = self.expect(Queue.DeclareOk)
        return messages, consumers

    def finish(self) -> None:
        """Return once the broker has read every acknowledgement."""
        self.send(Connection.Close, 200, "", 0, 0)
        while self.receive()[0:2] != (Connection.CloseOk.index, b""):
            pass

    def close(self) -> None:
        self._socket.close()


@contextmanager
def opened(api: ApiClient, listener: tuple[str, int], vhost: str) -> Iterator[Source]:
    try:
        source = Source(api, *listener)
        try:
            source.open(api, vhost)
            yield source
            source.finish()
        finally:
            source.close()
    except OSError as error:
        problem = f"no AMQP connection to {listener[0]}:{listener[1]}: {error}"
        raise Failure(problem, Exit.UNREACHABLE) from None
