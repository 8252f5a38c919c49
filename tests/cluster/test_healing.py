"""A copy gives up no message that it can read, and gets back those that it can't."""

from cluster.test_damaged_copies import BODIES, damage

from support.amqp import QUORUM, drain_bodies, publish
from support.operating import (
    connect,
    gather,
    publish_until_confirmed,
    run,
    wait_for_log,
    wait_for_queue,
)


def fill(node, queue):
    bodies = [queue.encode() + body for body in BODIES]
    publish(connect(node), queue, *bodies, delivery_mode=2)
    return bodies


def wait_for_damage(node, queue):
    wait_for_log(node, queue, "is damaged here")


def test_a_spare_copy_heals_a_damaged_leader(three):
    n1, n2, n3 = three.nodes
    n3.stop()
    queue = three.declare(n1, "exactly", 2)
    bodies = fill(n1, queue)
    n2.stop()
    three.holders(queue, 1)
    n1.stop()
    damage(n1, bodies[4])
    n1.start()
    n3.start()
    wait_for_damage(n1, queue)
    n2.start()
    three.wait_for(queue, lambda it: it["messages_damaged"] == 0)
    assert three.holders(queue, 2) == [n1, n3]
    publish(connect(n1), queue, b"after the healing", delivery_mode=2)
    three.crash_all()
    n1.start()
    assert drain_bodies(connect(n1), queue) == [*bodies, b"after the healing"]


def test_a_spare_copy_stays_until_its_replacement_is_in_sync(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"])
    bodies = fill(n1, queue)
    n3.stop()
    three.set_policy(queue, "nodes", ["n1", "n3"])
    three.holders(queue, 1)
    n2.restart()
    n1.stop()
    three.wait_for(queue, lambda it: it["state"] == "down")
    assert queue in run("cluster", "promote", "n2", "--url", n2.http_url)
    gather(n2, queue, bodies)


def test_a_damaged_leader_that_is_replaced_gives_back_all_that_it_can_read(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"])
    n2.stop()
    three.holders(queue, 1)
    bodies = fill(n1, queue)
    n1.stop()
    damage(n1, bodies[9])
    n1.start()
    three.set_policy(queue, "all")
    wait_for_damage(n1, queue)
    n3.stop()
    three.holders(queue, 1)
    publish(connect(n1), queue, b"only on n1", delivery_mode=2)
    with three.pausing(n1):
        n2.start()
        three.expire_leases("n1")
        api = three.api(n2)
        wait_for_queue(api, queue, state="down")
        assert queue in run("cluster", "promote", "n2", "--url", n2.http_url)
    gather(n2, queue, [*bodies[:9], b"only on n1"])


def stop_and_damage(three, **texts):
    """Every copy stays in sync, since etcd hears nothing of the stops."""
    three.etcd.kill()
    for node in three.nodes:
        node.stop()
    for name, text in texts.items():
        damage(three.named(name), text)
    three.etcd.start()
    three.expire_leases("n1", "n2", "n3")
    three.mend()


def test_two_copies_that_are_damaged_in_different_messages_lose_none(three):
    n1, _, n3 = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"])
    bodies = fill(n1, queue)
    stop_and_damage(three, n1=bodies[1], n2=bodies[7])
    three.holders(queue, 2)
    channel = connect(n3)
    for _ in range(2):  # the leader finds its damage, and has time to act on it
        channel.basic_get(queue)
    three.wait_for(queue, lambda it: it.get("messages_damaged") == 0)
    channel.close()
    gather(n3, queue, bodies)
    three.wait_for(queue, lambda it: it["messages_damaged"] == it["messages"] == 0)


def test_a_message_that_no_copy_can_read_costs_the_queue_neither_mirrors_nor_confirms(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1, arguments=QUORUM)
    bodies = fill(n1, queue)
    stop_and_damage(three, n1=bodies[9], n2=bodies[9], n3=bodies[9])
    gather(n2, queue, bodies[:9])
    leader, *mirrors = three.holders(queue, 3)
    for node in mirrors:
        node.restart()
    assert three.holders(queue, 3)[0] is leader
    publish_until_confirmed(connect(n2), queue, b"later")
    assert three.api(leader).get("queues", "/", queue)["messages_damaged"] == 1
