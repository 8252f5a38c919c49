"""Find the ready messages whose time has come, in due order, wherever they are in a backlog.

The backlog's heap says which page is next. That page's *agenda*, made when it is first needed and
dropped when the page leaves memory, is a heap of entries that are one integer each:

    due_ms | slot | 1 if it stands for the slot's whole extent, whose messages are due no sooner

So a message on disk costs no memory, and only extents with something due are read.

The due times of a backlog, a page and an extent are lower bounds. One that is too early costs a
look, and one that is too late strands messages. So each is raised only after the messages that it
stood for have left, and stays true if a caller stops early, a read fails or a snapshot is taken.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
from typing import Final

from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.errors import DamagedData, Unreadable
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.page import GONE, READY, SLOT_BITS, SLOT_MASK, Agenda, Extent, Page
from amqp_server.persistence.page_reads import MAX_AHEAD
from amqp_server.persistence.pager import StoredExtent
from amqp_server.persistence.read_ahead import read_due

_DUE_SHIFT: Final = SLOT_BITS + 1
_AHEAD_MS: Final = 100
_ANSWER_BYTES: Final = 4 * 1024 * 1024  # the caller may hold them all in memory


def _add(agenda: Agenda, due_ms: int, slot: int, is_extent: bool) -> None:
    if due_ms != NEVER:
        heapq.heappush(agenda.entries, due_ms << _DUE_SHIFT | slot << 1 | int(is_extent))


def _slot_of(entry: int) -> int:
    return entry >> 1 & SLOT_MASK


def _add_slots(backlog: Backlog, page: Page, agenda: Agenda, first: int, end: int) -> None:
    for slot in range(max(first, page.cursor), end):
        message = backlog.read(page.seq(slot)) if page.states[slot] & READY else None
        if message is not None:
            _add(agenda, message.due_ms, slot, False)


def _note_departures(page: Page, agenda: Agenda) -> None:
    """See which messages of the last answer have left. The others are offered again."""
    for entry in agenda.offered:
        if page.states[_slot_of(entry)] & READY:
            heapq.heappush(agenda.entries, entry)
    for extent, slots, later_ms in agenda.picks:
        if all(page.states[slot] == GONE for slot in slots):
            extent.due_ms = later_ms
    agenda.offered, agenda.picks = [], []


def _agenda_of(backlog: Backlog, page: Page) -> Agenda:
    agenda = page.agenda
    if agenda is None:
        agenda = page.agenda = Agenda(page.saved)
        for extent in page.extents:
            if page.live_in(extent):
                _add(agenda, extent.due_ms, extent.first, True)
    else:
        _note_departures(page, agenda)
    _add_slots(backlog, page, agenda, agenda.end, page.count)
    agenda.end = page.count
    return agenda


def _pick(backlog: Backlog, page: Page, extent: Extent, agenda: Agenda, limit_ms: int) -> None:
    """Load only what is due: the rest would be paged out again long before its own time."""
    stored = StoredExtent(backlog.pager, page, extent)
    picked: list[int] = []
    earliest_ms, staying_ms, next_ms, next_slot = NEVER, NEVER, NEVER, 0
    for slot in range(extent.first, extent.end):
        state = page.states[slot]
        if state == GONE:
            continue
        due_ms = stored.due_ms(slot)
        earliest_ms = min(earliest_ms, due_ms)
        if state & READY and due_ms <= limit_ms:
            stored.load(page, slot)
            _add(agenda, due_ms, slot, False)
            picked.append(slot)
            continue
        staying_ms = min(staying_ms, due_ms)
        if state & READY and due_ms < next_ms:
            next_ms, next_slot = due_ms, slot
    extent.due_ms = earliest_ms
    agenda.picks.append((extent, picked, staying_ms))
    _add(agenda, next_ms, next_slot, True)


def _open(backlog: Backlog, page: Page, slot: int, agenda: Agenda, limit_ms: int) -> None:
    """Replace the entry of the extent that holds `slot`, unless a checkpoint has dropped it."""
    extent = page.extent_of(slot) if page.extents else None
    if extent is None or not extent.first <= slot < extent.end:
        return
    if page.scattered and not extent.is_damaged and page.has_ready_on_disk(extent):
        try:
            _pick(backlog, page, extent, agenda, limit_ms)
            return
        except DamagedData:
            pass  # reading it through the backlog reports it, and sets its messages aside
    _add_slots(backlog, page, agenda, extent.first, extent.end)


def _offer(backlog: Backlog, page: Page, limit_ms: int) -> list[int]:
    """Find the page's next messages that are due by `limit_ms`, and note its due time again."""
    agenda = _agenda_of(backlog, page)
    entries, offered = agenda.entries, agenda.offered
    size_bytes = 0
    while entries and entries[0] >> _DUE_SHIFT <= limit_ms and size_bytes < _ANSWER_BYTES:
        if entries[0] & 1 and offered:
            break  # these are still ready, so opening their extent again would list them twice
        entry = heapq.heappop(entries)
        slot = _slot_of(entry)
        if entry & 1:
            _open(backlog, page, slot, agenda, limit_ms)
        elif page.states[slot] & READY:
            offered.append(entry)
            message = page.in_memory(slot)
            size_bytes += page.slot_disk_bytes if message is None else len(message.body)
    while entries and not entries[0] & 1 and not page.states[_slot_of(entries[0])] & READY:
        heapq.heappop(entries)  # consumed before its time, so not worth waking for
    if offered or entries:
        backlog.note_due(page, (offered or entries)[0] >> _DUE_SHIFT)
    return [page.seq(_slot_of(entry)) for entry in offered]


def _look(backlog: Backlog, now_ms: int) -> list[int]:
    first_ms = min(backlog.due_ms, now_ms)
    page = backlog.pop_due_page(first_ms)
    if page is None or not page.ready:
        return []
    limit_ms = max(first_ms, min(now_ms, backlog.due_ms - 1))  # then it is another page's turn
    try:
        return _offer(backlog, page, limit_ms)
    except Unreadable:
        page.agenda = None  # it is half changed
        backlog.note_due(page, first_ms)
        if page.scattered and backlog.read_error is None:
            read_due(backlog.pager.reads, backlog.pages_due_first(MAX_AHEAD), now_ms + _AHEAD_MS)
        raise


def due_messages(backlog: Backlog, now_ms: int) -> list[int]:
    """The sequence numbers of the next due messages, of one page. Any that stay ready come again.

    There may be more as long as `backlog.due_ms` has passed, also after an empty answer. Raises
    `Unreadable` if the next ones can't be read now.
    """
    # The first look often finds only that the last answer has left.
    return _look(backlog, now_ms) or _look(backlog, now_ms)
