"""Replace the journal with a snapshot, and give back the disk that nothing needs.

1. `prepare`, a little each turn: copy out of sparse page files, and save durable messages that
   are only in the journal.
2. `capture`, within one turn: save the rest, start a new journal file, describe the store.
3. `commit`, in a thread: sync the page files, replace the snapshot, and only then delete.
4. `finish`: tell the store.

An `OSError` in any step, such as a full disk, abandons the checkpoint and loses nothing.
"""

from collections.abc import Iterator

import msgpack

from amqp_server.persistence import garbage, journal_files, page_files
from amqp_server.persistence.disk import numbered_name, numbers_named, replace_file, sync_file
from amqp_server.persistence.errors import DamagedData, Unreadable
from amqp_server.persistence.page import Extent, Page
from amqp_server.persistence.recovery import CLEAN_NAME
from amqp_server.persistence.snapshot import (
    Snapshot,
    pack_backlog,
    vouch_for_due_times,
    write_snapshot,
)
from amqp_server.persistence.store import Store

_STEP_PAGES = 500


def unsaved_bytes(store: Store) -> int:
    """About how much a checkpoint must write to page files."""
    pages = [page for page in store.pager.pages if page.durable]
    messages = (page.in_memory(slot) for page in pages for slot in range(page.saved, page.count))
    return sum(message.memory_bytes for message in messages if message is not None)


class Checkpoint:
    def __init__(self, store: Store) -> None:
        self.snapshot_bytes = 0
        self._store = store
        self._files = store.pager.files
        self._slack_bytes = self._files.file_bytes // 16  # waste that isn't worth copying for
        self._step_bytes = self._files.file_bytes // 32

    def prepare(self) -> Iterator[None]:
        """Yields after each short step."""
        written_bytes = 0
        for work in self._compact(), self._save():
            for step_bytes in work:
                written_bytes += step_bytes
                if written_bytes >= self._step_bytes:
                    written_bytes = 0
                    yield

    def _pages_on_disk(self) -> list[Page]:
        backlogs = self._store.backlogs.values()
        return [page for backlog in backlogs for page in backlog.pages.values() if page.extents]

    def _compact(self) -> Iterator[int]:
        pages = self._pages_on_disk()
        live_bytes: dict[int, int] = {}
        for at in range(0, len(pages), _STEP_PAGES):
            garbage.survey(pages[at : at + _STEP_PAGES], live_bytes)
            yield self._step_bytes
        # On a full disk, copying would keep this checkpoint from deleting what is dead already.
        room_bytes = self._store.disk.free_bytes() // 2
        sparse = garbage.sparse_files(self._files.sizes, live_bytes, self._slack_bytes, room_bytes)
        for number in sparse:
            self._files.retire(number)
        for page in pages if sparse else ():
            for extent in [extent for extent in page.extents if extent.file in sparse]:
                if page.live_in(extent) and extent.file in sparse:
                    self._copy(page, extent, sparse)
                    yield extent.size_bytes
            yield self._step_bytes // _STEP_PAGES

    def _copy(self, page: Page, extent: Extent, sparse: set[int]) -> None:
        try:
            self._store.pager.rewrite(page, extent)
        except DamagedData:
            pass  # it stays, for a repair to find
        except Unreadable as error:
            sparse.discard(extent.file)  # the file has to stay, so a later checkpoint tries again
            for backlog in self._store.backlogs.values():
                if backlog.pages.get(page.number) is page:
                    backlog.stall(page, extent, error)

    def _save(self) -> Iterator[int]:
        for page in list(self._store.pager.pages):
            while page.durable and page.saved < page.count:
                yield self._store.pager.save_next(page)

    def capture(self) -> None:
        store, journal = self._store, self._store.journal
        sum(self._save())
        live_bytes: dict[int, int] = {}
        pages = self._pages_on_disk()
        garbage.survey([page for page in pages if page.durable], live_bytes)
        sizes = self._files.sizes
        self._unsynced = {n: sizes[n] for n in live_bytes if self._is_unsynced(n)}
        garbage.survey([page for page in pages if not page.durable], live_bytes)
        self._unused = sizes.keys() - live_bytes.keys()
        for number in self._unused:
            self._files.retire(number)

        journal.start_file()
        self._journal_bytes, self._freed_bytes = journal.size_bytes, store.pager.freed_bytes
        packer = msgpack.Packer()
        self._snapshot = Snapshot(
            journal.salt,
            journal.file_number,
            journal.records.number,
            store.next_backlog,
            store.packed_definitions.copy(),
            [pack_backlog(each, packer) for each in store.backlogs.values() if each.durable],
        )
        vouch_for_due_times(self._snapshot)
        definitions_bytes = 64 * len(store.packed_definitions)
        self.snapshot_bytes = sum(map(len, self._snapshot.backlogs)) + definitions_bytes

    def _is_unsynced(self, number: int) -> bool:
        return self._files.synced_sizes.get(number) != self._files.sizes[number]

    def commit(self) -> None:
        """Touches only the disk, so the store may be in use meanwhile."""
        disk = self._store.disk
        for number in self._unsynced:
            sync_file(disk, page_files.file_name(number))
        if self._unsynced:
            disk.sync()
        write_snapshot(disk, self._snapshot)
        for number in numbers_named(disk, journal_files.PREFIX):
            if number < self._snapshot.journal_file:
                disk.delete(numbered_name(journal_files.PREFIX, number))
        for number in self._unused:
            disk.delete(page_files.file_name(number))

    def finish(self) -> None:
        self._files.synced_sizes.update(self._unsynced)
        for number in self._unused:
            self._files.forget(number)
        self._store.journal.mark_synced(self._snapshot.next_batch - 1)
        self._store.journal.size_bytes -= self._journal_bytes
        self._store.pager.freed_bytes -= self._freed_bytes


def close_store(store: Store) -> None:
    """Save the exact state, once no thread uses the store and no message is out."""
    try:
        checkpoint = Checkpoint(store)
        checkpoint.capture()
        checkpoint.commit()
        checkpoint.finish()
        replace_file(store.disk, CLEAN_NAME, b"")
    finally:
        store.pager.files.close()
