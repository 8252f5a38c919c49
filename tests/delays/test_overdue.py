"""Messages that fall due while the broker is stopped all arrive, whatever their sizes."""

import random
import time
from contextlib import closing

import pika
import pytest

from amqp_server.persistence.checkpoint import close_store
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.recovery import open_store
from amqp_server.persistence.snapshot import pop_voucher, read_snapshot, write_snapshot
from support.faulty_disk import ALL, FaultyDisk
from support.operating import connect
from support.process import BrokerProcess
from support.waiting import wait_until

COUNT = 300


@pytest.fixture
def stopped(tmp_path):
    broker = BrokerProcess(tmp_path)
    yield broker
    broker.kill()
    assert "Traceback" not in broker.log, broker.log


def fill(broker, way, wait_ms, large_share):
    """Publish what reaches the queue `arrived` after scattered waits, and stop the broker."""
    channel, chance = connect(broker.start()), random.Random(0)
    channel.queue_declare("arrived", durable=True)
    if way == "delay":
        arguments = {"x-delayed-type": "fanout"}
        channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=arguments)
        channel.queue_bind("arrived", "later")
    else:
        arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "arrived"}
        channel.queue_declare("expiring", durable=True, arguments=arguments)
    last_s = time.time() + wait_ms / 1000
    for _ in range(COUNT):
        ms = max(1, int((last_s - time.time()) * 1000) - chance.randrange(1000))
        body = bytes(2_000_000 if chance.random() < large_share else 200)
        if way == "delay":
            properties = pika.BasicProperties(delivery_mode=2, headers={"x-delay": ms})
            channel.basic_publish("later", "", body, properties)
        else:
            properties = pika.BasicProperties(delivery_mode=2, expiration=str(ms))
            channel.basic_publish("", "expiring", body, properties)
    broker.stop()
    return last_s


def wait_for_all(broker):
    channel = connect(broker)
    wait_until(lambda: channel.queue_declare("arrived", passive=True).method.message_count == COUNT)


@pytest.mark.parametrize("way", ["delay", "ttl"])
def test_overdue_messages_of_mixed_sizes_all_arrive(stopped, way):
    last_s = fill(stopped, way, 5000, 0.15)
    wait_until(lambda: time.time() > last_s)
    wait_for_all(stopped.start())


def test_messages_that_the_first_release_stranded_arrive(stopped):
    fill(stopped, "delay", 4000, 0)
    with closing(Directory(stopped.data_dir)) as disk:
        store = open_store(disk)
        pages = [page for each in store.backlogs.values() for page in each.pages.values()]
        extents = [extent for page in pages if page.scattered for extent in page.extents]
        assert extents
        for extent in extents:
            extent.due_ms += 3_600_000
        close_store(store)
        saved = read_snapshot(disk)
        assert pop_voucher(saved)
        write_snapshot(disk, saved)
    wait_for_all(stopped.start())


def test_an_ordinary_restart_reads_no_message_before_its_time(stopped):
    disk = FaultyDisk(stopped)
    fill(stopped, "delay", 3_600_000, 0)
    disk.set(only="pages", failing_reads=ALL)
    connect(stopped.start())
    stopped.stop()
    assert disk.failed_reads == 0
