"""A node that goes on from an old etcd makes a second history. No message of either is lost."""

import shutil

import pytest
from cluster.test_clocks import HOUR_MS, set_wall_clock

from support.amqp import QUORUM, drain_bodies, publish, queue_exists
from support.operating import connect, eventually, gather, run, wait_for_log, wait_until_ready

BODIES = [b"1", b"2", b"3"]
FOUND = "lost+found"
MUCH_LATER = {"x-delay": HOUR_MS}
DELAYED = {"exchange_type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}


def leave_n1_behind(three):
    """It stops, with its copies in sync, just as etcd's snapshot is taken."""
    n1 = three.nodes[0]
    with three.keeping_lease("n1"), three.pausing(n1):
        three.etcd.save_snapshot()
        n1.kill()
    three.expire_leases("n1")


def go_on_from_the_snapshot(three, after_s=0):
    n1, n2, n3 = three.nodes
    n3.stop()
    n2.stop()
    three.etcd.restore()
    three.expire_leases("n2", "n3")
    for node in three.nodes if after_s else []:
        set_wall_clock(node, after_s)
    n1.start()


def start_the_others(three):
    for node in three.nodes[1:]:
        node.launch()
    wait_until_ready(*three.nodes)


def names_in(three, vhost):
    return [queue["name"] for queue in three.api().get("queues") if queue["vhost"] == vhost]


def take_found(three, count):
    """The bodies in each queue of lost+found, once it has so many queues."""
    eventually(lambda: len(names_in(three, FOUND)), count)
    three.api().put("permissions", FOUND, "guest", configure=".*", write=".*", read=".*")
    channel = connect(three.nodes[0], virtual_host=FOUND)
    return sorted(drain_bodies(channel, queue) for queue in names_in(three, FOUND))


def test_a_queue_that_only_a_stale_node_took_for_empty_leaves_its_messages_in_lost_and_found(
    own_three,
):
    n1, n2, _ = own_three.nodes
    emptied = own_three.declare(n1, "nodes", ["n1", "n2"])
    unused = own_three.declare(n1, "nodes", ["n1", "n2"], auto_delete=True)
    leave_n1_behind(own_three)
    for queue in emptied, unused:
        own_three.holders(queue, 1)
        publish(connect(n2), queue, *BODIES, delivery_mode=2)

    go_on_from_the_snapshot(own_three)
    for queue in emptied, unused:
        own_three.holders(queue, 1)
    channel = connect(n1)
    channel.queue_delete(emptied, if_empty=True)
    channel.basic_cancel(channel.basic_consume(unused, print))
    eventually(lambda: names_in(own_three, "/"), [])

    start_the_others(own_three)
    wait_for_log(n2, "3 messages", emptied, FOUND)
    assert FOUND in run("cluster", "drain", "n2", "--url", n1.http_url, code=1)
    n2.kill()
    own_three.mend()
    assert take_found(own_three, 2) == [BODIES, BODIES]


def test_a_promoted_copy_that_is_deleted_takes_along_only_what_it_has_seen(own_three):
    n1, n2, _ = own_three.nodes
    queue = own_three.declare(n1, "nodes", ["n1", "n2"])
    publish(connect(n1), queue, b"seen", delivery_mode=2)
    n2.stop()
    own_three.holders(queue, 1)
    publish(connect(n1), queue, *BODIES, delivery_mode=2)
    n1.stop()
    n2.start()
    run("cluster", "promote", "n2", "--url", n2.http_url)
    assert drain_bodies(connect(n2), queue) == [b"seen"]
    connect(n2).queue_delete(queue, if_empty=True)
    n1.start()
    assert take_found(own_three, 1) == [BODIES]


def test_deletions_while_a_mirror_is_away_free_its_disk(own_three):
    n1, n2, n3 = own_three.nodes
    api, queue = own_three.api(), own_three.declare(n1, "all")
    api.put("vhosts", "v")
    api.put("permissions", "v", "guest", configure=".*", write=".*", read=".*")
    in_vhost = connect(n2, virtual_host="v")
    in_vhost.queue_declare("led elsewhere", durable=True, arguments=QUORUM)
    publish(in_vhost, "led elsewhere", *BODIES, delivery_mode=2)
    publish(connect(n1), queue, *BODIES, delivery_mode=2)
    n3.stop()
    assert run("data", "check", "--data-dir", n3.data_dir).startswith("6 messages")

    connect(n2).queue_delete(queue)
    api.delete("vhosts", "v")
    n3.start()
    run("cluster", "drain", "n3", "--url", n1.http_url)
    assert names_in(own_three, FOUND) == []
    n3.stop()
    assert run("data", "check", "--data-dir", n3.data_dir).startswith("0 messages")


def test_a_node_that_was_put_back_with_etcd_does_not_pass_for_its_later_self(own_three, tmp_path):
    n1, _, _ = own_three.nodes
    for node in reversed(own_three.nodes):
        node.stop()
    shutil.copytree(n1.data_dir, tmp_path / "old")
    own_three.etcd.save_snapshot()
    own_three.mend()
    newer = own_three.declare(n1, arguments=QUORUM)
    publish(connect(n1), newer, *BODIES, delivery_mode=2)
    own_three.crash_all()

    shutil.rmtree(n1.data_dir)
    shutil.copytree(tmp_path / "old", n1.data_dir)
    own_three.etcd.restore()
    n1.start()
    for name in "abc":
        connect(n1).queue_declare(name, durable=True)
    start_the_others(own_three)
    assert queue_exists(connect(n1).connection, newer)
    own_three.holders(newer, 3)
    gather(n1, newer, BODIES)


@pytest.mark.parametrize("stale_side", ["plain", "safe"])
def test_of_two_definitions_with_one_name_the_safer_gets_the_messages_of_both(
    own_three, stale_side
):
    n1, n2, _ = own_three.nodes
    queues = [f"namesake {number}" for number in range(8)]  # one may win a race by luck
    leave_n1_behind(own_three)

    def work_on(node, is_safe, changes):
        channel = connect(node)
        for number in range(changes):  # the longer history has the first say
            channel.exchange_declare(f"filler {number}", durable=True)
        channel.exchange_declare("later", durable=True, **(DELAYED if is_safe else {}))
        for queue in queues:
            channel.queue_declare(queue, durable=True, arguments=QUORUM if is_safe else {})
        if is_safe and node is n1:
            return []  # alone, it can confirm nothing for these
        for queue in queues:
            publish(channel, queue, b"%d" % is_safe, delivery_mode=2)
        if is_safe:
            channel.queue_bind(queues[0], "later")
            publish(channel, "", b"x", exchange="later", delivery_mode=2, headers=MUCH_LATER)
        return [b"%d" % is_safe]

    is_stale_safe = stale_side == "safe"
    bodies = work_on(n2, not is_stale_safe, 10 * is_stale_safe)
    go_on_from_the_snapshot(own_three)
    bodies += work_on(n1, is_stale_safe, 10 * (not is_stale_safe))
    start_the_others(own_three)

    wait_for_log(n2 if is_stale_safe else n1, queues[0], "merged")
    for queue in queues:
        own_three.holders(queue, 3)
        assert own_three.api().get("queues", "/", queue)["type"] == "quorum"
        gather(n2, queue, bodies)
    assert names_in(own_three, FOUND) == []

    def read_exchange():
        exchange = own_three.api().get("exchanges", "/", "later")
        return exchange["type"], exchange.get("messages_delayed")

    eventually(read_exchange, ("x-delayed-message", 0 if is_stale_safe else 1))


def test_a_running_node_keeps_a_copy_that_cannot_be_merged_in_lost_and_found(own_three):
    """The copy of a queue that isn't durable would not keep a durable one's messages."""
    n1, n2, _ = own_three.nodes
    leave_n1_behind(own_three)
    own_three.declare(n2, name="namesake")
    publish(connect(n2), "namesake", b"durable", delivery_mode=2)
    go_on_from_the_snapshot(own_three)
    own_three.declare(n1, name="namesake", durable=False)
    publish(connect(n1), "namesake", *BODIES)
    start_the_others(own_three)
    assert take_found(own_three, 1) == [BODIES]
    gather(n1, "namesake", [b"durable"])


def test_what_a_stale_node_drops_by_its_old_definitions_stays_in_the_other_copies(own_three):
    n1, n2, _ = own_three.nodes
    expiring, dead, target = (own_three.declare(n1, arguments=QUORUM) for _ in range(3))
    channel = connect(n1)
    channel.exchange_declare("later", durable=True, **DELAYED)
    publish(channel, expiring, *BODIES, delivery_mode=2, expiration=str(HOUR_MS))
    publish(channel, "", *BODIES, exchange="later", delivery_mode=2, headers=MUCH_LATER)
    leave_n1_behind(own_three)
    definition = {"dead-letter-exchange": "", "dead-letter-routing-key": dead}
    own_three.api().put("policies", "/", "dead", pattern=expiring, definition=definition)
    connect(n2).queue_bind(target, "later")

    go_on_from_the_snapshot(own_three, after_s=2 * HOUR_MS // 1000)
    n1.restart()  # so that its epochs are the highest
    own_three.wait_for(expiring, lambda it: it["messages"] == 0)
    start_the_others(own_three)
    for queue in dead, target:
        own_three.holders(queue, 3)
        gather(n2, queue, BODIES)
