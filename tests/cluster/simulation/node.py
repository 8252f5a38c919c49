"""A node with one queue: the real rules, wired up as `steward`, `leading` and `mirroring` do."""

from functools import partial

from cluster.simulation.parts import Differences, Disk

from amqp_server.cluster.links import messages as kinds
from amqp_server.cluster.placement import HUNG, SLOW, WELL, Member, Suspect

ROUND_TICKS = 20  # between two saves of what a copy has seen
_OFFER_ANSWER = "offer answer"


class Node:
    def __init__(self, world, name, disk):
        self.world, self.name, self.disk, self.store = world, name, disk, Disk()
        self.placing, self.replication = world.placing, world.replication
        self.is_up = self.is_paused = False
        self.is_frozen = False  # it can tell that etcd has lost keys, and waits for the rebuild
        self.links, self.leader = {}, None
        self.sound_since = 0  # as the ledger knows it
        self._is_behind = False

    def start(self):
        """If it can't believe etcd, it is started again after the rebuild."""
        etcd = self.world.etcd
        is_empty = etcd.generation and etcd.now.placement is None
        if not self._vet() or is_empty:
            return
        record = etcd.now.known.get(self.disk)
        sound_since = record.sound_since if record else 0
        if self._is_behind and record:
            sound_since = etcd.now.keys[f"members/{self.disk}"].revision + 1
        self.me = etcd.register(Member(self.disk, self.name, 0, "", 0, False, sound_since))
        self.is_up, self.is_watched, self._is_behind = True, False, False
        self.placement = self.mirror = self.gone = self.offer = None
        self.sessions = self.ticks = 0
        self.take_lease()

    def crash(self):
        self.is_up = self.is_paused = self.is_frozen = False
        self.leader = None
        self.store.lose_power(self.world.random)
        self.world.ledger.on_power_loss()
        while self.links:
            self.links.popitem()[1].snap(self.world.random)

    def restore(self):
        """It stops, and its directory loses messages, which it notices."""
        self.crash()
        before = self.store.synced
        self.store.lose_messages(self.world.random)
        self.sound_since, self._is_behind = self.me.incarnation + 1, True
        self.world.ledger.on_disk_harmed(self, before, is_noticed=True)

    def put_back(self, stored):
        """It stops, and its directory goes back to what it once was, which nobody notices."""
        self.crash()
        before = self.store.synced
        self.store.put_back(stored)
        self.world.ledger.on_disk_harmed(self, before, is_noticed=False)

    def safely_held(self):
        """The messages that neither a power loss nor a discard on its way can take from it."""
        inboxes = [link.inboxes[self.disk] for link in self.links.values()]
        if any(message[0] == kinds.DISCARD for inbox in inboxes for message in inbox):
            return set()
        return set.intersection(*(set(it.copy.values()) for it in self.store.after_power_loss()))

    def can_sync(self):
        return bool(self.store.unsynced) and self.store.state != HUNG

    # etcd

    def _vet(self):
        etcd = self.world.etcd
        self.is_frozen = etcd.is_rebuild_wanted or not etcd.continues(self.store.now.backup)
        if self.is_frozen:
            etcd.is_rebuild_wanted = True
        else:
            self.generation, self.position = etcd.generation, len(etcd.history) - 1
        return not self.is_frozen

    def _trusts_etcd(self):
        return not self.is_frozen and self.generation == self.world.etcd.generation

    def take_lease(self, is_draining=False):
        self.me = self.me._replace(is_draining=is_draining)
        if self._trusts_etcd() or self._vet():
            self.world.etcd.announce(self.me)
            self.see()

    def see(self, random=None):
        """Catch up with etcd, or with `random` only part of the way."""
        etcd = self.world.etcd
        if (etcd.is_rebuild_wanted or not self._trusts_etcd()) and not self._vet():
            return
        end = len(etcd.history)
        self.position = random.randrange(self.position, end) if random else end - 1
        self.view, self.rule = etcd.history[self.position], self.world.rule
        backup = self.store.now.backup
        if (self.view.keys, self.view.placement) != (backup.keys, backup.placement):
            self.store.write(backup=self.view)
        if self.view.placement is not None:
            self._set_placement(self.view.placement)
            self.review()

    def is_behind_etcd(self):
        etcd = self.world.etcd
        return etcd.is_rebuild_wanted or not self._trusts_etcd() or self.view is not etcd.now

    def _set_placement(self, placement):
        before = self.placement
        if before is not None and placement.revision <= before.revision:
            return
        self.placement = placement
        self._save_seen()
        if before is None or placement.epoch != before.epoch:
            self.offer = None
            if self.leader is not None:
                self.store.close_pages()
                self.leader = None
        elif self.leader is not None:
            self.leader.on_placement(placement)

    def _propose(self, proposal):
        request = self.disk, self.me.incarnation, proposal
        if self._trusts_etcd() and request not in self.world.etcd.requests:
            self.world.etcd.requests.append(request)
        self.is_watched = True

    def suspect(self, other):
        """Rightly or not, and whatever its links say. None ends the suspicion."""
        self.gone = other and Suspect(other.disk, other.me.incarnation, self.view.revision)
        self.review()

    def _present(self):
        return self.placing.present(self.placement, self.view.incarnations(), self.gone)

    # Roles

    def tick(self):
        if self.store.state != self.me.disk_state:
            self.me, self.is_watched = self.me._replace(disk_state=self.store.state), True
        announced = self.view.live.get(self.disk, self.me)
        if announced.disk_state != self.me.disk_state and self.disk in self.world.etcd.now.live:
            self.take_lease(self.me.is_draining)
        if self.is_watched:
            self.is_watched = False
            if self.leader is not None:
                self.leader.tick()
            self.review()
        if self.offer is not None and not self.offer.is_under_way:
            self._offer_next()
        self.ticks += 1
        if self.ticks % ROUND_TICKS == 0:
            self.look_at_copy()

    def look_at_copy(self):
        self._save_seen()
        self._offer_spare()

    def _save_seen(self):
        if self.world.is_durable:
            self.store.save_seen()

    def _rightful(self):
        world, live = self.world, self.view.incarnations()
        barred = self.placing.barred(self.rule, self.placement, self.view.known)
        return self.placing.rightful_leader(
            world.queue_id, self.placement, live, world.is_durable, barred, self.gone
        )

    def review(self):
        me, placing, durable = self.me, self.placing, self.world.is_durable
        if self.leader is None and placing.may_lead(self.placement, me, durable):
            self._lead()
        if self.leader is not None:
            return self._review_leader()
        if self._rightful() == me.disk and self.view.incarnations()[me.disk] == me.incarnation:
            here = self._present()
            self._propose(placing.takeover(self.placement, me.disk, here, self.rule.min_copies))
        return self._offer_spare()

    def promote(self):
        """As an operator can, if the queue is down here. Return whether it was tried."""
        placement = self.placement
        is_out_of_reach = placement.leader not in {self.disk, *self.links}
        is_down = self.leader is None and (is_out_of_reach or self._rightful() is None)
        has_copy = self.store.has_copy() or self.disk in placement.in_sync
        if self.world.is_durable and is_down and has_copy:
            self.world.promotions.append(self.placing.promotion(placement, self.me))
            self._propose(self.world.promotions[-1])
            return True
        return False

    def _lead(self):
        me, self.mirror, self.offer, self.uncommitted = self.me, None, None, []
        self.store.number_from(self.placing.first_page(self.placement, me.disk, me.incarnation))
        hooks = self._send, self._begin, self.store.seen.spans
        self.leader = self.replication.Leader(
            me.disk, me.incarnation, self.placement, self.rule.min_copies, *hooks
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
        usable = [self.me, *(each for each in live if linked.get(each.disk) == each.incarnation)]
        return [
            each._replace(disk_state=max(each.disk_state, SLOW))
            if self.leader.is_resting(each.disk)
            else each
            for each in usable
        ]

    def _review_leader(self):
        id, usable = self.world.queue_id, self._usable()
        holders = [*self.placement.in_sync, *self.leader.sessions]
        wanted = self.placing.wanted_disks(self.rule, id, self.disk, holders, usable)
        around = self.replication.Surroundings(
            self._linked(),
            self._present(),
            wanted,
            self.placing.heirs(id, self.me, wanted, usable),
            [each.disk for each in usable if each.disk_state != WELL],
            is_hung=self.me.disk_state == HUNG,
        )
        self.leader.review(around)
        if self.leader.proposal is not None:
            self._propose(self.leader.proposal)
        self.is_watched |= not self.leader.is_at_rest()
        self._answer_committed()

    # Clients

    def publish(self, message, size_bytes=1):
        if not self.leader.is_leaving and self.leader.can_commit():
            confirm = partial(self.world.ledger.on_confirmed, message, self.placement.epoch)
            self._change([(self._new_seq(), message)], confirm, size_bytes)

    def settle(self, seq):
        """A consumer gets the message, and acknowledges it."""
        ledger = self.world.ledger
        ledger.on_delivered(self.store.copy[seq])
        ledger.on_settled(self.store.copy[seq])
        self._change([(seq, None)], partial(ledger.fresh_acks.add, seq))

    def move(self, seq):
        """As a dead letter or a retry does, which gives it another number."""
        self._change([(seq, None), (self._new_seq(), self.store.copy[seq])], lambda: None)

    def _new_seq(self):
        seq = self.store.new_seq()
        self.world.ledger.on_numbered(seq)
        return seq

    def _change(self, records, on_safe, size_bytes=1):
        leader = self.leader
        if leader.is_alone() and leader.committed == leader.index:
            self.store.change(records, on_safe)
        else:
            self._replicate(records, on_safe, size_bytes)

    def _replicate(self, records, on_safe, size_bytes=1):
        for seq, message in records:
            if message is not None:
                self.store.seen.note(seq)
        index = self.leader.append(records, size_bytes)
        self.store.change(records, partial(self._on_synced, self.leader, index))
        self.uncommitted.append((index, on_safe))
        self.is_watched = True

    def _on_synced(self, leader, index):
        leader.on_synced(index)
        self._answer_committed()

    def _answer_committed(self):
        while self.leader and self.uncommitted and self.uncommitted[0][0] <= self.leader.committed:
            self.uncommitted.pop(0)[1]()

    # Peers

    def _send(self, disk, message, _size_bytes=0):
        if disk in self.links:
            self.links[disk].send(disk, message)

    def lose_link(self, disk):
        self.links.pop(disk).snap(self.world.random)
        if self.mirror is not None and self.mirror.leader == disk:
            self.mirror = None
        if self.offer is not None and self.offer.leader == disk:
            self.offer = None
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
        handlers = {
            kinds.PLACEMENT: self._on_placement,
            kinds.START: self._on_start,
            kinds.RECORDS: self._on_records,
            kinds.DISCARD: self._on_discard,
            kinds.OFFER: self._on_offer,
            _OFFER_ANSWER: self._on_offer_answer,
        }
        return handlers[kind](disk, *fields)

    def _from_mirror(self, disk, kind, fields):
        if kind == kinds.SPARE:
            self.leader.on_spare(disk)
        else:
            handler = self.leader.on_holding if kind == kinds.HOLDING else self.leader.on_inventory
            handler(disk, *fields)
            self.leader.copy_more(disk)
        self.review()

    def _on_placement(self, _, placement):
        if placement.revision > self.placement.revision:
            self._set_placement(placement)
            self.review()

    def _on_start(self, disk, number, placement, spans):
        self._set_placement(placement)
        if placement.epoch == self.placement.epoch:
            self.mirror = self.replication.Mirror(disk, number, placement.epoch)
            self._send(disk, self.mirror.greeting(list(self.store.copy)))
            self.begin_offer(disk, spans)
        else:
            self._send(disk, [kinds.PLACEMENT, self.placement])
        self.review()

    def _on_records(self, disk, number, index, total_bytes, is_complete, records):
        mirror, link = self.mirror, self.links[disk]

        def answer():
            if mirror.accepts(disk, number, self.placement.epoch):
                link.send(disk, mirror.holding(index, total_bytes, is_complete))

        if mirror is not None and mirror.accepts(disk, number, self.placement.epoch):
            self.store.apply(records, answer)
        elif self.placement.leader != disk:
            self._send(disk, [kinds.PLACEMENT, self.placement])

    # Spare copies and offers

    def _offer_spare(self):
        if self.disk not in self.placement.in_sync and self.offer is None and self.store.has_copy():
            self._send(self.placement.leader, [kinds.SPARE])

    def _on_discard(self, disk, epoch, spans):
        if epoch == self.placement.epoch and self.leader is None:
            self.mirror = None
            if not self.begin_offer(disk, spans):
                self.store.drop()

    def begin_offer(self, leader, spans):
        """Return whether there is anything to offer."""
        seqs = self.store.unseen(spans)
        self.offer = _Offer(leader, seqs) if seqs else None
        if seqs:
            self._offer_next()
        return self.offer is not None

    def _offer_next(self):
        offer = self.offer
        offer.seqs = [seq for seq in offer.seqs if seq in self.store.copy]
        if offer.seqs:
            offer.is_under_way, seq = True, offer.seqs[0]
            self._send(offer.leader, [kinds.OFFER, offer, seq, self.store.copy[seq]])
        else:
            self.offer = None

    def _on_offer(self, disk, offer, seq, message):
        answer = partial(self.links[disk].send, disk, [_OFFER_ANSWER, offer, bool(self.leader)])
        if self.leader is None:
            answer()
        elif self.store.lacks(seq):
            self.world.ledger.adoptions += 1
            self._replicate([(seq, message)], answer)
            self.leader.on_adoption()
        else:
            self._change([], answer)

    def _on_offer_answer(self, _, offer, is_safe):
        offer.is_under_way = False
        if is_safe and offer is self.offer:
            del offer.seqs[0]
            self._offer_next()


class _Offer:
    """One message is under way at a time. One that is refused goes again at the next tick."""

    def __init__(self, leader, seqs):
        self.leader, self.seqs, self.is_under_way = leader, seqs, False
