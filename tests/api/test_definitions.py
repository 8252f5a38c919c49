"""Export and import. The files in exports/ came from real RabbitMQ, unedited."""

import json
from pathlib import Path

import pika
import pytest

from support.amqp import drain_bodies, numbered, publish, unique_name
from support.api import Api
from support.operating import connect

EXPORTS = sorted(Path(__file__).with_name("exports").glob("*.json"))
SECTIONS = [
    "users",
    "permissions",
    "topic_permissions",
    "parameters",
    "policies",
    "exchanges",
    "bindings",
]
UNSUPPORTED = {
    "queues": [
        {"name": "fine"},
        {"name": "log", "arguments": {"x-queue-type": "stream"}},
    ],
    "exchanges": [{"name": "later", "type": "x-random"}],
    "bindings": [
        {"source": "amq.topic", "destination": "fine", "routing_key": "#"},
        {"source": "later", "destination": "fine"},
        {"source": "amq.headers", "destination": "fine", "arguments": {"x-match": "some"}},
    ],
    "parameters": [{"name": "mover", "component": "shovel", "value": {"src-uri": "hunter2"}}],
    "policies": [{"name": "federate", "pattern": "", "definition": {"federation-upstream": "u"}}],
}

ours = pytest.mark.difference("RabbitMQ imports item by item")


def unordered(items):
    return sorted(json.dumps(item, sort_keys=True) for item in items)


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_rabbitmqs_export_imports_whole_and_survives_a_kill(start_broker, open_api, path):
    broker, theirs = start_broker(), json.loads(path.read_bytes())
    for _ in range(2):
        open_api(broker.http_url).post("definitions", **theirs)
    api = open_api(broker.restart(kill=True).http_url)
    exported = api.get("definitions")
    for section in SECTIONS:
        assert unordered(exported[section]) == unordered(theirs[section])
    types = {queue["name"]: queue["type"] for queue in exported["queues"]}
    assert types == {"plain": "classic", "orders": "quorum", "urgent": "classic"}
    assert api.get("queues", "café", "orders")["policy"] == "short"
    login = pika.PlainCredentials("zoë", "pässword")
    pika.BlockingConnection(
        pika.ConnectionParameters("127.0.0.1", broker.port, "café", login)
    ).close()


def test_our_export_imports_into_the_broker_under_test(start_broker, open_api, api):
    source, name = open_api(start_broker("--definitions", EXPORTS[-1]).http_url), unique_name()
    source.put("users", "zoë", password="now under scrypt")
    source.put("user-limits", "zoë", "max-queues", value=3)
    text = json.dumps(source.get("definitions"), ensure_ascii=False)
    document = json.loads(text.replace('"café"', f'"{name}"').replace('"zoë"', f'"{name}"'))
    for section in "vhosts", "users", "permissions", "queues":  # leave guest and / alone
        document[section] = [item for item in document[section] if name in item.values()]
    try:
        api.post("definitions", **document)
        api.put("permissions", name, api.get("whoami")["name"], configure="", write="", read="")
        assert api.get("users", name)["tags"] == ["monitoring"]
        assert api.get("queues", name, "orders")["type"] == "quorum"
        imported = api.get("definitions")["bindings"]
        imported = [binding for binding in imported if binding["vhost"] == name]
        assert unordered(imported) == unordered(document["bindings"])
    finally:
        api.request("DELETE", "vhosts", name)
        api.request("DELETE", "users", name)


@ours
def test_what_cannot_be_honoured_is_named_and_nothing_is_applied(api, vhost):
    response = api.request("POST", "definitions", vhost, body=UNSUPPORTED)
    assert response.status_code == 400
    problems = response.json()["problems"]
    expected = ["mover", "federate", "later", "log", "later", "amq.headers"]
    assert [problem.split("'")[1] for problem in problems] == expected
    assert "hunter2" not in response.text
    assert api.get("queues", vhost) == []

    response = api.client.post(f"definitions/{vhost}?skip_unsupported=true", json=UNSUPPORTED)
    assert response.json() == {"skipped": problems}
    assert [each["source"] for each in api.get("bindings", vhost)] == ["", "amq.topic"]


@ours
@pytest.mark.parametrize(
    "flawed",
    [
        {"name": "old", "auto_delete": True},
        {"name": "new"},
        {"name": "one too many"},
        {"name": "q" * 256},
        "not an object",
    ],
)
def test_a_late_flaw_leaves_the_earlier_items_unapplied(api, vhost, flawed):
    api.put("queues", vhost, "old", durable=True)
    api.put("vhost-limits", vhost, "max-queues", value=2)
    body = {"queues": [{"name": "new"}, flawed]}
    assert api.request("POST", "definitions", vhost, body=body).status_code == 400
    assert [queue["name"] for queue in api.get("queues", vhost)] == ["old"]


@ours
def test_an_export_keeps_subscriptions_and_leaves_out_clients_own_queues(api, vhost, channel):
    channel.queue_bind(channel.queue_declare("", exclusive=True).method.queue, "amq.topic", "#")
    channel.basic_consume("audit", print, arguments={"x-client-id": "billing", "x-topic": "a.#"})
    exported = api.get("definitions", vhost)
    assert len(exported["queues"]) == len(exported["bindings"]) == 1
    api.delete("queues", vhost, "billing.audit")
    api.post("definitions", vhost, **exported)
    assert api.get("subscriptions", vhost, "billing.audit")["client_id"] == "billing"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_is_imported_at_the_start(
    start_broker, open_api, tmp_path, encoding
):
    document = {"users": [{"name": "zoë", "password": "pässword", "tags": "management"}]}
    path = tmp_path / "definitions.json"
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    api = open_api(start_broker("--definitions", path).http_url)
    assert api.client.get("whoami", auth=("zoë", "pässword")).json()["name"] == "zoë"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("{", "not valid JSON.*line 1"),
        ('{"name": "a package"}', "not definitions"),
        ('{"queues": [{"name": "q", "vhost": "absent"}]}', "queue 'q'.*no such virtual host"),
    ],
)
def test_a_flawed_file_stops_the_start_and_says_why(start_broker, tmp_path, text, complaint):
    path = tmp_path / "definitions.json"
    path.write_text(text)
    with pytest.raises(RuntimeError, match=f"exited with 1: .*{complaint}"):
        start_broker("--definitions", path)


def test_an_import_trims_no_queue_by_a_policy_that_a_later_one_outranks(start_broker):
    broker = start_broker()
    channel = connect(broker)
    channel.queue_declare("orders", durable=True)
    publish(channel, "orders", *numbered(5), delivery_mode=2)
    policies = [
        {"name": "all", "pattern": "", "priority": 0, "definition": {"max-length": 1}},
        {"name": "orders", "pattern": "^orders$", "priority": 1, "definition": {"max-length": 4}},
    ]
    Api(broker.http_url).post("definitions", policies=[each | {"vhost": "/"} for each in policies])
    assert drain_bodies(channel, "orders") == numbered(5)[1:]
