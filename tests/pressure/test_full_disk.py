"""A disk that is really full, and one that can't sync."""

import pytest
from pika import spec

from support.load import PERSISTENT, message_frames
from support.raw import method_frame, publish_frame
from support.waiting import wait_until

MORE_THAN_THE_RESERVE = 12_000_000


def body(number):
    return b"%8d" % number * 1024


def numbered(first, end):
    return (message_frames("q", body(number), PERSISTENT) for number in range(first, end))


def with_confirms(client):
    client.declare("q")
    client.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    return client


def confirmed_until(client, last):
    """Read confirms up to a method of another class, and return the last tag among them."""
    tag = 0
    while isinstance(method := client.expect((spec.Basic.Ack, last)), spec.Basic.Ack):
        tag = method.delivery_tag
    return tag


def await_confirm(client, tag):
    notices = spec.Basic.Ack, spec.Connection.Blocked, spec.Connection.Unblocked
    while getattr(client.expect(notices), "delivery_tag", 0) < tag:
        pass


def expect_in_order(client, total):
    client.consume("q", 100)
    for number, received in enumerate(client.bodies(total, ack_every=50)):
        assert received == body(number)


def test_a_backlog_that_fills_the_disk_blocks_its_publisher_until_it_is_consumed(
    small_disk, connect
):
    total = 10_000  # 82 MB
    publisher = with_confirms(connect(small_disk.broker))
    publisher.write_in_background(numbered(0, total))
    assert 0 < confirmed_until(publisher, spec.Connection.Blocked) < total

    expect_in_order(connect(small_disk.broker), total)
    await_confirm(publisher, total)


def test_consumers_work_off_a_disk_that_someone_else_has_filled(small_disk, connect):
    publisher = with_confirms(connect(small_disk.broker))
    publisher.write_all(numbered(0, 3000))
    await_confirm(publisher, 3000)
    small_disk.fill()
    wait_until(lambda: "low on disk" in small_disk.broker.log)
    publisher.write_all(numbered(3000, 3001))
    assert publisher.expect(spec.Connection.Blocked).reason == "low on disk"

    consumer = connect(small_disk.broker)
    consumer.declare("q")
    expect_in_order(consumer, 3001)
    publisher.expect(spec.Connection.Unblocked)
    await_confirm(publisher, 3001)


@pytest.mark.parametrize("kill", [True, False])
def test_the_broker_starts_on_a_full_disk_and_is_drained_there(small_disk, connect, kill):
    broker = small_disk.broker
    publisher = with_confirms(connect(broker))
    publisher.write_all(numbered(0, 3000))
    await_confirm(publisher, 3000)
    publisher.close()
    small_disk.fill()
    broker.kill() if kill else broker.stop()
    small_disk.fill()

    consumer = connect(broker.start())
    assert consumer.declare("q").message_count == 3000
    assert "low on disk" in broker.log
    expect_in_order(consumer, 3000)
    consumer.sync()
    wait_until(lambda: "no longer low on disk" in broker.log)
    assert connect(broker.restart(kill=True)).count("q") == 0


def restarted_with_no_byte_free(small_disk, connect, total):
    with with_confirms(connect(small_disk.broker)) as publisher:
        publisher.write_all(numbered(0, total))
        await_confirm(publisher, total)
    small_disk.broker.stop()
    small_disk.fill()
    return connect(small_disk.broker.start())


def test_an_alarm_lifts_when_a_snapshot_has_stored_what_the_journal_could_not(small_disk, connect):
    client = restarted_with_no_byte_free(small_disk, connect, 2000)
    client.call(spec.Queue.Purge(queue="q"), spec.Queue.PurgeOk)
    wait_until(lambda: "no longer low on disk" in small_disk.broker.log)


def test_each_single_removal_is_stored_on_a_disk_that_stays_full(small_disk, connect):
    client = restarted_with_no_byte_free(small_disk, connect, 2000)
    for _ in range(3):
        client.get("q")
        client.sync()
    assert connect(small_disk.broker.restart(kill=True)).count("q") == 1997


def test_a_few_messages_that_are_only_in_the_journal_do_not_keep_the_disk_full(small_disk, connect):
    broker = small_disk.broker
    client = with_confirms(connect(broker))
    client.declare("kept")
    client.write_all(numbered(0, 1000))
    await_confirm(client, 1000)
    with with_confirms(connect(broker.restart())) as client:
        client.write(message_frames("kept", bytes(300_000), PERSISTENT))
        await_confirm(client, 1)
    broker.kill()
    small_disk.fill()
    connect(broker.start()).call(spec.Queue.Purge(queue="q"), spec.Queue.PurgeOk)
    assert connect(broker.restart(kill=True)).count("kept") == 1


