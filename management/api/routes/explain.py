"""Say where a message would go, and why not elsewhere."""

import heapq

from amqp_server.broker.inspect.explain import Hop, is_match, queues_reached, trace
from amqp_server.broker.inspect.near_misses import Misses
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.publisher import with_copies
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import Call, Routes
from amqp_server.management.api.responses import paced
from amqp_server.management.api.routes.messages import read_header
from amqp_server.management.definitions.fields import Json, plain
from amqp_server.persistence.message import Message
from amqp_server.wire.frames import join_address
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import NO_ARGUMENTS

routes = Routes()

_NEAREST = 5


def _destination_view(destination: Destination) -> Json:
    return {"destination_type": destination.kind, "destination": destination.name}


def _binding_view(binding: Binding) -> Json:
    terms = {"routing_key": binding.routing_key, "arguments": plain(binding.arguments.values)}
    return _destination_view(binding.destination) | terms


async def _matches(hop: Hop) -> list[Json]:
    """Each destination, with the first binding that leads the message there."""
    views = {destination: _destination_view(destination) for destination in hop.matched}
    unexplained = set(views)

    def try_binding(binding: Binding) -> None:
        if binding.destination in unexplained and is_match(binding, hop.message):
            unexplained.remove(binding.destination)
            views[binding.destination] = _binding_view(binding)

    await paced(list(hop.exchange.bindings.values()), try_binding)
    return list(views.values())


async def _bindings(vhost: VirtualHost, hop: Hop) -> list[Binding]:
    """The exchange's bindings. For the default exchange, that is one for every queue."""
    exchange = hop.exchange
    if exchange.name:
        return list(exchange.bindings.values())
    queues = list(vhost.queues.values())
    return await paced(queues, lambda queue: Binding(exchange, queue, queue.name, NO_ARGUMENTS))


async def _misses(vhost: VirtualHost, hop: Hop, key: str) -> list[Json]:
    headers = Properties(hop.message.header).get("headers")
    misses = Misses(hop.exchange.routing_type, key, headers if isinstance(headers, dict) else {})
    bindings = await _bindings(vhost, hop)
    scores = await paced(bindings, lambda b: misses.nearness(b.routing_key, b.arguments.values))
    nearest = heapq.nlargest(_NEAREST, range(len(bindings)), key=scores.__getitem__)

    def view(binding: Binding) -> Json:
        reason = misses.reason(binding.routing_key, binding.arguments.values)
        return _binding_view(binding) | {"reason": reason}

    return await paced([bindings[at] for at in nearest], view)


async def _hop_view(vhost: VirtualHost, hop: Hop, key: str) -> Json:
    exchange = hop.exchange
    return {
        "exchange": exchange.name,
        "type": exchange.routing_type,
        "internal": exchange.definition.internal,
        "delay_ms": hop.delay_ms,
        "matches": await _matches(hop),
        "misses": [] if hop.matched else await _misses(vhost, hop, key),
        "alternate": None if hop.matched else exchange.alternate,
    }


@routes.post("exchanges/{vhost}/{exchange}/explain")
async def explain(call: Call) -> Json:
    vhost, exchange, item = call.vhost(), call.exchange(), call.body()
    key = item.short("routing_key")
    address = join_address(exchange.name.encode(), key.encode())
    message = with_copies(Message(address, read_header(item, 0), b"", 0))
    hops = trace(vhost.routing, exchange, message)
    return {
        "queues": queues_reached(vhost.routing, hops),
        "hops": [await _hop_view(vhost, hop, key) for hop in hops],
    }
