"""Read typed fields from JSON. A bad one raises a `ChannelError` that never quotes its value."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, TypeVar

from amqp_server.wire.errors import precondition_failed
from amqp_server.wire.tables import MAX_SHORT_BYTES, Table, to_text

Json = dict[str, Any]
Value = TypeVar("Value")

_KINDS = {
    str: "text",
    int: "a whole number",
    bool: "true or false",
    dict: "an object",
    list: "a list",
}


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def encode_storable(value: object) -> bytes:
    """Raises `ValueError` unless all of the value can be stored."""
    return _encode(value).encode()


def parse_object(data: bytes) -> "Fields":
    with refusing_bad_json():
        document = json.loads(data)
        encode_storable(document)
    return Fields(document)


@contextmanager
def refusing_bad_json() -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise precondition_failed(f"not valid JSON: {error}") from None
    except (ValueError, RecursionError):
        raise precondition_failed(
            "not valid JSON: it has invalid Unicode, an impossible number, or too many levels"
        ) from None


def plain(value: object) -> Any:
    """A field table's value as JSON can hold it."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return to_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return float(value) if isinstance(value, Decimal) else value


class Fields:
    """A JSON object. A field that is null is absent, and one with no default is required."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise precondition_failed("expected a JSON object")
        self.values: Json = values

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def _get(self, key: str, kind: type[Value], default: Value | None) -> Value:
        value = self.values[key] if key in self else default
        if value is None:
            raise precondition_failed(f"'{key}' is missing")
        if type(value) is not kind:
            raise precondition_failed(f"'{key}' must be {_KINDS[kind]}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, str, default)

    def short(self, key: str, default: str | None = None) -> str:
        """Text that fits an AMQP short string."""
        text = self.text(key, default)
        if len(text.encode()) > MAX_SHORT_BYTES:
            raise precondition_failed(f"'{key}' is over {MAX_SHORT_BYTES} bytes long")
        return text

    def name(self, key: str = "name") -> str:
        if not self.short(key):
            raise precondition_failed(f"'{key}' is empty")
        return self.short(key)

    def number(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key)
        if isinstance(value, str) and value.isdecimal() and len(value) < 19:
            return int(value)
        number = self._get(key, int, default)
        if abs(number) >= 1 << 63:
            raise precondition_failed(f"'{key}' is too large")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key)
        return value == "true" if value in ("true", "false") else self._get(key, bool, default)

    def choice(self, key: str, *choices: str) -> str:
        """Text that must be one of `choices`. The first of them is the default."""
        if self.text(key, choices[0]) not in choices:
            raise precondition_failed(f"'{key}' must be one of {', '.join(choices)}")
        return self.text(key, choices[0])

    def items(self, key: str) -> list[Any]:
        return self._get(key, list, [])

    def mapping(self, key: str) -> Json:
        """A nested object. An empty list counts as one, because RabbitMQ sometimes writes that."""
        return {} if self.values.get(key) == [] else self._get(key, dict, {})

    def table(self, key: str = "arguments") -> Table:
        return Table.of(self.mapping(key))

    def words(self, key: str) -> list[str]:
        """A list of words, given as a JSON list or as text with commas."""
        value = self.values.get(key)
        words = value.split(",") if isinstance(value, str) else self.items(key)
        if not all(isinstance(word, str) for word in words):
            raise precondition_failed(f"'{key}' must be a list of text")
        return [word.strip() for word in words if word.strip()]
