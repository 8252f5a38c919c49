"""Durable subscriptions: those made with `x-client-id`, and queues bound to a topic exchange."""

from starlette.responses import Response

from amqp_server.broker.queues.queue import Queue
from amqp_server.management.api.call import Call, Routes
from amqp_server.management.api.errors import not_found
from amqp_server.management.api.leaders import is_led_here
from amqp_server.management.api.pacing import those
from amqp_server.management.api.routes.queues import QueueRows, delete, visible_queues
from amqp_server.management.definitions.fields import Json

routes = Routes()


def _view(queue: Queue) -> Json:
    bindings = [each for each in queue.inbound if each.source.routing_type == "topic"]
    topics = [{"exchange": each.source.name, "topic": each.routing_key} for each in bindings]
    figures, own = queue.figures(), queue.definition.terms
    portable = {"client_id": None, "name": queue.name, "exchange": None, "topic": None}
    terms = portable | next(iter(topics), {}) if own is None else own._asdict()
    state = "active" if queue.consumers.all else "offline"
    return {
        "vhost": queue.vhost_name,
        "queue": queue.name,
        **terms,
        "topics": topics,
        "state": state if is_led_here(queue) else "down",
        "since_ms": queue.since_ms,
        "consumers": len(queue.consumers.all),
        "messages_pending": figures.ready + figures.unacked + figures.delayed,
        "messages_received": figures.received,
        "messages_acknowledged": figures.acknowledged,
    }


_rows = QueueRows("subscriptions rows", lambda _, queue: _view(queue))


def _named_subscription(call: Call) -> Queue:
    queue = call.queue()
    if not queue.is_subscription():
        raise not_found(f"{queue.describe()} is not a subscription")
    return queue


@routes.get("subscriptions", "subscriptions/{vhost}")
async def list_subscriptions(call: Call) -> Response:
    return await _rows.listing(call, await those(await visible_queues(call), Queue.is_subscription))


@routes.get("subscriptions/{vhost}/{queue}")
async def get_subscription(call: Call) -> Json:
    return await _rows.one(call, _named_subscription(call))


@routes.delete("subscriptions/{vhost}/{queue}")
async def delete_subscription(call: Call) -> None:
    await delete(call, _named_subscription(call), False, False)
