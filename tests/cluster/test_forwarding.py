"""Dead letters and delayed messages stay where they are until their next queue has them."""

from contextlib import closing

import psutil
import pytest

from support.amqp import QUORUM, count, drain_bodies, get, numbered, publish, unique_name
from support.api import Api
from support.cluster import Cluster
from support.operating import connect, eventually, gather, wait_for_nodes, wait_for_queue
from support.process import BrokerProcess

NO_RETURNS = {"x-delayed-retry-type": "disabled", "x-delivery-limit": 0}
LARGE = [b"%d" % number + bytes(1_000_000) for number in range(12)]


def dead_letters_to(queue, **more):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue} | more


def delayed_exchange(channel, *queues, durable=True):
    name, arguments = unique_name(), {"x-delayed-type": "direct"}
    channel.exchange_declare(name, "x-delayed-message", durable=durable, arguments=arguments)
    for queue in queues:
        channel.queue_bind(queue, name, queue)
    return name


def delay(channel, exchange, queue, bodies, delay_ms):
    headers = {"x-delay": delay_ms}
    publish(channel, queue, *bodies, exchange=exchange, delivery_mode=2, headers=headers)


def reject_all(channel, queue, total):
    """As one consumer, which is cancelled at once."""
    for number, (method, _, _) in enumerate(channel.consume(queue), 1):
        if number == total:
            channel.basic_nack(method.delivery_tag, multiple=True, requeue=False)
            break
    channel.cancel()


def has_queue(node, name):
    return name in [queue["name"] for queue in Api(node.http_url).get("queues")]


def test_they_wait_for_a_quorum_queue_that_is_led_here_and_cannot_confirm(three):
    n1, n2, n3 = three.nodes
    target = three.declare(n1, arguments=QUORUM | {"x-queue-leader-locator": "client-local"})
    source = three.declare(n1, arguments=dead_letters_to(target))
    channel = connect(n1)
    exchange = delayed_exchange(channel, target, durable=False)
    publish(channel, source, b"rejected", delivery_mode=2)
    n2.stop()
    n3.stop()
    wait_for_nodes(three.api(n1), n1=True, n2=False, n3=False)
    channel.queue_bind(source, exchange, source)
    delay(channel, exchange, target, [b"delayed"], 1)
    delay(channel, exchange, source, [b"due after it"], 2)
    reject_all(channel, source, 1)
    assert get(channel, source, auto_ack=True).body == b"due after it"
    three.mend()
    gather(n1, target, [b"rejected", b"delayed"])


@pytest.mark.parametrize("end", ["auto-delete", "delete", "delete over HTTP", "exclusive"])
def test_a_queue_sends_its_dead_letters_before_it_goes(three, end):
    n1, n2, _ = three.nodes
    target, channel = three.declare(n2, arguments=QUORUM), connect(n1)
    source, flags = unique_name(), {"auto_delete": end == "auto-delete"}
    flags["exclusive"] = end == "exclusive"
    channel.queue_declare(source, durable=True, arguments=dead_letters_to(target), **flags)
    publish(channel, source, *LARGE, delivery_mode=2)
    reject_all(channel, source, len(LARGE))
    if end == "delete":
        channel.queue_delete(source)
    elif end == "delete over HTTP":
        three.api(n2).delete("queues", "/", source)
    channel.connection.close()
    assert not has_queue(n1, source)
    assert drain_bodies(connect(n2), target) == LARGE


@pytest.mark.parametrize("end", ["auto-delete", "expiry"])
def test_an_unused_queue_stays_while_its_dead_letters_cannot_leave(three, end):
    n1, _, n3 = three.nodes
    target, channel = three.declare(n3), connect(n1)
    n3.stop()
    wait_for_queue(three.api(n1), target, state="down")
    source = unique_name()
    witness, arguments = f"{source}-witness", dead_letters_to(target)
    channel.queue_declare(source, durable=True, auto_delete=end != "expiry", arguments=arguments)
    publish(channel, source, b"kept", delivery_mode=2)
    reject_all(channel, source, 1)
    channel.queue_declare(witness, durable=True)
    pattern = source if end == "expiry" else witness
    three.api(n1).put("policies", "/", source, pattern=pattern, definition={"expires": 500})
    eventually(lambda: has_queue(n1, witness), False)
    wait_for_queue(three.api(n1), source, dead_letters_waiting=1)
    three.mend()
    gather(n3, target, [b"kept"])
    eventually(lambda: has_queue(n1, source), False)


