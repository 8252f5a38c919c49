"""A protocol of a few lines gets prefetch, settlement, timeouts and closing from its bases."""

import pytest
from fuzz.bench import Bench

from amqp_server.broker.counters import Counters
from amqp_server.broker.queues.backend import ACKNOWLEDGE
from amqp_server.broker.session import Session
from amqp_server.broker.topology import declare_queue
from amqp_server.frontends.base import CLOSED, ClientChannel, ClientConnection
from amqp_server.frontends.client_info import ClientInfo
from amqp_server.frontends.consumer import ClientConsumer
from amqp_server.server.node import IS_COMPILED
from amqp_server.wire.properties import Summary
from amqp_server.wire.tables import NO_ARGUMENTS, Table

TIMEOUT = Table.of({"x-consumer-timeout": 60_000})

if IS_COMPILED:
    pytest.skip("only compiled code can subclass compiled classes", allow_module_level=True)


class LineChannel(ClientChannel):
    is_waiting = False

    def deliver(self, consumer_tag, tag, redelivered, message):
        self.output.raw(b"%d %s%s\n" % (tag, message.body, b" again" * redelivered))

    def on_ack_timeout(self, timeout_ms):
        self.connection.force_close("too slow")

    def discard(self):
        self.deliveries.release()
        self.connection.channels.clear()


class LineConnection(ClientConnection):
    """It consumes the queue `q` with a prefetch of 2. The client sends tags to acknowledge."""

    def __init__(self, broker):
        super().__init__(broker, ClientInfo("127.0.0.1", 1, "127.0.0.1", 2), lambda: None)
        self.open(session_on(broker))
        channel = LineChannel(self, self.session, 1)
        self.channels = [channel]
        channel.deliveries.set_prefetch(2, False, False)
        queue = self.session.queue("q", "read")
        consumer = ClientConsumer(channel, queue, "tag", False, False, TIMEOUT)
        channel.deliveries.start(consumer).when_ready(consumer.announce)

    def open_channels(self):
        return list(self.channels)

    def on_bytes(self, data):
        for tag in data.split():
            self.channels[0].deliveries.settle_tag(int(tag), False, ACKNOWLEDGE)

    def on_failed(self, error):
        self.output.raw(error.detail.encode())
        self.finish()


def session_on(broker):
    return Session(broker.vhosts["/"], broker.users.by_name["guest"], "test")


def lines(bench, connection):
    bench.settle()
    return b"".join(connection.output.peek()).decode().splitlines()


@pytest.fixture
def bench():
    bench = Bench()
    session = session_on(bench.broker)
    declare_queue(session, "q", False, False, False, NO_ARGUMENTS)
    publisher = session.open_publisher(Counters())
    header = b"\0\x3c\0\0" + (1).to_bytes(8) + b"\0\0"  # one byte of body, and no properties
    for body in b"a", b"b", b"c":
        message = publisher.admit(b"\0\1q", header, body, Summary(header))
        publisher.publish(message, Summary(header), False, False)
    return bench


def test_an_ack_makes_room_under_the_prefetch(bench):
    connection = LineConnection(bench.broker)
    assert lines(bench, connection) == ["1 a", "2 b"]
    connection.receive(b"2")
    assert lines(bench, connection) == ["1 a", "2 b", "3 c"]


def test_a_client_that_never_acks_is_closed_and_its_messages_return(bench):
    connection = LineConnection(bench.broker)
    bench.settle()
    bench.broker.scheduler.now_ms += 60_000
    assert lines(bench, connection) == ["1 a", "2 b", "too slow"]
    assert connection.state == CLOSED
    assert not bench.broker.vhosts["/"].sessions
    assert lines(bench, LineConnection(bench.broker)) == ["1 a again", "2 b again"]
