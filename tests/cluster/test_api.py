"""The HTTP API of any node shows one broker. Queues are declared on n1 and seen from n2."""

import json
from contextlib import closing

import pytest
from pika.exceptions import ConnectionClosedByBroker

from support.amqp import Consumer, drain, drain_bodies, numbered, publish, pump_until, unique_name
from support.api import Api
from support.cluster import Cluster
from support.operating import connect, eventually, mirror, wait_for_nodes, wait_for_queue


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster.start(2)


@pytest.fixture(scope="module")
def api(pair):
    with closing(Api(pair[1].http_url)) as api:
        wait_for_nodes(api, n1=True, n2=True)
        mirror(api, "^mirrored")
        yield api


@pytest.fixture
def far(pair, api):
    channel = connect(pair[0], client_properties={"connection_name": "far"})
    yield channel
    if channel.connection.is_open:
        channel.connection.close()


@pytest.fixture
def near(pair, api):
    channel = connect(pair[1])
    yield channel
    channel.connection.close()


def declare(channel, *bodies, prefix="", **arguments):
    name = prefix + unique_name()
    channel.queue_declare(name, durable=True, arguments=arguments)
    publish(channel, name, *bodies)
    return name


def query(api, path, **parameters):
    return api.client.get(path, params=parameters).raise_for_status().json()


def test_a_queue_shows_its_leader_its_mirrors_and_its_figures(api, far):
    name = declare(far, b"a", b"bc", prefix="mirrored")
    mirrors = {"slave_nodes": ["n2"], "synchronised_slave_nodes": ["n2"], "copies_missing": 0}
    wait_for_queue(api, name, node="n1", state="running", messages=2, message_bytes=3, **mirrors)


def test_queues_of_all_nodes_are_sorted_and_paged_together(api, far, near):
    prefix = unique_name()
    names = [declare([far, near][size % 2], *numbered(size), prefix=prefix) for size in range(5)]
    order = {"sort": "messages", "sort_reverse": True, "columns": "name,messages,node"}
    page = query(api, "queues", name=prefix, page=1, page_size=3, **order)
    assert page["filtered_count"] == 5
    assert page["items"] == [
        {"name": names[4], "messages": 4, "node": "n1"},
        {"name": names[3], "messages": 3, "node": "n2"},
        {"name": names[2], "messages": 2, "node": "n1"},
    ]


def test_totals_count_each_message_once(api, far, near):
    def totals():
        overview = api.get("overview")
        return [
            overview["queue_totals"]["messages"],
            overview["message_stats"]["publish"],
            api.get("vhosts", "/")["messages"],
            api.get("exchanges", "/", "amq.default")["message_stats"]["publish_in"],
        ]

    name = declare(far, b"first", prefix="mirrored")
    before = totals()
    publish(far, name, b"a")
    publish(near, name, b"b", b"c")
    assert totals() == [count + 3 for count in before]
    assert api.get("overview")["object_totals"]["connections"] == 2


def test_consumers_are_listed_wherever_they_are(api, far, near):
    name = declare(far, b"held", **{"x-single-active-consumer": True})
    first = Consumer(near, name)
    first.wait(1)
    second = Consumer(far, name)
    queue = api.get("queues", "/", name)
    assert (queue["consumers"], queue["messages_unacknowledged"]) == (2, 1)
    expected = {(first.tag, "n2", True), (second.tag, "n1", False)}
    for rows in queue["consumer_details"], api.get("consumers"):
        found = {(r["consumer_tag"], r["channel_details"]["node"], r["active"]) for r in rows}
        assert found == expected
    (held,) = query(api, f"queues/%2F/{name}/peek", state="unacked")["messages"]
    assert (held["payload"], held["holder"]["consumer_tag"]) == ("held", first.tag)


def test_a_connection_to_another_node_is_shown_and_closed(api, far):
    (listed,) = [each for each in api.get("connections") if each["user_provided_name"] == "far"]
    assert api.get("connections", listed["name"])["node"] == "n1"
    (channel,) = api.get("connections", listed["name"], "channels")
    assert channel["name"] in [each["name"] for each in api.get("channels")]
    assert api.get("channels", channel["name"])["confirm"]
    api.request("DELETE", "connections", listed["name"])
    with pytest.raises(ConnectionClosedByBroker, match="Closed via management"):
        pump_until(far.connection, lambda: False)
    assert api.request("GET", "connections", listed["name"]).status_code == 404


def test_messages_of_another_node_are_published_peeked_got_and_purged(api, far):
    name = declare(far, prefix="mirrored", **{"x-max-length": 2, "x-overflow": "reject-publish"})

    def send(payload):
        body = {"routing_key": name, "payload": payload, "payload_encoding": "string"}
        return api.request("POST", "exchanges", "/", "amq.default", "publish", body=body)

    assert [send(payload).status_code for payload in "abc"] == [200, 200, 400]
    assert api.get("queues", "/", name, "peek")["total"] == 2
    terms = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    assert api.post("queues", "/", name, "get", **terms).json()[0]["payload"] == "a"
    assert "not empty" in api.client.delete(f"queues/%2F/{name}?if-empty=true").json()["reason"]
    api.delete("queues", "/", name, "contents")
    assert drain_bodies(far, name) == []
    assert api.client.delete(f"queues/%2F/{name}?if-empty=true").status_code == 204


