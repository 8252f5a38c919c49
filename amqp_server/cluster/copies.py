"""This node's copy of a queue: its backlogs, and the records that make another copy equal.

    PUT      role, seq, rank, durable, due_ms, address, header, body, time_ms, notes
    REMOVE   role, seq, body bytes or -1, acknowledged
    RETURNS  role, seq, count
    PURGE    role, the seqs that stay

A role is a backlog's place in `Queue.backlogs()`. Applying a record twice changes nothing.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any, Final

from amqp_server.cluster.replication import Records
from persistence.backlog import Backlog, Tap
from persistence.copying import out_messages, page_holding, place_at, reclaim
from persistence.errors import Unreadable
from persistence.message import Message
from persistence.page import DURABLE, GONE, SLOT_BITS, Page
from persistence.store import Store

PUT: Final = 1
REMOVE: Final = 2
RETURNS: Final = 3
PURGE: Final = 4

ROLES: Final = 3
RECORD_BYTES: Final = 32
_CHUNK_BYTES: Final = 1024 * 1024
_UNREAD_BYTES: Final = 1024  # a chunk's charge for a page that it looks at, or a blind removal
_STALLED: Final = object()  # in place of a record that can't be read now
_IS_HELD: Final = bytes([GONE, *[1] * 255])


def _held_slots(page: Page | None) -> bytes:
    return b"" if page is None else bytes(page.states).translate(_IS_HELD).rstrip(b"\0")


def _put_record(role: int, seq: int, rank: int, durable: bool, due_ms: int, it: Message) -> object:
    return [
        PUT,
        role,
        seq,
        rank,
        durable,
        due_ms,
        it.address,
        it.header,
        it.body,
        it.time_ms,
        it.notes,
    ]


class Recorder(Tap):
    def __init__(
        self,
        role: int,
        backlog: Backlog,
        record: Callable[[object, int], None],
        on_damage: Callable[[], None],
    ) -> None:
        self._role = role
        self._backlog = backlog
        self._record = record
        self._on_damage = on_damage

    def put(self, seq: int, rank: int, durable: bool, due_ms: int, message: Message) -> None:
        record = _put_record(self._role, seq, rank, durable, due_ms, message)
        self._record(record, message.memory_bytes)

    def remove(self, seq: int, body_bytes: int, acknowledged: bool) -> None:
        self._record([REMOVE, self._role, seq, body_bytes, acknowledged], RECORD_BYTES)

    def set_returns(self, seq: int, count: int) -> None:
        self._record([RETURNS, self._role, seq, count], RECORD_BYTES)

    def purge(self) -> None:
        self._record([PURGE, self._role, out_messages(self._backlog)], RECORD_BYTES)

    def set_aside(self) -> None:
        self._on_damage()


class Copy:
    def __init__(self, store: Store, queue_id: str, durable: bool) -> None:
        self.backlogs: list[Backlog | None] = [None] * ROLES
        self.offline_since_ms: int | None = None
        self._store = store
        self._key: list[object] = ["copy", queue_id]
        self._durable = durable

    def restore(self, saved: dict[str, Any]) -> None:
        self.backlogs = [self._store.backlogs.get(id) for id in saved["backlogs"]]
        self.offline_since_ms = saved["offline_since_ms"]

    def save(self) -> None:
        if self._durable:
            ids = [None if backlog is None else backlog.id for backlog in self.backlogs]
            saved = {"backlogs": ids, "offline_since_ms": self.offline_since_ms}
            self._store.define(self._key, saved)

    def backlog(self, role: int) -> Backlog:
        backlog = self.backlogs[role]
        if backlog is None:
            backlog = self.backlogs[role] = self._store.open_backlog(self._durable)
            self.save()
        return backlog

    def present(self) -> list[tuple[int, Backlog]]:
        return [(role, each) for role, each in enumerate(self.backlogs) if each is not None]

    def drop(self) -> None:
        for _, backlog in self.present():
            self._store.drop_backlog(backlog)
        self._store.undefine(self._key)

    def inventory(self) -> list[object]:
        return [
            [role, page.number, zlib.compress(_held_slots(page), 1)]
            for role, backlog in self.present()
            for page in backlog.pages.values()
            if page.live
        ]

    def apply(self, records: Records) -> None:
        """Raises `OSError`, `DamagedData` or `Unreadable`, with the earlier records applied."""
        for each in records:
            record: list[Any] = each
            operation: int = record[0]
            backlog = self.backlog(record[1])
            if operation == PURGE:
                _purge(backlog, record[2])
            elif page_holding(backlog, record[2]) is None:
                if operation == PUT:
                    _put(backlog, record)
            elif operation == REMOVE:
                _remove(backlog, record[2], record[3], record[4])
            elif operation == RETURNS:
                backlog.set_returns(record[2], record[3])


def _put(backlog: Backlog, record: list[Any]) -> None:
    message = Message(record[6], record[7], record[8], record[9], record[10])
    place_at(backlog, record[2], record[3], record[4], record[5], message)
    if record[4]:
        backlog.records.end_run()
        backlog.records.put(backlog.id, record[2], record[3], record[5], message)


def _take(backlog: Backlog, seq: int, body_bytes: int) -> int:
    """Make a message out, and return its size."""
    if body_bytes < 0:
        message = backlog.read(seq)
        body_bytes = 0 if message is None else len(message.body)
    if backlog.damaged:  # a read has set some aside, and the leader's word goes for those too
        reclaim(backlog)
    backlog.take(seq, body_bytes)
    return body_bytes


def _remove(backlog: Backlog, seq: int, body_bytes: int, acknowledged: bool) -> None:
    backlog.remove(seq, _take(backlog, seq, body_bytes), acknowledged)


def _purge(backlog: Backlog, staying: list[int]) -> None:
    backlog.give_back_damaged()
    try:
        for seq in staying:
            if page_holding(backlog, seq) is not None:
                message = backlog.read(seq)
                if message is not None:
                    backlog.take(seq, len(message.body))
        backlog.purge()
    finally:
        reclaim(backlog)


class CopyDifferences:
    """Later messages go in new pages, which the session's live batches cover."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._old_pages: dict[int, int] = {}
        self._damaged: list[int] = []
        for role, backlog in copy.present():
            backlog.start_pages(0)
            self._old_pages[role] = backlog.next_page

    def is_whole(self) -> bool:
        return not self._damaged

    def chunks(self, inventory: Any) -> Iterator[tuple[Records, int] | None]:
        theirs = {(role, number): states for role, number, states in inventory}
        records: Records = []
        size_bytes = 0
        for record, cost_bytes in self._steps(theirs):
            if record is _STALLED:  # what was read goes now, or a removal could overtake it
                yield (records, size_bytes) if records else None
                records, size_bytes = [], 0
            elif record is not None:
                records.append(record)
            size_bytes += cost_bytes
            if size_bytes >= _CHUNK_BYTES:
                yield records, size_bytes
                records, size_bytes = [], 0
        if records:
            yield records, size_bytes

    def _steps(self, theirs: dict[tuple[int, int], bytes]) -> Iterator[tuple[object, int]]:
        for role, end in self._old_pages.items():
            backlog = self._copy.backlog(role)
            for page in [each for each in backlog.pages.values() if each.number < end]:
                packed = theirs.get((role, page.number))
                states = b"" if packed is None else zlib.decompress(packed)
                yield from _missing(role, backlog, page, states, self._damaged)
        for (role, number), packed in theirs.items():
            yield None, _UNREAD_BYTES
            for seq in _surplus(self._copy.backlogs[role], number, zlib.decompress(packed)):
                yield [REMOVE, role, seq, -1, False], _UNREAD_BYTES


