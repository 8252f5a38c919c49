"""This node's copy of a queue: its backlogs, and the records that make another copy equal.

    PUT      role, seq, rank, durable, due_ms, address, header, body, time_ms, notes
    REMOVE   role, seq, body bytes or -1, acknowledged
    RETURNS  role, seq, count
    PURGE    role, the seqs that stay
    SEEN     role, spans of seqs that it now holds or knows to be settled; see `seen`
    CONSUMED role                   the queue has had a consumer

A role is a backlog's place in `Queue.backlogs()`. Applying a record twice changes nothing.

A message that is known to be damaged keeps its place, but counts as not seen. So no other copy
drops it, whichever has it intact sends it, and that PUT heals it.
"""

# Compiled with mypyc.

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, Final

from amqp_server.cluster.replication.replication import Records
from amqp_server.cluster.replication.seen import Seen
from amqp_server.persistence import copying
from amqp_server.persistence.backlog import Backlog, ChangeListener
from amqp_server.persistence.errors import Unreadable
from amqp_server.persistence.message import Message
from amqp_server.persistence.page import GONE, SLOT_BITS, SLOT_MASK, Page
from amqp_server.persistence.store import Store

PUT: Final = 1
REMOVE: Final = 2
RETURNS: Final = 3
PURGE: Final = 4
SEEN: Final = 5
CONSUMED: Final = 6

MESSAGES: Final = 0
OUTBOX: Final = 1
WAITING: Final = 2
ROLES: Final = 3

RECORD_BYTES: Final = 32
# In an inventory, each slot is `GONE` or one of these.
HELD: Final = 1
_DAMAGED: Final = 2
_IS_HELD: Final = bytes([GONE, *[HELD] * 255])


def held_slots(page: Page | None) -> bytes:
    return b"" if page is None else bytes(page.states).translate(_IS_HELD).rstrip(b"\0")


def _inventory_of(page: Page) -> bytes:
    slots = bytearray(held_slots(page))
    for slot in page.damaged_slots():
        slots[slot] = _DAMAGED
    return zlib.compress(slots, 1)


def put_record(role: int, seq: int, rank: int, durable: bool, due_ms: int, it: Message) -> object:
    address, header, body = it.address, it.header, it.body
    return [PUT, role, seq, rank, durable, due_ms, address, header, body, it.time_ms, it.notes]


class Recorder(ChangeListener):
    def __init__(
        self,
        role: int,
        backlog: Backlog,
        seen: Seen,
        record: Callable[[object, int], None],
        on_damage: Callable[[], None],
    ) -> None:
        self._role = role
        self._backlog = backlog
        self._seen = seen
        self._record = record
        self._on_damage = on_damage

    def put(self, seq: int, rank: int, durable: bool, due_ms: int, message: Message) -> None:
        self._seen.note(seq)
        record = put_record(self._role, seq, rank, durable, due_ms, message)
        self._record(record, message.memory_bytes)

    def remove(self, seq: int, body_bytes: int, acknowledged: bool) -> None:
        self._record([REMOVE, self._role, seq, body_bytes, acknowledged], RECORD_BYTES)

    def set_returns(self, seq: int, count: int) -> None:
        self._record([RETURNS, self._role, seq, count], RECORD_BYTES)

    def purge(self) -> None:
        self._record([PURGE, self._role, copying.out_messages(self._backlog)], RECORD_BYTES)

    def set_aside(self) -> None:
        self._on_damage()


