"""The journal on disk: numbered files of batches.

    magic (4) | batch number (8) | payload size (8) | payload hash (8) | header hash (8) | payload

The payload is msgpack. Hashes are XXH3, seeded with the directory's secret salt and the file's
number, so neither a message body nor a stale block can pass for a batch. Zeros may follow the
last batch: syncing a write into existing blocks takes half the time of syncing an append.

A batch is written only after the one before it is synced. So a bad batch with no good one after
it is a torn write that nobody was told of, and with a good one after it, it is damage.
"""

# Compiled with mypyc.

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from amqp_server.persistence.disk import Disk, File, numbered_name
from amqp_server.persistence.packing import hash_of, size_of

PREFIX = "journal"
MAGIC = b"\xa5JB\x01"
_FIELDS = struct.Struct(">4sQQQ")
HEADER_BYTES = _FIELDS.size + 8
_PADDING = bytes(256 * 1024)
_SMALL_BATCH_BYTES = 32 * 1024
_STEP_BYTES = 512 * 1024
_CACHED_BYTES = 2 * 1024 * 1024  # only a restart reads it, and memory that is reused is quicker


class Batch(NamedTuple):
    number: int
    file_number: int
    parts: list[bytes]  # the header, and then the payload
    size_bytes: int
    is_piled_up: bool = False  # it holds a great many records, so the disk may be slow


def frame_batch(
    salt: int, file_number: int, number: int, payload: list[bytes], is_piled_up: bool = False
) -> Batch:
    seed, size_bytes = salt ^ file_number, size_of(payload)
    fields = _FIELDS.pack(MAGIC, number, size_bytes, hash_of(payload, seed))
    header = fields + xxh3_64_intdigest(fields, seed).to_bytes(8)
    return Batch(number, file_number, [header, *payload], HEADER_BYTES + size_bytes, is_piled_up)


class Found(NamedTuple):
    """A good batch, and where it lies in its file."""

    number: int
    offset: int
    end: int
    payload: memoryview


def find_batches(salt: int, file_number: int, data: bytes) -> Iterator[Found]:
    """Every good batch in a file, also those behind bad bytes."""
    seed = salt ^ file_number
    view = memoryview(data)
    at = data.find(MAGIC)
    while 0 <= at <= len(data) - HEADER_BYTES:
        middle, start = at + _FIELDS.size, at + HEADER_BYTES
        if xxh3_64_intdigest(view[at:middle], seed) == int.from_bytes(view[middle:start]):
            _, number, size_bytes, checksum = _FIELDS.unpack_from(data, at)
            payload = view[start : start + size_bytes]
            if len(payload) == size_bytes and xxh3_64_intdigest(payload, seed) == checksum:
                yield Found(number, at, start + size_bytes, payload)
                at = start + size_bytes - 1
        at = data.find(MAGIC, at + 1)


def _write_in_steps(file: File, offset: int, parts: list[bytes]) -> None:
    """The disk starts on some parts while the next are being copied, which shortens the sync."""
    first = size_bytes = 0
    for at, part in enumerate(parts):
        if size_bytes >= _STEP_BYTES:
            file.write(offset, *parts[first:at])
            offset, first, size_bytes = offset + size_bytes, at, 0
            file.uncache(offset)
        size_bytes += len(part)
    file.write(offset, *parts[first:])


class JournalWriter:
    """Writes and syncs batches, in order. It belongs to the one thread that does so."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._file: File | None = None
        self._file_number = 0
        self._end = 0
        self._padded_end = 0

    def write(self, batch: Batch) -> None:
        """Make `batch` durable. After an `OSError` the same batch may be tried again."""
        file = self._file_for(batch.file_number)
        end = self._end + batch.size_bytes
        if batch.is_piled_up:  # each step would take a write's time
            file.write(self._end, *batch.parts)
        else:
            _write_in_steps(file, self._end, batch.parts)
        if end > self._padded_end and batch.size_bytes < _SMALL_BATCH_BYTES:
            self._padded_end = end + len(_PADDING)
            with contextlib.suppress(OSError):  # padding only saves time
                file.write(end, _PADDING)
        file.sync()
        if end // _CACHED_BYTES > self._end // _CACHED_BYTES:
            file.uncache(end - end % _CACHED_BYTES)
        self._end = end

    def _file_for(self, number: int) -> File:
        if self._file is None or number != self._file_number:
            self.close()
            self._file = self._disk.create(numbered_name(PREFIX, number))
            self._file_number = number
            self._end = self._padded_end = 0
            self._disk.sync()
        return self._file

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None
