"""Work that is spread over turns, on a broker whose turns the test runs and whose clock counts."""

import gc
import itertools
from collections import Counter
from functools import partial

import pytest
from fuzz.bench import Bench
from fuzz.frames import LOGIN, connect
from pika import spec
from pika.frame import Body, Method, decode_frame

from amqp_server.broker.inspect.pull import Pull
from amqp_server.broker.queues.backend import RETURN
from amqp_server.broker.stalls import PATIENCE_MS
from amqp_server.runtime.scheduler import Timer
from support.load import PERSISTENT, message_frames
from support.raw import method_frame

MANY = 3000
CLOSE = spec.Channel.Close(200, "", 0, 0)


class Client:
    """What it sends is handled at once, and no turn ends until the test says so."""

    def __init__(self, bench):
        self.bench, self.connection = bench, connect(bench)
        self.connection.receive(LOGIN)
        self.call()

    def send(self, *items):
        frames = [item if isinstance(item, bytes) else method_frame(item) for item in items]
        self.connection.receive(b"".join(frames))

    def read(self):
        """Methods, and the bodies of messages."""
        output, received = self.connection.output, []
        while output.size_bytes:
            data = b"".join(output.peek())
            output.consume(len(data))
            self.connection.sent(len(data))
            while data:
                size_bytes, frame = decode_frame(data[:4096])
                data = data[size_bytes:]
                if isinstance(frame, Method | Body):
                    received.append(frame.method if isinstance(frame, Method) else frame.fragment)
        return received

    def call(self, *items):
        self.send(*items)
        received = []
        while True:
            self.bench.settle()
            if not self.connection.output.size_bytes:
                return received
            received += self.read()

    def declare(self, queue, durable=True, **arguments):
        arguments = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
        self.call(spec.Queue.Declare(queue=queue, durable=durable, arguments=arguments))

    def count(self, queue):
        return self.call(spec.Queue.Declare(queue=queue, passive=True))[-1].message_count

    def hold(self, queue, count):
        """Take that many deliveries, and get no more."""
        qos, consume = spec.Basic.Qos(prefetch_count=count), spec.Basic.Consume(0, queue, "held")
        assert len(bodies(self.call(qos, consume))) == count
        self.call(spec.Basic.Cancel("held"))


def messages(queue, numbers, exchange=""):
    return b"".join(message_frames(queue, b"%d" % it, PERSISTENT, exchange) for it in numbers)


def bodies(received):
    return [int(each) for each in received if isinstance(each, bytes)]


def ready(bench, queue):
    return bench.broker.vhosts["/"].queues[queue].figures().ready


def use_up_the_time(bench):
    bench.broker.scheduler.chores.count(10**6)
    bench.broker.scheduler.chores.reserve(1.0)


@pytest.fixture
def bench():
    bench = Bench()
    bench.broker.scheduler.chores.now_s = partial(next, itertools.count(1, 0.0001))
    return bench


@pytest.fixture
def client(bench):
    return Client(bench)


@pytest.fixture
def other(bench):
    return Client(bench)


def test_timers_that_fall_due_together_take_many_turns_and_keep_their_order(bench):
    scheduler, fired = bench.broker.scheduler, []
    for number in range(MANY):
        Timer(scheduler, partial(fired.append, number)).set_after(1)
    bench.turn()
    assert 0 < len(fired) < MANY / 2
    while scheduler.next_timer_ms() <= scheduler.now_ms:
        bench.turn()
    assert fired == list(range(MANY))


def test_a_full_queue_drops_its_head_at_once_in_a_turn_with_no_time_left(bench, client):
    client.declare("dead")
    client.declare("q", max_length=2, dead_letter_exchange="", dead_letter_routing_key="dead")
    use_up_the_time(bench)
    client.send(messages("q", range(3)), spec.Queue.Declare(queue="q", passive=True))
    bench.broker.scheduler.settle()
    assert (ready(bench, "q"), ready(bench, "dead")) == (2, 1)


