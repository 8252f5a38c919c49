"""A directory whose failed reads are tried again, for commands that can afford to wait.

Messages are never given up for an error, because it may pass. Only a person can say that a sector
is bad for good. Its bytes then read as zeros, which checksums report as damage like any other.
"""

import errno
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from amqp_server.persistence.disk import Directory, File

Result = TypeVar("Result")

BLOCK_BYTES = 4096
_PAUSES_S = (0.01, 0.05, 0.2, 0.5, 1.0)
_BLOCK_PAUSES_S = (0.0, 0.01)  # the larger read has had its time
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError)


def _retry(action: Callable[[], Result], pauses_s: tuple[float, ...] = _PAUSES_S) -> Result:
    for pause_s in pauses_s:
        try:
            return action()
        except _LASTING:
            raise
        except OSError:
            time.sleep(pause_s)
    return action()


class _RetryingFile:
    def __init__(self, file: File, bad_offsets: set[int] | None) -> None:
        self._file = file
        self._bad_offsets = bad_offsets

    def read(self, offset: int, size_bytes: int) -> bytes:
        try:
            return _retry(partial(self._file.read, offset, size_bytes))
        except OSError as error:
            if self._bad_offsets is None or error.errno != errno.EIO:
                raise
        first = offset - offset % BLOCK_BYTES
        starts = range(first, offset + size_bytes, BLOCK_BYTES)
        data = b"".join(self._read_block(start, self._bad_offsets) for start in starts)
        return data[offset - first :][:size_bytes]

    def _read_block(self, offset: int, bad_offsets: set[int]) -> bytes:
        try:
            return _retry(partial(self._file.read, offset, BLOCK_BYTES), _BLOCK_PAUSES_S)
        except OSError as error:
            if error.errno != errno.EIO:
                raise
        bad_offsets.add(offset)
        return bytes(BLOCK_BYTES)

    def read_cached(self, offset: int, size_bytes: int) -> bytes | None:
        return self._file.read_cached(offset, size_bytes)

    def write(self, offset: int, *parts: bytes) -> None:
        self._file.write(offset, *parts)

    def truncate(self, size_bytes: int) -> None:
        self._file.truncate(size_bytes)

    def uncache(self, end: int) -> None:
        self._file.uncache(end)

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()


class RetryingDirectory(Directory):
    def __init__(self, path: Path, lock: bool, skips_bad_sectors: bool) -> None:
        super().__init__(path, lock)
        self.bad_offsets: dict[str, set[int]] = {}  # of the blocks that were skipped, by file
        self._skips_bad_sectors = skips_bad_sectors

    def open(self, name: str) -> File:
        file = _retry(partial(super().open, name))
        skipped = self.bad_offsets.setdefault(name, set()) if self._skips_bad_sectors else None
        return _RetryingFile(file, skipped)
