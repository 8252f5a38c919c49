"""Queues with and without mirrors, on real nodes that die."""

import pytest
from pika.exceptions import NackError

from support.amqp import (
    QUORUM,
    Consumer,
    channel_error,
    count,
    drain,
    drain_bodies,
    get,
    numbered,
    publish,
    pump_until,
)
from support.operating import connect, eventually


def is_down(queue):
    return queue["state"] == "down"


def test_a_plain_queue_waits_for_its_node_and_a_mirrored_one_goes_down_to_the_last(three):
    n1, n2, _ = three.nodes
    definition = {"ha-mode": "exactly", "ha-params": 2, "ha-sync-mode": "automatic"}
    three.api(n2).put("policies", "/", "mirrors", pattern="^mirror", definition=definition)
    channel = connect(n1)
    channel.queue_declare("hello", durable=True)
    publish(channel, "hello", b"persistent", delivery_mode=2)
    publish(channel, "hello", b"transient")
    assert n1.stop() == 0
    three.wait_for("hello", is_down)
    with pytest.raises(NackError):
        publish(connect(n2), "hello", b"refused", delivery_mode=2)
    with channel_error(404, "'hello'", "n1"):
        connect(n2).basic_get("hello")
    three.mend()
    assert three.holders("hello", 1) == [n1]
    assert drain_bodies(connect(n2), "hello") == [b"persistent"]

    channel = connect(n1)
    channel.queue_declare("mirror_hello", durable=True)
    publish(channel, "mirror_hello", b"first")
    leader, mirror = three.holders("mirror_hello", 2)
    assert leader is n1
    n1.kill()
    leader, last = three.holders("mirror_hello", 2)
    assert leader is mirror
    channel = connect(last)
    assert count(channel, "mirror_hello") == 1
    publish(channel, "mirror_hello", b"second", delivery_mode=2)
    leader.kill()
    assert three.holders("mirror_hello", 1) == [last]
    publish(channel, "mirror_hello", b"third")
    assert drain_bodies(channel, "mirror_hello") == [b"first", b"second", b"third"]


def test_a_full_queue_follows_each_change_of_its_policy(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, durable=False)
    publish(connect(n2), queue, *numbered(20))
    three.set_policy(queue, "all")
    assert three.holders(queue, 3) == [n1, n2, n3]
    three.set_policy(queue, "exactly", 2)
    assert three.holders(queue, 2)[0] is n1
    three.set_policy(queue, "nodes", ["n2", "n3"])
    eventually(lambda: set(three.holders(queue, 2)), {n2, n3})
    three.api().delete("policies", "/", queue)
    assert three.holders(queue, 1) in ([n2], [n3])
    assert drain_bodies(connect(n1), queue) == numbered(20)


def test_a_new_queue_is_placed_by_its_policy(three):
    n1, n2, n3 = three.nodes
    assert three.holders(three.declare(n2, "all"), 3) == [n2, n1, n3]
    assert three.holders(three.declare(n3, "exactly", 2), 2)[0] is n3
    assert set(three.holders(three.declare(n1, "nodes", ["n2", "n3"]), 2)) == {n2, n3}


def test_a_consumer_carries_on_through_a_failover_which_remembers_its_acknowledgements(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1, "all", durable=False)
    consumer = Consumer(connect(n2), queue)
    publish(connect(n1), queue, b"acknowledged", b"held")
    consumer.channel.basic_ack(consumer.wait(2)[0].tag)
    publish(consumer.channel, queue, b"after the ack")
    consumer.wait(3)
    n1.kill()
    three.holders(queue, 2)
    again = consumer.wait(5)[3:]
    assert [each.body for each in again] == [b"held", b"after the ack"]
    assert all(each.method.redelivered for each in again)
    publish(consumer.channel, queue, b"new")
    assert not consumer.wait(6)[5].method.redelivered


@pytest.mark.parametrize("victim", ["n1", "n3"], ids=["leader", "mirror"])
def test_confirms_go_on_without_waiting_for_the_lease_of_a_killed_node(three, victim):
    n1, n2, _ = three.nodes
    queues, channel = [three.declare(n1, "all"), three.declare(n1, arguments=QUORUM)], connect(n2)
    for queue in queues:
        publish(channel, queue, b"before")
    with three.keeping_lease(victim):
        three.named(victim).kill()
        for queue in queues:
            three.holders(queue, 2)
            publish(channel, queue, b"after")
            assert drain_bodies(channel, queue) == [b"before", b"after"]
    assert f"node {victim} seems to have stopped" in n2.log


