"""Real stores take turns at leading and mirroring, against a dictionary for each."""

from random import Random
from typing import NamedTuple

import msgpack
import pytest
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put, remove

from amqp_server.broker.salvage import check_definitions
from amqp_server.cluster.placement import Placement, first_page
from amqp_server.cluster.replication.copies import PURGE, PUT, REMOVE, ROLES, Copy, Recorder
from amqp_server.cluster.replication.differences import CopyDifferences, unseen_messages
from amqp_server.persistence.copying import reclaim
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.page import GONE, REDELIVERED, SLOT_BITS, SLOT_MASK
from amqp_server.persistence.recovery import open_store


class Held(NamedTuple):
    body: bytes
    rank: int
    durable: bool
    due_ms: int


class Replica:
    def __init__(self, random):
        self.random, self.disk, self.held = random, SimulatedDisk(), {}  # by role and seq
        self._open()

    def _open(self):
        self.store = open_store(self.disk, 60_000, 200_000)
        self.writer, self.copy = Writer(self.store), Copy(self.store, "id", True)
        if saved := self.store.definition(["copy", "id"]):
            self.copy.restore(saved)

    def restart(self):
        self.writer.sync()
        self.disk = self.disk.after_power_loss(self.random)
        self._open()
        self.held = {key: held for key, held in self.held.items() if held.durable}

    def backup(self):
        self.writer.sync()
        return self.disk.after_power_loss(self.random), dict(self.held)

    def put_back(self, backup):
        self.disk, self.held = backup[0].after_power_loss(self.random), backup[1]
        self._open()
        self.held = {key: held for key, held in self.held.items() if held.durable}

    def has_seen(self, role, seq):
        return self.copy.seen[role].slots_of(seq >> SLOT_BITS)[seq & SLOT_MASK] == 1

    def adopt(self, records):
        taken = []
        self.copy.adopt(msgpack.unpackb(msgpack.packb(records)), taken)
        self._note(taken)
        return taken

    def apply(self, records):
        records = msgpack.unpackb(msgpack.packb(records))
        self.copy.apply(records)
        self._note(records)

    def _note(self, records):
        self.store.pager.relieve()
        for kind, role, *rest in records:
            if kind == PUT:
                self.held[role, rest[0]] = Held(rest[6], *rest[1:4])
            elif kind == REMOVE:
                self.held.pop((role, rest[0]), None)
            elif kind == PURGE:
                staying = {(role, seq) for seq in rest[0]}
                self.held = {k: v for k, v in self.held.items() if k[0] != role or k in staying}

    def contents(self):
        found = {}
        for role, backlog in self.copy.present():
            for page in list(backlog.pages.values()):
                for seq in [page.seq(at) for at, state in enumerate(page.states) if state != GONE]:
                    message, durable = backlog.read(seq), backlog.is_durable(seq)
                    found[role, seq] = Held(message.body, page.rank, durable, message.due_ms)
        return found

    def check(self):
        assert check_store(self.store) + check_definitions(self.store) == []
        assert self.contents() == self.held
        for role, backlog in self.copy.present():
            sizes = [len(held.body) for key, held in self.held.items() if key[0] == role]
            assert backlog.ready + backlog.out == len(sizes)
            assert backlog.ready_bytes + backlog.out_bytes == sum(sizes)


