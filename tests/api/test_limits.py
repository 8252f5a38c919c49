"""What the API refuses, so that one user can't take the broker's memory or stall its consumers."""

import base64
import json
import socket
from contextlib import ExitStack

import pika
import pytest

from support.waiting import wait_until

MIB = 1024 * 1024
PUBLISH = "exchanges/%2F/amq.direct/publish"
PAD = {"pad": "x" * 10_000}
EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
FLOODS = {
    "queue": lambda api, name: api.request("PUT", "queues", "/", name, body={"arguments": PAD}),
    "exchange": lambda api, name: api.request(
        "PUT", "exchanges", "/", name, body={"type": "topic", "arguments": PAD}
    ),
    "binding": lambda api, name: api.request(
        "POST",
        *("bindings", "/", "e", "amq.topic", "e", "amq.direct"),
        body={"routing_key": name, "arguments": PAD},
    ),
}


@pytest.fixture
def small(start_broker):
    return start_broker("--memory-limit", "100MB")


@pytest.fixture
def admin(small, open_api):
    return open_api(small.http_url)


@pytest.fixture
def flooder(small, admin, open_api):
    admin.put("users", "flooder", password="secret", tags="policymaker")
    admin.put("permissions", "/", "flooder", **EVERYTHING)
    return open_api(small.http_url.replace("guest:guest", "flooder:secret"))


def first_refusal(make):
    answers = (make(f"n{number}") for number in range(400))
    return next((answer for answer in answers if answer.is_error), None)


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_declares_is_refused_while_others_can_declare(small, admin, flooder, kind):
    refusal = first_refusal(lambda name: FLOODS[kind](flooder, name))
    assert refusal.status_code == 400
    assert f"no room for another {kind}" in refusal.json()["reason"]
    assert FLOODS[kind](flooder, "n0").is_success  # it exists
    assert FLOODS[kind](admin, "another user's").is_success
    with pika.BlockingConnection(pika.URLParameters(small.url)) as connection:
        connection.channel().queue_declare("a client's", arguments=PAD)


def test_an_import_beyond_the_quota_applies_wholly_and_leaves_the_quota_in_force(admin):
    queues = [{"vhost": "/", "name": f"n{number}", "arguments": PAD} for number in range(400)]
    admin.post("definitions", queues=queues)
    assert admin.get("overview")["object_totals"]["queues"] == 400
    assert FLOODS["queue"](admin, "one more").status_code == 400


def test_a_flood_of_policies_is_refused_and_those_that_exist_can_be_changed(flooder):
    def put(name, pattern="^a"):
        body = {"pattern": pattern, "definition": {"ha-pad": PAD}}
        return flooder.request("PUT", "policies", "/", name, body=body)

    refusal = first_refusal(put)
    assert refusal.status_code == 400
    assert "no room for this policy" in refusal.json()["reason"]
    assert put("n0", "^b").status_code == 204
    flooder.delete("policies", "/", "n0")
    assert put("another").status_code == 201


def test_properties_that_no_frame_could_deliver_are_refused(admin):
    def publish(pad_bytes):
        properties = {"headers": {"pad": "x" * pad_bytes}}
        body = {"routing_key": "q", "payload": "", "properties": properties}
        return admin.request("POST", "exchanges", "/", "amq.default", "publish", body=body)

    admin.put("queues", "/", "q")
    assert publish(131_000).json() == {"routed": True}
    assert "don't fit in one frame" in publish(131_072).json()["reason"]
    assert admin.get("queues", "/", "q")["messages"] == 1


def test_only_the_payload_of_a_publish_may_be_large(shared_broker, open_api):
    api = open_api(shared_broker.http_url)

    def publish(encoding="utf-8", **fields):
        body = json.dumps({"routing_key": "k", "payload": ""} | fields).encode(encoding)
        return api.client.post(PUBLISH, content=body).status_code

    many = [{"\\": '"'}, {}, {}, {}] * 100_000
    assert publish(payload=json.dumps(many) + "\\") == 200
    assert publish(payload="\\", unknown=many) == 413
    assert publish(payload='"', unknown=[{}] * MIB) == 413
    assert publish("utf-16", unknown=many) == 400


def test_half_sent_bodies_hold_back_only_their_users_large_requests(start_broker, open_api):
    broker = start_broker()
    api, other = open_api(broker.http_url), open_api(broker.http_url)
    api.put("users", "other", password="secret", tags="management")
    api.put("permissions", "/", "other", **EVERYTHING)
    other.client.auth = ("other", "secret")
    head = (
        f"POST /api/{PUBLISH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {32 * MIB}\r\n"
        f"Authorization: Basic {base64.b64encode(b'guest:guest').decode()}\r\n\r\n"
    )

    def publish(client, size_bytes):
        body = {"routing_key": "k", "payload": "x" * size_bytes}
        return client.client.post(PUBLISH, json=body).status_code

    with ExitStack() as stack:
        for _ in range(3):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", broker.http_port)))
            stalled.sendall(head.encode() + bytes(22 * MIB))
        wait_until(lambda: publish(api, 65_536) == 503)
        assert publish(api, 1000) == publish(other, 65_536) == 200
    wait_until(lambda: publish(api, 65_536) == 200)
