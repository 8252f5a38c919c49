"""Decide when a batch of the journal is cut, and have a thread write it."""

# Compiled with mypyc.

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.journal_files import Batch, JournalWriter
from amqp_server.persistence.store import Store
from amqp_server.runtime.loop import Loop
from amqp_server.runtime.scheduler import Timer
from amqp_server.runtime.worker import Worker

log: Final = logging.getLogger(__name__)

_SETTLEMENT_DELAY_MS: Final = 5  # acks alone don't occupy the disk just as a publish may need it
_SEAL_DELAY_MS: Final = 100
RETRY_MS: Final = 500


def attempt(action: Callable[[], None]) -> OSError | None:
    try:
        action()
    except OSError as error:
        return error
    return None


class JournalDriver:
    def __init__(self, store: Store, loop: Loop, worker: Worker) -> None:
        self.write_error: OSError | None = None
        self.is_paused = False
        self.sync_ms = 0.0  # a moving average
        self.last_write_ms = loop.scheduler.now_ms
        self._journal = store.journal
        self._scheduler = loop.scheduler
        self._writer = JournalWriter(store.disk)
        self._worker = worker
        self._is_writing = False
        self._started_s = 0.0
        self._retry_ms = 0
        self._later = Timer(loop.scheduler, self._on_timer)

    def step(self) -> None:
        now_ms = self._scheduler.now_ms
        if self._is_writing or self.is_paused or now_ms < self._retry_ms:
            return
        batch = self._journal.next_batch()
        if batch is not None:
            self._is_writing = True
            self._started_s = time.perf_counter()
            write = partial(attempt, partial(self._writer.write, batch))
            self._worker.submit(write, partial(self._on_written, batch))
            return
        self.write_error = None  # if there was one, a snapshot has stored that batch since
        if self._journal.records.size_bytes:
            self._later.set_by(now_ms + _SETTLEMENT_DELAY_MS)
        elif not self._journal.sealed:
            self._later.set_by(self.last_write_ms + _SEAL_DELAY_MS)

    def _on_timer(self) -> None:
        """If something has been written since it was set, `step` sets it anew."""
        journal, idle_ms = self._journal, self._scheduler.now_ms - self.last_write_ms
        if self._is_writing or journal.is_held_open or idle_ms < _SETTLEMENT_DELAY_MS:
            return
        if journal.records.size_bytes:
            journal.records.urgent = True
        elif not journal.sealed and idle_ms >= _SEAL_DELAY_MS:
            journal.cut()

    def _on_written(self, batch: Batch, error: OSError | None) -> None:
        self._is_writing = False
        if error is not None and self.write_error is None:
            log.error("cannot write the journal, so confirms wait: %s", error)
        self.write_error = error
        if error is None:
            self.sync_ms += ((time.perf_counter() - self._started_s) * 1000 - self.sync_ms) / 8
            self.last_write_ms = self._scheduler.now_ms
            self._journal.mark_synced(batch.number)
            self._scheduler.note_syncs()
        else:
            self._retry_ms = self._scheduler.now_ms + RETRY_MS
            self._later.set(self._retry_ms)

    def close(self) -> None:
        self._writer.close()
