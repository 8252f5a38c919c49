"""`publish` and `consume`."""

import json
import os
import select
import signal
import struct
from contextlib import closing
from dataclasses import replace
from datetime import datetime

import pika
import pytest
from pamqp.commands import Basic

from amqp_server.client.address import parse_url
from amqp_server.client.blocking import BlockingClient
from amqp_server.wire.properties import Properties
from support.amqp import count, drain, drain_bodies, numbered, publish, wait_for_count


def test_each_argument_is_a_persistent_message_with_the_given_properties(cli, vhost, channel):
    extras = ["-H", "n=1", "-H", "who=é", "--content-type", "text/plain"]
    assert "2 messages" in cli.run("publish", "-V", vhost, "q", "one", "twö", *extras).out
    first, second = drain(channel, "q")
    assert (first.body, second.body) == (b"one", "twö".encode())
    assert first.headers == {"n": 1, "who": "é"}
    assert (first.properties.delivery_mode, first.properties.content_type) == (2, "text/plain")


@pytest.mark.parametrize(
    ("value", "field"),
    [
        ("1", b"I\0\0\0\1"),
        ("2147483647", b"I\x7f\xff\xff\xff"),
        ("-2147483648", b"I\x80\0\0\0"),
        ("2147483648", b"l\0\0\0\0\x80\0\0\0"),
        ("-2147483649", b"l\xff\xff\xff\xff\x7f\xff\xff\xff"),
        ("true", b"t\1"),
        ("[1]", b"A\0\0\0\5I\0\0\0\1"),
        ('{"k": 1}', b"F\0\0\0\7\1kI\0\0\0\1"),
    ],
)
def test_a_whole_number_in_a_header_takes_32_bits_if_it_fits(
    cli, vhost, channel, broker_url, value, field
):
    cli.run("publish", "-V", vhost, "q", "body", "-H", f"n={value}")
    address = replace(parse_url(broker_url), vhost=vhost)
    with closing(BlockingClient(address, "a test", 30)) as client:
        client.send(1, Basic.Get, "q", True)
        assert Properties(client.receive().header()).header_fields() == {b"n": field}


def test_lines_pass_through_publish_and_consume_unchanged(cli, vhost, channel):
    lines = b"\n".join([*numbered(20_000), b"", b"\xff\x1b", b"x" * 200_000]) + b"\n"
    assert cli.json("publish", "-V", vhost, "q", stdin=lines)["published"] == 20_003
    assert cli.run("consume", "-V", vhost, "q", "-n", "20003").stdout == lines
    assert count(channel, "q") == 0


def test_windows_line_ends_and_an_unfinished_last_line_are_read(cli, vhost, channel):
    cli.run("publish", "-V", vhost, "q", stdin=b"a\r\nb\r\nc")
    assert drain_bodies(channel, "q") == [b"a", b"b", b"c"]


def test_a_file_is_one_message(cli, vhost, channel):
    cli.run("publish", "-V", vhost, "q", "--file", "-", stdin=b"a\r\n\x00\n")
    assert drain_bodies(channel, "q") == [b"a\r\n\x00\n"]


def test_both_commands_stream_while_their_pipes_stay_open(cli, vhost, channel):
    publisher, consumer = (cli.start(verb, "-V", vhost, "q") for verb in ("publish", "consume"))
    for line in (b"one\n", b"two\n"):
        publisher.stdin.write(line)
        publisher.stdin.flush()
        assert consumer.stdout.readline() == line
    channel.queue_delete("q")
    assert consumer.wait() == 5


def test_unroutable_messages_are_counted_and_fail_the_command(cli, vhost):
    counts = cli.json("publish", "-V", vhost, "nowhere", "a", "b", code=6)
    assert counts == {"published": 0, "unroutable": 2, "rejected": 0, "unconfirmed": 0}


def test_messages_that_a_full_queue_rejects_fail_the_command(cli, vhost, channel):
    limit = {"x-max-length": 1, "x-overflow": "reject-publish"}
    channel.queue_declare("full", durable=True, arguments=limit)
    publish(channel, "full", b"first")
    assert "rejected 2 messages" in cli.error(1, "publish", "-V", vhost, "full", "a", "b")


@pytest.mark.parametrize(
    ("code", "arguments", "phrase"),
    [
        (5, ["publish", "-e", "absent", "key", "body"], "no exchange 'absent'"),
        (5, ["consume", "absent"], "no queue 'absent'"),
        (2, ["publish", "k" * 256, "body"], "cannot carry"),
        (2, ["publish", "q", "body", "--message-id", b"\xff"], "UTF-8"),
        (2, ["consume", "q" * 256], "cannot carry"),
        (4, ["consume", "q", "-V", "absent"], "not found"),
    ],
)
def test_a_refusal_is_one_line(cli, code, arguments, phrase):
    assert phrase in cli.error(code, *arguments)


