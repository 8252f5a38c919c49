"""Cut records into batches, and know which of them are safe.

Batches are numbered from 1, and a *position* is such a number. No I/O happens here: the caller
hands each batch to a `JournalWriter` and reports back.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from typing import Final

from amqp_server.persistence.journal_files import Batch, frame_batch
from amqp_server.persistence.packing import PartPacker
from amqp_server.persistence.records import Records

MAX_UNSYNCED_BYTES: Final = 8 * 1024 * 1024
_PACK_AHEAD_ITEMS: Final = 20_000


class Journal:
    def __init__(self, salt: int, file_number: int, next_batch: int) -> None:
        self.salt = salt
        self.file_number = file_number
        self.records = Records(next_batch)
        self.synced = next_batch - 1
        self.size_bytes = 0  # since the last checkpoint
        self.sealed = True  # the last batch is empty, so damage before it can't pass for a tear
        self.is_held_open = False  # the forming batch has half of something that must stay whole
        self._unsynced: deque[Batch] = deque()
        self._unsynced_bytes = 0
        self._packer = PartPacker()
        self._packed: list[bytes] = []  # the start of the forming batch
        self._packed_items = 0

    def position(self) -> int:
        """The position at which everything recorded so far is safe."""
        return self.records.number if self.records.size_bytes else self.records.number - 1

    def hurry(self, position: int) -> None:
        """Someone waits for `position`."""
        if position == self.records.number:
            self.records.urgent = True

    def is_congested(self) -> bool:
        return self.records.size_bytes + self._unsynced_bytes > MAX_UNSYNCED_BYTES

    def pack_ahead(self) -> None:
        """Call this in each turn, so that no turn has to pack all of a large batch."""
        if self.records.count_items() > _PACK_AHEAD_ITEMS:
            items = self.records.take_so_far()
            self._packed += self._packer.pack_items(items)
            self._packed_items += len(items)

    def cut(self) -> None:
        """End the batch that is forming. With no records in it, it is a seal."""
        number = self.records.number
        items, packer = self.records.take(), self._packer
        count = self._packed_items + len(items)
        if self._packed:
            payload = [packer.header(count), *self._packed, *packer.pack_items(items)]
            self._packed, self._packed_items = [], 0
        else:
            payload = packer.pack(items)
        batch = frame_batch(self.salt, self.file_number, number, payload, count > len(items))
        self._unsynced.append(batch)
        self._unsynced_bytes += batch.size_bytes
        self.size_bytes += batch.size_bytes
        self.sealed = not count

    def next_batch(self) -> Batch | None:
        """The batch to write now. It is offered again until it is marked as synced."""
        if not self._unsynced and self.records.urgent and not self.is_held_open:
            self.cut()
        return self._unsynced[0] if self._unsynced else None

    def mark_synced(self, position: int) -> None:
        """Everything up to `position` is safe, in the journal or in a snapshot."""
        self.synced = max(self.synced, position)
        while self._unsynced and self._unsynced[0].number <= position:
            self._unsynced_bytes -= self._unsynced.popleft().size_bytes

    def start_file(self) -> None:
        """Put all later records in a new file."""
        self.cut()
        self.file_number += 1
