"""Read stored messages for a request, and report those that are damaged or can't be read."""

from collections.abc import Callable
from typing import TypeVar

import trio

from amqp_server.broker.broker import Broker
from amqp_server.management.api.call import Call
from amqp_server.management.api.errors import unavailable
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import Unreadable

Result = TypeVar("Result")

_PATIENCE_S = 3  # less than a node that forwards the request waits


async def patiently(call: Call, backlog: Backlog, read: Callable[[], Result]) -> Result:
    """Call `read` as part of a turn. If it raises `Unreadable`, retry for a few seconds."""

    def attempt() -> Result | Unreadable:
        try:
            return read()
        except Unreadable as error:
            return error

    deadline = trio.current_time() + _PATIENCE_S
    while isinstance(outcome := call.node.now(attempt), Unreadable):
        with trio.move_on_at(deadline) as patience:
            await call.node.wait_for(call.broker.stalls.readable(backlog))
        if patience.cancelled_caught:
            raise unavailable(f"{backlog.read_error or outcome}; try again later")
    return outcome


def read_error(broker: Broker) -> str | None:
    """Why some messages on this node can't be read now."""
    return next((backlog.read_error for backlog in broker.stalls.backlogs()), None)


def disk_trouble(call: Call) -> str | None:
    """Whether this node's disk hangs, or is too slow for its part in a cluster."""
    for_cluster = call.cluster.disk_health.trouble if call.cluster else None
    return for_cluster or call.broker.alarms.hung_disk
