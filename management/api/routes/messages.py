"""Publish and get messages, and see which publishes reached no queue."""

import base64
from contextlib import suppress

from starlette.responses import Response

from amqp_server.broker.auth.access import Access
from amqp_server.broker.counters import Counters
from amqp_server.broker.inspect.pull import Pull, Pulled
from amqp_server.broker.queues.backend import ACKNOWLEDGE, DISCARD, RETURN
from amqp_server.broker.routing.publisher import Publisher
from amqp_server.broker.routing.receipts import FAILED, NOT_SENT, REFUSED, when_safe
from amqp_server.management.api.bodies import require_mostly_text
from amqp_server.management.api.call import LARGE_BODY_BYTES, Call, Role, Routes
from amqp_server.management.api.errors import CUT_OFF, Refusal, bad_request, unavailable
from amqp_server.management.api.leaders import find_leader, messages_of
from amqp_server.management.api.peers import gather, shared
from amqp_server.management.api.responses import (
    array_parts,
    encode,
    list_rows,
    long_response,
    paced,
)
from amqp_server.management.definitions.fields import Fields, Json, plain
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future
from amqp_server.wire.frames import FRAME_MAX, OVERHEAD, exchange_of, join_address, routing_key_of
from amqp_server.wire.properties import NAMES, Properties, Summary
from amqp_server.wire.tables import to_text

routes = Routes()

_MAX_GET_COUNT = 5000
_ACK_MODES = {
    "ack_requeue_true": RETURN,
    "reject_requeue_true": RETURN,
    "ack_requeue_false": ACKNOWLEDGE,
    "reject_requeue_false": DISCARD,
}


def _read_payload(item: Fields) -> bytes:
    payload = item.text("payload")
    if item.choice("payload_encoding", "string", "base64") == "string":
        return payload.encode()
    try:
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise bad_request("'payload' is not base64") from None


def read_header(item: Fields, body_bytes: int) -> bytes:
    """Encode the request's `properties` as a content header. Unknown ones are ignored."""
    resolved = Fields(item.mapping("properties"))
    values = {name: resolved.values[name] for name in NAMES if name in resolved}
    if "headers" in values:
        values["headers"] = resolved.mapping("headers")
    header = Properties.of(values, body_bytes).encode()
    if len(header) + OVERHEAD > FRAME_MAX:
        raise bad_request(f"the properties don't fit in one frame of {FRAME_MAX} bytes")
    return header


@routes.post("exchanges/{vhost}/{exchange}/publish", max_body_bytes=LARGE_BODY_BYTES)
async def publish(call: Call) -> Json:
    require_mostly_text(call.raw_body)
    is_routed, safe = call.node.now(lambda: _publish(call))
    outcome = await call.node.wait_for(safe)
    if outcome & FAILED:
        raise unavailable("a queue is down or changing its leader, and may not have the message")
    if outcome & REFUSED:
        raise bad_request("Unable to publish message. Check queue limits.")
    return {"routed": is_routed}


def _publish(call: Call) -> tuple[bool, Future]:
    exchange, item = call.exchange(), call.body()
    body = _read_payload(item)
    if len(body) > call.broker.max_message_bytes:
        raise bad_request(f"the message is over {call.broker.max_message_bytes} bytes")
    for reason in call.broker.alarms.reasons.values():
        raise Refusal(503, "blocked", f"the broker is {reason}; try again later")
    header = read_header(item, len(body))
    address = join_address(exchange.name.encode(), item.short("routing_key").encode())
    session, summary = call.session(), Summary(header)
    publisher = Publisher(session.vhost.routing, session.access, session.sender, Counters())
    message = publisher.admit(address, header, body, summary)
    receipt = publisher.publish(message, summary, True, True)
    if receipt is NOT_SENT:
        raise unavailable(CUT_OFF)
    return bool(publisher.destinations), when_safe(receipt, call.broker.catalog)


def message_view(message: Message, encoding: str, max_bytes: int) -> Json:
    payload = message.body[:max_bytes]
    fields = {
        "exchange": to_text(exchange_of(message.address)),
        "routing_key": to_text(routing_key_of(message.address)),
        "properties": plain(Properties(message.header).values()),
        "payload_bytes": len(message.body),
    }
    if encoding == "auto":
        with suppress(UnicodeError):
            return fields | {"payload": payload.decode(), "payload_encoding": "string"}
    return fields | {"payload": base64.b64encode(payload).decode(), "payload_encoding": "base64"}


@routes.post("queues/{vhost}/{queue}/get", at=find_leader)
async def get_messages(call: Call) -> Response:
    queue, item = call.readable_queue(), call.body()
    count, mode = min(item.number("count"), _MAX_GET_COUNT), item.choice("ackmode", *_ACK_MODES)
    encoding = item.choice("encoding", "auto", "base64")
    max_bytes = max(0, item.number("truncate", 1 << 62))
    pull = Pull(messages_of(queue), _ACK_MODES[mode], call.vhost().counters)
    await call.node.wait_for(call.node.now(lambda: pull.start(count, LARGE_BODY_BYTES)))
    if pull.problem is not None and not pull.pulled:
        queue.require_existing()
        raise unavailable(f"{pull.problem}; try again later")
    await call.node.wait_for(call.node.now(call.broker.catalog.all_synced))
    await call.node.wait_for(call.node.now(queue.backend.barrier))

    def row(it: Pulled) -> str:
        state = {"redelivered": it.redelivered, "message_count": it.left}
        return encode(message_view(it.message, encoding, max_bytes) | state)

    return long_response(array_parts(await paced(pull.pulled, row)))


def _may_read(call: Call, vhost: str, exchange: str, key: str) -> bool:
    """Whether the user may see an unroutable publish: they monitor, or could tail its exchange."""
    access = Access(call.user, vhost)
    return Role.MONITOR.includes(call.user) or (
        access.allows("read", exchange or "amq.default")
        and access.allows_topic("read", exchange, key)
    )


@shared("messages unroutable")
async def _unroutable(call: Call, _: None) -> list[Json]:
    return [
        {
            "vhost": vhost.name,
            "time_ms": time_ms,
            "exchange": exchange,
            "routing_key": to_text(key),
            "sender": sender,
            "returned": returned,
        }
        for vhost in call.vhosts()
        for time_ms, exchange, key, sender, returned in reversed(vhost.routing.unroutable)
        if _may_read(call, vhost.name, exchange, to_text(key))
    ]


@routes.get("unroutable", "unroutable/{vhost}")
async def list_unroutable(call: Call) -> Response:
    rows = [row for part in await gather(call, _unroutable) for row in part]
    return await list_rows(call, sorted(rows, key=lambda row: -row["time_ms"]), "routing_key")
