"""The exchange types, by the names that clients declare."""

from collections.abc import Callable

from amqp_server.exchanges.base import Router, RoutingError
from amqp_server.exchanges.consistent_hash import ConsistentHashRouter
from amqp_server.exchanges.direct import DirectRouter
from amqp_server.exchanges.fanout import FanoutRouter
from amqp_server.exchanges.headers import HeadersRouter
from amqp_server.exchanges.topic import TopicRouter

DELAYED = "x-delayed-message"


def _delayed_router(arguments: dict[str, object]) -> Router:
    """The broker does the waiting. What is due is routed as by an exchange of another type."""
    inner = arguments.get("x-delayed-type")
    choices = [name for name in ROUTERS if name != DELAYED]
    if inner not in choices:
        raise RoutingError(
            f"invalid arg 'x-delayed-type': expected one of {', '.join(choices)}, not {inner!r}"
        )
    return ROUTERS[str(inner)](arguments)


# Each makes a router from the exchange's arguments, or raises `RoutingError`.
ROUTERS: dict[str, Callable[[dict[str, object]], Router]] = {
    "direct": lambda _: DirectRouter(),
    "fanout": lambda _: FanoutRouter(),
    "headers": lambda _: HeadersRouter(),
    "topic": lambda _: TopicRouter(),
    "x-consistent-hash": ConsistentHashRouter,
    DELAYED: _delayed_router,
}
