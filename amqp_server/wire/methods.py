"""Method frames, laid out and encoded by pamqp, with the checks that a server needs.

pamqp's own `unmarshal` accepts strings that run past the frame and changes what is in tables,
and its constructors refuse names that RabbitMQ allows. So a method is handled here as its pamqp
class and a list of argument values, without the reserved ones. Tables are `Table`s and long
strings are `bytes`.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any, Final

from pamqp import base, commands, decode, encode

from amqp_server.wire import access_class
from amqp_server.wire.errors import AmqpError, malformed, not_implemented
from amqp_server.wire.tables import Table, long_string, skip_long, skip_short

_RESERVED: Final = {
    "ticket": 0,
    "capabilities": "",
    "insist": False,
    "known_hosts": "",
    "out_of_band": "",
    "channel_id": b"",
    "cluster_id": "",
}


class Layout:
    """The name and type of each argument of one method."""

    def __init__(self, method: type[base.Frame]) -> None:
        self.index: int = method.index
        self.name: str = method.name.lower()
        self.arguments: list[tuple[str, str]] = [
            (name, method.amqp_type(name)) for name in method.attributes()
        ]
        self.names: list[str] = [name for name, _ in self.arguments if name not in _RESERVED]


_OBSOLETE: Final[list[type[base.Frame]]] = [access_class.Request, access_class.RequestOk]
_METHODS: Final[list[type[base.Frame]]] = [*commands.INDEX_MAPPING.values(), *_OBSOLETE]
_LAYOUTS: Final = {method.index: Layout(method) for method in _METHODS}


def method_name(index: int) -> str:
    return _layout(index).name


def _layout(index: int) -> Layout:
    layout = _LAYOUTS.get(index)
    if layout is None:
        raise not_implemented(f"unknown method: class {index >> 16}, method {index & 0xFFFF}")
    return layout


def decode_arguments(index: int, data: bytes) -> list[object]:
    """The argument values in `data`, which is a method's payload after its index."""
    layout = _layout(index)
    values: list[object] = []
    at = bit = 0
    for name, kind in layout.arguments:
        value: object
        if kind == "bit":
            at += 0 if bit else 1
            value = at <= len(data) and data[at - 1] >> bit & 1 == 1
            bit += 1
        else:
            at, value = _decode(kind, data, at, name in _RESERVED)
            bit = 0
        if name not in _RESERVED:
            values.append(value)
    if at != len(data):
        raise malformed(f"{layout.name} should have {at} bytes of arguments, not {len(data)}")
    return values


def has_nowait(index: int, data: bytes) -> bool:
    """For a method that has that flag."""
    return decode_arguments(index, data)[_layout(index).names.index("nowait")] is True


def _decode(kind: str, data: bytes, at: int, ignored: bool) -> tuple[int, object]:
    if kind == "longstr" or kind == "table":
        after = skip_long(data, at, len(data))
        content = data[at + 4 : after]
        return after, Table(content) if kind == "table" else content
    if kind == "shortstr":
        after = skip_short(data, at, len(data))
        try:
            return after, None if ignored else data[at + 1 : after].decode()
        except UnicodeDecodeError:
            raise malformed("Malformed UTF-8 in shortstr") from None
    try:
        size, value = decode.by_type(data[at : at + 8], kind)
    except ValueError:
        raise malformed("a method's arguments are cut short") from None
    return at + size, value


def encode_method(method: type[base.Frame], *values: Any) -> bytes:
    """The payload of a method frame."""
    layout = _LAYOUTS[method.index]
    payload = bytearray(layout.index.to_bytes(4))
    given = iter(values)
    bit = 0
    for name, kind in layout.arguments:
        value: Any = _RESERVED[name] if name in _RESERVED else next(given)
        if kind == "bit":
            payload += b"" if bit else b"\0"
            payload[-1] |= value << bit
            bit += 1
            continue
        bit = 0
        if kind == "table":
            payload += long_string(value.encoded)
        elif kind == "longstr":
            payload += long_string(value)
        else:
            payload += encode.by_type(value, kind)
    return bytes(payload)


def encode_close(method: type[base.Frame], error: AmqpError, cause_index: int) -> bytes:
    """A connection.close or channel.close, naming the method that caused it."""
    cause = cause_index >> 16, cause_index & 0xFFFF
    return encode_method(method, int(error.code), error.reply_text, *cause)