def test_a_deletion_waits_while_the_dead_letters_queue_gets_another_leader(three):
    n1, n2, n3 = three.nodes
    target = three.declare(n2, "nodes", ["n2", "n3"])
    source, channel = three.declare(n1, arguments=dead_letters_to(target)), connect(n1)
    publish(channel, source, *LARGE, delivery_mode=2)
    with three.pausing(n2):
        for _ in LARGE:
            channel.basic_reject(get(channel, source).method.delivery_tag, requeue=False)
        channel.queue_delete(source)
    gather(n3, target, LARGE)


def test_a_deletion_that_waits_for_dead_letters_passes_to_the_next_leader(three):
    n1, n2, n3 = three.nodes
    target = three.declare(n3)
    source = three.declare(n1, "nodes", ["n1", "n2"], arguments=dead_letters_to(target))
    channel, deleter = connect(n2), connect(n2)
    publish(channel, source, b"kept", delivery_mode=2)
    n3.stop()
    reject_all(channel, source, 1)
    deleter._impl.queue_delete(source)  # without waiting for the answer
    deleter.connection.process_data_events()
    count(channel, source)  # this follows the deletion to the leader
    n1.stop()
    wait_for_queue(three.api(n2), source, node="n2", dead_letters_waiting=1)
    three.mend()
    gather(n3, target, [b"kept"])
    eventually(lambda: has_queue(n2, source), False)


def test_dead_letters_reach_their_queue_though_it_is_unbound_just_after_their_death(three):
    n1, n2, _ = three.nodes
    target, channel = three.declare(n2, arguments=QUORUM), connect(n1)
    for queue in target, three.declare(n1):
        channel.queue_bind(queue, "amq.fanout")
    source = three.declare(n1, arguments={"x-dead-letter-exchange": "amq.fanout"})
    publish(channel, source, *LARGE * 3, delivery_mode=2)
    reject_all(channel, source, 3 * len(LARGE))
    channel.queue_unbind(target, "amq.fanout")
    wait_for_queue(three.api(n1), source, dead_letters_waiting=0)
    assert count(channel, target) == 3 * len(LARGE)


def test_at_least_once_letters_outlast_their_binding_and_their_policy(three):
    n1, n2, _ = three.nodes
    target, source = three.declare(n2), three.declare(n1, arguments=QUORUM)
    channel, api, bodies = connect(n1), three.api(n1), numbered(30)
    channel.queue_bind(target, "amq.direct", source)
    policy = {"dead-letter-exchange": "amq.direct", "dead-letter-strategy": "at-least-once"}
    policy["overflow"] = "reject-publish"
    api.put("policies", "/", source, pattern=f"^{source}$", definition=policy)
    publish(channel, source, *bodies)
    n2.stop()
    reject_all(channel, source, len(bodies))
    wait_for_queue(api, source, dead_letters_waiting=len(bodies))
    channel.queue_unbind(target, "amq.direct", source)
    api.delete("policies", "/", source)
    three.mend()
    gather(n1, target, bodies)


def test_a_moved_message_can_die_in_the_same_queues_again(three):
    n1, n2, _ = three.nodes
    parked, channel, at_once = three.declare(n2), connect(n1), {"x-message-ttl": 0}
    dead = three.declare(n1, arguments=dead_letters_to(parked, **at_once))
    work = three.declare(n1, arguments=dead_letters_to(dead, **at_once))
    publish(channel, work, b"again", delivery_mode=2)
    wait_for_queue(three.api(n1), parked, messages=1)
    answer = three.api(n1).post("queues", "/", parked, "move", to=work).json()
    assert answer["moved"] == {work: 1}
    [message] = gather(n1, parked, [b"again"])
    assert [death["count"] for death in message.properties.headers["x-death"]] == [2, 2]