@pytest.mark.parametrize(
    "request_",
    [spec.Basic.Get(queue="q", no_ack=True), spec.Basic.Consume(queue="q", no_ack=True)],
    ids=["get", "consume"],
)
@pytest.mark.parametrize("cause", ["expiry", "limit"])
def test_no_one_gets_a_message_that_has_yet_to_be_dropped(bench, client, other, request_, cause):
    client.declare("dead")
    client.declare("q", dead_letter_exchange="", dead_letter_routing_key="dead")
    queue = bench.broker.vhosts["/"].queues["q"]
    queue.settings.apply({"message-ttl": 60_000} if cause == "expiry" else {})
    client.call(messages("q", range(MANY)))
    queue.settings.apply({"max-length": 1} if cause == "limit" else {})
    bench.broker.scheduler.now_ms += 60_000
    queue.local.on_settings_changed()
    client.send(messages("q", [MANY]), request_)
    bench.turn()
    assert 0 < ready(bench, "dead") < MANY / 2
    assert bodies(client.read()) == []
    assert other.count("q") <= 1
    assert bodies(client.call()) == [MANY]
    assert bodies(other.call(spec.Basic.Consume(queue="dead", no_ack=True))) == list(range(MANY))


def test_a_delete_lets_what_has_expired_be_dead_lettered_first(bench, client):
    client.declare("dead")
    client.declare("q", message_ttl=60_000, dead_letter_exchange="", dead_letter_routing_key="dead")
    client.call(messages("q", range(MANY)))
    bench.broker.scheduler.now_ms += 60_000
    assert client.call(spec.Queue.Delete(queue="q", if_empty=True))[0].message_count == 0
    assert client.count("dead") == MANY


def test_a_purge_lets_what_has_expired_be_dead_lettered_first(bench, client):
    client.declare("dead")
    client.declare("q", message_ttl=60_000, dead_letter_exchange="", dead_letter_routing_key="dead")
    client.call(messages("q", range(MANY)))
    bench.broker.scheduler.now_ms += 60_000
    assert client.call(spec.Queue.Purge(queue="q"))[0].message_count == 0
    assert client.count("dead") == MANY


def test_a_queue_that_expires_lets_what_expired_before_be_dead_lettered_first(bench, client):
    client.declare("dead")
    dying = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}
    client.declare("q", message_ttl=60_000, expires=70_000, **dying)
    client.call(messages("q", range(MANY)))
    bench.broker.scheduler.now_ms += 70_000
    bench.settle()
    assert "q" not in bench.broker.vhosts["/"].queues
    assert client.count("dead") == MANY


@pytest.mark.parametrize("kind", ["exclusive", "auto_delete"])
@pytest.mark.parametrize("is_commit", [False, True])
def test_a_queue_that_goes_with_its_client_lets_rejections_end_first(
    bench, client, other, kind, is_commit
):
    other.declare("dead")
    dying = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client.call(spec.Queue.Declare(queue="q", arguments=dying, **{kind: True}))
    client.call(messages("q", range(MANY)), spec.Basic.Qos(prefetch_count=MANY))
    assert len(bodies(client.call(spec.Basic.Consume(queue="q")))) == MANY
    rejection = spec.Basic.Nack(0, True, False)
    if is_commit:
        client.call(spec.Tx.Select(), rejection)
    client.send(spec.Tx.Commit() if is_commit else rejection)
    client.connection.abort("gone")
    bench.settle()
    assert "q" not in bench.broker.vhosts["/"].queues
    assert other.count("dead") == MANY


def bind_to_fanout(client, count, **arguments):
    names = [f"q{number}" for number in range(count)]
    for name in names:
        client.declare(name, **arguments)
        client.call(spec.Queue.Bind(queue=name, exchange="amq.fanout"))
    return names


