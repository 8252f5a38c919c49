"""Two messages must not share a sequence number, or one copy takes another's for its own."""

import shutil

from cluster.test_damaged_copies import give_to_n1, put_back

from amqp_server.cluster.placement import Placement, first_page
from support.amqp import drain_bodies, publish
from support.operating import connect, gather, wait_until_ready


def test_nothing_is_lost_when_etcd_and_a_directory_are_put_back_together(own_three, tmp_path):
    n1, n2, n3 = own_three.nodes
    queue = own_three.declare(n1, "all")
    n3.stop()
    n2.stop()
    own_three.holders(queue, 1)
    n1.stop()
    own_three.etcd.save_snapshot()
    shutil.copytree(n1.data_dir, tmp_path / "old")
    n1.start()
    own_three.mend()
    own_three.holders(queue, 3)
    first, second = [b"a", b"b", b"c"], [b"v", b"w", b"x", b"y", b"z"]
    publish(connect(n1), queue, *first, delivery_mode=2)
    own_three.crash_all()
    own_three.etcd.restore()
    put_back(n1, tmp_path / "old")
    n1.start()
    publish(connect(n1), queue, *second, delivery_mode=2)
    n2.launch()
    n3.launch()
    wait_until_ready(n2, n3)
    gather(n1, queue, first + second)


def test_nothing_is_lost_when_a_queue_is_merged_with_its_later_namesake(own_three):
    n1, n2, n3 = own_three.nodes
    queue = own_three.declare(n2, "all")
    old, new = [b"a", b"b", b"c"], [b"v", b"w", b"x", b"y", b"z"]
    publish(connect(n2), queue, *old, delivery_mode=2)
    with own_three.keeping_lease("n1"), own_three.pausing(n1):
        own_three.etcd.save_snapshot()
        n1.kill()
    own_three.holders(queue, 2)
    channel = connect(n2)
    channel.queue_delete(queue)
    channel.queue_declare(queue, durable=True)
    publish(channel, queue, *new, delivery_mode=2)
    n3.stop()
    n2.stop()
    own_three.etcd.restore()
    own_three.expire_leases("n2", "n3")
    n1.start()
    connect(n1).queue_declare("so that the histories differ", durable=True)
    n2.launch()
    n3.launch()
    wait_until_ready(n2, n3)
    give_to_n1(own_three, queue)
    assert set(drain_bodies(connect(n1), queue)) >= set(new)


def test_numbers_rise_and_stay_apart_when_etcd_is_behind_the_copy():
    placement, next_page = Placement(5, 1, "disk", {}), 9 << 24 | 1 << 23
    firsts = {first_page(placement, salt, 3, next_page) for salt in "abcdef"}
    assert len(firsts) == 6
    assert min(firsts) > next_page
