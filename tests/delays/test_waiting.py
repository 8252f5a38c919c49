"""Delayed and retried messages across restarts, in order, and when they don't fit in memory."""

import random
from contextlib import closing, contextmanager

import pika
import pytest

from support.amqp import QUORUM, count, drain, get, publish
from support.api import Api
from support.waiting import wait_until

HOUR_S, HOUR_MS = 3600, 3_600_000
RETRIES = {"x-delayed-retry-type": "all", "x-delayed-retry-min": HOUR_MS}
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}

each_restart = pytest.mark.parametrize("kill", [False, True], ids=["stop", "kill"])


@contextmanager
def channel_of(broker):
    """What it did is on disk when the block ends."""
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        yield connection.channel()


def declare(channel, arguments=None):
    channel.queue_declare("dead", durable=True)
    channel.queue_declare("q", durable=True, arguments=arguments)
    delayed = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=delayed)
    channel.queue_bind("q", "later")


def delay(channel, body, delay_ms, delivery_mode=2):
    headers = {"x-delay": delay_ms}
    publish(channel, "", body, exchange="later", headers=headers, delivery_mode=delivery_mode)


def bodies(broker, queue="q"):
    return [message.body for message in broker.messages(queue)]


def delayed(broker, *path):
    with closing(Api(broker.http_url)) as api:
        return api.get(path[0], "/", path[1])["messages_delayed"]


@each_restart
def test_a_delay_runs_on_across_a_restart_and_fires_once(broker, kill):
    with channel_of(broker) as channel:
        declare(channel)
        delay(channel, b"second", 3 * HOUR_MS)
        delay(channel, b"first", 2 * HOUR_MS)
        delay(channel, b"transient", 2 * HOUR_MS, delivery_mode=1)
    assert delayed(broker, "exchanges", "later") == 3
    broker.advance_clock(HOUR_S)
    broker.restart(kill=kill)
    assert (bodies(broker), delayed(broker, "exchanges", "later")) == ([], 2)
    broker.advance_clock(HOUR_S)
    assert bodies(broker) == [b"first"]
    broker.restart(kill=kill)
    broker.advance_clock(HOUR_S)
    assert (bodies(broker), delayed(broker, "exchanges", "later")) == ([b"first", b"second"], 0)


def test_a_transient_message_for_a_quorum_queue_is_kept_while_it_waits(broker):
    with channel_of(broker) as channel:
        declare(channel, QUORUM)
        delay(channel, b"x", HOUR_MS, delivery_mode=1)
    broker.restart(kill=True)
    broker.advance_clock(HOUR_S)
    assert bodies(broker) == [b"x"]


@each_restart
@pytest.mark.parametrize(("kind", "mode"), [({}, 2), (QUORUM, 1)], ids=["classic", "quorum"])
def test_a_retry_keeps_its_time_and_its_count_across_a_restart(broker, kill, kind, mode):
    with channel_of(broker) as channel:
        declare(channel, kind | RETRIES | TO_DEAD | {"x-delivery-limit": 2})
        publish(channel, "q", b"x", delivery_mode=mode)
        channel.basic_nack(get(channel, "q").tag)
    for returns in 1, 2:
        broker.restart(kill=kill)
        broker.advance_clock((returns - 0.5) * HOUR_S)
        assert (bodies(broker), delayed(broker, "queues", "q")) == ([], 1)
        broker.advance_clock(HOUR_S / 2)
        broker.restart(kill=kill)
        with channel_of(broker) as channel:
            message = get(channel, "q")
            assert message.headers == {"x-delivery-count": returns}
            channel.basic_nack(message.tag)
    assert (bodies(broker, "dead"), delayed(broker, "queues", "q")) == ([b"x"], 0)


def test_a_clean_stop_is_not_a_failed_delivery(broker):
    connection = pika.BlockingConnection(pika.URLParameters(broker.url))
    channel = connection.channel()
    declare(channel, RETRIES)
    publish(channel, "q", b"held", delivery_mode=2)
    get(channel, "q")
    broker.restart()
    assert bodies(broker) == [b"held"]


def test_purged_and_deleted_messages_stay_gone(broker):
    with channel_of(broker) as channel:
        declare(channel, RETRIES)
        delay(channel, b"delayed", HOUR_MS)
        publish(channel, "q", b"retried", delivery_mode=2)
        channel.basic_nack(get(channel, "q").tag)
        channel.queue_purge("q")
        channel.exchange_delete("later")
        declare(channel, RETRIES)
    broker.restart(kill=True)
    broker.advance_clock(HOUR_S)
    assert bodies(broker) == []


def shuffled_minutes(total):
    return random.Random(1).sample(range(10, 10 + total), total)


@pytest.mark.parametrize("waits_in", ["exchange", "queue"])
def test_messages_on_disk_fall_due_in_order(broker, waits_in):
    """A clean restart leaves them all in page files. In the queue, it is their TTL that ends."""
    minutes, target = shuffled_minutes(2500), "q" if waits_in == "exchange" else "dead"
    with channel_of(broker) as channel:
        declare(channel, TO_DEAD)
        for minute in minutes:
            if waits_in == "exchange":
                delay(channel, b"%d" % minute, minute * 60_000)
            else:
                publish(
                    channel, "q", b"%d" % minute, expiration=f"{minute * 60_000}", delivery_mode=2
                )
    broker.restart()
    broker.advance_clock(1000 * 60)
    assert bodies(broker, target) == [b"%d" % minute for minute in range(10, 1001)]
    broker.restart()
    broker.advance_clock(2000 * 60)
    assert bodies(broker, target) == [b"%d" % minute for minute in sorted(minutes)]


def test_a_kill_amid_the_moves_loses_and_repeats_nothing(start_broker):
    broker, total = start_broker(), 2000  # a commit of so few takes no time, so they start together
    with channel_of(broker) as channel:
        declare(channel)
        channel.tx_select()
        for number in shuffled_minutes(total):
            delay(channel, b"%d" % number, number // 5)
        channel.tx_commit()
        wait_until(lambda: count(channel, "q") >= 200)
    broker.restart(kill=True)
    with channel_of(broker) as channel:
        wait_until(lambda: count(channel, "q") >= total)
        arrived = [int(message.body) for message in drain(channel, "q")]
    assert sorted(arrived) == sorted(shuffled_minutes(total))
    assert arrived == sorted(arrived, key=lambda number: number // 5)
