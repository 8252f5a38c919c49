"""Keep a message for a slot in the midst of a page, which another copy of the queue has sent."""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from amqp_server.persistence.errors import DamagedData, Unreadable
from amqp_server.persistence.message import Message
from amqp_server.persistence.page import Extent, Page
from amqp_server.persistence.pager import Pager, unpack_messages

_UNSAVE_BYTES: Final = 4 * 1024 * 1024
_NO_CHECKSUM: Final = -1  # no bytes have it


def insert(pager: Pager, page: Page, slot: int, message: Message) -> None:
    """The slot was gone or damaged. After `Unreadable`, it still is."""
    pager.note_change(page)
    if slot < page.saved:
        at = len([extent for extent in page.extents if extent.end <= slot])
        if not _unsave(pager, page, at, slot):
            _insert_on_disk(pager, page, at, slot, message)
            return
    page.hold(slot, message)
    pager.charge(page, message)


def _unsave(pager: Pager, page: Page, at: int, slot: int) -> bool:
    """Move the extents from `at` on back into memory, unless they are large or damaged.

    Holes come in series. In memory, they cost one more write of the page between them.
    """
    later = page.extents[at:]
    size_bytes = sum([extent.size_bytes for extent in later])
    if size_bytes > _UNSAVE_BYTES or any(extent.is_damaged for extent in later):
        return False
    waits: list[Unreadable] = []
    contents: list[bytes] = []
    for extent in later:
        try:
            contents.append(pager.reads.get(page, extent))
        except Unreadable as error:  # the other reads are begun too
            waits.append(error)
        except DamagedData:
            extent.is_damaged = True
            return False
    if waits:
        raise waits[0]
    for extent, data in zip(later, contents, strict=True):
        pager.hold_all(page, extent, data)
    page.extents = page.extents[:at]
    page.saved = min(slot, later[0].first) if later else slot
    pager.freed_bytes += size_bytes
    return True


def _insert_on_disk(pager: Pager, page: Page, at: int, slot: int, message: Message) -> None:
    if page.extents[at].first > slot:
        page.extents.insert(at, pager.write(page, slot, [message]).extent)
        return
    old = page.extents[at]
    try:
        messages = None if old.is_damaged else unpack_messages(pager.reads.get(page, old))
    except DamagedData:
        messages = None
    if messages is None:
        sides = [_damaged_part(old, old.first, slot), _damaged_part(old, slot + 1, old.end)]
        before, after = [[side] if page.live_in(side) else [] for side in sides]
        page.extents[at : at + 1] = [*before, pager.write(page, slot, [message]).extent, *after]
    else:
        messages[slot - old.first] = message
        page.extents[at] = pager.write(page, old.first, messages).extent
        pager.freed_bytes += old.size_bytes
    pager.reads.forget(old)


def _damaged_part(extent: Extent, first: int, end: int) -> Extent:
    """Its slots no longer line up with its bytes, so it must never pass for intact."""
    part = Extent(first, end, extent.time_ms, extent.due_ms)
    part.file, part.offset, part.size_bytes = extent.file, extent.offset, extent.size_bytes
    part.checksum, part.is_damaged = _NO_CHECKSUM, True
    return part
