"""Real stores take turns at leading and mirroring, against a dictionary for each."""

from random import Random
from typing import NamedTuple

import msgpack
import pytest
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put, remove

from amqp_server.broker.salvage import check_definitions
from amqp_server.cluster.replication.copies import PUT, REMOVE, ROLES, Copy, Recorder
from amqp_server.cluster.replication.differences import CopyDifferences
from amqp_server.persistence.copying import reclaim
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.page import GONE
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

    def apply(self, records):
        records = msgpack.unpackb(msgpack.packb(records))
        self.copy.apply(records)
        self.store.pager.relieve()
        for kind, role, *rest in records:
            if kind == PUT:
                self.held[role, rest[0]] = Held(rest[6], *rest[1:4])
            elif kind == REMOVE:
                self.held.pop((role, rest[0]), None)
            elif len(rest) == 1:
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
        self._lead()

    def _lead(self):
        self.epoch += 1
        self.records, self.out = [], []
        for role in range(ROLES):
            backlog = self.leader.copy.backlog(role)
            backlog.start_pages(self.epoch << 24)
            backlog.tap = Recorder(
                role, backlog, lambda record, _: self.records.append(record), pytest.fail
            )
        self.relink()

    def relink(self):
        """What was on its way is lost."""
        self.records.clear()
        self.chunks = CopyDifferences(self.leader.copy).chunks(self.mirror.copy.inventory())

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

    def copy_more(self):
        self.send()
        chunk = next(self.chunks, None)
        if chunk is None:
            assert self.mirror.held == self.leader.held
        else:
            self.mirror.apply(chunk[0])
        return chunk

    def checkpoint(self):
        self.random.choice([self.leader, self.mirror]).writer.checkpoint()

    def restart_mirror(self):
        self.mirror.restart()
        self.mirror.check()
        self.relink()

    def swap(self):
        for _, backlog in self.leader.copy.present():
            backlog.tap = None
            backlog.start_pages(0)
            reclaim(backlog)
        self.leader, self.mirror = self.mirror, self.leader
        self._lead()


@pytest.mark.parametrize("seed", range(4))
def test_a_mirror_becomes_equal_to_its_leader_and_stays_so_through_a_restart(seed):
    pair = Pair(seed)
    weights = {pair.publish: 8, pair.settle: 6, pair.deliver: 2, pair.purge: 0.7, pair.send: 3}
    weights |= {pair.copy_more: 8, pair.relink: 2, pair.checkpoint: 2}
    weights |= {pair.restart_mirror: 3, pair.swap: 3}
    for step in pair.random.choices(list(weights), weights.values(), k=60):
        step()
    while pair.copy_more():
        pass
    pair.leader.check()
    pair.mirror.check()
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
