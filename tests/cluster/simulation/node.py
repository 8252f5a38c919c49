"""A node with one queue: the real rules, wired up as `steward`, `leading` and `mirroring` do."""

from functools import partial

from cluster.simulation.parts import Differences, Disk

from amqp_server.cluster.links import messages as kinds
from amqp_server.cluster.placement import Member, Suspect


class Node:
    def __init__(self, world, name, disk):
        self.world, self.name, self.disk, self.store = world, name, disk, Disk()
        self.placing, self.replication = world.placing, world.replication
        self.is_up = self.is_paused = False
        self.links, self.leader = {}, None
        self.sound_since = 0

    def start(self):
        self.me = self.world.etcd.register(
            Member(self.disk, self.name, 0, "", 0, False, self.sound_since)
        )
        self.is_up, self.is_watched = True, False
        self.placement = self.mirror = self.gone = None
        self.sessions = self.next_seq = 0
        self.take_lease()

    def crash(self):
        self.is_up, self.is_paused, self.leader = False, False, None
        self.store.lose_power(self.world.random)
        while self.links:
            self.links.popitem()[1].snap(self.world.random)

    def restore(self):
        """It stops, and its directory loses messages."""
        self.crash()
        self.world.ledger.once_synced.append((self.disk, self.store.synced))
        self.store.lose_messages(self.world.random)
        self.sound_since = self.me.incarnation + 1

    def promote(self):
        if self.placing.needs_promotion(self.rule, self.placement, self.view.known):
            self._propose(self.placing.promotion(self.placement, self.me))

    # etcd

    def take_lease(self, is_draining=False):
        self.me = self.me._replace(is_draining=is_draining)
        self.world.etcd.announce(self.me)
        self.see(len(self.world.etcd.history) - 1)

    def see(self, revision):
        self.revision, self.view = revision, self.world.etcd.history[revision]
        self.rule = self.world.rule
        if self.view.placement is not None:
            self._set_placement(self.view.placement)
            self.review()

    def _set_placement(self, placement):
        before = self.placement
        if before is None or placement.revision > before.revision:
            self.placement = placement
            if self.leader is not None and placement.epoch == before.epoch:
                self.leader.on_placement(placement)
            else:
                self.leader = None

    def _propose(self, proposal):
        request = self.disk, self.me.incarnation, proposal
        if request not in self.world.etcd.requests:
            self.world.etcd.requests.append(request)
        self.is_watched = True

    def suspect(self, other):
        """Rightly or not, and whatever its links say. None ends the suspicion."""
        self.gone = other and Suspect(other.disk, other.me.incarnation, self.revision)
        self.review()

    def _present(self):
        return self.placing.present(self.placement, self.view.incarnations(), self.gone)

    # Roles

    def tick(self):
        if self.is_watched:
            self.is_watched = False
            if self.leader is not None:
                self.leader.tick()
            self.review()

    def review(self):
        me, placing, durable = self.me, self.placing, self.world.is_durable
        if self.leader is None and placing.may_lead(self.placement, me, durable):
            self._lead()
        if self.leader is not None:
            return self._review_leader()
        live = self.view.incarnations()
        id, barred = self.world.queue_id, placing.barred(self.rule, self.placement, self.view.known)
        if placing.rightful_leader(id, self.placement, live, durable, barred, self.gone) == me.disk:
            here = self._present()
            self._propose(placing.takeover(self.placement, me.disk, here, self.rule.min_copies))
        if self.store.copy and me.disk not in self.placement.in_sync:
            self._send(self.placement.leader, [kinds.SPARE])
        return None

    def _lead(self):
        me, self.mirror, self.uncommitted = self.me, None, []
        self.next_seq = max(self.next_seq, self.placing.first_page(self.placement, me.incarnation))
        self.leader = self.replication.Leader(
            me.disk, me.incarnation, self.placement, self.rule.min_copies, self._send, self._begin
        )
        self.world.ledger.on_leading(self)
        for disk in self.links:
            self._send(disk, [kinds.PLACEMENT, self.placement])

    def _begin(self):
        self.sessions += 1
        return self.sessions, Differences(self.store)

    def _linked(self):
        return {disk: link.incarnations[disk] for disk, link in self.links.items()}

    def _usable(self):
        linked, live = self._linked(), self.view.live.values()
        return [self.me, *(each for each in live if linked.get(each.disk) == each.incarnation)]

    def wanted(self):
        holders, id = [*self.placement.in_sync, *self.leader.sessions], self.world.queue_id
        return self.placing.wanted_disks(self.rule, id, self.disk, holders, self._usable())

    def _review_leader(self):
        wanted, live = self.wanted(), self._present()
        heirs = self.placing.heirs(self.world.queue_id, self.me, wanted, self._usable())
        self.leader.review(self.replication.Surroundings(self._linked(), live, wanted, heirs))
        if self.leader.proposal is not None:
            self._propose(self.leader.proposal)
        self.is_watched |= not self.leader.is_at_rest()
        self._confirm()

    # Clients

    def publish(self, message, size_bytes=1):
        if not self.leader.is_leaving and self.leader.can_commit():
            self._change([(self._new_key(0), message)], message, size_bytes)

    def settle(self, key):
        self.world.ledger.on_settled(self.store.copy[key])
        self._change([(key, None)])

    def move(self, key):
        """As a dead letter or a retry does, to another of the queue's backlogs."""
        self._change([(key, None), (self._new_key((key[0] + 1) % 3), self.store.copy[key])])

    def _new_key(self, backlog):
        self.next_seq += 1
        self.world.ledger.on_numbered(self.next_seq)
        return backlog, self.next_seq

    def _change(self, records, published=None, size_bytes=1):
        leader = self.leader
        if leader.is_alone() and leader.committed == leader.index:
            self.store.apply(records, partial(self.world.ledger.on_confirmed, published))
        else:
            index = leader.append(records, size_bytes)
            self.store.apply(records, partial(self._on_synced, leader, index))
            self.uncommitted.append((index, published))
            self.is_watched = True

    def _on_synced(self, leader, index):
        leader.on_synced(index)
        self._confirm()

    def _confirm(self):
        while self.leader and self.uncommitted and self.uncommitted[0][0] <= self.leader.committed:
            self.world.ledger.on_confirmed(self.uncommitted.pop(0)[1])

    # Peers

    def _send(self, disk, message, _size_bytes=0):
        if disk in self.links:
            self.links[disk].send(disk, message)

    def lose_link(self, disk):
        self.links.pop(disk).snap(self.world.random)
        if self.mirror is not None and self.mirror.leader == disk:
            self.mirror = None
        if self.leader is not None:
            self.leader.on_link_lost(disk)
        self.review()

    def receive(self, disk):
        """The next message from that node, or the news that the link has broken."""
        inbox = self.links[disk].inboxes[self.disk]
        if not inbox:
            return self.lose_link(disk)
        kind, *fields = inbox.popleft()
        if kind in (kinds.INVENTORY, kinds.HOLDING, kinds.SPARE):
            return self.leader and self._from_mirror(disk, kind, fields)
        return self._from_leader(disk, kind, fields)

    def _from_mirror(self, disk, kind, fields):
        if kind == kinds.SPARE:
            return self.leader.on_spare(disk, self.wanted())
        (self.leader.on_holding if kind == kinds.HOLDING else self.leader.on_inventory)(
            disk, *fields
        )
        self.leader.copy_more(disk)
        return self.review()

    def _from_leader(self, disk, kind, fields):
        if kind == kinds.RECORDS:
            self._on_records(disk, *fields)
        elif kind == kinds.DISCARD:
            if fields[0] == self.placement.epoch and self.leader is None:
                self.mirror = None
                self.store.apply(dict.fromkeys(self.store.copy), lambda: None)
        else:
            self._set_placement(fields[-1])
            if kind == kinds.START:
                self._on_start(disk, *fields)
            self.review()

    def _on_start(self, disk, number, placement):
        if placement.epoch == self.placement.epoch:
            self.mirror = self.replication.Mirror(disk, number, placement.epoch)
            self._send(disk, self.mirror.greeting(list(self.store.copy)))
        else:
            self._send(disk, [kinds.PLACEMENT, self.placement])

    def _on_records(self, disk, number, index, total_bytes, is_complete, records):
        mirror, link = self.mirror, self.links[disk]

        def answer():
            if mirror.accepts(disk, number, self.placement.epoch):
                link.send(disk, mirror.holding(index, total_bytes, is_complete))

        if mirror is not None and mirror.accepts(disk, number, self.placement.epoch):
            self.store.apply(records, answer)
        elif self.placement.leader != disk:
            self._send(disk, [kinds.PLACEMENT, self.placement])
