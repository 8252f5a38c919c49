"""One socket to another node, served within the turn like a client's.

Each side sends a hello, and proves that it knows the cluster's secret with an HMAC over both
hellos. The side that dialled proves first. After that come lists of messages, one list a turn.
A large body is not copied to be sent, since it may be going to many queues and mirrors at once.
"""

# Compiled with mypyc.

from __future__ import annotations

import hmac
import secrets
import socket
from typing import TYPE_CHECKING, Any, Final

import msgpack

from amqp_server.cluster.links.messages import PROTOCOL_VERSION
from amqp_server.persistence.packing import LARGE_BYTES, PartPacker
from amqp_server.runtime.loop import Watcher
from amqp_server.runtime.poller import READ, WRITE
from amqp_server.runtime.scheduler import Callback
from amqp_server.server.tls import TlsFilter
from amqp_server.server.transport import Transport
from amqp_server.wire.output import Output

if TYPE_CHECKING:
    from amqp_server.cluster.links.peers import Peer, Peers

_READ_BYTES: Final = 1024 * 1024
_MAX_GREETING_BYTES: Final = 16 * 1024
_MAX_MESSAGE_BYTES: Final = (1 << 31) - 1
_PACK_BYTES: Final = 4 * 1024 * 1024


class LinkRefused(Exception):
    pass


class PeerLink(Watcher):
    def __init__(
        self, peers: Peers, sock: socket.socket, tls: TlsFilter | None, has_dialled: bool
    ) -> None:
        super().__init__(peers.loop, sock.fileno())
        self.peer: Peer | None = None  # once it has proved who it is
        self.silent_ticks = 0
        self.address = "{}:{}".format(*sock.getpeername())
        self._peers = peers
        self._socket = sock
        self._tls = tls
        self._has_dialled = has_dialled
        self._hello = [PROTOCOL_VERSION, *peers.identity(), secrets.token_bytes(16)]
        self._their_hello: list[Any] | None = None
        self._greeting_bytes = 0
        self._unpacker = msgpack.Unpacker(max_buffer_size=_MAX_GREETING_BYTES)
        self._unpacked_bytes = 0
        self._packer = PartPacker()
        self._messages: list[object] = []
        self._messages_bytes = 0
        self._output = Output()
        self._transport = Transport(sock, tls, self._output)
        self._is_touched = False
        self._is_closed = False
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if tls is not None:
            tls.decrypt(b"")  # a client's first word
        self._say(self._hello)

    def unsent_bytes(self) -> int:
        return self._messages_bytes + self._output.size_bytes

    def send(self, message: list[Any], size_bytes: int) -> None:
        self._messages.append(message)
        self._messages_bytes += size_bytes
        if self._messages_bytes > _PACK_BYTES:
            self._pack()
        self._touch()

    def _touch(self) -> None:
        if not self._is_touched:
            self._is_touched = True
            self.loop.touched.append(self)

    def _say(self, value: object) -> None:
        self._output.whole(self._packer.pack_whole(value))
        self._touch()

    def _pack(self) -> None:
        if self._messages_bytes > LARGE_BYTES:
            for part in self._packer.pack(self._messages):
                self._output.whole(part)
        elif self._messages:
            self._say(self._messages)
        self._messages, self._messages_bytes = [], 0

    def on_ready(self, events: int) -> None:
        if events & WRITE:
            self._touch()
        if self._is_closed or not events & READ:
            return
        try:
            data = self._read()
            if self.peer is None:
                data = self._greet(data)
        except BlockingIOError:
            return
        except (OSError, LinkRefused) as error:
            self.close(str(error))
            return
        peer = self.peer
        if peer is not None:
            self.silent_ticks = 0
            self._unpack(peer, data)

    def _unpack(self, peer: Peer, data: bytes) -> None:
        unpacker = self._unpacker
        unpacker.feed(data)
        self._unpacked_bytes += len(data)
        for messages in unpacker:
            if unpacker.tell() == self._unpacked_bytes > 4 * _PACK_BYTES:
                self._renew_unpacker()  # it too keeps its largest buffer
            self._peers.receive(peer, messages)

    def _renew_unpacker(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=_MAX_MESSAGE_BYTES)
        self._unpacked_bytes = 0

    def _read(self) -> bytes:
        data = self._socket.recv(_READ_BYTES)
        if not data:
            raise LinkRefused("it closed the link")
        if self._tls is None:
            return data
        self._touch()
        return self._tls.decrypt(data)

    def _proof(self, of_dialler: bool) -> bytes:
        hellos = [self._hello, self._their_hello]
        transcript = [of_dialler, hellos if self._has_dialled else hellos[::-1]]
        return hmac.digest(self._peers.secret, msgpack.packb(transcript), "sha256")

    def _greet(self, data: bytes) -> bytes:
        """Return what follows the greeting."""
        room = _MAX_GREETING_BYTES - self._greeting_bytes
        self._greeting_bytes += len(data[:room])
        self._unpacker.feed(data[:room])
        try:
            for value in self._unpacker:
                self._on_greeting(value)
                if self.peer is not None:
                    rest: bytes = self._unpacker.read_bytes(_MAX_GREETING_BYTES)
                    self._renew_unpacker()
                    return rest + data[room:]
        except (ValueError, TypeError):
            room = 0
        if len(data) >= room:
            raise LinkRefused("it does not speak the cluster's protocol, or differs in using TLS")
        return b""

    def _on_greeting(self, value: Any) -> None:
        if self._their_hello is None:
            version, cluster, *_ = value
            if version != PROTOCOL_VERSION or cluster != self._hello[1]:
                raise LinkRefused(
                    "it is of another cluster, or of a release that can't be mixed in"
                )
            self._their_hello = value
            if self._has_dialled:
                self._say(self._proof(True))
            return
        if not hmac.compare_digest(value, self._proof(not self._has_dialled)):
            raise LinkRefused("it has another cluster secret")
        if not self._has_dialled:
            self._say(self._proof(False))
        self._peers.on_greeted(self, *self._their_hello[2:5])

    def flush(self) -> None:
        self._pack()
        self._is_touched = False
        if self._is_closed:
            return
        try:
            self._transport.send()
        except OSError as error:
            self.close(str(error))
            return
        self.watch(READ | WRITE if self._transport.has_more() else READ)
        if self.peer is not None:
            self.peer.on_flushed()

    def close(self, cause: str) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.watch(0)
            self._socket.close()
            self._peers.on_closed(self, cause)
            self.loop.scheduler.soon(Callback(self._forget_peer))

    def _forget_peer(self) -> None:
        """The two refer to each other, and are too old to be collected."""
        self.peer = None
