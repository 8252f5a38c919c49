"""Failures that kill no process for good: stalls, sick disks, and what a new leader must know."""

import itertools
from contextlib import closing, suppress

import pytest
from cluster.conftest import ThreeNodes
from pika.exceptions import ChannelClosedByBroker, ConnectionClosedByBroker

from support.amqp import QUORUM, Consumer, publish, round_trip, unique_name
from support.faulty_disk import FaultyDisk
from support.operating import (
    PATIENCE_S,
    alarm,
    connect,
    eventually,
    gather,
    in_background,
    publish_until_confirmed,
    wait_for_log,
    wait_for_queue,
)
from support.waiting import wait_until


@pytest.fixture(scope="module")
def _three(tmp_path_factory):
    """The shared nodes, each with a `disk` that can be made to fail."""
    with closing(ThreeNodes(tmp_path_factory.mktemp("three"))) as cluster:
        for _ in range(3):
            node = cluster.add()
            node.disk = FaultyDisk(node)
        cluster.mend()
        yield cluster


@pytest.fixture(autouse=True)
def _mend_disks(_three):
    yield
    for node in _three.nodes:
        node.disk.mend()


def queue_names(api):
    return {queue["name"] for queue in api.get("queues")}


def closing_code(connection):
    """The code with which the broker has closed the connection by now, if it has."""
    try:
        connection.process_data_events()
    except ConnectionClosedByBroker as error:
        return error.reply_code
    return None


def test_a_node_that_wakes_closes_just_the_connections_that_lost_something(three):
    n1, n2, _ = three.nodes
    api, client_id, vhost = three.api(n2), unique_name(), unique_name()
    api.put("vhosts", vhost)
    api.put("permissions", vhost, "guest", configure=".*", write=".*", read=".*")
    bystander = connect(n1, virtual_host=vhost)
    losers = {what: connect(n1) for what in ("exclusive", "non-durable", "client id")}
    exclusive = losers["exclusive"].queue_declare("", exclusive=True).method.queue
    non_durable = losers["non-durable"].queue_declare(unique_name()).method.queue
    Consumer(losers["non-durable"], non_durable)
    terms = {"x-client-id": client_id, "x-topic": "orders.#"}
    three.set_policy(f"{client_id}.audit", "all")
    Consumer(losers["client id"], "audit", arguments=terms)
    three.holders(f"{client_id}.audit", 3)
    rival = connect(n2).connection

    def take_client_id():
        with suppress(ChannelClosedByBroker):
            return Consumer(rival.channel(), "audit", arguments=terms)

    with three.pausing(n1):
        eventually(lambda: queue_names(api) & {exclusive, non_durable}, set())
        successor = wait_until(take_client_id, PATIENCE_S)

    codes = dict.fromkeys(losers)

    def read_codes():
        for what, channel in losers.items():
            codes[what] = codes[what] or closing_code(channel.connection)
        return codes

    eventually(read_codes, dict.fromkeys(losers, 320))
    round_trip(bystander)
    publish(connect(n2), "orders.new", b"hello", exchange="amq.topic")
    assert successor.wait_for_bodies(1) == [b"hello"]


def check_disk_is_reported_until_mended(node, log_length):
    wait_for_log(node, "disk", since=log_length)
    eventually(lambda: "disk" in (alarm(node.http_url) or ""), True)
    node.disk.mend()
    eventually(lambda: alarm(node.http_url), "")


def test_a_leader_whose_disk_hangs_gives_way_to_a_mirror(three):
    n1, n2, _ = three.nodes
    queue, log_length = three.declare(n1, arguments=QUORUM), len(n1.log)
    channels = {b"from the leader's node": connect(n1), b"from another": connect(n2)}
    publish(connect(n1), queue, b"before", delivery_mode=2)
    n1.disk.set(hang=True)
    publishes = [
        in_background(publish_until_confirmed, channel, queue, body)
        for body, channel in channels.items()
    ]
    for each in publishes:
        each.result(PATIENCE_S)
    assert three.api(n2).get("queues", "/", queue)["node"] != "n1"
    check_disk_is_reported_until_mended(n1, log_length)
    three.holders(queue, 3)
    gather(n1, queue, [b"before", *channels])


