"""Everything that a node keeps: backlogs of messages, and definitions as keys and values."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Any

import msgpack

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.disk import Disk
from amqp_server.persistence.journal import Journal
from amqp_server.persistence.pager import Pager
from amqp_server.persistence.records import DEFINE, DROP, OPEN, UNDEFINE


class Store:
    """Made by `recovery.open_store`. Changes apply at once and are safe at their position."""

    def __init__(self, disk: Disk, journal: Journal, pager: Pager) -> None:
        self.disk = disk
        self.journal = journal
        self.pager = pager
        self.backlogs: dict[int, Backlog] = {}
        self.next_backlog = 1
        self.packed_definitions: dict[bytes, bytes] = {}
        self.definitions_position = 0  # of the last change to a definition
        self._packer = msgpack.Packer()

    def open_backlog(self, durable: bool) -> Backlog:
        if durable:
            self.journal.records.add([OPEN, self.next_backlog])
        return self.add_backlog(self.next_backlog, durable)

    def add_backlog(self, id: int, durable: bool) -> Backlog:
        backlog = self.backlogs[id] = Backlog(id, durable, self.journal.records, self.pager)
        self.next_backlog = max(self.next_backlog, id + 1)
        return backlog

    def drop_backlog(self, backlog: Backlog) -> None:
        if backlog.durable:
            self.journal.records.add([DROP, backlog.id])
        self.backlogs.pop(backlog.id).clear()

    def load(self) -> tuple[int, int]:
        """What `has_overloaded` compares with."""
        return self.journal.records.size_bytes, self.pager.crowding_puts

    def has_overloaded(self, before: tuple[int, int]) -> bool:
        """Whether work since then, within this turn, has added to what the disk is behind with."""
        journal = self.journal
        has_recorded = journal.records.size_bytes > before[0] and journal.is_congested()
        return has_recorded or self.pager.crowding_puts != before[1]

    def is_congested(self) -> bool:
        return self.journal.is_congested() or self.pager.is_congested

    def reclaimable_bytes(self) -> int:
        """About how much disk a checkpoint could give back."""
        return self.journal.size_bytes + self.pager.freed_bytes

    def define(self, key: list[object], value: object) -> None:
        """Keep a value under a key. Both are what msgpack can hold."""
        packed_key: bytes = self._packer.pack(key)
        packed: bytes = self._packer.pack(value)
        if self.packed_definitions.get(packed_key) != packed:
            self.packed_definitions[packed_key] = packed
            self._record([DEFINE, packed_key, packed], len(packed_key) + len(packed))

    def is_defined(self, key: list[object]) -> bool:
        return self._packer.pack(key) in self.packed_definitions

    def undefine(self, key: list[object]) -> None:
        packed_key: bytes = self._packer.pack(key)
        if self.packed_definitions.pop(packed_key, None) is not None:
            self._record([UNDEFINE, packed_key], len(packed_key))

    def _record(self, record: list[object], size_bytes: int) -> None:
        self.journal.records.add(record, size_bytes)
        self.definitions_position = self.journal.position()
        self.journal.hurry(self.definitions_position)

    def definition(self, key: list[object]) -> Any:
        """The value under a key, or None."""
        packed = self.packed_definitions.get(self._packer.pack(key))
        return None if packed is None else msgpack.unpackb(packed)

    def definitions(self) -> list[tuple[list[Any], Any]]:
        """Every key and value, in the order in which the keys were first defined."""
        return [
            (msgpack.unpackb(key), msgpack.unpackb(value))
            for key, value in self.packed_definitions.items()
        ]
