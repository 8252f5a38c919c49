"""A node that holds messages which their leader has never seen isn't taken away unnoticed."""

from contextlib import closing

import pytest
from cluster.conftest import ThreeNodes

from support.amqp import publish
from support.faulty_disk import ALL, FaultyDisk
from support.operating import connect, gather, run, wait_for_nodes

BODIES = [b"%05d" % number * 2000 for number in range(300)]


@pytest.fixture
def promoted(tmp_path):
    """n2 leads `q` by a promotion. All its messages are in the page files of n1, which is away."""
    with closing(ThreeNodes(tmp_path)) as three:
        n1, n2, _ = (three.add() for _ in range(3))
        disk = FaultyDisk(n1)
        three.mend()
        three.declare(n1, "nodes", ["n1", "n2"], name="q")
        n2.stop()
        publish(connect(n1), "q", *BODIES, delivery_mode=2)
        n1.stop()
        n2.start()
        three.wait_for("q", lambda it: it["state"] == "down")
        run("cluster", "promote", "n2", "--url", n2.http_url)
        yield three, disk


def test_a_drain_waits_until_the_leader_has_the_messages_of_a_slow_disk(promoted):
    three, disk = promoted
    n1, n2, _ = three.nodes
    disk.set(only="pages", read_ms=2000)
    n1.start()
    run("cluster", "drain", "n1", "--url", n2.http_url)
    n1.kill()
    wait_for_nodes(three.api(), n1=False, n2=True, n3=True)
    run("cluster", "forget", "n1", "--url", n2.http_url)
    gather(n2, "q", BODIES)


def test_unreadable_messages_fail_a_drain_and_a_forget_and_can_be_had_after_a_forced_one(promoted):
    three, disk = promoted
    n1, n2, _ = three.nodes
    disk.set(only="pages", failing_reads=ALL)
    n1.start()
    assert "has never seen" in run("cluster", "drain", "n1", "--url", n2.http_url, code=1)
    n1.stop()
    n2.restart()
    wait_for_nodes(three.api(), n1=False, n2=True, n3=True)
    assert "lacks messages that n1 holds" in run("cluster", "status", "--url", n2.http_url)
    assert "queue 'q'" in run("cluster", "forget", "n1", "--url", n2.http_url, code=1)
    run("cluster", "forget", "n1", "--force", "--url", n2.http_url)
    assert "lacks" not in run("cluster", "status", "--url", n2.http_url)

    disk.mend()
    with pytest.raises(RuntimeError, match="amqp-server data rejoin"):
        n1.start()
    run("data", "rejoin", "--data-dir", n1.data_dir)
    n1.start()
    gather(n2, "q", BODIES)
