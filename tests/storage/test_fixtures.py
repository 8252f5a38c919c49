"""Data directories that earlier code wrote still open, with all that is in them."""

import shutil

import pika
import pytest
from storage.write_fixture import FIXTURES

from amqp_server.persistence.recovery import FORMAT_VERSION
from support.amqp import drain, get, publish, queue_exists
from support.process import BrokerProcess


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def broker(request, tmp_path):
    broker = BrokerProcess(tmp_path)
    shutil.copytree(FIXTURES / f"format-{request.param}", broker.data_dir)
    yield broker.start()
    assert broker.stop() == 0


def test_a_directory_of_each_format_opens(broker, connect):
    channel = connect(broker)
    assert not queue_exists(channel.connection, "deleted")
    for place in "snapshot", "journal":
        url = f"amqp://{place}:secret@127.0.0.1:{broker.port}/{place}"
        pika.BlockingConnection(pika.URLParameters(url)).close()

        publish(channel, "key.b", b"new", b"over the policy's limit", exchange=place)
        messages = drain(channel, place)
        assert [each.body for each in messages] == [b"low", b"new", b"over the policy's limit"]
        assert messages[0].headers == {"place": place}

        returned = get(channel, f"{place}.quorum")
        assert (returned.body, returned.headers["x-delivery-count"]) == (b"returned once", 1)
        channel.queue_declare(f"{place}.dead")
        assert get(channel, f"{place}.dead").body == b"in the outbox"
        assert get(channel, f"{place}.delayed").body == b"late"
