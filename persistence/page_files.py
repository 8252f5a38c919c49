"""The files that hold extents. All backlogs share them, and they are only appended to.

An extent's place and checksum are kept with its page, and in the snapshot; a file has no
structure of its own. An extent gets its place at once, and is *unwritten* until a thread has put
it there, together with all others that were waiting. Nothing here syncs: a checkpoint does, before
its snapshot names a file.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, Final

from mypy_extensions import mypyc_attr
from xxhash import xxh3_64_intdigest

from amqp_server.persistence.disk import Disk, File, numbered_name, numbers_named
from amqp_server.persistence.errors import DamagedData, StorageError, Unreadable
from amqp_server.persistence.packing import hash_of, size_of
from amqp_server.persistence.page import Extent, Page

# Has a thread do a task that may block, and passes its result to a callback in a later turn.
Submit = Callable[[Callable[[], Any], Callable[[Any], None]], None]

PREFIX: Final = "pages"
FILE_BYTES: Final = 16 * 1024 * 1024
_CHECKSUM_MASK: Final = (1 << 62) - 1  # so that it stays a machine word when compiled


def at_once(task: Callable[[], Any], done: Callable[[Any], None]) -> None:
    """The `Submit` of a store that serves no clients, as in recovery."""
    done(task())


def file_name(number: int) -> str:
    return numbered_name(PREFIX, number)


def is_intact(extent: Extent, data: bytes) -> bool:
    checksum: int = xxh3_64_intdigest(data) & _CHECKSUM_MASK
    return checksum == extent.checksum


def read_extent(disk: Disk, extent: Extent) -> tuple[bytes | StorageError, File | None]:
    """Its bytes, or else `DamagedData` or `Unreadable`; and the file, which the caller closes."""
    name = file_name(extent.file)
    file: File | None = None
    try:
        file = disk.open(name)
        data = file.read(extent.offset, extent.size_bytes)
    except FileNotFoundError:
        return DamagedData(name, extent.offset, "the file is missing"), file
    except OSError as error:
        failure = Unreadable(f"cannot read {name} at offset {extent.offset}: {error.strerror}")
        failure.__cause__ = error.with_traceback(None)
        return failure, file
    if is_intact(extent, data):
        return data, file
    return DamagedData(name, extent.offset, "wrong checksum"), file


@mypyc_attr(acyclic=True)
class Write:
    def __init__(self, page: Page, extent: Extent, parts: list[bytes]) -> None:
        self.page = page
        self.extent = extent
        self.parts = parts
        self.original: Extent | None = None  # of which this is only a copy


def _write_runs(disk: Disk, runs: dict[int, tuple[int, list[bytes]]]) -> OSError | None:
    try:
        for number, (offset, parts) in runs.items():
            name = file_name(number)
            with closing(disk.open(name) if offset else disk.create(name)) as file:
                file.write(offset, *parts)
    except OSError as error:
        return error.with_traceback(None)
    return None


class PageFiles:
    def __init__(self, disk: Disk, file_bytes: int = FILE_BYTES) -> None:
        self.disk = disk
        self.file_bytes = file_bytes
        self.sizes = {n: disk.size(file_name(n)) for n in numbers_named(disk, PREFIX)}
        self.synced_sizes: dict[int, int] = {}
        self.submit: Submit = at_once
        # It gets the unwritten extents, which have lost their places.
        self.on_failure: Callable[[list[Write], OSError], None] = lambda writes, error: None
        self.unwritten: dict[Extent, Write] = {}
        self.waiting_bytes = 0  # of those that the thread hasn't been given yet
        self.is_writing = False
        self._waiting: list[Write] = []
        self._current = max(self.sizes, default=0) + 1  # not created until it is needed

    def append(self, write: Write) -> None:
        """Note in its extent where it will be."""
        if self.sizes.get(self._current, 0) >= self.file_bytes:
            self._current += 1
        extent = write.extent
        extent.file = self._current
        extent.offset = self.sizes.get(self._current, 0)
        extent.size_bytes = size_of(write.parts)
        extent.checksum = hash_of(write.parts) & _CHECKSUM_MASK
        self.sizes[self._current] = extent.offset + extent.size_bytes
        self.unwritten[extent] = write
        self._waiting.append(write)
        self.waiting_bytes += extent.size_bytes

    def flush(self) -> None:
        """Begin to write all that waits, unless a write is under way."""
        if self.is_writing or not self._waiting:
            return
        writes, self._waiting, self.waiting_bytes = self._waiting, [], 0
        runs: dict[int, tuple[int, list[bytes]]] = {}
        for write in writes:
            runs.setdefault(write.extent.file, (write.extent.offset, []))[1].extend(write.parts)
        self.is_writing = True
        self.submit(partial(_write_runs, self.disk, runs), partial(self._on_written, writes))

    def _on_written(self, writes: list[Write], error: OSError | None) -> None:
        self.is_writing = False
        if error is None:
            for write in writes:
                del self.unwritten[write.extent]
            return
        failed = writes + self._waiting
        self.unwritten, self._waiting, self.waiting_bytes = {}, [], 0
        for write in reversed(failed):
            self.sizes[write.extent.file] = write.extent.offset
        self.on_failure(failed, error)

    def read_now(self, extent: Extent) -> bytes:
        """For checks and repairs, which may wait. Raises `DamagedData` or `Unreadable`."""
        if extent in self.unwritten:
            return b"".join(self.unwritten[extent].parts)
        outcome, file = read_extent(self.disk, extent)
        if file is not None:
            file.close()
        if isinstance(outcome, StorageError):
            raise outcome
        return outcome

    def retire(self, number: int) -> None:
        """Write no more to this file."""
        if number == self._current:
            self._current += 1

    def forget(self, number: int) -> None:
        """The file has been deleted."""
        del self.sizes[number]
        self.synced_sizes.pop(number, None)