def test_a_move_to_another_node_stops_at_a_full_queue_and_loses_nothing(api, far, near):
    source = declare(far, *numbered(5), prefix="mirrored")
    target = declare(near, **{"x-max-length": 3})
    answer = api.post("queues", "/", source, "move", to=target).json()
    assert answer["moved"] == {target: 3}
    assert answer["stopped"].endswith("is full")
    assert drain_bodies(near, target) == [b"0", b"1", b"2"]
    left = [(each.body, each.method.redelivered) for each in drain(far, source)]
    assert left == [(b"3", False), (b"4", False)]


def test_dead_letters_are_redriven_to_another_node(api, far, near):
    dead = declare(far)
    work = declare(
        near, b"job", **{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    )
    near.basic_reject(near.basic_get(work)[0].delivery_tag, requeue=False)
    wait_for_queue(api, dead, messages=1)
    assert api.post("queues", "/", dead, "redrive").json()["moved"] == {work: 1}
    assert (drain_bodies(near, work), drain_bodies(far, dead)) == ([b"job"], [])


def test_tail_and_the_unroutable_list_see_every_node(api, far, near):
    with api.client.stream("GET", "exchanges/%2F/amq.topic/tail") as response:
        events = map(json.loads, filter(None, response.iter_lines()))
        assert next(events) == {"event": "started"}
        publish(far, "there", b"1", exchange="amq.topic")
        publish(near, "here", b"2", exchange="amq.topic")
        assert {next(events)["routing_key"] for _ in range(2)} == {"here", "there"}
    assert {"here", "there"} <= {row["routing_key"] for row in api.get("unroutable")}


def test_delayed_messages_of_all_nodes_are_counted_and_shown(api, far, near):
    name = unique_name()
    far.exchange_declare(name, "x-delayed-message", arguments={"x-delayed-type": "direct"})
    for channel, bodies in (near, [b"a", b"b"]), (far, [b"c", b"d"]):
        publish(channel, "", *bodies, exchange=name, headers={"x-delay": 3_600_000})
    assert api.get("exchanges", "/", name)["messages_delayed"] == 4
    seen = query(api, f"exchanges/%2F/{name}/peek", offset=1, count=2)
    rows = [(row["position"], row["payload"]) for row in seen["messages"]]
    assert (seen["total"], rows) == (4, [(1, "b"), (2, "c")])


def test_a_subscription_on_another_node_shows_what_is_pending(api, far):
    name = declare(far, b"news")
    far.queue_bind(name, "amq.topic", name)
    assert api.get("subscriptions", "/", name)["messages_pending"] == 1
    assert [row["messages_pending"] for row in api.get("subscriptions")] == [1]


def test_each_node_reports_metrics_for_the_queues_that_it_leads(api, pair, far):
    name = declare(far, b"one", prefix="mirrored")
    line = f'rabbitmq_queue_messages{{vhost="/",queue="{name}"}} 1\n'
    assert line in api.client.get(f"{pair[0].http_url}/metrics").text
    others = api.client.get(f"{pair[1].http_url}/metrics").text
    assert name not in others
    assert "rabbitmq_unreachable_cluster_peers_count 0\n" in others


def test_a_users_rights_hold_on_the_node_that_a_request_is_passed_to(api, pair, far):
    name = declare(far, b"secret")
    api.put("users", "limited", password="password", tags="management")
    api.put("permissions", "/", "limited", configure="", write="", read="")
    with closing(Api(pair[1].http_url.replace("guest:guest", "limited:password"))) as limited:
        assert limited.request("GET", "queues", "/", name, "peek").status_code == 401
        assert limited.request("DELETE", "queues", "/", name, "contents").status_code == 401
        assert limited.get("connections") == []
        assert limited.request("POST", "nodes", "n1", "drain").status_code == 401
        assert limited.request("DELETE", "nodes", "n1").status_code == 401
    eventually(lambda: api.get("queues", "/", name).get("messages"), 1)


def test_a_policy_is_answered_for_once_it_is_in_force_on_another_nodes_queues(api, far):
    prefix = unique_name()
    slow = [{"name": f"{'a' * 80}!{number}"} for number in range(100)]  # they lengthen the pass
    api.put("policies", "/", prefix, pattern="^(a|aa)+$", definition={"max-length": 1})
    api.post("definitions", "/", queues=slow)
    far.queue_declare(prefix, arguments={"x-queue-leader-locator": "client-local"})
    api.put("policies", "/", f"{prefix}-ttl", pattern=prefix, definition={"message-ttl": 0})
    publish(far, prefix, b"expires at once")
    assert drain_bodies(far, prefix) == []
    api.delete("policies", "/", prefix)
    for queue in slow:
        api.delete("queues", "/", queue["name"])
