"""What is written, and that the disk comes back."""

from itertools import pairwise

import pytest
from fuzz.bench import Bench
from fuzz.frames import LOGIN, converse
from pika import spec
from storage.simulation.disk import SimulatedDisk
from storage.stores import Writer, put, remove, take_all

from amqp_server.persistence.message import Message
from amqp_server.persistence.recovery import open_store
from support.raw import method_frame

FILE_BYTES = 200_000
BODIES = [b"%04d" % number * 250 for number in range(2000)]


@pytest.fixture
def store():
    return open_store(SimulatedDisk(), 100_000, FILE_BYTES)


def size_of(store, prefix):
    return sum(store.disk.size(name) for name in store.disk.names() if name.startswith(prefix))


def test_a_message_that_is_acknowledged_soon_never_reaches_a_page_file(store):
    backlog = store.open_backlog(True)
    for body in BODIES:
        remove(backlog, put(backlog, body))
        store.pager.relieve()
    Writer(store).checkpoint()
    assert size_of(store, "pages") == 0


def test_paging_out_writes_about_as_much_as_has_just_come_in():
    store = open_store(SimulatedDisk(), 1_500_000)
    backlog, written = store.open_backlog(True), [0]
    for body in BODIES:
        put(backlog, body)
        store.pager.relieve()
        written.append(size_of(store, "pages"))
    assert 0 < max(after - before for before, after in pairwise(written)) < 100_000
    assert take_all(backlog) == BODIES


def test_a_body_is_journalled_once_however_many_queues_it_reaches(store):
    message = Message(b"\0\0", b"header", b"a body like no other", 1)
    for _ in range(10):
        store.open_backlog(True).put(message, 0, True)
    Writer(store).sync()
    assert store.disk.contents()["journal-00000001"].count(message.body) == 1
    recovered = open_store(store.disk)
    assert [take_all(each) for each in recovered.backlogs.values()] == [[message.body]] * 10


def test_changes_with_nowait_share_a_sync():
    bench, names = Bench(), [f"q{number}" for number in range(20)]
    methods = [spec.Queue.Declare(queue=name, durable=True, nowait=True) for name in names]
    methods += [spec.Queue.Bind(0, name, "amq.fanout", "", True) for name in names]
    methods += [spec.Queue.Delete(queue=name, nowait=True) for name in names[10:]]
    converse(bench, [LOGIN])
    journal = bench.broker.store.journal
    before = journal.synced
    converse(bench, [LOGIN + b"".join(map(method_frame, methods))])
    assert journal.synced == before + 1
    vhost = bench.restarted().broker.vhosts["/"]
    assert (list(vhost.queues), len(vhost.exchanges["amq.fanout"].bindings)) == (names[:10], 10)


def test_many_small_queues_share_a_file(store):
    for _ in range(1000):
        put(store.open_backlog(True), b"x")
    Writer(store).checkpoint()
    assert sorted(store.disk.names()) == ["format", "pages-00000001", "snapshot"]


@pytest.mark.parametrize("how", ["drain", "purge", "drop"])
def test_an_emptied_backlog_gives_back_all_its_disk(store, how):
    backlog, writer = store.open_backlog(True), Writer(store)
    for body in BODIES:
        put(backlog, body)
    writer.sync()
    writer.checkpoint()
    assert size_of(store, "pages") > sum(map(len, BODIES))
    {"drain": take_all, "purge": type(backlog).purge, "drop": store.drop_backlog}[how](backlog)
    writer.checkpoint()
    assert sorted(store.disk.names()) == ["format", "snapshot"]


def test_a_slow_queue_does_not_pin_the_disk_of_a_busy_one(store):
    slow, busy, writer = store.open_backlog(True), store.open_backlog(True), Writer(store)
    for number, body in enumerate(BODIES):
        put(busy, body)
        if number % 100 == 0:
            put(slow, body)
            writer.checkpoint()
    take_all(busy)
    writer.checkpoint()
    writer.checkpoint()
    assert size_of(store, "pages") < FILE_BYTES / 2
    assert take_all(open_store(store.disk).backlogs[slow.id]) == BODIES[::100]
