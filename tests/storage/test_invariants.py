"""Each invariant is reported when it is broken, and `data repair` mends those that are stored."""

import time
from contextlib import closing, contextmanager

import pytest
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put
from storage.test_data_commands import contents, data

from amqp_server.broker.salvage import check_definitions
from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.invariants import check_store
from amqp_server.persistence.page import GONE, OUT, READY
from amqp_server.persistence.recovery import open_store
from support.amqp import count, drain_bodies, get, publish


@pytest.fixture
def store():
    """Two extents of two messages, of which the first is out, and two more in memory only."""
    store = open_store(SimulatedDisk())
    backlog = store.open_backlog(True)
    store.define(["copy", "a"], {"backlogs": [backlog.id, None, None]})
    for number in range(6):
        put(backlog, b"body", due_ms=100 - number)
        if number in (1, 3):
            Writer(store).checkpoint()
    backlog.take(0, 4)
    assert check_store(store) + check_definitions(store) == []
    return store


BREAKAGES = {
    "backlog.ready += 1": "counts 6 ready messages, and has 5",
    "backlog.out = 0": "counts 0 messages out, and has 1",
    "backlog.damaged = 2": "more messages are set aside",
    "backlog.ready_bytes += 1": "counts 21 ready bytes, and has 20",
    "backlog.out_bytes = 0": "counts 0 bytes out, and has 4",
    "backlog.durable_bytes = 0": "counts 0 durable bytes, and has 24",
    "backlog.next_page = 0": "next page's number is in use",
    "backlog.due_ms = 96": "due before the backlog says",
    "backlog._dues.clear()": "the backlog won't look here",
    "backlog._line.clear()": "not in line",
    "page.in_line = False": "not in line",
    "page.due_ms = 96": "due before the page says",
    "page.extents[1].due_ms = 98": "due before the extent from slot 2 says",
    "page.extents.reverse()": "out of order",
    "page.saved = 3": "reach past what is saved",
    "page.extents.pop()": "2 messages are neither in an extent nor waiting",
    "page.saved = 5": "1 messages are neither in an extent nor waiting",
    "page.states.append(GONE)": "differ in length",
    "page.states[1] = READY | OUT": "neither ready nor out, or both",
    "page.states[5] = GONE": "gone is still in memory",
    "page.live -= 1": "counts 5 messages, and has 6",
    "page.durable -= 1": "counts 5 durable messages",
    "page.cursor = 2": "before its cursor",
    "page.memory_bytes = store.pager.memory_bytes = 1": "page 0: it counts 1 bytes in memory",
    "page.listed = False": "the pager doesn't know",
    "store.pager.memory_bytes = 1": "counts 1 bytes in memory",
    "store.pager.pages.clear()": "the pager lists other pages",
    "store.next_backlog = 1": "next backlog's id is in use",
    "store.drop_backlog(backlog)": "the copy of queue a names backlog 1, which is not stored",
    "store.define(['copy', 'b'], {'backlogs': [1]})": "belongs both to the copy of queue a and",
    "store.undefine(['copy', 'a'])": "backlog 1 has 6 messages, and no owner",
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_a_broken_invariant_is_named(store, breakage):
    parts = {"store": store, "backlog": store.backlogs[1], "page": store.backlogs[1].pages[0]}
    exec(breakage, parts | {"GONE": GONE, "OUT": OUT, "READY": READY})
    assert BREAKAGES[breakage] in "\n".join(check_store(store) + check_definitions(store))


@pytest.fixture
def broker(start_broker, connect):
    """A stopped one, with a message in `orders` that has expired since, or soon will."""
    broker = start_broker()
    channel = connect(broker)
    channel.queue_declare("orders", durable=True, arguments={"x-dead-letter-exchange": "amq.topic"})
    channel.queue_declare("dead", durable=True)
    channel.queue_bind("dead", "amq.topic", "#")
    publish(channel, "orders", b"stays", delivery_mode=2)
    channel.connection.close()
    broker.stop()
    with editing(broker) as store:
        backlog = store.backlogs[1]
        backlog.put(backlog.read(0), 0, True, int(time.time() * 1000))
    assert "no damage" in data("check", broker.data_dir)
    return broker


@contextmanager
def editing(broker):
    """What a bug of ours could have stored, with correct checksums."""
    with closing(Directory(broker.data_dir)) as disk:
        yield (store := open_store(disk))
        close_store(store)


def test_a_due_time_that_is_too_late_is_found_and_mended(broker, connect):
    with editing(broker) as store:
        store.backlogs[1].pages[1].extents[0].due_ms *= 2
        store.backlogs[1].durable_bytes += 1
    before = contents(broker.data_dir)
    report = data("check", broker.data_dir, status=1)
    assert "queue 'orders' in vhost '/': page 1: a message is due before the extent" in report
    assert "it counts 11 durable bytes, and has 10" in report
    assert contents(broker.data_dir) == before
    assert "repaired" in data("repair", broker.data_dir)
    assert "no damage" in data("check", broker.data_dir)
    channel = connect(broker.start())
    assert get(channel, "dead").headers["x-first-death-reason"] == "expired"
    assert count(channel, "orders") == 1


def test_a_missing_backlog_and_one_without_an_owner_are_found_and_mended(broker, connect):
    with editing(broker) as store:
        store.drop_backlog(store.backlogs[2])
        store.undefine(["queue", "/", "orders"])
    report = data("check", broker.data_dir, status=1)
    assert "queue 'dead' in vhost '/' names backlog 2, which is not stored" in report
    assert "backlog 1 has 2 messages, and no owner" in report
    data("repair", broker.data_dir)
    assert count(connect(broker.start()), "dead") == 0
    # With its queue unknown, a due time may be the end of a delay, so that message stays too.
    assert drain_bodies(connect(broker, "lost+found"), "recovered-1") == [b"stays"] * 2


def test_a_repair_says_what_it_cannot_mend(broker):
    with editing(broker) as store:
        store.define(["queue", "/", "twin"], store.definition(["queue", "/", "orders"]))
    assert "can't mend this: backlog 1 belongs both" in data("repair", broker.data_dir, status=1)
