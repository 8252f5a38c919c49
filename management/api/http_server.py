"""Run Hypercorn on one accepted connection at a time, so that the caller can bound them."""

import logging
import re
from functools import partial
from http import HTTPStatus
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from amqp_server.management.api import peers
from amqp_server.management.api.app import App
from amqp_server.management.api.rates import Rates
from amqp_server.server.listeners import Port
from amqp_server.server.node import Node

_SEND_TIMEOUT_S = 30
_SEND_BYTES = 256 * 1024
_CYCLIC_CLASSES = {  # of Hypercorn and its libraries; no two connections share an instance
    "TCPServer",
    "ProtocolWrapper",
    "H11Protocol",
    "H2Protocol",
    "H2Connection",
    "PriorityTree",
    "Stream",
    "SSLStream",
}
_BARE_STATUS = re.compile(rb"HTTP/1\.1 (\d{3}) (?=\r\n)")


def _with_reason_phrase(data: bytes) -> bytes:
    """Add the reason phrase, such as "Not Found", to a status line.

    Hypercorn sends none, and some clients show it or match on it.
    """
    if line := _BARE_STATUS.match(data):
        return line[0] + HTTPStatus(int(line[1])).phrase.encode() + data[line.end() :]
    return data


class _Impatient:
    """A stream that gives up on a client who has stopped reading."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def send_all(self, data: bytes) -> None:
        data = _with_reason_phrase(data)
        for at in range(0, len(data), _SEND_BYTES):
            with trio.move_on_after(_SEND_TIMEOUT_S) as timeout:
                await self._stream.send_all(data[at : at + _SEND_BYTES])
            if timeout.cancelled_caught:
                await trio.aclose_forcefully(self._stream)
                raise trio.BrokenResourceError


class HttpServer:
    def __init__(self, node: Node, rates: Rates) -> None:
        self.answer_peer = partial(peers.answer, node, rates)
        self._app = ASGIWrapper(cast(Any, App(node, rates)))
        self._context = WorkerContext(None)
        self._config = config = Config()
        config.errorlog = logging.getLogger(__name__)
        config.include_server_header = False
        config.ssl_handshake_timeout = 10
        config.keep_alive_timeout = 5
        config.h2_max_concurrent_streams = 8

    async def converse(self, plain: trio.SocketStream, port: Port) -> None:
        stream: trio.abc.Stream = plain
        if port.tls is not None:
            stream = trio.SSLStream(plain, port.tls, server_side=True, https_compatible=True)
        server = TCPServer(
            self._app, self._config, self._context, {}, cast(Any, _Impatient(stream))
        )
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_close_when_cancelled, plain)
                await server.run()
                nursery.cancel_scope.cancel()
        finally:
            _take_apart(server)
            _take_apart(stream)


def _take_apart(part: object) -> None:
    """Break the cycles of a connection that has ended. It may be too old to be collected."""
    if isinstance(part, dict):
        members = list(part.values())
    elif type(part).__name__ in _CYCLIC_CLASSES:
        members = list(vars(part).values())
        vars(part).clear()
    else:
        return
    for member in members:
        _take_apart(member)


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Close the socket on cancellation, so that a stuck send can't delay the broker's stop.

    Hypercorn shields its sends from cancellation.
    """
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
