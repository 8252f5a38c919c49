"""Look at messages where they wait, without taking them."""

from functools import partial
from itertools import islice

import trio
from starlette.responses import Response

from amqp_server.broker.inspect.scan import read_if
from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.queues.queue import Queue
from amqp_server.frontends.base import ClientChannel
from amqp_server.management.api.call import LARGE_BODY_BYTES, Call, Routes
from amqp_server.management.api.errors import bad_request
from amqp_server.management.api.leaders import delayed_backlogs, find_leader, messages_of
from amqp_server.management.api.peers import ask_each, linked_peers, shared
from amqp_server.management.api.responses import array_parts, encode, long_response
from amqp_server.management.api.routes.messages import message_view
from amqp_server.management.api.stored_messages import patiently
from amqp_server.management.api.views import channel_name
from amqp_server.management.definitions.fields import Fields, Json
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.browsing import ready_in_line
from amqp_server.persistence.copying import out_messages
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.page import OUT, READY

routes = Routes()

_MAX_COUNT = 1000
_TRUNCATE_BYTES = 50_000
_DELIVERIES_PER_TURN = 10_000
LONGEST_CHARACTER_BYTES = 4

# The sequence numbers of messages to read, each with the fields that are known without reading.
Chosen = list[tuple[int, Json]]


def within(fields: Fields, key: str, default: int, most: int = 1 << 62) -> int:
    number = fields.number(key, default)
    if not 0 <= number <= most:
        raise bad_request(f"'{key}' must be from 0 to {most}")
    return number


def truncation(call: Call, most: int = 1 << 62) -> int:
    return within(call.query, "truncate", _TRUNCATE_BYTES, most)


def preview(message: Message, max_bytes: int) -> Json:
    """A message with its body cut to `max_bytes`. A UTF-8 character is never cut in half."""
    body, cut = message.body, max_bytes
    earliest = max(0, cut - LONGEST_CHARACTER_BYTES + 1)
    while earliest < cut < len(body) and body[cut] >> 6 == 0b10:
        cut -= 1
    extra = {"truncated": cut < len(body), "time_ms": message.time_ms}
    return message_view(message, "auto", cut) | extra


def _window(call: Call) -> tuple[int, int]:
    return within(call.query, "offset", 0), within(call.query, "count", 10, _MAX_COUNT)


async def _read(call: Call, backlog: Backlog, state: int, chosen: Chosen, first: int) -> list[str]:
    """Read the chosen messages as JSON rows, leaving out those that have gone meanwhile.

    Each may have to come from disk, so the broker runs between one and the next.
    """
    max_bytes, room_bytes = truncation(call), LARGE_BODY_BYTES
    rows: list[str] = []
    for position, (seq, known) in enumerate(chosen, first):
        read = partial(read_if, backlog, seq, state)
        if room_bytes > 0 and (message := await patiently(call, backlog, read)):
            due_ms = None if message.due_ms == NEVER else message.due_ms
            place = {"position": position, "due_ms": due_ms}
            rows.append(encode(preview(message, max_bytes) | place | known))
            room_bytes -= len(rows[-1])
            await trio.lowlevel.checkpoint()
    return rows


def _answer(total: int, rows: list[str]) -> Response:
    return long_response([f'{{"total":{total},"messages":', *array_parts(rows), "}"])


async def _in_line(
    call: Call, backlog: Backlog | None, before: int = 0, taken: int = 0
) -> tuple[int, list[str]]:
    """How many ready messages `backlog` has, and the rows of those in the requested window.

    The window may span several backlogs. The earlier ones hold `before` messages, and have given
    `taken` rows.
    """
    if backlog is None:
        return 0, []
    (offset, count), total = _window(call), backlog.ready
    line = islice(ready_in_line(backlog, max(0, offset - before)), count - taken)
    chosen: Chosen = [(seq, {"redelivered": redelivered}) for seq, redelivered in line]
    return total, await _read(call, backlog, READY, chosen, max(offset, before))


def _holder(channel: ClientChannel, delivery: Delivery) -> Json:
    holder = {
        "channel": channel_name(channel),
        "user": channel.session.user.name,
        "consumer_tag": delivery.consumer and delivery.consumer.tag,
        "delivery_tag": delivery.tag,
        "since_ms": delivery.time_ms,
    }
    return {"redelivered": delivery.redelivered, "holder": holder}


@shared("peeking holders")
async def _holders(call: Call, window: list[int]) -> tuple[Chosen, int]:
    """The unacknowledged messages in the window that this node's channels hold.

    Also returns how much of the window's offset is left for the next node to skip.
    """
    queue, (offset, count) = call.queue(), window
    chosen: Chosen = []
    for channel in [c for each in call.node.connections() for c in each.open_channels()]:
        held = channel.held() if len(chosen) < count else []
        for at in range(0, len(held), _DELIVERIES_PER_TURN):
            some = held[at : at + _DELIVERIES_PER_TURN]
            ours = [each for each in some if each.queue is queue and not each.source.is_closed]
            wanted = ours[offset : offset + count - len(chosen)]
            chosen += [(each.seq, _holder(channel, each)) for each in wanted]
            offset = max(0, offset - len(ours))
            await trio.lowlevel.checkpoint()
    return chosen, offset


async def _unacked(call: Call, queue: Queue) -> Response:
    (first, count), total = _window(call), queue.figures().unacked
    backlog = messages_of(queue).backlog
    count = min(count, total - first)
    chosen, offset = await _holders(call, [first, count])
    for peer in linked_peers(call):
        answers = await ask_each(call, _holders, {peer: [offset, count - len(chosen)]})
        more, offset = answers.get(peer, ([], offset))
        chosen += more
    return _answer(total, await _read(call, backlog, OUT, chosen, first))


@routes.get("queues/{vhost}/{queue}/peek", at=find_leader)
async def peek_queue(call: Call) -> Response:
    queue = call.readable_queue()
    state = call.query.choice("state", "ready", "delayed", "unacked")
    if state == "unacked":
        return await _unacked(call, queue)
    local = messages_of(queue)
    backlog = local.backlog if state == "ready" else local.backlogs()[-1]
    return _answer(*await _in_line(call, backlog))


@shared("peeking delayed")
async def _delayed(call: Call, so_far: list[int]) -> tuple[int, list[str]]:
    exchange = call.exchange()
    call.session().access.require("read", "exchange", exchange.name)
    (before, taken), total, rows = so_far, 0, list[str]()
    offset, most = _window(call)
    for backlog in delayed_backlogs(exchange):
        overdue, first = out_messages(backlog), max(0, offset - before - total)
        chosen: Chosen = [
            (seq, {"redelivered": False}) for seq in overdue[first:][: most - taken - len(rows)]
        ]
        rows += await _read(call, backlog, OUT, chosen, before + total + first)
        total += len(overdue)
        count, more = await _in_line(call, backlog, before + total, taken + len(rows))
        total, rows = total + count, rows + more
    return total, rows


@routes.get("exchanges/{vhost}/{exchange}/peek")
async def peek_exchange(call: Call) -> Response:
    """Ask each node in turn, because unmirrored messages wait where they were published."""
    total, rows = await _delayed(call, [0, 0])
    for peer in linked_peers(call):
        answers = await ask_each(call, _delayed, {peer: [total, len(rows)]})
        count, more = answers.get(peer, (0, []))
        total, rows = total + count, rows + more
    return _answer(total, rows)
