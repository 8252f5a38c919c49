"""Who may do what, and what a client can't do to the server."""

import re
import socket
import ssl
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import trio
import trustme

from amqp_server.management.api.listeners import MAX_CONNECTIONS, running

ours = pytest.mark.difference("RabbitMQ makes no such check")


@pytest.mark.parametrize(
    ("tags", "allowed"),
    [
        ("", []),
        ("management", ["overview"]),
        ("policymaker", ["overview"]),
        ("monitoring", ["overview", "nodes"]),
        ("administrator", ["overview", "nodes", "users", "definitions"]),
    ],
)
def test_tags_open_endpoints(api_as, tags, allowed):
    client = api_as(tags)
    for path in "overview", "nodes", "users", "definitions":
        assert client.request("GET", path).status_code == (200 if path in allowed else 401)


@pytest.mark.parametrize("header", ["", "Basic Z3Vlc3Q6bm8=", "Bearer x"])
def test_a_stranger_is_refused(api, header):
    url = api.client.base_url.join("whoami").copy_with(userinfo=b"")
    response = httpx.get(url, headers={"authorization": header} if header else {}, trust_env=False)
    assert (response.status_code, response.reason_phrase) == (401, "Unauthorized")


def test_a_user_sees_only_their_virtual_hosts(api_as, vhost):
    client = api_as("management", vhost)
    assert [each["name"] for each in client.get("vhosts")] == [vhost]
    assert {each["vhost"] for each in client.get("exchanges")} == {vhost}
    assert client.request("GET", "queues", "/").status_code == 401


def test_permissions_apply_as_over_amqp(api, api_as, vhost):
    api.put("queues", vhost, "theirs", durable=True)
    client = api_as("management", vhost, "^mine")
    client.put("queues", vhost, "mine", durable=True)
    get = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
    assert client.request("POST", "queues", vhost, "theirs", "get", body=get).status_code == 401
    assert client.request("DELETE", "queues", vhost, "theirs").status_code == 401
    policy = {"pattern": "", "definition": {"max-length": 0}}
    assert client.request("PUT", "policies", vhost, "p", body=policy).status_code == 401


@ours
def test_others_connections_take_monitoring_to_see_and_administrator_to_close(
    api_as, vhost, channel
):
    monitor, neighbour = api_as("monitoring"), api_as("management", vhost)
    (connection,) = monitor.get("vhosts", vhost, "connections")
    assert neighbour.get("connections") == neighbour.get("channels") == []
    for client in monitor, neighbour:
        assert client.request("DELETE", "connections", connection["name"]).status_code == 401


@ours
@pytest.mark.parametrize(
    ("headers", "for_guest", "for_others"),
    [
        ({"origin": "https://site.example"}, 403, 403),
        ({"origin": "null"}, 403, 403),
        ({"sec-fetch-site": "cross-site"}, 403, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 401, 200),
        ({"origin": "https://mq.example", "x-forwarded-host": "mq.example"}, 401, 200),
        ({"x-forwarded-for": "192.0.2.1"}, 401, 200),
        ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200, 200),
        ({"host": "[::1]:15672"}, 200, 200),
    ],
)
def test_a_web_page_cannot_act_as_guest(api, api_as, headers, for_guest, for_others):
    assert api.client.get("whoami", headers=headers).status_code == for_guest
    assert api_as("management").client.get("whoami", headers=headers).status_code == for_others


@ours
def test_a_body_has_a_limit(api, vhost):
    body = {"arguments": {"padding": "x" * (1 << 20)}}
    assert api.request("PUT", "queues", vhost, "q", body=body).status_code == 413


def test_a_password_reaches_no_log_and_no_answer(start_broker, open_api):
    broker = start_broker("--log-level", "debug")
    api = open_api(broker.http_url)
    bodies = [b'{"password": "hunter2"', b'{"password": ["hunter2"]}', b'{"password": "hunter2"}']
    answers = [api.client.put("users/u", content=body) for body in bodies]
    answers += [api.client.get("users/u"), api.client.get("whoami", auth=("x", "hunter2"))]
    assert [answer.status_code for answer in answers] == [400, 400, 201, 200, 401]
    assert "hunter2" not in broker.log + "".join(answer.text for answer in answers)


def test_silent_and_garbled_clients_stop_neither_the_api_nor_a_shutdown(start_broker, open_api):
    broker = start_broker()
    with ExitStack() as stack:
        for number in range(MAX_CONNECTIONS + 10):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", broker.http_port)))
            client.sendall([b"", b"GET /api/overview HT", b"\0\xff\r\n\r\n"][number % 3])
        assert open_api(broker.http_url).get("whoami")["name"] == "guest"
        assert broker.stop() == 0


async def test_the_node_stops_only_after_the_last_request_has_ended():
    ended = []

    async def run(name, last_steps):
        try:
            await trio.sleep_forever()
        finally:
            for _ in range(last_steps):
                await trio.lowlevel.cancel_shielded_checkpoint()
            ended.append(name)

    async with running(SimpleNamespace(run=partial(run, "node", 0)), partial(run, "api", 5)):
        pass
    assert ended == ["api", "node"]


def test_https_is_served_with_the_brokers_certificate(start_broker, tmp_path):
    authority, cert = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    ports = "--tls-port", 0, "--https-port", 0
    broker = start_broker("--tls-cert", cert, *ports)
    address = re.search(r"https://(\S+)", broker.banner)[1]
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://{address}/api/whoami", trust_env=False)
    url = f"https://guest:guest@{address}/api/whoami"
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    assert httpx.get(url, verify=trust, trust_env=False).json()["name"] == "guest"