class Pair:
    def __init__(self, seed):
        self.random, self.epoch = Random(seed), 0
        self.leader, self.mirror = Replica(self.random), Replica(self.random)
        self.backups = {each: each.backup() for each in (self.leader, self.mirror)}
        self._lead()

    def _lead(self):
        self.epoch += 1
        self.records, self.out = [], []
        copy = self.leader.copy
        backlogs = [copy.backlog(role) for role in range(ROLES)]
        copy.number_from(first_page(Placement(self.epoch, self.epoch, "", {}), "", 0))
        for role, backlog in enumerate(backlogs):
            backlog.tap = Recorder(role, backlog, copy.seen[role], self._record, pytest.fail)
        self.relink()

    def _record(self, record, _size_bytes):
        self.records.append(record)

    def relink(self):
        """What was on its way is lost."""
        self.records.clear()
        self.chunks = CopyDifferences(self.leader.copy).chunks(self.mirror.copy.inventory())
        self.offers = unseen_messages(self.mirror.copy, self.leader.copy.seen_spans()) or iter([])

    def _ready(self, most):
        ready = sorted(self.leader.held.keys() - set(self.out))
        return self.random.sample(ready, min(len(ready), self.random.choice([1, 20, most])))

    def put(self, role, held):
        self.leader.held[role, put(self.leader.copy.backlog(role), *held)] = held

    def publish(self):
        random = self.random
        rank, share = random.choice([0, 0, 1]), random.choice([0.5, 1])
        for _ in range(random.choice([1, 30, 600])):
            due_ms = random.choice([NEVER, random.randrange(1, 1000)])
            self.put(0, Held(random.randbytes(40), rank, random.random() < share, due_ms))
        self.leader.store.pager.relieve()

    def settle(self):
        for role, seq in self._ready(400):
            remove(self.leader.copy.backlog(role), seq)
            held = self.leader.held.pop((role, seq))
            if self.random.random() < 0.2:
                self.put((role + 1) % ROLES, held)

    def deliver(self):
        for role, seq in self._ready(50):
            backlog = self.leader.copy.backlog(role)
            backlog.take(seq, len(backlog.read(seq).body))
            self.out.append((role, seq))

    def purge(self):
        self.leader.copy.backlog(0).purge()
        held, out = self.leader.held, set(self.out)
        self.leader.held = {key: held[key] for key in held if key[0] != 0 or key in out}

    def send(self):
        self.mirror.apply(self.records)
        self.records.clear()

    def offer_more(self):
        chunk = next(self.offers, None)
        if chunk is not None:
            self.records += self.leader.adopt(chunk[0])
        return chunk

    def copy_more(self):
        self.send()
        chunk = next(self.chunks, None)
        if chunk is None and self.offer_more():
            return True
        if chunk is None:
            assert self.mirror.held == self.leader.held
        else:
            self.mirror.apply(chunk[0])
        return chunk

    def level(self):
        while self.copy_more():
            pass
        self.leader.check()
        self.mirror.check()

    def save_seen(self):
        self.random.choice([self.leader, self.mirror]).copy.save_seen()

    def back_up(self):
        self.backups[self.leader] = self.leader.backup()

    def put_back_leader(self):
        self.leader.put_back(self.backups[self.leader])
        self.leader.check()
        self._lead()

    def checkpoint(self):
        self.random.choice([self.leader, self.mirror]).writer.checkpoint()

    def restart_mirror(self):
        self.mirror.restart()
        self.mirror.check()
        self.relink()

    def swap(self):
        self.leader.copy.stop_numbering()
        for _, backlog in self.leader.copy.present():
            backlog.tap = None
            reclaim(backlog)
        self.leader, self.mirror = self.mirror, self.leader
        self._lead()


@pytest.mark.parametrize("seed", range(6))
def test_a_mirror_becomes_equal_to_its_leader_and_stays_so_through_a_restart(seed):
    pair = Pair(seed)
    weights = {pair.publish: 8, pair.settle: 6, pair.deliver: 2, pair.purge: 0.7, pair.send: 3}
    weights |= {pair.copy_more: 8, pair.relink: 2, pair.checkpoint: 2}
    weights |= {pair.restart_mirror: 3, pair.swap: 3, pair.offer_more: 4, pair.save_seen: 3}
    weights |= {pair.back_up: 2, pair.put_back_leader: 2}
    for step in pair.random.choices(list(weights), weights.values(), k=60):
        step()
    pair.level()
    backlog, held = pair.mirror.copy.backlog(0), pair.leader.held
    due = set()
    while backlog.due_ms <= 500:
        due |= {(0, seq) for seq in due_messages(backlog, 500) if remove(backlog, seq)}
    assert due == {key for key in held if key[0] == 0 and held[key].due_ms <= 500}
    rest = sorted((-held[key].rank, key[1]) for key in held.keys() - due if key[0] == 0)
    for _, seq in rest:
        assert backlog.first() == seq
        remove(backlog, seq)


def test_a_message_that_is_removed_and_put_back_in_one_batch_survives_a_restart():
    pair = Pair(0)
    pair.put(0, Held(b"kept", 0, True, NEVER))
    [put_record] = pair.records
    pair.send()
    pair.mirror.writer.sync()
    pair.mirror.apply([[REMOVE, 0, put_record[2], 4, True], put_record])
    pair.mirror.restart()
    assert pair.mirror.contents() == pair.leader.held


@pytest.mark.parametrize(("count", "body_bytes", "most_times"), [(3000, 100, 4), (300, 20_000, 12)])
def test_lost_transient_messages_are_put_back_between_saved_ones(count, body_bytes, most_times):
    pair = Pair(0)
    for number in range(count):
        pair.put(0, Held(pair.random.randbytes(body_bytes), 0, number % 2 == 0, NEVER))
    pair.send()
    pair.mirror.writer.checkpoint()
    pair.restart_mirror()
    files = pair.mirror.store.pager.files
    before_bytes = sum(files.sizes.values())
    while pair.copy_more():
        pass
    assert sum(files.sizes.values()) - before_bytes < most_times * count * body_bytes
    pair.mirror.writer.checkpoint()
    pair.mirror.check()
    pair.restart_mirror()


def publish(pair, *bodies, role=0):
    for body in bodies:
        pair.put(role, Held(body, 0, True, NEVER))


