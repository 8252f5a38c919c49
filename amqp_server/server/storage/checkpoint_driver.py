"""Make checkpoints: as a chore as far as they use the store, and then in a thread."""

# Compiled with mypyc.

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Final

from amqp_server.persistence.checkpoint import Checkpoint
from amqp_server.persistence.store import Store
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.future import Future, resolved
from amqp_server.runtime.scheduler import Scheduler
from amqp_server.runtime.worker import Worker
from amqp_server.server.storage.journal_driver import RETRY_MS, attempt

log: Final = logging.getLogger(__name__)


def _capturing(checkpoint: Checkpoint) -> Steps:
    for _ in checkpoint.catch_up():
        yield None
    checkpoint.capture()


class CheckpointDriver:
    def __init__(self, store: Store, scheduler: Scheduler, worker: Worker) -> None:
        self.is_running = False
        self.error: OSError | None = None
        self.free_bytes = store.disk.free_bytes()  # whoever watches the disk keeps it up to date
        self.before_start: Callable[[], Future] = resolved
        self.before_commit: Callable[[], Future] = resolved
        self.when_done: Callable[[], None] = lambda: None
        self._store = store
        self._scheduler = scheduler
        self._worker = worker
        self._snapshot_bytes = 0
        self._retry_ms = 0
        self._woken = resolved()

    def start_if_worth(self, size_bytes: int) -> None:
        """Begin one if that much can be reclaimed, and much more than the snapshot will take."""
        if self._store.reclaimable_bytes() >= max(size_bytes, 4 * self._snapshot_bytes):
            self.start()

    def start(self) -> None:
        """Unless one is running, or has just failed."""
        if not self.is_running and self._scheduler.now_ms >= self._retry_ms:
            self.is_running = True
            self._scheduler.chores.run(self._steps(), waits_for_disk=False)
            self.wake()

    def wake(self) -> None:
        """A read or a write has ended, which it may wait for."""
        self._woken.resolve()

    def _until_woken(self) -> Future:
        self._woken = Future()
        return self._woken

    def _steps(self) -> Steps:
        # Only between chores is it certain that no dead letter is between its two queues.
        yield self._until_woken()
        yield self.before_start()
        checkpoint = Checkpoint(self._store)
        try:
            for must_wait in checkpoint.prepare(self.free_bytes):
                yield self._until_woken() if must_wait else None
            yield self._scheduler.chores.run_between_atomic(_capturing(checkpoint))
            while not checkpoint.write_pages():
                yield self._until_woken()
        except OSError as error:
            self._on_done(checkpoint, error)
            return
        self.before_commit().when_ready(partial(self._commit, checkpoint))

    def _commit(self, checkpoint: Checkpoint) -> None:
        self._worker.submit(partial(attempt, checkpoint.commit), partial(self._on_done, checkpoint))

    def _on_done(self, checkpoint: Checkpoint, error: OSError | None) -> None:
        self.is_running = False
        if error is None:
            checkpoint.finish()
            self._snapshot_bytes = checkpoint.snapshot_bytes
            self._scheduler.note_syncs()
        else:
            checkpoint.abandon()
            self._retry_ms = self._scheduler.now_ms + RETRY_MS
            if self.error is None:
                log.error("cannot make a checkpoint, and will keep trying: %s", error)
        self.error = error
        self.when_done()
