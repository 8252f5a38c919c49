"""A read error delays what needs those messages, and spoils no copy."""

import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from pika.exceptions import ChannelClosedByBroker

from support.amqp import drain_bodies, publish
from support.api import Api
from support.cluster import Cluster
from support.faulty_disk import ALL, FaultyDisk
from support.operating import connect, mirror, wait_for_queue
from support.waiting import wait_until

BODIES = [b"%05d" % number * 1000 for number in range(100)]


@pytest.fixture
def cold(tmp_path):
    """Two nodes and the first one's disk. It leads `q`, whose messages are only in page files."""
    with closing(Cluster(tmp_path)) as cluster:
        n1, n2 = cluster.add(), cluster.add()
        disk = FaultyDisk(n1)
        channel = connect(n1.start())
        channel.queue_declare("q", durable=True)
        publish(channel, "q", *BODIES, delivery_mode=2)
        n1.restart()
        n2.start()
        with closing(Api(n2.http_url)) as api:
            wait_for_queue(api, "q", messages=100)
            disk.set(only="pages", failing_reads=ALL)
            yield n1, n2, disk, api


def test_a_new_mirror_gets_every_message_once_they_can_be_read(cold):
    n1, n2, disk, api = cold
    mirror(api, "q")
    wait_until(lambda: disk.failed_reads > 3)
    assert api.get("queues", "/", "q")["synchronised_slave_nodes"] == []
    disk.mend()
    wait_for_queue(api, "q", synchronised_slave_nodes=["n2"])
    assert "damaged" not in n1.log
    n1.stop()
    assert drain_bodies(connect(n2), "q") == BODIES


def test_a_get_through_another_node_waits(cold):
    _, n2, disk, _ = cold
    with ThreadPoolExecutor() as pool:
        got = pool.submit(drain_bodies, connect(n2), "q")
        wait_until(lambda: disk.failed_reads > 3)
        disk.mend()
        assert got.result() == BODIES


def test_a_mirror_that_cannot_read_during_a_purge_ends_up_equal(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        n1, n2 = cluster.add(), cluster.add()
        disk = FaultyDisk(n2)
        channel = connect(n1.start())
        channel.queue_declare("q", durable=True)
        with closing(Api(n2.start().http_url)) as api:
            mirror(api, "q")
            publish(channel, "q", *BODIES, delivery_mode=2)
            wait_for_queue(api, "q", synchronised_slave_nodes=["n2"])
            n2.restart()
            wait_for_queue(api, "q", synchronised_slave_nodes=["n2"])
            publish(channel, "q", b"the mirror is following", delivery_mode=2)
            channel.basic_get("q")  # a purge spares it, so the mirror has to look at it
            disk.set(only="pages", failing_reads=1)
            with suppress(ChannelClosedByBroker):  # it may not reach every copy in time
                connect(n1).queue_purge("q")
            assert disk.failed_reads == 1
            publish(channel, "q", b"later", delivery_mode=2)
            wait_for_queue(api, "q", synchronised_slave_nodes=["n2"])
        n1.stop()
        assert drain_bodies(connect(n2), "q") == [BODIES[0], b"later"]


def test_a_node_outlives_a_time_without_descriptors(cold):
    n1, n2, disk, api = cold
    disk.mend()
    limits = resource.prlimit(n1.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(n1.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    with ThreadPoolExecutor() as pool:
        got = pool.submit(drain_bodies, connect(n2), "q")
        wait_until(lambda: "Too many open files" in n1.log)
        assert len(api.get("nodes")) == 2
        resource.prlimit(n1.process.pid, resource.RLIMIT_NOFILE, limits)
        assert got.result() == BODIES
