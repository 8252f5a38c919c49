"""All definitions, as a numbered series of changes in etcd.

    definitions/N      token, whether it is whole, how many parts come first, the last part
    definitions/N/I    those parts

Joined and unzipped, the parts are a msgpack map of packed keys to packed values, or to nil for
a deletion. A change too large for one request is staged in parts and made by its one last key.
Now and then a change holds the whole of the definitions, and the earlier ones are deleted.

Each change also counts up the definition `["author", RUN]` of the process that made it. Together
those are a *version vector*, which tells whether one state of the definitions follows from another.
Each run of a node counts by itself, since a node that was put back would use its counts again.
"""

import secrets
import zlib
from collections.abc import Iterator

import msgpack

from amqp_server.cluster.etcd.client import Entry, Etcd, Json, in_parts

Changes = dict[bytes, bytes | None]

_AUTHOR = msgpack.packb(["author", ""])[:-1]  # how each such key starts
_MIN_CHANGES_KEPT = 1000


def _name(number: int) -> str:
    return f"{number:020}"


def new_token() -> bytes:
    return secrets.token_bytes(8)


def version_of(values: dict[bytes, bytes]) -> dict[bytes, int]:
    return {key: msgpack.unpackb(count) for key, count in values.items() if key.startswith(_AUTHOR)}


def includes(version: dict[bytes, int], other: dict[bytes, int]) -> bool:
    """Whether every change of the other version is in this one."""
    return all(version.get(author, 0) >= count for author, count in other.items())


def writes_for(number: int, token: bytes, is_whole: bool, changes: Changes) -> dict[str, bytes]:
    """The keys and values of one change. The last of them makes it."""
    key = f"definitions/{_name(number)}"
    *parts, last = in_parts(zlib.compress(msgpack.packb(changes), 1))
    staged = {f"{key}/{at}": part for at, part in enumerate(parts)}
    return staged | {key: msgpack.packb([token, is_whole, len(parts), last])}


def read_definitions(etcd: Etcd, entries: dict[str, Entry]) -> dict[bytes, bytes]:
    definitions = DefinitionLog(etcd, entries)
    for _ in definitions.advance():
        pass
    return definitions.values


class DefinitionLog:
    def __init__(self, etcd: Etcd, entries: dict[str, Entry]) -> None:
        self.number = 0  # of the last change read
        self.values: dict[bytes, bytes] = {}
        self._etcd = etcd
        self._entries = entries
        self._author = msgpack.packb(["author", secrets.token_hex(8)])
        self._whole_number = 0
        self._whole_revision = 0

    def _next_number(self) -> int | None:
        if _name(self.number + 1) in self._entries:
            return self.number + 1
        if _name(self.number) in self._entries:
            return None
        numbers = [int(name) for name in self._entries if "/" not in name]
        return min((number for number in numbers if number > self.number), default=None)

    def advance(self) -> Iterator[tuple[bytes, set[bytes]]]:
        """Take in each new change, and yield its token and the keys that it touched."""
        while (number := self._next_number()) is not None:
            entry = self._entries[_name(number)]
            token, is_whole, count, last = msgpack.unpackb(entry.value)
            parts = [self._entries[f"{_name(number)}/{at}"].value for at in range(count)]
            changes: Changes = msgpack.unpackb(zlib.decompress(b"".join([*parts, last])))
            if is_whole:
                self._whole_number, self._whole_revision = number, entry.revision
                changes = dict.fromkeys(self.values) | changes
                changes = {k: value for k, value in changes.items() if self.values.get(k) != value}
            for key, value in changes.items():
                if value is None:
                    self.values.pop(key, None)
                else:
                    self.values[key] = value
            self.number = number
            yield token, set(changes)

    async def commit(self, token: bytes, changes: Changes, lock: list[Json], unlock: Json) -> int:
        """Append a change if `lock` still holds. Return its revision, or 0 if it was refused."""
        etcd, key = self._etcd, f"definitions/{_name(self.number + 1)}"
        is_whole = self.number - self._whole_number >= max(_MIN_CHANGES_KEPT, len(self.values) // 4)
        stale_revision = self._whole_revision
        count = msgpack.unpackb(self.values.get(self._author, msgpack.packb(0)))
        changes = changes | {self._author: msgpack.packb(count + 1)}
        if is_whole:
            everything = self.values | changes
            changes = {k: value for k, value in everything.items() if value is not None}
        writes = writes_for(self.number + 1, token, is_whole, changes)
        *staged, last = (etcd.put(name, value) for name, value in writes.items())
        conditions = [*lock, etcd.is_at(key, 0)]
        for part in staged:
            await etcd.transact(conditions, part)
        operations = [last, unlock]
        if is_whole:
            operations.append(etcd.delete("definitions/", key))
        succeeded, revision = await etcd.transact(conditions, *operations)
        if succeeded and is_whole:
            await etcd.compact(stale_revision)
        return revision if succeeded else 0
