"""Parse a large file of definitions in steps, one item each.

Once parsed, an item takes several times its size. So those of the long sections are only checked
here, and kept as JSON until `item_of` is asked for them.
"""

import codecs
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from amqp_server.management.definitions.fields import (
    Fields,
    Json,
    encode_storable,
    parse_object,
    refusing_bad_json,
)
from amqp_server.wire.errors import precondition_failed

_WINDOW_BYTES = 64 * 1024
_LONG_SECTIONS = ("exchanges", "queues", "bindings")
_SPACE = re.compile(r"[ \t\n\r]*")
_NUMBER_TAIL = len("e+1")  # a number that is cut off within this can pass for a shorter one

_decode_value = json.JSONDecoder().raw_decode


class _Reader:
    """Reads JSON through a window of text that moves along the data."""

    def __init__(self, data: bytes) -> None:
        self._unread = memoryview(data)
        self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
        self._text = ""
        self._at = 0
        self._passed = 0  # characters before the window

    def _read_more(self) -> bool:
        if not self._unread:
            return False
        size_bytes = max(_WINDOW_BYTES, len(self._text) - self._at)
        part, self._unread = self._unread[:size_bytes], self._unread[size_bytes:]
        self._text = self._text[self._at :] + self._decoder.decode(part, not self._unread)
        self._passed, self._at = self._passed + self._at, 0
        return True

    def _invalid(self, problem: str, at: int) -> Exception:
        return precondition_failed(f"not valid JSON: {problem}: char {self._passed + at}")

    def peek(self) -> str:
        """The next character that isn't a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def require(self, character: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {character!r}" if character else "Extra data", self._at)

    def skip(self, character: str) -> None:
        self.require(character)
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode_value(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    raise self._invalid(error.msg, error.pos) from None
            else:
                if end + _NUMBER_TAIL <= len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each member of an array or object, for the caller to read it."""
        self.skip(opening)
        if self.peek() != closing:
            yield None
            while self.peek() == ",":
                self.skip(",")
                yield None
        self.skip(closing)


def parsing(data: bytes) -> Generator[None, None, Fields]:
    """`parse_object` in steps. Read the items of its sections with `item_of`."""
    if len(data) <= _WINDOW_BYTES:
        return parse_object(data)
    reader, document = _Reader(data), Json()
    with refusing_bad_json():
        for _ in reader.members("{", "}"):
            reader.require('"')
            name = reader.value()
            encode_storable(name)
            reader.skip(":")
            if reader.peek() == "[":
                document[name] = yield from _parsing_items(reader, name in _LONG_SECTIONS)
            else:
                document[name] = reader.value()
                encode_storable(document[name])
            yield None
        reader.require("")
    return Fields(document)


def _parsing_items(reader: _Reader, is_long: bool) -> Generator[None, None, list[object]]:
    items: list[object] = []
    for _ in reader.members("[", "]"):
        item = reader.value()
        encoded = encode_storable(item)
        items.append(encoded if is_long else item)
        yield None
    return items


def item_of(kept: object) -> object:
    if not isinstance(kept, bytes):
        return kept
    with refusing_bad_json():
        return json.loads(kept)


def discarding(document: Fields) -> Iterator[None]:
    """Empty it in steps, since freeing it all at once would take long."""
    for items in document.values.values():
        while isinstance(items, list) and items:
            del items[-1000:]
            yield None