def test_the_fan_out_of_dead_letters_counts_and_each_is_in_one_batch(bench, client):
    names = bind_to_fanout(client, 300)
    client.declare("source", dead_letter_exchange="amq.fanout")
    client.call(messages("source", range(50)))
    client.hold("source", 50)
    client.send(spec.Basic.Nack(0, True, False))
    bench.turn()
    restarted = bench.crashed()
    assert 0 < ready(restarted, "q0") < 25
    assert {ready(restarted, name) for name in names} == {50 - ready(restarted, "source")}
    assert client.count("q0") == 50


def test_a_publish_to_very_many_queues_takes_many_turns_and_one_batch(bench, client):
    names = [f"q{number}" for number in range(4200)]
    client.call(*[spec.Queue.Declare(queue=name, durable=True, nowait=True) for name in names])
    client.call(*[spec.Queue.Bind(0, name, "amq.fanout", nowait=True) for name in names])
    client.call(spec.Confirm.Select())
    client.send(messages("", [1], "amq.fanout"), messages(names[-1], [2]))
    assert (ready(bench, names[0]), ready(bench, names[-1])) == (1, 0)
    bench.broker.scheduler.run_jobs()
    assert client.read() == []
    assert bench.broker.store.journal.next_batch() is None
    assert client.call()[-1].delivery_tag == 2
    restarted = bench.crashed()
    assert {ready(restarted, name) for name in names[:-1]} == {1}
    assert bodies(client.call(spec.Basic.Consume(queue=names[-1], no_ack=True))) == [1, 2]


@pytest.mark.parametrize("overflow", ["drop-head", "reject-publish-dlx"])
def test_full_queues_that_dead_letter_into_each_other_take_many_turns(bench, client, overflow):
    names = bind_to_fanout(
        client, 6, max_length=0, overflow=overflow, dead_letter_exchange="amq.fanout"
    )
    client.declare("all")
    client.call(spec.Queue.Bind(queue="all", exchange="amq.fanout"))
    client.send(messages("", [1], "amq.fanout"))
    bench.turn()
    assert ready(bench, "all") < 1000
    bench.settle()
    assert ready(bench, "all") == 1957  # one for each way through them that repeats none
    assert [client.count(name) for name in names] == [0] * 6


def test_letters_that_wait_for_their_turn_outlast_their_binding(bench, client, other):
    bind_to_fanout(
        client,
        300,
        max_length=0,
        overflow="reject-publish-dlx",
        dead_letter_exchange="amq.direct",
        dead_letter_routing_key="k",
    )
    client.declare("dead")
    client.call(spec.Queue.Bind(queue="dead", exchange="amq.direct", routing_key="k"))
    use_up_the_time(bench)
    client.send(messages("", [1], "amq.fanout"))
    other.call(spec.Queue.Unbind(queue="dead", exchange="amq.direct", routing_key="k"))
    assert client.count("dead") == 300


def test_a_publisher_whose_messages_die_into_a_fanout_is_slowed(bench, client):
    bind_to_fanout(client, 300)
    client.declare("source", message_ttl=0, dead_letter_exchange="amq.fanout")
    client.send(messages("source", range(100)))
    assert not client.connection.flow.wants_input()
    bench.turn()
    assert ready(bench, "q0") < 50
    assert bodies(client.call(spec.Basic.Consume(queue="q0", no_ack=True))) == list(range(100))


def test_a_long_line_for_many_consumers_is_delivered_over_many_turns(bench, client):
    client.declare("q")
    consumers = [Client(bench) for _ in range(4)]
    client.call(messages("q", range(4 * MANY)))
    for consumer in consumers:
        consumer.send(spec.Basic.Consume(queue="q", no_ack=True))
    bench.broker.scheduler.settle()
    assert ready(bench, "q") > 2 * MANY
    received = [bodies(consumer.call()) for consumer in consumers]
    assert sorted(itertools.chain(*received)) == list(range(4 * MANY))
    assert all(each == sorted(each) for each in received)


