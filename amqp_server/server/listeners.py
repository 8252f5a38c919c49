"""Listen, accept, and keep count of the connections."""

from __future__ import annotations

import contextlib
import errno
import resource
import socket
import ssl
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple

from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.broker import Broker
from amqp_server.frontends.client_info import ClientInfo, endpoint
from amqp_server.frontends.protocols import PROTOCOLS
from amqp_server.runtime.log_limit import limited_log
from amqp_server.runtime.loop import Loop, Watcher
from amqp_server.runtime.poller import READ
from amqp_server.runtime.scheduler import Timer
from amqp_server.server.client_link import ClientLink
from amqp_server.server.seating import Seating
from amqp_server.server.settings import DEFAULT_PORTS, Settings, StartupError
from amqp_server.server.tls import TlsFilter, server_context

log = limited_log(__name__)

RESERVED_DESCRIPTORS = 160  # for the data directory and the HTTP API
_WANTED_DESCRIPTORS = 1 << 20
_MAX_ACCEPTS = 32  # between two polls of the lane, so that handshakes keep up
_PAUSE_MS = 100
_KEEPALIVE_IDLE_S = 60


class Port(NamedTuple):
    """A socket that listens."""

    scheme: str  # a key of DEFAULT_PORTS
    socket: socket.socket
    tls: ssl.SSLContext | None

    @property
    def address(self) -> tuple[str, int]:
        host, port = self.socket.getsockname()[:2]
        return host, port

    @property
    def url(self) -> str:
        return f"{self.scheme}://{endpoint(*self.address)}"


def _listen(host: str, port: int) -> socket.socket:
    family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    sock = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=host == "::")
    if hasattr(socket, "TCP_CONGESTION") and ip_address(address[0]).is_loopback:
        # Loopback has no congestion, and where BBR is the default, its pacing costs a third.
        with contextlib.suppress(OSError):  # a sandbox may not allow the choice
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
    return sock


def open_port(scheme: str, host: str, port: int | None, settings: Settings) -> socket.socket:
    """With --port set, default ports that are taken give way, so that brokers can share a host."""
    may_move = settings.port not in (None, DEFAULT_PORTS["amqp"])
    number = DEFAULT_PORTS[scheme] if port is None else port
    try:
        return _listen(host, number)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE and port is None and may_move:
            return _listen(host, 0)
        if code == errno.EADDRINUSE:
            cause = "the port is in use; stop what holds it, or choose another"
        else:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"cannot listen for {scheme} on {endpoint(host, number)}: {cause}"
        ) from None


def open_ports(settings: Settings) -> list[Port]:
    tls = server_context(settings)
    wanted = [
        ("amqp", settings.bind, settings.port, None),
        ("amqps", settings.bind, settings.tls_port, tls),
        ("http", settings.http_bind, settings.http_port, None),
        ("https", settings.http_bind, settings.https_port, tls),
    ]
    return [
        Port(scheme, open_port(scheme, host, port, settings), context)
        for scheme, host, port, context in wanted
        if (context is not None if scheme.endswith("s") else not settings.tls_only)
    ]


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


class ClientLinks:
    """All open sockets to clients, of any protocol but HTTP."""

    def __init__(self, loop: Loop, broker: Broker, logins: Logins, heartbeat_s: int) -> None:
        self.loop = loop
        self.broker = broker
        self.logins = logins
        self.heartbeat_s = heartbeat_s
        self.all: dict[ClientLink, None] = {}
        self.seating = Seating(loop)
        self.accepted = 0
        self._is_refusing = False
        raise_descriptor_limit()

    @property
    def limit(self) -> int:
        """Read anew each time, because prlimit can change it while the broker runs."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(descriptors - RESERVED_DESCRIPTORS, descriptors // 4)

    def add(self, sock: socket.socket, port: Port) -> None:
        """Serve a socket that was just accepted. Raises `OSError` if it has gone already."""
        was_refusing, self._is_refusing = self._is_refusing, len(self.all) >= self.limit
        if self._is_refusing:
            if not was_refusing:
                log.warning("refusing connections: %d is all that ulimit -n allows", self.limit)
            sock.close()
            return
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        # Keepalive finds a vanished client that has turned heartbeats off.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
        if hasattr(socket, "TCP_KEEPIDLE"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S)
        remote, local = sock.getpeername(), sock.getsockname()
        tls = None if port.tls is None else TlsFilter(port.tls)
        peer = ClientInfo(remote[0], remote[1], local[0], local[1], uses_tls=tls is not None)
        connect = partial(PROTOCOLS[port.scheme], self.broker, self.logins, peer, self.heartbeat_s)
        self.all[ClientLink(self.loop, self.seating, sock, tls, connect, self.all.pop)] = None
        self.accepted += 1

    def close(self) -> None:
        for link in list(self.all):
            link.close()
        self.seating.close()


class Listener(Watcher):
    def __init__(self, links: ClientLinks, port: Port) -> None:
        super().__init__(links.loop, port.socket.fileno())
        self._links = links
        self._port = port
        self._pause = Timer(links.loop.scheduler, lambda: self.watch(READ))
        port.socket.setblocking(False)
        self.move_to(links.seating.opening.members)
        self.watch(READ)

    def on_ready(self, events: int) -> None:
        for _ in range(_MAX_ACCEPTS):
            try:
                sock, _ = self._port.socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors or buffers; the client waits in the backlog
                self.watch(0)
                self._pause.set_after(_PAUSE_MS)
                return
            try:
                self._links.add(sock, self._port)
            except OSError:
                sock.close()
            if not self.loop.scheduler.chores.has_time():
                return

    def close(self) -> None:
        self._pause.stop()
        self.watch(0)
        self._port.socket.close()