def test_a_late_ack_or_commit_settles_nothing_at_the_next_leader(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "all")
    late, in_transaction = connect(n2), connect(n2).connection.channel()
    publish(late, queue, b"one", b"two")
    in_transaction.tx_select()
    tag = get(late, queue).tag
    in_transaction.basic_ack(get(in_transaction, queue).tag)
    n1.kill()
    three.holders(queue, 2)
    holder = connect(n3)
    assert get(holder, queue).body == b"one"
    late.basic_ack(tag)
    assert count(late, queue) == 1
    with channel_error(406, "partial tx"):
        in_transaction.tx_commit()
    holder.close()
    eventually(lambda: count(late, queue), 2)
    assert drain_bodies(late, queue) == [b"one", b"two"]


def test_a_new_mirror_copies_a_paged_backlog_while_the_queue_is_in_use(three):
    n1, n2, n3 = three.nodes
    queue, channel = three.declare(n1), connect(n1)
    bodies = [number.ljust(100_000) for number in numbered(400)]  # more than stays in memory
    for at, body in enumerate(bodies):
        publish(channel, queue, body, delivery_mode=1 + at % 2)
    assert list(n1.data_dir.glob("pages-*"))
    three.set_policy(queue, "nodes", ["n1", "n2"])
    api, mirrors = three.api(n1), []
    while not mirrors:
        bodies.append(b"%d" % len(bodies))
        publish(channel, queue, bodies[-1])
        assert get(channel, queue, auto_ack=True).body == bodies.pop(0)
        mirrors = api.get("queues", "/", queue)["synchronised_slave_nodes"]
    n1.kill()
    assert three.holders(queue, 1) == [n2]
    assert Consumer(connect(n3), queue, auto_ack=True).wait_for_bodies(len(bodies)) == bodies


def test_a_queue_with_only_a_stale_copy_is_down_and_says_why(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"])
    n2.kill()
    publish(connect(n1), queue, b"only on n1", delivery_mode=2)
    consumer, cancels = Consumer(connect(n3), queue), []
    consumer.channel.add_on_cancel_callback(cancels.append)
    n1.kill()
    n2.start()
    assert "n1 is away" in three.wait_for(queue, is_down)["reason"]
    pump_until(consumer.channel.connection, lambda: cancels)
    with channel_error(404, "n1 is away, and no other has all its messages"):
        connect(n2).basic_get(queue)
    three.mend()
    assert three.holders(queue, 2) == [n1, n2]
    assert drain_bodies(connect(n2), queue) == [b"only on n1"]


def test_a_copy_of_a_deleted_queue_is_not_taken_for_its_namesake(three):
    n1, n2, _ = three.nodes
    queue, channel = three.declare(n1, "nodes", ["n1", "n2"]), connect(n1)
    publish(channel, queue, b"old", delivery_mode=2)
    n2.stop()
    channel.queue_delete(queue)
    channel.queue_declare(queue, durable=True)
    publish(channel, queue, b"new", delivery_mode=2)
    three.mend()
    three.holders(queue, 2)
    n1.stop()
    assert drain_bodies(connect(n2), queue) == [b"new"]


def test_a_quorum_queue_has_three_copies_and_confirms_only_what_two_hold(three):
    n1, n2, n3 = three.nodes
    queue, channel = three.declare(n1, arguments=QUORUM), connect(n3)
    assert three.holders(queue, 3) == [n1, n2, n3]
    publish(channel, queue, b"on three")
    n1.kill()
    three.holders(queue, 2)
    publish(channel, queue, b"on two")
    n2.kill()
    assert three.holders(queue, 1) == [n3]
    with pytest.raises(NackError):
        publish(channel, queue, b"on one")
    n1.start()
    three.holders(queue, 2)
    publish(channel, queue, b"on two again")
    bodies = [message.body for message in drain(connect(n1), queue)]
    assert bodies == [b"on three", b"on two", b"on two again"]


def test_the_messages_of_a_dead_leader_still_expire_and_come_out_by_priority(three):
    n1, n2, _ = three.nodes
    dead = three.declare(n2)
    arguments = {
        "x-max-priority": 5,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": dead,
    }
    queue, channel = three.declare(n1, "all", arguments=arguments), connect(n2)
    publish(channel, queue, b"low", priority=1)
    publish(channel, queue, b"high", priority=4)
    publish(channel, queue, b"brief", expiration="2000")
    n1.kill()
    three.holders(queue, 2)
    assert get(channel, dead).body == b"brief"
    assert drain_bodies(channel, queue) == [b"high", b"low"]


def test_when_all_nodes_die_at_once_any_in_sync_one_brings_back_the_persistent_messages(three):
    n1, _, n3 = three.nodes
    queue, channel = three.declare(n1, "all"), connect(n1)
    publish(channel, queue, b"persistent", delivery_mode=2)
    publish(channel, queue, b"transient")
    with three.pausing(*three.nodes):
        for node in three.nodes:
            node.kill()
    n3.start()
    assert three.holders(queue, 1) == [n3]
    [message] = drain(connect(n3), queue)
    assert (message.body, message.method.redelivered) == (b"persistent", True)
