"""Exchanges."""

from collections.abc import Callable

from starlette.responses import Response

from amqp_server.broker import topology
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.management.api.call import Call, Routes, stored
from amqp_server.management.api.leaders import copies_view, delay_queue, is_led_here
from amqp_server.management.api.pacing import by_name, those
from amqp_server.management.api.peers import ask_others, gather, shared, summed
from amqp_server.management.api.responses import encode, listing, paced
from amqp_server.management.api.views import exchange_figures, exchange_view
from amqp_server.management.definitions.fields import Json
from amqp_server.management.definitions.parse import read_exchange

routes = Routes()


async def _selected(call: Call) -> list[Exchange]:
    if "exchange" in call.path:
        return [call.exchange()]
    return [each for vhost in call.vhosts() for each in await by_name(vhost.exchanges)]


async def _delayed(call: Call) -> list[Exchange]:
    return await those(await _selected(call), lambda each: each.delay)


def _key(exchange: Exchange) -> str:
    return encode([exchange.vhost_name, exchange.name])


@shared("exchanges figures")
async def _figures(call: Call, _: None) -> Json:
    used = await those(await _selected(call), lambda each: each.publish_in or each.delay)
    return dict(await paced(used, lambda each: (_key(each), exchange_figures(call.rates, each))))


@shared("exchanges copies_led")
async def _copies_led(call: Call, _: None) -> Json:
    """Which nodes hold each delayed exchange's messages, for those that this node leads."""
    queues = [(each, delay_queue(each)) for each in await _delayed(call)]
    return {_key(each): copies_view(call.node, it) for each, it in queues if it and is_led_here(it)}


async def _describer(call: Call) -> Callable[[Exchange], Json]:
    others, copies = (await ask_others(call, _figures)).values(), Json()
    if call.cluster and await _delayed(call):
        for led in await gather(call, _copies_led):
            copies |= led

    def describe(exchange: Exchange) -> Json:
        far = [figures.get(_key(exchange), {}) for figures in others]
        view = exchange_view(exchange) | summed([exchange_figures(call.rates, exchange), *far])
        if queue := delay_queue(exchange):
            placed = copies.get(_key(exchange)) or copies_view(call.node, queue)
            view["delays"] = {"state": "running"} | placed
        return view

    return describe


@routes.get("exchanges", "exchanges/{vhost}")
async def list_exchanges(call: Call) -> Response:
    return await listing(call, await _selected(call), await _describer(call))


@routes.get("exchanges/{vhost}/{exchange}")
async def get_exchange(call: Call) -> Json:
    exchange = call.exchange()
    return (await _describer(call))(exchange)


@routes.put("exchanges/{vhost}/{exchange}")
def put_exchange(call: Call) -> Response:
    session, item = call.session(), call.body(name=call.exchange_name())
    existed = item.short("name") in session.vhost.exchanges
    parts = read_exchange(item, durable_by_default=False)
    topology.declare_exchange(session, item.short("name"), *parts)
    return stored(existed)


@routes.delete("exchanges/{vhost}/{exchange}")
def delete_exchange(call: Call) -> None:
    name = call.exchange().name
    topology.delete_exchange(call.session(), name, call.query.flag("if-unused"))
