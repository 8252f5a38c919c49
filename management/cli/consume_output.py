"""Format a consumed message as a line, and write it to stdout so that it can't be lost."""

import base64
import errno
import fcntl
import json
import math
import os
import select
import stat
import sys
import termios
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from amqp_server.client.events import MessageEvent
from amqp_server.management.cli.api import Failure
from amqp_server.management.text import printable
from amqp_server.wire.frames import exchange_of, routing_key_of
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import decode_field, split_array, split_table, to_bytes

_STDOUT = 1
_LONGEST_PAUSE_MS = 100
_EPOCH = datetime.fromtimestamp(0, UTC)
_LAST_SECOND = 253_402_300_799  # of the year 9999; a later timestamp is shown as a number


def for_terminal(message: MessageEvent) -> bytes:
    return printable(_text(message.body())).encode()


def as_json_line(message: MessageEvent) -> bytes:
    address, body = message.address(), message.body()
    try:
        payload, encoding = body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(body).decode(), "base64"
    properties = Properties(message.header())
    values = {name: _plain(value) for name, value in properties.values().items()}
    if "headers" in values:
        values["headers"] = _plain_table(properties.header_fields())
    record = {
        "exchange": _text(exchange_of(address)),
        "routing_key": _text(routing_key_of(address)),
        "redelivered": message.redelivered,
        "properties": values,
        "payload": payload,
        "payload_encoding": encoding,
    }
    return json.dumps(record).encode()


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _plain(value: object) -> object:
    if isinstance(value, str | bytes):
        return _text(to_bytes(value) if isinstance(value, str) else value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _plain_table(fields: dict[bytes, bytes]) -> dict[str, object]:
    return {_text(key): _plain_field(field) for key, field in fields.items()}


def _plain_field(field: bytes) -> object:
    """JSON's nearest to a value in a field table: bytes, times and decimals become text."""
    match field[:1]:
        case b"F":
            return _plain_table(split_table(field[5:]))
        case b"A":
            return [_plain_field(item) for item in split_array(field[5:])]
        case b"D":
            return str(Decimal(int.from_bytes(field[2:], signed=True)).scaleb(-field[1]))
        case b"T" if (seconds := int.from_bytes(field[1:])) <= _LAST_SECOND:
            return str(_EPOCH + timedelta(seconds=seconds))
    return _plain(decode_field(field))


def _unread_bytes() -> int:
    return int.from_bytes(fcntl.ioctl(_STDOUT, termios.FIONREAD, bytes(4)), sys.byteorder)


def _wait_for_reader() -> None:
    """Wait until the pipe on stdout is empty, since what is in it is lost if its reader exits."""
    hangup = select.poll()
    hangup.register(_STDOUT, select.POLLERR)
    pause_ms = 0
    while _unread_bytes():
        if hangup.poll(pause_ms) and _unread_bytes():
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
        pause_ms = min(pause_ms + 1, _LONGEST_PAUSE_MS)


def write_out(data: bytes) -> None:
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(_STDOUT, rest) :]
        if stat.S_ISFIFO(os.fstat(_STDOUT).st_mode):
            _wait_for_reader()
    except OSError as error:
        problem = f"cannot write to stdout ({error.strerror}); the rest stay in the queue"
        raise Failure(problem) from None
