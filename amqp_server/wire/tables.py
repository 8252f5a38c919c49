"""Field tables, read without losing anything.

A *field* here is a value's bytes, type tag first. Editing a table field by field keeps the
integer widths, doubles and odd strings that a round trip through Python values would change.
Text that isn't UTF-8 decodes with surrogate escapes, and encodes back to the same bytes.
"""

# Compiled with mypyc.

from __future__ import annotations

import struct
from decimal import Decimal
from typing import Final

from librt.strings import BytesWriter, read_u32_be, write_u32_be
from mypy_extensions import mypyc_attr

from amqp_server.wire.errors import malformed, precondition_failed

MAX_DEPTH: Final = 64
MAX_SHORT_BYTES: Final = 255

_NUMBERS: Final = {
    ord(tag): struct.Struct(">" + layout)
    for tag, layout in zip("tbBsuIilLfdT", "?bBhHiIqqfdQ", strict=True)
}
_DECIMAL: Final = struct.Struct(">BI")
_TABLE: Final = 70  # F
_ARRAY: Final = 65  # A
_STRING: Final = 83  # S
_BYTES: Final = 120  # x
_CAPITAL_L: Final = 76
_VOID: Final = 86  # V
_SIZED: Final = 254
_UNKNOWN: Final = 255
_LENGTHS: Final = [length.to_bytes() for length in range(MAX_SHORT_BYTES + 1)]


def _widths() -> bytes:
    widths = {tag: layout.size for tag, layout in _NUMBERS.items()}
    widths |= {ord("D"): _DECIMAL.size, _VOID: 0} | dict.fromkeys(b"FASx", _SIZED)
    return bytes(widths.get(tag, _UNKNOWN) for tag in range(256))


_WIDTHS: Final = _widths()


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def short_string(data: bytes) -> bytes:
    if len(data) > MAX_SHORT_BYTES:
        raise precondition_failed(f"'{to_text(data[:40])}...' is over {MAX_SHORT_BYTES} bytes long")
    return _LENGTHS[len(data)] + data


def long_string(data: bytes) -> bytes:
    writer = BytesWriter()
    write_u32_be(writer, len(data))
    writer.write(data)
    return writer.getvalue()


def skip_short(data: bytes, at: int, end: int) -> int:
    """The offset after the short string at `at`, which must stop by `end`."""
    if at >= end or at + data[at] >= end:
        raise malformed("a short string runs past the end of its frame or table")
    return at + 1 + data[at]


def skip_long(data: bytes, at: int, end: int) -> int:
    """The offset after the long string, table or array at `at`, which must stop by `end`."""
    after = at + 4
    if after <= end:
        after += int(read_u32_be(data, at))
    if after > end:
        raise malformed("a long string, table or array runs past the end of its frame or table")
    return after


@mypyc_attr(acyclic=True)
class Findings:
    """What a check has noticed on its way."""

    def __init__(self) -> None:
        self.capital_l_tags: list[int] | None = None  # their offsets

    def note_capital_l(self, at: int) -> None:
        if self.capital_l_tags is None:
            self.capital_l_tags = []
        self.capital_l_tags.append(at)


def skip_field(data: bytes, at: int, end: int, depth: int, findings: Findings | None = None) -> int:
    """Check the field at `at`, with all that is nested in it, and return the offset after it."""
    if at >= end:
        raise malformed("a table key has no value")
    tag = data[at]
    width = _WIDTHS[tag]
    if width == _UNKNOWN:
        raise malformed(f"unknown field type {data[at : at + 1]!r}")
    if width != _SIZED:
        if at + width >= end:
            raise malformed("a field runs past the end of its table")
        if tag == _CAPITAL_L and findings is not None:
            findings.note_capital_l(at)
        return at + 1 + width
    after = skip_long(data, at + 1, end)
    if tag == _TABLE or tag == _ARRAY:  # noqa: SIM109
        if depth >= MAX_DEPTH:
            raise malformed(f"tables and arrays are nested over {MAX_DEPTH} deep")
        at += 5
        while at < after:
            if tag == _TABLE:
                at = skip_short(data, at, after)
            at = skip_field(data, at, after, depth + 1, findings)
    return after


