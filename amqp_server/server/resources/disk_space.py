"""Watch the disk, and keep some of it in reserve for when someone else fills the rest.

Making room takes room: acks must be journalled and a checkpoint written before any file can go.

    the large reserve   is given up when the journal or a checkpoint fails, and publishers stay
                        blocked until it is back. Its file has no name, so no backup copies it.
    the small reserve   is only lent, to write a snapshot in, and only by half, in case it is not
                        given back. It is the file `reserve`, so it is there for a restart too.

They hold no data, so they bypass `Disk`. Without posix_fallocate (macOS) there are none.
Only this module's thread touches them and measures, since either can wait for the disk.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO

from amqp_server.persistence.checkpoint import unsaved_bytes
from amqp_server.persistence.store import Store
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.worker import Worker
from amqp_server.server.settings import Settings
from amqp_server.server.storage.storage import Storage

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
    def __init__(self, store: Store, storage: Storage, settings: Settings, worker: Worker) -> None:
        self.is_short = False
        self.has_errors = False  # writes fail
        self.on_measured: Callable[[], None] = lambda: None
        self._worker = worker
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
        checkpoints = storage.checkpoints
        checkpoints.before_start = self._lend_for_last_messages
        checkpoints.before_commit = self._lend_if_full
        checkpoints.when_done = self._take_back
        self._is_measuring = self._is_stopping = False
        self._note(self._tend_reserves(False, False, True))

    def measure(self) -> None:
        """Begin to, unless that is under way."""
        if not self._is_measuring:
            self._is_measuring = True
            state = self._is_failing(), self._is_failing() or bool(self._store.pager.write_error)
            may_take_small = not self._storage.checkpoints.is_running
            self._worker.submit(partial(self._tend_reserves, *state, may_take_small), self._note)

    def _is_failing(self) -> bool:
        return bool(self._storage.journal.write_error or self._storage.checkpoints.error)

    def _tend_reserves(self, gives_up_large: bool, is_short: bool, may_take_small: bool) -> int:
        """In the thread. Returns the free bytes, with those of the reserves."""
        if gives_up_large:
            self._large.release()
        if may_take_small:
            self._small.take()
        free_bytes = self._unreserved_bytes() + self._reserved_bytes()
        if not is_short and free_bytes >= self._needed_bytes():
            self._large.take()
        return free_bytes

    def _reserved_bytes(self) -> int:
        return self._large.held_bytes + self._small.held_bytes

    def _needed_bytes(self) -> int:
        return max(self.limit_bytes, self._large.size_bytes * 5 // 4)

    def _note(self, free_bytes: int) -> None:
        if self._is_stopping:
            return
        storage, pager = self._storage, self._store.pager
        self._is_measuring, self.free_bytes = False, free_bytes
        self.has_errors = self._is_failing() or pager.write_error is not None
        self.is_short = self.has_errors or free_bytes < self._needed_bytes()
        storage.checkpoints.free_bytes = free_bytes - self._reserved_bytes()
        storage.fit_journal_into(free_bytes // 8)  # a checkpoint may have to copy it
        was_running = storage.checkpoints.is_running
        if not (self._is_failing() and self._large.held_bytes):  # or it would fail again
            storage.tidy(self.is_short)
        has_room = free_bytes >= self._needed_bytes()
        if not was_running and (has_room or not storage.checkpoints.is_running):
            pager.write_error = None  # so that it tries again, though a failure ends a checkpoint
        self.on_measured()

    def _unreserved_bytes(self) -> int:
        """A disk that can't say, such as a network one that is away, counts as full meanwhile."""
        try:
            return self._store.disk.free_bytes()
        except OSError:
            return 0

    def _lend_for_last_messages(self) -> Future:
        """Give up the small reserve when few unsaved messages remain.

        A consumer may hold them until more arrive, which a full disk prevents.
        """
        has_failed = self._storage.checkpoints.error is not None
        if has_failed and 0 < unsaved_bytes(self._store) <= self._small.held_bytes // 4:
            return self._lend_if_full()
        return resolved()

    def _lend_if_full(self) -> Future:
        if not (self.is_short or self._is_failing()):
            return resolved()
        lent = Future()
        self._pause_journal(True)  # or it would take the room for good
        self._worker.submit(self._release_half_if_full, partial(self._on_lent, lent))
        return lent

    def _release_half_if_full(self) -> bool:
        """In the thread. Say whether any of the small reserve is lent."""
        if self._unreserved_bytes() < _SMALL_RESERVE_BYTES // 2:
            self._small.release(self._small.held_bytes // 2)
        return self._small.held_bytes < self._small.size_bytes

    def _on_lent(self, lent: Future, is_lent: bool) -> None:
        self._pause_journal(is_lent)
        lent.resolve()

    def _pause_journal(self, is_paused: bool) -> None:
        self._storage.journal.is_paused = is_paused

    def _take_back(self) -> None:
        if self._storage.journal.is_paused:
            self._worker.submit(self._small.take, lambda _: self._pause_journal(False))

    def stop(self) -> None:
        """Measure no more, and free the large reserve for the last checkpoints."""
        self._is_stopping = True
        self._worker.submit(self._large.close, lambda _: None)

    def close(self) -> None:
        """Call this once no checkpoint is running."""
        self._worker.stop()
        self._small.take()  # it may be lent just now
        self._small.close()
