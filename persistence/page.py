"""A run of neighbouring messages in a backlog, each in memory, on disk or both.

    states    one byte a slot, always in memory
    messages  the slots from `base` on; None where a message is gone or only on disk
    extents   where the slots before `saved` lie in the page files, in order

A message's sequence number is its page's number and its slot.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from mypy_extensions import mypyc_attr

from amqp_server.persistence.message import NEVER, Message

SLOT_BITS: Final = 10
SLOTS: Final = 1 << SLOT_BITS
SLOT_MASK: Final = SLOTS - 1

GONE: Final = 0
READY: Final = 1
OUT: Final = 2  # taken, and not yet removed or given back
DURABLE: Final = 4
REDELIVERED: Final = 8
MAY_REPEAT: Final = 16  # a crash may have undone its leaving, so where it goes next has seen it


@mypyc_attr(acyclic=True)
class Extent:
    """The slots from `first` to before `end`, written in one piece."""

    def __init__(self, first: int, end: int, time_ms: int, due_ms: int) -> None:
        self.first = first
        self.end = end
        self.time_ms = time_ms  # of its first message
        self.due_ms = due_ms  # none of its messages is due sooner
        self.file = 0
        self.offset = 0
        self.size_bytes = 0
        self.checksum = 0
        self.is_damaged = False  # found so since the start, and not read again


@mypyc_attr(acyclic=True)
class Agenda:
    """When the ready messages of a page fall due. `due` explains it, and can make it anew."""

    def __init__(self, end: int) -> None:
        self.entries: list[int] = []
        self.end = end  # it covers the slots before this one
        self.offered: list[int] = []  # the entries of the last answer, which may not have left
        # An extent, the slots of it that were due, and its due time once those are gone.
        self.picks: list[tuple[Extent, list[int], int]] = []


@mypyc_attr(acyclic=True)
class Page:
    def __init__(self, backlog_id: int, number: int, rank: int) -> None:
        self.backlog_id = backlog_id
        self.number = number
        self.rank = rank
        self.states = bytearray()
        self.count = 0  # of slots in use, gone or not
        self.live = 0
        self.ready = 0
        self.durable = 0
        self.cursor = 0  # no slot before it is ready
        self.returns: dict[int, int] | None = None
        self.due_ms = NEVER  # no ready message is due sooner
        self.last_due_ms = 0
        self.scattered = False  # its messages fall due out of order
        self.agenda: Agenda | None = None
        self.is_tail = False
        self.in_line = False  # in its backlog's heap of pages with ready messages

        self.base = 0
        self.messages: list[Message | None] = []
        self.memory_bytes = 0
        self.listed = False  # in the pager's list
        self.recently_used = False
        self.is_packed = True  # false once a checkpoint has been told that it has changed

        self.saved = 0
        self.extents: list[Extent] = []
        self.slot_disk_bytes = 0  # roughly what a saved message takes

    def seq(self, slot: int) -> int:
        return self.number << SLOT_BITS | slot

    def first_ready(self) -> int:
        """The slot of the first ready message. There must be one."""
        slot = self.cursor
        while not self.states[slot] & READY:
            slot += 1
        self.cursor = slot
        return slot

    def in_memory(self, slot: int) -> Message | None:
        return self.messages[slot - self.base] if slot >= self.base else None

    def hold(self, slot: int, message: Message) -> None:
        if slot < self.base:
            gap: list[Message | None] = [None] * (self.base - slot)
            self.messages = gap + self.messages
            self.base = slot
        self.messages[slot - self.base] = message

    def forget_messages(self) -> None:
        self.messages = []
        self.base = self.count
        self.memory_bytes = 0

    def skip_to(self, slot: int) -> None:
        """Count the unused slots before `slot` as gone."""
        while self.count < slot:
            self.states.append(GONE)
            self.messages.append(None)
            self.count += 1

    def extent_of(self, slot: int) -> Extent:
        extents = self.extents
        low, high = 0, len(extents) - 1
        while low < high:
            middle = (low + high) >> 1
            if extents[middle].end <= slot:
                low = middle + 1
            else:
                high = middle
        return extents[low]

    def live_in(self, extent: Extent) -> int:
        slots = extent.end - extent.first
        if self.live == self.count:
            return slots
        return slots - self.states.count(GONE, extent.first, extent.end)

    def needs(self, extent: Extent) -> bool:
        return extent in self.extents and self.live_in(extent) > 0

    def has_on_disk(self, extent: Extent) -> bool:
        """Whether the last message that is left of this extent is only on disk."""
        for slot in range(extent.end - 1, extent.first - 1, -1):
            if self.states[slot] != GONE:
                return self.in_memory(slot) is None
        return False

    def has_ready_on_disk(self, extent: Extent) -> bool:
        """Whether a ready message of this extent is only on disk."""
        for slot in range(max(extent.first, self.cursor), extent.end):
            if self.states[slot] & READY and self.in_memory(slot) is None:
                return True
        return False

    def damaged_slots(self) -> list[int]:
        """Those whose messages are known to be damaged. Nothing is read."""
        return [
            slot
            for extent in self.extents
            if extent.is_damaged
            for slot in range(extent.first, extent.end)
            if self.states[slot] != GONE and self.in_memory(slot) is None
        ]

    def returns_of(self, slot: int) -> int:
        return 0 if self.returns is None else self.returns.get(slot, 0)

    def set_returns(self, slot: int, count: int) -> None:
        if self.returns is None:
            self.returns = {}
        self.returns[slot] = count