def _surplus(backlog: Backlog | None, number: int, theirs: bytes) -> list[int]:
    ours = _held_slots(None if backlog is None else backlog.pages.get(number))
    if ours == theirs:
        return []
    slots = [slot for slot, held in enumerate(theirs) if held and not any(ours[slot : slot + 1])]
    return [number << SLOT_BITS | slot for slot in slots]


def _is_stalled_at(backlog: Backlog, seq: int) -> bool:
    try:
        backlog.read(seq)
    except Unreadable:
        return True
    return False


def _missing(
    role: int, backlog: Backlog, page: Page, theirs: bytes, damaged: list[int]
) -> Iterator[tuple[object, int]]:
    yield None, _UNREAD_BYTES
    if _held_slots(page) == theirs:
        return
    for slot in range(page.count):
        if slot < len(theirs) and theirs[slot] != GONE:
            continue
        seq = page.seq(slot)
        while page_holding(backlog, seq) is page and _is_stalled_at(backlog, seq):
            yield _STALLED, 0
        if page_holding(backlog, seq) is not page:
            continue
        state = page.states[slot]
        message = backlog.read(seq)
        page.recently_used = False  # so that copying doesn't push out what consumers need
        if message is None:
            damaged.append(seq)
        else:
            record = _put_record(
                role, seq, page.rank, state & DURABLE != 0, message.due_ms, message
            )
            yield record, message.memory_bytes
            if page.returns_of(slot):
                yield [RETURNS, role, seq, page.returns_of(slot)], RECORD_BYTES
