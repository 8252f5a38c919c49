"""Get the bytes of extents without ever waiting for the disk.

What the system has in its cache is read at once. Anything else is left to threads: the caller gets
`Unreadable`, and asks again once the read has *arrived*. Callers also name what they will want
next, so that a slow disk has many reads to work on at a time.
"""

# Compiled with mypyc.

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.disk import File
from amqp_server.persistence.errors import DamagedData, StorageError, Unreadable
from amqp_server.persistence.page import Extent, Page
from amqp_server.persistence.page_files import PageFiles, Submit, at_once, is_intact, read_extent

MAX_READS: Final = 64  # under way at a time
MAX_AHEAD: Final = 56  # of those; the rest are kept for reads that someone waits for
MAX_OPEN_FILES: Final = 32
_LARGE_BYTES: Final = 1024 * 1024  # copying more, even from the cache, is a thread's work
_NOT_YET: Final = "the disk has yet to deliver them"


class Read:
    def __init__(self, page: Page, extent: Extent) -> None:
        self.page = page
        self.extent = extent
        self.is_under_way = True
        self.is_awaited = False
        self.data: bytes | None = None
        self.error: StorageError | None = None  # of the last attempt
        self.is_old = False  # it was here at the last sweep, and hasn't been used since

    def has_failed(self) -> bool:
        """In a way that may pass."""
        return isinstance(self.error, Unreadable)


class PageReads:
    def __init__(self, files: PageFiles) -> None:
        self.submit: Submit = at_once
        self.budget_bytes = 0  # for what is read ahead, or kept for another use
        # Whoever hears that a read is awaited tries it again if it fails, and says when that ends.
        self.on_wait: Callable[[Read], None] = lambda read: self.forget(read.extent)
        self.on_arrival: Callable[[Read], None] = lambda read: None
        self._files = files
        self._reads: dict[Extent, Read] = {}
        self._used: dict[Extent, None] = {}  # the first to go when room is needed
        self._size_bytes = 0
        self._line: deque[Read] = deque()
        self._under_way = 0
        self._open: dict[int, File] = {}  # for reading from the cache; a thread has opened them
        self._opening: dict[int, Read] = {}  # the read that will bring each

    def get(self, page: Page, extent: Extent) -> bytes:
        """Raises `DamagedData` if its bytes are wrong or gone, and `Unreadable` if not here yet."""
        write, read = self._files.unwritten.get(extent), self._reads.get(extent)
        if write is not None:
            return b"".join(write.parts)
        if read is None:
            cached = self._from_cache(extent)
            if cached is not None:
                return cached
            read = self._start(page, extent)
        data, error = read.data, read.error
        if data is not None:
            read.is_old = False
            return data
        if isinstance(error, DamagedData):
            self.forget(extent)
            raise error
        read.is_awaited = True
        self.on_wait(read)
        raise Unreadable(str(error or _NOT_YET)) from (error and error.__cause__)

    def find(self, extent: Extent) -> Read | None:
        """Its read, if it has needed a thread."""
        return self._reads.get(extent)

    def _from_cache(self, extent: Extent) -> bytes | None:
        file = self._open.pop(extent.file, None)
        if file is None:
            return None
        self._open[extent.file] = file
        if extent.size_bytes > _LARGE_BYTES:
            return None
        data = file.read_cached(extent.offset, extent.size_bytes)
        return data if data is not None and is_intact(extent, data) else None

    def read_ahead(self, page: Page, extent: Extent) -> bool:
        """Begin to read it, and say whether to go on: there is room, and the cache is cold."""
        if extent in self._reads or extent in self._files.unwritten or extent.is_damaged:
            return True
        if self._under_way >= MAX_AHEAD or not self._make_room(extent.size_bytes):
            return False
        if extent.file in self._opening:  # only then can it tell what the cache has
            return True
        file = self._open.get(extent.file)
        if file is not None and file.read_cached(extent.offset + extent.size_bytes - 1, 1):
            return False  # the turn reads such an extent for less than a thread costs
        self._start(page, extent)
        return True

    def _make_room(self, size_bytes: int) -> bool:
        while self._size_bytes + size_bytes > self.budget_bytes:
            if not self._used:
                return False
            self.forget(next(iter(self._used)))
        return True

    def _start(self, page: Page, extent: Extent) -> Read:
        self._make_room(extent.size_bytes)
        read = self._reads[extent] = Read(page, extent)
        self._size_bytes += extent.size_bytes
        self.retry(read)
        return read

    def retry(self, read: Read) -> None:
        read.is_under_way = True
        self._line.append(read)
        self._submit_some()

    def _submit_some(self) -> None:
        while self._line and self._under_way < MAX_READS:
            read = self._line.popleft()
            self._under_way += 1
            number = read.extent.file
            keeps_file = number not in self._open and number not in self._opening
            if keeps_file:
                self._opening[number] = read
            task = partial(self._read_in_thread, read.extent, keeps_file)
            self.submit(task, partial(self._on_read, read))

    def _read_in_thread(
        self, extent: Extent, keeps_file: bool
    ) -> tuple[bytes | StorageError, File | None]:
        outcome, file = read_extent(self._files.disk, extent)
        if file is None or keeps_file:
            return outcome, file
        file.close()
        return outcome, None

    def _on_read(self, read: Read, result: tuple[bytes | StorageError, File | None]) -> None:
        outcome, file = result
        self._under_way -= 1
        if self._opening.get(read.extent.file) is read:
            del self._opening[read.extent.file]
        if file is not None:
            self._keep_open(read.extent.file, file)
        read.is_under_way = read.is_old = False
        if isinstance(outcome, StorageError):
            read.error = outcome
        else:
            read.data, read.error = outcome, None
        self._submit_some()
        self.on_arrival(read)

    def keep_while_there_is_room(self, extent: Extent) -> None:
        """It has been used, and may be again."""
        if extent in self._reads:
            self._used[extent] = None

    def forget(self, extent: Extent) -> None:
        if self._reads.pop(extent, None) is not None:
            self._used.pop(extent, None)
            self._size_bytes -= extent.size_bytes

    def sweep(self) -> None:
        """Forget what has arrived and has not been used since the last call."""
        for read in list(self._reads.values()):
            if read.is_old and not (read.is_under_way or read.is_awaited):
                self.forget(read.extent)
            read.is_old = True

    def _keep_open(self, number: int, file: File) -> None:
        self.close_file(number)
        self._open[number] = file
        if number not in self._files.sizes:
            self.close_file(number)
        elif len(self._open) > MAX_OPEN_FILES:
            self.close_file(next(iter(self._open)))

    def close_file(self, number: int) -> None:
        """A deleted file keeps its room on the disk for as long as it is open."""
        if number in self._open:
            self.submit(self._open.pop(number).close, lambda _: None)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
