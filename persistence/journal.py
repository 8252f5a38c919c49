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

    def position(self) -> int:
        """The position at which everything recorded so far is safe."""
        return self.records.number if self.records.size_bytes else self.records.number - 1

    def hurry(self, position: int) -> None:
        """Someone waits for `position`."""
        if position == self.records.number:
            self.records.urgent = True

    def is_congested(self) -> bool:
        return self.records.size_bytes + self._unsynced_bytes > MAX_UNSYNCED_BYTES

    def load(self) -> int:
        """A number that changes whenever something is recorded."""
        return self.records.size_bytes

    def cut(self) -> None:
        """End the batch that is forming. With no records in it, it is a seal."""
        number = self.records.number
        items = self.records.take()
        batch = frame_batch(self.salt, self.file_number, number, self._packer.pack(items))
        self._unsynced.append(batch)
        self._unsynced_bytes += batch.size_bytes
        self.size_bytes += batch.size_bytes
        self.sealed = not items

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
