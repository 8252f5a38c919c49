"""Peeking shows messages in every state, and changes nothing."""

import pytest

from amqp_server.management.payloads import payload_lines
from support.amqp import Consumer, drain, get, numbered, publish, round_trip


@pytest.fixture
def peek(api, vhost):
    def ask(queue="q", status=200, **query):
        response = api.client.get(f"queues/{vhost}/{queue}/peek", params=query)
        assert response.status_code == status, response.text
        return response.json().get("messages")

    return ask


def payloads(messages):
    return [message["payload"] for message in messages]


def test_peeking_follows_delivery_order_and_changes_neither_it_nor_the_flags(peek, channel):
    channel.queue_declare("ranked", arguments={"x-max-priority": 3})
    publish(channel, "ranked", b"low 1", b"low 2")
    publish(channel, "ranked", b"high 1", b"high 2", priority=2)
    channel.basic_nack(get(channel, "ranked").tag)
    round_trip(channel)
    expected = [("high 1", True), ("high 2", False), ("low 1", False), ("low 2", False)]
    assert [(each["payload"], each["redelivered"]) for each in peek("ranked")] == expected
    assert payloads(peek("ranked", offset=1, count=2)) == ["high 2", "low 1"]
    assert peek("ranked", offset=4) == []
    taken = drain(channel, "ranked")
    assert [(each.body.decode(), each.method.redelivered) for each in taken] == expected


def test_unacked_messages_come_with_who_holds_them(peek, cli, vhost, channel):
    publish(channel, "q", *numbered(4))
    get(channel, "q")
    other = channel.connection.channel()
    other.basic_qos(prefetch_count=2)
    Consumer(other, "q", consumer_tag="worker").wait(2)
    held = peek(state="unacked")
    holders = [(each["payload"], each["holder"]["consumer_tag"]) for each in held]
    assert holders == [("0", None), ("1", "worker"), ("2", "worker")]
    assert payloads(peek(state="unacked", offset=2)) == ["2"]
    shown = cli.run("queue", "peek", "q", "-V", vhost).out
    assert "held by consumer 'worker' of user 'guest' on 127.0.0.1" in shown
    assert shown.endswith("1 ready, 0 delayed, 3 unacked.\n")


def test_delayed_messages_come_with_their_due_time(peek, cli, vhost, channel):
    retrying = {"x-delayed-retry-type": "all", "x-delayed-retry-min": 600_000}
    channel.queue_declare("retrying", arguments=retrying)
    publish(channel, "retrying", b"again")
    channel.basic_nack(get(channel, "retrying").tag)
    channel.exchange_declare("later", "x-delayed-message", arguments={"x-delayed-type": "direct"})
    publish(channel, "q", b"soon", exchange="later", headers={"x-delay": 600_000})
    waiting = peek("retrying", state="delayed")
    waiting += cli.json("exchange", "peek", "later", "-V", vhost)["delayed"]["messages"]
    assert payloads(waiting) == ["again", "soon"]
    assert all(each["due_ms"] >= each["time_ms"] + 600_000 for each in waiting)


def test_bodies_and_headers_stay_text(cli, vhost, channel):
    publish(channel, "q", b"\x1b[2J\xff\r", '"\x9b"'.encode(), headers={"\x1b]0;": "\x9b[red]"})
    shown = cli.run("queue", "peek", "q", "-V", vhost).out
    assert all(line.isprintable() for line in shown.split("\n"))
    assert r"| \x1b[2J\xff\r" in shown
    assert "[red]" in shown


def test_a_long_body_is_cut_between_characters(peek, channel):
    publish(channel, "q", "a€€".encode())
    (message,) = peek(truncate=6)
    assert payload_lines(message) == ["a€… (7 bytes in all)"]


def test_pretty_printing_changes_only_white_space():
    body = r'{"a":1.10,"a":[ ],"b\",":{"c":1e999}}'
    message = {"payload": body, "payload_encoding": "string", "truncated": False}
    lines = ["{", '  "a": 1.10,', '  "a": [ ],', r'  "b\",": {', '    "c": 1e999', "  }", "}"]
    assert payload_lines(message) == lines


def test_peeking_needs_the_right_to_read(peek, cli, vhost, channel, restricted):
    _, url = restricted(read="^other$")
    assert "read access to queue 'q'" in cli.error(4, "queue", "peek", "q", "-V", vhost, url)
    channel.queue_declare("mine", exclusive=True)
    assert "locked" in cli.error(1, "queue", "peek", "mine", "-V", vhost)
    peek("missing", 404)
    for query in {"offset": -1}, {"count": 1001}, {"state": "lost"}:
        peek("q", 400, **query)
