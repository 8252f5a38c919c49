"""The client's protocol core, given bytes as a broker would send them."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp import frame as pamqp_frame
from pamqp.commands import Basic, Channel, Connection, Queue

from amqp_server.client.confirm_window import ConfirmWindow
from amqp_server.client.connection import OutgoingConnection
from amqp_server.client.errors import ClientError, ClosedByBroker, ProtocolViolation
from amqp_server.wire.errors import AmqpError
from amqp_server.wire.frames import BODY, HEADER, HEARTBEAT, METHOD, join_address
from amqp_server.wire.methods import encode_method
from amqp_server.wire.properties import Properties
from amqp_server.wire.tables import NO_ARGUMENTS


def frame(kind, channel, payload):
    return bytes([kind]) + channel.to_bytes(2) + len(payload).to_bytes(4) + payload + b"\xce"


def method(channel, *method_and_values):
    return frame(METHOD, channel, encode_method(*method_and_values))


def header(body_bytes):
    return Properties.of({"headers": {"double": 0.1}}, body_bytes).encode()


def delivery(channel, tag, body_bytes):
    """Without its body frames."""
    deliver = method(channel, Basic.Deliver, "consumer", tag, True, "exchange", "key")
    return deliver + frame(HEADER, channel, header(body_bytes))


def events(connection, data):
    connection.feed(data)
    return list(iter(connection.next_event, None))


def sent(connection):
    """The frames in the output, as pamqp reads them."""
    data = b"".join(connection.output.peek())
    connection.output.consume(len(data))
    frames = []
    while data:
        size_bytes, _, decoded = pamqp_frame.unmarshal(data)
        frames.append(decoded)
        data = data[size_bytes:]
    return frames


def logging_in():
    connection = OutgoingConnection("shop", "alice", "secret", "a test")
    start = method(0, Connection.Start, 0, 9, NO_ARGUMENTS, b"PLAIN", b"en_US")
    assert events(connection, start + method(0, Connection.Tune, 7, 4096, 60)) == []
    return connection


def with_two_channels():
    connection = logging_in()
    assert [connection.open_channel(), connection.open_channel()] == [1, 2]
    sent(connection)
    return connection


def test_it_logs_in_by_itself():
    connection = logging_in()
    _, start_ok, tune_ok, opening = sent(connection)
    assert start_ok.response == "\0alice\0secret"
    assert (tune_ok.channel_max, tune_ok.frame_max, tune_ok.heartbeat) == (7, 4096, 0)
    assert opening.virtual_host == "shop"
    (event,) = events(connection, method(0, Connection.OpenOk))
    assert event.index == Connection.OpenOk.index


@pytest.mark.parametrize("read_bytes", [1, 5, 64, 1000])
def test_interleaved_messages_come_whole_however_the_bytes_are_cut(read_bytes):
    connection = with_two_channels()
    data = delivery(1, 8, 6) + frame(BODY, 1, b"ab") + delivery(2, 9, 0) + frame(HEARTBEAT, 0, b"")
    data += frame(BODY, 1, b"cd") + frame(BODY, 1, b"ef")
    reads = [data[at : at + read_bytes] for at in range(0, len(data), read_bytes)]
    empty, long = [event for read in reads for event in events(connection, read)]
    assert (empty.channel, empty.tag, empty.body()) == (2, 9, b"")
    assert (long.channel, long.tag, long.redelivered, long.body()) == (1, 8, True, b"abcdef")
    assert (long.address(), long.header()) == (join_address(b"exchange", b"key"), header(6))


def test_a_publisher_hears_of_returns_confirms_and_blocking():
    data = method(1, Basic.Return, 312, "NO_ROUTE", "", "nowhere") + frame(HEADER, 1, header(0))
    data += method(1, Basic.Nack, 3, False, True) + method(0, Connection.Blocked, "low on disk")
    returned, nack, blocked = events(with_two_channels(), data)
    assert (returned.index, returned.address()) == (Basic.Return.index, b"\0\7nowhere")
    assert (nack.index, nack.tag, nack.multiple) == (Basic.Nack.index, 3, False)
    assert blocked.values == ["low on disk"]


def test_a_body_is_sent_in_frames_of_the_agreed_size():
    connection = with_two_channels()
    connection.publish(1, join_address(b"", b"q"), header(0), b"x" * 5000)
    publish, content_header, *pieces = sent(connection)
    assert (publish.routing_key, publish.mandatory, content_header.body_size) == ("q", True, 5000)
    assert [len(piece.value) for piece in pieces] == [4088, 912]


@pytest.mark.parametrize(("channel", "kind"), [(1, Channel), (0, Connection)])
def test_a_close_is_answered_and_raised_after_what_came_before(channel, kind):
    connection = with_two_channels()
    connection.feed(delivery(1, 1, 0) + method(channel, kind.Close, 404, "gone", 0, 0))
    assert connection.next_event().tag == 1
    with pytest.raises(ClosedByBroker) as raised:
        connection.next_event()
    assert (raised.value.channel, raised.value.code, raised.value.text) == (channel, 404, "gone")
    connection.send(1, Basic.Ack, 1, False)
    assert [type(each) for each in sent(connection)] == [kind.CloseOk]
    assert connection.is_open(2) == (kind is Channel)


def test_a_name_that_is_too_long_is_refused_and_nothing_is_sent():
    connection = with_two_channels()
    with pytest.raises(AmqpError, match="255"):
        connection.send(1, Queue.Purge, "q" * 256, False)
    assert sent(connection) == []


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 400 Bad Request",
        frame(HEARTBEAT, 0, b"")[:-1] + b"\0",
        frame(BODY, 1, b"stray"),
        delivery(3, 1, 0),
        delivery(1, 1, 1) + frame(BODY, 1, b"too long"),
        delivery(1, 1, 1) + delivery(1, 2, 1),
        delivery(1, 1, 1) + frame(HEADER, 1, header(1)),
        delivery(1, 1, 1 << 63),
    ],
)
def test_what_breaks_the_protocol_ends_the_connection(data):
    connection = with_two_channels()
    with pytest.raises(ProtocolViolation):
        events(connection, data)
    assert not connection.is_open(0)


_METHODS = [Basic.Deliver, Basic.GetOk, Basic.Return, Basic.Ack, Channel.Close, Connection.Tune]
_STARTS = st.sampled_from([b"", *(each.index.to_bytes(4) for each in _METHODS)])
_PAYLOADS = st.builds(bytes.__add__, _STARTS, st.binary(max_size=20))


@given(st.lists(st.builds(frame, st.integers(1, 3), st.integers(0, 2), _PAYLOADS)))
def test_any_frames_end_in_events_or_a_client_error(frames):
    with suppress(ClientError):
        assert len(events(with_two_channels(), b"".join(frames))) <= len(frames)


def test_confirms_count_once_in_any_order():
    window = ConfirmWindow()
    window.sent = 6
    acks = [(3, False), (3, False), (5, False), (4, True), (2, True), (6, False)]
    assert [window.confirm(*ack) for ack in acks] == [1, 0, 1, 3, 0, 1]
    assert window.unconfirmed() == 0
    with pytest.raises(ProtocolViolation):
        window.confirm(7, False)
