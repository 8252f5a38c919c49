"""A change of leader moves no due time, whatever the nodes' clocks say."""

from contextlib import closing

import pytest
from cluster.conftest import ThreeNodes
from pressure.conftest import Faults

from support.amqp import QUORUM, drain_bodies, publish
from support.operating import connect, eventually, gather, run

HOUR_MS = 3_600_000
OFF_S = 7200
BODIES = [b"1", b"2", b"3"]


@pytest.fixture
def unstarted(tmp_path):
    with closing(ThreeNodes(tmp_path)) as cluster:
        for _ in range(3):
            cluster.add()
        yield cluster


def set_wall_clock(node, seconds):
    """So far ahead of the true time, for a node that is stopped."""
    faults = Faults(node.data_dir.parent)
    node.env |= faults.env
    faults.step_wall_clock(seconds)


def time_left_ms(three, queue):
    """Until its first message is due, by its leader's clock."""
    api = three.api(three.named(three.wait_for(queue, lambda it: it["messages_ready"])["node"]))
    first = api.get("queues", "/", queue, "peek")["messages"][0]
    return first["due_ms"] - api.get("overview")["now_ms"]


def assert_has_an_hour(three, queue):
    three.wait_for(queue, lambda it: it["state"] in ("running", "minority"))
    assert three.api().get("queues", "/", queue)["messages"] == len(BODIES)
    assert HOUR_MS - 300_000 < time_left_ms(three, queue) < HOUR_MS + 1000


@pytest.mark.parametrize("off_s", [OFF_S, -OFF_S])
def test_expiries_delays_and_retries_keep_their_time_through_a_handover(unstarted, off_s):
    three, (n1, n2, _) = unstarted, unstarted.nodes
    set_wall_clock(n1, off_s)
    three.mend()
    lasting = {"x-message-ttl": HOUR_MS}
    retrying = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 4000}
    expiring = three.declare(n1, arguments=QUORUM | lasting)
    retried = three.declare(n1, arguments=QUORUM | lasting | retrying)
    target, channel = three.declare(n2), connect(n1)
    fanout = {"x-delayed-type": "fanout"}
    channel.exchange_declare("later", "x-delayed-message", durable=True, arguments=fanout)
    channel.queue_bind(target, "later")
    for queue in expiring, retried:
        publish(channel, queue, *BODIES, delivery_mode=2)
    for body, delay_ms in (b"soon", 4000), (b"much later", HOUR_MS):
        publish(channel, "", body, exchange="later", delivery_mode=2, headers={"x-delay": delay_ms})
    for tag in [channel.basic_get(retried)[0].delivery_tag for _ in BODIES]:
        channel.basic_nack(tag)
    channel.connection.close()

    run("cluster", "drain", "n1", "--url", n1.http_url)
    assert_has_an_hour(three, expiring)
    gather(n2, target, [b"soon"])
    eventually(lambda: three.api().get("exchanges", "/", "later")["messages_delayed"], 1)
    three.wait_for(retried, lambda it: it["messages_ready"] == len(BODIES))
    assert_has_an_hour(three, retried)


@pytest.mark.parametrize(("off_s", "stopped"), [(OFF_S, 1), (-OFF_S, 1), (OFF_S, 3)])
def test_a_stored_copy_keeps_its_time_when_its_node_restarts_with_a_wrong_clock(
    own_three, off_s, stopped
):
    three, (n1, n2, n3) = own_three, own_three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"], arguments={"x-message-ttl": HOUR_MS})
    publish(connect(n1), queue, *BODIES, delivery_mode=2)
    for node in [n2, n3, n1][:stopped]:
        node.stop()
    if stopped == 3:
        n1.start()
    set_wall_clock(n2, off_s)
    three.mend()
    three.holders(queue, 2)
    n1.kill()
    assert three.holders(queue, 1) == [n2]
    assert_has_an_hour(three, queue)
    n2.restart()
    assert_has_an_hour(three, queue)


def test_messages_that_a_copy_gives_back_keep_their_time(unstarted):
    three, (n1, n2, _) = unstarted, unstarted.nodes
    set_wall_clock(n1, -OFF_S)
    three.mend()
    queue = three.declare(n1, "nodes", ["n1", "n2"], arguments={"x-message-ttl": HOUR_MS})
    n2.stop()
    publish(connect(n1), queue, *BODIES, delivery_mode=2)
    n1.stop()
    n2.start()
    three.wait_for(queue, lambda it: it["state"] == "down")
    run("cluster", "promote", "n2", "--url", n2.http_url)
    n1.start()
    run("cluster", "drain", "n1", "--url", n2.http_url)
    assert_has_an_hour(three, queue)
    assert drain_bodies(connect(n2), queue) == BODIES
