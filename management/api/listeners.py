"""Accept HTTP clients. The HTTP stack is loaded, in a thread, when the first one comes."""

import importlib
import logging
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import trio

from amqp_server.management.api.rates import Rates
from amqp_server.runtime.halt import halting_on_bugs
from amqp_server.server.listeners import Port
from amqp_server.server.node import Node
from amqp_server.server.settings import StartupError
from amqp_server.wire.errors import ChannelError, ReplyCode

if TYPE_CHECKING:
    from amqp_server.management.api.http_server import HttpServer

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 96  # more wait in the kernel's queue
_PAUSE_S = 0.1
# By the first pattern or streamed response, which would hold up clients for tens of milliseconds.
_LOADED_ON_FIRST_USE = ("regex", "amqp_server.broker.patterns.pcre", "anyio._backends._trio")


@asynccontextmanager
async def running(node: Node, serve_api: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run the node and its API during the block.

    The API stops first, so that no request acts on a stopped node.
    """
    async with trio.open_nursery() as outer:
        outer.start_soon(node.run)
        with halting_on_bugs(StartupError):
            async with trio.open_nursery() as inner:
                inner.start_soon(serve_api)
                yield
                inner.cancel_scope.cancel()
        outer.cancel_scope.cancel()


def _import_whole(name: str) -> Any:
    """Import a module. If that fails, forget the parts that did load, so that it can be retried.

    It can fail halfway when the process runs out of file descriptors.
    """
    before = set(sys.modules)
    try:
        return importlib.import_module(name)
    except (OSError, ImportError):
        for added in sorted(sys.modules.keys() - before):
            package = added.rpartition(".")[0]
            if package and package not in sys.modules:
                del sys.modules[added]
        raise


class HttpListeners:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._rates = Rates(node)
        self._places = trio.Semaphore(MAX_CONNECTIONS)
        self._loading = trio.Lock()
        self._server: HttpServer | None = None
        if cluster := getattr(node, "cluster", None):
            cluster.services["http"] = self._answer_peer

    async def run(self) -> None:
        """Serve until cancelled. No client's failure ends this."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._rates.keep_sampling)
            for port in self._node.ports:
                if port.scheme.startswith("http"):
                    nursery.start_soon(self._accept, port, nursery)

    async def _accept(self, port: Port, nursery: trio.Nursery) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(port.socket))
        while True:
            await self._places.acquire()
            try:
                nursery.start_soon(self._serve, await listener.accept(), port)
            except OSError:  # out of descriptors or memory, or the client has left already
                self._places.release()
                await trio.sleep(_PAUSE_S)

    async def _load(self) -> "HttpServer":
        async with self._loading:
            if self._server is None:
                for name in _LOADED_ON_FIRST_USE:
                    with suppress(ImportError):
                        await trio.to_thread.run_sync(_import_whole, name)
                module = await trio.to_thread.run_sync(
                    _import_whole, "amqp_server.management.api.http_server"
                )
                self._server = module.HttpServer(self._node, self._rates)
        return self._server

    async def _answer_peer(self, payload: list[Any]) -> str:
        try:
            server = await self._load()
        except OSError as error:
            detail = f"the other node can't load its HTTP API: {error.strerror}"
            raise ChannelError(ReplyCode.RESOURCE_ERROR, detail) from None
        return await server.answer_peer(payload)

    async def _serve(self, stream: trio.SocketStream, port: Port) -> None:
        try:
            await (await self._load()).converse(stream, port)
        except* Exception as group:  # log only the type: the text may quote a password
            log.warning("an HTTP connection failed: %s", type(group.exceptions[0]).__name__)
        finally:
            stream.socket.close()
            self._places.release()
