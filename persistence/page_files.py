"""The files that hold extents. All backlogs share them, and they are only appended to.

An extent's place and checksum are kept with its page, and in the snapshot; a file has no
structure of its own. Nothing here syncs: a checkpoint does, before its snapshot names a file.
"""

# Compiled with mypyc.

from __future__ import annotations

from typing import Final

from xxhash import xxh3_64_intdigest

from amqp_server.persistence.disk import Disk, File, numbered_name, numbers_named
from amqp_server.persistence.errors import DamagedData, Unreadable
from amqp_server.persistence.packing import hash_of, size_of
from amqp_server.persistence.page import Extent

PREFIX: Final = "pages"
FILE_BYTES: Final = 16 * 1024 * 1024
MAX_OPEN_FILES: Final = 32
_CHECKSUM_MASK: Final = (1 << 62) - 1  # so that it stays a machine word when compiled


def file_name(number: int) -> str:
    return numbered_name(PREFIX, number)


class PageFiles:
    def __init__(self, disk: Disk, file_bytes: int = FILE_BYTES) -> None:
        self.sizes = {n: disk.size(file_name(n)) for n in numbers_named(disk, PREFIX)}
        self.synced_sizes: dict[int, int] = {}
        self._disk = disk
        self.file_bytes = file_bytes
        self._open: dict[int, File] = {}
        self._current = max(self.sizes, default=0) + 1  # not created until it is needed

    def append(self, extent: Extent, parts: list[bytes]) -> None:
        """Write the parts, and note in `extent` where they are."""
        if self.sizes.get(self._current, 0) >= self.file_bytes:
            self._current += 1
        file = self._file(self._current, self._current not in self.sizes)
        offset = self.sizes.setdefault(self._current, 0)
        file.write(offset, *parts)
        extent.file = self._current
        extent.offset = offset
        extent.size_bytes = size_of(parts)
        extent.checksum = hash_of(parts) & _CHECKSUM_MASK
        self.sizes[self._current] = offset + extent.size_bytes

    def read(self, extent: Extent) -> bytes:
        """Raises `DamagedData` if the bytes are wrong or gone, and otherwise `Unreadable`."""
        try:
            data = self._file(extent.file, False).read(extent.offset, extent.size_bytes)
        except FileNotFoundError:
            name = file_name(extent.file)
            raise DamagedData(name, extent.offset, "the file is missing") from None
        except OSError as error:
            place = f"{file_name(extent.file)} at offset {extent.offset}"
            raise Unreadable(f"cannot read {place}: {error.strerror}") from error
        if xxh3_64_intdigest(data) & _CHECKSUM_MASK != extent.checksum:
            raise DamagedData(file_name(extent.file), extent.offset, "wrong checksum")
        return data

    def _file(self, number: int, create: bool) -> File:
        file = self._open.pop(number, None)
        if file is None:
            if len(self._open) >= MAX_OPEN_FILES:
                self._open.pop(next(iter(self._open))).close()
            name = file_name(number)
            file = self._disk.create(name) if create else self._disk.open(name)
        self._open[number] = file
        return file

    def retire(self, number: int) -> None:
        """Write no more to this file."""
        if number == self._current:
            self._current += 1
        if number in self._open:
            self._open.pop(number).close()

    def forget(self, number: int) -> None:
        """The file has been deleted."""
        del self.sizes[number]
        self.synced_sizes.pop(number, None)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
