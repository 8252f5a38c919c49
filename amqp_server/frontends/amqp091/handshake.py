"""From the protocol header to connection.open-ok.

client: header        start-ok        tune-ok  open
server:        start   (login)  tune                open-ok
"""

from __future__ import annotations

import platform
from collections.abc import Callable

from pamqp.commands import Connection as Methods

from amqp_server import __version__
from amqp_server.broker.auth.logins import Logins
from amqp_server.broker.auth.users import User
from amqp_server.broker.session import Session
from amqp_server.frontends.base import OPENING, ClientConnection
from amqp_server.wire.errors import FatalError, ReplyCode, not_allowed
from amqp_server.wire.frames import FRAME_MAX, METHOD
from amqp_server.wire.methods import encode_method, method_name
from amqp_server.wire.tables import Table, to_bytes, to_text

CHANNEL_MAX = 2047
FRAME_MIN = 4096

_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)
_SERVER_PROPERTIES = Table.of(
    {
        "product": "amqp-server",
        "version": __version__,
        "platform": f"Python {platform.python_version()}",
        "cluster_name": f"amqp-server@{platform.node()}",
        "copyright": "Copyright (c) The amqp-server authors",
        "information": "Licensed under the MIT licence",
        "capabilities": dict.fromkeys(_CAPABILITIES, True),
    }
)


def _plain(response: bytes) -> tuple[str, bytes]:
    parts = response.split(b"\0", 2)
    if len(parts) != 3 or parts[0] not in (b"", parts[1]):
        raise FatalError(
            ReplyCode.ACCESS_REFUSED, "the PLAIN response is not NUL user NUL password"
        )
    return to_text(parts[1]), parts[2]


def _amqplain(response: bytes) -> tuple[str, bytes]:
    values = Table(response).values
    name, password = values.get("LOGIN"), values.get("PASSWORD")
    if not (isinstance(name, str) and isinstance(password, str)):
        raise FatalError(ReplyCode.ACCESS_REFUSED, "the AMQPLAIN response needs LOGIN and PASSWORD")
    return name, to_bytes(password)


_PASSWORD_MECHANISMS = {"AMQPLAIN": _amqplain, "PLAIN": _plain}


class Handshake:
    def __init__(self, connection: ClientConnection, logins: Logins, heartbeat_s: int) -> None:
        self.channel_max = 0  # until it has been negotiated
        self.frame_max = FRAME_MAX
        self._connection = connection
        self._peer = connection.peer
        self._logins = logins
        self._heartbeat_s = heartbeat_s
        self._expected = Methods.StartOk.index
        self._name = ""
        self._user: User | None = None

    def _send(self, payload: bytes) -> None:
        self._connection.output.frame(METHOD, 0, payload)
        self._connection.touch()

    def _mechanisms(self) -> list[str]:
        return [*_PASSWORD_MECHANISMS, *(["EXTERNAL"] if self._peer.certificate_name else [])]

    def start(self) -> None:
        mechanisms = " ".join(self._mechanisms()).encode()
        self._send(encode_method(Methods.Start, 0, 9, _SERVER_PROPERTIES, mechanisms, b"en_US"))

    def handle(self, index: int, arguments: list[object]) -> None:
        if index != self._expected:
            raise FatalError(
                ReplyCode.COMMAND_INVALID,
                f"expected '{method_name(self._expected)}', not '{method_name(index)}'",
            )
        steps: dict[int, Callable[..., None]] = {
            Methods.StartOk.index: self._start_ok,
            Methods.TuneOk.index: self._tune_ok,
            Methods.Open.index: self._open,
        }
        steps[index](*arguments)

    def _start_ok(self, properties: Table, mechanism: str, response: bytes, _locale: str) -> None:
        peer = self._peer
        peer.properties, peer.mechanism = properties.values, mechanism
        if mechanism not in self._mechanisms():
            raise FatalError(
                ReplyCode.COMMAND_INVALID,
                f"unknown authentication mechanism '{mechanism}'; "
                f"use one of {', '.join(self._mechanisms())}",
            )
        if mechanism == "EXTERNAL":
            self._name = str(peer.certificate_name)
            self._logged_in(self._logins.find(self._name, peer.host))
        else:
            self._name, password = _PASSWORD_MECHANISMS[mechanism](response)
            self._connection.pause()
            self._logins.check(self._name, password, peer.host, self._logged_in)

    def _logged_in(self, user: User | None) -> None:
        if self._connection.state != OPENING:
            return
        self._connection.resume()
        if user is None:
            self._refuse_login()
            return
        self._user = user
        self._expected = Methods.TuneOk.index
        self._send(encode_method(Methods.Tune, CHANNEL_MAX, FRAME_MAX, self._heartbeat_s))

    def _refuse_login(self) -> None:
        refusal = (
            f"Login was refused using authentication mechanism {self._peer.mechanism}. "
            f"User '{self._name[:80]}' is unknown, has another password or may not log in from here"
        )
        if self._peer.supports("authentication_failure_close"):
            self._connection.fail(FatalError(ReplyCode.ACCESS_REFUSED, refusal))
        else:
            self._connection.abort(refusal)

    def _tune_ok(self, channel_max: int, frame_max: int, heartbeat_s: int) -> None:
        channel_max, frame_max = channel_max or CHANNEL_MAX, frame_max or FRAME_MAX
        if channel_max > CHANNEL_MAX:
            raise not_allowed(f"negotiated channel_max = {channel_max} is over {CHANNEL_MAX}")
        if not FRAME_MIN <= frame_max <= FRAME_MAX:
            raise not_allowed(
                f"negotiated frame_max = {frame_max} is not from {FRAME_MIN} to {FRAME_MAX}"
            )
        self.channel_max = channel_max
        self.frame_max = self._connection.output.frame_max = frame_max
        self._connection.heartbeat.start(heartbeat_s)
        self._expected = Methods.Open.index

    def _open(self, vhost_name: str) -> None:
        connection, user = self._connection, self._user
        vhost = connection.broker.vhosts.get(vhost_name)
        if vhost is None:
            raise not_allowed(f"vhost {vhost_name} not found")
        assert user is not None
        connection.open(Session(vhost, user, self._peer.name, self._peer.sender(user.name)))
        self._send(encode_method(Methods.OpenOk))
