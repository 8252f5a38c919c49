"""Counts, rates, connections, subscriptions, health and metrics."""

import time

import httpx
import pika
import pytest
from pika.exceptions import ConnectionClosedByBroker
from prometheus_client.parser import text_string_to_metric_families

from support.waiting import wait_until

ours = pytest.mark.difference("RabbitMQ has no such field, or reports it seconds late")


def ignore(*_):
    pass


@ours
def test_counts_are_current(api, vhost, channel):
    channel.queue_declare("q", durable=True)
    assert api.get("queues", vhost, "q")["oldest_message_age_ms"] is None
    for _ in range(5):
        channel.basic_publish("", "q", b"abc")
    channel.basic_qos(prefetch_count=2)
    channel.basic_consume("q", ignore)
    queue = api.get("queues", vhost, "q")
    depths = queue["messages"], queue["messages_ready"], queue["messages_unacknowledged"]
    assert depths == (5, 3, 2)
    assert (queue["consumers_at_prefetch"], queue["message_bytes"]) == (1, 15)
    assert queue["oldest_message_age_ms"] >= 0
    assert queue["consumer_details"] == api.get("consumers", vhost)
    assert queue["consumer_details"][0]["messages_unacknowledged"] == 2
    assert api.get("vhosts", vhost)["message_stats"]["confirm"] == 5


def test_the_first_caller_gets_a_rate_and_it_falls_back_to_zero(start_broker, open_api):
    started_s = time.monotonic()
    broker = start_broker()
    api = open_api(broker.http_url)
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        channel = connection.channel()
        channel.queue_declare("q", durable=True)
        for _ in range(100):
            channel.basic_publish("", "q", b"")

    def rate():
        return api.get("queues", "/", "q")["message_stats"]["publish_details"]["rate"]

    first = rate()
    elapsed_s = time.monotonic() - started_s
    assert first <= 100
    assert first >= 99 / max(elapsed_s, 1) or elapsed_s > 5  # by then they may be history
    wait_until(lambda: rate() == 0, timeout_s=30)


def test_a_connection_is_shown_with_its_channel_and_closed_with_a_reason(api, vhost, channel):
    (shown,) = wait_until(lambda: api.get("vhosts", vhost, "connections"))
    assert (shown["vhost"], shown["protocol"]) == (vhost, "AMQP 0-9-1")
    (its_channel,) = wait_until(lambda: api.get("connections", shown["name"], "channels"))
    assert api.get("channels", its_channel["name"])["number"] == channel.channel_number
    api.client.headers["x-reason"] = "for maintenance"
    api.delete("connections", shown["name"])
    with pytest.raises(ConnectionClosedByBroker, match=r"320.*for maintenance"):
        channel.connection.sleep(30)


@ours
def test_subscriptions_of_both_forms_are_shown_and_deleted(api, vhost, channel):
    channel.queue_declare("other", durable=True)
    channel.queue_declare("portable", durable=True)
    channel.queue_bind("portable", "amq.topic", "#")
    channel.basic_consume("audit", ignore, arguments={"x-client-id": "billing", "x-topic": "a.#"})
    channel.basic_publish("amq.topic", "a.b", b"")
    fields = "client_id", "name", "topic", "state", "messages_pending", "messages_received"
    assert [[row[field] for field in fields] for row in api.get("subscriptions", vhost)] == [
        ["billing", "audit", "a.#", "active", 1, 1],
        [None, "portable", "#", "offline", 1, 1],
    ]
    assert api.request("DELETE", "subscriptions", vhost, "other").status_code == 404
    api.delete("subscriptions", vhost, "portable")
    assert [queue["name"] for queue in api.get("queues", vhost)] == ["billing.audit", "other"]


@ours
def test_unroutable_publishes_are_listed_newest_first(api, vhost, channel):
    for key in "first", "second":
        channel.basic_publish("amq.direct", key, b"")
    assert [row["routing_key"] for row in api.get("unroutable", vhost)] == ["second", "first"]


@ours
def test_an_unroutable_publish_names_its_user_address_and_connection(api, vhost, broker_url):
    parameters = pika.URLParameters(broker_url)
    parameters.virtual_host, parameters.client_properties = vhost, {"connection_name": "worker-1"}
    with pika.BlockingConnection(parameters) as connection:
        connection.channel().basic_publish("amq.direct", "lost", b"")
        (listed,) = api.get("vhosts", vhost, "connections")
    (row,) = api.get("unroutable", vhost)
    assert row["sender"] == f"guest@{listed['peer_host']}:{listed['peer_port']} (worker-1)"


@ours
def test_unroutable_publishes_are_shown_to_who_may_read_them(api, api_as, vhost, channel):
    for exchange, key in ("amq.direct", "open"), ("amq.topic", "open"), ("amq.topic", "secret"):
        channel.basic_publish(exchange, key, b"")
    reader = api_as("management", vhost, "^amq.topic$")
    name = reader.get("whoami")["name"]
    api.put("topic-permissions", vhost, name, exchange="amq.topic", read="^open", write="")
    (row,) = reader.get("unroutable")
    assert (row["exchange"], row["routing_key"]) == ("amq.topic", "open")
    assert len(api_as("monitoring").get("unroutable", vhost)) == 3


def test_health_checks_pass_or_fail_by_status(api):
    for check in ["alarms"], ["virtual-hosts"], ["protocol-listener", "amqp"]:
        assert api.get("health", "checks", *check)["status"] == "ok"
    response = api.request("GET", "health", "checks", "port-listener", "1")
    assert (response.status_code, response.json()["missing"]) == (503, 1)


def test_an_alarm_fails_the_health_check_and_holds_back_publishes(start_broker, open_api):
    api = open_api(start_broker("--disk-free-limit", str(1 << 60)).http_url)
    assert api.request("GET", "health", "checks", "alarms").status_code == 503
    assert api.get("nodes")[0]["disk_free_alarm"]
    body = {"routing_key": "q", "payload": ""}
    assert api.request("POST", "exchanges", "/", "", "publish", body=body).status_code == 503


def test_metrics_parse_and_keep_names_as_text(start_broker, open_api):
    broker = start_broker()
    api, name = open_api(broker.http_url), 'a"} 9 \\ é'
    api.put("queues", "/", name, durable=True)
    api.post("exchanges", "/", "", "publish", routing_key=name, payload="")
    url = f"http://127.0.0.1:{broker.http_port}/metrics"
    families = text_string_to_metric_families(httpx.get(url, trust_env=False).text)
    samples = {sample.name: sample for family in families for sample in family.samples}
    ready = samples["rabbitmq_queue_messages_ready"]
    assert (ready.labels, ready.value) == ({"vhost": "/", "queue": name}, 1)
    assert samples["rabbitmq_global_messages_received_total"].value == 1
    api.delete("users", "guest")
    assert httpx.get(url, trust_env=False).status_code == 401


def test_someone_who_looks_for_a_web_console_is_told_what_there_is(shared_broker, open_api):
    answer = open_api(shared_broker.http_url).client.get(shared_broker.http_url)
    assert answer.status_code == 404
    assert "amqp-server monitor" in answer.json()["reason"]
