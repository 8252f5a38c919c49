"""What must not expire, on a broker whose clock and catalog the test moves by hand."""

import pytest

from amqp_server.broker.broker import Broker
from amqp_server.broker.catalog import Catalog
from amqp_server.broker.definitions import LOST_AND_FOUND, QueueDefinition
from amqp_server.broker.queues.backend import RETURN
from amqp_server.broker.vhost import open_queue
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.message import Message
from amqp_server.persistence.recovery import open_store
from amqp_server.runtime.future import Future
from amqp_server.wire.properties import Properties, Summary
from amqp_server.wire.tables import NO_ARGUMENTS, Table, encode_fields, join_table


class SlowCatalog(Catalog):
    """As in a cluster, a change that no client asked for waits for a lock."""

    def tidy(self, action):
        self.waiting = action
        return Future()


@pytest.fixture
def broker(tmp_path):
    broker = Broker(open_store(Directory(tmp_path)), 0)
    broker.catalog = SlowCatalog(broker.store, broker.scheduler)
    return broker


def add_queue(broker, vhost_name, arguments=NO_ARGUMENTS, creator=""):
    vhost = broker.add_vhost(vhost_name)
    definition = QueueDefinition(vhost_name, "q", "classic", arguments=arguments, creator=creator)
    vhost.add_queue(open_queue(vhost, definition))
    return vhost.queues["q"]


def advance(broker, by_ms):
    broker.scheduler.now_ms += by_ms
    broker.scheduler.run_timers()
    broker.scheduler.chores.take_turn(0)


@pytest.mark.parametrize("is_used", [True, False])
def test_a_queue_that_is_used_while_its_expiry_waits_stays(broker, is_used):
    queue = add_queue(broker, "/", Table(join_table(encode_fields({"x-expires": 1000}))))
    advance(broker, 1000)
    if is_used:
        queue.backend.redeclare()
    broker.catalog.waiting()
    assert queue.is_deleted != is_used


@pytest.mark.parametrize(("creator", "is_kept"), [("", True), ("guest", False)])
def test_a_recovered_message_does_not_expire(broker, creator, is_kept):
    queue = add_queue(broker, LOST_AND_FOUND, creator=creator)
    header = Properties.of({"expiration": "10"}, 0).encode()
    queue.publish(Message(b"\0\0", header, b"", 0), Summary(header), False)
    advance(broker, 1000)
    assert (queue.local.next_delivery() is not None) == is_kept


def test_a_node_that_is_cut_off_trims_nothing_until_it_is_current(broker):
    queue = add_queue(broker, "/", Table(join_table(encode_fields({"x-max-length": 1}))))
    header, broker.catalog.current_until_ms = Properties.of({}, 0).encode(), 0
    for _ in range(3):
        queue.publish(Message(b"\0\0", header, b"", 0), Summary(header), False)
    advance(broker, 5000)
    assert queue.figures().ready == 3
    broker.catalog.current_until_ms = 60_000
    advance(broker, 5000)
    assert queue.figures().ready == 1


@pytest.mark.parametrize(("current_until_ms", "kept"), [(0, 1), (60_000, 0)])
def test_a_node_that_is_cut_off_enforces_no_delivery_limit(broker, current_until_ms, kept):
    arguments = {"x-delayed-retry-type": "disabled", "x-delivery-limit": 0}
    queue = add_queue(broker, "/", Table(join_table(encode_fields(arguments))))
    header, broker.catalog.current_until_ms = Properties.of({}, 0).encode(), current_until_ms
    queue.publish(Message(b"\0\0", header, b"", 0), Summary(header), False)
    queue.local.next_delivery().settle(RETURN)
    assert queue.figures().ready == kept
