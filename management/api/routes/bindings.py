"""Bindings. Each queue is also shown as bound to the default exchange, under its own name."""

import base64
import hashlib
from urllib.parse import quote, unquote

from starlette.responses import Response

from amqp_server.broker import topology
from amqp_server.broker.definitions import ExchangeDefinition
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.destination import Binding, Destination
from amqp_server.broker.routing.exchange import Exchange
from amqp_server.broker.vhost import VirtualHost
from amqp_server.management.api.call import Call, Routes
from amqp_server.management.api.errors import not_found
from amqp_server.management.api.pacing import by_name, pacer, those
from amqp_server.management.api.responses import listing
from amqp_server.management.definitions.export import binding_json
from amqp_server.management.definitions.fields import Json
from amqp_server.wire.tables import NO_ARGUMENTS

routes = Routes()

_BETWEEN = (
    "bindings/{vhost}/e/{source}/q/{queue}",
    "bindings/{vhost}/e/{source}/e/{exchange}",
)
_ONE = tuple(path + "/{key}" for path in _BETWEEN)


def _properties_key(binding: Binding) -> str:
    """The quoted routing key, then "~" and a digest of any arguments."""
    key = quote(binding.routing_key, safe="").replace("~", "%7E")
    if not binding.arguments.encoded:
        return key or "~"
    digest = hashlib.blake2b(binding.arguments.encoded, digest_size=6).digest()
    return f"{key}~{base64.urlsafe_b64encode(digest).decode()}"


def _view(binding: Binding | Queue) -> Json:
    """A binding's JSON. A queue is shown as its implied binding to the default exchange."""
    if isinstance(binding, Queue):
        default = Exchange(ExchangeDefinition(binding.vhost_name, "", "direct"))
        binding = Binding(default, binding, binding.name, NO_ARGUMENTS)
    return binding_json(binding) | {"properties_key": _properties_key(binding)}


async def _list(call: Call, bindings: list[Binding | Queue]) -> Response:
    return await listing(
        call, bindings, _view, lambda it: it.name if isinstance(it, Queue) else it.destination.name
    )


async def _outbound(vhost: VirtualHost, exchange: Exchange) -> list[Binding | Queue]:
    return [*exchange.bindings.values()] if exchange.name else [*await by_name(vhost.queues)]


def _destination(call: Call) -> Destination:
    return call.queue() if "queue" in call.path else call.exchange()


async def _between(call: Call) -> list[Binding]:
    source, destination = call.exchange("source"), _destination(call)
    if not source.name and isinstance(destination, Queue):
        return [Binding(source, destination, destination.name, NO_ARGUMENTS)]
    return await those(list(destination.inbound), lambda binding: binding.source is source)


def _spellings(binding: Binding) -> tuple[str, str]:
    key = _properties_key(binding)
    return key, unquote(key)


async def _named_binding(call: Call) -> Binding:
    """The binding that the path names by its properties key.

    That key is percent-encoded already. Some clients encode it again and some don't.
    """
    key = call.path["key"]
    loose = await those(await _between(call), lambda it: key in _spellings(it))
    for binding in [each for each in loose if _properties_key(each) == key] or loose:
        return binding
    raise not_found()


@routes.get("bindings", "bindings/{vhost}")
async def list_bindings(call: Call) -> Response:
    bindings: list[Binding | Queue] = []
    for vhost in call.vhosts():
        for exchange in await by_name(vhost.exchanges):
            bindings += await _outbound(vhost, exchange)
            if pacer.is_due():
                await pacer.pause()
    return await _list(call, bindings)


@routes.get("exchanges/{vhost}/{exchange}/bindings/source")
async def list_outbound(call: Call) -> Response:
    return await _list(call, await _outbound(call.vhost(), call.exchange()))


@routes.get("queues/{vhost}/{queue}/bindings", "exchanges/{vhost}/{exchange}/bindings/destination")
async def list_inbound(call: Call) -> Response:
    destination = _destination(call)
    implied = [destination] if isinstance(destination, Queue) else []
    return await _list(call, [*implied, *destination.inbound])


@routes.get(*_BETWEEN)
async def list_between(call: Call) -> Response:
    return await _list(call, [*await _between(call)])


@routes.post(*_BETWEEN)
def bind(call: Call) -> Response:
    source, to, body = call.exchange("source"), _destination(call), call.body()
    key, arguments = body.short("routing_key", ""), body.table()
    binding = topology.bind(call.session(), source.name, to.kind, to.name, key, arguments)
    location = "/".join(quote(part, safe="") for part in (to.name, _properties_key(binding)))
    return Response(status_code=201, headers={"location": location})


@routes.get(*_ONE)
async def get_binding(call: Call) -> Json:
    return _view(await _named_binding(call))


@routes.delete(*_ONE)
async def unbind(call: Call) -> None:
    binding = await _named_binding(call)
    ends = binding.source.name, binding.destination.kind, binding.destination.name
    terms = binding.routing_key, binding.arguments
    await call.change(lambda: topology.unbind(call.session(), *ends, *terms))
