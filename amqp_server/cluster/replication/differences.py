"""Find the records that one copy must send another, a chunk at a time.

A leader sends a mirror what it lacks, and has it remove what the leader knows to be settled.
A mirror offers its leader what that has never seen. So no message is lost by either's ignorance.
"""

# Compiled with mypyc.

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import chain, starmap
from typing import Any, Final

from amqp_server.cluster.replication import copies
from amqp_server.cluster.replication.replication import Chunk, Records
from amqp_server.cluster.replication.seen import Seen
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.copying import page_holding
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.page import DURABLE, SLOT_BITS, Page

_Step = tuple[object, int]  # a record or None, and what it adds to the size of a chunk

_CHUNK_BYTES: Final = 1024 * 1024
_UNREAD_BYTES: Final = 1024  # a chunk's charge for a page that it looks at, or a blind removal
_STALLED: Final = object()  # in place of a record that can't be read now


class CopyDifferences:
    """Later messages go in new pages, which the session's live batches cover."""

    def __init__(self, copy: copies.Copy) -> None:
        self._copy = copy
        copy.close_pages()
        self._old_pages = {role: backlog.next_page for role, backlog in copy.present()}

    def chunks(self, inventory: Any) -> Iterator[Chunk | None]:
        return _in_chunks(self._steps({(role, page): held for role, page, held in inventory}))

    def _steps(self, theirs: dict[tuple[int, int], bytes]) -> Iterator[_Step]:
        copy = self._copy
        for role, end in self._old_pages.items():
            backlog = copy.backlog(role)
            for page in [each for each in backlog.pages.values() if each.number < end]:
                packed = theirs.get((role, page.number))
                states = b"" if packed is None else zlib.decompress(packed)
                yield from _missing(role, backlog, page, states)
        for (role, number), packed in theirs.items():
            yield None, _UNREAD_BYTES
            for seq in _settled(copy, role, number, zlib.decompress(packed)):
                yield [copies.REMOVE, role, seq, -1, False], _UNREAD_BYTES
        if copy.has_had_consumer:
            yield [copies.CONSUMED, copies.MESSAGES], 0
        spans_by_role = copy.seen_spans()  # the mirror now knows all that this copy does
        for role, _ in copy.present():
            yield [copies.SEEN, role, spans_by_role[role]], 0


def unseen_messages(copy: copies.Copy, spans_by_role: list[Any]) -> Iterator[Chunk | None] | None:
    """What this copy holds outside the spans that its leader has seen, or None if nothing."""
    pages: list[tuple[int, Backlog, Page, bytes]] = []
    for role, backlog in copy.present():
        seen = Seen(spans_by_role[role])
        for _, page in sorted(backlog.pages.items()):
            slots = seen.slots_of(page.number)
            if int.from_bytes(copies.held_slots(page), "little") & ~int.from_bytes(slots, "little"):
                pages.append((role, backlog, page, slots))
    return _in_chunks(chain.from_iterable(starmap(_missing, pages))) if pages else None


def _in_chunks(steps: Iterator[_Step]) -> Iterator[Chunk | None]:
    """None means that the next record can't be read now."""
    records: Records = []
    size_bytes = 0
    for record, cost_bytes in steps:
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


def _settled(copy: copies.Copy, role: int, number: int, theirs: bytes) -> list[int]:
    """Those of their messages in that page which this copy has seen, and holds no more."""
    backlog = copy.backlogs[role]
    ours = copies.held_slots(None if backlog is None else backlog.pages.get(number))
    if ours == theirs:
        return []
    seen = copy.seen[role].slots_of(number)
    slots = [slot for slot, held in enumerate(theirs) if held and not any(ours[slot : slot + 1])]
    return [number << SLOT_BITS | slot for slot in slots if seen[slot]]


def _is_stalled_at(backlog: Backlog, seq: int) -> bool:
    try:
        backlog.read(seq)
    except Unreadable:
        return True
    return False


def _missing(role: int, backlog: Backlog, page: Page, theirs: bytes) -> Iterator[_Step]:
    """The records of those messages that this copy can read, and the other lacks or can't."""
    yield None, _UNREAD_BYTES
    if copies.held_slots(page) == theirs:
        return
    for slot in range(page.count):
        if slot < len(theirs) and theirs[slot] == copies.HELD:
            continue
        seq = page.seq(slot)
        while page_holding(backlog, seq) is page and _is_stalled_at(backlog, seq):
            yield _STALLED, 0
        if page_holding(backlog, seq) is not page:
            continue
        is_durable = page.states[slot] & DURABLE != 0
        message = backlog.read(seq)
        page.recently_used = False  # so that copying doesn't push out what consumers need
        if message is not None:
            record = copies.put_record(role, seq, page.rank, is_durable, message.due_ms, message)
            yield record, message.memory_bytes
            if page.returns_of(slot):
                yield [copies.RETURNS, role, seq, page.returns_of(slot)], copies.RECORD_BYTES
