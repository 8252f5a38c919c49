"""What the API refuses, so that one user can't take the broker's memory or stall its consumers."""

import pika
import pytest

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