def test_a_crash_while_the_reserve_is_lent_leaves_room_for_a_snapshot(small_disk, faults, connect):
    broker = small_disk.broker
    broker.env |= faults.env
    client = restarted_with_no_byte_free(small_disk, connect, 100)
    faults.fail_syncs("snapshot.new")
    client.send(spec.Queue.Purge(queue="q"))
    assert broker.process.wait(30) == 1
    faults.mend_syncs()
    (broker.data_dir / "snapshot.new").unlink()  # as if it had died before writing that
    small_disk.fill()
    assert connect(broker.start()).drain("q", 100) == 100 * len(body(0))


def fill_in_mid_message(small_disk, publisher, size_bytes):
    """No alarm stops a message that has begun."""
    qos = method_frame(spec.Basic.Qos(), channel=2)
    message = message_frames("q", bytes(size_bytes), PERSISTENT)
    begun = len(publish_frame("q"))
    publisher.call(spec.Channel.Open(), spec.Channel.OpenOk, channel=2)
    publisher.write(message[:begun], qos)
    publisher.expect(spec.Basic.QosOk)
    small_disk.fill()
    publisher.write(message[begun:])


def test_the_reserve_takes_what_was_under_way_when_the_disk_filled(small_disk, connect):
    publisher = with_confirms(connect(small_disk.broker))
    fill_in_mid_message(small_disk, publisher, 3_000_000)
    await_confirm(publisher, 1)
    assert connect(small_disk.broker.restart(kill=True)).count("q") == 1


def test_nothing_is_confirmed_that_a_full_disk_refused(small_disk, connect):
    broker = small_disk.broker
    publisher = with_confirms(connect(broker))
    publisher.write_all(numbered(0, 100))
    await_confirm(publisher, 100)
    fill_in_mid_message(small_disk, publisher, MORE_THAN_THE_RESERVE)
    assert publisher.expect(spec.Connection.Blocked).reason == "low on disk"  # though it isn't read
    assert "cannot write the journal" in broker.log
    publisher.socket.settimeout(2)  # long enough for the reserve to be spent, and several retries
    with pytest.raises(TimeoutError):
        publisher.read_frame()
    broker.kill()

    small_disk.fill()
    consumer = connect(broker.start())
    assert consumer.count("q") == 100
    expect_in_order(consumer, 100)


def test_a_write_that_was_refused_is_confirmed_once_there_is_room(small_disk, connect):
    broker = small_disk.broker
    publisher = with_confirms(connect(broker))
    fill_in_mid_message(small_disk, publisher, MORE_THAN_THE_RESERVE)
    wait_until(lambda: "cannot write the journal" in broker.log)
    small_disk.free()
    await_confirm(publisher, 1)
    assert connect(broker.restart(kill=True)).count("q") == 1


def test_a_failed_sync_confirms_nothing_and_stops_the_broker(start_broker, faults, connect):
    broker = start_broker(env=faults.env)
    publisher = with_confirms(connect(broker))
    publisher.write_all(numbered(0, 1))
    await_confirm(publisher, 1)
    faults.fail_syncs()
    publisher.write_all(numbered(1, 2))
    assert publisher.frames_until_hang_up() == []
    assert broker.process.wait(30) == 1
    assert "cannot sync" in broker.log


@pytest.mark.parametrize(
    "change",
    [
        spec.Queue.Declare(queue="new", durable=True, nowait=True),
        spec.Queue.Bind(0, "q", "amq.direct", "key", True),
        spec.Queue.Delete(queue="q", nowait=True),
        spec.Exchange.Declare(exchange="new", durable=True, nowait=True),
    ],
    ids=lambda method: method.NAME,
)
@pytest.mark.parametrize(
    "request_frames",
    [
        message_frames("nowhere", b"transient"),
        method_frame(spec.Basic.Qos()),
        method_frame(spec.Basic.Consume(queue="q")),
        method_frame(spec.Queue.Declare(queue="absent", passive=True)),
    ],
    ids=["publish", "qos", "consume", "passive"],
)
def test_no_reply_overtakes_the_sync_of_a_change_with_nowait(
    start_broker, faults, connect, change, request_frames
):
    client = with_confirms(connect(start_broker(env=faults.env)))
    faults.fail_syncs()
    client.write(method_frame(change), request_frames)
    assert client.frames_until_hang_up() == []
