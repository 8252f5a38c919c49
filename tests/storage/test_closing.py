"""A close-ok waits for the disk if its client has touched something durable, and only then."""

import select

import pytest
from pika import spec

from support.faulty_disk import FaultyDisk
from support.load import PERSISTENT, LoadClient, message_frames
from support.process import BrokerProcess
from support.waiting import wait_until

CLOSES = {
    "channel": (spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk, 1),
    "connection": (spec.Connection.Close(200, "", 0, 0), spec.Connection.CloseOk, 0),
}


@pytest.fixture
def broker(tmp_path):
    """Its disk hangs, with another client's message unsynced."""
    broker = BrokerProcess(tmp_path)
    broker.disk = FaultyDisk(broker)
    with LoadClient(broker.start().url) as other:
        other.declare("durable")
        other.declare("transient", durable=False)
        other.write(message_frames("durable", b"old", PERSISTENT))
        other.sync()
        broker.disk.set(hang=True)
        other.write(message_frames("durable", b"unsynced", PERSISTENT))
        wait_until(lambda: broker.disk.hung_calls)
        yield broker
    broker.kill()
    assert "Traceback" not in broker.log, broker.log


def pass_through(broker, close):
    with LoadClient(broker.url) as client:
        client.write(message_frames("transient", b"ping", PERSISTENT) * 2)
        client.get("transient")
        client.consume("transient")
        assert list(client.bodies(1, ack_every=1)) == [b"ping"]
        client.call(*CLOSES[close])


def publish(client):
    client.write(message_frames("durable", b"mine", PERSISTENT))


def get(client):
    client.get("durable")


def acknowledge(client):
    client.consume("durable")
    list(client.bodies(2, ack_every=2))


def reject(client):
    client.call(spec.Basic.Get(queue="durable"), spec.Basic.GetOk)
    client.expect_content()
    client.send(spec.Basic.Reject(1, requeue=False))


def declare(client):
    client.send(spec.Queue.Declare(queue="new", durable=True, nowait=True))


@pytest.mark.parametrize("close", CLOSES)
def test_a_client_that_stored_nothing_connects_and_closes(broker, close):
    pass_through(broker, close)


@pytest.mark.parametrize("close", CLOSES)
@pytest.mark.parametrize("work", [publish, get, acknowledge, reject, declare])
def test_one_that_touched_something_durable_waits_for_the_sync(broker, work, close):
    method, reply, channel = CLOSES[close]
    with LoadClient(broker.url) as client:
        work(client)
        client.send(method, channel)
        pass_through(broker, close)
        assert not select.select([client.socket], [], [], 0)[0]
        broker.disk.mend()
        client.expect(reply)
