"""The messages that wait in a durable delayed exchange are mirrored like a quorum queue's."""

from contextlib import closing

from support.amqp import QUORUM, publish, unique_name
from support.api import Api
from support.cluster import Cluster
from support.operating import connect, eventually, gather, run, wait_for_nodes

SOON_MS = 5000
HOUR_MS = 3_600_000


def declare_exchange(node, queue, name=None):
    channel, name = connect(node), name or unique_name()
    arguments = {"x-delayed-type": "fanout"}
    channel.exchange_declare(name, "x-delayed-message", durable=True, arguments=arguments)
    channel.queue_bind(queue, name)
    return name


def delay(node, exchange, body, delay_ms):
    headers = {"x-delay": delay_ms}
    publish(connect(node), "", body, exchange=exchange, delivery_mode=2, headers=headers)


def wait_for_delayed(nodes, exchange, count):
    apis = [Api(node.http_url) for node in nodes]
    eventually(
        lambda: [api.get("exchanges", "/", exchange).get("messages_delayed") for api in apis],
        [count] * len(nodes),
    )


def test_delayed_messages_arrive_whichever_node_is_killed(three):
    queue = three.declare(three.nodes[0], arguments=QUORUM)
    exchange = declare_exchange(three.nodes[0], queue)
    for node in three.nodes:
        delay(node, exchange, b"much later", HOUR_MS)
    for node in three.nodes:
        peeked = three.api(node).get("exchanges", "/", exchange, "peek")
        assert [each["payload"] for each in peeked["messages"]] == ["much later"] * 3
    for turn, victim in enumerate(three.nodes):
        three.mend()
        three.holders(queue, 3)
        wait_for_delayed(three.nodes, exchange, 3)
        bodies = [b"turn %d, node %d" % (turn, number) for number in range(3)]
        for node, body in zip(three.nodes, bodies, strict=True):
            delay(node, exchange, body, SOON_MS)
        victim.kill()
        survivors = [node for node in three.nodes if node is not victim]
        three.holders(queue, 2)
        wait_for_delayed(survivors, exchange, 3)
        gather(survivors[0], queue, bodies)


def test_delayed_messages_outlive_a_node_that_is_drained_and_forgotten(own_three):
    n1, n2, n3 = own_three.nodes
    queue = own_three.declare(n2, arguments=QUORUM)
    exchange = declare_exchange(n1, queue)
    delay(n1, exchange, b"much later", HOUR_MS)
    delay(n1, exchange, b"soon", 2 * SOON_MS)
    run("cluster", "drain", "n1", "--url", n2.http_url)
    n1.stop()
    wait_for_nodes(own_three.api(), n1=False, n2=True, n3=True)
    run("cluster", "forget", "n1", "--url", n2.http_url)
    wait_for_delayed([n2, n3], exchange, 1)
    gather(n3, queue, [b"soon"])


def test_a_redeclared_exchange_gets_nothing_back_from_a_node_that_missed_the_deletion(three):
    n1, _, n3 = three.nodes
    queue = three.declare(n1)
    exchange = declare_exchange(n3, queue)
    for node in three.nodes:
        delay(node, exchange, b"dropped", HOUR_MS)
    n3.stop()
    connect(n1).exchange_delete(exchange)
    declare_exchange(n1, queue, exchange)
    three.mend()
    delay(n3, exchange, b"kept", HOUR_MS)
    delay(n3, exchange, b"soon", 1000)
    gather(n1, queue, [b"soon"])
    wait_for_delayed(three.nodes, exchange, 1)


def test_a_cluster_of_one_node_confirms_and_delivers_delayed_messages(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        [node] = cluster.start(1)
        connect(node).queue_declare("orders", durable=True)
        exchange = declare_exchange(node, "orders")
        delay(node, exchange, b"much later", HOUR_MS)
        delay(node, exchange, b"soon", 2000)
        node.restart(kill=True)
        gather(node, "orders", [b"soon"])
        wait_for_delayed([node], exchange, 1)
