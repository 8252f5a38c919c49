"""What an operator does to a cluster, for tests."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pika
from pika.exceptions import NackError

from support.amqp import drain, publish
from support.api import Api
from support.process import COMMAND
from support.waiting import wait_until

PATIENCE_S = 90


def connect(node, **parameters):
    """A confirming channel."""
    address = pika.ConnectionParameters("127.0.0.1", node.port, heartbeat=0, **parameters)
    channel = pika.BlockingConnection(address).channel()
    channel.confirm_delivery()
    return channel


def run(*arguments, code=0, **options):
    """All that a command prints."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **{"stdin": subprocess.DEVNULL} | options,
    )
    assert result.returncode == code, result.stdout
    return result.stdout


def mirror(api, pattern, copies=2):
    definition = {"ha-mode": "exactly", "ha-params": copies}
    api.put("policies", "/", "mirrors", pattern=pattern, definition=definition)


def eventually(read, expected):
    seen = []

    def has_come():
        seen[:] = [read()]
        return seen == [expected]

    try:
        wait_until(has_come, PATIENCE_S)
    finally:
        assert seen == [expected], f"expected {expected!r}, and last saw {seen}"


def wait_for_queue(api, name, **expected):
    def read():
        queue = api.get("queues", "/", name)
        return {field: queue.get(field) for field in expected}

    eventually(read, expected)


def wait_for_nodes(api, **expected):
    """Each is True once it answers, and False once it is known to be down."""

    def read():
        nodes = api.get("nodes")
        return {n["name"]: n["running"] for n in nodes if n["running"] == ("uptime" in n)}

    eventually(read, expected)


def wait_until_ready(*nodes):
    """For nodes that were launched."""
    wait_until(lambda: all(node.is_ready() for node in nodes), PATIENCE_S)


def wait_for_log(node, *phrases, since=0):
    """Wait for a line with all the phrases. `since` is an earlier length of the log."""

    def is_logged():
        is_running = node.process.poll() is None
        lines = node.log[since:].replace(str(node.log_path.parent), "").splitlines()
        if any(all(phrase in line for phrase in phrases) for line in lines):
            return True
        assert is_running, "the node has exited"
        return False

    try:
        wait_until(is_logged, PATIENCE_S)
    except AssertionError as error:
        raise AssertionError(f"no line has {phrases} ({error}):\n{node.log[since:]}") from None


def alarm(url):
    """Why a node's `alarms` health check fails: "" if it passes, and None without an answer."""
    with closing(Api(url)) as api, suppress(httpx.TransportError):
        response = api.request("GET", "health", "checks", "alarms")
        assert response.status_code in (200, 503), response.text
        return "" if response.is_success else response.json()["reason"]
    return None


def in_background(function, *arguments):
    """A future, for a call that may block until the test kills its nodes."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def publish_until_confirmed(channel, queue, body):
    """Publish a persistent message, and again after each nack."""

    def is_confirmed():
        with suppress(NackError):
            publish(channel, queue, body, delivery_mode=2)
            return True
        return False

    wait_until(is_confirmed, PATIENCE_S)


def gather(node, queue, bodies):
    """Take messages until just these bodies have come, in any order and perhaps repeatedly."""
    channel, messages = connect(node), []

    def read():
        messages.extend(drain(channel, queue))
        return {message.body for message in messages}

    with closing(channel.connection):
        eventually(read, set(bodies))
    return messages
