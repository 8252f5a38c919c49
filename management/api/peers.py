"""Have the other nodes of a cluster do their part of a request. A single node has no others.

A function marked `shared` can be run on any node. It gets the same call there, under the same
user's rights, and one argument; that and its result travel as JSON.
"""

import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from starlette.requests import Request

from amqp_server.management.api.call import Call
from amqp_server.management.api.errors import Refusal, from_amqp, not_authorised, unavailable
from amqp_server.management.api.rates import Rates
from amqp_server.management.definitions.fields import Json
from amqp_server.server.node import Node
from amqp_server.wire.errors import AmqpError

if TYPE_CHECKING:
    from amqp_server.cluster.links.peers import Peer

Task = Callable[[Call, Any], Awaitable[Any]]
SomeTask = TypeVar("SomeTask", bound=Task)

_GATHER_S = 5
_TASKS: dict[str, Task] = {}
_NAMES: dict[Task, str] = {}


def shared(name: str) -> Callable[[SomeTask], SomeTask]:
    """Nodes ask each other for the task by this name, so changing it changes their protocol."""

    def register(task: SomeTask) -> SomeTask:
        assert name not in _TASKS
        _TASKS[name], _NAMES[task] = task, name
        return task

    return register


def linked_peers(call: Call) -> "list[Peer]":
    return sorted(call.cluster.peers.linked.values(), key=lambda p: p.name) if call.cluster else []


async def ask(call: Call, peer: "Peer", task: Task, argument: Any, timeout_s: float) -> Any:
    """Run `task` on `peer`. Raises the peer's `Refusal`, or one with 503 if it doesn't answer."""
    cluster, request = call.cluster, call.request
    assert cluster is not None
    head = json.dumps([_NAMES[task], call.user.name, request.path_params, argument])
    payload = [head, request.scope["query_string"], call.raw_body]
    try:
        with trio.fail_after(timeout_s):
            result, refusal = json.loads(await cluster.ask(peer, "http", payload))
    except (AmqpError, trio.TooSlowError):
        raise unavailable(f"node {peer.name} did not answer, but may have acted") from None
    if refusal is not None:
        raise Refusal(**refusal)
    return result


async def answer(node: Node, rates: Rates, payload: list[Any]) -> str:
    """Run the task that another node has sent with `ask`, and encode its result or refusal."""
    head, query, body = payload
    name, user_name, path, argument = json.loads(head)
    request = Request({"type": "http", "headers": [], "query_string": query, "path_params": path})
    user = node.broker.users.by_name.get(user_name)
    try:
        if user is None:
            raise not_authorised("Login failed")
        result = await _TASKS[name](Call(node, rates, request, user, body), argument)
    except (Refusal, AmqpError) as error:
        refusal = error if isinstance(error, Refusal) else from_amqp(error)
        return json.dumps([None, {"status": refusal.status, **refusal.body}])
    return json.dumps([result, None])


async def ask_each(call: Call, task: Task, arguments: "dict[Peer, Any]") -> "dict[Peer, Any]":
    """Ask several peers at once, each with its own argument. Those that fail are left out."""
    results = {}

    async def ask_one(peer: "Peer") -> None:
        with suppress(Refusal):
            results[peer] = await ask(call, peer, task, arguments[peer], _GATHER_S)

    if arguments:
        async with trio.open_nursery() as nursery:
            for peer in arguments:
                nursery.start_soon(ask_one, peer)
    return {peer: results[peer] for peer in arguments if peer in results}


async def ask_others(call: Call, task: Task, argument: Any = None) -> "dict[Peer, Any]":
    return await ask_each(call, task, dict.fromkeys(linked_peers(call), argument))


async def gather(call: Call, task: Task) -> list[Any]:
    """Run `task` on every node. This node's result comes first; silent nodes are left out."""
    return [await task(call, None), *(await ask_others(call, task)).values()]


def summed(parts: Iterable[Json]) -> Json:
    """Add up figures, however they are nested."""
    total: Json = {}
    for part in parts:
        for key, value in part.items():
            if isinstance(value, dict):
                total[key] = summed([total.get(key, {}), value])
            else:
                total[key] = round(total.get(key, 0) + value, 1)
    return total
