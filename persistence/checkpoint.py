"""Replace the journal with a snapshot, and give back the disk that nothing needs.

1. `prepare`, a little each turn: copy out of sparse page files. Then pack each page for the
   snapshot, after saving its durable messages, and pack again those that have changed meanwhile.
2. `catch_up`, and at once `capture`: pack the last that have changed, and start a new journal file.
3. `commit`, in a thread and once its pages are written: sync the page files, replace the
   snapshot, and only then delete.
4. `finish`: tell the store.

An `OSError` in any step, such as a full disk, abandons the checkpoint and loses nothing.
"""

from collections.abc import Iterator

from amqp_server.persistence import garbage, journal_files, page_files
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.disk import numbered_name, numbers_named, replace_file, sync_file
from amqp_server.persistence.errors import DamagedData, Unreadable
from amqp_server.persistence.page import Extent, Page
from amqp_server.persistence.page_reads import MAX_AHEAD
from amqp_server.persistence.pager import MAX_WAITING_BYTES
from amqp_server.persistence.recovery import CLEAN_NAME
from amqp_server.persistence.snapshot import PackedBacklogs, Snapshot
from amqp_server.persistence.store import Store

_ROUNDS = 3  # of packing what has changed; under traffic, something always has

# Each item is a place to be interrupted. True means that it waits for a read or a write to end.
Pauses = Iterator[bool]


def unsaved_bytes(store: Store) -> int:
    """About how much a checkpoint must write to page files."""
    pages = [page for page in store.pager.pages if page.durable]
    messages = (page.in_memory(slot) for page in pages for slot in range(page.saved, page.count))
    return sum(message.memory_bytes for message in messages if message is not None)


