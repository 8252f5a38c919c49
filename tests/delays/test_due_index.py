"""The due index against a plain dict, with so little memory that pages come and go all the time."""

import random
from contextlib import closing

import pytest

from amqp_server.persistence.checkpoint import close_store, make_checkpoint
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.due import due_messages
from amqp_server.persistence.message import NEVER, Message
from amqp_server.persistence.recovery import open_store

BODY = bytes(300)


@pytest.fixture
def store(tmp_path):
    with closing(Directory(tmp_path / "data")) as disk:
        store = open_store(disk, budget_bytes=300_000, page_file_bytes=200_000)
        yield store
        store.pager.reads.close()


def fire(backlog, now_ms):
    """Remove what is due, and return it as (due_ms, seq)."""
    fired = []
    while backlog.due_ms <= now_ms:
        for seq in due_messages(backlog, now_ms):
            message = backlog.read(seq)
            if message is not None:
                fired.append((message.due_ms, seq))
                backlog.take(seq, len(BODY))
                backlog.remove(seq, len(BODY), False)
    return fired


@pytest.mark.parametrize("spread_ms", [0, 5, 400])
@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_due_messages_are_found_in_due_order(store, seed, spread_ms):
    chance, backlog = random.Random(seed), store.open_backlog(True)
    ready, out, now_ms, total = {}, {}, 0, 0
    for step in range(150):
        for _ in range(chance.randrange(150) if step < 100 else 0):
            due_ms = NEVER if chance.random() < 0.05 else now_ms + 99 + chance.randint(0, spread_ms)
            seq = backlog.put(Message(b"", b"", BODY, 0), chance.randrange(2), True, due_ms)
            ready[seq] = due_ms
        for seq in chance.sample(list(ready), min(len(ready), 10)):
            backlog.take(seq, len(BODY))
            out[seq] = ready.pop(seq)
        for seq in chance.sample(list(out), len(out) // 20):
            due_ms = out.pop(seq)
            if chance.random() < 0.5:
                backlog.remove(seq, len(BODY), True)
            else:
                backlog.give_back(seq, len(BODY), due_ms)
                ready[seq] = due_ms
        store.pager.relieve()
        if step % 40 == 39:
            make_checkpoint(store, store.disk.free_bytes())
        now_ms += chance.randrange(10)
        expected = sorted((due_ms, seq) for seq, due_ms in ready.items() if due_ms <= now_ms)
        assert fire(backlog, now_ms) == expected
        total += len(expected)
        for _, seq in expected:
            del ready[seq]
    assert total > 3000


@pytest.mark.parametrize("seed", range(4))
def test_no_message_is_stranded_or_listed_twice_whatever_leaves(store, seed):
    """Large bodies cut answers short, the caller stops early, and the store is reopened."""
    chance, backlog = random.Random(seed), store.open_backlog(True)
    waiting, now_ms = {}, 0
    for _ in range(400):
        body = bytes(1_500_000 if chance.random() < 0.05 else 300)
        due_ms = chance.randrange(1, 1000)
        waiting[backlog.put(Message(b"", b"", body, 0), 0, True, due_ms)] = due_ms
        store.pager.relieve()
    while waiting:
        now_ms += chance.choice([0, 0, 0, 200])
        assert backlog.due_ms <= min(waiting.values())
        answer = due_messages(backlog, now_ms)
        assert len(set(answer)) == len(answer)
        for seq in answer[: chance.choice([0, 3, 1000])]:
            assert min(waiting.values()) == waiting.pop(seq) <= now_ms
            body_bytes = len(backlog.read(seq).body)
            backlog.take(seq, body_bytes)
            backlog.remove(seq, body_bytes, False)
        if chance.random() < 0.05:
            close_store(store)
            store = open_store(store.disk, budget_bytes=300_000, page_file_bytes=200_000)
            backlog = store.backlogs[backlog.id]
    store.pager.reads.close()


def test_a_damaged_extent_costs_only_its_own_messages(store, tmp_path):
    backlog = store.open_backlog(True)
    for due_ms in random.Random(0).sample(range(1, 2001), 2000):
        backlog.put(Message(b"", b"", BODY, 0), 0, True, due_ms)
    store.pager.relieve()
    with min((tmp_path / "data").glob("pages-*")).open("r+b") as file:
        file.write(b"damage")
    fired = fire(backlog, 2000)
    assert 0 < backlog.damaged < 100
    assert len(fired) + backlog.damaged == 2000
    assert fired == sorted(fired)
