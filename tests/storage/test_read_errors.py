"""A read that fails is tried again, and only a wrong checksum sets messages aside."""

import errno
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pika
import pytest

from support.api import Api
from support.faulty_disk import ALL
from support.operating import connect, run, wait_for_queue
from support.waiting import wait_until

BODIES = [b"%05d" % number * 1000 for number in range(100)]
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def broker(broker_on_faulty_disk):
    return broker_on_faulty_disk


@pytest.fixture
def api(broker):
    with closing(Api(broker.http_url)) as api:
        yield api


def publish(channel, exchange="", bodies=BODIES, **properties):
    for body in bodies:
        channel.basic_publish(
            exchange, "q", body, pika.BasicProperties(delivery_mode=2, **properties)
        )


def fill(broker, arguments=None, **properties):
    channel = connect(broker)
    channel.queue_declare("dead", durable=True)
    channel.queue_declare("q", durable=True, arguments=arguments)
    publish(channel, **properties)
    return channel


def restart_cold(broker, **faults):
    """Afterwards, the messages are only in page files."""
    broker.stop()
    broker.disk.set(only="pages", **faults)
    return connect(broker.start())


def receive(channel, queue, count=100):
    bodies = []
    for method, _, body in channel.consume(queue, auto_ack=True, inactivity_timeout=30):
        assert method, f"only {len(bodies)} arrived"
        bodies.append(body)
        if len(bodies) == count:
            break
    return bodies


def health(api, check):
    return api.request("GET", "health", "checks", check).status_code


def metrics(broker):
    return httpx.get(f"{broker.http_url}/metrics", trust_env=False).text.splitlines()


def monitor(broker):
    return " ".join(run("monitor", "--once", "--url", broker.http_url).split())


def mend_once_stalled(broker, api):
    wait_until(lambda: health(api, "storage") == 503 and broker.disk.failed_reads > 2)
    broker.disk.mend()


def test_one_passing_error_hides_no_message_from_a_get(broker, api):
    fill(broker)
    channel = restart_cold(broker, failing_reads=1)
    assert [channel.basic_get("q", auto_ack=True)[2] for _ in BODIES] == BODIES
    assert broker.disk.failed_reads == 1
    assert api.get("queues", "/", "q")["message_stats"]["get_empty"] == 0


@pytest.mark.parametrize("fault", [{"failing_reads": ALL}, {"open_errno": errno.EMFILE}])
def test_a_queue_that_cannot_be_read_waits_alone_and_shows_as_trouble(broker, api, fault):
    fill(broker)
    channel = restart_cold(broker)
    broker.disk.set(**fault)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(receive, channel, "q")
        wait_until(lambda: health(api, "alarms") == 503)
        queue, other = api.get("queues", "/", "q"), connect(broker)
        assert (queue["messages_ready"], queue["messages_damaged"]) == (100, 0)
        assert "cannot read pages-" in queue["read_error"]
        assert 'amqp_server_queue_reads_failing{vhost="/",queue="q"} 1' in metrics(broker)
        assert "q cannot read pages-" in monitor(broker)
        other.basic_publish("", "dead", b"not held up")
        assert other.basic_get("dead")[2] == b"not held up"
        assert api.request("GET", "queues", "/", "q", "peek").status_code == 503
        broker.disk.mend()
        assert received.result() == BODIES
    assert (health(api, "alarms"), health(api, "storage")) == (200, 200)
    assert broker.log.count("cannot read") == 1


def test_a_get_fails_rather_than_say_empty_and_a_purge_ends_the_trouble(broker, api):
    fill(broker, {"x-expires": 3000})
    channel = restart_cold(broker, failing_reads=ALL)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="has messages, but cannot"):
        channel.basic_get("q")
    assert connect(broker).queue_purge("q").method.message_count == 100
    wait_until(lambda: health(api, "storage") == 200)


