"""Read all that a stopped broker has stored, name what is damaged, and save the rest.

The unit of loss is what one checksum covers: a batch of the journal, or an extent.
"""

import errno
import sys
from collections import Counter

from xxhash import xxh32_hexdigest

from amqp_server.persistence import page_files, recovery, snapshot
from amqp_server.persistence.backlog import Backlog
from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.disk import Disk, read_file, read_part, replace_file
from amqp_server.persistence.errors import DamagedData, StorageError
from amqp_server.persistence.invariants import BacklogCheck
from amqp_server.persistence.journal_scan import JournalScan, Stretch
from amqp_server.persistence.message import Message
from amqp_server.persistence.page import GONE, Extent, Page
from amqp_server.persistence.pager import unpack_messages


class Inspection:
    """Making one changes no file. Its `store` holds what is intact, and may be changed.

    Raises `StorageError` for a newer format, and if there is no snapshot to start from.
    """

    def __init__(self, disk: Disk) -> None:
        self.damaged: list[Stretch] = []
        self.lost: Counter[int] = Counter()  # messages in damaged extents, by backlog
        self.broken: list[tuple[int, str]] = []  # invariants, by backlog; see `invariants`
        self._disk = disk
        self._check_format()
        saved = snapshot.read_snapshot(disk)
        self._check_snapshot()
        self.store = recovery.load_snapshot(disk, saved, sys.maxsize)  # so nothing is paged out
        self._missing = recovery.named_page_files(self.store) - self.store.pager.files.sizes.keys()
        for number in sorted(self._missing):
            self.damaged.append(Stretch(page_files.file_name(number), 0, 0, "the file is missing"))
        self.journal = JournalScan(disk, saved)
        recovery.replay_journal(self.store, self.journal, past_damage=True)
        self.damaged += self.journal.damaged
        for backlog in self.store.backlogs.values():
            self._check_backlog(backlog)
        self._found_backlogs = set(self.store.backlogs)
        self.store.pager.reads.close()

    def _check_format(self) -> None:
        if not {recovery.FORMAT_NAME, snapshot.NAME} & set(self._disk.names()):
            raise StorageError("it holds no data of amqp-server")
        try:
            recovery.check_format(self._disk)
        except DamagedData as error:
            self.damaged.append(Stretch(error.name, 0, 1024, error.problem))

    def _check_snapshot(self) -> None:
        data = read_file(self._disk, snapshot.NAME)
        half = len(data) // 2
        for offset in {0, half} - snapshot.good_copies(data).keys():
            self.damaged.append(Stretch(snapshot.NAME, offset, half, "one of two copies is bad"))

    def _check_backlog(self, backlog: Backlog) -> None:
        failures: list[tuple[Page, Extent, str]] = []

        def read(_: Backlog, page: Page, extent: Extent) -> list[Message | None] | None:
            try:
                return unpack_messages(self.store.pager.files.read_now(extent))
            except DamagedData as error:
                failures.append((page, extent, error.problem))
                return None

        check = BacklogCheck(backlog, read, exact_sizes=not self.journal.damaged)
        self.broken += [(backlog.id, problem) for problem in check.problems]
        check.mend()
        for failure in failures:
            self._drop(backlog, *failure)

    def _drop(self, backlog: Backlog, page: Page, extent: Extent, problem: str) -> None:
        if extent.file not in self._missing:
            name = page_files.file_name(extent.file)
            self.damaged.append(Stretch(name, extent.offset, extent.size_bytes, problem))
        for slot in range(extent.first, extent.end):
            if page.states[slot] != GONE:
                backlog.erase(page, slot)
                self.lost[backlog.id] += 1

    def has_lost(self) -> bool:
        """Whether `store` may lack messages that the directory had."""
        made_again = self.store.backlogs.keys() - self._found_backlogs
        return bool(self.lost or self.journal.damaged or made_again)

    def repair(self) -> list[str]:
        """Make `store` the directory's content, and name the files that keep the bad bytes.

        It can be interrupted anywhere and run again.
        """
        kept = [name for each in self.damaged + self.journal.torn if (name := self._keep(each))]
        if self.has_lost() and recovery.STAMP_NAME in self._disk.names():
            self._disk.delete(recovery.STAMP_NAME)  # so its cluster stops relying on these copies
            self._disk.sync()
        if recovery.CLEAN_NAME not in self._disk.names():
            recovery.distrust_flags(self.store)
        close_store(self.store)
        recovery.write_format(self._disk)
        return kept

    def _keep(self, stretch: Stretch) -> str | None:
        try:
            data = read_part(self._disk, stretch.name, stretch.offset, stretch.size_bytes)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO):
                return None
            raise  # such as a wrong owner, which is no reason to give up messages
        if not data:
            return None
        name = f"damaged-{stretch.name}-{stretch.offset}-{xxh32_hexdigest(data)}"
        replace_file(self._disk, name, data)
        return name
