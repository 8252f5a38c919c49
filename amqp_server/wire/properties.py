"""The content header: class, weight, body size, flags, then the properties that are flagged.

A message keeps this payload as it arrived. `Summary` checks it and reads out what the broker
acts on, once per publish. `Properties` reads or replaces any one of them.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from librt.strings import BytesWriter, read_u16_be, read_u32_be, read_u64_be, write_u16_be
from mypy_extensions import mypyc_attr

from amqp_server.wire import tables
from amqp_server.wire.errors import malformed, precondition_failed, unexpected

MAX_TTL_MS: Final = 315_360_000_000  # ten years
NO_TTL: Final = -1

NAMES: Final = (
    "content_type",
    "content_encoding",
    "headers",
    "delivery_mode",
    "priority",
    "correlation_id",
    "reply_to",
    "expiration",
    "message_id",
    "timestamp",
    "type",
    "user_id",
    "app_id",
    "cluster_id",
)
_BASIC_CLASS: Final = 60
_FLAGS_AT: Final = 12
_FIRST_AT: Final = 14
_FIRST_FLAG: Final = 0x8000
_FLAGS: Final = {name: _FIRST_FLAG >> at for at, name in enumerate(NAMES)}
_HEADERS: Final = 0x2000
_DELIVERY_MODE: Final = 0x1000
_PRIORITY: Final = 0x0800
_REPLY_TO: Final = 0x0200
_EXPIRATION: Final = 0x0100
_TIMESTAMP: Final = 0x0040
_USER_ID: Final = 0x0010
_UNDEFINED_FLAGS: Final = 0x0003
_NUMBER_BYTES: Final = {"delivery_mode": 1, "priority": 1, "timestamp": 8}

DIRECT_REPLY_TO: Final = b"amq.rabbitmq.reply-to"


def _skip_property(header: bytes, at: int, flag: int) -> int:
    if flag == _HEADERS:
        return tables.skip_long(header, at, len(header))
    if flag & (_DELIVERY_MODE | _PRIORITY | _TIMESTAMP) == 0:
        return tables.skip_short(header, at, len(header))
    after = at + (8 if flag == _TIMESTAMP else 1)
    if after > len(header):
        raise malformed("a property runs past the end of the content header")
    return after


def _parse_expiration(text: bytes) -> int:
    digits = text[1:] if text[:1] in (b"+", b"-") else text
    if digits.isdigit() and 0 <= int(text) <= MAX_TTL_MS:
        return int(text)
    advice = f"give whole milliseconds from 0 to {MAX_TTL_MS}"
    raise precondition_failed(f"invalid expiration '{tables.to_text(text)}': {advice}")


@mypyc_attr(acyclic=True, free_list_len=1)
class Summary(tables.Findings):
    """What the broker acts on in a content header."""

    def __init__(self, header: bytes) -> None:
        super().__init__()
        self.body_bytes = 0
        self.persistent = False
        self.priority = 0
        self.ttl_ms = NO_TTL
        self.user_id: bytes | None = None
        self.wants_direct_reply = False
        self.may_repeat = False  # not read, but set when the broker itself sends it on again
        self.has_copies = False  # a CC or BCC header
        self._read(header)

    def _read(self, header: bytes) -> None:
        if len(header) < _FIRST_AT:
            raise malformed("the content header is cut short")
        if int(read_u32_be(header, 0)) >> 16 != _BASIC_CLASS:
            raise unexpected("expected content header for class 60, got one for another class")
        self.body_bytes = int(read_u64_be(header, 4))
        flags = int(read_u16_be(header, _FLAGS_AT))
        if flags & _UNDEFINED_FLAGS:
            raise malformed("the content header flags properties that don't exist")
        at = _FIRST_AT
        flag = _FIRST_FLAG
        while flags:
            if flags & flag:
                flags -= flag
                after = _skip_property(header, at, flag)
                self._note(flag, header, at, after)
                at = after
            flag >>= 1
        if at != len(header):
            raise malformed("the content header has bytes after its last property")

    def _note(self, flag: int, header: bytes, at: int, after: int) -> None:
        if flag == _DELIVERY_MODE:
            self.persistent = header[at] == 2
        elif flag == _HEADERS:
            self._check_headers(header, at + 4, after)
        elif flag == _PRIORITY:
            self.priority = header[at]
        elif flag == _REPLY_TO:
            self.wants_direct_reply = header[at + 1 : after] == DIRECT_REPLY_TO
        elif flag == _EXPIRATION:
            self.ttl_ms = _parse_expiration(header[at + 1 : after])
        elif flag == _USER_ID:
            self.user_id = header[at + 1 : after]

    def _check_headers(self, header: bytes, at: int, end: int) -> None:
        """A broken table would crash whoever consumed it, so it stops here."""
        while at < end:
            middle = tables.skip_short(header, at, end)
            if header[at] <= 3 and header[at + 1 : middle] in (b"CC", b"BCC"):
                self.has_copies = True
            at = tables.skip_field(header, middle, end, 1, self)

    def readable_by_all(self, header: bytes) -> bytes:
        """`header`, with `l` for each `L`, which means the same.

        py-amqp writes `L`, and the Java, Go and C clients fail on it; RabbitMQ changes it too.
        """
        if self.capital_l_tags is None:
            return header
        changed = bytearray(header)
        for at in self.capital_l_tags:
            changed[at] = ord("l")
        return bytes(changed)


class Properties:
    """A checked content header. What isn't set again keeps its bytes."""

    def __init__(self, header: bytes) -> None:
        self._header = header
        self._flags = int(read_u16_be(header, _FLAGS_AT))

    def _span(self, wanted: int) -> tuple[int, int]:
        """Where the property with that flag lies, or would."""
        at, flag = _FIRST_AT, _FIRST_FLAG
        while flag > wanted:
            if self._flags & flag:
                at = _skip_property(self._header, at, flag)
            flag >>= 1
        return at, _skip_property(self._header, at, flag) if self._flags & flag else at

    def _encoded(self, flag: int) -> bytes:
        """Empty if it is absent."""
        at, after = self._span(flag)
        return self._header[at:after]

    def _replace(self, flag: int, encoded: bytes) -> None:
        at, after = self._span(flag)
        self._flags = self._flags | flag if len(encoded) else self._flags & ~flag
        writer = BytesWriter()
        writer.write(self._header[:_FLAGS_AT])
        write_u16_be(writer, self._flags)
        writer.write(self._header[_FIRST_AT:at])
        writer.write(encoded)
        writer.write(self._header[after:])
        self._header = writer.getvalue()

    @staticmethod
    def of(values: dict[str, object], body_bytes: int) -> Properties:
        """Properties from Python values, named as in `NAMES`."""
        properties = Properties(_BASIC_CLASS.to_bytes(2) + body_bytes.to_bytes(10) + b"\0\0")
        for name, value in values.items():
            properties.set(name, value)
        return properties

    def get(self, name: str) -> object:
        encoded = self._encoded(_FLAGS[name]) if name in _FLAGS else b""
        if not len(encoded):
            return None
        if name == "headers":
            return tables.decode_fields(self.header_fields())
        return int.from_bytes(encoded) if name in _NUMBER_BYTES else tables.to_text(encoded[1:])

    def set(self, name: str, value: object) -> None:
        """Set a property or, with None, remove it."""
        width, flag = _NUMBER_BYTES.get(name, 0), _FLAGS.get(name, 0)
        if not flag:
            raise precondition_failed(f"unknown property '{name}'")
        if value is None:
            self._replace(flag, b"")
        elif flag == _HEADERS and isinstance(value, dict):
            self.set_header_fields(tables.encode_fields(value))
        elif width and isinstance(value, int) and 0 <= value < 1 << 8 * width:
            self._replace(flag, value.to_bytes(width))
        elif not width and flag != _HEADERS and isinstance(value, str):
            self._replace(flag, tables.short_string(tables.to_bytes(value)))
        else:
            raise precondition_failed(f"{value!r} is not a valid value for property '{name}'")

    def values(self) -> dict[str, object]:
        return {name: self.get(name) for name, flag in _FLAGS.items() if self._flags & flag}

    def header_fields(self) -> dict[bytes, bytes]:
        return tables.split_table(self._encoded(_HEADERS)[4:])

    def set_header_fields(self, fields: dict[bytes, bytes]) -> None:
        self._replace(_HEADERS, tables.long_string(tables.join_table(fields)))

    def encode(self) -> bytes:
        return self._header


def with_header(header: bytes, name: bytes, field: bytes) -> bytes:
    """`header`, with one entry of its headers table set."""
    properties = Properties(header)
    properties.set_header_fields(properties.header_fields() | {name: field})
    return properties.encode()
