"""Turn a consumed message into a line, and write it so that we know it has arrived."""

import array
import base64
import errno
import fcntl
import json
import math
import os
import select
import stat
import termios
from typing import Any, NamedTuple

from amqp_server.management.cli.connecting import Failure
from amqp_server.management.text import printable

_STDOUT = 1
_LONGEST_PAUSE_MS = 100


class Message(NamedTuple):
    method: Any
    properties: Any
    body: bytes


def as_is(message: Message) -> bytes:
    return message.body


def for_terminal(message: Message) -> bytes:
    return printable(message.body.decode(errors="backslashreplace")).encode()


def _json_value(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def as_json_line(message: Message) -> bytes:
    try:
        payload, encoding = message.body.decode(), "string"
    except UnicodeDecodeError:
        payload, encoding = base64.b64encode(message.body).decode(), "base64"
    record = {
        "exchange": message.method.exchange,
        "routing_key": message.method.routing_key,
        "redelivered": message.method.redelivered,
        "properties": {k: v for k, v in vars(message.properties).items() if v is not None},
        "payload": payload,
        "payload_encoding": encoding,
    }
    return json.dumps(_plain(record)).encode()


def _plain(value: Any) -> Any:
    """JSON's nearest to an AMQP value: bytes, times and decimals become text."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isfinite(value):
        return value
    return value if isinstance(value, str | int | None) else _json_value(value)


def _unread_bytes() -> int:
    count = array.array("i", [0])
    fcntl.ioctl(_STDOUT, termios.FIONREAD, count)
    return count[0]


def _wait_for_reader() -> None:
    """What is still in a pipe when its reader exits is gone."""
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
