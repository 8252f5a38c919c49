"""What is under way between two nodes when the leader changes, or when it is large or odd."""

import hmac
import signal
import socket
from contextlib import closing, contextmanager

import msgpack
import psutil
from pika import spec

from support.amqp import Consumer, count, drain_bodies, numbered, publish
from support.cluster import SECRET
from support.operating import PATIENCE_S, connect, eventually
from support.ports import reserved_ports
from support.raw import RawClient, long_string, method_frame, with_arguments
from support.waiting import wait_until


def raw(node):
    return closing(RawClient(f"amqp://guest:guest@127.0.0.1:{node.port}/%2F").open())


@contextmanager
def get_at_a_deposed_leader(three):
    """n1 sleeps on a get from a client of n2, while n3 takes over."""
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n3"])
    other = connect(n2)
    publish(other, queue, b"first")
    with raw(n2) as client, three.pausing(n1):
        client.send(spec.Basic.Get(queue=queue))
        three.expire_leases("n1")
        count(connect(n3), queue)  # answered once n3 leads
        count(other, queue)  # and this once n2 has found it
        yield queue, client, other


def test_a_get_that_a_deposed_leader_never_answers_goes_to_the_next(three):
    with get_at_a_deposed_leader(three) as (queue, client, other):
        client.expect(spec.Basic.GetOk)
        assert client.expect_content().pieces == [b"first"]
        publish(other, queue, b"second")
        assert drain_bodies(other, queue) == [b"second"]


def test_a_deposed_leader_that_wakes_hands_out_no_message(three):
    with get_at_a_deposed_leader(three) as (queue, client, other):
        three.nodes[0].process.send_signal(signal.SIGCONT)
        tag = client.expect(spec.Basic.GetOk).delivery_tag
        assert client.expect_content().pieces == [b"first"]
        client.send(spec.Basic.Ack(tag))
        client.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
        assert count(other, queue) == 0


def test_a_large_message_reaches_several_mirrored_queues_on_another_node(three):
    n1, n2, n3 = three.nodes
    queues = [three.declare(n1, "all") for _ in range(2)]
    sender, body = connect(n2), bytes(range(256)) * 20_000
    for queue in queues:
        sender.queue_bind(queue, "amq.direct", queues[0])
    publish(sender, queues[0], b"before", body, b"after", exchange="amq.direct")
    assert drain_bodies(connect(n3), queues[0]) == [b"before", body, b"after"]
    n1.kill()
    three.holders(queues[1], 2)
    assert drain_bodies(connect(n3), queues[1]) == [b"before", body, b"after"]


def test_an_auto_delete_queue_outlasts_a_broken_link_to_its_consumer_but_not_that_node(three):
    n1, n2, _ = three.nodes
    channel, api = connect(n1), three.api(n1)
    queue = channel.queue_declare("", auto_delete=True).method.queue
    consumer, breaks = Consumer(connect(n2), queue), n1.log.count("lost the link to node n2")
    with three.pausing(n2):
        wait_until(lambda: n1.log.count("lost the link to node n2") > breaks, PATIENCE_S)
        publish(channel, queue, b"meanwhile")
    assert consumer.wait_for_bodies(1) == [b"meanwhile"]
    n2.restart(kill=True)
    eventually(lambda: api.request("GET", "queues", "/", queue).status_code, 404)


def test_a_message_of_an_unknown_kind_costs_only_its_link(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1)
    sockets = psutil.Process(n1.process.pid).net_connections()
    [port] = {each.laddr.port for each in sockets if not each.raddr} - {n1.port, n1.http_port}
    with socket.create_connection(("127.0.0.1", port), PATIENCE_S) as link:
        heard = msgpack.Unpacker(link.makefile("rb", buffering=0))
        theirs = next(heard)
        ours = [*theirs[:2], "disk", "newer", 1, b"nonce"]
        [secret] = SECRET.values()
        proof = hmac.digest(secret.encode(), msgpack.packb([True, [ours, theirs]]), "sha256")
        link.sendall(b"".join(map(msgpack.packb, [ours, proof, [[99], [99]]])))
        list(heard)
    wait_until(lambda: "to node newer: it sent a message of the unknown kind 99" in n1.log)
    publish(connect(n2), queue, b"still served")


def test_text_that_is_not_utf8_crosses_a_link(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1)
    with raw(n2) as client:
        odd = (b"\xff", b"S" + long_string(b"\xfe"))
        client.write(with_arguments(spec.Basic.Consume(queue=queue), odd))
        client.expect(spec.Basic.ConsumeOk)
        publish(connect(n1), queue, b"held")
        client.expect(spec.Basic.Deliver)
        wait_until(lambda: three.api(n1).get("queues", "/", queue)["consumer_details"])


def test_a_client_that_stops_reading_leaves_most_of_a_queue_with_its_leader(three):
    n1, n2, _ = three.nodes
    queue, total = three.declare(n1), 120
    bodies = [number.ljust(1024 * 1024) for number in numbered(total)]
    publish(connect(n1), queue, *bodies)
    with raw(n2) as client:
        consume = spec.Basic.Consume(queue=queue, no_ack=True, nowait=True)
        client.write(method_frame(consume) * total)
        three.wait_for(queue, lambda it: it.get("consumers") == total and it["messages_ready"] > 9)
        received = []
        for _ in bodies:
            assert not client.expect(spec.Basic.Deliver).redelivered
            received.append(b"".join(client.expect_content().pieces))
        assert sorted(received) == sorted(bodies)


def test_nodes_that_swap_their_addresses_are_all_linked_again(own_three):
    ports = [str(port) for port in reserved_ports(own_three, 6)]
    for staying in own_three.nodes:  # only one of each pair dials
        moving = [node for node in own_three.nodes if node is not staying]
        pair = ports.pop(), ports.pop()
        for order in pair, pair[::-1]:
            for node in moving:
                node.stop()
            for node, port in zip(moving, order, strict=True):
                node.options += ["--cluster-port", port]
                node.start()
            own_three.mend()
