"""Failovers, lost links and deleted queues leave no reference cycles, which would leak."""

import signal
from contextlib import closing

from support.amqp import QUORUM, get, publish
from support.census import Census
from support.cluster import Cluster
from support.operating import connect
from support.waiting import wait_until


def use_on_every_node(nodes):
    for node in nodes:
        channel = connect(node)
        publish(channel, "q", b"rejected", b"held", delivery_mode=2)
        channel.basic_reject(get(channel, "q").method.delivery_tag, requeue=False)
        channel.basic_consume("q", lambda *_: None)
        channel.connection.close()


def test_a_queue_that_has_changed_its_leader_and_is_deleted_leaves_no_cycles(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        n1, n2, n3 = nodes = [cluster.add() for _ in range(3)]
        censuses = [Census(node) for node in nodes]
        for node in nodes:
            node.start()
        channel = connect(n2)
        to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        channel.queue_declare("dead", durable=True)
        connect(n1).queue_declare("q", durable=True, arguments=QUORUM | to_dead)
        use_on_every_node(nodes)
        n1.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: all("lost the link to node n1" in node.log for node in (n2, n3)))
        wait_until(lambda: "now leading" in n2.log + n3.log)
        n1.process.send_signal(signal.SIGCONT)
        wait_until(lambda: all(node.log.count("linked to node n1") > 1 for node in (n2, n3)))
        channel.queue_delete("q")
        for census in censuses:
            assert not [name for name in census.take()["garbage"] if name.startswith("amqp_server")]