@pytest.mark.parametrize(
    "method",
    [CLOSE, spec.Basic.Nack(0, True, True), spec.Basic.Recover(True), None],
    ids=["close", "nack", "recover", "vanish"],
)
@pytest.mark.parametrize("is_get", [False, True])
def test_nothing_overtakes_a_message_that_is_still_to_be_put_back(
    bench, client, other, method, is_get
):
    client.declare("q")
    client.call(messages("q", range(MANY + 1)))
    client.hold("q", MANY)
    use_up_the_time(bench)
    client.connection.abort("gone") if method is None else client.send(method)
    assert 1 < ready(bench, "q") < MANY / 2
    assert client.read() == []
    gets = [spec.Basic.Get(queue="q", no_ack=True)] * (MANY // 10 * is_get)
    received = other.call(*gets, spec.Basic.Consume(queue="q", no_ack=True))
    assert bodies(received) == list(range(MANY + 1))


def test_nothing_overtakes_the_messages_that_gets_of_the_api_put_back(bench, client):
    client.declare("q")
    client.call(messages("q", range(MANY + 1)))
    vhost = bench.broker.vhosts["/"]
    pulls = [Pull(vhost.queues["q"].local, RETURN, vhost.counters) for _ in range(2)]
    ends = [pull.start(MANY, 10**9) for pull in pulls]
    assert 0 < len(pulls[0].pulled) < MANY
    received = client.call(spec.Basic.Consume(queue="q", no_ack=True))
    assert bodies(received) == list(range(MANY + 1))
    assert all(end.is_ready for end in ends)
    assert [int(each.message.body) for each in pulls[0].pulled] == list(range(MANY))


def test_close_ok_comes_once_many_acks_are_stored(bench, client):
    client.declare("q")
    client.call(messages("q", range(MANY)))
    client.hold("q", MANY)
    use_up_the_time(bench)
    client.send(spec.Basic.Ack(MANY - 1, True), CLOSE)
    while not client.read():
        bench.turn()
    assert ready(bench.crashed(), "q") == 1


def begin_a_long_commit(client):
    """It moves `MANY` messages from one queue to another."""
    client.declare("from")
    client.declare("to")
    client.call(messages("from", range(MANY)))
    client.hold("from", MANY)
    client.call(spec.Tx.Select(), messages("to", range(MANY)), spec.Basic.Ack(0, True))
    client.send(spec.Tx.Commit())
    assert 0 < ready(client.bench, "to") < MANY


@pytest.mark.parametrize("vanishes", [False, True])
def test_a_crash_keeps_all_of_a_long_commit_or_none(bench, client, vanishes):
    begin_a_long_commit(client)
    if vanishes:
        client.connection.abort("gone")
    stored = []
    while not bench.broker.scheduler.chores.is_idle():
        bench.turn()
        restarted = bench.crashed()
        stored.append((ready(restarted, "from"), ready(restarted, "to")))
    assert set(stored) == {(MANY, 0), (0, MANY)}
    assert [type(each) for each in client.call()] == [spec.Tx.CommitOk] * (not vanishes)
    assert (ready(bench, "from"), client.connection.flow.unfinished_bytes) == (0, 0)


@pytest.mark.parametrize("queue", ["from", "to"])
def test_a_queue_may_be_deleted_amid_a_commit(bench, client, other, queue):
    begin_a_long_commit(client)
    other.send(spec.Queue.Delete(queue=queue))
    assert [type(each) for each in client.call()] == [spec.Tx.CommitOk]
    queues = bench.restarted().broker.vhosts["/"].queues
    counts = {name: each.figures().ready for name, each in queues.items()}
    assert counts == ({"to": MANY} if queue == "from" else {"from": 0})


def test_a_long_commit_holds_only_the_queues_that_get_messages_back(bench, client):
    for name, count in ("acked", 1), ("requeued", MANY):
        client.declare(name)
        client.call(messages(name, range(count)))
        client.hold(name, count)
    client.call(spec.Tx.Select(), spec.Basic.Ack(1), spec.Basic.Nack(0, True, True))
    use_up_the_time(bench)
    client.send(spec.Tx.Commit())
    queues = bench.broker.vhosts["/"].queues
    assert [name for name, queue in queues.items() if queue.requeued] == ["requeued"]


def test_a_commit_waits_only_once_for_a_read_that_hangs(bench, client):
    client.declare("dead")
    client.declare("q", dead_letter_exchange="", dead_letter_routing_key="dead")
    client.call(messages("q", range(MANY)))
    client.hold("q", MANY)
    pager, hung = bench.broker.store.pager, []
    budget_bytes, pager.budget_bytes = pager.budget_bytes, 0
    while pager.memory_bytes:
        pager.relieve()
    pager.budget_bytes, submit = budget_bytes, pager.reads.submit
    pager.reads.submit = lambda *read: hung.append(read)
    client.call(spec.Tx.Select(), spec.Basic.Nack(0, True, False))
    client.send(spec.Tx.Commit())
    bench.turn()
    assert client.read() == []
    bench.broker.scheduler.now_ms += PATIENCE_MS
    for _ in range(PATIENCE_MS // 2):
        bench.turn()
    assert [type(each) for each in client.read()] == [spec.Tx.CommitOk]
    assert ready(bench, "dead") == 0
    pager.reads.submit = submit
    for read in hung:
        submit(*read)
    assert bodies(client.call(spec.Basic.Consume(queue="dead", no_ack=True))) == list(range(MANY))


def test_a_small_commit_does_not_wait_for_a_long_one(bench, client, other):
    other.declare("small", durable=False)
    other.call(spec.Tx.Select())
    begin_a_long_commit(client)
    other.send(messages("small", [1]), spec.Tx.Commit())
    assert [type(each) for each in other.read()] == [spec.Tx.CommitOk]
    assert ready(bench, "to") < MANY


def test_a_long_rollback_leaves_its_deliveries_unsettled(bench, client):
    client.declare("q")
    client.call(messages("q", range(MANY)))
    client.hold("q", MANY)
    client.call(spec.Tx.Select(), messages("q", range(MANY)), spec.Basic.Ack(0, True))
    use_up_the_time(bench)
    client.call(spec.Tx.Rollback(), spec.Basic.Ack(10, True), spec.Tx.Commit(), CLOSE)
    received = Client(bench).call(spec.Basic.Consume(queue="q", no_ack=True))
    assert bodies(received) == list(range(10, MANY))


def live_objects():
    ours = (type(each) for each in gc.get_objects())
    return Counter(each.__name__ for each in ours if "amqp_server" in str(each.__module__))


def test_deleted_queues_and_exchanges_are_freed_without_the_collector(bench, client):
    kinds = [
        {},
        {"message_ttl": 10**6, "expires": 10**7, "max_length": 2, "dead_letter_exchange": "late"},
        {"delayed_retry_type": "all", "delayed_retry_min": 10**6, "single_active_consumer": True},
        {"queue_type": "quorum", "overflow": "reject-publish", "message_ttl": 0}
        | {"dead_letter_strategy": "at-least-once", "dead_letter_exchange": "missing"},
    ]
    delayed = {"x-delayed-type": "fanout"}
    late = b"".join(spec.BasicProperties(headers={"x-delay": 10**6}).encode())

    def come_and_go():
        client.call(spec.Exchange.Declare(0, "late", "x-delayed-message", arguments=delayed))
        client.call(message_frames("", b"0", late, "late"))
        for arguments in kinds:
            client.declare("q", **arguments)
            client.call(spec.Queue.Bind(queue="q", exchange="amq.topic", routing_key="a.*"))
            client.call(messages("q", range(5)), spec.Basic.Get(queue="q"))
            client.call(spec.Basic.Consume(queue="q"))
            client.call(spec.Basic.Nack(0, True, True))
            client.call(spec.Basic.Ack(0, True), spec.Queue.Delete(queue="q"))
        last = client.call(spec.Exchange.Delete(exchange="late"), messages("nowhere", [1]))
        assert [type(each) for each in last] == [spec.Exchange.DeleteOk]

    gc.collect()
    gc.disable()
    try:
        before = live_objects()
        come_and_go()
        come_and_go()
        assert live_objects() - before == Counter()
    finally:
        gc.enable()