def settle(pair, body):
    [(role, seq)] = [key for key, held in pair.leader.held.items() if held.body == body]
    remove(pair.leader.copy.backlog(role), seq)
    del pair.leader.held[role, seq]


def bodies(replica):
    return [held.body for _, held in sorted(replica.contents().items())]


@pytest.mark.parametrize("role", range(ROLES))
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_leader_that_is_put_back_gets_the_later_messages_from_its_mirror(role, is_checkpointed):
    pair = Pair(0)
    later = [b"%d" % number for number in range(2500)]
    publish(pair, b"early", role=role)
    if is_checkpointed:
        pair.leader.writer.checkpoint()
    pair.back_up()
    publish(pair, *later, role=role)
    pair.send()
    pair.put_back_leader()
    publish(pair, b"new", role=role)
    pair.level()
    assert unseen_messages(pair.mirror.copy, pair.leader.copy.seen_spans()) is None
    for replica in pair.leader, pair.mirror:
        replica.restart()
        replica.check()
        assert bodies(replica) == [b"early", *later, b"new"]


def test_an_offer_that_comes_again_brings_back_nothing_that_was_settled_meanwhile():
    pair = Pair(0)
    publish(pair, b"settled", b"kept")
    pair.send()
    pair.put_back_leader()
    records, _ = pair.offer_more()
    settle(pair, b"settled")
    assert pair.leader.adopt(records) == []
    pair.level()
    assert bodies(pair.mirror) == [b"kept"]


def test_an_adopted_message_is_flagged_keeps_its_returns_and_does_not_move_the_numbering():
    pair = Pair(0)
    pair.swap()
    publish(pair, b"returned")
    [(_, seq)] = pair.leader.held
    pair.leader.copy.backlog(0).set_returns(seq, 3)
    backlog = pair.mirror.copy.backlog(0)
    next_page = backlog.next_page
    for records, _ in unseen_messages(pair.leader.copy, pair.mirror.copy.seen_spans()):
        pair.mirror.adopt(records)
    page, slot = backlog.pages[seq >> SLOT_BITS], seq & SLOT_MASK
    assert page.states[slot] & REDELIVERED
    assert page.returns_of(slot) == 3
    assert backlog.next_page == next_page < page.number


def test_a_mirror_learns_what_was_settled_before_it_came_and_trims_a_stale_copy_of_that():
    pair = Pair(0)
    publish(pair, b"settled", b"kept")
    pair.send()
    stale, pair.mirror = pair.mirror, Replica(pair.random)
    settle(pair, b"settled")
    pair.relink()
    pair.level()
    pair.mirror.copy.save_seen()
    pair.restart_mirror()
    pair.swap()
    pair.mirror = stale
    pair.relink()
    pair.level()
    assert bodies(stale) == [b"kept"]


def test_a_leader_that_has_forgotten_what_it_had_seen_trims_nothing():
    pair = Pair(0)
    publish(pair, b"lost in a repair", b"kept")
    pair.send()
    settle(pair, b"lost in a repair")
    pair.leader.copy.save_seen()
    pair.leader.copy.forget_seen()
    pair.back_up()
    pair.put_back_leader()
    pair.level()
    assert bodies(pair.leader) == [b"lost in a repair", b"kept"]


@pytest.mark.parametrize("seed", [0, 5])
def test_after_a_power_loss_a_mirror_holds_all_that_it_has_seen_and_was_not_settled(seed):
    pair = Pair(seed)
    pair.level()
    for number in range(12):
        publish(pair, b"%d" % number)
        pair.send()
        pair.mirror.copy.save_seen()
        if number == seed:
            pair.mirror.writer.sync()
    pair.mirror.put_back((pair.mirror.disk, {}))
    held = pair.mirror.contents()
    assert len(held) > seed
    assert {key for key in pair.leader.held if pair.mirror.has_seen(*key)} == held.keys()


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("order", [range(10), [9, 4, 0, 5]])
def test_damaged_messages_are_healed_one_by_one_and_stay_so(order, is_checkpointed):
    pair = Pair(0)
    sent = [b"%d" % number for number in range(10)]
    publish(pair, *sent)
    puts = list(pair.records)
    pair.send()
    pair.mirror.writer.checkpoint()
    [page] = pair.mirror.copy.backlog(0).pages.values()
    page.extents[0].checksum ^= 1
    pair.mirror.writer.checkpoint()
    pair.mirror.restart()

    def readable():
        backlog = pair.mirror.copy.backlog(0)
        return [it.body for record in puts if (it := backlog.read(record[2]))]

    assert readable() == []
    pair.mirror.apply([puts[number] for number in order])
    assert pair.mirror.copy.backlog(0).damaged == 10 - len(order)
    if is_checkpointed:
        pair.mirror.writer.checkpoint()
    pair.mirror.restart()
    assert readable() == [sent[number] for number in sorted(order)]
    pair.relink()
    pair.level()
    pair.restart_mirror()
