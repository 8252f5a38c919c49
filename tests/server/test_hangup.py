"""SIGHUP, and the loss of a terminal, leave the broker running."""

import os
import pty
import signal
import subprocess
from contextlib import suppress

import pika
import pytest

from support.process import COMMAND, BrokerProcess
from support.waiting import wait_until


@pytest.fixture
def launch(tmp_path):
    """Start a broker without waiting for it."""
    broker = BrokerProcess(tmp_path)
    ports = ["--port", str(broker.port), "--http-port", "0"]

    def launch(*options, output):
        command = [*COMMAND, "serve", *ports, "--data-dir", broker.data_dir, *options]
        broker.process = subprocess.Popen(command, stdout=output, stderr=output)
        return broker

    yield launch
    broker.process.kill()
    broker.process.wait()


def serves(broker):
    assert broker.process.poll() is None
    with suppress(pika.exceptions.AMQPConnectionError):
        pika.BlockingConnection(pika.URLParameters(broker.url)).close()
        return True
    return False


def test_sighup_is_logged_and_clients_stay_connected(start_broker):
    broker = start_broker()
    with pika.BlockingConnection(pika.URLParameters(broker.url)) as connection:
        broker.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "SIGHUP" in broker.log or broker.process.poll())
        assert connection.channel().queue_declare("q").method.queue == "q"
    assert broker.stop() == 0


def test_sighup_during_the_start_does_not_end_it(launch, tmp_path):
    config = tmp_path / "broker.toml"
    os.mkfifo(config)
    broker = launch("--config", config, output=subprocess.DEVNULL)
    with config.open("w"):  # the broker is held at reading its options
        broker.process.send_signal(signal.SIGHUP)
    wait_until(lambda: serves(broker))


def test_a_broker_whose_terminal_has_gone_serves_and_stops_cleanly(launch):
    window, terminal = pty.openpty()
    broker = launch(output=terminal)
    os.close(terminal)
    os.close(window)
    wait_until(lambda: serves(broker))
    broker.process.send_signal(signal.SIGHUP)
    assert serves(broker)
    broker.process.terminate()
    assert broker.process.wait(60) == 0
