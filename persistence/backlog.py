"""The messages of one queue: highest rank first, and within a rank in the order they came.

A message is *ready*, then *out* once it is taken, and from there is removed or given back to its
place. Each rank fills a tail page of its own, and a heap says which page is first in line. Puts
and removals of durable messages are recorded, and recovery replays them through the same
`place` and `erase`.

A read can fail in two ways. Messages that are *damaged* are set aside, and the rest go on. If they
only can't be read now, because the disk has yet to deliver them or has failed to, the backlog is
*stalled*: they keep their places, and a read of them raises `Unreadable`.
"""

# Compiled with mypyc.

from __future__ import annotations

import heapq
import logging
from typing import Final

from amqp_server.persistence.errors import DamagedData, Unreadable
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
    SLOTS,
    Extent,
    Page,
)
from amqp_server.persistence.page_reads import MAX_AHEAD
from amqp_server.persistence.pager import Pager
from amqp_server.persistence.read_ahead import read_following
from amqp_server.persistence.records import REMOVE, RETURNS, Records

log: Final = logging.getLogger(__name__)

_NO_PAGE: Final = Page(-1, -1, -1)
_KEPT_TAILS: Final = 10  # with more, one that empties is closed
_MESSAGE_BYTES: Final = 256  # what a message costs in memory besides its body, roughly


class ChangeListener:
    """Hears of each change to a backlog, also to its transient messages."""

    def put(self, seq: int, rank: int, durable: bool, due_ms: int, message: Message) -> None:
        raise NotImplementedError

    def remove(self, seq: int, body_bytes: int, acknowledged: bool) -> None:
        raise NotImplementedError

    def set_returns(self, seq: int, count: int) -> None:
        raise NotImplementedError

    def purge(self) -> None:
        raise NotImplementedError

    def set_aside(self) -> None:
        """Some messages can't be read."""
        raise NotImplementedError


