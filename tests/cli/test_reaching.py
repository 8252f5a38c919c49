"""Finding the broker, and saying so in one line when that fails."""

import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from amqp_server.management.cli.main import COMMANDS, main
from support.waiting import wait_until


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture(params=[b"<html>", b"{}"])
def other_web_server(request):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(request.param)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_unreachable_broker_is_named_without_the_password(cli, closed_port):
    line = cli.error(3, "status", "--url", f"http://me:secret@127.0.0.1:{closed_port}")
    assert f"cannot reach the broker at http://127.0.0.1:{closed_port}" in line
    assert "secret" not in line
    assert "refused" in cli.error(3, "consume", "q", "--amqp-port", str(closed_port))


@pytest.mark.parametrize(
    "url", ["amqp://me:secret@127.0.0.1", "me:secret@127.0.0.1", "http://me:secret/x@127.0.0.1"]
)
def test_a_bad_url_is_explained_without_the_password(cli, url):
    line = cli.error(2, "status", "--url", url)
    assert "http://USER:PASSWORD@HOST" in line
    assert "secret" not in line


def test_another_web_server_is_not_taken_for_a_broker(cli, other_web_server):
    for command in (["status"], ["queue", "list"]):
        assert "not a broker's HTTP API" in cli.error(3, *command, "--url", other_web_server)


def test_a_proxy_in_the_environment_does_not_capture_loopback(cli, closed_port):
    proxy = f"http://127.0.0.1:{closed_port}"
    env = {"http_proxy": proxy, "all_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    assert "Alarms       none" in cli.run("status", env=env).out


def test_https_and_amqps_trust_the_given_ca_only(cli, start_broker, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker"
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *address, "-out", cert, "-keyout", key], check=True)
    ports = ["--tls-port", 0, "--https-port", 0]
    broker = start_broker("--tls-cert", cert, "--tls-key", key, *ports)
    url = ["--url", re.search(r"https://\S+:\d+", broker.banner)[0]]
    assert "certificate" in cli.error(3, "status", *url)
    assert "CA file" in cli.error(2, "status", *url, "--ca-file", key)
    cli.run("queue", "declare", "q", *url, "--ca-file", cert)
    cli.start("consume", "q", *url, "--ca-file", cert)
    (connection,) = wait_until(lambda: cli.json("connection", "list", *url, "--ca-file", cert))
    assert connection["ssl"]


def test_status_fails_during_an_alarm(cli, start_broker):
    url = ["--url", start_broker("--disk-free-limit", "100000TB").http_url]
    assert "lack of disk" in cli.error(7, "status", *url)


def test_an_empty_or_undecodable_name_is_refused(cli):
    assert "empty" in cli.run("vhost", "delete", "", code=2).err
    assert "UTF-8" in cli.error(2, "queue", "declare", b"\xff")


def test_help_loads_no_command():
    script = (
        "import sys; from amqp_server.management.cli.main import main; "
        "main(['-h'], standalone_mode=False); print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-Pc", script])
    assert not {b"httpx", b"rich", b"pika", b"trio"} & set(output.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_in_the_help_exists(name):
    assert main.get_command(None, name).name == name