class Copy:
    def __init__(self, store: Store, queue_id: str, durable: bool) -> None:
        self.backlogs: list[Backlog | None] = [None] * ROLES
        self.seen = [Seen() for _ in range(ROLES)]
        self.has_seen_record = True  # false if an earlier release or a single node stored it
        self.offline_since_ms: int | None = None
        self.has_had_consumer = False  # not stored: an auto-delete queue outlasts a restart
        self._own_pages: dict[int, int] = {}  # while it leads, where its numbering began, by role
        self._store = store
        self._key: list[object] = ["copy", queue_id]
        self._durable = durable

    def restore(self, saved: dict[str, Any]) -> None:
        self.backlogs = [self._store.backlogs.get(id) for id in saved["backlogs"]]
        self.offline_since_ms = saved["offline_since_ms"]
        self.has_seen_record = saved.get("seen") is not None
        if self.has_seen_record:
            self.seen = [Seen(spans) for spans in saved["seen"]]

    def save(self) -> None:
        if self._durable:
            saved = {
                "backlogs": [None if backlog is None else backlog.id for backlog in self.backlogs],
                "offline_since_ms": self.offline_since_ms,
                "seen": [seen.spans() for seen in self.seen] if self.has_seen_record else None,
            }
            self._store.define(self._key, saved)
        for seen in self.seen:
            seen.is_changed = False

    def rename(self, queue_id: str) -> None:
        self.forget()
        self._key = ["copy", queue_id]
        self.save()

    # What it has seen

    def seen_spans(self) -> list[object]:
        """For each role, what it can read or knows to be settled."""
        return [seen.spans_without(self._damaged(role)) for role, seen in enumerate(self.seen)]

    def _damaged(self, role: int) -> list[int]:
        backlog = self.backlogs[role]
        pages = [] if backlog is None else list(backlog.pages.values())
        return sorted([page.seq(slot) for page in pages for slot in page.damaged_slots()])

    def save_seen(self) -> None:
        if any(seen.is_changed for seen in self.seen):
            self.save()

    def forget_seen(self) -> None:
        """Call this after a loss: a missing message then no longer proves that it was settled."""
        self.seen, self.has_seen_record = [Seen() for _ in range(ROLES)], True
        self.save()

    def begin_seen(self, was_in_sync: bool) -> None:
        """Start a record for a copy that has none. If in sync, it has seen all up to its last."""
        for role, backlog in self.present() if was_in_sync else []:
            ends = [page.seq(0) + page.count for page in backlog.pages.values()]
            self.seen[role].add(0, max(ends) if ends else backlog.next_page << SLOT_BITS)
        self.has_seen_record = True
        self.save()

    # Its part in leading

    def next_page(self) -> int:
        return max([backlog.next_page for _, backlog in self.present()], default=0)

    def number_from(self, first_page: int) -> None:
        """Call this as it begins to lead, and whenever it has opened another backlog."""
        for role, backlog in self.present():
            if role not in self._own_pages:
                for page in backlog.pages.values():
                    self.seen[role].add_held(page)
                backlog.start_pages(first_page)
                self._own_pages[role] = backlog.next_page

    def close_pages(self) -> None:
        """Put later messages in new pages. It has seen all that its own pages ever held."""
        for role, backlog in self.present():
            backlog.start_pages(0)
            first_page = self._own_pages.get(role, backlog.next_page)
            self.seen[role].add(first_page << SLOT_BITS, backlog.next_page << SLOT_BITS)

    def stop_numbering(self) -> None:
        self.close_pages()
        self._own_pages = {}

    def adopt(self, records: Records, taken: Records) -> None:
        """Put in the offered messages that it hasn't seen or can't read.

        Their records are added to `taken`. Raises `Unreadable`. The backlogs must be there.
        """
        page_key, slots, adopted_seq = (-1, -1), b"", -1
        for each in records:
            record: list[Any] = each
            is_put, role, seq = record[0] == PUT, record[1], record[2]
            backlog = self.backlog(role)
            if page_key != (role, seq >> SLOT_BITS):
                page_key = role, seq >> SLOT_BITS
                slots = self.seen[role].slots_of(seq >> SLOT_BITS)
            if record[0] == RETURNS and seq == adopted_seq:
                backlog.set_returns(seq, record[3])
                taken.append(record)
            elif is_put and _heal(backlog, record):
                taken.append(record)
            elif is_put and not slots[seq & SLOT_MASK] and not copying.page_holding(backlog, seq):
                next_page = backlog.next_page
                try:
                    self.apply([record])
                finally:
                    backlog.next_page = next_page  # its own numbering must not go on from theirs
                backlog.flag_redelivered(seq)
                adopted_seq = seq
                taken.append(record)

    # Its messages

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
        self.forget()

    def forget(self) -> None:
        """Stop tracking this copy, but keep its backlogs for their next owner."""
        self._store.undefine(self._key)

    def inventory(self) -> list[object]:
        return [
            [role, page.number, _inventory_of(page)]
            for role, backlog in self.present()
            for page in backlog.pages.values()
            if page.live
        ]

    def apply(self, records: Records) -> None:
        """After `Unreadable`, the list has lost the records that were applied. Call it again."""
        at = 0
        try:
            for at in range(len(records)):
                self._apply_one(records[at])
        except Unreadable:
            del records[:at]
            raise

    def _apply_one(self, record: list[Any]) -> None:
        operation: int = record[0]
        backlog = self.backlog(record[1])
        if operation == PURGE:
            _purge(backlog, record)
        elif operation == SEEN:
            for first, end in record[2]:
                self.seen[record[1]].add(first, end)
        elif operation == CONSUMED:
            self.has_had_consumer = True
        elif copying.page_holding(backlog, record[2]) is None:
            if operation == PUT:
                _put(backlog, record)
                self.seen[record[1]].note(record[2])
        elif operation == PUT:
            _heal(backlog, record)
        elif operation == REMOVE:
            _remove(backlog, record[2], record[3], record[4])
        elif operation == RETURNS:
            backlog.set_returns(record[2], record[3])


def _put(backlog: Backlog, record: list[Any]) -> None:
    message = Message(record[6], record[7], record[8], record[9], record[10])
    copying.place_at(backlog, record[2], record[3], record[4], record[5], message)
    if record[4]:
        backlog.records.end_run()
        backlog.records.put(backlog.id, record[2], record[3], record[5], message)


def _heal(backlog: Backlog, record: list[Any]) -> bool:
    """Use a PUT if its message is damaged here, and say whether it was."""
    page, slot = copying.page_holding(backlog, record[2]), record[2] & SLOT_MASK
    if page is None or not copying.is_damaged(page, slot):
        return False
    message = Message(record[6], record[7], record[8], record[9], record[10], record[5])
    copying.heal(backlog, page, slot, message)
    return True


def _remove(backlog: Backlog, seq: int, body_bytes: int, acknowledged: bool) -> None:
    if body_bytes < 0:
        message = backlog.read(seq)
        body_bytes = 0 if message is None else len(message.body)
    if backlog.damaged:  # the leader's word goes for those that are set aside too
        backlog.give_back_if_aside(seq)
    backlog.take(seq, body_bytes)
    backlog.remove(seq, body_bytes, acknowledged)


def _purge(backlog: Backlog, record: list[Any]) -> None:
    """The sizes of the messages that stay are added to the record, so that each is read once."""
    for seq in record[2][len(record) - 3 :]:
        message = backlog.read(seq) if copying.page_holding(backlog, seq) else None
        record.append(0 if message is None else len(message.body))
    backlog.give_back_damaged()
    for seq, body_bytes in zip(record[2], record[3:], strict=True):
        if copying.page_holding(backlog, seq):
            backlog.take(seq, body_bytes)
    backlog.purge()
    copying.reclaim(backlog)
