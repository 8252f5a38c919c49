"""Rewrite a dead message for its journey: the `x-death` history, and its new address."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.broker.routing.notes import Notes
from amqp_server.persistence.message import Message
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.wire.frames import exchange_of, join_address, routing_key_of
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import (
    encode_field,
    join_table,
    long_string,
    split_array,
    split_table,
    to_bytes,
    to_text,
)

Death = dict[bytes, bytes]
_ONCE: Final = encode_field(1)
_SUMMED_UP: Final = [
    (name, b"x-last-death-" + name, b"x-first-death-" + name)
    for name in (b"queue", b"reason", b"exchange")
]


def _text(data: bytes) -> bytes:
    return b"S" + long_string(data)


def _array(fields: list[bytes]) -> bytes:
    return b"A" + long_string(b"".join(fields))


def _history(message: Message, fields: dict[bytes, bytes]) -> list[Death]:
    """Newest first. A history that a client sent is not continued."""
    if not Notes.of(message).has_died:
        return []
    return [split_table(item[5:]) for item in split_array(fields[b"x-death"][5:])]


def key_before_death(letter: Message) -> bytes:
    """The routing key that it had in the queue where it last died."""
    newest = _history(letter, Properties(letter.header).header_fields())[0]
    return split_array(newest[b"routing-keys"][5:])[0][5:]


def record_death(
    message: Message, queue: str, reason: str, exchange: str, key: bytes | None, clock: Scheduler
) -> Message:
    """The dead letter to publish to `exchange`, under `key` or else its own keys."""
    now_ms = clock.now_ms
    properties = Properties(message.header)
    fields = properties.header_fields()
    old_key = routing_key_of(message.address)
    notes = Notes.of(message)
    old_keys = [old_key, *notes.copies]
    death = {
        b"count": _ONCE,
        b"reason": encode_field(reason),
        b"queue": encode_field(queue),
        b"time": b"T" + ((now_ms - clock.lead_ms) // 1000).to_bytes(8),
        b"exchange": _text(exchange_of(message.address)),
        b"routing-keys": _array([_text(each) for each in old_keys]),
    }
    expiration = properties.get("expiration")
    if expiration is not None:
        death[b"original-expiration"] = encode_field(expiration)
        properties.set("expiration", None)

    history = _history(message, fields)
    for name, last, first in _SUMMED_UP:
        fields[last] = death[name]
        if not history:
            fields[first] = death[name]
    tables = [b"F" + long_string(join_table(each)) for each in _with_death(history, death)]
    fields[b"x-death"] = _array(tables)

    recent_deaths = notes.recent_deaths
    notes = Notes(notes.copies, notes.blind_copies, True) if key is None else Notes([], [], True)
    notes.recent_deaths = None if recent_deaths is None else recent_deaths + 1
    properties.set_header_fields(fields)
    address = join_address(to_bytes(exchange), old_key if key is None else key)
    return Message(address, properties.encode(), message.body, now_ms, notes.encode())


def _with_death(history: list[Death], death: Death) -> list[Death]:
    """There is one entry for each queue and reason; a repeat counts up and moves to the front."""
    for at, earlier in enumerate(history):
        if earlier[b"queue"] == death[b"queue"] and earlier[b"reason"] == death[b"reason"]:
            earlier[b"count"] = encode_field(int.from_bytes(earlier[b"count"][1:]) + 1)
            return [earlier, *history[:at], *history[at + 1 :]]
    return [death, *history]


def notes_after_move(message: Message) -> bytes:
    """An operator has moved it, so its deaths so far are no part of a cycle."""
    notes = Notes.of(message)
    notes.recent_deaths = 0
    return notes.encode() if notes.has_died else message.notes


def cycle_queues(letter: Message) -> list[str]:
    """The queues that it has died in since its last rejection or move. Going back is a cycle."""
    queues: list[str] = []
    history = _history(letter, Properties(letter.header).header_fields())
    for death in history[: Notes.of(letter).recent_deaths]:
        if death[b"reason"] == _text(b"rejected"):
            break
        queues.append(to_text(death[b"queue"][5:]))
    return queues