def test_the_api_waits_for_a_passing_error(broker, api):
    fill(broker)
    channel = restart_cold(broker, failing_reads=3)
    peeked = api.get("queues", "/", "q", "peek")["messages"]
    assert [each["payload"].encode() for each in peeked] == BODIES[:10]
    restart_cold(broker, failing_reads=3)
    options = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    [got] = api.post("queues", "/", "q", "get", **options).json()
    assert got["payload"].encode() == BODIES[0]
    channel = restart_cold(broker, failing_reads=3)
    run("queue", "move", "q", "dead", "--url", broker.http_url)
    assert receive(channel, "dead", 99) == BODIES[1:]
    assert broker.disk.failed_reads == 9


def test_expiry_waits(broker, api):
    fill(broker, TO_DEAD, expiration="3000")
    channel = restart_cold(broker, failing_reads=ALL)
    mend_once_stalled(broker, api)
    assert receive(channel, "dead") == BODIES


def test_a_length_limit_waits(broker, api):
    fill(broker, TO_DEAD | {"x-max-length": 100})
    channel = restart_cold(broker, failing_reads=ALL)
    publish(channel)
    mend_once_stalled(broker, api)
    assert receive(channel, "dead") == BODIES


def test_delayed_messages_wait(broker, api):
    channel = connect(broker)
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_declare("q", durable=True)
    channel.queue_bind("q", "later")
    publish(channel, "later", BODIES[50:], headers={"x-delay": 6000})
    publish(channel, "later", BODIES[:50], headers={"x-delay": 3000})
    channel = restart_cold(broker, failing_reads=ALL)
    mend_once_stalled(broker, api)
    assert receive(channel, "q") == BODIES


def test_dead_letters_in_an_outbox_wait_and_make_their_queue_not_empty(broker, api):
    safe = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    channel = fill(broker, QUORUM | TO_DEAD | safe | {"x-dead-letter-routing-key": "later"})
    for _ in BODIES:
        channel.basic_reject(channel.basic_get("q")[0].delivery_tag, requeue=False)
    wait_for_queue(api, "q", messages=0, dead_letters_waiting=100)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="100 dead letters have yet"):
        channel.queue_delete("q", if_empty=True)
    channel = restart_cold(broker, failing_reads=ALL)
    channel.queue_declare("later")
    mend_once_stalled(broker, api)
    assert receive(channel, "later") == BODIES


@pytest.mark.parametrize(
    ("arguments", "requeue", "target"),
    [
        (TO_DEAD, False, "dead"),
        (QUORUM | TO_DEAD | {"x-delivery-limit": 0}, True, "dead"),
        (QUORUM | {"x-delayed-retry-type": "all", "x-delayed-retry-min": 1}, True, "q"),
    ],
)
def test_rejections_of_messages_that_were_paged_out_wait(broker, api, arguments, requeue, target):
    channel = fill(broker, arguments)
    tags = [channel.basic_get("q")[0].delivery_tag for _ in BODIES]
    for number in range(100):  # this pushes them out of memory
        channel.queue_declare(f"ballast{number}")
        channel.basic_publish("", f"ballast{number}", bytes(1_000_000))
    broker.disk.set(only="pages", failing_reads=ALL)
    for tag in tags:
        channel.basic_reject(tag, requeue)
    wait_until(lambda: health(api, "storage") == 503)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="not empty"):
        connect(broker).queue_delete("q", if_empty=True)
    mend_once_stalled(broker, api)
    assert receive(channel, target) == BODIES


def test_a_checkpoint_keeps_a_file_that_it_cannot_copy_from(broker, api):
    channel = fill(broker)
    channel.queue_declare("ballast", durable=True)
    for _ in range(5):
        channel.basic_publish(
            "", "ballast", bytes(1_000_000), pika.BasicProperties(delivery_mode=2)
        )
    channel = restart_cold(broker, failing_reads=ALL)
    channel.queue_purge("ballast")  # which leaves the page file mostly unused
    wait_until(lambda: api.get("queues", "/", "q")["read_error"])
    publish(channel, bodies=[b"confirmed meanwhile"])
    broker.kill()
    broker.disk.mend()
    assert receive(connect(broker.start()), "q", 101) == [*BODIES, b"confirmed meanwhile"]


