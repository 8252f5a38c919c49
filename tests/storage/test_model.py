"""Random operations on a store, against a dictionary."""

from dataclasses import dataclass
from random import Random

import pytest
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put, remove

from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.message import NEVER
from amqp_server.persistence.recovery import open_store


@dataclass
class Held:
    body: bytes
    rank: int
    durable: bool
    due_ms: int
    is_out: bool = False
    redelivered: bool = False
    returns: int = 0


class Model:
    def __init__(self, seed):
        self.random, self.disk, self.now_ms = Random(seed), SimulatedDisk(), 1000
        self.held = {}  # by sequence number, in the order in which they came
        self._open()

    def _open(self):
        self.store = open_store(self.disk, 60_000, 50_000)
        self.writer = Writer(self.store)
        self.backlog = self.store.backlogs.get(1) or self.store.open_backlog(True)

    def _ready(self):
        ready = [seq for seq, held in self.held.items() if not held.is_out]
        return sorted(ready, key=lambda seq: -self.held[seq].rank)

    def put(self):
        random = self.random
        rank, spread_ms = random.choice([0, 0, 0, 1, 2]), random.choice([None, 1, 3000])
        for _ in range(random.choice([1, 10, 100, 700])):
            due_ms = self.now_ms + 500 + random.randrange(spread_ms) if spread_ms else NEVER
            held = Held(random.randbytes(random.randrange(60)), rank, random.random() < 0.8, due_ms)
            self.held[put(self.backlog, held.body, rank, held.durable, due_ms)] = held

    def take(self):
        for seq in self._ready()[: self.random.choice([1, 30, 500])]:
            held = self.held[seq]
            assert self.backlog.first() == seq
            assert self.backlog.read(seq).body == held.body
            assert self.backlog.returns_of(seq) == held.returns
            assert self.backlog.take(seq, len(held.body)) == held.redelivered
            held.is_out = True

    def settle(self):
        for seq, held in list(self.held.items()):
            if held.is_out and self.random.random() < 0.8:
                self.backlog.remove(seq, len(held.body), True)
                del self.held[seq]
            elif held.is_out and self.random.random() < 0.5:
                held.is_out, held.redelivered, held.returns = False, True, held.returns + 1
                self.backlog.set_returns(seq, held.returns)
                self.backlog.give_back(seq, len(held.body), held.due_ms)

    def expire(self):
        self.now_ms += self.random.randrange(400)
        expired = {}
        while self.backlog.due_ms <= self.now_ms:
            for seq in due_messages(self.backlog, self.now_ms):
                expired[seq] = remove(self.backlog, seq)
        due = [seq for seq in self._ready() if self.held[seq].due_ms <= self.now_ms]
        assert expired == {seq: self.held.pop(seq).body for seq in due}

    def purge(self):
        assert self.backlog.purge() == len([self.held.pop(seq) for seq in self._ready()])

    def checkpoint(self):
        self.writer.checkpoint()

    def restart(self):
        is_clean = self.random.random() < 0.5
        if is_clean:
            close_store(self.store)
        else:
            self.writer.sync()
        self.disk = self.disk.after_power_loss(self.random)
        self._open()
        self.held = {seq: held for seq, held in self.held.items() if held.durable}
        for held in self.held.values():
            held.redelivered |= held.is_out or not is_clean
            held.is_out = False

    def check_totals(self):
        ready = [len(self.held[seq].body) for seq in self._ready()]
        assert (self.backlog.ready, self.backlog.ready_bytes) == (len(ready), sum(ready))
        assert self.backlog.out == len(self.held) - len(ready)
        assert check_store(self.store) == []
        pager = self.store.pager
        pager.relieve()
        in_memory = [each for page in self.backlog.pages.values() for each in page.messages if each]
        assert sum(each.memory_bytes for each in in_memory) == pager.memory_bytes
        assert pager.memory_bytes <= pager.budget_bytes


@pytest.mark.parametrize("seed", range(5))
def test_a_paged_backlog_behaves_like_a_sorted_list(seed):
    model = Model(seed)
    weights = {model.put: 12, model.take: 6, model.settle: 5, model.expire: 6}
    weights |= {model.purge: 0.3, model.checkpoint: 3, model.restart: 2}
    for step in model.random.choices(list(weights), weights.values(), k=100):
        step()
        model.check_totals()
