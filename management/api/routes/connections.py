"""Connections, channels and consumers. Without the monitoring tag, a user sees only their own."""

from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from starlette.responses import Response

from amqp_server.frontends.base import ClientConnection
from amqp_server.management.api import views
from amqp_server.management.api.call import Call, Role, Routes, find
from amqp_server.management.api.errors import not_authorised
from amqp_server.management.api.pacing import for_each, those
from amqp_server.management.api.peers import ask, ask_each, ask_others, linked_peers, shared
from amqp_server.management.api.responses import keeping, list_rows, listing, paced
from amqp_server.management.api.routes.queues import consumer_rows, consumers_here
from amqp_server.management.definitions.fields import Json
from amqp_server.runtime.chores import Steps

routes = Routes()

_CLOSE_S = 10


def _is_allowed(call: Call, connection: ClientConnection, role: Role) -> bool:
    session = connection.session
    return role.includes(call.user) or (session is not None and session.user is call.user)


async def visible_connections(call: Call) -> list[ClientConnection]:
    """This node's connections that the caller may see, limited to the path's vhost and user."""
    vhosts, sees_all = set(call.vhosts()), Role.MONITOR.includes(call.user)
    return await those(
        call.node.connections(),
        lambda connection: (
            (session := connection.session)
            and session.vhost in vhosts
            and (sees_all or session.user is call.user)
            and call.path.get("user") in (None, session.user.name)
        ),
    )


def _named_connection(call: Call, name: str) -> ClientConnection:
    connection = find({each.peer.name: each for each in call.node.connections()}, name)
    if not _is_allowed(call, connection, Role.MONITOR):
        raise not_authorised("User not authorised to access object")
    return connection


async def _selected(call: Call) -> list[ClientConnection]:
    if "connection" in call.path:
        return [_named_connection(call, call.path["connection"])]
    return await visible_connections(call)


def _path_name(call: Call) -> str | None:
    """The name of the connection in the path, or of the one whose channel is in the path."""
    channel = call.path.get("channel")
    return call.path.get("connection") if channel is None else channel.rpartition(" (")[0]


@shared("connections has")
async def _has(call: Call, _: None) -> bool:
    name = _path_name(call)
    return any(each.peer.name == name for each in call.node.connections())


async def _find_holder(call: Call) -> object:
    if _path_name(call) is None or await _has(call, None):
        return None
    return next((peer for peer, has in (await ask_others(call, _has)).items() if has), None)


async def _things(call: Call, kind: str) -> dict[str, Any]:
    """This node's connections or channels, by name."""
    selected, things = await _selected(call), Json()
    if kind == "connections":
        await for_each(selected, lambda each: things.setdefault(each.peer.name, each))
    else:
        channels = (channel for each in selected for channel in each.open_channels())
        await for_each(channels, lambda each: things.setdefault(views.channel_name(each), each))
    return things


def _view(call: Call, kind: str, thing: Any) -> Json:
    if kind == "connections":
        return views.connection_view(call.rates, thing)
    return views.channel_view(call.rates, thing)


@shared("connections names")
async def _names(call: Call, kind: str) -> list[str]:
    return list(await _things(call, kind))


@shared("connections rows")
async def _rows(call: Call, question: list[Any]) -> Json:
    kind, things, cut = question[0], await _things(call, question[0]), keeping(question[2])
    names = things.keys() & question[1]
    return dict(await paced(names, lambda name: (name, cut(_view(call, kind, things[name])))))


async def _list(call: Call, kind: str) -> Response:
    """List the connections or channels of all nodes.

    Each is known by a pair: the peer that has it, or None for this node, and its name.
    """
    here = await _things(call, kind)
    far = {} if "connection" in call.path else await ask_others(call, _names, kind)

    async def elsewhere(things: list[tuple[Any, str]], columns: list[str]) -> dict[Any, Json]:
        asked = {peer: [kind, [n for at, n in things if at is peer], columns] for peer in far}
        answers = await ask_each(call, _rows, {p: each for p, each in asked.items() if each[1]})
        return {(peer, name): row for peer, rows in answers.items() for name, row in rows.items()}

    def describe(thing: tuple[Any, str]) -> Json:
        peer, name = thing
        if peer is None:
            return _view(call, kind, here[name])
        return {"name": name, "node": peer.name, "state": "closed"}

    things = await paced(here, lambda name: (None, name))
    things += [(peer, name) for peer, names in far.items() for name in names]
    return await listing(call, things, describe, itemgetter(1), elsewhere)


@routes.get("connections", "vhosts/{vhost}/connections", "connections/username/{user}")
async def list_connections(call: Call) -> Response:
    return await _list(call, "connections")


@routes.get("connections/{connection}", at=_find_holder)
def get_connection(call: Call) -> Json:
    return views.connection_view(call.rates, _named_connection(call, call.path["connection"]))


@shared("connections close")
async def _close(call: Call, reason: str) -> None:
    connections = await _selected(call)
    if not all(_is_allowed(call, each, Role.ADMINISTRATOR) for each in connections):
        raise not_authorised("Not administrator user")

    def closing() -> Steps:
        for connection in connections:
            connection.force_close(reason)
            yield None
        for connection in connections:
            yield connection.released()

    await call.in_steps(closing())


@routes.delete("connections/{connection}", "connections/username/{user}")
async def close_connections(call: Call) -> None:
    header = call.request.headers.get("x-reason", "Closed via management plugin")
    reason = header.encode("latin-1").decode(errors="replace")
    nodes: list[Any] = [await _find_holder(call)]
    for peer in nodes if "connection" in call.path else nodes + linked_peers(call):
        await (_close(call, reason) if peer is None else ask(call, peer, _close, reason, _CLOSE_S))


@routes.get(
    "channels", "vhosts/{vhost}/channels", "connections/{connection}/channels", at=_find_holder
)
async def list_channels(call: Call) -> Response:
    return await _list(call, "channels")


@routes.get("channels/{channel}", at=_find_holder)
def get_channel(call: Call) -> Json:
    channels = _named_connection(call, _path_name(call) or "").open_channels()
    channel = find({views.channel_name(each): each for each in channels}, call.path["channel"])
    consumers = views.channel_consumers(call.rates, channel)
    return views.channel_view(call.rates, channel) | {"consumer_details": consumers}


@routes.get("consumers", "consumers/{vhost}")
async def list_consumers(call: Call) -> Response:
    if call.cluster:
        return await list_rows(call, await consumer_rows(call), "consumer_tag")
    view = partial(views.consumer_view, call.rates)
    return await listing(call, await consumers_here(call), view, attrgetter("tag"))
