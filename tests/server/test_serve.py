"""Starting, configuring and stopping the server."""

import os
import signal
import socket
import subprocess

import pika
import pytest
from pika import spec

from amqp_server.broker.queues import queue
from support.load import LoadClient, message_frames
from support.process import COMMAND, BrokerProcess
from support.raw import RawClient


def refusal(*options, **env):
    """The one line that a failing `serve` prints."""
    command = [*COMMAND, "serve", "--http-port", "0", *map(str, options)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=60)
    assert done.returncode != 0
    assert done.stdout == ""
    (line,) = done.stderr.splitlines()
    return line


def offered_heartbeat(broker):
    raw = RawClient(broker.url)
    raw.log_in()
    return raw.expect(spec.Connection.Tune).heartbeat


def test_the_banner_gives_the_url_and_the_directory(start_broker):
    broker = start_broker()
    assert f"amqp://127.0.0.1:{broker.port}\n" in broker.banner
    assert f"{broker.data_dir}\n" in broker.banner
    assert RawClient(broker.url).greet().server_properties["product"] == "amqp-server"


def test_the_banner_says_which_build_runs(start_broker):
    is_compiled = not queue.__file__.endswith(".py")
    assert ("(compiled)" if is_compiled else "(not compiled") in start_broker().banner


@pytest.mark.skipif("TOX_ENV_NAME" not in os.environ, reason="only tox chooses a build")
def test_tox_runs_the_build_that_it_names():
    is_plain, should_be = queue.__file__.endswith(".py"), os.environ["TOX_ENV_NAME"] == "plain"
    if is_plain and not should_be and os.environ.get("CI") != "true":
        pytest.skip("there is no C compiler, so this run tests the plain build again")
    assert is_plain == should_be


def test_data_goes_to_the_users_data_directory_and_only_they_can_read_it(tmp_path):
    env = os.environ | {"HOME": str(tmp_path), "XDG_DATA_HOME": ""}
    command = [*COMMAND, "serve", "--port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        next(line for line in process.stdout if "Ready" in line)
        process.terminate()
    (folder,) = tmp_path.rglob("amqp-server")
    assert (folder / "snapshot").exists()
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly_and_tells_the_clients(start_broker, signal_number):
    broker = start_broker()
    raw = RawClient(broker.url).open()
    broker.process.send_signal(signal_number)
    raw.expect_connection_error(320, "shutdown")
    assert broker.stop(signal_number) == 0
    assert "WARNING" not in broker.log


def test_a_port_in_use_is_one_clear_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("--port", port, "--data-dir", tmp_path)
    assert f"127.0.0.1:{port}: the port is in use" in line


def test_a_locked_data_directory_is_one_clear_line(start_broker):
    broker = start_broker()
    line = refusal("--port", 0, "--data-dir", broker.data_dir)
    assert f"{broker.data_dir}: it is locked by another amqp-server" in line
    pika.BlockingConnection(pika.URLParameters(broker.url)).close()


def test_an_unusable_data_directory_is_one_clear_line(tmp_path):
    (tmp_path / "file").touch()
    assert "file: it is not a directory" in refusal("--port", 0, "--data-dir", tmp_path / "file")
    assert "cannot use the data directory /proc/x" in refusal("--port", 0, "--data-dir", "/proc/x")


def test_a_flag_overrides_the_environment_which_overrides_the_file(start_broker, tmp_path):
    config = tmp_path / "broker.toml"
    config.write_text("heartbeat = 11")
    env = {"AMQP_SERVER_CONFIG": str(config)}
    assert offered_heartbeat(start_broker(env=env)) == 11
    env["AMQP_SERVER_HEARTBEAT"] = "22"
    assert offered_heartbeat(start_broker(env=env)) == 22
    assert offered_heartbeat(start_broker("--heartbeat", 33, env=env)) == 33


def test_a_config_file_saved_on_windows_reads_the_same(start_broker, tmp_path):
    config = tmp_path / "broker.toml"
    lines = ["# réglages", 'default-user = "zoé"', 'default_password = "mötley"', ""]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    broker = start_broker("--config", config)
    credentials = pika.PlainCredentials("zoé", "mötley")
    pika.BlockingConnection(pika.ConnectionParameters(port=broker.port, credentials=credentials))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"prot = 5672", "unknown key 'prot'; did you mean 'port'?"),
        (b'datadir = "x"', "did you mean 'data_dir'?"),
        (b"[server]\nport = 1", "unknown section [server]"),
        (b"port = 70000", "invalid value for 'port'"),
        (b"port = 1.5", "invalid value for 'port'"),
        (b'memory_limit = "lots"', "not a size"),
        (b'data_dir = "a\\u0000"', "invalid value for 'data_dir'"),
        (b"port = ", "not valid TOML"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, content, expected):
    (tmp_path / "broker.toml").write_bytes(content)
    assert expected in refusal("--config", tmp_path / "broker.toml")


def test_a_misspelt_variable_is_refused(tmp_path):
    line = refusal("--port", 0, AMQP_SERVER_DATADIR=str(tmp_path))
    assert "did you mean AMQP_SERVER_DATA_DIR?" in line


def test_a_broker_that_inherits_many_descriptors_serves_a_quick_stream(tmp_path):
    broker, message = BrokerProcess(tmp_path), message_frames("q", b"x")
    inherit = 'ulimit -n 2048; for n in {3..1100}; do eval "exec $n</dev/null"; done; exec "$@"'
    broker.command = ["bash", "-c", inherit, "bash", *broker.command]
    try:
        with LoadClient(broker.start().url) as client:
            client.declare("q")
            for _ in range(20_000):
                client.write(message)
            assert client.count("q") == 20_000
    finally:
        broker.kill()
