"""The first few messages of a queue, peeked, for its detail view."""

from collections.abc import Iterator

from rich.console import Group
from rich.text import Text

from amqp_server.management.client import ApiClient
from amqp_server.management.monitor import words
from amqp_server.management.monitor.model import Record
from amqp_server.management.monitor.palette import ACCENT, QUIET
from amqp_server.management.monitor.queries import optional
from amqp_server.management.monitor.widgets import Sections, card, line
from amqp_server.management.payloads import payload_lines

_COUNTS = {
    "ready": "messages_ready",
    "delayed": "messages_delayed",
    "unacked": "messages_unacknowledged",
}
_SHOWN = 3
_BODY_BYTES = 4096
_BODY_LINES = 8


def fetch_messages(api: ApiClient, path: str, queue: Record) -> None:
    """Add them to `queue`. There are none for a user who may not read it."""
    for state, count in _COUNTS.items():
        if queue.number(count):
            query = {"state": state, "count": _SHOWN, "truncate": _BODY_BYTES}
            queue.fields[f"peeked_{state}"] = optional(api, f"{path}/peek", **query)


def _lines(message: Record) -> Iterator[Text]:
    notes = [words.exchange_name(message, "exchange"), words.moment(message.number("time_ms"))]
    if message.raw("redelivered"):
        notes.append("redelivered")
    if message.raw("due_ms"):
        notes.append(f"due {words.moment(message.number('due_ms'))}")
    yield line((message.text("routing_key"), ACCENT), (f"  {'  '.join(notes)}", QUIET))
    if message.raw("holder"):
        how = message.text("holder.consumer_tag") or "basic.get"
        yield line((f"held by {how} on {message.text('holder.channel')}", QUIET))
    body = payload_lines(message.fields)
    yield from (line(f"  {each}") for each in body[:_BODY_LINES])
    if body[_BODY_LINES:]:
        yield line(("  …", QUIET))


def message_cards(queue: Record) -> Sections:
    for state in _COUNTS:
        if messages := queue.records(f"peeked_{state}.messages"):
            note = f"first {len(messages)} of {queue.number(f'peeked_{state}.total'):,}"
            lines = [each for message in messages for each in _lines(message)]
            yield card(f"{state.capitalize()} messages", Group(*lines), note=note)
