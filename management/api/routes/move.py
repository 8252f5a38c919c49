"""Move messages between queues, and import them from another broker.

A move is a series of short requests. Each response has a cursor that the next request sends back,
so the broker keeps no state for a move, and it stops when the caller stops asking.
"""

import msgpack
import trio

from amqp_server.broker.inspect.move import Move
from amqp_server.broker.inspect.scan import Scan
from amqp_server.broker.queues.local import LocalQueue
from amqp_server.broker.queues.queue import Queue
from amqp_server.broker.routing.publisher import with_copies
from amqp_server.broker.routing.receipts import FAILED, REFUSED, Receipt, combined, when_safe
from amqp_server.management.api.call import Call, Role, Routes
from amqp_server.management.api.errors import bad_request, unavailable
from amqp_server.management.api.leaders import find_leader, messages_of
from amqp_server.management.api.routes.peek import within
from amqp_server.management.definitions.fields import Fields, Json
from amqp_server.persistence.message import Message
from amqp_server.runtime.future import Future
from amqp_server.wire.errors import AmqpError, precondition_failed
from amqp_server.wire.frames import join_address
from amqp_server.wire.properties import Summary

routes = Routes()

_REQUEST_S = 0.3
_MAX_IMPORT_MESSAGES = 1000
_MAX_IMPORT_BYTES = 136 * 1024 * 1024


def _scan(source: LocalQueue, item: Fields) -> Scan:
    match item.items("cursor"):
        case []:
            return Scan(source.backlog)
        case [int(backlog), *spans] if all(map(_is_span, spans)):
            if backlog != source.backlog.id:
                raise bad_request(
                    f"{source.queue.describe()} is not the one that this move began with"
                )
            return Scan(source.backlog, spans)
    raise bad_request("'cursor' must be that of the previous answer")


def _is_span(span: object) -> bool:
    return isinstance(span, list) and [type(each) for each in span] == [int, int, int]


async def _run(call: Call, item: Fields, target: Queue | None) -> Json:
    session = call.session()
    source = messages_of(session.queue(call.queue().name, "read"))
    scan, ready, limit = _scan(source, item), source.backlog.ready, within(item, "limit", 1 << 62)
    move = Move(session, source, target, scan, item.mapping("headers"), limit, item.flag("dry_run"))
    deadline = trio.current_time() + _REQUEST_S
    while not move.is_over() and trio.current_time() < deadline:
        await call.node.wait_for(await call.node.act(move.step))
    await call.node.wait_for(call.node.now(source.queue.backend.barrier))
    return {
        "ready": ready,
        "examined": move.examined,
        "moved": move.moved,
        "stuck": move.stuck,
        "stopped": move.stopped,
        "cursor": None if move.is_over() else [source.backlog.id, *scan.spans],
    }


@routes.post("queues/{vhost}/{queue}/move", at=find_leader)
async def move_messages(call: Call) -> Json:
    item = call.body()
    return await _run(call, item, call.session().queue(item.name("to"), "write"))


@routes.post("queues/{vhost}/{queue}/redrive", at=find_leader)
async def redrive_messages(call: Call) -> Json:
    return await _run(call, call.body(), None)


def _unpack(data: bytes) -> list[object]:
    try:
        items = msgpack.unpackb(data, max_array_len=_MAX_IMPORT_MESSAGES)
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise bad_request(f"expected a msgpack array of at most {_MAX_IMPORT_MESSAGES} messages")
    return items


def _take_in(call: Call, queue: Queue, item: object) -> Receipt:
    match item:
        case [bytes(exchange), bytes(key), bytes(header), bytes(body)]:
            summary, most_bytes = Summary(header), call.broker.max_message_bytes
        case _:
            raise precondition_failed("a message is an exchange, a key, a header and a body")
    if summary.body_bytes != len(body):
        raise precondition_failed("a body is not of the size that its header gives")
    if len(body) > most_bytes:
        raise precondition_failed(f"a message is over {most_bytes} bytes")
    header = summary.readable_by_all(header)
    message = Message(join_address(exchange, key), header, body, queue.scheduler.now_ms)
    messages_of(queue).require_room(message)
    return queue.publish(with_copies(message) if summary.has_copies else message, summary, True)


def _take_all_in(call: Call, queue: Queue, items: list[object]) -> tuple[Json, Future]:
    receipts, stopped = [], None
    try:
        for item in items:
            receipts.append(_take_in(call, queue, item))
    except AmqpError as error:
        stopped = error.detail
    safe = when_safe(combined(receipts), call.broker.catalog)
    return {"accepted": len(receipts), "stopped": stopped}, safe


@routes.post(
    "queues/{vhost}/{queue}/contents",
    role=Role.ADMINISTRATOR,
    max_body_bytes=_MAX_IMPORT_BYTES,
    at=find_leader,
)
async def import_messages(call: Call) -> Json:
    """Unlike a publish, this keeps a message's address and its `user_id`, and routes nothing."""
    queue, items = call.queue(), _unpack(call.raw_body)
    call.session().check_lock(queue)
    report, safe = call.node.now(lambda: _take_all_in(call, queue, items))
    if await call.node.wait_for(safe) & (FAILED | REFUSED):
        raise unavailable(f"{queue.describe()} could not make the messages safe")
    return report
