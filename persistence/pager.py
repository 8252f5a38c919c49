"""Keep the messages of all backlogs within one memory budget.

Over the budget, the page that has been in memory longest is written out, unless it is being
consumed from. That goes an extent at a time, so a turn packs about as much as it has taken in.
An extent is a msgpack list with six items a slot, nil for a slot that is gone:

    address, header, body, time_ms, notes, due_ms

Nothing here waits for the disk. Whatever reads raises `DamagedData` or `Unreadable`, and has then
changed no message. If the disk can't write as fast as messages come, the pager is *congested*, and
whoever adds to a long backlog should wait. If a write fails, its messages are taken back.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Final

import msgpack

from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.packing import PartPacker
from amqp_server.persistence.page import GONE, Extent, Page
from amqp_server.persistence.page_files import PageFiles, Write
from amqp_server.persistence.page_reads import PageReads

BUDGET_BYTES: Final = 32 * 1024 * 1024
MAX_WAITING_BYTES: Final = 4 * 1024 * 1024  # of extents, while others are being written
_SLACK_BYTES: Final = 4 * 1024 * 1024  # over the budget, before it is congested
_SHORT_BACKLOG_BYTES: Final = 256 * 1024
_MAX_BYTES_AT_ONCE: Final = 4 * 1024 * 1024
_MAX_PAGES_AT_ONCE: Final = 1000
_EXTENT_BYTES: Final = 96 * 1024
_SCATTERED_EXTENT_BYTES: Final = 16 * 1024  # each message that falls due costs a read
_ITEMS: Final = 6
_GONE_ITEMS: Final[list[object]] = [None] * _ITEMS


def _message_at(items: list[Any], at: int) -> Message:
    return Message(
        items[at], items[at + 1], items[at + 2], items[at + 3], items[at + 4], items[at + 5]
    )


def unpack_messages(data: bytes) -> list[Message | None]:
    items: list[Any] = msgpack.unpackb(data)
    starts = range(0, len(items), _ITEMS)
    return [None if items[at] is None else _message_at(items, at) for at in starts]


class StoredExtent:
    """An extent that is read for a few of its messages."""

    def __init__(self, pager: Pager, page: Page, extent: Extent) -> None:
        self._items: list[Any] = msgpack.unpackb(pager.reads.get(page, extent))
        pager.reads.keep_while_there_is_room(extent)
        self._pager = pager
        self._first = extent.first
        pager.relieve()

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
        self.reads = PageReads(files)
        self.budget_bytes = budget_bytes
        self.memory_bytes = 0
        self.freed_bytes = 0  # roughly, in the page files, since the last checkpoint
        self.write_error: OSError | None = None  # no paging out until someone clears it
        self.failed_writes = 0
        self.last_write_error = OSError()
        self.is_congested = False
        self.crowding_puts = 0  # those to long backlogs while it was congested
        self.pages: OrderedDict[Page, None] = OrderedDict()  # those that may hold messages
        self.changed: list[Page] | None = None  # since the running checkpoint has packed them
        # Gets what has left in one go, and may take its time to free that.
        self.on_mass_removal: Callable[[list[object]], None] = lambda objects: None
        self._packer = PartPacker()
        files.on_failure = self._take_back

    def charge(self, page: Page, message: Message) -> None:
        size_bytes = message.memory_bytes
        page.memory_bytes += size_bytes
        self.memory_bytes += size_bytes
        if not page.listed:
            page.listed = True
            self.pages[page] = None

    def note_change(self, page: Page) -> None:
        """Call this for each change to what a snapshot would hold of the page, flags aside."""
        if page.is_packed:
            page.is_packed = False
            if self.changed is not None:
                self.changed.append(page)

    def note_put(self, backlog_bytes: int, body_bytes: int) -> None:
        """While it is congested. A queue that is kept short needs no disk, unless many are."""
        is_far_over = self.memory_bytes > 2 * (self.budget_bytes + _SLACK_BYTES)
        if backlog_bytes + body_bytes > _SHORT_BACKLOG_BYTES or (is_far_over and backlog_bytes):
            self.crowding_puts += 1

    def discard(self, page: Page, slot: int) -> None:
        """The message in this slot is gone."""
        self.note_change(page)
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

    def discard_all(self, page: Page, removed: list[object]) -> None:
        """All its messages are gone. What takes time to free is added to `removed`."""
        self.note_change(page)
        self.freed_bytes += page.slot_disk_bytes * page.live
        removed.append([page, page.messages, page.extents])
        page.extents = []
        self.release(page)

    def release(self, page: Page) -> None:
        """Drop a page's messages from memory."""
        self.memory_bytes -= page.memory_bytes
        page.forget_messages()
        page.agenda = None
        if page.listed:
            page.listed = False
            del self.pages[page]

    def relieve(self) -> bool:
        """Page out some of what is over the budget. Say whether to go on without a pause."""
        goal_bytes = max(self.budget_bytes, self.memory_bytes - _MAX_BYTES_AT_ONCE)
        can_go_on = True
        for _ in range(_MAX_PAGES_AT_ONCE):
            if not can_go_on or self.memory_bytes <= goal_bytes:
                break
            can_go_on = self._page_out_next()
        if self.write_error is None:
            self.files.flush()
        self.is_congested = self.memory_bytes > self.budget_bytes + _SLACK_BYTES
        return can_go_on and self.memory_bytes > self.budget_bytes

    def _page_out_next(self) -> bool:
        page = next(iter(self.pages))
        if page.recently_used:
            page.recently_used = False
            self.pages.move_to_end(page)
            return True
        if page.saved < page.count:
            if self.write_error is not None:
                return False
            if self.files.waiting_bytes >= MAX_WAITING_BYTES:
                self.files.flush()
                return not self.files.is_writing
            self.save_next(page)
        self._release_saved(page)
        return True

    def _release_saved(self, page: Page) -> None:
        if page.saved == page.count:
            self.release(page)
            return
        saved = page.messages[: page.saved - page.base]
        size_bytes = sum([each.memory_bytes for each in saved if each is not None])
        page.messages, page.base = page.messages[len(saved) :], page.saved
        page.memory_bytes -= size_bytes
        self.memory_bytes -= size_bytes

    def save_next(self, page: Page) -> None:
        """Make an extent of the next messages that are only in memory."""
        limit = _SCATTERED_EXTENT_BYTES if page.scattered else _EXTENT_BYTES
        slot, size_bytes = page.saved, 0
        messages: list[Message | None] = []
        while slot < page.count and size_bytes < limit:
            message = page.in_memory(slot)
            if message is not None:
                size_bytes += message.memory_bytes
            if size_bytes:
                messages.append(message)
            slot += 1
        if messages:
            extent = self.write(page, slot - len(messages), messages).extent
            page.extents.append(extent)
            page.slot_disk_bytes = extent.size_bytes // len(messages)
        page.saved = slot

    def write(self, page: Page, first: int, messages: list[Message | None]) -> Write:
        """The caller puts its extent in the page."""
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
        write = Write(page, extent, self._packer.pack(items))
        self.files.append(write)
        self.note_change(page)
        return write

    def _take_back(self, writes: list[Write], error: OSError) -> None:
        """Undo them, so that a full disk need find no room for what is consumed meanwhile."""
        self.write_error = self.last_write_error = error
        self.failed_writes += 1
        for write in reversed(writes):
            page, extent = write.page, write.extent
            if extent not in page.extents:
                continue
            if write.original is not None:
                page.extents[page.extents.index(extent)] = write.original
            elif extent is page.extents[-1]:
                self.hold_all(page, page.extents.pop(), b"".join(write.parts))
                page.saved, page.agenda = extent.first, None
            elif page.live_in(extent):  # it fills a hole among others that are on disk
                self.files.append(write)
            else:
                page.extents.remove(extent)

    def load(self, page: Page, extent: Extent) -> None:
        """Bring an extent's messages into memory, and make room for them."""
        data = self.reads.get(page, extent)
        self.relieve()
        if self.is_congested and (self.write_error is not None or self.files.is_writing):
            self._release_clean_pages()
        self.hold_all(page, extent, data)

    def _release_clean_pages(self) -> None:
        """Consumers go on while nothing can be written, and what they have read must not stay."""
        clean: list[Page] = []
        for at, page in enumerate(reversed(self.pages)):
            if at == _MAX_PAGES_AT_ONCE:
                break
            if page.saved == page.count and not page.recently_used:
                clean.append(page)
            page.recently_used = False
        for page in clean:
            self.release(page)

    def hold_all(self, page: Page, extent: Extent, data: bytes) -> None:
        self.reads.forget(extent)
        slot = extent.first
        for message in unpack_messages(data):
            if message is not None and page.states[slot] != GONE and page.in_memory(slot) is None:
                page.hold(slot, message)
                self.charge(page, message)
            slot += 1

    def rewrite(self, page: Page, extent: Extent) -> None:
        """Copy what is alive in an extent to the current file."""
        messages = unpack_messages(self.reads.get(page, extent))
        self.reads.forget(extent)
        for at in range(len(messages)):
            if page.states[extent.first + at] == GONE:
                messages[at] = None
        write = self.write(page, extent.first, messages)
        write.original = extent
        page.extents[page.extents.index(extent)] = write.extent
