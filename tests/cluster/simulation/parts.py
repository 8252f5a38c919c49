"""Models of what surrounds the state machine: links, and a disk with its copy of the queue."""

from collections import deque
from typing import NamedTuple

from cluster.simulation.etcd import EMPTY

from amqp_server.cluster.placement import WELL
from amqp_server.cluster.replication.seen import Seen
from amqp_server.persistence.page import SLOT_BITS, SLOT_MASK

SEEN = "seen"  # in place of a sequence number, in a record that carries spans


class Message(NamedTuple):
    number: int
    is_persistent: bool


class Link:
    """It delivers in order until it breaks. Each end learns of that in its own time."""

    def __init__(self, *nodes):
        self.incarnations = {node.disk: node.me.incarnation for node in nodes}
        self.inboxes = {node.disk: deque() for node in nodes}
        self.is_broken = False

    def send(self, disk, message):
        if not self.is_broken:
            self.inboxes[disk].append(message)

    def snap(self, random):
        self.is_broken = True
        for inbox in self.inboxes.values():
            for _ in range(random.randint(0, len(inbox))):
                inbox.pop()


def has_seen(seen, seq):
    return seen.slots_of(seq >> SLOT_BITS)[seq & SLOT_MASK] == 1


class Stored(NamedTuple):
    """A directory, at one point of its journal."""

    copy: dict  # messages by sequence number
    spans: list  # what it had seen when that was last saved
    next_page: int
    backup: object  # of etcd's keys


class Disk:
    """As `copies.Copy` on a store. A record is a sequence number with a message, or with None."""

    def __init__(self):
        self.now = self.synced = Stored({}, [], 0, EMPTY)
        self.unsynced = deque()  # the directory after each batch, and what waits for its sync
        self.earlier = []  # all that it has ever synced
        self.state = WELL
        self.seen = Seen()
        self._first_own_page = self._next_seq = None

    @property
    def copy(self):
        return self.now.copy

    def has_copy(self):
        return bool(self.copy or self.seen.spans())

    def write(self, on_synced=lambda: None, **changes):
        self.now = self.now._replace(**changes)
        self.unsynced.append((self.now, on_synced))

    def change(self, records, on_synced, **changes):
        copy = dict(self.copy)
        for seq, message in records:
            copy.pop(seq, None) if message is None else copy.setdefault(seq, message)
        self.write(on_synced, copy=copy, **changes)

    def apply(self, records, on_synced):
        """As a mirror does."""
        next_page = self.now.next_page
        for seq, content in records:
            if seq == SEEN:
                for first, end in content:
                    self.seen.add(first, end)
            elif content is not None and seq not in self.copy:
                self.seen.note(seq)
                next_page = max(next_page, (seq >> SLOT_BITS) + 1)
        self.change([each for each in records if each[0] != SEEN], on_synced, next_page=next_page)

    def drop(self):
        self.seen = Seen()
        self.write(copy={}, spans=[], next_page=0)

    # What it has seen

    def save_seen(self):
        if self.seen.is_changed:
            self.write(spans=self.seen.spans())
            self.seen.is_changed = False

    def unseen(self, spans):
        seen = Seen(spans)
        return [seq for seq in sorted(self.copy) if not has_seen(seen, seq)]

    def lacks(self, seq):
        return seq not in self.copy and not has_seen(self.seen, seq)

    def has_settled(self, seq):
        return seq not in self.copy and has_seen(self.seen, seq)

    # Numbering, while it leads

    def number_from(self, first_page):
        for seq in self.copy:
            self.seen.add(seq, seq + 1)
        self._first_own_page, self._next_seq = max(self.now.next_page, first_page), None
        self.now = self.now._replace(next_page=self._first_own_page)

    def new_seq(self):
        if self._next_seq is None:
            self._next_seq = self.now.next_page << SLOT_BITS
            self.now = self.now._replace(next_page=self.now.next_page + 1)
        self._next_seq += 1
        return self._next_seq - 1

    def close_pages(self):
        self._next_seq = None
        self.seen.add(self._first_own_page << SLOT_BITS, self.now.next_page << SLOT_BITS)

    # Syncs and faults

    def sync_one(self):
        self.synced, on_synced = self.unsynced.popleft()
        self.earlier.append(self.synced)
        on_synced()

    def after_power_loss(self):
        """Every directory that a power loss could leave."""
        return [self.synced, *(stored for stored, _ in self.unsynced)]

    def _open(self, stored):
        copy = {seq: each for seq, each in stored.copy.items() if each.is_persistent}
        self.now = self.synced = stored._replace(copy=copy)
        self.seen, self.state = Seen(stored.spans), WELL
        self.unsynced.clear()

    def lose_power(self, random):
        self._open(random.choice(self.after_power_loss()))

    def lose_messages(self, random):
        """As a repair or a restore does, which voids what it has seen."""
        kept = {seq: each for seq, each in self.copy.items() if random.random() < 0.5}
        self._open(self.now._replace(copy=kept, spans=[]))

    def put_back(self, stored):
        self._open(stored)


class Differences:
    """One record a chunk, so that anything can happen between any two."""

    def __init__(self, disk):
        disk.close_pages()
        self._disk, self._old_seqs = disk, list(disk.copy)

    def is_whole(self):
        return True

    def chunks(self, inventory):
        disk = self._disk
        for seq in self._old_seqs:
            if seq in disk.copy and seq not in inventory:
                yield [(seq, disk.copy[seq])], 1
        for seq in inventory:
            if disk.has_settled(seq):
                yield [(seq, None)], 1
        yield [(SEEN, disk.seen.spans())], 1
