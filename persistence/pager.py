"""Keep the messages of all backlogs within one memory budget.

Over the budget, the page that has been in memory longest is written out, unless it is being
consumed from. That goes an extent at a time, so a turn writes about as much as it has taken in.
An extent is a msgpack list with six items a slot, nil for a slot that is gone:

    address, header, body, time_ms, notes, due_ms

Reads and writes here wait only for the system's cache, and happen within the turn. Whatever
reads raises `DamagedData` or `Unreadable`, and has then changed no message.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

import msgpack

from amqp_server.persistence.errors import DamagedData
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.packing import PartPacker
from amqp_server.persistence.page import GONE, Extent, Page
from amqp_server.persistence.page_files import PageFiles

BUDGET_BYTES: Final = 32 * 1024 * 1024
_EXTENT_BYTES: Final = 96 * 1024
_SCATTERED_EXTENT_BYTES: Final = 16 * 1024  # each message that falls due costs a read
_UNSAVE_BYTES: Final = 4 * 1024 * 1024
_ITEMS: Final = 6
_NO_CHECKSUM: Final = -1  # no bytes have it
_GONE_ITEMS: Final[list[object]] = [None] * _ITEMS


def _message_at(items: list[Any], at: int) -> Message:
    return Message(
        items[at], items[at + 1], items[at + 2], items[at + 3], items[at + 4], items[at + 5]
    )


def unpack_messages(data: bytes) -> list[Message | None]:
    items: list[Any] = msgpack.unpackb(data)
    starts = range(0, len(items), _ITEMS)
    return [None if items[at] is None else _message_at(items, at) for at in starts]


def _damaged_part(extent: Extent, first: int, end: int) -> Extent:
    """Its slots no longer line up with its bytes, so it must never pass for intact."""
    part = Extent(first, end, extent.time_ms, extent.due_ms)
    part.file, part.offset, part.size_bytes = extent.file, extent.offset, extent.size_bytes
    part.checksum, part.is_damaged = _NO_CHECKSUM, True
    return part


class StoredExtent:
    """An extent that is read for a few of its messages."""

    def __init__(self, pager: Pager, extent: Extent) -> None:
        pager.relieve()
        self._pager = pager
        self._first = extent.first
        self._items: list[Any] = msgpack.unpackb(pager.files.read(extent))

    def due_ms(self, slot: int) -> int:
        due_ms: int = self._items[(slot - self._first) * _ITEMS + 5]
        return due_ms

    def load(self, page: Page, slot: int) -> None:
        if page.in_memory(slot) is None:
            message = _message_at(self._items, (slot - self._first) * _ITEMS)
            page.hold(slot, message)
            self._pager.charge(page, message)


class Pager:
    def __init__(self, files: PageFiles, budget_bytes: int) -> None:
        self.files = files
        self.budget_bytes = budget_bytes
        self.memory_bytes = 0
        self.freed_bytes = 0  # roughly, in the page files, since the last checkpoint
        self.write_error: OSError | None = None  # no paging out until someone clears it
        self.pages: OrderedDict[Page, None] = OrderedDict()  # those that may hold messages
        self.on_stall: Callable[[int], None] | None = None  # gets the id of a backlog that waits
        self._packer = PartPacker()

    def charge(self, page: Page, message: Message) -> None:
        size_bytes = message.memory_bytes
        page.memory_bytes += size_bytes
        self.memory_bytes += size_bytes
        if not page.listed:
            page.listed = True
            self.pages[page] = None

    def discard(self, page: Page, slot: int) -> None:
        """The message in this slot is gone."""
        if slot < page.saved:
            self.freed_bytes += page.slot_disk_bytes
        message = page.in_memory(slot)
        if message is not None:
            size_bytes = message.memory_bytes
            page.messages[slot - page.base] = None
            page.memory_bytes -= size_bytes
            self.memory_bytes -= size_bytes
            if not page.memory_bytes:
                page.forget_messages()

    def release(self, page: Page) -> None:
        """Drop a page's messages from memory."""
        self.memory_bytes -= page.memory_bytes
        page.forget_messages()
        page.agenda = None
        if page.listed:
            page.listed = False
            del self.pages[page]

    def relieve(self) -> None:
        """Page out until the budget holds, or the disk refuses."""
        while self.memory_bytes > self.budget_bytes and self.write_error is None:
            page = next(iter(self.pages))
            if page.recently_used:
                page.recently_used = False
                self.pages.move_to_end(page)
                continue
            try:
                self.save_next(page)
                self._release_saved(page)
            except OSError as error:
                self.write_error = error

    def _release_saved(self, page: Page) -> None:
        if page.saved == page.count:
            self.release(page)
            return
        saved = page.messages[: page.saved - page.base]
        size_bytes = sum([each.memory_bytes for each in saved if each is not None])
        page.messages, page.base = page.messages[len(saved) :], page.saved
        page.memory_bytes -= size_bytes
        self.memory_bytes -= size_bytes

    def save_next(self, page: Page) -> int:
        """Write an extent of the messages that are only in memory, and return its size."""
        limit = _SCATTERED_EXTENT_BYTES if page.scattered else _EXTENT_BYTES
        slot, size_bytes, written_bytes = page.saved, 0, 0
        messages: list[Message | None] = []
        while slot < page.count and size_bytes < limit:
            message = page.in_memory(slot)
            if message is not None:
                size_bytes += message.memory_bytes
            if size_bytes:
                messages.append(message)
            slot += 1
        if messages:
            extent = self._write(slot - len(messages), messages)
            page.extents.append(extent)
            written_bytes = extent.size_bytes
            page.slot_disk_bytes = written_bytes // len(messages)
        page.saved = slot
        return written_bytes

    def _write(self, first: int, messages: list[Message | None]) -> Extent:
        extent = Extent(first, first + len(messages), NEVER, NEVER)
        items: list[object] = []
        for message in messages:
            if message is None:
                items.extend(_GONE_ITEMS)
                continue
            extent.time_ms = min(extent.time_ms, message.time_ms)
            extent.due_ms = min(extent.due_ms, message.due_ms)
            items.append(message.address)
            items.append(message.header)
            items.append(message.body)
            items.append(message.time_ms)
            items.append(message.notes)
            items.append(message.due_ms)
        self.files.append(extent, self._packer.pack(items))
        return extent

    def load(self, page: Page, extent: Extent) -> None:
        """Bring an extent's messages into memory."""
        self.relieve()
        if self.memory_bytes > self.budget_bytes:  # the disk is full, but consumers go on
            for saved in [each for each in self.pages if each.saved == each.count]:
                self.release(saved)
        self._read_in(page, extent)

    def _read_in(self, page: Page, extent: Extent) -> None:
        slot = extent.first
        for message in unpack_messages(self.files.read(extent)):
            if message is not None and page.states[slot] != GONE and page.in_memory(slot) is None:
                page.hold(slot, message)
                self.charge(page, message)
            slot += 1

    def rewrite(self, page: Page, extent: Extent) -> None:
        """Copy what is alive in an extent to the current file."""
        if extent not in page.extents:  # an insertion has rewritten it meanwhile
            return
        messages = unpack_messages(self.files.read(extent))
        for at in range(len(messages)):
            if page.states[extent.first + at] == GONE:
                messages[at] = None
        page.extents[page.extents.index(extent)] = self._write(extent.first, messages)

    def insert(self, page: Page, slot: int, message: Message) -> None:
        """Keep a message for a slot that was gone or damaged. A failed write raises `OSError`."""
        if slot < page.saved:
            at = len([extent for extent in page.extents if extent.end <= slot])
            if not self._unsave(page, at, slot):
                self._insert_on_disk(page, at, slot, message)
                return
        page.hold(slot, message)
        self.charge(page, message)

    def _unsave(self, page: Page, at: int, slot: int) -> bool:
        """Move the extents from `at` on back into memory, unless they are large or damaged.

        Holes come in series. In memory, they cost one more write of the page between them.
        """
        later = page.extents[at:]
        size_bytes = sum([extent.size_bytes for extent in later])
        if size_bytes > _UNSAVE_BYTES or any(extent.is_damaged for extent in later):
            return False
        for extent in later:
            try:
                self._read_in(page, extent)
            except DamagedData:
                extent.is_damaged = True
                return False
        page.extents = page.extents[:at]
        page.saved = min(slot, later[0].first) if later else slot
        self.freed_bytes += size_bytes
        return True

    def _insert_on_disk(self, page: Page, at: int, slot: int, message: Message) -> None:
        if page.extents[at].first > slot:
            page.extents.insert(at, self._write(slot, [message]))
            return
        old = page.extents[at]
        try:
            messages = None if old.is_damaged else unpack_messages(self.files.read(old))
        except DamagedData:
            messages = None
        if messages is None:
            sides = [_damaged_part(old, old.first, slot), _damaged_part(old, slot + 1, old.end)]
            before, after = [[side] if page.live_in(side) else [] for side in sides]
            page.extents[at : at + 1] = [*before, self._write(slot, [message]), *after]
        else:
            messages[slot - old.first] = message
            page.extents[at] = self._write(old.first, messages)
            self.freed_bytes += old.size_bytes
