"""What clients were promised, held against the copies.

Every copy in the in-sync set holds what is *owed*, at every step. A put-back directory, a
promotion or an etcd that has lost keys ends that promise, and leaves a weaker one: what is *kept*
is delivered in the end. Only a fault that destroys a message's last copy ends that.
"""

from collections import Counter
from random import Random

from amqp_server.cluster.membership.members import member_of
from amqp_server.cluster.replication.copies import MESSAGES

_FILLING = Random(0).randbytes(1_200_000)


class Broken(AssertionError):
    pass


def require(condition, complaint):
    if not condition:
        raise Broken(complaint)


def number_of(body):
    return int.from_bytes(body[:4])


class Ledger:
    def __init__(self, world):
        self.owed = set()  # confirmed, and not acknowledged
        self.kept = set()  # those that are persistent
        self.confirmed = set()
        self.counts = Counter()
        self.is_ordinary = True  # no disk and no etcd has lost anything, and nothing was promoted
        self.is_set_trusted = True  # so that what is owed is checked
        self.promoted = set()  # the directories that an operator has tried to promote
        self._world = world
        self._bodies, self._persistent = [], set()
        self._excused, self._gone, self._unflagged = set(), set(), set()
        self._numbers = {}  # by role and sequence number
        self._removed = set()  # the places whose removal is safe, since the last power loss
        self._new_confirms = set()
        self._harmed_at = {}  # etcd's revision, by directory
        self._last_without_complete = 0  # revision at which no complete copy had a lease
        self._placement = self._damaged_machine = None
        self._at_risk = set()  # damaged there, and intact elsewhere

    # What clients do and hear

    def new_message(self, is_persistent, size_bytes):
        number = len(self._bodies)
        self._bodies.append(number.to_bytes(4) + _FILLING[number : number + size_bytes])
        if self._world.is_quorum or (is_persistent and self._world.is_durable):
            self._persistent.add(number)
        return number, self._bodies[number]

    def on_confirmed(self, number):
        self.counts["confirms"] += 1
        self.confirmed.add(number)
        self._new_confirms.add(number)
        if number in self._persistent and number not in self._gone:
            self.kept.add(number)
        if number not in self._excused:
            self.owed.add(number)

    def on_delivered(self, body, is_flagged):
        number = number_of(body)
        require(self._bodies[number : number + 1] == [body], "a message was changed or invented")
        if self.is_ordinary and not is_flagged:  # a repeat can overtake the first on a slow link
            require(number not in self._unflagged, f"message {number} came again without its flag")
            self._unflagged.add(number)
        self.counts["deliveries"] += 1
        return number

    def on_acknowledged(self, number):
        self._excuse({number})
        self._give_up({number})

    def on_removal_safe(self, seq):
        self._removed.add((MESSAGES, seq))

    def _excuse(self, numbers):
        self._excused |= numbers
        self.owed -= numbers

    def _give_up(self, numbers):
        self._gone |= numbers
        self.kept -= numbers

    def _published(self):
        return set(range(len(self._bodies)))

    # What the cluster does

    def on_stored(self, place, number):
        """Return the number of the message there, also if it can't be read."""
        known = self._numbers.setdefault(place, number)
        require(number in (known, None), f"sequence number {place[1]} was reused")
        return known

    def on_etcd_change(self):
        world, before = self._world, self._placement
        placement = self._placement = world.placement
        if placement is None:
            return
        if before is not None and placement != before:
            self._on_placement(before, placement)
        leases = {disk: world.etcd.entry(f"live/{disk}") for disk in placement.in_sync}
        live = {disk: member_of(entry).incarnation for disk, entry in leases.items() if entry}
        if not live.items() & placement.in_sync.items():
            self._last_without_complete = world.etcd.now.revision
        self._note_if_no_copy_is_sound()

    def _on_placement(self, before, placement):
        leader, in_sync = placement.leader, placement.in_sync
        if placement.epoch != before.epoch:
            self.counts["leader_changes"] += leader != before.leader
            if leader in self.promoted and len(in_sync) == 1:
                self.counts["promotions"] += 1
                self.is_ordinary = self.is_set_trusted = False
        has_restarted = in_sync[leader] != before.in_sync.get(leader)
        if has_restarted and self._last_without_complete >= in_sync[leader]:
            self._excuse(self._published() - self._persistent)

    def _sound_copies(self):
        """The in-sync machines whose disks have lost nothing since, with their incarnations."""
        in_sync = self._placement.in_sync
        return [
            (machine, in_sync[machine.id])
            for machine in self._world.machines
            if in_sync.get(machine.id, 0) > self._harmed_at.get(machine.id, 0)
        ]

    def _note_if_no_copy_is_sound(self):
        if self._harmed_at and self.is_set_trusted and not self._sound_copies():
            self.is_set_trusted = False

    # Faults

    def on_power_loss(self):
        self._removed.clear()

    def on_disk_harmed(self, machine, is_noticed):
        self._harmed_at[machine.id] = self._world.etcd.now.revision
        self.is_set_trusted &= is_noticed
        self._note_if_no_copy_is_sound()
        self._give_up_what_is_destroyed()

    def on_damage(self, machine):
        self.is_set_trusted, self._damaged_machine = False, machine
        self._at_risk = set(machine.damaged)
        self._give_up_what_is_destroyed()

    def _give_up_what_is_destroyed(self):
        self.is_ordinary = False
        left = set().union(*(machine.safely_held() for machine in self._world.machines))
        self._give_up(self._published() - left)

    def _give_up_what_hidden_damage_takes(self):
        """The other copies may rightly go, as long as a node doesn't know that its own is bad."""
        last = self._at_risk & self.kept
        for machine in self._world.machines:
            if last and machine is not self._damaged_machine and not machine.is_told_to_discard():
                last -= machine.numbers() if machine.is_ready() else last - machine.unsynced(last)
        self._at_risk -= last
        self._give_up(last and last - self._damaged_machine.known_damage())

    def on_etcd_loss(self):
        self.is_ordinary = self.is_set_trusted = False

    # Checks

    def check(self):
        world = self._world
        for machine in world.machines:
            held = machine.held()  # which also checks the numbering
            if self.is_ordinary and machine.leader and machine.id == self._placement.leader:
                back = held.keys() & self._removed
                require(not back, f"{back} came back to {machine} after they were settled")
        if self.is_set_trusted and self.owed:
            self._check_in_sync_copies()
        self._new_confirms.clear()
        self._give_up_what_hidden_damage_takes()

    def _check_in_sync_copies(self):
        persistent = self.owed & self._persistent
        for machine, incarnation in self._sound_copies():
            if machine.incarnation == incarnation and (machine.queue or self._world.is_durable):
                lost = self.owed - machine.numbers()
                require(not lost, f"{machine} is in sync, and has lost {lost}")
            lost = machine.unsynced(persistent)
            require(not lost, f"{machine} is in sync, and a power loss would leave {lost} lost")
        new = self._new_confirms & persistent
        if new and self._world.is_quorum and self.is_ordinary:
            count = len(self._placement.in_sync)
            require(count >= 2, f"{new} were confirmed with {count} copies")

    def check_all_delivered(self):
        require(not self.kept, f"{self.kept} were on a disk that survived, and never delivered")
