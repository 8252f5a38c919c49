"""What clients on different nodes see of each other, also while a node or etcd is away."""

import itertools
import secrets

from pika.exceptions import NackError

from support.amqp import (
    QUORUM,
    Consumer,
    channel_error,
    count,
    drain_bodies,
    get,
    publish,
    queue_exists,
    unique_name,
)
from support.operating import connect, eventually
from support.waiting import wait_until

REPLY_TO = "amq.rabbitmq.reply-to"


def delayed_exchange(channel, queue):
    name = unique_name()
    channel.exchange_declare(name, "x-delayed-message", arguments={"x-delayed-type": "fanout"})
    channel.queue_bind(queue, name)
    return name


def dead_lettering_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


def test_a_binding_works_from_every_node_once_it_is_answered(three):
    channels, queue = [connect(node) for node in three.nodes], three.declare(three.nodes[0])
    pairs = list(itertools.permutations(channels, 2)) * 3
    for binder, publisher in pairs:
        key = unique_name()
        binder.queue_bind(queue, "amq.direct", key)
        publish(publisher, key, b"routed", exchange="amq.direct", mandatory=True)
        binder.queue_unbind(queue, "amq.direct", key)
        publish(publisher, key, b"not routed", exchange="amq.direct")
    assert drain_bodies(channels[1], queue) == [b"routed"] * len(pairs)


def test_a_node_that_slept_through_a_binding_routes_by_it_or_nacks(three):
    n1, n2, _ = three.nodes
    queue, sleeper, answers = three.declare(n1), connect(n2).connection.channel(), []
    sleeper._impl.confirm_delivery(answers.append, lambda _: None)  # so as not to wait for each
    sleeper.basic_qos()
    with three.pausing(n2):
        connect(n1).queue_bind(queue, "amq.direct", queue)
        publish(sleeper, queue, b"sent after the bind-ok", exchange="amq.direct")
    wait_until(lambda: sleeper.connection.process_data_events() or answers)
    assert answers[0].method.NAME == "Basic.Nack" or count(connect(n1), queue) == 1


def test_an_exclusive_queue_takes_messages_from_any_node_and_ends_with_its_owner(three):
    n1, n2, _ = three.nodes
    closing, dying, other = connect(n1), connect(n1), connect(n2)
    first, second = (
        each.queue_declare("", exclusive=True).method.queue for each in (closing, dying)
    )
    publish(other, first, b"hello")
    assert get(closing, first).body == b"hello"
    with channel_error(405):
        connect(n2).basic_get(first)
    closing.connection.close()
    eventually(lambda: queue_exists(other.connection, first), False)
    n1.kill()
    eventually(lambda: second in [queue["name"] for queue in three.api().get("queues")], False)


def test_a_direct_reply_finds_its_requester_on_another_node(three):
    n1, n2, n3 = three.nodes
    queue, client, server = three.declare(n3), connect(n1), connect(n2)
    replies = Consumer(client, REPLY_TO, auto_ack=True)
    publish(client, queue, b"question", reply_to=REPLY_TO)
    publish(server, get(server, queue).properties.reply_to, b"answer")
    assert replies.wait_for_bodies(1) == [b"answer"]


def test_a_subscription_is_held_by_one_client_and_resumed_on_any_node(three):
    n1, n2, n3 = three.nodes
    topic = unique_name()
    terms = {"x-client-id": unique_name(), "x-topic": topic}
    first = Consumer(connect(n1), "audit", arguments=terms)
    with channel_error(405):
        Consumer(connect(n2), "audit", arguments=terms)
    first.channel.connection.close()
    publish(connect(n3), topic, b"missed", exchange="amq.topic")
    assert Consumer(connect(n2), "audit", arguments=terms).wait_for_bodies(1) == [b"missed"]


def test_a_delayed_message_reaches_a_queue_on_another_node(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1)
    exchange, channel = delayed_exchange(connect(n2), queue), connect(n3)
    publish(channel, "", b"later", exchange=exchange, headers={"x-delay": 100})
    assert get(channel, queue).headers == {"x-delay": -100}


def test_dead_letters_and_delayed_messages_wait_for_a_target_that_is_down(three):
    n1, n2, n3 = three.nodes
    target = three.declare(n3)
    source, channel = three.declare(n1, "all", arguments=dead_lettering_to(target)), connect(n2)
    exchange = delayed_exchange(channel, target)
    n3.stop()
    three.wait_for(target, lambda queue: queue["state"] == "down")
    publish(channel, "", b"delayed", exchange=exchange, headers={"x-delay": 1})
    publish(channel, source, b"dead")
    channel.basic_reject(get(channel, source).tag, requeue=False)
    publish(channel, source, b"confirmed once the mirror has the dead letter too")
    n1.kill()
    n3.start()
    assert three.holders(target, 1) == [n3]
    consumer = Consumer(channel, target)
    assert sorted(consumer.wait_for_bodies(2)) == [b"dead", b"delayed"]


def test_a_commit_makes_every_part_safe_and_one_that_fails_settles_nothing(three):
    n1, n2, n3 = three.nodes
    source, mirrored, plain = three.declare(n2), three.declare(n1, "all"), three.declare(n1)
    publish(connect(n2), source, b"first", b"second")
    channel = connect(n3).connection.channel()
    channel.tx_select()

    def pass_on():
        message = get(channel, source)
        for queue in mirrored, plain:
            publish(channel, queue, message.body, delivery_mode=2)
        channel.basic_ack(message.tag)
        channel.tx_commit()

    pass_on()
    n1.kill()
    three.wait_for(plain, lambda queue: queue["state"] == "down")
    with channel_error(406, "partial tx"):
        pass_on()
    three.mend()
    three.holders(plain, 1)
    channel = connect(n3)
    assert drain_bodies(channel, source) == [b"second"]
    assert drain_bodies(channel, plain) == [b"first"]
    assert drain_bodies(channel, mirrored) == [b"first", b"second"]


def test_an_import_larger_than_one_etcd_request_reaches_every_node(three):
    n1, n2, _ = three.nodes
    notes = {unique_name(): secrets.token_urlsafe(30_000) for _ in range(70)}  # 2 MB compressed
    exchanges = [
        {"vhost": "/", "name": name, "type": "direct", "durable": True, "arguments": {"note": note}}
        for name, note in notes.items()
    ]
    three.api(n1).post("definitions", exchanges=exchanges)
    found = {each["name"]: each["arguments"].get("note") for each in three.api(n2).get("exchanges")}
    assert notes.items() <= found.items()


def test_without_etcd_the_nodes_serve_their_queues_and_say_why_they_declare_none(three):
    n1, n2, n3 = three.nodes
    queues = three.declare(n1), three.declare(n1, "all"), three.declare(n1, arguments=QUORUM)
    publisher, getter = connect(n2), connect(n3)
    three.etcd.kill()
    with channel_error(506, "definitions can't be changed now", "etcd at"):  # it outlasts a lease
        connect(n2).queue_declare(unique_name())
    for queue in queues:
        eventually(lambda: is_confirmed(publisher, queue), True)  # noqa: B023
        assert get(getter, queue, auto_ack=True).body == b"hello"
    getter.queue_declare(queues[0], durable=True)
    n3.kill()
    eventually(lambda: is_confirmed(publisher, queues[0]), False)  # n3 may know of a new binding
    three.mend()
    assert three.holders(three.declare(n2, "all"), 3)[0] is n2
    for queue in queues:
        eventually(lambda: is_confirmed(publisher, queue), True)  # noqa: B023


def is_confirmed(channel, queue):
    try:
        publish(channel, queue, b"hello")
    except NackError:
        return False
    return True
