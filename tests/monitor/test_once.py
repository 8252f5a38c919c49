"""The monitor without a terminal."""

import re
import subprocess

from support.amqp import numbered, publish, wait_for_count
from support.process import COMMAND


def monitor(*arguments):
    return subprocess.run([*COMMAND, "monitor", *arguments], capture_output=True, text=True)


def test_once_prints_queues_and_subscriptions_whole_and_plain(broker, channel):
    name = "[bold]\x1b[31m" + "long" * 40
    channel.queue_declare(name, durable=True)
    channel.queue_bind(name, "amq.topic", "orders.#")
    publish(channel, name, *numbered(3))
    wait_for_count(channel, name, 3)
    result = monitor("--once", broker.http_url)
    shown = re.escape(name.replace("\x1b", r"\x1b"))
    assert result.returncode == 0
    assert re.search(rf"Queues: 1\nQUEUE +READY.*\n{shown} +3 +0 ", result.stdout)
    assert re.search(
        rf"Subscriptions: 1\n.*\n- +{shown} +amq.topic +orders.# .*offline", result.stdout
    )
    assert "\x1b" not in result.stdout


def test_it_takes_the_url_option_of_the_other_commands(broker):
    result = monitor("--once", "--url", broker.http_url)
    assert (result.returncode, result.stdout.partition("\n")[0]) == (0, "Queues: 0")


def test_without_a_terminal_it_suggests_once(broker):
    result = monitor(broker.http_url)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--once" in result.stderr


def test_a_wrong_password_and_a_stopped_broker_each_get_one_line(start_broker):
    broker = start_broker()
    refused = monitor("--once", broker.http_url.replace(":guest@", ":wrong@"))
    broker.stop()
    unreachable = monitor("--once", broker.http_url)
    assert (refused.returncode, refused.stderr.count("\n")) == (4, 1)
    assert (unreachable.returncode, unreachable.stderr.count("\n")) == (3, 1)
