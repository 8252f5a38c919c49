"""Models of what surrounds the state machine: etcd, links and disks."""

from collections import deque
from typing import NamedTuple


class Message(NamedTuple):
    number: int
    is_persistent: bool


class Snapshot(NamedTuple):
    """What etcd held at one revision."""

    placement: object
    live: dict  # members by disk
    known: dict  # also those that are away

    def incarnations(self):
        return {disk: member.incarnation for disk, member in self.live.items()}


class Etcd:
    def __init__(self):
        self.history = [Snapshot(None, {}, {})]  # by revision
        self.registered = {}  # the latest incarnation of each disk
        self.requests = []  # compare-and-swaps on their way: disk, incarnation, proposal

    @property
    def now(self):
        return self.history[-1]

    def register(self, member):
        member = member._replace(incarnation=len(self.history))
        self.registered[member.disk] = member.incarnation
        self.history.append(self.now._replace(known=self.now.known | {member.disk: member}))
        return member

    def announce(self, member):
        self.history.append(self.now._replace(live=self.now.live | {member.disk: member}))

    def expire(self, disk):
        live = {each: member for each, member in self.now.live.items() if each != disk}
        self.history.append(self.now._replace(live=live))

    def swap(self, disk, incarnation, proposal):
        if (
            self.registered[disk] == incarnation
            and proposal.revision == self.now.placement.revision
        ):
            placement = proposal._replace(revision=len(self.history))
            self.history.append(self.now._replace(placement=placement))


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


class Disk:
    """A copy is messages by (backlog, seq). A record is a key with a message, or with None."""

    def __init__(self):
        self.copy = {}
        self.synced = {}
        self.unsynced = deque()  # the copy after each batch, and what waits for its sync

    def apply(self, records, on_synced):
        copy = self.copy | dict(records)
        self.copy = {key: message for key, message in copy.items() if message is not None}
        self.unsynced.append((self.copy, on_synced))

    def sync_one(self):
        self.synced, on_synced = self.unsynced.popleft()
        on_synced()

    def after_power_loss(self):
        """Every copy that a power loss could leave."""
        return [self.synced, *(copy for copy, _ in self.unsynced)]

    def lose_power(self, random):
        kept = random.choice(self.after_power_loss())
        self.copy = self.synced = {key: each for key, each in kept.items() if each.is_persistent}
        self.unsynced.clear()

    def lose_messages(self, random):
        """As a repair or a restore does."""
        kept = {key: each for key, each in self.copy.items() if random.random() < 0.5}
        self.copy = self.synced = kept


class Differences:
    """One record a chunk, so that anything can happen between any two."""

    def __init__(self, disk):
        self._disk, self._old_keys = disk, list(disk.copy)

    def is_whole(self):
        return True

    def chunks(self, inventory):
        for key in self._old_keys:
            if key in self._disk.copy and key not in inventory:
                yield [(key, self._disk.copy[key])], 1
        for key in inventory:
            if key not in self._disk.copy:
                yield [(key, None)], 1
