"""Open a data directory: read the snapshot, replay the journal after it, and tidy up.

    format           a line that names the format version, twice, so that damage isn't taken for one
    lock             empty; see `disk.Directory`
    snapshot         see `snapshot`
    journal-N        see `journal_files`
    pages-N          see `page_files`
    stopped-cleanly  empty; present while no broker runs, if the last one saved exact flags
    stamp            in a cluster, a number that etcd has too; see the cluster's `rollback_guard`
    torn-*           bytes cut from the end of a journal file, kept for a person to look at
    damaged-*        the same for what a repair took out

Recovery can be interrupted anywhere and run again.
"""

import logging
import re
import secrets

import msgpack

from amqp_server.persistence import journal_files, page_files, snapshot
from amqp_server.persistence.copying import flag_redelivered
from amqp_server.persistence.disk import (
    Disk,
    numbered_name,
    numbers_named,
    read_file,
    read_part,
    replace_file,
    sync_file,
)
from amqp_server.persistence.errors import DamagedData, StorageError
from amqp_server.persistence.journal import Journal
from amqp_server.persistence.journal_scan import JournalScan, Stretch
from amqp_server.persistence.page_files import PageFiles
from amqp_server.persistence.pager import BUDGET_BYTES, Pager
from amqp_server.persistence.replay import replay
from amqp_server.persistence.snapshot import Snapshot
from amqp_server.persistence.store import Store

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FORMAT_NAME = "format"
CLEAN_NAME = "stopped-cleanly"
STAMP_NAME = "stamp"
_FORMAT_LINE = rb"amqp-server data format ([1-9]\d{0,8})\n"


def open_store(
    disk: Disk, budget_bytes: int = BUDGET_BYTES, page_file_bytes: int = page_files.FILE_BYTES
) -> Store:
    """Raises `StorageError` or `OSError` if the directory can't be used as it is."""
    if FORMAT_NAME not in disk.names():
        _initialise(disk)
    check_format(disk)
    saved = snapshot.read_snapshot(disk)
    store = load_snapshot(disk, saved, budget_bytes, page_file_bytes)
    saved.backlogs.clear()  # they are large, and the store has them now
    disk.sync()  # the snapshot must stay before what it replaces goes
    _delete_leftovers(store)
    scan = JournalScan(disk, saved)
    replay_journal(store, scan)
    for tail in scan.torn:
        _cut_torn_tail(disk, tail)
    for name in scan.names:
        sync_file(disk, name)
    if CLEAN_NAME in disk.names():
        disk.delete(CLEAN_NAME)
    else:
        distrust_flags(store)
    disk.sync()
    return store


def _initialise(disk: Disk) -> None:
    if numbers_named(disk, journal_files.PREFIX) or numbers_named(disk, page_files.PREFIX):
        raise DamagedData(FORMAT_NAME, 0, "the file is missing")
    if snapshot.NAME not in disk.names():
        snapshot.write_snapshot(disk, Snapshot(secrets.randbits(62), 1, 1, 1, {}, []))
    snapshot.read_snapshot(disk)  # if it is someone else's file, stop here
    write_format(disk)


def write_format(disk: Disk) -> None:
    replace_file(disk, FORMAT_NAME, 2 * (b"amqp-server data format %d\n" % FORMAT_VERSION))


def check_format(disk: Disk) -> None:
    if FORMAT_NAME not in disk.names():
        raise DamagedData(FORMAT_NAME, 0, "the file is missing")
    content = read_file(disk, FORMAT_NAME)
    version = min(map(int, re.findall(_FORMAT_LINE, content)), default=0)
    if version > FORMAT_VERSION:
        raise StorageError(
            f"it has data format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade amqp-server"
        )
    if not re.fullmatch(rb"(%s)\1?" % _FORMAT_LINE, content):
        raise DamagedData(FORMAT_NAME, 0, "it doesn't name one format version")


def load_snapshot(
    disk: Disk, saved: Snapshot, budget_bytes: int, page_file_bytes: int = page_files.FILE_BYTES
) -> Store:
    journal = Journal(saved.salt, saved.journal_file, saved.next_batch)
    store = Store(disk, journal, Pager(PageFiles(disk, page_file_bytes), budget_bytes))
    store.next_backlog = saved.next_backlog
    due_times_hold = snapshot.pop_voucher(saved)
    store.packed_definitions = saved.definitions
    for packed in saved.backlogs:
        id, *fields = msgpack.unpackb(packed)
        snapshot.restore_backlog(store.add_backlog(id, True), fields, due_times_hold)
    return store


def named_page_files(store: Store) -> set[int]:
    pages = (page for backlog in store.backlogs.values() for page in backlog.pages.values())
    return {extent.file for page in pages for extent in page.extents}


def _delete_leftovers(store: Store) -> None:
    """Delete the journal before the snapshot, and the page files that it doesn't name."""
    files = store.pager.files
    named = named_page_files(store)
    if missing := named - files.sizes.keys():
        raise DamagedData(page_files.file_name(min(missing)), 0, "the file is missing")
    for number in files.sizes.keys() - named:
        store.disk.delete(page_files.file_name(number))
        files.forget(number)
    files.synced_sizes = dict(files.sizes)
    for number in numbers_named(store.disk, journal_files.PREFIX):
        if number < store.journal.file_number:
            store.disk.delete(numbered_name(journal_files.PREFIX, number))


def replay_journal(store: Store, scan: JournalScan, past_damage: bool = False) -> None:
    journal = store.journal
    for batch in scan.batches():
        if scan.damaged and not past_damage:
            raise scan.damaged[0].as_error()
        replay(store, batch.payload)
        journal.sealed = False
    journal.records.number = scan.next_batch
    journal.mark_synced(scan.next_batch - 1)
    journal.size_bytes = scan.size_bytes
    journal.file_number = scan.next_file


def _cut_torn_tail(disk: Disk, tail: Stretch) -> None:
    name, offset, aside = tail.name, tail.offset, f"torn-{tail.name}-{tail.offset}"
    log.warning("%s ends in an unfinished write at offset %d; moving it to %s", name, offset, aside)
    try:
        replace_file(disk, aside, read_part(disk, name, offset, tail.size_bytes))
    except OSError as error:
        log.warning("cannot write %s: %s", aside, error.strerror)
        return
    file = disk.open(name)
    file.truncate(offset)
    file.close()


def distrust_flags(store: Store) -> None:
    """Deliveries aren't recorded, so after a crash any message may have had one."""
    for backlog in store.backlogs.values():
        flag_redelivered(backlog)
    store.pager.freed_bytes = sum(store.pager.files.sizes.values())  # transient messages are gone