class Checkpoint:
    def __init__(self, store: Store) -> None:
        self.snapshot_bytes = 0
        self._store = store
        self._pager = store.pager
        self._files = store.pager.files
        self._failed_writes = store.pager.failed_writes
        self._packed = PackedBacklogs()
        self._is_capturing = False
        self._next_backlog = 0  # the first that isn't packed yet
        self._used_files: set[int] = set()
        self._named_files: set[int] = set()  # by the snapshot, which has no transient messages

    def prepare(self, free_bytes: int) -> Pauses:
        """On a full disk, copying would keep it from deleting what is dead already."""
        yield from self._compact(free_bytes // 2)
        yield from self._pack_all()
        for _ in range(_ROUNDS):
            yield from self._pack_changes()
        self._require_no_failure()

    def catch_up(self) -> Pauses:
        """Pack what has changed since `prepare`. From here on it waits for no disk."""
        self._is_capturing = True
        for _ in range(_ROUNDS):
            yield from self._pack_changes()

    def _backlogs(self) -> Iterator[Backlog]:
        """Those that there are now, as long as they last."""
        return filter(None, map(self._store.backlogs.get, list(self._store.backlogs)))

    def _compact(self, room_bytes: int) -> Pauses:
        pages: list[Page] = []
        live_bytes: dict[int, int] = {}
        for backlog in self._backlogs():
            for page in list(backlog.pages.values()):
                if page.extents:
                    pages.append(page)
                    garbage.survey(page, live_bytes)
                    yield False
            yield False
        slack_bytes = self._files.file_bytes // 16  # waste that isn't worth copying for
        sparse = garbage.sparse_files(self._files.sizes, live_bytes, slack_bytes, room_bytes)
        for number in sparse:
            self._files.retire(number)
        extents: list[tuple[Page, Extent]] = []
        for page in pages if sparse else ():
            extents += [(page, extent) for extent in page.extents if extent.file in sparse]
            yield False
        for at, (page, extent) in enumerate(extents):
            while extent.file in sparse and page.needs(extent) and not self._copy(page, extent):
                read = self._pager.reads.find(extent)
                if read is None or read.has_failed():
                    sparse.discard(extent.file)  # it has to stay, so a later checkpoint tries again
                    break
                for later in extents[at + 1 : at + MAX_AHEAD]:
                    self._pager.reads.read_ahead(*later)
                yield True
            yield from self._keep_pace()

    def _copy(self, page: Page, extent: Extent) -> bool:
        """False if it can't be read now."""
        try:
            self._pager.rewrite(page, extent)
        except DamagedData:
            pass  # it stays, for a repair to find
        except Unreadable:
            return False
        return True

    def _keep_pace(self) -> Pauses:
        yield False
        if self._is_capturing:
            return
        while self._files.waiting_bytes >= MAX_WAITING_BYTES:
            self._require_no_failure()
            self._files.flush()
            yield self._files.is_writing
        self._require_no_failure()

    def _require_no_failure(self) -> None:
        """After a failed write, some of the extents that it has packed may be gone."""
        if self._pager.failed_writes != self._failed_writes:
            raise self._pager.last_write_error

    def _pack_all(self) -> Pauses:
        self._pager.changed = []
        self._freed_bytes = self._pager.freed_bytes
        self._next_backlog = self._store.next_backlog
        for backlog in self._backlogs():
            self._packed.note_backlog(backlog)
            for page in list(backlog.pages.values()):
                yield from self._pack(page)
            yield False

    def _pack_changes(self) -> Pauses:
        ids = range(self._next_backlog, self._store.next_backlog)
        self._next_backlog = ids.stop
        for backlog in filter(None, map(self._store.backlogs.get, ids)):
            self._packed.note_backlog(backlog)
            yield False
        changed, self._pager.changed = self._pager.changed, []
        for page in changed or []:
            yield from self._pack(page)

    def _pack(self, page: Page) -> Pauses:
        """Its backlog's totals change only when one of its pages does."""
        while page.durable and page.saved < page.count and page.listed:
            self._pager.save_next(page)
            yield from self._keep_pace()
        backlog = self._store.backlogs.get(page.backlog_id)
        if backlog is not None:
            files = garbage.files_of(page)
            self._used_files |= files
            if page.durable:
                self._named_files |= files
            self._packed.note_page(backlog, page)
            page.is_packed = True
        yield False

    def capture(self) -> None:
        """Call this when no change to the store is half done."""
        store, journal, files = self._store, self._store.journal, self._files
        self._is_capturing = True
        sum(self._pack_changes())
        self._pager.changed = None
        sizes = {number: files.sizes[number] for number in self._named_files}
        self._unsynced = {n: size for n, size in sizes.items() if files.synced_sizes.get(n) != size}
        self._unused = files.sizes.keys() - self._used_files
        for number in self._unused:
            files.retire(number)
            self._pager.reads.close_file(number)
        self._last_write = next(reversed(files.unwritten), None)

        journal.start_file()
        self._journal_bytes = journal.size_bytes
        self._backlog_ids = list(store.backlogs)
        self._snapshot = Snapshot(
            journal.salt,
            journal.file_number,
            journal.records.number,
            store.next_backlog,
            store.packed_definitions.copy(),
            [],
        )

    def write_pages(self) -> bool:
        """Have the extents that it has captured written, and say whether they are."""
        self._files.flush()
        self._require_no_failure()
        return self._last_write not in self._files.unwritten

    def commit(self) -> None:
        """Touches only the disk, so the store may be in use meanwhile."""
        disk = self._store.disk
        for number in self._unsynced:
            sync_file(disk, page_files.file_name(number))
        if self._unsynced:
            disk.sync()
        self.snapshot_bytes = self._packed.write(disk, self._snapshot, self._backlog_ids)
        for number in numbers_named(disk, journal_files.PREFIX):
            if number < self._snapshot.journal_file:
                disk.delete(numbered_name(journal_files.PREFIX, number))
        for number in self._unused:
            disk.delete(page_files.file_name(number))

    def finish(self) -> None:
        self._files.synced_sizes.update(self._unsynced)
        for number in self._unused:
            self._files.forget(number)
            self._pager.reads.close_file(number)
        self._store.journal.mark_synced(self._snapshot.next_batch - 1)
        self._store.journal.size_bytes -= self._journal_bytes
        self._pager.freed_bytes -= self._freed_bytes

    def abandon(self) -> None:
        self._pager.changed = None


def make_checkpoint(store: Store, free_bytes: int) -> None:
    """All at once, for a store that no thread uses. Nothing is copied unless that much is free."""
    checkpoint = Checkpoint(store)
    try:
        sum(checkpoint.prepare(free_bytes))
        checkpoint.capture()
        checkpoint.write_pages()
        checkpoint.commit()
        checkpoint.finish()
    finally:
        checkpoint.abandon()


def close_store(store: Store) -> None:
    """Save the exact state, once no thread uses the store and no message is out."""
    try:
        make_checkpoint(store, 0)
        replace_file(store.disk, CLEAN_NAME, b"")
    finally:
        store.pager.reads.close()
