"""Change a backlog at sequence numbers chosen elsewhere: in a past run, or by a leader."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.holes import insert
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.page import (
    DURABLE,
    GONE,
    MAY_REPEAT,
    OUT,
    READY,
    REDELIVERED,
    SLOT_BITS,
    SLOT_MASK,
    Page,
)
from amqp_server.persistence.records import RETURNS

_ALL_REDELIVERED: Final = bytes([GONE, *[s | REDELIVERED | MAY_REPEAT for s in range(1, 256)]])


def page_holding(backlog: Backlog, seq: int) -> Page | None:
    page, slot = backlog.pages.get(seq >> SLOT_BITS), seq & SLOT_MASK
    return page if page is not None and slot < page.count and page.states[slot] != GONE else None


def place_at(
    backlog: Backlog, seq: int, rank: int, durable: bool, due_ms: int, message: Message
) -> None:
    """Put a message in its slot, which must be free. Nothing is recorded."""
    page, slot = backlog.pages.get(seq >> SLOT_BITS), seq & SLOT_MASK
    if page is None:
        page = backlog.add_page(seq >> SLOT_BITS, rank)
        page.states.extend(bytes(slot))
        page.count = page.base = page.saved = page.cursor = slot
    if slot < page.count:
        _fill_hole(backlog, page, slot, durable, message.due_at(due_ms))
    else:
        page.skip_to(slot)
        backlog.place(page, message, durable, due_ms)


def _fill_hole(backlog: Backlog, page: Page, slot: int, durable: bool, message: Message) -> None:
    insert(backlog.pager, page, slot, message)
    page.states[slot] = READY | DURABLE if durable else READY
    page.live += 1
    page.cursor = min(page.cursor, slot)
    page.agenda = None
    if durable:
        page.durable += 1
        backlog.durable_bytes += len(message.body)
    backlog.note_ready(page, 1, len(message.body))
    if message.due_ms != NEVER:
        page.scattered = True
        backlog.note_due(page, message.due_ms)


def is_damaged(page: Page, slot: int) -> bool:
    """Whether the message in this slot is known to be. Nothing is read."""
    return page.in_memory(slot) is None and page.extent_of(slot).is_damaged


def heal(backlog: Backlog, page: Page, slot: int, message: Message) -> None:
    """Replace a damaged message with an intact one. Raises `Unreadable`."""
    seq, records = page.seq(slot), backlog.records
    insert(backlog.pager, page, slot, message)
    page.agenda = None
    if message.due_ms != NEVER:
        page.scattered = True
        backlog.note_due(page, message.due_ms)
    backlog.on_healed(seq, len(message.body))
    if page.states[slot] & DURABLE:
        records.remove(backlog.id, seq, len(message.body), False)
        records.end_run()
        records.put(backlog.id, seq, page.rank, message.due_ms, message)
        if page.returns_of(slot):
            records.add([RETURNS, backlog.id, seq, page.returns_of(slot)])


def flag_redelivered(backlog: Backlog) -> None:
    for page in backlog.pages.values():
        page.states = page.states.translate(_ALL_REDELIVERED)


def out_messages(backlog: Backlog) -> list[int]:
    return [
        page.seq(slot)
        for page in backlog.pages.values()
        if page.live > page.ready
        for slot in range(page.count)
        if page.states[slot] & OUT
    ]


def reclaim(backlog: Backlog) -> None:
    """Make every message that is out ready again, without reading it."""
    for seq in out_messages(backlog):
        backlog.give_back(seq, 0, 0)  # due at 0: look again at when it really is
    backlog.forget_out()
