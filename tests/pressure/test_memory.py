"""The memory limit, and alarms as clients see them."""

from contextlib import closing

import pytest
from pika import spec

from amqp_server.server.resources.cgroups import available_memory_bytes
from support.api import Api
from support.load import MB, PERSISTENT, message_frames, resident_bytes
from support.raw import BODY, HEARTBEAT, frame, header_frame, method_frame, publish_frame
from support.waiting import wait_until

PIECE = frame(BODY, 1, bytes(100_000))


@pytest.fixture
def tight_broker(start_broker):
    """Its limit is 30 MB more than it takes when idle."""
    broker = start_broker()
    broker.options += ["--memory-limit", str(resident_bytes(broker) + 30 * MB)]
    return broker.restart()


@pytest.fixture
def alarmed_broker(start_broker, connect):
    """It has ten messages in `q`, and an alarm that never lifts."""
    broker = start_broker()
    client = connect(broker)
    client.declare("q")
    client.repeat([message_frames("q", b"x", PERSISTENT)], 10)
    client.sync()
    client.close()
    broker.options += ["--memory-limit", "1"]
    return broker.restart()


def raise_alarm(broker, hoarder):
    hoarder.write(publish_frame("q"), header_frame(60 * MB))
    hoarder.repeat([PIECE], 599)
    wait_until(lambda: "low on memory" in broker.log)


QUEUES = [f"q{n}" for n in range(15_000)]


def declare_many(_broker, client):
    queues = (spec.Queue.Declare(queue=name, exclusive=True, nowait=True) for name in QUEUES)
    client.write_all(map(method_frame, queues))


def use_many_until_their_rates_are_sampled(broker, client):
    declare_many(broker, client)
    client.write_all(message_frames(name, b"") for name in QUEUES)
    client.round_trip()
    with closing(Api(broker.http_url)) as api:

        def publish_rate():
            return api.get("queues", "/", QUEUES[-1])["message_stats"]["publish_details"]["rate"]

        wait_until(lambda: publish_rate() == 0, 60)


def leave_uncommitted(_broker, client):
    client.call(spec.Tx.Select(), spec.Tx.SelectOk)
    client.repeat([message_frames("q", bytes(100_000))], 280)


@pytest.mark.parametrize(
    "take_memory", [declare_many, use_many_until_their_rates_are_sampled, leave_uncommitted]
)
def test_the_memory_of_a_client_that_has_left_goes_back_to_the_system(
    start_broker, connect, take_memory
):
    broker = start_broker()
    with closing(Api(broker.http_url)) as api:
        api.get("overview")  # the first request loads the API, which stays
    client, before = connect(broker), resident_bytes(broker)
    take_memory(broker, client)
    client.round_trip()
    taken = resident_bytes(broker) - before
    assert taken > 20 * MB
    client.close()
    wait_until(lambda: resident_bytes(broker) - before < taken / 2)


def test_a_backlog_larger_than_the_limit_is_taken_in_without_any_ack(tight_broker, connect):
    publisher, counter = connect(tight_broker), connect(tight_broker)
    publisher.declare("q")
    publisher.repeat([message_frames("q", bytes(10_000))], 15_000)
    wait_until(lambda: counter.count("q") == 15_000)
    assert counter.drain("q", 15_000) == 150 * MB


def test_an_alarm_lifts_by_paging_out_what_raised_it(tight_broker, connect):
    hoarder, publisher = connect(tight_broker), connect(tight_broker)
    publisher.declare("q")
    raise_alarm(tight_broker, hoarder)
    publisher.publish("q")
    assert publisher.expect(spec.Connection.Blocked).reason == "low on memory"
    hoarder.write(PIECE)
    publisher.expect(spec.Connection.Unblocked)
    assert publisher.count("q") == 2


def test_a_client_that_keeps_an_alarm_up_is_closed_and_the_others_go_on(tight_broker, connect):
    hoarder, publisher = connect(tight_broker), connect(tight_broker)
    publisher.declare("q")
    raise_alarm(tight_broker, hoarder)
    publisher.publish("q")
    publisher.expect(spec.Connection.Blocked)
    hoarder.expect_connection_error(506, "out of memory", "unfinished messages")
    publisher.expect(spec.Connection.Unblocked)
    assert publisher.count("q") == 1


def test_what_blocked_publishers_have_sent_does_not_keep_the_alarm_up(tight_broker, connect):
    hoarder, counter = connect(tight_broker), connect(tight_broker)
    publishers = [connect(tight_broker) for _ in range(60)]
    counter.declare("q")
    raise_alarm(tight_broker, hoarder)
    for publisher in publishers:  # all at once, since the hoarder is closed after a few seconds
        publisher.publish("q")
    for publisher in publishers:
        publisher.expect(spec.Connection.Blocked)
        publisher.write_in_background([message_frames("q", bytes(10_000))] * 149)
    hoarder.close()
    wait_until(lambda: counter.count("q") == 60 * 150, 60)


def test_large_messages_that_expire_together_are_all_dead_lettered(start_broker, faults, connect):
    broker = start_broker(env=faults.env)
    with connect(broker) as client:
        client.declare("dead")
        to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        client.declare("q", arguments=to_dead | {"x-message-ttl": 3_600_000})
        client.repeat([message_frames("q", bytes(MB), PERSISTENT)], 100)
        client.sync()
    broker.stop()
    faults.step_wall_clock(7200)
    client = connect(broker.start())
    wait_until(lambda: client.count("dead") == 100)
    assert client.count("q") == 0


def test_a_blocked_connection_still_consumes_and_acknowledges(alarmed_broker, connect):
    client, other = connect(alarmed_broker), connect(alarmed_broker)
    client.consume("q", prefetch=1)
    assert list(client.bodies(1)) == [b"x"]
    client.publish("q")
    client.expect(spec.Connection.Blocked)
    client.write(method_frame(spec.Basic.Ack(1)))
    assert list(client.bodies(9, ack_every=1)) == [b"x"] * 9
    assert other.count("q") == 0


def test_a_new_consumer_can_declare_and_drain_under_an_alarm(alarmed_broker, connect):
    client = connect(alarmed_broker)
    assert client.declare("q").message_count == 10
    client.declare("", exclusive=True)
    assert client.drain("q", 10) == 10


def test_a_blocked_connection_is_not_dropped_for_missed_heartbeats(alarmed_broker, connect):
    blocked = connect(alarmed_broker, heartbeat=1)
    blocked.publish("q")
    blocked.expect(spec.Connection.Blocked)
    connect(alarmed_broker, heartbeat=1).frames_until_hang_up()  # as silent, but not blocked
    blocked.call(spec.Channel.Open(), spec.Channel.OpenOk, channel=2)
    assert blocked.read_frame().kind == HEARTBEAT


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "64000000"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "64000000"}),
        ("0::/a", {"a/memory.max": "90000000", "a/memory.high": "64000000"}),
        ("4:memory:/docker/f00\n0::/", {"memory/memory.limit_in_bytes": "64000000"}),
        ("5:cpu:/b\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "64000000"}),
    ],
)
def test_the_lowest_limit_of_the_control_groups_counts(tmp_path, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory_bytes(tmp_path) == 64 * MB
    assert available_memory_bytes(tmp_path / "elsewhere") > 64 * MB
