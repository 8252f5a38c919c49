"""A model of etcd with one queue's keys. It can go back, be emptied, and be rebuilt."""

from typing import NamedTuple

import msgpack

from amqp_server.cluster.etcd.client import Entry
from amqp_server.cluster.recovery.cluster_state import ClusterState

_REVISION_MARGIN = 100_000
_PLACEMENT_KEY = "placements/queue"


class Snapshot(NamedTuple):
    """What etcd held at one revision."""

    revision: int
    placement: object
    live: dict  # members by disk
    known: dict  # also those that are away
    keys: dict  # those of which each node keeps a backup

    def incarnations(self):
        return {disk: member.incarnation for disk, member in self.live.items()}


EMPTY = Snapshot(0, None, {}, {}, {})


class Etcd:
    def __init__(self, rules):
        self.history = [EMPTY]
        self.requests = []  # compare-and-swaps on their way: disk, incarnation, proposal
        self.generation = 0  # goes up whenever every watch breaks
        self.is_rebuild_wanted = False
        self._rules = rules
        self._definitions = {}

    @property
    def now(self):
        return self.history[-1]

    def _write(self, **changes):
        self.history.append(self.now._replace(revision=self.now.revision + 1, **changes))

    def _keys_with(self, key, value):
        return self.now.keys | {key: Entry(msgpack.packb(value), self.now.revision + 1)}

    def declare(self, home):
        self._definitions = {
            msgpack.packb(["queue", "/", "queue"]): msgpack.packb({"id": "queue", "home": home})
        }
        self._write(placement=home)

    def register(self, member):
        keys = self._keys_with(f"members/{member.disk}", member)
        member = member._replace(incarnation=self.now.revision + 1)
        self._write(known=self.now.known | {member.disk: member}, keys=keys)
        return member

    def _is_current(self, disk, incarnation):
        return disk in self.now.known and self.now.known[disk].incarnation == incarnation

    def announce(self, member):
        if self._is_current(member.disk, member.incarnation):
            self._write(live=self.now.live | {member.disk: member})

    def expire(self, disk):
        self._write(live={each: it for each, it in self.now.live.items() if each != disk})

    def swap(self, disk, incarnation, proposal):
        if self._is_current(disk, incarnation) and proposal.revision == self.now.placement.revision:
            placement = proposal._replace(revision=self.now.revision + 1)
            self._write(placement=placement, keys=self._keys_with(_PLACEMENT_KEY, proposal[1:]))

    # Losing keys

    def go_back(self, snapshot):
        self.history, self.requests = [snapshot], []
        self.generation += 1
        self.is_rebuild_wanted = False

    def _state(self, snapshot):
        definitions = {} if snapshot.placement is None else self._definitions
        return ClusterState(0, definitions, {}, True, snapshot.keys)

    def continues(self, backup):
        return self._rules.is_continued_by(self._state(backup), self._state(self.now))

    def rebuild(self, backups, running, disks):
        """The members that aren't among `disks` are forgotten first."""
        members = {}
        for snapshot in self.now, *backups:
            for disk, member in snapshot.known.items():
                if member.incarnation > members.setdefault(disk, member).incarnation:
                    members[disk] = member
        live = {member.disk: member for member in running}
        known = {disk: member for disk, member in (members | live).items() if disk in disks}
        _, placements = self._rules.merge([self._state(backup) for backup in backups])
        revision = max(each.revision for each in [self.now, *backups]) + _REVISION_MARGIN
        placement = placements["queue"]._replace(revision=revision)
        values = {f"members/{disk}": member for disk, member in known.items()}
        values |= {f"forgotten/{disk}": None for disk in members.keys() - known.keys()}
        values[_PLACEMENT_KEY] = placement[1:]
        keys = {key: Entry(msgpack.packb(value), revision) for key, value in values.items()}
        for snapshot in self.now, *backups:
            keys = {k: it for k, it in snapshot.keys.items() if k.startswith("forgotten/")} | keys
        self.go_back(Snapshot(revision, placement, live, known, keys))
