"""msgpack in parts, so that a large body goes to a file or a socket from where it lies."""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import msgpack
from xxhash import xxh3_64

LARGE_BYTES: Final = 32 * 1024
_KEPT_BYTES: Final = 8 * 1024 * 1024
_BIN_32: Final = b"\xc6"


def bytes_header(size_bytes: int) -> bytes:
    """What stands before that many bytes in their packed form."""
    return _BIN_32 + size_bytes.to_bytes(4)


def size_of(parts: list[bytes]) -> int:
    return sum([len(part) for part in parts])


def hash_of(parts: list[bytes], seed: int = 0) -> int:
    state = xxh3_64(seed=seed)
    for part in parts:
        state.update(part)
    return state.intdigest()


def _holds_large(value: object) -> bool:
    if isinstance(value, bytes):
        return len(value) > LARGE_BYTES
    if isinstance(value, (list, tuple)):
        return any(_holds_large(item) for item in value)
    return False


class PartPacker:
    def __init__(self) -> None:
        self._packer = msgpack.Packer()

    def pack(self, items: list[object]) -> list[bytes]:
        """Parts that are the packed list when joined."""
        large = [at for at in range(len(items)) if _holds_large(items[at])]
        if not large:
            return [self.pack_whole(items)]
        parts: list[bytes] = [self.header(len(items))]
        start = 0
        for at in large:
            item: Any = items[at]
            parts.append(self._pack_run(items[start:at]))
            parts += (
                [bytes_header(len(item)), item] if isinstance(item, bytes) else self.pack([*item])
            )
            start = at + 1
        parts.append(self._pack_run(items[start:]))
        return [part for part in parts if part]

    def pack_items(self, items: list[object]) -> list[bytes]:
        """The same without the list's header, for a list that will grow."""
        parts = self.pack(items)
        return [parts[0][len(self.header(len(items))) :], *parts[1:]]

    def header(self, count: int) -> bytes:
        header: bytes = self._packer.pack_array_header(count)
        return header

    def pack_whole(self, value: object) -> bytes:
        packed: bytes = self._packer.pack(value)
        if len(packed) > _KEPT_BYTES:
            self._packer = msgpack.Packer()  # a packer keeps its largest buffer
        return packed

    def _pack_run(self, items: Sequence[object]) -> bytes:
        return self.pack_whole(items)[len(self.header(len(items))) :]
