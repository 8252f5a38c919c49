"""Where RabbitMQ would let go of a message that has nowhere else to be, this broker keeps it."""

from contextlib import closing

import pika
import pytest

from support.amqp import QUORUM, get, numbered, publish
from support.api import Api
from support.operating import connect, gather, wait_for_queue
from support.process import BrokerProcess


@pytest.fixture
def broker(tmp_path):
    broker = BrokerProcess(tmp_path)
    yield broker.start()
    broker.kill()


@pytest.mark.parametrize("total", [3, 3000], ids=["at once", "over many turns"])
def test_a_commit_that_a_full_queue_refuses_acknowledges_nothing(broker, total):
    channel = connect(broker)
    channel.queue_declare("from")
    channel.queue_declare("full", arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
    publish(channel, "from", *numbered(total))
    tx = channel.connection.channel()
    tx.tx_select()
    for body in numbered(total):
        tx.basic_ack(get(tx, "from").method.delivery_tag)
        tx.basic_publish("", "full", body)
    with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="a full queue refused"):
        tx.tx_commit()
    gather(broker, "from", numbered(total))


def test_dead_letters_get_their_own_key_back_when_a_wrong_one_is_removed(broker):
    channel = connect(broker)
    channel.queue_declare("work", durable=True, arguments=QUORUM)
    channel.queue_declare("dead")
    channel.queue_bind("dead", "amq.direct", "work")
    policy = {"dead-letter-exchange": "amq.direct", "dead-letter-strategy": "at-least-once"}
    policy["overflow"] = "reject-publish"
    with closing(Api(broker.http_url)) as api:
        wrong = policy | {"dead-letter-routing-key": "nowhere"}
        api.put("policies", "/", "work", pattern="work", definition=wrong)
        publish(channel, "work", *numbered(5), expiration="0")
        wait_for_queue(api, "work", dead_letters_waiting=5)
        api.put("policies", "/", "work", pattern="work", definition=policy)
    gather(broker, "dead", numbered(5))