def split_table(data: bytes) -> dict[bytes, bytes]:
    """The fields of a table without its length prefix. Of a repeated key, the first counts."""
    fields: dict[bytes, bytes] = {}
    at = 0
    while at < len(data):
        middle = skip_short(data, at, len(data))
        after = skip_field(data, middle, len(data), 1)
        fields.setdefault(data[at + 1 : middle], data[middle:after])
        at = after
    return fields


def join_table(fields: dict[bytes, bytes]) -> bytes:
    writer = BytesWriter()
    for key, field in fields.items():
        writer.write(short_string(key))
        writer.write(field)
    return writer.getvalue()


def split_array(data: bytes) -> list[bytes]:
    fields: list[bytes] = []
    at = 0
    while at < len(data):
        after = skip_field(data, at, len(data), 1)
        fields.append(data[at:after])
        at = after
    return fields


def decode_field(field: bytes) -> object:
    tag = field[0]
    if tag == _STRING:
        return to_text(field[5:])
    if tag in _NUMBERS:
        return _NUMBERS[tag].unpack_from(field, 1)[0]
    if tag == _BYTES:
        return field[5:]
    if tag == _TABLE:
        return decode_fields(split_table(field[5:]))
    if tag == _ARRAY:
        return [decode_field(item) for item in split_array(field[5:])]
    if tag == _VOID:
        return None
    scale, digits = _DECIMAL.unpack_from(field, 1)
    return Decimal(digits).scaleb(-scale)


def decode_fields(fields: dict[bytes, bytes]) -> dict[str, object]:
    return {to_text(key): decode_field(field) for key, field in fields.items()}


def encode_field(value: object, depth: int = 1, int32: bool = False) -> bytes:
    """Encode a JSON-like value. Integers become `l` and floats `d`, as in RabbitMQ.

    With `int32`, an integer that fits in 32 bits becomes `I`, which Java reads as an `Integer`.
    """
    if isinstance(value, str):
        return b"S" + long_string(to_bytes(value))
    if isinstance(value, bytes):
        return b"x" + long_string(value)
    if value is None:
        return b"V"
    if isinstance(value, bool):
        return b"t\1" if value else b"t\0"
    if int32 and isinstance(value, int) and -(1 << 31) <= value < 1 << 31:
        return b"I" + struct.pack(">i", value)
    if isinstance(value, int) and -(1 << 63) <= value < 1 << 63:
        return b"l" + struct.pack(">q", value)
    if isinstance(value, float):
        return b"d" + struct.pack(">d", value)
    if depth >= MAX_DEPTH:
        raise precondition_failed(f"tables and arrays are nested over {MAX_DEPTH} deep")
    if isinstance(value, list):
        items = [encode_field(item, depth + 1, int32) for item in value]
        return b"A" + long_string(b"".join(items))
    if isinstance(value, dict):
        return b"F" + long_string(join_table(encode_fields(value, depth + 1, int32)))
    raise precondition_failed(f"{value!r} does not fit in a field table")


def encode_fields(
    values: dict[str, object], depth: int = 1, int32: bool = False
) -> dict[bytes, bytes]:
    return {to_bytes(key): encode_field(value, depth, int32) for key, value in values.items()}


class Table:
    """A method's arguments: `values` to act on, and `encoded` to store and to compare.

    `encoded` is sorted by key, so key order doesn't tell two tables apart, while types do.
    """

    def __init__(self, data: bytes = b"") -> None:
        fields = split_table(data)
        self.values = decode_fields(fields)
        self.encoded = join_table(dict(sorted(fields.items()))) if len(fields) > 1 else data

    @staticmethod
    def of(values: dict[str, object]) -> Table:
        return Table(join_table(encode_fields(values)))


NO_ARGUMENTS: Final = Table()
