"""Endpoints, the roles that may use them, and the `Call` that each handler is given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response

from amqp_server.broker.auth.users import User
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.session import Session
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.errors import bad_request, not_authorised, not_found
from amqp_server.management.api.rates import Rates
from amqp_server.management.definitions.fields import Fields, parse_object
from amqp_server.runtime.chores import Steps
from amqp_server.server.node import Node
from amqp_server.wire.errors import ExpectedError

if TYPE_CHECKING:
    from amqp_server.cluster.cluster import Cluster

Thing = TypeVar("Thing")

LARGE_BODY_BYTES = 32 * 1024 * 1024


class Role(Enum):
    """Its value is the tags that give a user the role. Any one of them will do."""

    ADMINISTRATOR = ("administrator",)
    MONITOR = ("monitoring", "administrator")
    POLICYMAKER = ("policymaker", "administrator")
    MANAGEMENT = ("management", "monitoring", "policymaker", "administrator")

    def includes(self, user: User) -> bool:
        return any(tag in user.tags for tag in self.value)


def find(things: Mapping[str, Thing], name: str) -> Thing:
    if name not in things:
        raise not_found()
    return things[name]


def stored(existed: bool) -> Response:
    """The response to a PUT: 201 if it created the thing, and otherwise 204."""
    return Response(status_code=204 if existed else 201)


class Call:
    def __init__(self, node: Node, rates: Rates, request: Request, user: User, body: bytes) -> None:
        self.node = node
        self.broker = node.broker
        self.cluster: Cluster | None = getattr(node, "cluster", None)
        self.rates = rates
        self.request = request
        self.user = user
        self.query = Fields(dict(request.query_params))
        self.raw_body = body
        try:
            self.path = {k: unquote(v, errors="strict") for k, v in request.path_params.items()}
        except UnicodeError:
            raise bad_request("the path is not UTF-8") from None

    def body(self, **from_path: str) -> Fields:
        return Fields(parse_object(self.raw_body or b"{}").values | from_path)

    async def change(self, action: Callable[[], Thing]) -> Thing:
        """Call `action` within the catalog's `change`, and return its result once that is safe."""
        if self.cluster:
            return await self.node.change(action)

        def attempt() -> Thing | ExpectedError:
            try:
                return action()
            except ExpectedError as error:  # for this request, and not for a chore that retries
                return error

        change = self.node.now(partial(self.broker.catalog.change, attempt))
        outcome: Thing | ExpectedError = await self.node.wait_for(change)
        if isinstance(outcome, ExpectedError):
            raise outcome
        return outcome

    async def in_steps(self, steps: Steps) -> Any:
        """Run them as a chore, and return their result. Cancelling this doesn't stop them."""
        run = partial(self.broker.scheduler.chores.run, steps, waits_for_disk=False)
        return await self.node.wait_for(self.node.now(run))

    def may_see(self, vhost: str) -> bool:
        return vhost in self.user.permissions or Role.MONITOR.includes(self.user)

    def vhost(self) -> VirtualHost:
        """The virtual host that the path names. Refuses a user who may not see it."""
        vhost = find(self.broker.vhosts, self.path["vhost"])
        if not self.may_see(vhost.name):
            raise not_authorised("User not authorised to access virtual host")
        return vhost

    def vhosts(self) -> list[VirtualHost]:
        """The virtual host that the path names, or else all that the user may see."""
        if "vhost" in self.path:
            return [self.vhost()]
        return [vhost for name, vhost in sorted(self.broker.vhosts.items()) if self.may_see(name)]

    def session(self) -> Session:
        """A session in the path's virtual host, with the permissions that AMQP would apply."""
        return Session(self.vhost(), self.user, f"HTTP API ({self.user.name})")

    def queue(self) -> Queue:
        return find(self.vhost().queues, self.path["queue"])

    def readable_queue(self) -> Queue:
        """The path's queue. Refuses a user who could not consume from it."""
        return self.session().queue(self.queue().name, "read")

    def exchange_name(self, key: str = "exchange") -> str:
        return "" if self.path[key] == "amq.default" else self.path[key]

    def exchange(self, key: str = "exchange") -> Exchange:
        return find(self.vhost().exchanges, self.exchange_name(key))


Handler = Callable[[Call], Any]


@dataclass(frozen=True)
class Endpoint:
    """A handler returns a `Response`, a value for JSON, or None for 204.

    One that isn't async and doesn't answer GET runs inside `Call.change`. In a cluster, `at`
    finds the other node to run it on, if any.
    """

    method: str
    paths: tuple[str, ...]
    handler: Handler
    role: Role = Role.MANAGEMENT
    max_body_bytes: int = 1024 * 1024
    guest_by_default: bool = False
    at: Callable[[Call], Awaitable[Any]] | None = None


class Routes:
    """Decorators that collect a module's endpoints. Relative paths are under /api/."""

    def __init__(self, role: Role = Role.MANAGEMENT) -> None:
        self.endpoints: list[Endpoint] = []
        self._role = role
        self.get = partial(self._add, "GET")
        self.put = partial(self._add, "PUT")
        self.post = partial(self._add, "POST")
        self.delete = partial(self._add, "DELETE")

    def _add(self, method: str, *paths: str, **options: Any) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            full = tuple(path if path.startswith("/") else f"/api/{path}" for path in paths)
            options.setdefault("role", self._role)
            self.endpoints.append(Endpoint(method, full, handler, **options))
            return handler

        return register
