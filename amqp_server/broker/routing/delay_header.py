"""Read a message's `x-delay` header, and negate it when the message begins to wait.

RabbitMQ's plugin does the same. It tells a consumer how long the message waited, and makes sure
that it waits only once, however it is routed or dead-lettered later.
"""

# Compiled with mypyc.

from __future__ import annotations

import re
from decimal import Decimal
from typing import Final

from amqp_server.persistence.message import Message
from amqp_server.wire.properties import MAX_TTL_MS, Properties
from amqp_server.wire.tables import decode_field, encode_field

_HEADER: Final = b"x-delay"
_DIGITS: Final = re.compile(r"\+?[0-9]{1,100}")


def delay_of(header: bytes) -> int:
    """The milliseconds that a content header asks for. Anything but a positive number is 0."""
    return _delay_in(Properties(header).header_fields()) if _HEADER in header else 0


def _delay_in(fields: dict[bytes, bytes]) -> int:
    value = decode_field(fields.get(_HEADER, b"V"))
    if isinstance(value, str) and _DIGITS.fullmatch(value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, (int, float, Decimal)):
        return 0
    number = float(value)
    return int(min(number, float(MAX_TTL_MS))) if number > 0 else 0


def as_delayed(message: Message, now_ms: int) -> Message:
    """The message as it waits."""
    properties = Properties(message.header)
    fields = properties.header_fields()
    delay_ms = _delay_in(fields)
    # The plugin writes 32 bits where they are enough, and Java consumers cast it to an `Integer`.
    fields[_HEADER] = encode_field(-delay_ms, int32=True)
    properties.set_header_fields(fields)
    header, due_ms = properties.encode(), now_ms + delay_ms
    return Message(message.address, header, message.body, message.time_ms, message.notes, due_ms)