@pytest.mark.parametrize("wanted", [3, 450])
def test_a_count_leaves_the_other_messages_untouched(cli, vhost, channel, wanted):
    bodies = numbered(wanted + 2)
    cli.run("publish", "-V", vhost, "q", stdin=b"\n".join(bodies))
    assert cli.run("consume", "-V", vhost, "q", "-n", str(wanted)).stdout.split() == bodies[:-2]
    rest = [(message.body, message.method.redelivered) for message in drain(channel, "q")]
    assert rest == [(body, False) for body in bodies[-2:]]


def test_going_idle_is_a_failure_only_short_of_a_count(cli, vhost, channel):
    assert cli.run("consume", "-V", vhost, "q", "--idle", "0.1").out == ""
    assert "0 of 2" in cli.error(8, "consume", "-V", vhost, "q", "--idle", "0.1", "-n", "2")


@pytest.mark.parametrize("ending", ["closed pipe", signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_what_nobody_read_goes_back_to_the_queue(cli, vhost, channel, ending):
    publish(channel, "q", *numbered(5))
    consumer = cli.start("consume", "-V", vhost, "q")
    select.select([consumer.stdout], [], [])
    if ending == "closed pipe":
        consumer.stdout.close()
    else:
        consumer.send_signal(ending)
    assert consumer.wait() == {"closed pipe": 1, signal.SIGKILL: -9}.get(ending, 130)
    assert b"Traceback" not in consumer.stderr.read()
    wait_for_count(channel, "q", 5)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_loses_nothing(cli, vhost, channel):
    publish(channel, "q", b"precious")
    with open("/dev/full", "wb") as full:
        assert cli.start("consume", "-V", vhost, "q", stdout=full).wait() == 1
    wait_for_count(channel, "q", 1)


class _DeepHeaders(pika.BasicProperties):
    """Headers nested 60 deep, which pika can neither encode nor decode."""

    def encode(self):
        table = struct.pack(">I", 0)
        for _ in range(60):
            table = struct.pack(">I", len(table) + 3) + b"\x01kF" + table
        return [struct.pack(">H", self.FLAG_HEADERS), table]


def test_a_message_with_headers_nested_too_deep_is_not_dropped(cli, vhost, channel):
    publish(channel, "q", b"before")
    channel.basic_publish("", "q", b"deep", _DeepHeaders())
    publish(channel, "q", b"after")
    assert cli.run("consume", "-V", vhost, "q", "-n", "3", code=1).out == "before\n"
    wait_for_count(channel, "q", 2)


def test_json_carries_binary_bodies_and_every_header_type(cli, vhost, channel):
    headers = {"raw": b"\xff", "when": datetime(2020, 1, 2), "list": [1, None, {"a": True}]}
    publish(channel, "q", b"\xff\x00", headers=headers, message_id="m1")
    record = json.loads(cli.run("consume", "-V", vhost, "q", "-n", "1", "--json").out)
    assert (record["payload"], record["payload_encoding"]) == ("/wA=", "base64")
    assert record["properties"]["message_id"] == "m1"
    assert record["properties"]["headers"]["list"] == headers["list"]
    assert record["properties"]["headers"]["when"].startswith("2020-01-02")


def test_a_body_cannot_act_on_a_terminal(cli, vhost, channel, terminal):
    person, screen = terminal
    publish(channel, "q", b"\x1b[2J\xff")
    assert cli.start("consume", "-V", vhost, "q", "-n", "1", stdout=screen).wait() == 0
    assert person.readline() == rb"\x1b[2J\xff" + b"\r\n"


def test_losing_the_broker_ends_both_commands_with_one_line(cli, start_broker):
    broker = start_broker()
    url = ["--url", broker.http_url]
    cli.run("queue", "declare", "q", *url)
    publisher, consumer = cli.start("publish", "q", "--json", *url), cli.start("consume", "q", *url)
    publisher.stdin.write(b"one\n")
    publisher.stdin.flush()
    assert consumer.stdout.readline() == b"one\n"
    broker.kill()
    out, err = publisher.communicate(b"two\n")
    assert (publisher.returncode, consumer.wait()) == (3, 3)
    assert json.loads(out)["unconfirmed"] == 1
    assert len(err.splitlines()) == len(consumer.stderr.readlines()) == 1
