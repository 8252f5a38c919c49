"""However a client ends, reference counting frees all that it had. No collection is needed."""

import re
import socket
import ssl
from contextlib import closing

import httpx
import pytest
import trustme
from pika import spec

from support.census import Census
from support.load import PERSISTENT, LoadClient, message_frames
from support.process import BrokerProcess
from support.raw import BODY, PROTOCOL_HEADER, RawClient, frame, header_frame, publish_frame
from support.waiting import wait_until

AUTHORITY = trustme.CA()
OF_A_CLIENT = (
    "amqp_server.frontends.",
    "amqp_server.server.client_link.",
    "amqp_server.server.tls.",
    "hypercorn.trio.tcp_server.",
)
COMPILED_FUNCTION = "_obj"  # how mypyc ends the name of its class
CLOSE = spec.Connection.Close(200, "", 0, 0)


class CountedBroker(BrokerProcess):
    def __init__(self, folder, *options):
        pem = folder / "pem"
        AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        tls = "--tls-cert", pem, "--tls-port", 0, "--https-port", 0
        super().__init__(folder, *tls, *options)
        self.count = Census(self).take

    def garbage_once_clients_are_gone(self):
        garbage = {}

        def are_gone():
            counts = self.count()
            garbage.update(counts["garbage"])
            objects = [name for name in counts["alive"] if not name.endswith(COMPILED_FUNCTION)]
            return not any(name.startswith(OF_A_CLIENT) for name in objects)

        wait_until(are_gone)
        return garbage


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    broker = CountedBroker(tmp_path_factory.mktemp("cycles")).start()
    with LoadClient(broker.url) as client:
        client.declare("q")
    yield broker
    broker.kill()
    assert "Traceback" not in broker.log, broker.log


@pytest.fixture
def broker(running):
    running.garbage_once_clients_are_gone()
    return running


def trusting():
    context = ssl.create_default_context()
    AUTHORITY.configure_trust(context)
    return context


def consume(client):
    client.call(spec.Queue.Purge(queue="q"), spec.Queue.PurgeOk)
    client.write(message_frames("q", b"held", PERSISTENT) * 3)
    client.consume("q", 2, arguments={"x-consumer-timeout": 60_000})
    assert len(list(client.bodies(2))) == 2


def get(client):
    client.write(message_frames("q", b"held", PERSISTENT))
    client.call(spec.Basic.Get(queue="q"), spec.Basic.GetOk)
    client.expect_content()


def confirm(client):
    client.call(spec.Confirm.Select(), spec.Confirm.SelectOk)
    client.write(message_frames("q", b"confirmed", PERSISTENT))
    client.expect(spec.Basic.Ack)


def transact(client):
    client.call(spec.Tx.Select(), spec.Tx.SelectOk)
    client.write(message_frames("q", b"committed", PERSISTENT) * 3000)
    client.call(spec.Tx.Commit(), spec.Tx.CommitOk)
    get(client)
    client.send(spec.Basic.Ack(1))


def await_replies(client):
    client.consume("amq.rabbitmq.reply-to", no_ack=True)


def close_cleanly(client):
    client.call(spec.Channel.Close(200, "", 0, 0), spec.Channel.CloseOk)
    client.call(CLOSE, spec.Connection.CloseOk, 0)


def close_only_the_connection(client):
    client.call(CLOSE, spec.Connection.CloseOk, 0)


def fail_the_channel(client):
    client.call(spec.Basic.Get(queue="missing"), spec.Channel.Close)
    client.send(spec.Channel.CloseOk())


def fail_the_connection(client):
    client.call(spec.Channel.Open(), spec.Connection.Close)
    client.send(spec.Connection.CloseOk(), 0)


def send_rubbish(client):
    client.write(b"\x63" * 20)
    client.expect(spec.Connection.Close)


def vanish_within_a_message(client):
    client.write(publish_frame("q"), header_frame(1000), frame(BODY, 1, b"half"))


def vanish_while_waiting(client):
    client.write(message_frames("q", b"unsynced", PERSISTENT))
    client.send(spec.Channel.Close(200, "", 0, 0))


@pytest.mark.parametrize(
    "end",
    [
        close_cleanly,
        close_only_the_connection,
        fail_the_channel,
        fail_the_connection,
        send_rubbish,
        vanish_within_a_message,
        vanish_while_waiting,
    ],
)
def test_a_client_leaves_no_cycles_whatever_it_did(broker, end):
    for work in consume, get, confirm, transact, await_replies:
        with LoadClient(broker.url, heartbeat=60) as client:
            work(client)
            end(client)
        assert broker.garbage_once_clients_are_gone() == {}, work.__name__


def test_handshakes_that_fail_leave_no_cycles(broker):
    for start in b"", b"GET / HTTP/1.1\r\n", PROTOCOL_HEADER:
        with closing(RawClient(broker.url)) as client:
            client.write(start)
    with closing(RawClient(broker.url)) as client:
        client.log_in(response="\0nobody\0wrong")
        client.expect_connection_error(403)
    with closing(RawClient(broker.url.replace("%2F", "missing"))) as client:
        client.log_in()
        client.tune(heartbeat=60)
        client.expect_connection_error(530)
    assert broker.garbage_once_clients_are_gone() == {}


def test_a_client_that_falls_silent_leaves_no_cycles(broker):
    with LoadClient(broker.url, heartbeat=1) as client:
        consume(client)
        client.frames_until_hang_up()
    assert broker.garbage_once_clients_are_gone() == {}


def test_tls_leaves_no_cycles(broker):
    address = "127.0.0.1", broker.tls_port
    plain = socket.create_connection(address)
    with trusting().wrap_socket(plain, server_hostname="127.0.0.1") as client:
        client.sendall(PROTOCOL_HEADER)
        assert client.recv(1)
    with socket.create_connection(address) as client:
        client.sendall(PROTOCOL_HEADER)
        client.recv(100)
    assert broker.garbage_once_clients_are_gone() == {}


def test_http_clients_leave_no_cycles(broker):
    https_url = re.search(r"https://\S+", broker.banner)[0]
    with httpx.Client(auth=("guest", "guest"), trust_env=False) as client:
        client.get(f"{broker.http_url}/api/overview")
    broker.garbage_once_clients_are_gone()  # that of the API's imports
    for url in broker.http_url, https_url:
        for http2 in False, True:
            options = {"verify": trusting(), "http1": not http2 or url == https_url, "http2": http2}
            with httpx.Client(auth=("guest", "guest"), trust_env=False, **options) as client:
                assert client.get(f"{url}/api/queues").status_code == 200
                assert client.get(f"{url}/api/queues/%2F/missing").status_code == 404
                unlike = {"durable": True, "auto_delete": True}
                assert client.put(f"{url}/api/queues/%2F/q", json=unlike).status_code == 400
    assert broker.garbage_once_clients_are_gone() == {}


def test_a_blocked_publisher_leaves_no_cycles(tmp_path):
    broker = CountedBroker(tmp_path, "--disk-free-limit", "1000000GB").start()
    try:
        broker.count()
        with LoadClient(broker.url) as client:
            client.write(message_frames("q", b"held back"))
            client.expect(spec.Connection.Blocked)
        assert broker.garbage_once_clients_are_gone() == {}
    finally:
        broker.kill()
