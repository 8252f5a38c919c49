"""A crowd is served to its last member, and a client that is at work doesn't wait for that."""

import signal
import socket
import struct
from contextlib import ExitStack, contextmanager

import pytest
from pika import spec

from amqp_server.server.listeners import raise_descriptor_limit
from support.load import LoadClient, message_frames
from support.raw import method_frame

SIZE = 1500


@pytest.fixture
def broker(start_broker):
    raise_descriptor_limit()
    return start_broker()


@pytest.fixture
def crowd(broker):
    with ExitStack() as stack:
        yield [stack.enter_context(LoadClient(broker.url)) for _ in range(SIZE)]


@pytest.fixture
def regular(broker, crowd):
    """It comes after the crowd, and has been at work since."""
    with LoadClient(broker.url) as client:
        for _ in range(20):
            client.round_trip()
        yield client


@contextmanager
def in_one_instant(broker):
    broker.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        broker.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("is_regular", [True, False])
def test_a_client_passes_a_crowd_that_all_speak_at_once(broker, crowd, regular, is_regular):
    regular.declare("q", durable=False)
    crowd = list(crowd)
    client = regular if is_regular else crowd.pop(0)
    own_queue = method_frame(spec.Queue.Declare(queue="", exclusive=True))
    with in_one_instant(broker):
        for member in crowd:
            member.write(message_frames("q", b"here"), own_queue)
        client.send(spec.Queue.Declare(queue="q", passive=True))
    assert client.expect(spec.Queue.DeclareOk).message_count < SIZE // 2
    for member in crowd:
        member.expect(spec.Queue.DeclareOk)
    assert regular.count("q") == len(crowd)


def test_all_who_wait_for_one_sync_are_answered(broker, crowd):
    with in_one_instant(broker):
        for number, member in enumerate(crowd):
            member.send(spec.Queue.Declare(queue=f"q{number}", durable=True))
            member.send(spec.Connection.Close(200, "", 0, 0), 0)
    for member in crowd:
        member.expect(spec.Queue.DeclareOk)
        member.expect(spec.Connection.CloseOk)


def test_a_message_does_not_go_round_a_crowd_of_dead_consumers(broker, crowd, regular):
    regular.declare("q", arguments={"x-queue-type": "quorum", "x-delivery-limit": 5})
    consumers = crowd[100:900]
    for member in consumers:
        member.consume("q", 1)
        member.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    regular.write(message_frames("q", b"survivor"))
    regular.sync()
    with in_one_instant(broker):
        for member in consumers:
            member.close()
    regular.consume("q")
    assert list(regular.bodies(1)) == [b"survivor"]