def test_a_node_that_has_stalled_learns_its_policies_before_it_expires_messages(three):
    n1, n2, _ = three.nodes
    target, source = three.declare(n2), three.declare(n1)
    policy = {"dead-letter-exchange": "", "dead-letter-routing-key": target}
    api = three.api(n2)
    publish(connect(n1), source, b"expired", delivery_mode=2, expiration="2000")
    with three.pausing(n1):  # the change waits for its lease to end, which takes longer
        api.put("policies", "/", source, pattern=source, definition=policy)
    gather(n2, target, [b"expired"])


def test_stopping_a_consumers_node_is_no_return(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1, "nodes", ["n1"], arguments=NO_RETURNS)
    publish(connect(n1), queue, b"kept", delivery_mode=2)
    holder = connect(n2)
    get(holder, queue)
    n2.stop()
    gather(n1, queue, [b"kept"])


def test_a_deletion_counts_every_message_that_it_keeps_from_being_dead_lettered(three):
    n1, n2, _ = three.nodes
    target, channel, bodies = three.declare(n2, arguments=QUORUM), connect(n1), LARGE * 4
    source = three.declare(n1, arguments=dead_letters_to(target))
    publish(channel, source, *bodies, delivery_mode=2)
    three.api(n1).put("policies", "/", source, pattern=source, definition={"max-length": 0})
    deleted = channel.queue_delete(source).method.message_count
    assert deleted + count(channel, target) == len(bodies)


def test_delayed_messages_wait_for_a_down_queue_in_order_and_are_not_written_at_each_try(own_three):
    three = own_three  # so that a checkpoint writes no other test's messages
    n1, n2, n3 = three.nodes
    away, well, channel = three.declare(n3), three.declare(n1), connect(n1)
    exchange = delayed_exchange(channel, away, well)
    n3.stop()
    wait_for_queue(three.api(n1), away, state="down")
    bodies = LARGE + numbered(100)
    delay(channel, exchange, away, bodies, 1)

    def written_bytes():
        return sum(psutil.Process(it.process.pid).io_counters().write_chars for it in (n1, n2))

    before = written_bytes()
    delay(channel, exchange, well, [b"not held up"], 3500)
    gather(n1, well, [b"not held up"])
    assert written_bytes() - before < 5 * sum(map(len, bodies))
    assert three.api(n1).get("exchanges", "/", exchange)["messages_delayed"] == len(bodies)
    peeked = three.api(n1).client.get(f"exchanges/%2F/{exchange}/peek?offset=12&count=2").json()
    assert [each["payload"] for each in peeked["messages"]] == ["0", "1"]
    channel.queue_unbind(away, exchange, away)  # too late for those that are due
    three.mend()
    assert [message.body for message in gather(n3, away, bodies)] == bodies


def test_blocked_delayed_messages_outlast_their_binding_and_their_leader(three):
    n1, n2, n3 = three.nodes
    away, well, channel = three.declare(n3), three.declare(n2), connect(n1)
    exchange = delayed_exchange(channel, away, well)
    n3.stop()
    wait_for_queue(three.api(n1), away, state="down")
    delay(channel, exchange, away, numbered(30), 1)
    delay(channel, exchange, well, [b"due after them"], 50)
    gather(n1, well, [b"due after them"])
    channel.queue_unbind(away, exchange, away)
    for node in n1, n2:
        node.restart()
    three.mend()
    assert [message.body for message in gather(n3, away, numbered(30))] == numbered(30)


def test_a_single_nodes_overdue_messages_wait_for_their_quorum_queue_to_get_copies(tmp_path):
    with closing(Cluster(tmp_path)) as cluster:
        node = cluster.add()
        single = BrokerProcess(node.data_dir.parent).start()
        channel = connect(single)
        channel.queue_declare("orders", durable=True, arguments=QUORUM)
        channel.queue_declare("witness", durable=True)
        exchange = delayed_exchange(channel, "orders", "witness")
        delay(channel, exchange, "orders", numbered(5), 1500)
        delay(channel, exchange, "witness", [b"due after them"], 1500)
        single.stop()
        node.start()
        gather(node, "witness", [b"due after them"])
        cluster.start(1)
        assert len(gather(node, "orders", numbered(5))) == 5
