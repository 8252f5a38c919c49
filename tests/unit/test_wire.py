"""The direct paths for per-message frames must agree with pamqp."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pamqp import body, commands, encode, frame, header

from amqp_server.wire import frames
from amqp_server.wire.errors import AmqpError, precondition_failed
from amqp_server.wire.methods import decode_arguments, encode_method
from amqp_server.wire.output import Output
from amqp_server.wire.properties import NAMES, NO_TTL, Properties, Summary
from amqp_server.wire.tables import Table

seeded = settings(derandomize=True, deadline=None)
names = st.text(string.ascii_letters + "-_.", max_size=100)
words = st.text(min_size=1, max_size=30)
channels = st.integers(1, 65535)
tags = st.integers(0, 2**63 - 1)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
tables = st.dictionaries(words, values, max_size=4)
properties = st.fixed_dictionaries(
    {},
    optional={
        "content_type": words,
        "headers": tables,
        "delivery_mode": st.sampled_from([1, 2]),
        "priority": st.integers(0, 255),
        "reply_to": words,
        "expiration": st.integers(0, 10**9).map(str),
        "message_id": words,
        "user_id": words,
    },
)


def sent(output):
    data = b""
    while output.size_bytes:
        chunk = b"".join(output.peek())
        output.consume(len(chunk))
        data += chunk
    return data


def address(exchange, key):
    return frames.join_address(exchange.encode(), key.encode())


def content_header(size, fields):
    return header.ContentHeader(0, size, commands.Basic.Properties(**fields))


@pytest.mark.parametrize("name", ["Publish", "Return", "Deliver", "Get", "GetOk", "Ack", "Nack"])
def test_method_indexes_are_pamqps(name):
    constant = "GET_OK" if name == "GetOk" else name.upper()
    assert getattr(frames, constant) == getattr(commands.Basic, name).index


@seeded
@given(channels, names, tags, st.booleans(), names, names, st.integers(0, 2**32 - 1))
def test_outgoing_methods_equal_pamqps(channel, consumer, tag, flag, exchange, key, left):
    output = Output()
    output.deliver(channel, consumer.encode(), tag, flag, address(exchange, key))
    output.get_ok(channel, tag, flag, address(exchange, key), left)
    output.no_route(channel, address(exchange, key))
    output.confirm(channel, frames.ACK, tag, flag)
    output.confirm(channel, frames.NACK, tag, flag)
    expected = [
        commands.Basic.Deliver(consumer, tag, flag, exchange, key),
        commands.Basic.GetOk(tag, flag, exchange, key, left),
        commands.Basic.Return(312, "NO_ROUTE", exchange, key),
        commands.Basic.Ack(tag, flag),
        commands.Basic.Nack(tag, flag, requeue=False),
    ]
    assert sent(output) == b"".join(frame.marshal(method, channel) for method in expected)


@seeded
@given(st.integers(0, 300_000), st.sampled_from([4096, 131072]), properties)
def test_content_is_split_into_the_frames_that_pamqp_writes(size, frame_max, fields):
    payload, room = (b"0123456" * size)[:size], frame_max - 8
    output = Output()
    output.frame_max = frame_max
    output.content(7, content_header(size, fields).marshal(), payload)
    parts = [body.ContentBody(payload[at : at + room]) for at in range(0, size, room)]
    expected = [content_header(size, fields), *parts]
    assert sent(output) == b"".join(frame.marshal(part, 7) for part in expected)


@seeded
@given(names, names, tags)
def test_incoming_methods_read_as_pamqp_wrote_them(exchange, key, tag):
    publish = commands.Basic.Publish(exchange=exchange, routing_key=key).marshal()
    found = frames.read_address(publish, 0, len(publish))
    assert (frames.exchange_of(found), frames.routing_key_of(found)) == (
        exchange.encode(),
        key.encode(),
    )
    assert frames.read_tag(commands.Basic.Ack(tag).marshal(), 0, 9) == tag


@seeded
@given(st.integers(0, 2**40), properties)
def test_properties_read_as_pamqp_wrote_them(size, fields):
    encoded = content_header(size, fields).marshal()
    summary = Summary(encoded)
    assert summary.body_bytes == size
    assert summary.persistent == (fields.get("delivery_mode") == 2)
    assert summary.priority == fields.get("priority", 0)
    assert summary.ttl_ms == int(fields.get("expiration", NO_TTL))
    assert summary.user_id == (fields["user_id"].encode() if "user_id" in fields else None)
    assert Properties(encoded).values() == fields


@seeded
@given(properties, properties, st.sets(st.sampled_from(NAMES)))
def test_changed_properties_read_as_set_and_the_others_as_before(fields, changes, removed):
    edited = Properties(content_header(7, fields).marshal())
    for name, value in (changes | dict.fromkeys(removed)).items():
        edited.set(name, value)
    read = header.ContentHeader()
    read.unmarshal(edited.encode())
    found = {name: value for name, value in read.properties if value is not None}
    expected = {name: value for name, value in (fields | changes).items() if name not in removed}
    assert (read.body_size, found) == (7, expected | {"cluster_id": ""})


@seeded
@given(names, st.lists(st.booleans(), min_size=5, max_size=5), tables)
def test_a_declare_decodes_to_its_arguments(name, flags, arguments):
    payload = commands.Queue.Declare(0, name, *flags, arguments).marshal()
    *plain, table = decode_arguments(commands.Queue.Declare.index, payload)
    assert (plain, table.values) == ([name, *flags], arguments)
    assert Table.of(arguments).values == arguments
    assert Table(encode.field_table(arguments)[4:]).encoded == table.encoded


def test_a_declare_that_is_cut_anywhere_is_a_frame_error():
    payload = commands.Queue.Declare(queue="jobs", arguments={"x": [1]}).marshal()
    for size in range(len(payload)):
        with pytest.raises(AmqpError) as caught:
            decode_arguments(commands.Queue.Declare.index, payload[:size])
        assert caught.value.code == 501


def test_a_name_that_pamqp_would_refuse_is_encoded():
    encoded = encode_method(commands.Queue.DeclareOk, "é*", 1, 2)
    assert encoded == b"\x00\x32\x00\x0b\x03\xc3\xa9*\x00\x00\x00\x01\x00\x00\x00\x02"


def test_a_long_reply_text_is_cut_between_characters():
    text = precondition_failed("é" * 200).reply_text
    assert text == "PRECONDITION_FAILED - " + "é" * 115 + "..."
