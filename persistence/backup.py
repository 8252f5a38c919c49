"""Copy a data directory that a broker may be using, without that broker's help.

Extents and batches never change once written, and files go only after a new snapshot has replaced
the one that needs them. So if the snapshot is the same before and after we open its page files
and read its journal, we hold one moment's state, however long the copying then takes.

A backup has no stamp, which is how a cluster knows that it may lack later messages.
"""

from contextlib import ExitStack, closing

from amqp_server.persistence import journal_files, page_files, recovery, snapshot
from amqp_server.persistence.disk import Disk, File, numbered_name, replace_file
from amqp_server.persistence.errors import StorageError
from amqp_server.persistence.journal_scan import JournalScan

_ATTEMPTS = 20
_CHUNK_BYTES = 1024 * 1024


class _Moment:
    """Raises `StorageError` or `FileNotFoundError` also if the broker got in its way."""

    def __init__(self, source: Disk, open_files: ExitStack) -> None:
        self.saved = snapshot.read_snapshot(source)
        self.page_files: dict[str, tuple[File, int]] = {}
        for number, end in snapshot.page_file_ends(self.saved).items():
            name = page_files.file_name(number)
            self.page_files[name] = open_files.enter_context(closing(source.open(name))), end
        journal = JournalScan(source, self.saved)
        self.payloads = [batch.payload for batch in journal.batches()]
        if journal.damaged:
            raise journal.damaged[0].as_error()
        if snapshot.read_snapshot(source) != self.saved:
            raise StorageError("the broker makes checkpoints faster than they can be read")

    def write_to(self, target: Disk) -> None:
        replace_file(target, recovery.FORMAT_NAME, b"unfinished backup\n")  # no broker starts on it
        for name, (file, end) in self.page_files.items():
            with closing(target.create(name)) as copy:
                for offset in range(0, end, _CHUNK_BYTES):
                    copy.write(offset, file.read(offset, min(_CHUNK_BYTES, end - offset)))
                copy.sync()
        self._write_journal(target)
        snapshot.write_snapshot(target, self.saved)
        recovery.write_format(target)

    def _write_journal(self, target: Disk) -> None:
        """As one file, and with a seal."""
        salt, file_number = self.saved.salt, self.saved.journal_file
        parts: list[bytes] = []
        for number, payload in enumerate([*self.payloads, b"\x90"], self.saved.next_batch):
            parts += journal_files.frame_batch(salt, file_number, number, [bytes(payload)]).parts
        replace_file(target, numbered_name(journal_files.PREFIX, file_number), b"".join(parts))


def back_up(source: Disk, target: Disk) -> None:
    """Fill the empty `target`. It holds all that was confirmed before this call."""
    recovery.check_format(source)
    for attempts_left in reversed(range(_ATTEMPTS)):
        with ExitStack() as open_files:
            try:
                moment = _Moment(source, open_files)
            except (StorageError, FileNotFoundError):
                if attempts_left:
                    continue
                raise
            moment.write_to(target)
            return