def test_an_idle_node_takes_the_place_of_a_mirror_whose_disk_hangs(three):
    n1, n2, n3 = three.nodes
    queue = three.declare(n1, "exactly", 2)
    _, mirror = three.holders(queue, 2)
    idle, log_length = "n3" if mirror is n2 else "n2", len(mirror.log)
    mirror.disk.set(hang=True)
    in_background(publish_until_confirmed, connect(n1), queue, b"hello").result(PATIENCE_S)
    wait_for_queue(three.api(n1), queue, slave_nodes=[idle], synchronised_slave_nodes=[idle])
    check_disk_is_reported_until_mended(mirror, log_length)
    gather(n3, queue, [b"hello"])


def test_a_mirror_with_slow_syncs_leaves_the_in_sync_set_until_its_disk_is_well(three):
    n1, _, n3 = three.nodes
    queue, log_length = three.declare(n1, arguments=QUORUM), len(n3.log)
    api, channel, sent = three.api(n1), connect(n1), []

    def publish_and_list_mirrors():
        sent.append(b"%d" % len(sent))
        publish(channel, queue, sent[-1], delivery_mode=2)
        return api.get("queues", "/", queue)["synchronised_slave_nodes"]

    n3.disk.set(sync_ms=2000)
    eventually(publish_and_list_mirrors, ["n2"])
    check_disk_is_reported_until_mended(n3, log_length)
    three.holders(queue, 3)
    gather(n3, queue, sent)


@pytest.mark.parametrize("event", ["drain", "kill"])
def test_the_single_active_consumer_stays_the_same_under_a_new_leader(three, event):
    n1, n2, _ = three.nodes
    api, publisher, pairs = three.api(n2), connect(n2), {}
    names = ["n2", "n3"] if event == "kill" else ["n1", "n2", "n3"]
    connections = {name: connect(three.named(name)).connection for name in names}
    for places in itertools.permutations(names, 2):
        name = "{}-active-on-{}-other-on-{}".format(unique_name(), *places)
        queue = three.declare(n1, "all", name=name, arguments={"x-single-active-consumer": True})
        pairs[queue] = [Consumer(connections[place].channel(), queue) for place in places]
        publish(publisher, queue, b"held")
        assert pairs[queue][0].wait_for_bodies(1) == [b"held"]

    def has_all_come():
        for connection in connections.values():
            connection.process_data_events()
        return all(b"next" in active.bodies + other.bodies for active, other in pairs.values())

    try:
        n1.kill() if event == "kill" else api.post("nodes", "n1", "drain")
        for queue in pairs:
            three.wait_for(queue, lambda it: it["node"] != "n1" and it["state"] == "running")
            publish_until_confirmed(publisher, queue, b"next")
        wait_until(has_all_come, PATIENCE_S)
    finally:
        if event == "drain":
            api.delete("nodes", "n1", "drain")
    assert {queue: other.bodies for queue, (_, other) in pairs.items() if other.bodies} == {}


def test_an_auto_delete_queue_goes_if_its_only_consumer_died_with_its_leader(three):
    n1, n2, _ = three.nodes
    unused, shared, orphan = (three.declare(n1, "all", auto_delete=True) for _ in range(3))
    survivor, doomed = Consumer(connect(n2), shared), connect(n1)
    for queue in shared, orphan:
        Consumer(doomed, queue)
    publish(doomed, orphan, b"confirmed once the mirrors have heard of the consumer")
    n1.kill()
    api = three.api(n2)
    eventually(lambda: queue_names(api) & {unused, shared, orphan}, {unused, shared})
    publish_until_confirmed(connect(n2), shared, b"hello")
    assert survivor.wait_for_bodies(1) == [b"hello"]
    three.mend()
    three.holders(unused, 3)
