"""Decide when the journal is written and a checkpoint is made, and run both in their threads."""

# Compiled with mypyc.

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final

from amqp_server.persistence.checkpoint import Checkpoint, close_store
from amqp_server.persistence.journal_files import Batch, JournalWriter
from amqp_server.persistence.store import Store
from amqp_server.runtime.loop import Loop, Mailbox
from amqp_server.runtime.scheduler import Timer
from amqp_server.runtime.worker import Worker

log: Final = logging.getLogger(__name__)

CHECKPOINT_BYTES: Final = 64 * 1024 * 1024
_IDLE_CHECKPOINT_BYTES: Final = 1024 * 1024
_IDLE_MS: Final = 1000
_SETTLEMENT_DELAY_MS: Final = 5  # acks alone don't occupy the disk just as a publish may need it
_SEAL_DELAY_MS: Final = 100
_RETRY_MS: Final = 500


def _attempt(action: Callable[[], None]) -> OSError | None:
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
            write = partial(_attempt, partial(self._writer.write, batch))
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
            self._retry_ms = self._scheduler.now_ms + _RETRY_MS
            self._later.set(self._retry_ms)

    def close(self) -> None:
        self._worker.stop()
        self._writer.close()


class CheckpointDriver:
    def __init__(self, store: Store, loop: Loop, worker: Worker) -> None:
        self.error: OSError | None = None
        self.before_start: Callable[[], None] = lambda: None
        self.before_commit: Callable[[], None] = lambda: None
        self.when_done: Callable[[], None] = lambda: None
        self._store = store
        self._scheduler = loop.scheduler
        self._worker = worker
        self._checkpoint: Checkpoint | None = None
        self._steps: Iterator[None] = iter(())
        self._snapshot_bytes = 0
        self._retry_ms = 0
        self._next_step = Timer(loop.scheduler, self._step)

    def is_running(self) -> bool:
        return self._checkpoint is not None

    def start_if_worth(self, size_bytes: int) -> None:
        """Begin one if that much can be reclaimed, and much more than the snapshot will take."""
        if self._store.reclaimable_bytes() >= max(size_bytes, 4 * self._snapshot_bytes):
            self.start()

    def start(self) -> None:
        """Unless one is running, or has just failed."""
        if self._checkpoint is None and self._scheduler.now_ms >= self._retry_ms:
            self.before_start()
            self._checkpoint = Checkpoint(self._store)
            self._steps = self._checkpoint.prepare()
            self._next_step.set_after(0)

    def _step(self) -> None:
        error = _attempt(self._advance)
        if error is not None:
            self._on_done(error)

    def _advance(self) -> None:
        checkpoint = self._checkpoint
        assert checkpoint is not None
        for _ in self._steps:
            self._next_step.set_after(0)
            return
        if self._store.journal.is_held_open:
            self._next_step.set_after(1)
            return
        self._scheduler.settle()  # a dead letter must not be between its two queues
        checkpoint.capture()
        self.before_commit()
        self._worker.submit(partial(_attempt, checkpoint.commit), self._on_done)

    def _on_done(self, error: OSError | None) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        assert checkpoint is not None
        if error is None:
            checkpoint.finish()
            self._snapshot_bytes = checkpoint.snapshot_bytes
            self._scheduler.note_syncs()
        else:
            self._retry_ms = self._scheduler.now_ms + _RETRY_MS
            if self.error is None:
                log.error("cannot make a checkpoint, and will keep trying: %s", error)
        self.error = error
        self.when_done()

    def close(self) -> None:
        self._worker.stop()


class Storage:
    def __init__(
        self, store: Store, loop: Loop, make_worker: Callable[[str, Mailbox], Worker] = Worker
    ) -> None:
        self.journal = JournalDriver(store, loop, make_worker("journal", loop.mailbox))
        self._checkpoint_bytes = CHECKPOINT_BYTES
        self.checkpoints = CheckpointDriver(store, loop, make_worker("checkpoint", loop.mailbox))
        self._store = store
        self._scheduler = loop.scheduler

    def step(self) -> None:
        """Call this at the end of each turn's work."""
        self.journal.step()
        self._store.pager.relieve()
        self.checkpoints.start_if_worth(self._checkpoint_bytes)

    def fit_journal_into(self, size_bytes: int) -> None:
        self._checkpoint_bytes = max(_IDLE_CHECKPOINT_BYTES, min(size_bytes, CHECKPOINT_BYTES))

    def tidy(self, is_short_of_disk: bool) -> None:
        """Call this now and then, to give back disk that a busy broker wouldn't bother with."""
        is_idle = self._scheduler.now_ms >= self.journal.last_write_ms + _IDLE_MS
        if self.journal.write_error is not None or self.checkpoints.error is not None:
            self.checkpoints.start()  # a snapshot may fit where the journal doesn't
        elif is_idle or is_short_of_disk:
            self.checkpoints.start_if_worth(_IDLE_CHECKPOINT_BYTES)

    def is_settled(self) -> bool:
        """Whether both threads are idle, with nothing left that they could do."""
        journal = self._store.journal
        is_written = journal.synced >= journal.position() or self.journal.write_error is not None
        return is_written and not (journal.is_held_open or self.checkpoints.is_running())

    def close(self) -> None:
        self.journal.close()
        self.checkpoints.close()
        error = _attempt(partial(close_store, self._store))
        if error is not None:
            log.error("cannot save a last snapshot, so the next start replays: %s", error)
