"""Watch the disk, and keep some of it in reserve for when someone else fills the rest.

Making room takes room: acks must be journalled and a checkpoint written before any file can go.

    the large reserve   is given up when the journal or a checkpoint fails, and publishers stay
                        blocked until it is back. Its file has no name, so no backup copies it.
    the small reserve   is only lent, to write a snapshot in, and only by half, in case it is not
                        given back. It is the file `reserve`, so it is there for a restart too.

They hold no data, so they bypass `Disk`. Without posix_fallocate (macOS) there are none.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import IO

from amqp_server.persistence.checkpoint import unsaved_bytes
from amqp_server.persistence.store import Store
from amqp_server.server.settings import Settings
from amqp_server.server.storage import Storage

RESERVE_NAME = "reserve"
_MIB = 1024 * 1024
_FREE_LIMIT_BYTES = 128 * _MIB
_LARGE_RESERVE_BYTES = 64 * _MIB
_SMALL_RESERVE_BYTES = 2 * _MIB


class Reserve:
    def __init__(self, open_file: Callable[[], IO[bytes]], size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.held_bytes = 0
        self._open_file = open_file
        self._file: IO[bytes] | None = None

    def take(self) -> None:
        """Take as much of it as there is room for."""
        if self.held_bytes < self.size_bytes and hasattr(os, "posix_fallocate"):
            with contextlib.suppress(OSError):
                self._file = self._file or self._open_file()
                descriptor = self._file.fileno()
                self.held_bytes, room = os.fstat(descriptor).st_size, os.fstatvfs(descriptor)
                size_bytes = min(self.size_bytes, self.held_bytes + room.f_bavail * room.f_frsize)
                os.posix_fallocate(descriptor, 0, size_bytes)
                self.held_bytes = size_bytes

    def release(self, kept_bytes: int = 0) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.truncate(kept_bytes)
                self.held_bytes = kept_bytes

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self.size_bytes = None, 0


class Space:
    def __init__(self, store: Store, storage: Storage, settings: Settings) -> None:
        self._store = store
        self._storage = storage
        folder, limit_bytes = settings.data_dir, settings.disk_free_limit
        total_bytes = shutil.disk_usage(folder).total
        default_bytes = min(_FREE_LIMIT_BYTES, total_bytes // 4)
        self.limit_bytes = default_bytes if limit_bytes is None else limit_bytes
        self.free_bytes = 0  # with the reserves
        large_bytes = min(_LARGE_RESERVE_BYTES, total_bytes // 6)
        self._large = Reserve(lambda: tempfile.TemporaryFile(dir=folder), large_bytes)  # noqa: SIM115
        self._small = Reserve(lambda: (folder / RESERVE_NAME).open("ab"), _SMALL_RESERVE_BYTES)
        # A checkpoint writes what is in memory, which must therefore fit in the reserve.
        store.pager.budget_bytes = min(store.pager.budget_bytes, large_bytes // 2)
        storage.checkpoints.before_start = self._lend_for_last_messages
        storage.checkpoints.before_commit = self._lend_if_full
        storage.checkpoints.when_done = self._take_back

    def is_short(self) -> bool:
        """Measure, and give up or take back the reserves."""
        storage, pager, large = self._storage, self._store.pager, self._large
        is_failing = bool(storage.journal.write_error or storage.checkpoints.error)
        if is_failing:
            large.release()
        if not storage.checkpoints.is_running():
            self._take_back()
        self.free_bytes = self._unreserved_bytes() + large.held_bytes + self._small.held_bytes
        needed_bytes = max(self.limit_bytes, large.size_bytes * 5 // 4)
        is_short = is_failing or pager.write_error is not None or self.free_bytes < needed_bytes
        pager.write_error = None  # so that it tries again
        if not is_short:
            large.take()
        storage.fit_journal_into(self.free_bytes // 8)  # a checkpoint may have to copy it
        storage.tidy(is_short)
        return is_short

    def _unreserved_bytes(self) -> int:
        """A disk that can't say, such as a network one that is away, counts as full meanwhile."""
        try:
            return self._store.disk.free_bytes()
        except OSError:
            return 0

    def _lend_for_last_messages(self) -> None:
        """Give up the small reserve when few unsaved messages remain.

        A consumer may hold them until more arrive, which a full disk prevents.
        """
        has_failed = self._storage.checkpoints.error is not None
        if has_failed and 0 < unsaved_bytes(self._store) <= self._small.held_bytes // 4:
            self._lend_if_full()

    def _lend_if_full(self) -> None:
        if self._unreserved_bytes() < _SMALL_RESERVE_BYTES // 2:
            self._storage.journal.is_paused = True  # or it would take the room for good
            self._small.release(self._small.held_bytes // 2)

    def _take_back(self) -> None:
        self._small.take()
        self._storage.journal.is_paused = False

    def close(self) -> None:
        """This frees the large reserve, for the last checkpoint."""
        self._large.close()
        self._small.take()  # it may be lent just now
        self._small.close()