def test_a_broker_outlives_a_time_without_descriptors(broker, api):
    fill(broker)
    channel = restart_cold(broker)
    consumer = connect(broker)
    with httpx.Client(base_url=broker.http_url, trust_env=False) as http:
        assert http.get("/api/nodes").is_success
        limits = resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with ThreadPoolExecutor() as pool:
            received = pool.submit(receive, consumer, "q")
            wait_until(lambda: http.get("/api/nodes").json()[0]["read_error"])
            assert "amqp_server_reads_failing 1" in http.get("/metrics").text
            arguments = {"x-message-ttl": 1500} | TO_DEAD  # so that several measurements pass
            channel.queue_declare("clock", arguments=arguments)
            channel.basic_publish("", "clock", b"tick")
            assert receive(channel, "dead", 1) == [b"tick"]
            resource.prlimit(broker.process.pid, resource.RLIMIT_NOFILE, limits)
            assert received.result() == BODIES
    assert "Too many open files" in broker.log


def damage(broker):
    broker.stop()
    with min(broker.data_dir.glob("pages-*")).open("r+b") as file:
        file.write(b"damage")
    return connect(broker.start())


def test_damaged_messages_are_counted_and_make_a_queue_not_empty(broker, api):
    fill(broker)
    channel = damage(broker)
    intact = list(iter(lambda: channel.basic_get("q", auto_ack=True)[2], None))
    count = 100 - len(intact)
    assert 0 < count < 30
    assert intact == BODIES[count:]
    assert api.get("queues", "/", "q")["messages_damaged"] == count
    assert api.get("overview")["messages_damaged"] == count
    assert f'amqp_server_queue_messages_damaged{{vhost="/",queue="q"}} {count}' in metrics(broker)
    assert f"q has {count} damaged messages set aside" in monitor(broker)
    assert "DAMAGED" in run("queue", "list", "--url", broker.http_url)
    assert health(api, "storage") == 503
    refusal = api.client.delete("queues/%2F/q", params={"if-empty": "true"})
    assert "set aside as damaged" in refusal.json()["reason"]
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="set aside as damaged"):
        channel.queue_delete("q", if_empty=True)
    channel = connect(broker)
    assert channel.queue_purge("q").method.message_count == count
    assert health(api, "storage") == 200
    channel.queue_delete("q", if_empty=True)


def test_damaged_delayed_messages_are_counted(broker, api):
    channel = connect(broker)
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
    publish(channel, "later", BODIES[:5], headers={"x-delay": 2000})
    damage(broker)
    wait_until(lambda: api.get("exchanges", "/", "later")["messages_damaged"] == 5)
    assert api.get("overview")["messages_damaged"] == 5
    assert "has 5 damaged messages set aside" in monitor(broker)


def data(broker, *arguments, code=0):
    env = os.environ | broker.disk.env
    return run("data", *arguments, "--data-dir", broker.data_dir, code=code, env=env)


def test_the_data_commands_get_past_a_passing_error(broker, tmp_path):
    fill(broker)
    broker.stop()
    for arguments in ["check"], ["repair"], ["backup", tmp_path / "backup"]:
        broker.disk.set(only="pages", failing_reads=2)
        assert "100 messages are intact" in data(broker, *arguments)
    assert broker.disk.failed_reads == 6
    shutil.rmtree(broker.data_dir)
    (tmp_path / "backup").rename(broker.data_dir)
    assert receive(connect(broker.start()), "q") == BODIES


def test_a_repair_gives_up_a_bad_sector_only_when_told_to(broker):
    fill(broker)
    broker.stop()
    broker.disk.set(only="pages", failing_reads=ALL, bad_offset=10)
    files = {path: path.read_bytes() for path in broker.data_dir.iterdir()}
    assert "--skip-bad-sectors" in data(broker, "repair", code=1)
    assert files == {path: path.read_bytes() for path in broker.data_dir.iterdir()}
    assert "repaired" in data(broker, "repair", "--skip-bad-sectors")
    channel = connect(broker.start())
    intact = list(iter(lambda: channel.basic_get("q", auto_ack=True)[2], None))
    assert len(intact) > 70
    assert intact == BODIES[-len(intact) :]
