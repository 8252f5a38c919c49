"""The other nodes that this one has a link to. Of each pair, the one with the lower id dials."""

# Compiled with mypyc.

from __future__ import annotations

import logging
import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final

from amqp_server.broker.queues.consumers import SharedPrefetch
from amqp_server.cluster.links.messages import ANSWER
from amqp_server.cluster.links.peer_link import PeerLink
from amqp_server.cluster.placement import Member
from amqp_server.runtime.future import Future
from amqp_server.runtime.loop import Loop
from amqp_server.server.tls import TlsFilter
from amqp_server.wire.errors import ChannelError, ReplyCode

if TYPE_CHECKING:
    from amqp_server.cluster.queues.host import Host, PeerConsumer
    from amqp_server.cluster.queues.remote_queue import RemoteQueue

log: Final = logging.getLogger(__name__)

SILENT_TICKS: Final = 12
FULL_BYTES: Final = 4 * 1024 * 1024  # with this much unsent, catching up waits
MAX_DELIVERY_BYTES: Final = 64 * 1024 * 1024  # that wait at either end of a link
_MAX_GREETING: Final = 32

# The error of a call whose link broke, or whose queue had moved. It may have taken effect.
LOST: Final = ChannelError(ReplyCode.RESOURCE_ERROR, "the link to another node was lost")
_LOST_CODE: Final = -1


class Peer:
    """It lasts as long as its link."""

    def __init__(self, link: PeerLink, disk: str, name: str, incarnation: int) -> None:
        self.link = link
        self.disk = disk
        self.name = name
        self.incarnation = incarnation
        self.is_lost = False
        self.remotes: dict[int, RemoteQueue] = {}  # our ways to its queues
        self.hosts: dict[int, Host] = {}  # its ways to ours
        self.shares: dict[int, SharedPrefetch] = {}  # its channels that consume from ours
        self.stalled: dict[PeerConsumer, None] = {}  # its consumers that wait for the link
        self.inbox_bytes = 0  # of its deliveries that wait for our clients' sockets
        self._calls: dict[int, Future] = {}
        self._numbers = 0

    def next_number(self) -> int:
        self._numbers += 1
        return self._numbers

    def send(self, message: list[Any], size_bytes: int) -> None:
        if not self.is_lost:
            self.link.send(message, size_bytes)

    def is_full(self) -> bool:
        return self.link.unsent_bytes() > FULL_BYTES

    def takes_deliveries(self) -> bool:
        return self.link.unsent_bytes() <= MAX_DELIVERY_BYTES

    def on_flushed(self) -> None:
        if self.stalled and self.takes_deliveries():
            stalled, self.stalled = self.stalled, {}
            for consumer in stalled:
                consumer.queue.wake(consumer)

    def call(self, head: list[Any], arguments: list[Any], size_bytes: int = 0) -> Future:
        """Send `head`, a number for the call, and `arguments`."""
        future, number = Future(), self.next_number()
        self._calls[number] = future
        self.send([*head, number, *arguments], size_bytes)
        if self.is_lost:
            future.fail(LOST)
        return future

    def answer_when_ready(self, number: int, future: Future) -> None:
        future.when_ready(lambda: self._answer(number, future))

    def _answer(self, number: int, future: Future) -> None:
        error = future.error
        if error is None:
            self.send([ANSWER, number, future.value, 0, ""], 0)
        else:
            code = _LOST_CODE if error is LOST else int(error.code)
            self.send([ANSWER, number, None, code, error.detail.encode(errors="replace")], 0)

    def on_answer(self, message: list[Any]) -> None:
        future, code = self._calls.pop(message[1]), message[3]
        if not code:
            future.resolve(message[2])
        else:
            detail = message[4].decode()
            future.fail(LOST if code == _LOST_CODE else ChannelError(ReplyCode(code), detail))

    def fail_calls(self) -> None:
        calls, self._calls = self._calls, {}
        for future in calls.values():
            future.fail(LOST)


Handler = Callable[[Peer, list[Any]], None]


class Peers:
    def __init__(self, loop: Loop, secret: bytes, identity: Callable[[], list[object]]) -> None:
        self.loop = loop
        self.secret = secret
        self.identity = identity  # cluster id, disk, name, incarnation
        self.linked: dict[str, Peer] = {}
        self.incarnations: dict[str, int] = {}  # of the linked ones
        self.clock_offsets: dict[str, int] = {}  # how far ahead they are, once that is known
        self.handlers: dict[int, Handler] = {ANSWER: Peer.on_answer}
        self.on_linked: Callable[[Peer], None] = lambda peer: None
        self.on_lost: Callable[[Peer], None] = lambda peer: None
        self._links: dict[PeerLink, str] = {}  # each with its disk, the one dialled, or ""
        self._last_refusal = ""

    def should_dial(self, me: str, member: Member) -> bool:
        is_tried = member.disk in self.linked or member.disk in self._links.values()
        return me < member.disk and not is_tried

    def add(self, sock: socket.socket, tls: ssl.SSLContext | None, dialled: Member | None) -> None:
        try:
            if len(self._links) - len(self.linked) >= _MAX_GREETING:
                next(link for link in self._links if link.peer is None).close("too many greetings")
            host = None if dialled is None else dialled.host
            tls_filter = None if tls is None else TlsFilter(tls, host)
            link = PeerLink(self, sock, tls_filter, bool(dialled))
        except OSError:
            sock.close()
            return
        self._links[link] = "" if dialled is None else dialled.disk

    def on_greeted(self, link: PeerLink, disk: str, name: str, incarnation: int) -> None:
        if disk in self.linked:
            self.linked[disk].link.close("it has linked again")
        self._links[link] = disk  # another node may have the address that was dialled by now
        peer = link.peer = self.linked[disk] = Peer(link, disk, name, incarnation)
        self.incarnations[disk] = incarnation
        log.info("linked to node %s", name)
        self.on_linked(peer)

    def on_closed(self, link: PeerLink, cause: str) -> None:
        del self._links[link]
        peer = link.peer
        if peer is None:
            if cause != self._last_refusal:
                log.warning("no link with the node at %s: %s", link.address, cause)
            self._last_refusal = cause
            return
        log.warning("lost the link to node %s: %s", peer.name, cause)
        peer.is_lost = True
        del self.linked[peer.disk]
        del self.incarnations[peer.disk]
        self.clock_offsets.pop(peer.disk, None)
        self.on_lost(peer)
        peer.fail_calls()

    def receive(self, peer: Peer, messages: list[Any]) -> None:
        for each in messages:
            message: list[Any] = each
            if peer.is_lost:
                return
            handler = self.handlers.get(message[0])
            if handler is None:
                peer.link.close(f"it sent a message of the unknown kind {message[0]!r:.20}")
            else:
                handler(peer, message)

    def tick(self) -> None:
        for link in list(self._links):
            link.silent_ticks += 1
            if link.silent_ticks > SILENT_TICKS:
                link.close("it has fallen silent")

    def close(self) -> None:
        for link in list(self._links):
            link.close("this node is stopping")
