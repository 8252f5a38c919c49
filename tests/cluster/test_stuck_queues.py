"""A queue that can't confirm says so, to its publishers and to whoever watches the cluster."""

from contextlib import closing

import pytest
from cluster.conftest import ThreeNodes
from pika.exceptions import ChannelClosedByBroker, NackError

from support.amqp import QUORUM, publish
from support.faulty_disk import FaultyDisk
from support.operating import alarm, connect, eventually, gather, in_background, run

HEALING_S = 15
CHECKS = "is-in-service", "ready-to-serve-clients", "storage"


def statuses(api):
    return {api.request("GET", "health", "checks", check).status_code for check in CHECKS}


def test_a_node_whose_disk_hangs_fails_its_checks_and_answers_its_publishers(tmp_path):
    with closing(ThreeNodes(tmp_path)) as three:
        n1, n2, _ = (three.add() for _ in range(3))
        disk = FaultyDisk(n1)
        three.mend()
        queue, local, remote = three.declare(n1), connect(n1), connect(n2)
        publish(local, queue, b"taken", b"kept", delivery_mode=2)
        transaction = connect(n2).connection.channel()
        transaction.tx_select()
        transaction.basic_ack(transaction.basic_get(queue)[0].delivery_tag)

        def send(channel):
            publish(channel, queue, b"nacked", delivery_mode=2)

        disk.set(hang=True)
        try:
            publishes = [in_background(send, channel) for channel in (local, remote)]
            commit = in_background(transaction.tx_commit)
            for each in publishes:
                with pytest.raises(NackError):
                    each.result(HEALING_S)
            with pytest.raises(ChannelClosedByBroker, match="406"):
                commit.result(HEALING_S)
            assert (statuses(three.api(n1)), statuses(three.api(n2))) == ({503}, {200})
        finally:
            disk.mend()
        eventually(lambda: statuses(three.api(n1)), {200})
        publish(remote, queue, b"later", delivery_mode=2)
        gather(n2, queue, [b"kept", b"nacked", b"later"])


def test_a_quorum_queue_with_too_few_copies_to_confirm_is_reported(own_three):
    n1, n2, n3 = own_three.nodes
    queue = own_three.declare(n1, arguments=QUORUM | {"x-quorum-initial-group-size": 2})
    _, mirror = own_three.holders(queue, 2)
    n2.stop()
    n3.stop()
    reason = own_three.wait_for(queue, lambda it: it["state"] == "minority")["reason"]
    assert "confirm" in alarm(n1.http_url)
    assert own_three.api(n1).request("GET", "health", "checks", "local-alarms").is_success
    assert "can't confirm" in run("status", "--url", n1.http_url, code=7)
    assert "minority" in run("cluster", "status", "--url", n1.http_url, code=7)
    assert "needs 2 copies" in reason
    mirror.start()
    own_three.wait_for(queue, lambda it: it["state"] == "running")
    eventually(lambda: alarm(n1.http_url), "")
    run("status", "--url", n1.http_url)
