"""Read the journal after a snapshot, and tell a torn write from damage. Nothing is changed."""

from collections.abc import Iterator
from typing import NamedTuple

from amqp_server.persistence.disk import Disk, numbered_name, numbers_named, read_part
from amqp_server.persistence.errors import DamagedData
from amqp_server.persistence.journal_files import PREFIX, Found, find_batches
from amqp_server.persistence.snapshot import Snapshot

WINDOW_BYTES = 10 * 1024 * 1024


class Stretch(NamedTuple):
    """Bytes of a file that can't be used."""

    name: str
    offset: int
    size_bytes: int
    problem: str = "an unfinished write"

    def as_error(self) -> DamagedData:
        return DamagedData(self.name, self.offset, self.problem)


class JournalScan:
    """The attributes describe what `batches` has passed so far."""

    def __init__(self, disk: Disk, saved: Snapshot) -> None:
        self.names: list[str] = []
        self.size_bytes = 0
        self.next_file = saved.journal_file
        self.next_batch = saved.next_batch
        self.torn: list[Stretch] = []
        self.damaged: list[Stretch] = []
        self._disk = disk
        self._salt = saved.salt
        self._undecided: list[Stretch] = []  # since the last good batch
        self._last_end = (numbered_name(PREFIX, saved.journal_file), 0)

    def batches(self) -> Iterator[Found]:
        """Every good batch in order, also those behind damage."""
        for number in numbers_named(self._disk, PREFIX):
            if number >= self.next_file:
                self.next_file = number + 1
                yield from self._batches_in(number)
        self.torn += self._undecided

    def _batches_in(self, number: int) -> Iterator[Found]:
        name = numbered_name(PREFIX, number)
        size_bytes = self._disk.size(name)
        self.names.append(name)
        self.size_bytes += size_bytes
        end = 0
        for batch in self._read(name, number, size_bytes):
            if batch.offset > end:
                self._undecided.append(Stretch(name, end, batch.offset - end))
            self._decide(batch.number, batch.offset == end)
            end = batch.end
            self._last_end = (name, end)
            yield batch
        if tail := read_part(self._disk, name, end, size_bytes - end).rstrip(b"\0"):
            self._undecided.append(Stretch(name, end, len(tail)))

    def _read(self, name: str, number: int, size_bytes: int) -> Iterator[Found]:
        """A window at a time, to spare memory. It widens until it holds a batch or the rest."""
        start, width, is_last = 0, WINDOW_BYTES, False
        while not is_last:
            is_last, used = start + width >= size_bytes, 0
            data = read_part(self._disk, name, start, min(width, size_bytes - start))
            for batch in find_batches(self._salt, number, data):
                if batch.offset > used and not is_last:
                    break
                used = batch.end
                yield batch._replace(offset=start + batch.offset, end=start + used)
            start, width = start + used, WINDOW_BYTES if used else 2 * width

    def _decide(self, number: int, is_in_place: bool) -> None:
        """A good batch has come. Unless it is the next in line, some that were synced are lost."""
        stretches, self._undecided = self._undecided, []
        first, last = self.next_batch, number - 1
        self.next_batch = number + 1
        if number == first and is_in_place:
            self.torn += stretches
            return
        lost = f"batch {first} is" if first == last else f"batches {first} to {last} are"
        problem = f"{lost} {'unreadable' if stretches else 'missing'}"
        if last < first:
            problem = f"batch {number} is out of place"
        for stretch in stretches or [Stretch(*self._last_end, 0)]:
            self.damaged.append(stretch._replace(problem=problem))
