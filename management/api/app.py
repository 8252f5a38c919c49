"""The ASGI application: route, log in, read the body, call the handler, and answer."""

import importlib
import inspect
import logging
import os
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from amqp_server.broker.auth.users import User
from amqp_server.management.api import errors, routes
from amqp_server.management.api.bodies import Bodies
from amqp_server.management.api.call import Call, Endpoint, Role
from amqp_server.management.api.errors import Refusal
from amqp_server.management.api.login import log_in
from amqp_server.management.api.peers import ask, shared
from amqp_server.management.api.rates import Rates
from amqp_server.management.api.responses import choose_columns, json_response
from amqp_server.runtime.halt import describe_bug
from amqp_server.server.node import Node
from amqp_server.wire.errors import AmqpError

log = logging.getLogger(__name__)

_FORWARD_S = 25
_READ_BEFORE_START = ("/api/health", "/api/nodes", "/api/overview", "/api/whoami", "/metrics")
_NO_CONSOLE = "there is no web console: run `amqp-server monitor`, or use the API under /api/"
# Not pkgutil, which finds no modules where it can't open the folder, and says nothing.
ENDPOINTS: list[Endpoint] = [
    endpoint
    for name in sorted(os.listdir(routes.__path__[0]))
    if name.endswith(".py") and not name.startswith("_")
    for endpoint in importlib.import_module(f"{routes.__name__}.{name[:-3]}").routes.endpoints
]


def _refuse(refusal: Refusal) -> Response:
    response = json_response(refusal.body, refusal.status)
    if refusal.status == 401:
        response.headers["www-authenticate"] = 'Basic realm="amqp-server", charset="UTF-8"'
    return response


class App:
    def __init__(self, node: Node, rates: Rates) -> None:
        self._node = node
        self._rates = rates
        self._bodies = Bodies()
        served = [
            Route(path, partial(self._answer, endpoint), methods=[endpoint.method])
            for endpoint in ENDPOINTS
            for path in endpoint.paths
        ]
        self._router = Router(served, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        # Names may hold slashes, so routing comes before unquoting. Only an exchange has no name.
        path = scope["raw_path"].decode(errors="replace").rstrip("/").replace("//", "/amq.default/")
        if not path:
            await _refuse(errors.not_found(_NO_CONSOLE))(scope, receive, send)
            return
        try:
            await self._router({**scope, "path": path, "app": self}, receive, send)
        except HTTPException as error:
            other = Refusal(error.status_code, "method_not_allowed", error.detail)
            refusal = errors.not_found() if error.status_code == 404 else other
            await _refuse(refusal)(scope, receive, send)

    async def _answer(self, endpoint: Endpoint, request: Request) -> Response:
        try:
            response = await self._call(endpoint, request)
        except Refusal as refusal:
            response = _refuse(refusal.with_traceback(None))  # its frames may refer to it
        except AmqpError as error:
            response = _refuse(errors.from_amqp(error.with_traceback(None)))
        except ClientDisconnect:
            response = Response(status_code=400)
        except Exception as error:  # it was only reading, or `Node.now` would have halted
            log.error("a bug in %s: %s", endpoint.paths[0], "\n".join(describe_bug(error)))
            response = _refuse(Refusal(500, "internal_error", "a bug; see the broker's log"))
        response.headers["cache-control"] = "no-store"
        response.headers["x-content-type-options"] = "nosniff"
        return response

    async def _call(self, endpoint: Endpoint, request: Request) -> Response:
        user = await log_in(self._node, request, endpoint.guest_by_default)
        self._require_role(user, endpoint.role)
        async with self._bodies.reading(request, user.name, endpoint.max_body_bytes) as body:
            self._require_role(user, endpoint.role)  # it may have gone while the body arrived
            return await _run(endpoint, Call(self._node, self._rates, request, user, body))

    def _require_role(self, user: User, role: Role) -> None:
        if not role.includes(user) or self._node.broker.users.by_name.get(user.name) is not user:
            raise errors.not_authorised(f"Not {role.name.lower()} user")


def _needs_no_start(endpoint: Endpoint) -> bool:
    """A node that waits for a rebuild knows only its users, so other answers would mislead."""
    path = endpoint.paths[0]
    if endpoint.method == "GET":
        return path.startswith(_READ_BEFORE_START)
    return path == "/api/nodes/{node}"  # to forget one


async def _run(endpoint: Endpoint, call: Call) -> Response:
    """Here, or on the node that it concerns."""
    cluster = call.cluster
    if cluster and (reason := cluster.node.why_not_started()) and not _needs_no_start(endpoint):
        raise errors.unavailable(reason)
    peer = await endpoint.at(call) if endpoint.at and call.cluster else None
    if peer is None:
        return await _handle(endpoint, call)
    place = [endpoint.method, endpoint.paths[0]]
    status, text = await ask(call, peer, _handle_for_peer, place, _FORWARD_S)
    return Response(text, status, media_type="application/json" if text else None)


async def _handle(endpoint: Endpoint, call: Call) -> Response:
    if inspect.iscoroutinefunction(endpoint.handler):
        result = await endpoint.handler(call)
    elif endpoint.method == "GET":
        result = endpoint.handler(call)
    else:
        result = await call.change(partial(endpoint.handler, call))
    if result is None:
        return Response(status_code=204)
    if isinstance(result, Response):
        return result
    return json_response(choose_columns(call)(result))


@shared("app handle_for_peer")
async def _handle_for_peer(call: Call, place: list[str]) -> tuple[int, str]:
    endpoint = next(each for each in ENDPOINTS if [each.method, each.paths[0]] == place)
    if endpoint.at is not None and await endpoint.at(call) is not None:
        raise errors.unavailable("that has just moved to another node; try again")
    response = await _handle(endpoint, call)
    if isinstance(response, StreamingResponse):
        return response.status_code, "".join([str(part) async for part in response.body_iterator])
    return response.status_code, bytes(response.body).decode()
