"""While the disk is slow or hangs, only those who need it wait."""

import errno
import random
from contextlib import ExitStack, closing

import httpx
import pytest
from pika import spec

from support.api import Api
from support.load import MB, PERSISTENT, LoadClient, message_frames, resident_bytes, with_priority
from support.operating import run
from support.waiting import wait_until


@pytest.fixture
def broker(broker_on_faulty_disk):
    return broker_on_faulty_disk


@pytest.fixture
def connect(broker):
    with ExitStack() as clients:
        yield lambda: clients.enter_context(LoadClient(broker.url))


def body(number):
    return b"%8d" % number * 128


def fill(client, total):
    client.declare("q")
    client.write_all(message_frames("q", body(n), PERSISTENT) for n in range(total))
    client.sync()


def require_order(client, total):
    client.consume("q", 500)
    assert list(client.bodies(total, 100)) == [body(number) for number in range(total)]


def require_service(bystander):
    bystander.declare("mine", durable=False)
    for _ in range(100):
        bystander.write(message_frames("mine", b"ping"))
        assert bystander.get("mine")[1].pieces == [b"ping"]


def test_a_hung_sync_raises_an_alarm_and_blocks_only_who_stores(broker, connect):
    publisher, bystander = connect(), connect()
    publisher.declare("q")
    publisher.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    broker.disk.set(hang=True)
    publisher.write(message_frames("q", b"stored", PERSISTENT))
    assert "the disk hangs" in publisher.expect(spec.Connection.Blocked).reason
    require_service(bystander)
    with closing(Api(broker.http_url)) as api:
        assert "the disk hangs" in api.request("GET", "health", "checks", "alarms").json()["reason"]
        metrics = httpx.get(f"{broker.http_url}/metrics", trust_env=False).text
        assert "amqp_server_alarms_disk_hung 1" in metrics.splitlines()
        assert "slow or failing disk" in run("monitor", "--once", "--url", broker.http_url)
        assert "ERROR the disk hangs" in broker.log
        broker.disk.mend()
        notices = spec.Basic.Ack, spec.Connection.Unblocked
        assert {type(publisher.expect(notices)) for _ in notices} == set(notices)
        assert api.request("GET", "health", "checks", "alarms").status_code == 200


def test_a_hung_read_holds_up_only_its_own_queue(broker, connect):
    fill(connect(), 3000)
    broker.restart()
    consumer, other = connect(), connect()
    broker.disk.set(only="pages", hang=True)
    consumer.consume("q", 500)
    wait_until(lambda: "the disk hangs: cannot read pages" in broker.log)
    other.declare("durable")
    other.write(message_frames("durable", b"stored", PERSISTENT))
    other.sync()
    require_service(other)
    broker.disk.mend()
    assert list(consumer.bodies(3000, 100)) == [body(number) for number in range(3000)]


def test_a_publisher_waits_while_its_long_queue_cannot_be_paged_out(broker, connect):
    publisher, bystander, total = connect(), connect(), 300_000
    publisher.declare("q", durable=False)
    before_bytes = resident_bytes(broker)
    broker.disk.set(hang=True)
    publishing = publisher.write_in_background(message_frames("q", body(n)) for n in range(total))
    assert "the disk hangs" in publisher.expect(spec.Connection.Blocked).reason
    require_service(bystander)
    assert bystander.count("q") < total // 4
    assert resident_bytes(broker) - before_bytes < 100 * MB
    broker.disk.mend()
    publishing.join()
    require_order(bystander, total)


def test_a_cold_backlog_is_read_ahead_and_comes_in_order(broker, connect):
    fill(connect(), 20_000)
    broker.restart()
    broker.disk.set(read_ms=20)
    require_order(connect(), 20_000)
    assert broker.disk.most_reads_at_once > 8


def test_random_ttls_all_expire_from_a_cold_backlog(broker, connect):
    client, total = connect(), 3000
    client.declare("dead")
    to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    client.declare("q", arguments=to_dead)
    for number in range(total):
        ttl_ms = str(random.randrange(3000, 5000))
        properties = b"".join(spec.BasicProperties(delivery_mode=2, expiration=ttl_ms).encode())
        client.write(message_frames("q", body(number), properties))
    client.sync()
    broker.stop()
    broker.disk.set(read_ms=20)
    broker.start()
    consumer = connect()
    consumer.consume("dead", 500)
    assert sorted(consumer.bodies(total, 100)) == [body(number) for number in range(total)]
    assert broker.disk.most_reads_at_once > 8


def test_a_checkpoint_under_traffic_on_a_slow_disk_loses_nothing(broker, connect):
    client, total = connect(), 80_000  # enough for the journal to be replaced
    broker.disk.set(only="pages", write_ms=20)
    fill(client, total)
    wait_until(lambda: not (broker.data_dir / "journal-00000001").exists())
    broker.kill()
    broker.disk.mend()
    broker.start()
    require_order(connect(), total)


def test_a_stop_outlasts_a_checkpoint_that_follows_a_failed_one(broker, connect):
    client = connect()
    broker.disk.set(only="pages", open_errno=errno.ENOSPC)
    fill(client, 3000)
    wait_until(lambda: "cannot make a checkpoint" in broker.log)
    broker.disk.set(hang=True, open_errno=0)
    wait_until(lambda: broker.disk.hung_calls)
    broker.process.terminate()
    client.expect(spec.Connection.Close)
    while client.reader.read(1):  # until the broker gives up waiting for an answer
        pass
    broker.disk.mend()
    assert broker.process.wait(30) == 0
    broker.start()
    require_order(connect(), 3000)


def test_queues_that_have_seen_every_priority_hold_no_memory_for_that(broker, connect):
    client, before_bytes = connect(), 0
    for number in range(600):
        name = f"q{number}"
        client.declare(name, durable=False, arguments={"x-max-priority": 255})
        client.write_all(message_frames(name, b"", with_priority(each)) for each in range(256))
        client.call(spec.Queue.Purge(queue=name), spec.Queue.PurgeOk)
        before_bytes = before_bytes or resident_bytes(broker)
    assert resident_bytes(broker) - before_bytes < 25 * MB
