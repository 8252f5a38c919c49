"""No copy is trimmed or deleted merely because its leader, or etcd, doesn't know what it holds."""

import itertools
import shutil

import pytest

from support.amqp import QUORUM, drain_bodies, publish
from support.operating import connect, gather, run


def wait_until_down(three, *queues):
    for queue in queues:
        three.wait_for(queue, lambda it: it["state"] == "down")


def crash_soon_after_copying(three, queue, folder):
    """Copy n1's directory, publish, and crash all nodes before its stamp can tell of that.

    Returns the bodies that the copy has, and those that it lacks.
    """
    n1 = three.named("n1")
    channel, copied = connect(n1), [b"early"]
    publish(channel, queue, *copied, delivery_mode=2)
    for attempt in itertools.count():
        with three.pausing(n1):
            shutil.copytree(n1.data_dir, folder)
        later = [b"later %d.%d" % (attempt, number) for number in range(5)]
        publish(channel, queue, *later, delivery_mode=2)
        with three.pausing(n1):
            if (n1.data_dir / "stamp").read_text() == (folder / "stamp").read_text():
                three.crash_all()
                break
        shutil.rmtree(folder)
        copied += later
    return copied, later


@pytest.mark.parametrize("starts", ["with the others", "alone"])
def test_a_leader_that_was_put_back_unnoticed_gets_the_rest_from_its_mirrors(
    three, tmp_path, starts
):
    n1, n2, _ = three.nodes
    queue = three.declare(n1, "all")
    held, lacking = crash_soon_after_copying(three, queue, tmp_path / "old")
    shutil.rmtree(n1.data_dir)
    shutil.copytree(tmp_path / "old", n1.data_dir)
    if starts == "alone":
        n1.start()
        assert three.holders(queue, 1) == [n1]
        channel = connect(n1)
        assert drain_bodies(channel, queue) == held  # the mirrors must not bring these back
        held = [b"meanwhile"]
        publish(channel, queue, *held, delivery_mode=2)
    three.mend()
    three.holders(queue, 3)
    messages = gather(n2, queue, held + lacking)
    assert all(each.method.redelivered for each in messages if each.body in lacking)


def test_a_promoted_stale_copy_gets_the_rest_when_the_absent_node_returns(three):
    n1, n2, n3 = three.nodes
    queue, channel = three.declare(n1, "nodes", ["n1", "n2"]), connect(n3)
    publish(channel, queue, b"settled", b"on both", delivery_mode=2)
    n2.stop()
    publish(channel, queue, b"only on n1", delivery_mode=2)
    n1.stop()
    n2.start()
    wait_until_down(three, queue)

    output = run("cluster", "promote", "n2", "--url", n3.http_url)
    assert queue in output
    assert "may be missing" in output
    assert three.holders(queue, 1) == [n2]
    assert channel.basic_get(queue, auto_ack=True)[2] == b"settled"
    publish(channel, queue, b"only on n2", delivery_mode=2)

    n1.start()
    three.holders(queue, 2)
    messages = gather(n3, queue, [b"on both", b"only on n1", b"only on n2"])
    assert all(each.method.redelivered for each in messages if each.body == b"only on n1")


def test_forgetting_the_last_node_to_stop_keeps_each_queue_of_which_another_has_a_copy(own_three):
    n1, n2, n3 = own_three.nodes
    everywhere, quorum = own_three.declare(n3, "all"), own_three.declare(n3, arguments=QUORUM)
    not_on_n1, alone = own_three.declare(n3, "nodes", ["n2", "n3"]), own_three.declare(n3)
    kept, channel = [everywhere, quorum, not_on_n1], connect(n3)
    for node, body in (n1, b"first"), (n2, b"second"):
        for queue in kept:
            publish(channel, queue, body, delivery_mode=2)
        node.stop()
    for queue in everywhere, not_on_n1:
        own_three.holders(queue, 1)
    n3.stop()
    shutil.rmtree(n3.data_dir)

    n1.start()
    wait_until_down(own_three, alone, *kept)
    output = run("cluster", "forget", "n3", "--url", n1.http_url)
    states = {queue["name"]: queue["state"] for queue in own_three.api().get("queues")}
    assert states == dict.fromkeys(kept, "down")
    assert [queue for queue in [alone, *kept] if queue not in output] == [quorum]  # n2 has it all

    output = run("cluster", "promote", "n1", "--url", n1.http_url)
    assert [queue for queue in kept if queue in output] == [everywhere, quorum]
    n2.start()
    wait_until_down(own_three, not_on_n1)
    assert not_on_n1 in run("cluster", "promote", "n2", "--url", n1.http_url)
    for queue, copies in (everywhere, 2), (quorum, 2), (not_on_n1, 1):
        own_three.holders(queue, copies)
        gather(n1, queue, [b"first", b"second"])
