"""Give a store its threads, so that no turn waits for the disk.

journal      one, for its writes and syncs
pages        one, for writing extents
reads        as many as there are reads of extents under way
checkpoint   one, for syncing page files, writing the snapshot and deleting
"""

# Compiled with mypyc.

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.page_files import at_once
from amqp_server.persistence.page_reads import MAX_READS
from amqp_server.persistence.store import Store
from amqp_server.runtime.chores import Steps
from amqp_server.runtime.loop import Loop, Mailbox
from amqp_server.runtime.scheduler import Timer
from amqp_server.runtime.worker import Worker
from amqp_server.server.storage.checkpoint_driver import CheckpointDriver
from amqp_server.server.storage.journal_driver import JournalDriver, attempt

log: Final = logging.getLogger(__name__)

CHECKPOINT_BYTES: Final = 64 * 1024 * 1024
_IDLE_CHECKPOINT_BYTES: Final = 1024 * 1024
_IDLE_MS: Final = 1000
_SWEEP_MS: Final = 1000


def _free(objects: list[object]) -> Steps:
    while objects:
        objects.pop()
        yield None


class Storage:
    def __init__(
        self, store: Store, loop: Loop, make_worker: Callable[[str, Mailbox, int], Worker] = Worker
    ) -> None:
        threads = {"journal": 1, "pages": 1, "reads": MAX_READS, "checkpoint": 1}
        self._workers = {name: make_worker(name, loop.mailbox, n) for name, n in threads.items()}
        self.journal = JournalDriver(store, loop, self._workers["journal"])
        self.checkpoints = CheckpointDriver(store, loop.scheduler, self._workers["checkpoint"])
        self._checkpoint_bytes = CHECKPOINT_BYTES
        self._store = store
        self._scheduler = loop.scheduler
        self._swept_ms = 0
        self._another_turn = Timer(loop.scheduler, lambda: None)
        pager = store.pager
        pager.files.submit = partial(self._submit, self._workers["pages"])
        pager.reads.submit = partial(self._submit, self._workers["reads"])
        pager.on_mass_removal = self._free_soon

    def _submit(self, worker: Worker, task: Callable[[], Any], done: Callable[[Any], None]) -> None:
        worker.submit(task, partial(self._on_done, done))

    def _on_done(self, done: Callable[[Any], None], result: object) -> None:
        done(result)
        self.checkpoints.wake()

    def _free_soon(self, objects: list[object]) -> None:
        if len(objects) > 1:
            self._scheduler.chores.run(_free(objects))

    def step(self) -> None:
        """Call this at the end of each turn's work."""
        store = self._store
        store.journal.pack_ahead()
        self.journal.step()
        if store.pager.relieve():
            self._another_turn.set_by(self._scheduler.now_ms)
        self._scheduler.note_relief()
        self.checkpoints.start_if_worth(self._checkpoint_bytes)

    def fit_journal_into(self, size_bytes: int) -> None:
        self._checkpoint_bytes = max(_IDLE_CHECKPOINT_BYTES, min(size_bytes, CHECKPOINT_BYTES))

    def tidy(self, is_short_of_disk: bool) -> None:
        """Call this now and then, to give back what a busy broker wouldn't bother with."""
        now_ms = self._scheduler.now_ms
        if now_ms >= self._swept_ms + _SWEEP_MS:
            self._swept_ms = now_ms
            self._store.pager.reads.sweep()
        is_idle = now_ms >= self.journal.last_write_ms + _IDLE_MS
        if self.journal.write_error is not None or self.checkpoints.error is not None:
            self.checkpoints.start()  # a snapshot may fit where the journal doesn't
        elif is_idle or is_short_of_disk:
            self.checkpoints.start_if_worth(_IDLE_CHECKPOINT_BYTES)

    def is_settled(self) -> bool:
        """Whether the threads that write are idle, with nothing left that they could do."""
        journal = self._store.journal
        is_written = journal.synced >= journal.position() or self.journal.write_error is not None
        is_busy = self.checkpoints.is_running or self._store.pager.files.is_writing
        return is_written and not (is_busy or journal.is_held_open)

    def close(self) -> None:
        """Call this once it is settled."""
        pager = self._store.pager
        pager.files.submit = pager.reads.submit = at_once
        for worker in self._workers.values():
            worker.stop()
        self.journal.close()
        self._scheduler.settle()
        error = attempt(partial(close_store, self._store))
        if error is not None:
            log.error("cannot save a last snapshot, so the next start replays: %s", error)