class Backlog:
    def __init__(self, id: int, durable: bool, records: Records, pager: Pager) -> None:
        self.id = id
        self.durable = durable
        self.pages: dict[int, Page] = {}
        self.next_page = 0
        self.ready = 0
        self.out = 0
        self.damaged = 0  # counted as out, so that they are neither delivered nor removed
        self.read_error: str | None = None  # while a read that it waits for keeps failing
        self.ready_bytes = 0  # sizes count bodies only
        self.out_bytes = 0
        self.durable_bytes = 0
        self.received = 0
        self.acknowledged = 0
        self.due_ms = NEVER  # no ready message is due sooner
        self._durable_out_bytes = 0
        self.tap: ChangeListener | None = None
        self.records = records
        self.pager = pager
        self._tails: dict[int, Page] = {}
        self._tail = _NO_PAGE  # the one last put to
        self._recent = _NO_PAGE  # the one last looked up
        self._first = _NO_PAGE  # first in line, as long as it has a ready message
        self._line: list[tuple[int, int]] = []  # heap of (-rank, page number)
        self._dues: list[tuple[int, int]] = []  # heap of (due_ms, page number)
        self._aside: dict[int, int] | None = None  # damaged messages, with their bytes that are out
        self._ahead = 0  # how many extents it reads ahead; more each time that it has to wait
        self._most_pages = 0  # since `pages` was last made anew

    def put(self, message: Message, rank: int, durable: bool, due_ms: int = NEVER) -> int:
        """Add a message and return its sequence number."""
        page = self._tail
        if page.rank != rank or page.count == SLOTS:
            page = self._tail = self._tail_for(rank)
        seq = page.seq(page.count)
        durable = durable and self.durable
        if durable:
            self.records.put(self.id, seq, rank, due_ms, message)
        if self.tap is not None:
            self.tap.put(seq, rank, durable, due_ms, message)
        self.place(page, message, durable, due_ms)
        return seq

    def place(self, page: Page, message: Message, durable: bool, due_ms: int) -> None:
        """Fill the page's next slot."""
        if due_ms != message.due_ms:
            message = message.due_at(due_ms)
        if due_ms != NEVER:
            page.scattered = page.scattered or due_ms < page.last_due_ms
            page.last_due_ms = due_ms
            self.note_due(page, due_ms)
        if durable:
            page.durable += 1
            self.durable_bytes += len(message.body)
        page.states.append(READY | DURABLE if durable else READY)
        page.messages.append(message)
        page.count += 1
        page.live += 1
        self.received += 1
        pager = self.pager
        pager.charge(page, message)
        pager.note_change(page)
        if pager.is_congested:
            held_bytes = (
                self.ready_bytes + self.out_bytes + _MESSAGE_BYTES * (self.ready + self.out)
            )
            pager.note_put(held_bytes, len(message.body))
        self.note_ready(page, 1, len(message.body))

    def note_ready(self, page: Page, count: int, body_bytes: int) -> None:
        page.ready += count
        self.ready += count
        self.ready_bytes += body_bytes
        if not page.in_line:
            page.in_line = True
            heapq.heappush(self._line, (-page.rank, page.number))
            self._first = _NO_PAGE

    def note_due(self, page: Page, due_ms: int) -> None:
        if due_ms < page.due_ms:
            page.due_ms = due_ms
            self.due_ms = min(self.due_ms, due_ms)
            heapq.heappush(self._dues, (due_ms, page.number))
            self._tidy()

    def add_page(self, number: int, rank: int) -> Page:
        page = self.pages[number] = Page(self.id, number, rank)
        self.pager.note_change(page)
        self._most_pages = max(self._most_pages, len(self.pages))
        self.next_page = max(self.next_page, number + 1)
        return page

    def _tail_for(self, rank: int) -> Page:
        page = self._tails.get(rank)
        if page is not None and page.count < SLOTS:
            return page
        if page is not None:
            page.is_tail = False
            self._close_if_done(page)
        page = self._tails[rank] = self.add_page(self.next_page, rank)
        page.is_tail = True
        return page

    def start_pages(self, first_number: int) -> None:
        """Put all later messages in new pages, numbered from there or higher."""
        self.next_page = max(self.next_page, first_number)
        self._tail = _NO_PAGE
        while self._tails:
            page = self._tails.popitem()[1]
            page.is_tail = False
            self._close_if_done(page)

    def forget_out(self) -> None:
        """All that was out has been given back, with no sizes."""
        self.ready_bytes += self.out_bytes
        self.out_bytes = self._durable_out_bytes = self.damaged = 0
        self._aside = None

    def _page(self, seq: int) -> Page:
        if self._recent.number != seq >> SLOT_BITS:
            self._recent = self.pages[seq >> SLOT_BITS]
        return self._recent

    def first(self) -> int:
        """The sequence number of the ready message that is first in line. There must be one."""
        while not self._first.ready:
            page = self.pages.get(self._line[0][1], _NO_PAGE)
            if not page.ready:
                page.in_line = False
                heapq.heappop(self._line)
            self._first = page
        self._recent = self._first
        return self._first.seq(self._first.first_ready())

    def oldest_ms(self) -> int:
        """About when the message that is first in line arrived, without reading the disk."""
        slot = self.first() & SLOT_MASK
        message = self._first.in_memory(slot)
        return self._first.extent_of(slot).time_ms if message is None else message.time_ms

    def read(self, seq: int) -> Message | None:
        """A ready or out message. None means that it is damaged, and now set aside.

        Raises `Unreadable` if it can't be read now.
        """
        page, slot = self._page(seq), seq & SLOT_MASK
        page.recently_used = True
        message = page.in_memory(slot)
        if message is None:
            self._load(page, page.extent_of(slot))
            message = page.in_memory(slot)
        return message

    def _load(self, page: Page, extent: Extent) -> None:
        if not extent.is_damaged:
            reads = self.pager.reads
            is_cold = reads.find(extent) is not None
            try:
                self.pager.load(page, extent)
                if is_cold:
                    read_following(reads, self.pages, page, extent, self._ahead)
                return
            except Unreadable:
                if self.read_error is None:
                    self._ahead = min(2 * self._ahead + 1, MAX_AHEAD)
                    read_following(reads, self.pages, page, extent, self._ahead)
                raise
            except DamagedData as error:
                extent.is_damaged = True
                log.error("%s; setting aside up to %d messages", error, page.live_in(extent))
        for slot in range(extent.first, extent.end):
            if page.states[slot] & READY and page.in_memory(slot) is None:
                self.take(page.seq(slot), 0)
                self.set_aside(page.seq(slot), 0)
        if self.tap is not None:
            self.tap.set_aside()

    def set_aside(self, seq: int, body_bytes: int) -> None:
        """Leave an out message out, because it is damaged."""
        if self._aside is None:
            self._aside = {}
        self._aside[seq] = body_bytes
        self.damaged += 1

    def give_back_if_aside(self, seq: int) -> None:
        if self._aside is not None and seq in self._aside:
            self.damaged -= 1
            self.give_back(seq, self._aside.pop(seq), 0)

    def on_healed(self, seq: int, body_bytes: int) -> None:
        """A damaged message can be read again. Its size was forgotten if nothing else was ready."""
        self.give_back_if_aside(seq)
        least_bytes = min(
            self.ready_bytes + body_bytes, self.durable_bytes - self._durable_out_bytes
        )
        self.ready_bytes = max(self.ready_bytes, least_bytes)

    def give_back_damaged(self) -> None:
        """Make what was set aside ready again, so that a purge removes it."""
        aside, self._aside, self.damaged = self._aside or {}, None, 0
        for seq, body_bytes in aside.items():
            self.give_back(seq, body_bytes, 0)

    def take(self, seq: int, body_bytes: int) -> bool:
        """Make a ready message out, and say whether it may have been delivered before."""
        page, slot = self._page(seq), seq & SLOT_MASK
        state = page.states[slot]
        page.states[slot] = state ^ (READY | OUT)
        page.ready -= 1
        self.ready -= 1
        self.out += 1
        self.ready_bytes = self.ready_bytes - body_bytes if self.ready else 0
        self._count_out(state, body_bytes)
        return state & REDELIVERED != 0

    def _count_out(self, state: int, body_bytes: int) -> None:
        self.out_bytes += body_bytes
        if state & DURABLE:
            self._durable_out_bytes += body_bytes

    def give_back(self, seq: int, body_bytes: int, due_ms: int, delivered: bool = True) -> None:
        """Make an out message ready again, in its old place."""
        page, slot = self._page(seq), seq & SLOT_MASK
        state = page.states[slot]
        page.states[slot] = state ^ (READY | OUT) | (REDELIVERED if delivered else 0)
        page.cursor = min(page.cursor, slot)
        page.agenda = None
        self.out -= 1
        self._count_out(state, -body_bytes)
        self.note_ready(page, 1, body_bytes)
        self.note_due(page, due_ms)

    def remove(self, seq: int, body_bytes: int, acknowledged: bool) -> None:
        """Remove an out message for good."""
        page, slot = self._page(seq), seq & SLOT_MASK
        state = page.states[slot]
        self._count_out(state, -body_bytes)
        if state & DURABLE:
            self.durable_bytes -= body_bytes
            self.records.remove(self.id, seq, body_bytes, acknowledged)
        if self.tap is not None:
            self.tap.remove(seq, body_bytes, acknowledged)
        if acknowledged:
            self.acknowledged += 1
        self.erase(page, slot)

    def flag_redelivered(self, seq: int) -> None:
        self._page(seq).states[seq & SLOT_MASK] |= REDELIVERED | MAY_REPEAT

    def may_repeat(self, seq: int) -> bool:
        return self._page(seq).states[seq & SLOT_MASK] & MAY_REPEAT != 0

    def erase(self, page: Page, slot: int) -> None:
        state = page.states[slot]
        if state & READY:
            page.ready -= 1
            self.ready -= 1
        else:
            self.out -= 1
        if state & DURABLE:
            page.durable -= 1
        if page.returns is not None:
            page.returns.pop(slot, None)
        page.states[slot] = GONE
        page.live -= 1
        self.pager.discard(page, slot)
        self._close_if_done(page)

    def _close_if_done(self, page: Page) -> None:
        if page.live:
            return
        if page.is_tail:
            if len(self._tails) <= _KEPT_TAILS:
                return
            del self._tails[page.rank]
            self._tail = _NO_PAGE
        self.pager.release(page)
        del self.pages[page.number]
        self._recent = _NO_PAGE
        self._tidy()
        if self._most_pages > 4 * len(self.pages) + 16:  # a dict keeps the room that it once needed
            self.pages, self._tails = dict(self.pages.items()), dict(self._tails.items())
            self._most_pages = len(self.pages)

    def _tidy(self) -> None:
        """Rebuild the heaps once they are mostly entries that no longer count."""
        if len(self._line) + len(self._dues) > 4 * len(self.pages) + 64:
            pages = self.pages.values()
            self._line = sorted([(-page.rank, page.number) for page in pages if page.in_line])
            self._dues = sorted([(p.due_ms, p.number) for p in pages if p.due_ms != NEVER])

    def purge(self) -> int:
        """Remove all ready messages, without reading them, and return how many."""
        count = self.ready
        if self.tap is not None:
            self.tap.purge()
        unrecorded_bytes = self.durable_bytes - self._durable_out_bytes
        removed: list[object] = []
        for page in list(self.pages.values()):
            if page.ready and page.ready == page.live:
                if page.durable:  # the first record carries the size of all
                    run = [page.seq(page.cursor), page.count - page.cursor, unrecorded_bytes]
                    self.records.add([REMOVE, self.id, *run, False])
                    unrecorded_bytes = 0
                self._erase_all(page, removed)
            while page.ready:
                slot = page.first_ready()
                if page.states[slot] & DURABLE:
                    self.records.remove(self.id, page.seq(slot), unrecorded_bytes, False)
                    unrecorded_bytes = 0
                self.erase(page, slot)
        self.pager.on_mass_removal(removed)
        self.ready_bytes = 0
        self.durable_bytes = self._durable_out_bytes
        return count

    def _erase_all(self, page: Page, removed: list[object]) -> None:
        """None of the page's messages is out."""
        self.pager.discard_all(page, removed)
        self.ready -= page.ready
        page.ready = page.live = page.durable = 0
        page.states, page.returns = bytearray(page.count), None
        self._close_if_done(page)

    def returns_of(self, seq: int) -> int:
        return self._page(seq).returns_of(seq & SLOT_MASK)

    def set_returns(self, seq: int, count: int) -> None:
        page, slot = self._page(seq), seq & SLOT_MASK
        page.set_returns(slot, count)
        self.pager.note_change(page)
        if self.tap is not None:
            self.tap.set_returns(seq, count)
        if page.states[slot] & DURABLE:
            self.records.add([RETURNS, self.id, seq, count])

    def is_durable(self, seq: int) -> bool:
        return self._page(seq).states[seq & SLOT_MASK] & DURABLE != 0

    def pop_due_page(self, now_ms: int) -> Page | None:
        """A page that may have due messages. The caller notes its next due time again."""
        found: Page | None = None
        while found is None and self._dues and self._dues[0][0] <= now_ms:
            due_ms, number = heapq.heappop(self._dues)
            page = self.pages.get(number)
            if page is not None and page.due_ms == due_ms:
                page.due_ms = NEVER
                found = page
        self.due_ms = self._dues[0][0] if self._dues else NEVER
        return found

    def pages_due_first(self, count: int) -> list[Page]:
        """Roughly that many, and roughly the first."""
        numbers = dict.fromkeys([number for _, number in self._dues[:count]])
        return [self.pages[number] for number in numbers if number in self.pages]

    def clear(self) -> None:
        """Forget every message. Only the store calls this, when it drops the backlog."""
        removed: list[object] = []
        for page in self.pages.values():
            self.pager.discard_all(page, removed)
        self.pages.clear()
        self.pager.on_mass_removal(removed)
        self.ready = self.out = self.ready_bytes = self.out_bytes = self.damaged = 0
        self._aside = self.read_error = None
        self.due_ms = NEVER
